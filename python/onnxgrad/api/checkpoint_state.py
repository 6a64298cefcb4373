"""All that changes during training: parameters, gradients, optimizer state and properties."""

import difflib
import numbers
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path, choice, wrong_type
from onnxgrad.api._buffer import (
    CPU,
    Array,
    Buffer,
    Device,
    element_type,
    numpy_type,
    to_tensor_data,
)
from onnxgrad.errors import CheckpointWarning, ModelError, OptionError, UnknownKeyError

Property = int | float | str

_FORMATS = {"ort": _core.CheckpointFormat.ort, "safetensors": _core.CheckpointFormat.safetensors}


class Parameter:
    """A tensor of the checkpoint. On the CPU, `data` and `grad` are views that follow training."""

    def __init__(self, stored: _core.CheckpointParameter, nominal: bool) -> None:
        self._name = stored.name
        self._requires_grad = stored.trainable
        self._dtype = numpy_type(stored.data.dtype)
        self._is_loaded = not nominal
        # Of a nominal checkpoint, only a Module knows the shape.
        self._data = None if nominal else Buffer.from_tensor_data(stored.data)
        self._grad: Buffer | None = None
        self._is_ignored = False  # By the latest Module.
        buffers = map(Buffer.from_tensor_data, stored.optimizer_state)
        self._optimizer_state = dict(zip(stored.state_names, buffers))

    @property
    def name(self) -> str:
        return self._name

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @property
    def data(self) -> Array:
        array = self._loaded().shared()
        if self._is_ignored:
            array.flags.writeable = False
        return array

    @data.setter
    def data(self, value: Array) -> None:
        if self._data is None:
            raise ModelError(
                f"the checkpoint is nominal, so the shape of {self._name!r} is not known yet. "
                "Create a Module first."
            )
        if self._is_ignored:
            raise ModelError(
                f"the Module's model holds {self._name!r} as a fixed weight, so a new value would "
                "have no effect. Generate the artifacts with target='ort' and it in frozen_params."
            )
        self._write(self._data, value)
        self._is_loaded = True

    @property
    def grad(self) -> Array | None:
        """The sum of the gradients since the last reset. None if frozen, or without a Module."""
        return None if self._grad is None else self._grad.shared()

    @grad.setter
    def grad(self, value: Array) -> None:
        if self._grad is None:
            raise ModelError(f"{self._name!r} has no gradient: it is frozen, or has no Module yet")
        self._write(self._grad, value)

    def __repr__(self) -> str:
        return f"Parameter(name={self._name}, requires_grad={self._requires_grad})"

    def _write(self, buffer: Buffer, value: Array) -> None:
        array = np.asarray(value)
        if array.shape != buffer.shape or not np.can_cast(array.dtype, self._dtype, "same_kind"):
            raise OptionError(
                f"{self._name!r} is {self._dtype}{list(buffer.shape)}, so it cannot take "
                f"{array.dtype}{list(array.shape)}"
            )
        buffer.write(array)

    def _loaded(self) -> Buffer:
        if self._data is None or not self._is_loaded:
            raise ModelError(
                f"the checkpoint is nominal, and {self._name!r} has no value yet. Load the "
                "parameters first, with copy_buffer_to_parameters(buffer, trainable_only=False)."
            )
        return self._data

    def _move_to(self, device: Device) -> None:
        if self._data is not None:
            self._data = Buffer.holding(self._data.view(), device)
        for name, buffer in self._optimizer_state.items():
            self._optimizer_state[name] = Buffer.holding(buffer.view(), device)


class Parameters:
    """The parameters by name. Iterating gives pairs of a name and a Parameter, sorted."""

    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._by_name = parameters

    def __getitem__(self, name: str) -> Parameter:
        if name not in self._by_name:
            near = difflib.get_close_matches(str(name), self._by_name)
            hint = f". Did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise UnknownKeyError(f"the checkpoint has no parameter {name!r}{hint}")
        self._by_name[name]._loaded()
        return self._by_name[name]

    def __setitem__(self, name: str, value: Array) -> None:
        self[name].data = value

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        return iter(sorted(self._by_name.items()))

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(sorted(self._by_name))


