"""Takes a run's remaining steps with the loop, and meanwhile evaluates, shows and saves."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic

from tqdm import tqdm

from onnxgrad import _core
from onnxgrad.api import CheckpointState, LinearLRScheduler, Module, Optimizer
from onnxgrad.errors import Error
from onnxgrad.finetuning import loop
from onnxgrad.finetuning.interruptions import noting_interruptions
from onnxgrad.finetuning.loop import E, Pass
from onnxgrad.finetuning.memory import MemoryPlan
from onnxgrad.finetuning.saved_run import Plan, SavedRun
from onnxgrad.finetuning.task import Recipe, Task

_EVALUATIONS = 10
_SECONDS_BETWEEN_SAVES = 300
_MOST_WARM_UP_STEPS = 1000


@dataclass(frozen=True)
class Training(Generic[E]):
    task: Task[E]
    examples: Sequence[E]
    held_out: Sequence[E]
    batch_size: int
    memory: MemoryPlan
    warm_up: Recipe | None  # If the head first trains alone.

    def warm_head_up(self, artifacts: Path, recipe: Recipe) -> CheckpointState:
        """Trains the artifacts of the head alone. The trainer computes each example's features
        once, so that costs about one forward pass."""
        state = CheckpointState.load_checkpoint(artifacts / "checkpoint.safetensors")
        self.task.start(state, artifacts)
        module, optimizer = self._open(artifacts, state)
        steps = min(recipe.steps_for(len(self.examples)), _MOST_WARM_UP_STEPS)
        size, seed = recipe.batch_size, self.task.settings.seed
        # The same batches recur, since a dynamically quantized model has features only for those.
        epoch = loop.shuffled_batches(self.examples, size, -(-len(self.examples) // size), seed)
        batches = (batch for (batch,) in loop.shuffled_batches(list(epoch), 1, steps, seed))
        loop.train(
            module,
            optimizer,
            tqdm(self._in_training_passes(batches, artifacts), "head", steps, unit="step"),
            schedule=LinearLRScheduler(optimizer, steps // 20, steps, recipe.learning_rate),
            before_update=lambda: self.task.before_update(state),
        )
        return state

    def take_steps(self, run: SavedRun, plan: Plan, stops_early: bool) -> None:
        taken, steps, losses = run.steps_taken, plan.steps, run.losses
        module, optimizer = self._open(run.out / "artifacts", run.state)
        self.task.prepare(run, module, self._in_passes([*self.examples, *self.held_out]))

        saved_at = time.monotonic()

        def evaluate(may_be_shipped: bool = True) -> None:
            result = self.task.evaluate(module, self._in_passes(self.held_out))
            losses.held_out[run.steps_taken] = result.loss
            if may_be_shipped:
                run.keep_if_best(result.score, result.loss)

        def after_step(step: int, loss: float) -> bool:
            nonlocal saved_at
            losses.training[step] = loss
            if self.held_out and (step == steps or step % math.ceil(steps / _EVALUATIONS) == 0):
                evaluate()
            bar.set_postfix_str(losses.latest(), refresh=False)
            bar.update()
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                run.save()
                saved_at = time.monotonic()
            return interrupted.is_set() or (stops_early and run.has_stalled)

        if self.held_out and not losses.held_out:
            # A head that has been warmed up is a result, which the adapters must beat.
            evaluate(may_be_shipped=taken > 0 or self.warm_up is not None)
        seed = self.task.settings.seed
        batches = loop.shuffled_batches(self.examples, self.batch_size, steps, seed, taken)
        bar = tqdm(desc="training", total=steps, initial=taken, unit="step")
        with noting_interruptions() as interrupted:
            with contextlib.suppress(BrokenPipeError):  # The bar's reader is gone.
                loop.train(
                    module,
                    optimizer,
                    self._in_training_passes(batches, run.out / "artifacts"),
                    schedule=LinearLRScheduler(optimizer, steps // 20, steps, plan.learning_rate),
                    before_update=lambda: self.task.before_update(run.state),
                    after_step=after_step,
                    steps_taken=taken,
                )
            run.save()
        bar.close()
        if run.steps_taken < steps and not (stops_early and run.has_stalled):
            raise Error(
                f"interrupted after step {run.steps_taken} of {steps}, which is saved. The same "
                "command resumes."
            )

    def _open(self, artifacts: Path, state: CheckpointState) -> tuple[Module, Optimizer]:
        training, evaluation = artifacts / "training_model.onnx", artifacts / "eval_model.onnx"
        module = Module(training, state, evaluation, self.task.settings.device)
        return module, Optimizer(artifacts / "optimizer_model.onnx", module)

    def _in_training_passes(
        self, batches: Iterable[Sequence[E]], artifacts: Path
    ) -> Iterator[list[Pass]]:
        """A model that computes padding gets passes of similar lengths, if it can weigh them."""
        metadata = partial(_core.read_metadata, artifacts / "training_model.onnx")
        task, weighs = self.task, bool(metadata("onnxgrad.weigher"))
        groups = task.takes_passes and weighs and not metadata("onnxgrad.packs_tokens")
        for batch in batches:
            parts = self.memory.split(batch, task.length, spares_padding=groups)
            yield [task.as_pass(part) for part in parts]

    def _in_passes(self, examples: Sequence[E]) -> list[list[E]]:
        size, length_of = self.batch_size, self.task.length
        ordered = sorted(examples, key=length_of) if self.task.takes_passes else examples
        batches = (ordered[first : first + size] for first in range(0, len(ordered), size))
        return [part for batch in batches for part in self.memory.split(batch, length_of)]
