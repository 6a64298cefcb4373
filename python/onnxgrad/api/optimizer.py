"""Runs the optimizer model on the parameters and gradients of a Module."""

import math
import numbers

import numpy as np
from onnxruntime import NodeArg

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.api._buffer import Buffer, declared_type, element_type
from onnxgrad.api._session import BoundModel, open_session, providers_for
from onnxgrad.api.checkpoint_state import OptimizerProgress, Parameter
from onnxgrad.api.module import Module
from onnxgrad.errors import ModelError, OptionError

_INPUT_ROLES = ("learning_rate", "step", "parameter", "gradient", "optimizer_state")


class Optimizer:
    """Goes on from the checkpoint's optimizer state. Without one, the learning rate is 0.001."""

    def __init__(self, optimizer_uri: StrPath, module: Module) -> None:
        if not isinstance(module, Module):
            raise wrong_type("module", "a Module", module)
        self._module = module
        self._progress: OptimizerProgress = module._state._progress or OptimizerProgress()
        weights = {p.name: module._weights[p.name] for p in module._trainable}
        session = open_session(
            as_path("optimizer_uri", optimizer_uri),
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
            buffers["gradient", name, ""] = module._gradients[name]
            for state, buffer in self._state_of(parameter, states[name]).items():
                buffers["optimizer_state", name, state] = buffer
        reads, writes = (
            {p.name: buffers[p.role.removeprefix("next_"), p.of, p.state] for p in ports}
            for ports in (signature.inputs, signature.outputs)
        )
        self._model = BoundModel(session, reads, writes)
        module._state._progress = self._progress

    def step(self) -> None:
        """Updates the parameters. The gradients stay: see `Module.lazy_reset_grad`."""
        self._module._require_loaded()
        self._rate.write(self._progress.learning_rate)
        self._step.write(self._progress.step + 1)
        self._model.run()
        self._progress.step += 1

    def set_learning_rate(self, learning_rate: float) -> None:
        if not isinstance(learning_rate, numbers.Real | np.ndarray):
            raise wrong_type("learning_rate", "a number", learning_rate)
        if not math.isfinite(learning_rate):
            raise OptionError(f"learning_rate must be finite, not {learning_rate}")
        self._progress.learning_rate = float(np.float32(learning_rate))

    def get_learning_rate(self) -> float:
        return self._progress.learning_rate

    def _state_of(self, parameter: Parameter, wanted: dict[str, NodeArg]) -> dict[str, Buffer]:
        held = parameter._optimizer_state
        if not wanted and held.keys() == {"momentum"} and not held["momentum"].view().any():
            held = {}  # onnxruntime-training saves these zeros for its SGD, which has no state.
        is_fresh = not held and self._progress.step == 0
        # A 16-bit weight's remainder may start at zero at any step, and version 0.1 saved none.
        state = {
            name: held.get(name) or Buffer(value.shape, declared_type(value), self._module._device)
            for name, value in wanted.items()
        }
        differs = (held.keys() ^ wanted.keys()) - {"remainder"} or any(
            list(state[name].shape) != value.shape for name, value in wanted.items()
        )
        if differs and not is_fresh:
            raise ModelError(
                f"the checkpoint's state for {parameter.name!r} is that of another optimizer. To "
                "change optimizers, save the checkpoint without optimizer state, and load that."
            )
        parameter._optimizer_state = state
        return state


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
