"""Looks into a model, and checks its structure and its declared shapes."""

import numpy as np
import onnx
from model_runs import run


def graphs_in(graph):
    """The graph and all its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(model):
    return [node for graph in graphs_in(model.graph) for node in graph.node]


def operators_in(model):
    """The operators' names as --list-ops spells them."""
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes_in(model)}


def declared_shape(value_info):
    """Each dim as a number, a name or expression, or None."""
    dims = value_info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in dims]


def check_structure(path):
    """What target standard promises of each model."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert {node.domain for node in nodes_in(model)} <= {""}
    for graph in graphs_in(model.graph):
        names = [node.name for node in graph.node]
        assert len(set(names)) == len(names)
        typed = {v.name for v in (*graph.value_info, *graph.output) if _is_typed(v.type)}
        assert not {name for node in graph.node for name in node.output if name} - typed


def _is_typed(type_proto):
    kind = type_proto.WhichOneof("value")
    return bool(kind) and (kind != "tensor_type" or type_proto.tensor_type.elem_type != 0)


def check_shapes(model, feeds):
    """Runs the model unoptimized, and compares each declared shape with the real one.

    Returns all the values of the main graph by name.
    """
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    graph = exposed.graph
    declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    tensors = {name: v for name, v in declared.items() if v.type.HasField("tensor_type")}
    produced = {name for node in graph.node for name in node.output}
    extra = (produced & tensors.keys()) - {value.name for value in graph.output}
    graph.output.extend(tensors[name] for name in sorted(extra))
    values = run(exposed, feeds, optimize=False) | feeds

    sizes, has_loop = {}, "Loop" in operators_in(model)
    for value in (*model.graph.input, *tensors.values()):
        if value.name not in values or not value.type.tensor_type.HasField("shape"):
            continue
        shape, real = declared_shape(value), np.shape(values[value.name])
        message = f"{value.name} is declared {shape} but is {real}, with {sizes}"
        assert len(shape) == len(real), message
        for dim, size in zip(shape, real, strict=True):
            # docs/shapes.md names the two kinds of empty tensor that differ from their shape.
            is_exempt = size == 0 and isinstance(dim, str) and (has_loop or "max(" in dim)
            assert dim is None or _size_of(dim, size, sizes) == size or is_exempt, message
    return values


def _size_of(dim, real_size, sizes):
    """Evaluates a dim. A name that is new stands for `real_size` from here on."""
    if isinstance(dim, int):
        return dim
    if dim.isidentifier() or dim in sizes:
        return sizes.setdefault(dim, real_size)
    return eval(dim, {"__builtins__": {"min": min, "max": max}}, sizes)
