"""Takes the measurements, and keeps exports, artifacts and results in the cache folder."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from decoder import Decoder
from processes import Result, Unmeasured, current_python, run_task, training_python

OURS = ("ort", "standard")
PEERS = ("onnxblock", "pytorch", "cp", *OURS)
NODE_COUNTS = (10_000, 100_000)
RECOMPUTED_WORKLOADS = ("llama", "llama-lora")


@dataclass
class Bench:
    cache: Path
    workloads: list[str]
    peers: list[str]
    threads: int
    repeats: int | None
    seconds: float
    rounds: int  # How often the peers of a training step take turns.
    reuse: str  # "none", "peers" or "all"
    options: Result  # Further arguments of our generate_artifacts.
    # By "row/case/peer"; each holds "seconds" and more, or an "error".
    results: dict[str, Result] = field(default_factory=dict)
    _fresh_artifacts: set[Path] = field(default_factory=set)
    _by_round: dict[str, list[Result]] = field(default_factory=dict)

    def record(
        self,
        row: str,
        case: str,
        peer: str,
        measure: Callable[[], Result],
        settings: Result | None = None,
    ) -> None:
        """Measures, unless a result that was taken with the same settings may be reused.

        Of several calls for one key, the one with the median time counts.
        """
        key = f"{row}/{case}/{peer}"
        if "error" in self.results.get(key, {}):  # In an earlier round.
            return
        options = self.options if peer in OURS else {}
        settings = {"threads": self.threads, "options": options, **(settings or {})}
        path = self.cache / "results" / f"{row}.{case}.{peer}.json"
        reusable = self.reuse == "all" or (self.reuse == "peers" and peer not in OURS)
        if reusable and path.exists():
            result = json.loads(path.read_text())
            if result["settings"] == settings:
                self.results[key] = result | {"reused": True}
                return
        try:
            rounds = self._by_round.setdefault(key, [])
            rounds.append(measure() | {"settings": settings})
            result = sorted(rounds, key=lambda one: one["seconds"])[len(rounds) // 2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result))
        except Unmeasured as reason:
            result = {"error": str(reason)}
        self.results[key] = result
        outcome = result["error"] if "error" in result else f"{result['seconds']:.4g} s"
        print(f"{key}: {outcome}", file=sys.stderr)

    def chosen(self, *peers: str) -> list[str]:
        return [peer for peer in peers if peer in self.peers]

    def measure_generation(self) -> None:
        for workload, peer in self._pairs("onnxblock", *OURS):
            self.record("generate", workload, peer, partial(self._generation, workload, peer))

    def measure_steps(self) -> None:
        # A shared machine's speed drifts, so one turn each would favour somebody.
        for workload, peer in self._pairs("onnxblock", "ort", "pytorch", "standard") * self.rounds:
            self.record("step", workload, peer, partial(self._step, workload, peer))

    def measure_growth(self) -> None:
        for count in NODE_COUNTS:
            for peer in self.chosen(*OURS):
                self.record("growth", str(count), peer, partial(self._growth, count, peer))

    def measure_recomputation(self) -> None:
        for workload, peer in self._pairs("standard"):
            if workload in RECOMPUTED_WORKLOADS:
                for row, recompute in ("keep", False), ("recompute", True):
                    measure = partial(self._long_sequence, workload, recompute)
                    self.record(row, workload, peer, measure)

    def profiles(self) -> Iterator[tuple[str, str, Result]]:
        for workload, peer in self._pairs("onnxblock", *OURS):
            try:
                yield workload, peer, self._on_runtime("profile", workload, peer)
            except Unmeasured as reason:
                yield workload, peer, {"error": str(reason)}

    def task(self, task: str, python: str | None = None, /, **arguments: object) -> Result:
        return run_task(python or current_python(), task, self.threads, **arguments)

    def _pairs(self, *peers: str) -> list[tuple[str, str]]:
        return [(workload, peer) for workload in self.workloads for peer in self.chosen(*peers)]

    @property
    def _sampling(self) -> Result:
        return {"repeats": self.repeats, "seconds": self.seconds}

    def _export(self, workload: str) -> Path:
        folder = self.cache / workload / "export"
        if not (folder / "parameters.json").exists():  # It is written last.
            print(f"exporting {workload}", file=sys.stderr)
            folder.mkdir(parents=True, exist_ok=True)
            self.task("export", workload=workload, folder=folder)
        return folder / "model.onnx"

    def _generate(
        self, model: Path, folder: Path, peer: str, sampling: Result, **more: object
    ) -> Result:
        if peer == "onnxblock":
            python, package, options = training_python(), "onnxruntime.training", {}
        else:
            # Each target updates by the formula of the peer whose losses it has to match.
            mode = "torch" if peer == "standard" else "onnxblock"
            python, package = current_python(), "onnxgrad"
            options = {"target": peer, "adamw_mode": mode, **self.options, **more}
        arguments = {"package": package, "model": model, "folder": folder, "options": options}
        return self.task("generate", python, **arguments, **sampling)

    def _generation(self, workload: str, peer: str, sampling: Result | None = None) -> Result:
        folder = self.cache / workload / peer
        result = self._generate(self._export(workload), folder, peer, sampling or self._sampling)
        self._fresh_artifacts.add(folder)
        return result

    def _artifacts(self, workload: str, peer: str) -> Path:
        """onnxblock's are made once; ours once in each run, since the code may have changed."""
        folder = self.cache / workload / peer
        complete = (folder / "optimizer_model.onnx").exists()
        if not (complete and (peer == "onnxblock" or folder in self._fresh_artifacts)):
            self._generation(workload, peer, self._sampling | {"repeats": 1})
        return folder

    def _on_runtime(self, task: str, workload: str, peer: str, **more: object) -> Result:
        on_training_runtime = peer != "standard"
        return self.task(
            task,
            training_python() if on_training_runtime else None,
            package="onnxruntime.training" if on_training_runtime else "onnxgrad",
            workload=workload,
            folder=self._artifacts(workload, peer),
            threads=self.threads,
            **more,
        )

    def _step(self, workload: str, peer: str) -> Result:
        if peer != "pytorch":
            return self._on_runtime("step", workload, peer, **self._sampling)
        return self.task("pytorch_step", workload=workload, threads=self.threads, **self._sampling)

    def _growth(self, count: int, peer: str) -> Result:
        folder = self.cache / f"decoder-{count}"
        model = folder / "model.onnx"
        if not model.exists():
            folder.mkdir(parents=True, exist_ok=True)
            self.task("write_decoder", path=model, sizes=vars(Decoder.with_nodes(count)))
        try:
            return self._generate(model, folder / peer, peer, self._sampling, loss="causal-lm")
        finally:
            shutil.rmtree(folder / peer, ignore_errors=True)

    def _long_sequence(self, workload: str, recompute: bool) -> Result:
        folder = self.cache / workload / ("long-recompute" if recompute else "long")
        once = self._sampling | {"repeats": 1}
        self._generate(self._export(workload), folder, "standard", once, recompute=recompute)
        arguments = {"workload": workload, "folder": folder, "threads": self.threads}
        return self.task("long_sequence", **arguments, **self._sampling)
