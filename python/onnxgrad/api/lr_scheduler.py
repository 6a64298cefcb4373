"""Schedules of the learning rate."""

from onnxgrad.api.optimizer import Optimizer


class LinearLRScheduler:
    """Raises the rate from 0 to `initial_lr` during the warm-up, then lowers it to 0 at the total.

    It follows the optimizer's count of steps, so it has no state of its own to save.
    """

    _is_cosine = False

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        self._optimizer = optimizer
        self._warmup, self._total, self._peak = warmup_step_count, total_step_count, initial_lr
        self.step()

    def step(self) -> None:
        """Sets the rate for the optimizer's next step. Call it after `Optimizer.step`."""
        self._optimizer._core.follow(self._is_cosine, self._warmup, self._total, self._peak)


class CosineLRScheduler(LinearLRScheduler):
    """Warms up in the same way, then follows half a cosine to 0 at the total."""

    _is_cosine = True
