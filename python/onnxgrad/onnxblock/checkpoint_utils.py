"""Moves parameters between TensorProtos and checkpoint files."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.errors import ModelError, OptionError
from onnxgrad.onnxblock import _weights


def save_checkpoint(
    parameters: tuple[Sequence[onnx.TensorProto], Sequence[onnx.TensorProto]],
    path_to_checkpoint: StrPath,
    nominal_checkpoint: bool = False,
) -> None:
    """Writes (trainable, frozen) tensors as a checkpoint of ONNX Runtime's training API."""
    if not isinstance(parameters, tuple | list) or len(parameters) != 2:
        raise wrong_type("parameters", "the two lists of TrainingBlock.parameters()", parameters)
    saved = [
        _as_parameter(tensor, trainable)
        for tensors, trainable in zip(parameters, (True, False))
        for tensor in tensors
    ]
    for name, count in Counter(parameter.name for parameter in saved).items():
        if count > 1:
            raise OptionError(f"{count} parameters are named {name!r}. Give each once.")
    state = _core.CheckpointState()
    state.nominal = nominal_checkpoint
    state.parameters = saved
    _core.save_checkpoint(state, as_path("path_to_checkpoint", path_to_checkpoint))


def load_checkpoint_to_model(path_to_checkpoint: StrPath, model: onnx.ModelProto) -> None:
    """Gives each weight of the model the value that the checkpoint has under its name, if any.

    A value of another type or shape is refused, and the model is then left as it was.
    """
    if not isinstance(model, onnx.ModelProto):
        raise wrong_type("model", "an onnx.ModelProto", model)
    path = as_path("path_to_checkpoint", path_to_checkpoint)
    state = _core.load_checkpoint(path)
    if state.nominal:
        raise ModelError(f"{str(path)!r} is a nominal checkpoint, without values. Load a full one.")
    values = {parameter.name: parameter.data for parameter in state.parameters}
    matched = [(name, t) for name, t in _weights.named_tensors(model.graph) if name in values]
    for name, tensor in matched:
        data = values[name]
        if (int(data.dtype), data.dims) != (tensor.data_type, list(tensor.dims)):
            raise ModelError(
                f"{name!r} is {_core.Type(data.dtype, data.dims)} in the checkpoint, but "
                f"{_core.Type(tensor.data_type, list(tensor.dims))} in the model. Load the "
                "checkpoint into the model that it was made from."
            )
    for name, tensor in matched:
        _weights.set_data(tensor, bytes(values[name]))


def _as_parameter(tensor: onnx.TensorProto, trainable: bool) -> _core.CheckpointParameter:
    if not isinstance(tensor, onnx.TensorProto):
        raise wrong_type("a parameter", "an onnx.TensorProto", tensor)
    content = (
        _weights.with_data(tensor, None).raw_data
        or np.ascontiguousarray(numpy_helper.to_array(tensor)).tobytes()
    )
    data = _core.TensorData(tensor.data_type, list(tensor.dims), content)
    return _core.CheckpointParameter(tensor.name, data, trainable)
