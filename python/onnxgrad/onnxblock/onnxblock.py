"""The blocks that finish a model: with new outputs, or with a backward pass as well."""

import copy
import json
import warnings
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxgrad import _core, gradients
from onnxgrad._arguments import assign
from onnxgrad.errors import Error, GenerationWarning, ModelError
from onnxgrad.onnxblock import _graph, _weights, model_accessor
from onnxgrad.onnxblock.blocks import Block

Parameters = tuple[list[onnx.TensorProto], list[onnx.TensorProto]]


def _not_built(wanted: str) -> Error:
    return Error(
        f"the block has no {wanted} yet. Call it first, within `with onnxblock.base(...)`."
    )


class ForwardBlock(Block):
    """Makes the names that `build` returns the only outputs of the model."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        accessor = model_accessor.current()
        _graph.set_outputs(accessor.model, accessor.origin, _graph.as_names(result))
        self._model = accessor.model
        return result

    def to_model_proto(self) -> onnx.ModelProto:
        if self._model is None:
            raise _not_built("model")
        return self._model


class TrainingBlock(Block):
    """Differentiates the first name that `build` returns; the others are further outputs.

    Afterwards the accessor's model is the training model, for ONNX Runtime's training API.
    """

    def __init__(self) -> None:
        super().__init__()
        self._trains: dict[str, bool] = {}
        self._models: tuple[onnx.ModelProto, onnx.ModelProto] | None = None
        self._parameters: Parameters | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Trains, or else freezes, a weight; an input gets a gradient. The last call wins."""
        self._trains[argument_name] = bool(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        accessor = model_accessor.current()
        report = self._differentiate(accessor, _graph.as_names(result))
        files = {file.name: file.content for file in report.files}
        training = _weights.parse_with_data(files["training_model.onnx"], files)
        evaluation = _weights.parse_with_data(files["eval_model.onnx"], files)
        repairs = json.loads(files["manifest.json"]).get("repairs", [])
        self._parameters = _stored_tensors(accessor, report, training, repairs)
        accessor.model.CopyFrom(training)
        self._models = accessor.model, evaluation
        for warning in report.warnings:
            warnings.warn(warning, GenerationWarning, stacklevel=2)
        return result

    def parameters(self) -> Parameters:
        """The trainable and the frozen tensors, as `save_checkpoint` and optimizers take them."""
        if self._parameters is None:
            raise _not_built("parameters")
        return self._parameters

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model and the eval model."""
        if self._models is None:
            raise _not_built("models")
        return self._models

    def _differentiate(
        self, accessor: model_accessor.ModelAccessor, outputs: list[str]
    ) -> _core.Report:
        options = _core.Options()
        assign(
            options,
            requires_grad=[name for name, trains in self._trains.items() if trains],
            frozen_params=[name for name, trains in self._trains.items() if not trains],
            additional_output_names=outputs[1:],
            optimizer=_core.CHOICES["optimizer"]["none"],
            dry_run=True,
            return_models=True,
        )
        with _weights.serialized(accessor.model, accessor.origin) as (content, origin):
            return _core.generate_from_bytes(
                content,
                options,
                _core.Leniency(unknown_frozen=True, no_parameters=True, input_buffers=True),
                gradients.registered_rules(),
                lambda model: model.tensor(outputs[0]),
                None,
                origin,
            )


def _stored_tensors(
    accessor: model_accessor.ModelAccessor,
    report: _core.Report,
    training: onnx.ModelProto,
    repairs: list[dict[str, Any]],
) -> Parameters:
    """Copies of the tensors that the training model takes from the checkpoint, in its order."""
    tensors = dict(_weights.named_tensors(accessor.model.graph))
    for repair in repairs:
        if repair["kind"] == "split":
            tensors[repair["name"]] = tensors[repair["source"]]
        elif repair["kind"] == "zero_bias":
            dtype = helper.tensor_dtype_to_np_dtype(tensors[repair["source"]].data_type)
            tensors[repair["name"]] = numpy_helper.from_array(np.zeros(repair["shape"], dtype))
    trainable = {entry.name for entry in report.trainable}
    stored = trainable | {entry.name for entry in (*report.frozen, *report.statistics)}
    parameters: Parameters = [], []
    for name in (value.name for value in training.graph.input if value.name in stored):
        if name not in tensors:
            raise ModelError(
                f"the parameter {name!r} is stored as no tensor. Make it an initializer."
            )
        tensor = copy.deepcopy(_weights.with_data(tensors[name], accessor.origin))
        tensor.name = name
        parameters[0 if name in trainable else 1].append(tensor)
    return parameters
