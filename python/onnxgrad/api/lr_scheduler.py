"""Schedules of the learning rate."""

import math

from onnxgrad.api.optimizer import Optimizer
from onnxgrad.errors import OptionError


class LinearLRScheduler:
    """Raises the rate from 0 to `initial_lr` during the warm-up, then lowers it to 0 at the total.

    It follows the optimizer's count of steps, so it has no state of its own to save.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        if min(warmup_step_count, total_step_count) < 0:
            raise OptionError("warmup_step_count and total_step_count cannot be negative")
        self._optimizer = optimizer
        self._warmup, self._total, self._peak = warmup_step_count, total_step_count, initial_lr
        self.step()

    def step(self) -> None:
        """Sets the rate for the optimizer's next step. Call it after `Optimizer.step`."""
        taken = self._optimizer._progress.step
        if taken < self._warmup:
            factor = taken / self._warmup
        else:
            factor = self._decay(max(0, self._total - taken) / max(1, self._total - self._warmup))
        self._optimizer.set_learning_rate(self._peak * factor)

    def _decay(self, share_left: float) -> float:
        return share_left


class CosineLRScheduler(LinearLRScheduler):
    """Warms up in the same way, then follows half a cosine to 0 at the total."""

    def _decay(self, share_left: float) -> float:
        return (1 - math.cos(math.pi * share_left)) / 2
