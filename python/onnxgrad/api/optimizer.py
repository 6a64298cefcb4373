"""Runs the optimizer model on the parameters and gradients of a Module."""

import math
import numbers

import numpy as np
from onnxruntime import InferenceSession

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.api._buffer import Buffer, element_type
from onnxgrad.api._session import BoundModel, open_session, providers_for
from onnxgrad.api.checkpoint_state import OptimizerProgress, Parameter
from onnxgrad.api.module import Module
from onnxgrad.errors import ModelError, OptionError

_STATE_SUFFIXES = ("_exp_avg", "_exp_avg_sq", "_momentum")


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
        reads = {"learning_rate": self._rate, "step": self._step} | weights | module._gradients
        state_names = _find_state(session, set(reads), module._trainable)
        updated = dict(weights)
        for parameter in module._trainable:
            names = state_names[parameter.name]
            updated.update(zip(names, self._state_of(parameter, len(names))))
        # Each tensor is updated in place. That is safe because whatever reads its old value leads
        # to the new one, and so runs before the elementwise node that writes that.
        writes = {f"{name}_next": buffer for name, buffer in updated.items()}
        self._model = BoundModel(session, reads | updated, writes)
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

    def _state_of(self, parameter: Parameter, count: int) -> list[Buffer]:
        weight = self._module._weights[parameter.name]
        if not parameter._optimizer_state and self._progress.step == 0:
            dtype = np.dtype(np.float64 if weight.dtype == np.float64 else np.float32)
            parameter._optimizer_state = [
                Buffer(weight.shape, dtype, self._module._device) for _ in range(count)
            ]
        if count not in (0, len(parameter._optimizer_state)):
            raise ModelError(
                f"the checkpoint's state for {parameter.name!r} is that of another optimizer. To "
                "change optimizers, save the checkpoint without optimizer state, and load that."
            )
        return parameter._optimizer_state


def _type_of(buffer: Buffer) -> _core.Type:
    return _core.Type(element_type(buffer.dtype), buffer.shape)


def _find_state(
    session: InferenceSession, known: set[str], trainable: list[Parameter]
) -> dict[str, list[str]]:
    """The names of each parameter's state. With `known`, they must be all of the inputs."""
    inputs = {value.name for value in session.get_inputs()}
    others = inputs - known
    names = {
        p.name: [p.name + s for s in _STATE_SUFFIXES if p.name + s in others] for p in trainable
    }
    if strays := sorted(inputs ^ known.union(*names.values())):
        raise ModelError(
            f"optimizer_uri is not the optimizer model for this Module: only one of the two has "
            f"{strays[0]!r}. Give the optimizer model that was generated with the training model."
        )
    return names
