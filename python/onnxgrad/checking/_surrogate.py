"""The smooth, repeatable function whose derivative the training model claims to compute.

A training model's own loss is no such function: Dropout draws anew in each run, a quantizer is a
staircase that the gradient passes straight through, a stopped tensor still moves, and any step
that is large enough for float32 crosses kinks. So one run is recorded, and the surrogate holds
these parts to what they were in that run.
"""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxgrad.checking._graph import FLOAT_TYPES, SAMPLERS, Array, Arrays, Graph, attributes_of

STAIRCASES = frozenset({"Ceil", "Floor", "Hardmax", "Round", "Sign"})
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})

_KINKED = frozenset({"Abs", "Clip", "HardSigmoid", "LeakyRelu", "Relu"})
_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
_AVERAGES = frozenset({"AveragePool", "GlobalAveragePool"})
_INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_REAL = TensorProto.FLOAT


def prepare_recording(graph: Graph, loss: str, stopped: Collection[str]) -> list[str]:
    """Adds masks and indices to the nodes' outputs, and returns what `Surrogate` needs."""
    names = list(stopped)
    for node in graph.nodes([loss]):
        if node.op_type == "Dropout" and len(node.input) == 3 and node.input[2]:
            mask = "".join(node.output[1:]) or graph.fresh_name()
            graph.put(node, node.input, [node.output[0], mask])
            names += [mask, *node.input[1:]]
        elif node.op_type == "MaxPool" and not attributes_of(node).get("storage_order"):
            indices = "".join(node.output[1:]) or graph.fresh_name()
            graph.put(node, node.input, [node.output[0], indices])
            names.append(indices)
        elif node.op_type in SAMPLERS:
            names += node.output
        elif node.op_type in STAIRCASES | QUANTIZERS | _KINKED | _CONVOLUTIONS | _AVERAGES:
            names += [*node.input, *node.output]
        elif node.op_type == "DequantizeLinear" and node.input[0] in graph.producers:
            names += [*node.input[1:], *node.output]
        elif node.op_type in _INTEGER_PRODUCTS:
            names += node.input[2:]
    return [name for name in names if name]


