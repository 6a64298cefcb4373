"""A run's folder: its lock, its checkpoint, and whether a command may go on with it."""

import contextlib
import datetime
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from onnxgrad.api import CheckpointState
from onnxgrad.errors import Error, ModelError, OptionError
from onnxgrad.finetuning.files import replacing
from onnxgrad.finetuning.loop import IF_NOT_FINITE
from onnxgrad.finetuning.losses import Losses

CHECKPOINT = "trained.safetensors"
BEST_CHECKPOINT = "best.safetensors"
_IMPLIED_SETTINGS = {"task": "chat", "layers": None, "adapter": None}  # Of earlier releases.
_PATIENCE = 3  # Evaluations without progress, after which a run of the default length stops.


@dataclass(frozen=True)
class Plan:
    """What a command may change while the run has steps left."""

    steps: int
    learning_rate: float
    held_out_examples: str  # Their digest.
    recompute: bool


@dataclass(frozen=True)
class Best:
    """The step with the best result on the held-out examples so far."""

    step: int
    score: float
    loss: float
    held_out_examples: str  # Their digest.


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """The operating system frees the lock however the process ends."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise Error(
            f"another run is at work in {str(out)!r}. Wait for it, or give -o another folder."
        ) from None
    with lock:
        yield


def first_day(out: Path) -> datetime.date:
    """A chat template may write the date, which must stay the same throughout a run."""
    if not (out / CHECKPOINT).exists():
        return datetime.date.today()
    properties = CheckpointState.load_checkpoint(out / CHECKPOINT).properties
    if "first_day" in properties:
        return datetime.date.fromisoformat(str(properties["first_day"]))
    # Earlier releases stored no date, but wrote the artifacts at each start.
    written = next(out.glob("artifacts/manifest.json"), out / CHECKPOINT)
    return datetime.date.fromtimestamp(written.stat().st_mtime)


class SavedRun:
    """The weights and all that is known of them lie in one file, so they cannot get out of step."""

    def __init__(self, out: Path, checkpoint: Path) -> None:
        self.out, self.state = out, CheckpointState.load_checkpoint(checkpoint)
        curves = self.note("losses").items()
        self.losses = Losses(**{name: {int(k): v for k, v in c.items()} for name, c in curves})
        self.best: Best | None = None
        self.start_weights: dict[str, Any] = {}  # Those of `--adapter`, by name.
        self._unsaved_best: bytes | None = None
        # That file describes itself, since a kill may fall between the writes of the two.
        if checkpoint == out / CHECKPOINT and (out / BEST_CHECKPOINT).exists():
            best = CheckpointState.load_checkpoint(out / BEST_CHECKPOINT)
            self.best = Best(**json.loads(str(best.properties["best"])))

    @property
    def result(self) -> Path:
        """The checkpoint that is shipped."""
        return self.out / (BEST_CHECKPOINT if self.best else CHECKPOINT)

    @property
    def has_stalled(self) -> bool:
        curve = self.losses.held_out
        if not self.best or not curve:
            return False
        last_progress = max(self.best.step, min(curve, key=curve.__getitem__))
        return sum(step > last_progress for step in curve) >= _PATIENCE

    def note(self, name: str) -> dict[str, Any]:
        """What `set_note` has stored with the weights; empty if nothing."""
        properties = self.state.properties
        return dict(json.loads(str(properties[name]))) if name in properties else {}

    def set_note(self, name: str, content: dict[str, Any]) -> None:
        self.state.properties[name] = json.dumps(content)

    def keep_if_best(self, score: float, loss: float) -> None:
        """Takes the result of the present weights on the held-out examples."""
        if self.best and (score, -loss) <= (self.best.score, -self.best.loss):
            return
        self.best = Best(self.steps_taken, score, loss, self.note("plan")["held_out_examples"])
        self.set_note("best", asdict(self.best))
        self._unsaved_best = self.state.to_bytes(format="safetensors")

    def take_start_weights(self) -> None:
        for name, weight in self.start_weights.items():
            self.state.parameters[name] = weight

    @contextlib.contextmanager
    def untrained(self) -> Iterator[None]:
        """Within the block, the state has the weights that the run started with."""
        trained = self.state.to_bytes()
        self.state.load_from(self.out / "artifacts" / "checkpoint.safetensors")
        self.take_start_weights()
        try:
            yield
        finally:
            self.state.load_from(trained)

    @property
    def steps_taken(self) -> int:
        return len(self.losses.training)

    @property
    def recomputes(self) -> bool:
        return bool(self.note("plan").get("recompute"))

    def check_resumes(self, settings: dict[str, Any], plan: Plan, new_examples: bool) -> None:
        if not self._is_finite():
            raise ModelError(
                f"the weights in {str(self.out / CHECKPOINT)!r} hold a NaN or an infinity, so the "
                "run cannot go on. Give -o another folder, to start anew."
            )
        if "settings" not in self.state.properties:
            raise OptionError(
                f"{str(self.out / CHECKPOINT)!r} was not written by finetune, and would be "
                "replaced. Give -o another folder."
            )
        changed = _changes(_IMPLIED_SETTINGS | self.note("settings"), settings)
        if changed == ["examples"] and not new_examples:
            raise OptionError(
                f"{str(self.out)!r} holds a run that differs in: examples. Their file or options "
                "have changed, or an earlier release read them otherwise. Give --new-examples to "
                "go on from its weights, or give -o another folder."
            )
        if changed and changed != ["examples"]:
            raise self.differs_in(changed)
        if plan.steps > self.steps_taken:
            return
        if earlier := self.note("plan"):
            earlier |= {"steps": self.steps_taken, "recompute": plan.recompute}
            changed += _changes(earlier, asdict(plan))
        elif plan.steps < self.steps_taken:
            changed.append("steps")
        elif (self.out / "model").exists():
            changed.append("learning rate, which an earlier release did not record")
        if changed:
            raise OptionError(
                f"{str(self.out)!r} holds a run that has taken {self.steps_taken} steps, so none "
                f"is left to take with the new {', '.join(changed)}. Raise --steps above "
                f"{self.steps_taken} to go on, or give -o another folder to start anew."
            )

    def differs_in(self, changed: list[str]) -> OptionError:
        return OptionError(
            f"{str(self.out)!r} holds a run that differs in: {', '.join(changed)}. Repeat its "
            "command to resume it, or give -o another folder."
        )

    def adopt(self, settings: dict[str, Any], plan: Plan, day: datetime.date) -> None:
        if "held out examples" in _changes(self.note("plan"), asdict(plan)):
            self.losses.held_out.clear()  # They were measured on other examples.
        if self.best and self.best.held_out_examples != plan.held_out_examples:
            self.best = None
        self.set_note("settings", settings)
        self.set_note("plan", asdict(plan))
        self.state.properties["first_day"] = day.isoformat()

    def save(self) -> None:
        if not self._is_finite():
            raise ModelError(f"the weights became NaN, and were not saved. {IF_NOT_FINITE}")
        if self._unsaved_best:
            with replacing(self.out / BEST_CHECKPOINT) as draft:
                draft.write_bytes(self._unsaved_best)
            self._unsaved_best = None
        elif not self.best:
            (self.out / BEST_CHECKPOINT).unlink(missing_ok=True)
        self.set_note("losses", vars(self.losses))
        path = self.out / CHECKPOINT
        CheckpointState.save_checkpoint(self.state, path, include_optimizer_state=True)
        self.losses.write(self.out)

    def _is_finite(self) -> bool:
        return all(np.isfinite(parameter.data).all() for _, parameter in self.state.parameters)


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """An earlier release may have recorded less."""
    return [key.replace("_", " ") for key in now if earlier.get(key, now[key]) != now[key]]
