"""Runs the training and eval models on a CheckpointState."""

import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import InferenceSession, OrtValue, SessionOptions

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_list, as_path, assign, wrong_type
from onnxgrad.api._accumulator import Accumulator
from onnxgrad.api._buffer import Array, Buffer, Device, declared_type, element_type, owning_value
from onnxgrad.api._session import (
    BoundModel,
    Provider,
    check_providers,
    metadata_of,
    open_session,
    providers_for,
    renew_shared_arena,
    signature_of,
)
from onnxgrad.api._sources import Content, HeldEvalModel, as_source, manifest_of, origin_of
from onnxgrad.api.checkpoint_state import CheckpointState
from onnxgrad.api.parameters import Parameter
from onnxgrad.errors import CheckpointWarning, ModelError, OptionError

_STORED_ROLES = ("parameter", "statistic", "frozen")


class Module:
    """Calling it runs a train step, or after `eval()` an eval step.

    Args:
        train_model_uri: The training model, of either target: a path, or the file's bytes.
        state: Its parameters, which the Module and the Optimizer update in place.
        eval_model_uri: Needed for `eval()`, for `predict` and for exporting.
        device: Where the state lives and the optimizer runs: "cpu", "cuda" or "cuda:N".
        session_options: For all sessions, the Optimizer's too.
        providers: Execution providers for the training and eval models, as InferenceSession takes
            them. The default is the one of `device`.
        external_data: For models that come as bytes, the content of their data files by name.
    """

    def __init__(
        self,
        train_model_uri: StrPath | Content,
        state: CheckpointState,
        eval_model_uri: StrPath | Content | None = None,
        device: str = "cpu",
        session_options: SessionOptions | None = None,
        *,
        providers: Sequence[Provider] | None = None,
        external_data: Mapping[str, Content] | None = None,
    ) -> None:
        if not isinstance(state, CheckpointState):
            raise wrong_type("state", "a CheckpointState", state)
        self.training = True
        self._state = state
        self._device = Device.parse(device)
        self._options = session_options
        providers = as_list("providers", providers) or providers_for(self._device)
        check_providers([*providers, *providers_for(self._device)])
        self._providers = providers

        self._external_data = external_data or {}
        source = as_source("train_model_uri", train_model_uri, self._external_data)
        self._stored, self._recomputes = set(state.parameters._by_name), False
        if manifest := manifest_of(source, "training"):
            # The models of version 0.1 do not say which inputs a checkpoint must supply.
            inputs = manifest.models["training"].inputs
            self._stored |= {port.name for port in inputs if port.role in _STORED_ROLES}
            self._recomputes = manifest.recompute
        if session_options is None:
            renew_shared_arena()
            weakref.finalize(self, renew_shared_arena)
        self._session = open_session(source, self._options, providers, recomputes=self._recomputes)
        self._parameters = self._find_parameters(self._session)
        self._gradient_names = self._outputs_with_role("gradient")
        self._trainable = [p for p in self._parameters if p.name in self._gradient_names]
        self._check_trainable()
        state._join(metadata_of(self._session, _core.ORIGIN_KEY), self._parameters)
        state._settle_on(self._device)
        self._weights = self._allocate_weights()
        self._gradients = self._allocate_gradients()
        # A statistic gets a second buffer, as the step may still read the first while writing it.
        self._statistic_names = self._outputs_with_role("next_statistic")
        self._next_statistics = {
            output: Buffer(self._weights[name].shape, self._weights[name].dtype, self._device)
            for name, output in self._statistic_names.items()
        }
        self._loss_scale = self._find_loss_scale()
        self._first_step = self._bind_train_step(self._gradients)
        self._overwrites_gradients = True
        self._train_steps = 0
        self._is_loaded = False

        self._eval_model = None
        if eval_model_uri is not None:
            source = as_source("eval_model_uri", eval_model_uri, self._external_data)
            self._eval_model = HeldEvalModel(source)
            if origin_of(source) != metadata_of(self._session, _core.ORIGIN_KEY):
                raise ModelError(
                    "eval_model_uri has other frozen weights or adapters than train_model_uri. "
                    "Give the two models of one set of artifacts."
                )

    def __call__(self, /, *user_inputs: Any, **named: Any) -> Any:
        """Takes arrays or OrtValues, by name or in the order of `input_names()`.

        Returns one output as it is and several as a tuple: OrtValues if all inputs are.
        """
        self._require_loaded()
        inputs = self._current().in_order(user_inputs, named)
        outputs = self._train(inputs) if self.training else self._eval_step.run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def predict(self, /, *user_inputs: Any, **named: Any) -> Any:
        """The forward model's own outputs in inference mode, whatever the Module's mode.

        It needs no labels, and ignores those that are given by name.
        """
        self._require_loaded()
        model = self._prediction
        labels = set(self._first_step.input_names) - set(model.input_names)
        named = {name: value for name, value in named.items() if name not in labels}
        outputs = model.run(model.in_order(user_inputs, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def train(self, mode: bool = True) -> "Module":
        self.training = mode
        return self

    def eval(self) -> "Module":
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """Makes the next train step overwrite the gradients, rather than add to them."""
        self._overwrites_gradients = True

    def input_names(self) -> list[str]:
        return list(self._current().input_names)

    def output_names(self) -> list[str]:
        return list(self._current().output_names)

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        """The number of elements."""
        return sum(self._weights[p.name].size for p in self._chosen(trainable_only))

    def get_contiguous_parameters(self, trainable_only: bool = False) -> OrtValue:
        """A flat copy of the parameters, in the order of the training model's inputs.

        Where they are bfloat16 or of several float types, it has a type that holds them all.
        """
        dtype = self._common_type(trainable_only)
        parts = [parameter._loaded().view().ravel() for parameter in self._chosen(trainable_only)]
        flat = np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.zeros(0, dtype)
        return owning_value(flat, self._device)

    def copy_buffer_to_parameters(
        self, buffer: OrtValue | Array, trainable_only: bool = True
    ) -> None:
        """The reverse of `get_contiguous_parameters`, whose default differs."""
        if trainable_only:
            self._require_loaded()
        flat = np.asarray(buffer.numpy() if hasattr(buffer, "numpy") else buffer).ravel()
        size, dtype = self.get_parameters_size(trainable_only), self._common_type(trainable_only)
        if flat.size != size or flat.dtype != dtype:
            raise OptionError(
                f"with trainable_only={trainable_only}, the buffer must be {dtype}[{size}], but it "
                f"is {flat.dtype}[{flat.size}]. Use the trainable_only that it was made with."
            )
        start = 0
        for parameter in self._chosen(trainable_only):
            weight = self._weights[parameter.name]
            parameter.data = (
                flat[start : start + weight.size]
                .reshape(weight.shape)
                .astype(weight.dtype, copy=False)
            )
            start += weight.size

    def export_model_for_inferencing(
        self, inference_model_uri: StrPath, graph_output_names: Iterable[str]
    ) -> None:
        """Writes the part of the eval model that computes these tensors, with today's weights."""
        if self._eval_model is None or not isinstance(self._eval_model.source, Path):
            raise OptionError(
                "exporting needs the eval model. Pass its path as eval_model_uri to the Module."
            )
        self._require_loaded()
        names = as_list("graph_output_names", graph_output_names)
        if not names:
            raise OptionError("graph_output_names is empty. Name the outputs to export.")
        options = _core.ExportOptions()
        assign(options, output_names=names)
        path = as_path("inference_model_uri", inference_model_uri)
        report = _core.export_model(
            self._eval_model.source, path, options, self._state._as_stored()
        )
        for warning in report.warnings:
            warnings.warn(warning, CheckpointWarning, stacklevel=2)

    def _train(self, inputs: Sequence[Any]) -> list[Any]:
        self._train_steps += 1
        if self._overwrites_gradients or not self._gradients:
            outputs = self._first_step.run(inputs)
            self._overwrites_gradients = False
            if "_accumulator" in vars(self):
                self._accumulator.restart()
        else:
            outputs = self._later_step.run(inputs)
            self._accumulator.add()
        updated = {n: self._next_statistics[out].view() for n, out in self._statistic_names.items()}
        if all(np.isfinite(statistic).all() for statistic in updated.values()):
            for name, statistic in updated.items():
                self._weights[name].write(statistic)
        return outputs

    @functools.cached_property
    def _accumulator(self) -> Accumulator:
        """Only those who accumulate pay for a second set of gradients."""
        threads = self._options.intra_op_num_threads if self._options else 0
        return Accumulator(self._gradients, self._device, threads)

    @functools.cached_property
    def _later_step(self) -> BoundModel:
        return self._bind_train_step(self._accumulator.addends)

    def _has_stale_gradients(self) -> bool:
        """Whether they were reset, and neither computed nor assigned since."""
        if not self._overwrites_gradients or self._train_steps == 0:
            return False
        assigned = [p for p in self._trainable if p._grad_is_assigned]
        for parameter in assigned:
            parameter._grad_is_assigned = False
        return not assigned

    def _bind_train_step(self, gradients: dict[str, Buffer]) -> BoundModel:
        writes = {self._gradient_names[name]: buffer for name, buffer in gradients.items()}
        reads = self._weights | self._loss_scale
        return BoundModel(self._session, reads, writes | self._next_statistics)

    def _find_loss_scale(self) -> dict[str, Buffer]:
        """The state of a dynamic loss scale, which the Optimizer updates, by its input's name."""
        return {
            port.name: self._state.parameters._by_name[port.of]._optimizer_state.setdefault(
                port.state, Buffer((), np.dtype(np.float32), self._device)
            )
            for port in self._signature(self._session).inputs
            if port.role == "optimizer_state"
        }

    def _current(self) -> BoundModel:
        return self._first_step if self.training else self._eval_step

    @functools.cached_property
    def _eval_step(self) -> BoundModel:
        """Only those who evaluate pay for a second session."""
        return self._open_eval_model("eval mode", predicts=False)

    @functools.cached_property
    def _prediction(self) -> BoundModel:
        return self._open_eval_model("predict", predicts=True)

    def _open_eval_model(self, purpose: str, predicts: bool) -> BoundModel:
        if self._eval_model is None:
            raise OptionError(f"{purpose} needs the eval model. Pass eval_model_uri to the Module.")
        with self._eval_model.as_it_was() as source:
            session = open_session(
                source, self._options, self._providers, (), predicts, self._recomputes
            )
        weights = {p.name: _allocated(p._data) for p in self._find_parameters(session)}
        return BoundModel(session, weights, {})

    def _require_loaded(self) -> None:
        if not self._is_loaded:
            for parameter in self._parameters:
                parameter._loaded()
            self._is_loaded = True

    def _chosen(self, trainable_only: bool) -> list[Parameter]:
        return self._trainable if trainable_only else self._parameters

    def _common_type(self, trainable_only: bool) -> np.dtype[Any]:
        examples = {parameter._dtype: parameter.name for parameter in self._chosen(trainable_only)}
        names = {dtype.name for dtype in examples}
        if ("bfloat16" in names or len(names) > 1) and all("float" in name for name in names):
            return np.dtype(np.float64 if "float64" in names else np.float32)
        if len(examples) > 1:
            listed = ", ".join(f"{name!r} is {dtype}" for dtype, name in examples.items())
            raise ModelError(
                f"one buffer cannot hold parameters of several types: {listed}. Use "
                "trainable_only=True, or `state.parameters`."
            )
        return next(iter(examples), np.dtype(np.float32))

    def _signature(self, session: InferenceSession) -> _core.Signature:
        return signature_of(session, self._stored)

    def _outputs_with_role(self, role: str) -> dict[str, str]:
        """The training model's outputs, by the tensors that they belong to."""
        return {p.of: p.name for p in self._signature(self._session).outputs if p.role == role}

    def _find_parameters(self, session: InferenceSession) -> list[Parameter]:
        """The inputs that the checkpoint supplies, in order."""
        parameters = []
        for value, port in zip(session.get_inputs(), self._signature(session).inputs):
            if port.role not in _STORED_ROLES:
                continue
            if value.name not in self._state.parameters._by_name:
                raise _misfit(f"it lacks {value.name!r}")
            parameter = self._state.parameters._by_name[value.name]
            shape = value.shape if parameter._data is None else list(parameter._data.shape)
            element = onnx.TensorProto.DataType.Name(element_type(parameter._dtype)).lower()
            if value.type != f"tensor({element})" or not _fits(shape, value.shape):
                raise _misfit(
                    f"it has {value.name!r} as {element}{shape}, not {value.type}{value.shape}"
                )
            parameters.append(parameter)
        return parameters

    def _check_trainable(self) -> None:
        used = {parameter.name for parameter in self._parameters}
        for name, parameter in self._state.parameters:
            if parameter.requires_grad and name not in used:
                raise _misfit(f"the training model has no parameter {name!r}")
        outputs = self._signature(self._session).outputs
        if not any(port.role in ("gradient", "input_gradient") for port in outputs):
            raise ModelError("train_model_uri computes no gradient. Give the training model.")

    def _allocate_weights(self) -> dict[str, Buffer]:
        shapes = {value.name: value.shape for value in self._session.get_inputs()}
        for parameter in self._parameters:
            if parameter._data is None:
                parameter._data = Buffer(shapes[parameter.name], parameter._dtype, self._device)
        return {parameter.name: _allocated(parameter._data) for parameter in self._parameters}

    def _allocate_gradients(self) -> dict[str, Buffer]:
        # The model has the last word: a checkpoint from elsewhere does not say what is frozen.
        for parameter in self._parameters:
            parameter._requires_grad = False
        outputs = {value.name: value for value in self._session.get_outputs()}
        for parameter in self._trainable:
            parameter._requires_grad = True
            # With a loss scale, a gradient is wider than its weight.
            dtype = declared_type(outputs[self._gradient_names[parameter.name]])
            if parameter._grad is None or parameter._grad.dtype != dtype:
                parameter._grad = Buffer(self._weights[parameter.name].shape, dtype, self._device)
        return {p.name: _allocated(p._grad) for p in self._trainable}


def _fits(shape: Sequence[Any], declared: Sequence[Any]) -> bool:
    """A declared dim may be symbolic, but a parameter's own may not."""
    return len(shape) == len(declared) and all(
        isinstance(size, int) and (size == dim or not isinstance(dim, int))
        for size, dim in zip(shape, declared)
    )


def _allocated(buffer: Buffer | None) -> Buffer:
    if buffer is None:
        raise ModelError("the eval model has a parameter that the training model lacks.")
    return buffer


def _misfit(cause: str) -> ModelError:
    return ModelError(
        f"the checkpoint does not fit the model: {cause}. Load one of these artifacts; "
        "its load_from then takes what fits from another."
    )
