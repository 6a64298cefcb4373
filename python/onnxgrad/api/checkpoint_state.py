"""All that changes during training: parameters, gradients, optimizer state and properties."""

import numbers
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path, choice, wrong_type
from onnxgrad.api._buffer import (
    CPU,
    Device,
    element_type,
    to_tensor_data,
)
from onnxgrad.api._sources import Content
from onnxgrad.api.parameters import Parameter, Parameters
from onnxgrad.errors import CheckpointWarning, OptionError, UnknownKeyError

Property = int | float | str

_FORMATS = {"ort": _core.CheckpointFormat.ort, "safetensors": _core.CheckpointFormat.safetensors}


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


class WarmStart(NamedTuple):
    """The names of the other checkpoint's tensors."""

    taken: list[str]
    left: list[str]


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
        self._parameters._learn_names(self._origin)

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: StrPath | Content) -> "CheckpointState":
        """Reads a checkpoint of either target, full or nominal, from a file or its bytes."""
        if isinstance(checkpoint_uri, Content):
            return cls(_core.load_checkpoint_from_bytes(bytes(checkpoint_uri)))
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
        stored = state._as_stored(choice("format", format, _FORMATS), include_optimizer_state)
        _core.save_checkpoint(stored, path)

    def to_bytes(
        self,
        include_optimizer_state: bool = False,
        *,
        format: Literal["ort", "safetensors"] | None = None,
    ) -> bytes:
        """What `save_checkpoint` would write."""
        stored = self._as_stored(choice("format", format, _FORMATS), include_optimizer_state)
        return _core.serialize_checkpoint(stored)

    def load_from(self, checkpoint: "StrPath | Content | CheckpointState") -> WarmStart:
        """Takes the tensors that both have, with the same shape, and nothing else.

        They are matched by their original names where both know those.
        """
        if not isinstance(checkpoint, CheckpointState):
            checkpoint = CheckpointState.load_checkpoint(checkpoint)
        originals = {
            parameter.name: (name, parameter)
            for name, parameter in checkpoint.parameters._by_original_name.items()
            if name in self._parameters
        }
        result = WarmStart([], [])
        for name, parameter in checkpoint.parameters:
            key, source = originals.get(name, (name, parameter))
            own, data = self._parameters._find(key), source.data
            if own and own._data and not own._is_ignored and own._takes(data, own._data):
                own.data = data
                result.taken.append(name)
            else:
                result.left.append(name)
        if not result.taken:
            warnings.warn(
                "load_from took nothing: the checkpoints have no name and shape in common.",
                CheckpointWarning,
                stacklevel=2,
            )
        return result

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
        self._parameters._learn_names(self._origin)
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
        names = sorted(parameter._optimizer_state)
        if stored.format == _core.CheckpointFormat.ort and _core.LOSS_SCALE_STATE in names:
            names.remove(_core.LOSS_SCALE_STATE)  # The format has no place; the scale starts anew.
        state = [parameter._optimizer_state[state_name].view() for state_name in names]
        if not state and stored.format == _core.CheckpointFormat.ort:
            state = [np.zeros(data.shape, data.dtype)]  # onnxruntime-training's SGD wants one.
    return _core.CheckpointParameter(
        name, to_tensor_data(data), trainable, [to_tensor_data(array) for array in state], names
    )
