"""Finds the same tensor in two models by its values, whatever its name and layout."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnxgrad.checking._graph import Array, Arrays

_QUANTILES = 16
_MOST_CANDIDATES = 8
_MOST_AXES = 5  # That are tried in every order.


def comparable(x: Array) -> Array:
    """In float64. Exporters mask with -inf or with the lowest float, which both become -inf."""
    wide = x.astype(np.float64)
    return (
        np.where(wide <= float(np.finfo(x.dtype).min), -np.inf, wide)
        if x.dtype.kind == "f"
        else wide
    )


def gaps(a: Array, b: Array) -> Array:
    """Each element's absolute difference: zero between two NaN, and infinite from one."""
    a, b = comparable(a), comparable(b)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return np.where(np.isnan(gap), np.inf, gap)


def magnitude(x: Array) -> float:
    """The largest absolute value among the elements that are finite and not masked."""
    x = comparable(x)
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def difference(a: Array, b: Array, floor: float = 0) -> float:
    """The largest difference, relative to the largest element or to `floor` if that is larger."""
    if a.shape != b.shape:
        return math.inf
    gap = float(gaps(a, b).max(initial=0))
    return gap and gap / (max(magnitude(a), magnitude(b), floor) or 1)


def _layouts(b: Array, like: Array) -> Iterator[Array]:
    """The ways to give `b` the shape of `like`: by a reshape, or by reordering its axes."""
    if b.size != like.size:
        return
    yield b.reshape(like.shape)
    core, wanted = b.squeeze(), like.squeeze().shape
    if core.ndim == len(wanted) <= _MOST_AXES:
        for order in itertools.islice(itertools.permutations(range(core.ndim)), 1, None):
            if tuple(core.shape[axis] for axis in order) == wanted:
                yield core.transpose(order).reshape(like.shape)


def aligned(b: Array, like: Array) -> Array:
    """`b` in the layout that is nearest to `like`; as it is, if their sizes differ."""
    options = list(_layouts(b, like)) or [b]
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda option: float(np.minimum(gaps(like, option), 1e30).sum()))


class Index:
    """The tensors of one model, to be looked up by value."""

    def __init__(self, tensors: Arrays) -> None:
        self._tensors = tensors
        self._places = {name: index / len(tensors) for index, name in enumerate(tensors)}
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            self._names[tensor.size].append(name)
        self._profiles = {
            size: np.stack([_profile(tensors[name]) for name in names])
            for size, names in self._names.items()
        }

    def find(self, name: str, x: Array, place: float, tolerance: float) -> dict[str, float]:
        """The tensors that equal `x`, best first, each with its difference.

        Among equals, the same name comes first, and then the nearest `place` (from 0 to 1).
        """
        if x.size not in self._names:
            return {}
        distances = gaps(self._profiles[x.size], _profile(x)).max(axis=1)
        near = itertools.compress(self._names[x.size], distances <= 2 * tolerance * magnitude(x))
        ranked = sorted(near, key=lambda other: (other != name, abs(self._places[other] - place)))
        found = {
            other: difference(x, aligned(self._tensors[other], x))
            for other in ranked[:_MOST_CANDIDATES]
        }
        best_first = sorted(found, key=found.__getitem__)
        return {other: found[other] for other in best_first if found[other] <= tolerance}


def _profile(x: Array) -> Array:
    """A few quantiles: no layout changes them, and they differ no more than the elements do."""
    if x.size == 0:
        return np.zeros(_QUANTILES)
    return comparable(np.sort(x, axis=None)[np.linspace(0, x.size - 1, _QUANTILES).astype(int)])