class Properties:
    """The user's values that are saved with a checkpoint. Iterating gives (name, value) pairs."""

    def __init__(self, values: dict[str, Property]) -> None:
        self._by_name = values

    def __getitem__(self, name: str) -> Property:
        if name not in self._by_name:
            raise UnknownKeyError(f"the checkpoint has no property {name!r}")
        return self._by_name[name]

    def __setitem__(self, name: str, value: Property) -> None:
        if not isinstance(name, str):
            raise wrong_type("a property's name", "a str", name)
        self._by_name[name] = _as_stored(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[tuple[str, Property]]:
        return iter(self._by_name.items())

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(list(self._by_name))


def _as_stored(name: str, value: Any) -> Property:
    if isinstance(value, np.ndarray) and value.ndim == 0:  # Such as a loss.
        value = value.item()
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise OptionError(
                f"the property {name!r} does not fit into 64 bits. Store it as a str."
            )
        return int(value)
    if isinstance(value, numbers.Real):
        return float(np.float32(float(value)))
    raise wrong_type(f"the property {name!r}", "an int, a float or a str", value)


@dataclass
class OptimizerProgress:
    step: int = 0  # The number of steps taken.
    learning_rate: float = float(np.float32(0.001))


class CheckpointState:
    """The state that a Module and its Optimizer train. Get one from `load_checkpoint`."""

    def __init__(self, stored: _core.CheckpointState) -> None:
        """Empties `stored`."""
        self._format, self._origin = stored.format, stored.origin
        self._device: Device | None = None  # The first Module decides.
        self._properties = Properties(stored.properties)
        self._progress = None
        if stored.optimizer is not None:
            self._progress = OptimizerProgress(
                stored.optimizer.step, stored.optimizer.learning_rate
            )
        # One at a time, so that the weights are never in memory twice.
        pending, stored.parameters = stored.parameters[::-1], []
        parameters = [Parameter(pending.pop(), stored.nominal) for _ in range(len(pending))]
        self._parameters = Parameters({parameter.name: parameter for parameter in parameters})

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: StrPath) -> "CheckpointState":
        """Reads a checkpoint of either target, full or nominal."""
        return cls(_core.load_checkpoint(as_path("checkpoint_uri", checkpoint_uri)))

    @classmethod
    def save_checkpoint(
        cls,
        state: "CheckpointState",
        checkpoint_uri: StrPath,
        include_optimizer_state: bool = False,
        *,
        format: Literal["ort", "safetensors"] | None = None,
    ) -> None:
        """Saves atomically: whatever stops it, the path has the earlier checkpoint or this one.

        `format` defaults to safetensors for a name that ends so, and else to the one loaded.
        """
        path = as_path("checkpoint_uri", checkpoint_uri)
        if format is None and path.suffix == ".safetensors":
            format = "safetensors"
        chosen = choice("format", format, _FORMATS)
        stored = state._as_stored(
            state._format if chosen is None else chosen, include_optimizer_state
        )
        _core.save_checkpoint(stored, path)

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @property
    def properties(self) -> Properties:
        return self._properties

    def _as_stored(
        self, format: _core.CheckpointFormat | None = None, with_optimizer: bool = False
    ) -> _core.CheckpointState:
        """Borrows the buffers, so it must be used before the next step."""
        stored = _core.CheckpointState()
        stored.format = self._format if format is None else format
        stored.properties, stored.origin = dict(self._properties), self._origin
        parameters = list(self._parameters._by_name.values())
        stored.nominal = bool(parameters) and not any(p._is_loaded for p in parameters)
        if with_optimizer and self._progress is not None and not stored.nominal:
            stored.optimizer = _core.OptimizerProgress(
                self._progress.step, self._progress.learning_rate
            )
        stored.parameters = [_stored_parameter(parameter, stored) for parameter in parameters]
        return stored

    def _join(self, model_origin: str, used: list[Parameter]) -> None:
        """Refuses a model with other frozen weights or adapters than the state was trained with."""
        stored = _core.CheckpointState()
        stored.origin, names = self._origin, {parameter.name for parameter in used}
        others = [p for name, p in self._parameters if name not in names and p._is_loaded]
        stored.parameters = [_stored_parameter(parameter, stored) for parameter in others]
        for warning in _core.check_origin(stored, model_origin, names):
            warnings.warn(warning, CheckpointWarning, stacklevel=3)
        self._origin = model_origin or self._origin
        for name, parameter in self._parameters:
            parameter._is_ignored = name not in names

    def _settle_on(self, device: Device) -> None:
        if self._device not in (None, device):
            raise OptionError(
                f"another Module keeps this state on {self._device.kind}:{self._device.number}. "
                "Load the checkpoint once for each device."
            )
        if self._device is None and device != CPU:
            for _, parameter in self._parameters:
                parameter._move_to(device)
        self._device = device


def _stored_parameter(
    parameter: Parameter, stored: _core.CheckpointState
) -> _core.CheckpointParameter:
    name, trainable = parameter.name, parameter.requires_grad
    if stored.nominal:
        nothing = _core.TensorData(element_type(parameter._dtype), [], b"")
        return _core.CheckpointParameter(name, nothing, trainable)
    data = parameter._loaded().view()
    state, names = [], []
    if stored.optimizer is not None and trainable:
        state = [buffer.view() for buffer in parameter._optimizer_state.values()]
        names = list(parameter._optimizer_state)
        if not state and stored.format == _core.CheckpointFormat.ort:
            state = [np.zeros(data.shape, data.dtype)]  # onnxruntime-training's SGD wants one.
    return _core.CheckpointParameter(
        name, to_tensor_data(data), trainable, [to_tensor_data(array) for array in state], names
    )
