"""Looks into, and adds to, the ModelProto that blocks share with their users."""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx
from onnx import helper

from onnxgrad import _core
from onnxgrad._arguments import assign, wrong_type
from onnxgrad.errors import ModelError, UnknownNameError
from onnxgrad.onnxblock import _weights

Infos = dict[str, onnx.ValueInfoProto]


def value_names(model: onnx.ModelProto) -> Iterator[str]:
    """The names that the main graph defines."""
    yield from (value.name for value in model.graph.input)
    yield from (tensor.name for tensor in model.graph.initializer)
    for node in model.graph.node:
        yield from node.output


def as_names(result: object) -> list[str]:
    """The one or several names that a block returned."""
    names = [result] if isinstance(result, str) else result
    if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
        return list(names)
    raise wrong_type("what `build` returns", "a tensor's name or a tuple of names", result)


def standard_opset(model: onnx.ModelProto) -> int:
    for entry in reversed(model.opset_import):
        if entry.domain in ("", "ai.onnx"):
            return int(entry.version)
    raise ModelError("the model imports no opset of ai.onnx. Add one to its opset_import.")


def import_domain(model: onnx.ModelProto, domain: str, version: int) -> None:
    if domain and all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(domain, version))


def inferred_graph(model: onnx.ModelProto, origin: Path | None) -> onnx.GraphProto:
    """The graph with its shapes, and with inputs in place of large weights. Checks each node."""
    options = _core.ShapeOptions()
    assign(options, data_directory=None if origin is None else origin.absolute().parent)
    light = _weights.without_large_weights(model).SerializeToString()
    return onnx.ModelProto.FromString(_core.infer_shapes(light, options)).graph


def class_axis(model: onnx.ModelProto, origin: Path | None, scores: str) -> int | None:
    """The axis that generate_artifacts would take for the classes, if the model tells."""
    light = _weights.without_large_weights(model).SerializeToString()
    return _core.find_class_axis(light, scores, origin.absolute().parent if origin else Path())


def infer(model: onnx.ModelProto, origin: Path | None) -> Infos:
    """The type of each value. Inputs and outputs keep the user's names for their dims."""
    graph = inferred_graph(model, origin)
    infos = {
        tensor.name: helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
    }
    infos |= {info.name: info for info in (*graph.value_info, *graph.output, *graph.input)}
    for declared in model.graph.output:
        labels = declared.type.tensor_type.shape.dim
        dims = infos[declared.name].type.tensor_type.shape.dim
        for label, dim in zip(labels, dims) if len(labels) == len(dims) else ():
            if label.dim_param and not dim.HasField("dim_value"):
                dim.dim_param = label.dim_param
    return infos


def find(infos: Infos, name: object) -> onnx.ValueInfoProto:
    """A copy of the value's name and type."""
    if not isinstance(name, str):
        raise wrong_type("a block's argument", "a tensor's name", name)
    if name not in infos or not infos[name].type.WhichOneof("value"):
        raise UnknownNameError(
            f"the model has no tensor {name!r} of a known type. If an operator that onnxgrad does "
            "not know computes it, add a value_info for it."
        )
    return onnx.ValueInfoProto(name=name, type=infos[name].type)


def sizes(info: onnx.ValueInfoProto) -> list[_core.Dim]:
    """The dims that are numbers; the others are unknown."""
    dims = info.type.tensor_type.shape.dim
    return [_core.Dim(dim.dim_value) if dim.dim_value > 0 else _core.Dim() for dim in dims]


def set_outputs(model: onnx.ModelProto, origin: Path | None, names: Sequence[str]) -> None:
    infos = infer(model, origin)
    outputs = [find(infos, name) for name in names]
    graph = model.graph
    # For an unknown operator, the declaration of its output is all there is to know its type by.
    described = {info.name for info in (*graph.input, *graph.value_info)} | set(names)
    graph.value_info.extend(info for info in graph.output if info.name not in described)
    del graph.output[:]
    graph.output.extend(outputs)


def add_library_block(
    model: onnx.ModelProto,
    body: Callable[..., _core.Value],
    inputs: Sequence[onnx.ValueInfoProto],
    output: str,
) -> str:
    """Appends the nodes that `body` builds from the inputs, in the model's opset.

    Its constants become nodes, not initializers, so that nobody takes them for parameters.
    """
    types = {info.name: _builder_type(info) for info in inputs}
    # The names show in messages. Only the block's own output has a name that may not be taken.
    formals = {name: "output " if name == "output" else name for name in types}

    def call(*values: _core.Value) -> _core.Value:
        by_name = dict(zip(types, values))
        return body(*(by_name[info.name] for info in inputs))

    signature = [(formals[name], type_) for name, type_ in types.items()]
    block = onnx.ModelProto.FromString(_core.build_model(signature, call, standard_opset(model)))
    actuals = {formal: name for name, formal in formals.items()} | {"output": output, "": ""}
    constants = [
        helper.make_node("Constant", [], [tensor.name], tensor.name + "/Constant", value=tensor)
        for tensor in block.graph.initializer
    ]
    for node in (*constants, *block.graph.node):
        node.name = f"{output}/{node.name}"
        for names in (node.input, node.output):
            names[:] = [actuals.get(name, f"{output}/{name}") for name in names]
        model.graph.node.append(node)
    if block.graph.node[-1].domain:
        result = copy.deepcopy(block.graph.output[0])
        result.name = output
        model.graph.value_info.append(result)
    for entry in block.opset_import:
        import_domain(model, entry.domain, entry.version)
    return output


def _builder_type(info: onnx.ValueInfoProto) -> _core.Type:
    if info.type.HasField("sequence_type"):
        return _core.SequenceType(info.type.sequence_type.elem_type.tensor_type.elem_type)
    tensor = info.type.tensor_type
    return _core.Type(tensor.elem_type, sizes(info) if tensor.HasField("shape") else None)
