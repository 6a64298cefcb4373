"""Measures how far rounding alone can move a model's results.

A saturated Sigmoid is right only to a fixed number of decimal places, and a slope such as
y * (1 - y) then has no right digit at all. Such a difference is no fault of the artifacts.
"""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import TensorProto, helper

from onnxgrad.checking._graph import Arrays, Graph, with_nested

MARGIN = 4.0  # How many times its estimated error a difference must exceed to count.

_RUNS = 7
_ROUNDED_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT)
# Their kernels' errors stay the same as the result nears zero.
_ABSOLUTE = frozenset(
    {"Elu", "Erf", "GRU", "Gelu", "LSTM", "Log", "LogSoftmax", "Mish", "RNN", "Selu"}
    | {"Sigmoid", "Softmax", "SoftmaxCrossEntropyLoss", "Softplus", "Tanh"}
)
# Others are left alone, since a backward pass may test their results for equality.
_RELATIVE = frozenset({"Conv", "ConvTranspose", "Div", "Exp", "Gemm", "MatMul", "ReduceSum"})


def shaken_runs(graph: Graph, outputs: Collection[str], feeds: Arrays) -> Iterable[Arrays]:
    """The results of a few runs in which nodes err at random, by as much as their kernels may."""
    shaken = graph.copy()
    moving = graph.dependents(graph.inputs, outputs)
    for seed, node in enumerate(graph.nodes(outputs)):
        is_absolute = any(inner.op_type in _ABSOLUTE for inner in with_nested([node]))
        if not is_absolute and node.op_type not in _RELATIVE:
            continue
        rounded = [n for n in node.output if n in moving and graph.types.get(n) in _ROUNDED_TYPES]
        exact = {name: shaken.fresh_name() for name in rounded}
        shaken.put(node, node.input, [exact.get(name, name) for name in node.output])
        for name, y in exact.items():
            shaken.types[y] = graph.types[name]
            del shaken.producers[name]
            shaken.replace(name, _with_error(shaken, y, is_absolute, seed))
    run = shaken.runner(outputs)
    return (run(feeds) for _ in range(_RUNS))


def _with_error(graph: Graph, y: str, is_absolute: bool, seed: int) -> str:
    dtype, single = graph.types[y], TensorProto.FLOAT
    epsilon = np.float32(np.finfo(helper.tensor_dtype_to_np_dtype(dtype)).eps)
    # Only the sign is random, since a smaller error would round away.
    sign = graph.add("Sign", [_noise_like(graph, graph.cast(y, single), seed)], single)
    error = graph.add("Mul", [sign, graph.constant(np.array(epsilon))], single)
    if not is_absolute:
        error = graph.add("Add", [error, graph.constant(np.ones((), np.float32))], single)
    return graph.add("Add" if is_absolute else "Mul", [y, graph.cast(error, dtype)], dtype)


def _noise_like(graph: Graph, x: str, seed: int) -> str:
    single = TensorProto.FLOAT
    if graph.opset < 22:
        return graph.add("RandomNormalLike", [x], single, seed=float(seed))
    # From there on, onnxruntime draws only in Dropout, whose seeds 0 and 1 give the same.
    one, half, true = (graph.constant(np.array(v)) for v in (np.float32(1), np.float32(0.5), True))
    ones = graph.add("Expand", [one, graph.add("Shape", [x], TensorProto.INT64)], single)
    two_or_zero = graph.add("Dropout", [ones, half, true], single, seed=seed + 1)
    return graph.add("Sub", [two_or_zero, one], single)
