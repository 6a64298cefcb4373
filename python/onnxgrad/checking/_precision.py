"""Runs a loss in float64 as far as onnxruntime has the kernels.

A float32 loss has seven digits, and most of them cancel in a finite difference. Where a node has
to stay in float32, the rounding of its many elements largely averages out.
"""

import functools
from collections.abc import Collection

import onnx
from onnx import NodeProto, TensorProto, helper

from onnxgrad.checking._graph import FLOAT_TYPES, Graph

_DOUBLE = "tensor(double)"
_FAILS_IN_FLOAT64 = ("GRU", "LSTM")  # They have a kernel, which refuses to run.


def widen(graph: Graph, loss: str, variables: Collection[str], *, nodes: bool) -> tuple[Graph, str]:
    """A copy that takes `variables` as float64, and the name of its loss.

    With `nodes`, what depends on them is also computed in float64. Each tensor stays available in
    its own type under its own name, for the nodes that cannot.
    """
    wide_graph = graph.copy()
    moving = graph.dependents(variables, [loss])
    wide: dict[str, str] = {}

    def declare(name: str) -> str:
        wide[name] = wide_name(name)
        wide_graph.types[wide[name]] = TensorProto.DOUBLE
        return wide[name]

    def widened(name: str) -> str:
        if graph.types.get(name) in FLOAT_TYPES and name not in wide:
            wide[name] = wide_graph.cast(name, TensorProto.DOUBLE)
        return wide.get(name, name)

    for name in variables:
        value = helper.make_tensor_value_info(declare(name), TensorProto.DOUBLE, None)
        wide_graph.inputs[value.name] = value
        if name in graph.inputs:
            wide_graph.replace(name, wide_graph.cast(value.name, graph.types[name]))

    for node in graph.nodes([loss]) if nodes else []:
        if not moving.intersection(node.output):
            continue
        if node.op_type == "Cast" and all(
            graph.types.get(name) in FLOAT_TYPES for name in (*node.input, *node.output)
        ):
            wide[node.output[0]] = widened(node.input[0])
        elif followers := _outputs_in_float64(graph, node):
            outputs = [declare(name) if name in followers else name for name in node.output]
            wide_graph.put(node, map(widened, node.input), outputs)
            for name in followers:
                del wide_graph.producers[name]
                wide_graph.replace(name, wide_graph.cast(wide[name], graph.types[name]))
    return wide_graph, widened(loss)


def wide_name(name: str) -> str:
    return f"{name}:onnxgrad.checking:float64"


def _outputs_in_float64(graph: Graph, node: NodeProto) -> list[str]:
    """The outputs that become float64 with the inputs; none if the node cannot run so."""
    has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
    if node.domain or has_subgraph or node.op_type in _FAILS_IN_FLOAT64:
        return []
    try:
        schema = onnx.defs.get_schema(node.op_type, graph.opset)
    except onnx.defs.SchemaError:
        return []
    variables = {
        schema.inputs[min(index, len(schema.inputs) - 1)].type_str
        for index, name in enumerate(node.input)
        if graph.types.get(name) in FLOAT_TYPES
    }
    allowed = {c.type_param_str for c in schema.type_constraints if _DOUBLE in c.allowed_type_strs}
    has_kernel = any(
        first <= schema.since_version <= last
        and all(_DOUBLE in constraints.get(variable, [_DOUBLE]) for variable in variables)
        for (first, last), constraints in _kernels().get(node.op_type, [])
    )
    if not has_kernel or not variables <= allowed:
        return []
    return [
        name
        for index, name in enumerate(node.output)
        if name and schema.outputs[min(index, len(schema.outputs) - 1)].type_str in variables
    ]


@functools.cache
def _kernels() -> dict[str, list[tuple[tuple[int, int], dict[str, list[str]]]]]:
    """By operator, the range of versions and the element types of each CPU kernel."""
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    kernels: dict[str, list[tuple[tuple[int, int], dict[str, list[str]]]]] = {}
    for kernel in getattr(state, "get_all_opkernel_def", list)():  # Not every build has the list.
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            entry = (kernel.version_range, kernel.type_constraints)
            kernels.setdefault(kernel.op_name, []).append(entry)
    return kernels
