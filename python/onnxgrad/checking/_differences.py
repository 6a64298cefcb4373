"""Judges a gradient by finite differences whose own error is estimated.

A gradient g is tested by its slopes along a few directions. Along g, a wrong size shows best.
Along a direction of standard normal elements, any error e shows, with a size of about |e|.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxgrad.checking._graph import Array, Arrays
from onnxgrad.checking._results import Check, Verdict
from onnxgrad.checking._rounding import MARGIN

Loss = Callable[[Mapping[str, Array]], float]  # Of the variables that differ from the base point.

_RANDOM_DIRECTIONS = 2
# Steps are fractions of the variable's norm. They form a ladder with this ratio between its rungs.
_SMALLEST_STEP = 1e-7
_LARGEST_STEP = 0.1
_SMALL_SCALE = 0.3  # Smaller elements, such as a fresh bias, may take the steps of this size.
_RATIO = 3.0
_RUNGS = (0, 1, -1, 2, -2, 3, 4)  # In the order in which they are tried.


@dataclass(frozen=True)
class _Slope:
    value: float
    error: float


@dataclass(frozen=True)
class _Rung:
    step: float
    slope: float  # The central difference.
    bend: float  # Half the gap between the two one-sided differences.


def norm(array: Array) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


class Differences:
    """Finite differences of `loss` around `point`."""

    def __init__(self, loss: Loss, point: Arrays, epsilon: float, rng: np.random.Generator) -> None:
        """`epsilon` is the precision of the coarsest float type that the model computes in."""
        self._loss, self._point, self._rng = loss, point, rng
        self._base = loss({})
        self._noise = self._measure_noise(max(1e-5, 4 * epsilon))

    def noisier(self, noise: float) -> "Differences":
        """The same, for a loss that may err by `noise`, however smooth it looks from close by."""
        twin = copy.copy(self)
        twin._noise = max(self._noise, noise)
        return twin

    def check(self, name: str, gradient: Array, tolerance: float, negligible: float) -> Check:
        """An error whose norm is below `negligible` may be nothing but rounding."""
        if gradient.shape != self._point[name].shape:
            shapes = f"{list(gradient.shape)}, not {list(self._point[name].shape)}"
            return Check(name, Verdict.DISAGREES, math.inf, f"the gradient has the shape {shapes}")
        if not np.isfinite(gradient).all():
            return Check(name, Verdict.DISAGREES, math.inf, "the gradient holds NaN or infinity")
        if gradient.size == 0:
            return Check(name, Verdict.AGREES, 0.0, "empty")
        gradient = gradient.astype(np.float64)
        size, checks = norm(gradient), []
        for index in range(0 if size > negligible else 1, 1 + _RANDOM_DIRECTIONS):
            direction = self._rng.normal(size=gradient.shape) if index else gradient / size
            claim = float(np.vdot(gradient, direction))
            slope = self._slope(name, direction, claim, tolerance * size)
            checks.append(_judge(name, claim, slope, size, tolerance, negligible))
            if checks[-1].verdict is Verdict.DISAGREES:
                return checks[-1]
        return max(checks, key=lambda check: (check.verdict is Verdict.UNDECIDED, check.difference))

    def _measure_noise(self, step: float) -> float:
        """The scatter of the loss around a parabola, along a short line through the point."""
        line = {
            name: self._rng.standard_normal(x.shape, np.float32) * (step * _typical(x))
            for name, x in self._point.items()
        }
        offsets = np.linspace(-1, 1, 9)
        rises = [
            self._loss({name: x + offset * line[name] for name, x in self._point.items()})
            - self._base
            for offset in offsets
        ]
        if not np.isfinite(rises).all():
            return math.inf
        scatter = rises - np.polyval(np.polyfit(offsets, rises, 2), offsets)
        # A float32 loss may not move at all along so short a line.
        dtype = np.float32 if float(np.float32(self._base)) == self._base else np.float64
        return max(1.5 * float(scatter.std()), float(np.spacing(dtype(abs(self._base)))))

    def _slope(self, name: str, direction: Array, claim: float, allowed: float) -> _Slope:
        """Climbs the ladder until two neighbouring rungs confirm `claim`, or gives the best."""
        x = self._point[name]
        unit = _typical(x) * math.sqrt(x.size) / norm(direction)
        # The smallest step that is clear of the noise crosses the fewest kinks.
        wanted = 10 * self._noise / allowed if allowed else math.inf
        largest = _LARGEST_STEP * unit * max(1, _SMALL_SCALE / _typical(x))
        first = min(max(wanted, _SMALLEST_STEP * unit), largest / _RATIO)
        rungs: list[_Rung] = []
        for step in (first * _RATIO**power for power in _RUNGS):
            if step > 1.01 * largest:
                continue
            up, down = (self._loss({name: x + t * direction}) - self._base for t in (step, -step))
            rungs.append(_Rung(step, (up - down) / (2 * step), (up + down) / (2 * step)))
            rungs.sort(key=lambda rung: rung.step)
            best = self._best(rungs, 2)
            if abs(best.value - claim) + best.error <= allowed:
                return best
        return self._best(rungs, 3)  # Two rungs can coincide by chance; an alarm needs more.

    def _best(self, rungs: list[_Rung], count: int) -> _Slope:
        """The slope from those `count` neighbouring rungs that agree best."""
        best = _Slope(0.0, math.inf)
        for start in range(len(rungs) - count + 1):
            low, *others = rungs[start : start + count]
            # Where the loss is smooth, the bend grows with the step. At a kink, it does not.
            noise = self._noise / low.step
            spread = sum(
                abs(rung.slope - low.slope) + abs(low.bend - rung.bend * low.step / rung.step)
                for rung in others
            ) / len(others)
            # Steps that are all too long give slopes near zero, which agree only in being small.
            has_settled = spread <= MARGIN * noise + 0.1 * abs(low.slope)
            if has_settled and noise + spread < best.error:
                best = _Slope(low.slope, noise + spread)
        return best


def _typical(x: Array) -> float:
    """The root mean square of the elements, or 1 if that is zero."""
    return norm(x) / math.sqrt(max(x.size, 1)) or 1.0


def _judge(
    name: str, claim: float, slope: _Slope, size: float, tolerance: float, negligible: float
) -> Check:
    gap = abs(slope.value - claim)
    difference = gap / (max(size, abs(slope.value)) or 1)
    if gap + slope.error <= tolerance * size:
        return Check(name, Verdict.AGREES, difference)
    if max(size, slope.error) <= negligible and abs(slope.value) <= MARGIN * slope.error:
        return Check(name, Verdict.AGREES, 0.0, "zero on these inputs")
    if math.isinf(slope.error):
        return Check(name, Verdict.UNDECIDED, math.inf, "the differences do not settle at any step")
    found = f"slope {claim:.5g} by the gradient, {slope.value:.5g} ± {slope.error:.1g} by the loss"
    if gap > max(tolerance * size, negligible) + MARGIN * slope.error:
        return Check(name, Verdict.DISAGREES, difference, found)
    reason = "too small to tell from rounding" if size <= negligible else "the loss is too rough"
    return Check(name, Verdict.UNDECIDED, difference, f"{found}: {reason}")
