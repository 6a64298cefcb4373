"""Runs the optimizer model on the parameters and gradients of a Module."""

import functools
import math
import numbers
import warnings
from collections.abc import Iterable

import numpy as np
from onnxruntime import NodeArg

from onnxgrad import _core
from onnxgrad._arguments import StrPath, wrong_type
from onnxgrad.api._buffer import Buffer, declared_type, element_type
from onnxgrad.api._session import BoundModel, open_session, providers_for
from onnxgrad.api._sources import Content, as_source
from onnxgrad.api.checkpoint_state import OptimizerProgress
from onnxgrad.api.module import Module
from onnxgrad.api.parameters import Parameter
from onnxgrad.errors import Error, ModelError, OptionError, TrainingWarning

_INPUT_ROLES = ("learning_rate", "step", "parameter", "gradient", "optimizer_state")
# Not every checkpoint has these, and each may start at zero at any step.
_OPTIONAL_STATES = {_core.REMAINDER_STATE, _core.LOSS_SCALE_STATE}


class Optimizer:
    """Goes on from the checkpoint's optimizer state. Without one, the learning rate is 0.001."""

    def __init__(self, optimizer_uri: StrPath | Content, module: Module) -> None:
        if not isinstance(module, Module):
            raise wrong_type("module", "a Module", module)
        self._module = module
        self._progress: OptimizerProgress = module._state._progress or OptimizerProgress()
        weights = {p.name: module._weights[p.name] for p in module._trainable}
        session = open_session(
            as_source("optimizer_uri", optimizer_uri, module._external_data),
            module._options,
            providers_for(module._device),
            [(name, _type_of(weight)) for name, weight in weights.items()],
        )
        self._rate = Buffer((), np.dtype(np.float32))
        self._step = Buffer((), np.dtype(np.int64))
        signature = module._signature(session)
        _check_fits(signature, set(weights))
        # Each tensor, by its role and what it belongs to. The optimizer model is safe in place.
        buffers = {("learning_rate", "", ""): self._rate, ("step", "", ""): self._step}
        declared = {value.name: value for value in session.get_inputs()}
        states: dict[str, dict[str, NodeArg]] = {name: {} for name in weights}
        for port in signature.inputs:
            if port.role == "optimizer_state":
                states[port.of][port.state] = declared[port.name]
        for parameter in module._trainable:
            name = parameter.name
            buffers["parameter", name, ""] = weights[name]
            for state, buffer in self._state_of(parameter, states[name]).items():
                buffers["optimizer_state", name, state] = buffer
        self._session, self._signature, self._buffers = session, signature, buffers
        self._model = self._bind(module._gradients)
        self._norm: float | None = None
        self._skips_by_itself = any(port.role == "gradient_norm" for port in signature.outputs)
        self._skipped_in_a_row = 0
        module._state._progress = self._progress

    def step(self, grad_scale: float = 1.0) -> None:
        """Updates the parameters with `grad_scale` times the gradients, such as 1/4 for the mean of
        four batches. The gradients stay: see `Module.lazy_reset_grad`.

        Gradients that are not finite change nothing, and ten such steps in a row raise an error.
        """
        module = self._module
        module._require_loaded()
        if grad_scale != 1:
            _check_number("grad_scale", grad_scale)
            module._accumulator.scale(float(grad_scale))
        if module._has_stale_gradients():
            raise Error(
                "step() has no gradients: no train step has run since lazy_reset_grad(). Call the "
                "module in train mode, then step(), then lazy_reset_grad()."
            )
        self._rate.write(self._progress.learning_rate)
        self._step.write(self._progress.step + 1)
        model = self._model if grad_scale == 1 else self._scaled_model
        if self._skips_by_itself:
            self._norm = float(model.run()[0])
        else:
            gradients = module._gradients if grad_scale == 1 else module._accumulator.addends
            self._norm = _joint_norm(gradients.values())
            if math.isfinite(self._norm):
                model.run()
        if math.isfinite(self._norm):
            self._progress.step += 1
            self._skipped_in_a_row = 0
            return
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= _core.MOST_SKIPPED_STEPS:
            raise Error(
                f"the gradients of the last {self._skipped_in_a_row} steps were not finite, so "
                "those changed nothing. Check the data for NaN, and for labels or tokens out of "
                "range; or go on from an earlier checkpoint with a lower learning rate or "
                "loss_scale."
            )
        if not self._skips_by_itself:
            message = "step() changed nothing, since the gradients are not finite."
            warnings.warn(message, TrainingWarning, stacklevel=2)

    @property
    def grad_norm(self) -> float | None:
        """The gradients' L2 norm in the last step, after scaling and before clipping."""
        return self._norm

    @functools.cached_property
    def _scaled_model(self) -> BoundModel:
        return self._bind(self._module._accumulator.addends)

    def _bind(self, gradients: dict[str, Buffer]) -> BoundModel:
        buffers = self._buffers | {("gradient", name, ""): g for name, g in gradients.items()}
        reads, writes = (
            {
                p.name: buffers[p.role.removeprefix("next_"), p.of, p.state]
                for p in ports
                if p.role != "gradient_norm"
            }
            for ports in (self._signature.inputs, self._signature.outputs)
        )
        return BoundModel(self._session, reads, writes)

    def set_learning_rate(self, learning_rate: float) -> None:
        _check_number("learning_rate", learning_rate)
        self._progress.learning_rate = float(np.float32(learning_rate))

    def get_learning_rate(self) -> float:
        return self._progress.learning_rate

    def _state_of(self, parameter: Parameter, wanted: dict[str, NodeArg]) -> dict[str, Buffer]:
        held = parameter._optimizer_state
        if not wanted and held.keys() == {"momentum"} and not held["momentum"].view().any():
            held = {}  # onnxruntime-training saves these zeros for its SGD, which has no state.
        is_fresh = held.keys() <= _OPTIONAL_STATES and self._progress.step == 0
        state = {
            name: held.get(name) or Buffer(value.shape, declared_type(value), self._module._device)
            for name, value in wanted.items()
        }
        differs = (held.keys() ^ wanted.keys()) - _OPTIONAL_STATES or any(
            list(state[name].shape) != value.shape for name, value in wanted.items()
        )
        if differs and not is_fresh:
            raise ModelError(
                f"the checkpoint's state for {parameter.name!r} is that of another optimizer. To "
                "change optimizers, save the checkpoint without optimizer state, and load that."
            )
        parameter._optimizer_state = state
        return state