class Surrogate:
    """Builds the function step by step in `graph`, a copy of the training model."""

    def __init__(self, graph: Graph, loss: str, variables: Collection[str], record: Arrays) -> None:
        self.graph = graph.copy()
        self._nodes = graph.nodes([loss])
        self._moving = graph.dependents(variables, [loss])
        self._record = record

    def fix_randomness(self) -> None:
        graph, record = self.graph, self._record
        for node in self._nodes:
            if node.op_type in SAMPLERS:
                self.hold(node.output)
            elif node.op_type == "Dropout" and len(node.input) == 3 and node.input[2]:
                (x, ratio, training), (y, mask) = node.input, node.output
                rate = float(record[ratio].item()) if ratio else 0.5
                factor = record[mask] / (1 - rate) if record[training] else np.array(1)
                factor = factor.astype(helper.tensor_dtype_to_np_dtype(graph.types[y]))
                graph.replace(y, graph.add("Mul", [x, graph.constant(factor)], graph.types[y]))
                self.hold([mask])

    def hold(self, names: Collection[str]) -> None:
        for name in names:
            if name in self._record:
                self.graph.replace(name, self.graph.constant(self._record[name]))

    def level_staircases(self, slope: float) -> None:
        """Rounding and the like have the slope 0, or 1 under a straight-through custom rule."""
        for node in self._nodes:
            if node.op_type in STAIRCASES and node.input[0] in self._moving:
                x, y = node.input[0], node.output[0]
                self.graph.replace(y, self._line(x, self._record[x], self._record[y], slope))

    def straighten_kinks(self) -> None:
        """Extends the straight piece that each element was on. Rarer kinks stay."""
        graph, record = self.graph, self._record
        for node in self._nodes:
            y = node.output[0]
            if y not in self._moving or graph.types.get(y) not in FLOAT_TYPES:
                continue
            x = node.input[0] if node.input else ""
            if node.op_type in _KINKED and not self._moving.intersection(node.input[1:]):
                slope = _slope_of_piece(node, record[x], record[y])
                graph.replace(y, self._line(x, record[x], record[y], slope))
            elif node.op_type == "MaxPool" and node.output[-1] != y and node.output[-1] in record:
                graph.replace(y, self._take(x, record[node.output[-1]]))

    def convolve_changes(self) -> None:
        """Convolutions and averages have no float64 kernel. As they are linear in each operand,
        they can work on the operands' changes, which float32 then holds to seven digits."""
        graph, record = self.graph, self._record
        for node in self._nodes:
            y = node.output[0]
            if node.op_type not in _CONVOLUTIONS | _AVERAGES or y not in self._moving:
                continue
            x, *weights = filter(None, node.input)
            terms = [[self._change(x), *weights[:1], *map(self._change, weights[1:])]]
            if self._moving.intersection(weights[:1]):
                terms.append([graph.constant(record[x]), self._change(weights[0])])
            total, dtype = graph.constant(record[y]), graph.types[y]
            for operands in terms:
                term = graph.add(node.op_type, operands, dtype, **attributes_of(node))
                total = graph.add("Add", [total, term], dtype)
            graph.replace(y, total)

    def unround_quantizers(self) -> None:
        """Makes quantized tensors real numbers, up to the nodes that read them as such.

        Raises KeyError for element types that numpy lacks, which the record does not hold.
        """
        graph, real = self.graph, set[str]()
        for node in self._nodes:
            y = node.output[0]
            if node.op_type in QUANTIZERS and y in self._moving:
                graph.replace(y, self._quantize(node))
                self.hold(node.output[1:])
            elif not real.intersection(node.input) or node.op_type in ("Shape", "Size"):
                continue
            elif node.op_type == "DequantizeLinear":
                graph.replace(y, graph.cast(self._dequantize(node), graph.types[y]))
                continue
            elif node.op_type in _INTEGER_PRODUCTS:
                graph.replace(y, self._multiply(node))
            elif node.op_type == "Cast":
                continue
            else:  # It only moves elements, or else the surrogate will not load.
                graph.types[y] = _REAL
            real.add(y)

    def _line(self, x: str, x0: Array, y0: Array, slope: Array | float) -> str:
        """y0 + slope * (x - x0)."""
        graph, dtype = self.graph, self.graph.types[x]
        line = graph.add("Mul", [x, graph.constant(np.asarray(slope, x0.dtype))], dtype)
        offset = np.asarray(y0 - slope * np.where(slope == 0, 0, x0), x0.dtype)
        return graph.add("Add", [line, graph.constant(offset)], dtype) if offset.any() else line

    def _change(self, x: str) -> str:
        return self.graph.add("Sub", [x, self.graph.constant(self._record[x])], self.graph.types[x])

    def _take(self, x: str, positions: Array) -> str:
        graph, dtype = self.graph, self.graph.types[x]
        flat = graph.add("Reshape", [x, graph.constant(np.array([-1], np.int64))], dtype)
        return graph.add("Gather", [flat, graph.constant(positions)], dtype)

    def _quantize(self, node: NodeProto) -> str:
        graph, record = self.graph, self._record
        x, levels = graph.cast(node.input[0], _REAL), record[node.output[0]]
        x0 = record[node.input[0]].astype(np.float32)
        if node.op_type == "DynamicQuantizeLinear":
            return self._line(x, x0, levels, 1 / record[node.output[1]])
        scale, zero, scale0 = self._grid(node, x0.shape)
        unclipped = np.round(x0 / scale0) + zero
        steps = graph.add("Div", [x, scale], _REAL)
        return self._line(steps, x0 / scale0, levels, unclipped == levels)

    def _dequantize(self, node: NodeProto) -> str:
        graph = self.graph
        scale, zero, _ = self._grid(node, self._record[node.output[0]].shape)
        centered = graph.add("Sub", [node.input[0], graph.constant(zero)], _REAL)
        return graph.add("Mul", [centered, scale], _REAL)

    def _grid(self, node: NodeProto, shape: tuple[int, ...]) -> tuple[str, Array, Array]:
        """The scale as a tensor, the zero point and the recorded scale, spread over `shape`."""
        graph, attributes = self.graph, attributes_of(node)
        scale0 = self._record[node.input[1]].astype(np.float32)
        index = np.arange(scale0.size).reshape(scale0.shape)
        axis = attributes.get("axis", 1)
        if block := attributes.get("block_size"):
            index = index.take(np.arange(shape[axis]) // block, axis)
        elif scale0.size > 1:
            index = index.reshape([-1] + [1] * (len(shape) - 1 - axis % len(shape)))
        else:
            index = index.reshape(())
        has_zero = any(node.input[2:])
        zero = self._record[node.input[2]] if has_zero else np.zeros_like(scale0)
        return (
            self._take(graph.cast(node.input[1], _REAL), index),
            np.asarray(zero.ravel()[index], np.float32),
            scale0.ravel()[index],
        )

    def _multiply(self, node: NodeProto) -> str:
        graph, operands = self.graph, []
        for position in (0, 1):
            operand = graph.cast(node.input[position], _REAL)
            if name := "".join(node.input[position + 2 : position + 3]):
                zero = self._record[name].astype(np.float32)
                if zero.ndim == 1 and zero.size > 1 and node.op_type == "ConvInteger":
                    kernel = graph.constants[node.input[1]]
                    zero = zero.reshape([-1] + [1] * (len(kernel.dims) - 1))
                elif zero.ndim == 1 and position == 0:
                    zero = zero[:, None]
                operand = graph.add("Sub", [operand, graph.constant(zero)], _REAL)
            operands.append(operand)
        return graph.add(_INTEGER_PRODUCTS[node.op_type], operands, _REAL, **attributes_of(node))


def _slope_of_piece(node: NodeProto, x: Array, y: Array) -> Array:
    alpha = attributes_of(node).get("alpha")
    match node.op_type:
        case "Abs":
            return np.asarray(np.sign(x))
        case "Clip":
            return np.asarray(x == y)
        case "HardSigmoid":
            return np.where((y > 0) & (y < 1), 0.2 if alpha is None else alpha, 0)
        case "LeakyRelu":
            return np.where(x > 0, 1, 0.01 if alpha is None else alpha)
    return np.asarray(x > 0)
