"""The dims that tensors declare, and their sizes."""

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping

import onnx

Dims = list[int | str]

_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def declared_dims(value: onnx.ValueInfoProto) -> list[int | str | None]:
    """Paddle writes -1 or "?" where a dim has no name."""
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else (None if d.dim_param in ("", "?") else d.dim_param)
        for d in value.type.tensor_type.shape.dim
    ]


def named_dims(inputs: Iterable[onnx.ValueInfoProto]) -> dict[str, Dims]:
    """By input. Dims without a name are ?0, ?1 and so on, as in the generator's report."""
    numbers = itertools.count()
    return {
        value.name: [f"?{next(numbers)}" if dim is None else dim for dim in declared_dims(value)]
        for value in inputs
    }


def symbols_in(dim: str) -> list[str]:
    """The names in a dim such as "past + length". What is no arithmetic is one name."""
    term = _parse(dim)
    if term is None:
        return [dim]
    names = (node.id for node in ast.walk(term) if isinstance(node, ast.Name))
    return [name for name in names if name not in ("min", "max")]


def size_of(dim: int | str, sizes: Mapping[str, int]) -> int:
    """Raises KeyError for a name without a size."""
    if isinstance(dim, int):
        return dim
    term = _parse(dim)
    return (
        sizes[dim] if term is None or dim in sizes else max(_evaluate(term, sizes.__getitem__), 0)
    )


@functools.lru_cache(maxsize=1024)
def _parse(dim: str) -> ast.expr | None:
    try:
        term = ast.parse(dim, mode="eval").body
        _evaluate(term, lambda _: 1)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return term


def _evaluate(term: ast.expr, size: Callable[[str], int]) -> int:
    match term:
        case ast.Name(id=symbol):
            return size(symbol)
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, size)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            a, b = _evaluate(left, size), _evaluate(right, size)
            return _ARITHMETIC[type(op)](a, b) if b or not isinstance(op, ast.FloorDiv) else 0
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=operands):
            return (min if name == "min" else max)(_evaluate(side, size) for side in operands)
    raise ValueError("no arithmetic")