def _joint_norm(gradients: Iterable[Buffer]) -> float:
    # In pieces, which keeps the float32 sums accurate and the copies of 16-bit tensors small.
    piece_size, squares = 1 << 16, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for gradient in gradients:
            flat = gradient.view().ravel()
            for start in range(0, flat.size, piece_size):
                piece = flat[start : start + piece_size]
                piece = piece.astype(np.float32) if piece.itemsize == 2 else piece
                squares += float(np.vdot(piece, piece))
    return math.sqrt(squares)


def _check_number(name: str, number: float) -> None:
    if not isinstance(number, numbers.Real | np.ndarray):
        raise wrong_type(name, "a number", number)
    if not math.isfinite(number):
        raise OptionError(f"{name} must be finite, not {number}")


def _type_of(buffer: Buffer) -> _core.Type:
    return _core.Type(element_type(buffer.dtype), buffer.shape)


def _check_fits(signature: _core.Signature, trainable: set[str]) -> None:
    updated = {port.of for port in signature.outputs if port.role == "next_parameter"}
    strays = sorted(updated ^ trainable)
    strays += [port.name for port in signature.inputs if port.role not in _INPUT_ROLES]
    if strays:
        raise ModelError(
            f"optimizer_uri is not the optimizer model for this Module: only one of the two has "
            f"{strays[0]!r}. Give the optimizer model that was generated with the training model."
        )
