"""Turns blocks into the loss and the optimizer that the library's pipeline takes."""

import copy
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.errors import FileAccessError, InvalidFileError, ModelError
from onnxgrad.onnxblock import _graph
from onnxgrad.onnxblock.blocks import _NEW_LAYER_KEY, Block
from onnxgrad.onnxblock.loss.loss import _Loss
from onnxgrad.onnxblock.model_accessor import ModelAccessor, editing, empty_model
from onnxgrad.onnxblock.onnxblock import TrainingBlock


def add_loss(
    model: onnx.ModelProto | StrPath, loss: Block, input_names: Sequence[str] | None
) -> tuple[ModelAccessor, list[str]]:
    """A copy of the model with the block's nodes, and the names that the block returned."""
    if isinstance(loss, TrainingBlock):
        raise wrong_type("loss", "a Block that adds no backward pass itself", loss)
    if isinstance(model, onnx.ModelProto):
        accessor = ModelAccessor(copy.deepcopy(model))
    else:
        path = as_path("model", model, "an onnx.ModelProto or a path")
        accessor = ModelAccessor(_load_graph(path), path)
    graph = accessor.model.graph
    if not input_names:
        input_names = [output.name for output in graph.output]
        if type(loss).__module__ == _Loss.__module__ and len(input_names) != 1:
            raise ModelError(
                f"{type(loss).__name__} reads one tensor, but the model has the outputs "
                f"{input_names}. Choose with loss_input_names."
            )
    own_weights = {tensor.name for tensor in graph.initializer}
    with editing(accessor):
        results = _graph.as_names(loss(*input_names))
    _make_constants(graph, own_weights)
    return accessor, results


def build_optimizer(optimizer: Block, report: _core.Report) -> bytes:
    """The block gets the parameters' names, types and shapes, but not their values."""
    trainable, frozen = (
        [
            onnx.TensorProto(
                name=entry.name,
                data_type=int(entry.type.dtype),
                dims=[dim.constant() or 0 for dim in entry.type.shape or ()],
            )
            for entry in entries
        ]
        for entries in (report.trainable, [*report.frozen, *report.statistics])
    )
    with editing(ModelAccessor(empty_model(report.opset))):
        optimizer((trainable, frozen))
        return bytes(optimizer.to_model_proto().SerializeToString())  # type: ignore[attr-defined]


def _make_constants(graph: onnx.GraphProto, own_weights: set[str]) -> None:
    """Keeps the loss's own tensors, such as class weights, from being trained by default."""
    for index in reversed(range(len(graph.initializer))):
        name = graph.initializer[index].name
        marks = [entry.key for entry in graph.initializer[index].metadata_props]
        if name not in own_weights and _NEW_LAYER_KEY not in marks:
            tensor = graph.initializer.pop(index)
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))


def _load_graph(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise FileAccessError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise InvalidFileError(f"{str(path)!r} is not an ONNX model, or is damaged")
    return model
