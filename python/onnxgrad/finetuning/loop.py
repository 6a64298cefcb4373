"""The training loop. It knows nothing of tasks or files."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxgrad.api import LinearLRScheduler, Module, Optimizer
from onnxgrad.errors import ModelError, TrainingWarning

Batch = Mapping[str, NDArray[Any]]  # By the inputs' names. The model may leave some unread.
E = TypeVar("E")

IF_NOT_FINITE = "Lower the learning rate, or if the model is in float16, start from one in float32."
_ATTEMPTS = 3  # On a batch whose gradients are not finite.
_MOST_SKIPPED_IN_A_ROW = 3


class Pass(NamedTuple):
    """A part of a batch that runs through the model by itself."""

    batch: Batch
    weight: float  # What its loss is a mean over, such as the count of its labels.


def train(
    module: Module,
    optimizer: Optimizer,
    batches: Iterable[Batch | Sequence[Pass]],
    *,
    schedule: LinearLRScheduler | None = None,
    before_update: Callable[[], None] | None = None,
    after_step: Callable[[int, float], bool | None] | None = None,
    steps_taken: int = 0,
) -> list[float]:
    """Updates the weights once for each batch, and returns the batches' losses.

    Args:
        batches: Each is whole, or in passes. For a loss that is a mean, both give the same update.
        before_update: May change the parameters' `grad`.
        after_step: Gets the step's number and loss, and ends the training by returning True.
        steps_taken: By the run that this one resumes.
    """
    losses: list[float] = []
    skipped = 0  # In a row.
    for step, batch in enumerate(batches, steps_taken + 1):
        passes = _as_passes(batch)
        for _ in range(_ATTEMPTS):  # An overflow lowers float16's loss scale.
            loss = _mean_loss(module.train(), passes)
            if before_update:
                before_update()
            optimizer.step(1 / len(passes))
            is_applied = math.isfinite(optimizer.grad_norm or 0)
            module.lazy_reset_grad()
            if is_applied:
                break
        losses.append(loss)
        if not is_applied:
            message = f"step {step} is skipped, since its gradients are not finite."
            warnings.warn(message, TrainingWarning, stacklevel=2)
        if (skipped := 0 if is_applied else skipped + 1) == _MOST_SKIPPED_IN_A_ROW:
            break
        if schedule:
            schedule.step()
        if after_step and after_step(step, loss):
            break
    if skipped and skipped in (_MOST_SKIPPED_IN_A_ROW, len(losses)):
        raise ModelError(
            f"the gradients were not finite from step {step - skipped + 1} on, so nothing is "
            f"learnt. {IF_NOT_FINITE}"
        )
    return losses


def evaluate(module: Module, batches: Iterable[Batch | Pass]) -> float:
    """The eval model's mean loss. Batches count alike, and passes by their weights."""
    return _mean_loss(module.eval(), (b if isinstance(b, Pass) else Pass(b, 1) for b in batches))


def shuffled_batches(
    examples: Sequence[E], size: int, steps: int, seed: int = 0, steps_taken: int = 0
) -> Iterator[list[E]]:
    """The examples of each step that is left. Their order follows from the epoch's number alone,
    so a run can resume."""
    per_epoch = math.ceil(len(examples) / size)
    for epoch, its_steps in itertools.groupby(range(steps_taken, steps), lambda s: s // per_epoch):
        order = np.random.default_rng([seed, epoch]).permutation(len(examples))
        for step in its_steps:
            first = step % per_epoch * size
            yield [examples[index] for index in order[first : first + size]]


def run(module: Module, batch: Batch) -> tuple[NDArray[Any], ...]:
    """The loss and any further outputs, in the Module's mode."""
    names = module.input_names()
    if missing := [name for name in names if name not in batch]:
        raise ModelError(f"the model takes {missing[0]!r}, but a batch holds only {list(batch)}.")
    outputs = module(*(batch[name] for name in names))
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _as_passes(batch: Batch | Sequence[Pass]) -> Sequence[Pass]:
    return [Pass(batch, 1)] if isinstance(batch, Mapping) else batch


def _mean_loss(module: Module, passes: Iterable[Pass]) -> float:
    losses, weights = zip(*((run(module, part.batch)[0].item(), part.weight) for part in passes))
    loss = float(np.average(losses, weights=weights)) if len(losses) > 1 else float(losses[0])
    if not math.isfinite(loss):
        raise ModelError(f"the loss became {loss}. {IF_NOT_FINITE}")
    return loss
