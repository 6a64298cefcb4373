"""Measures how far rounding alone can move a model's results.

A saturated Sigmoid is right only to a fixed number of decimal places, and a slope such as
y * (1 - y) then has no right digit at all. Such a difference is no fault of the artifacts.
"""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import TensorProto, helper

from onnxgrad.checking._graph import Arrays, Graph, with_nested

MARGIN = 4.0  # How many times its estimated error a difference must exceed to count.

_RUNS = 3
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
            dtype = shaken.types[y] = graph.types[name]
            scale = float(np.finfo(helper.tensor_dtype_to_np_dtype(dtype)).eps)
            single = shaken.cast(y, TensorProto.FLOAT)
            noise = shaken.add(
                "RandomNormalLike", [single], TensorProto.FLOAT, scale=scale, seed=float(seed)
            )
            noise = shaken.cast(noise, dtype)
            if not is_absolute:
                noise = shaken.add("Mul", [y, noise], dtype)
            del shaken.producers[name]
            shaken.replace(name, shaken.add("Add", [y, noise], dtype))
    run = shaken.runner(outputs)
    return (run(feeds) for _ in range(_RUNS))
