"""Works out which sizes of the inputs would give a failing node's operands the dims it wants."""

import bisect
import contextlib
import functools
from collections.abc import Iterator, Mapping

from onnxgrad.checking._dims import Dims, declared_dims, size_of, symbols_in
from onnxgrad.checking._probe import Obstacle
from onnxgrad.errors import Error
from onnxgrad.shapes import infer_shapes

_LARGEST_SIZE = 2**18


class OperandDims:
    """The library's shape inference only suggests sizes here; a run decides."""

    def __init__(self, obstacle: Obstacle, input_dims: Mapping[str, Dims]) -> None:
        model = obstacle.graph.extract([n for n in obstacle.operands if n in obstacle.graph])
        aliases: dict[str, str] = {}  # Names such as ?0 cannot be part of an expression.
        for value in model.graph.input:
            for declared, dim in zip(
                value.type.tensor_type.shape.dim, input_dims.get(value.name, [])
            ):
                if isinstance(dim, str):
                    declared.dim_param = aliases.setdefault(dim, f"size{len(aliases)}")
        with contextlib.suppress(Error):
            model = infer_shapes(model)
        self._meanings = {alias: dim for dim, alias in aliases.items()}
        values = [
            v for v in (*model.graph.input, *model.graph.output) if v.name in obstacle.operands
        ]
        self._dims = [dim for value in values for dim in declared_dims(value)]
        self._dims += [
            dim
            for name in obstacle.operands
            for dim in obstacle.graph.dims(name)
            if isinstance(dim, int)
        ]

    def numbers(self) -> list[int]:
        return [dim for dim in self._dims if isinstance(dim, int)]

    def solve(
        self, group: list[str], numbers: list[int], sizes: Mapping[str, int]
    ) -> Iterator[int]:
        """The smallest sizes of the group's symbols at which a dim equals one of `numbers`."""

        def size_at(dim: str, size: int) -> int:
            changed = {**sizes, **dict.fromkeys(group, size)}
            return size_of(dim, {s: size_of(self._meanings[s], changed) for s in symbols_in(dim)})

        for dim in self._dims:
            if not isinstance(dim, str) or not self._meanings.keys() >= set(symbols_in(dim)):
                continue
            used = {s for alias in symbols_in(dim) for s in symbols_in(self._meanings[alias])}
            for number in numbers if used.issuperset(group) else []:
                key = functools.partial(size_at, dim)
                size = bisect.bisect_left(range(_LARGEST_SIZE), number, key=key)
                if size and size_at(dim, size) == number:
                    yield size
