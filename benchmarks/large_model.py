"""Generation from a model of Llama-2-7B's size, against copying its weights."""

import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from bench import OURS, Bench
from decoder import Decoder
from processes import Result, Unmeasured, time_command

_LORA = ("--lora", "*q_proj*", "*v_proj*")
_HEADROOM_BYTES = 2 << 30


def _require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size + _HEADROOM_BYTES:
        needed = (size + _HEADROOM_BYTES) / 1e9
        raise Unmeasured(f"needs {needed:.0f} GB of disk space, and {free / 1e9:.0f} GB are free")


class _LargeModel:
    """The model is written on first use, so a run that reuses every result needs none."""

    def __init__(self, bench: Bench, scratch: Path, existing: Path | None, layers: int) -> None:
        self._bench = bench
        self._scratch = scratch
        self._existing = existing
        self._decoder = Decoder(layers=layers)

    @cached_property
    def _path(self) -> Path:
        if self._existing:
            return self._existing
        _require_space(self._scratch, 2 * self._decoder.weight_bytes)
        print(f"writing {self._decoder.weight_bytes / 1e9:.1f} GB of weights", file=sys.stderr)
        path = self._scratch / "decoder.onnx"
        self._bench.task("write_decoder", path=path, sizes=vars(self._decoder))
        return path

    @cached_property
    def _weights(self) -> list[Path]:
        files = self._bench.task("data_files", model=self._path)["files"]
        return [Path(file) for file in files] or [self._path]

    @property
    def _weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._weights)

    def _median_from_disk(self, sample: Callable[[], Result]) -> Result:
        """Each sample starts with nothing left to flush and no weight in the page cache."""
        samples = []
        for _ in range(self._bench.repeats or 1):
            for path in self._weights:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.sync()
            samples.append(sample())
        return {
            "seconds": statistics.median(sample["seconds"] for sample in samples),
            "peak_bytes": max(sample["peak_bytes"] for sample in samples),
            "samples": len(samples),
            "weight_bytes": self._weight_bytes,
        }

    def _into_empty_folder(self, write: Callable[[Path], Result]) -> Result:
        def sample() -> Result:
            _require_space(self._scratch, self._weight_bytes)
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                return write(Path(folder))

        return self._median_from_disk(sample)

    def _generate(self, target: str, options: tuple[str, ...], folder: Path) -> Result:
        common = ("-o", folder, "--target", target, "--loss", "causal-lm")
        return time_command(["generate-artifacts", self._path, *common, *options])

    def copy(self) -> Result:
        """Without a sync, as generate-artifacts does none in an empty folder."""
        return self._into_empty_folder(lambda folder: time_command(["cp", *self._weights, folder]))

    def generate(self, target: str, options: tuple[str, ...]) -> Result:
        return self._into_empty_folder(partial(self._generate, target, options))

    def generate_in_place(self) -> Result:
        folder = self._path.parent
        prefix = f"{self._scratch.name}."  # Unique, so that only our own files are deleted.

        def sample() -> Result:
            _require_space(folder, self._weight_bytes)
            try:
                return self._generate("standard", (*_LORA, "--prefix", prefix), folder)
            finally:
                for path in folder.glob(f"{prefix}*"):
                    path.unlink()

        return self._median_from_disk(sample)


def measure_large_model(bench: Bench, existing: Path | None, layers: int) -> None:
    """Deletes all that it writes. An existing model is left as it is."""
    # A result holds only for the model that it was taken on.
    source = {"model": str(existing) if existing else f"{layers} layers"}
    with tempfile.TemporaryDirectory(prefix="large-", dir=bench.cache) as scratch:
        model = _LargeModel(bench, Path(scratch), existing, layers)
        record = partial(bench.record, "7b", settings=source)
        if bench.chosen("cp"):
            record("copy", "cp", model.copy)
        for target in bench.chosen(*OURS):
            record("full", target, partial(model.generate, target, ()))
            record("lora", target, partial(model.generate, target, _LORA))
        if bench.chosen("standard"):
            record("lora-in-place", "standard", model.generate_in_place)
