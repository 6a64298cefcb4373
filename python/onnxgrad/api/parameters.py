"""The tensors of a checkpoint, by their own names and by those before the export."""

import difflib
import json
from collections.abc import Iterator

import numpy as np

from onnxgrad import _core
from onnxgrad.api._buffer import Array, Buffer, Device, numpy_type
from onnxgrad.errors import ModelError, OptionError, UnknownKeyError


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
        self._grad_is_assigned = False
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
        array = self._oriented(self._loaded().shared())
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
        return None if self._grad is None else self._oriented(self._grad.shared())

    @grad.setter
    def grad(self, value: Array) -> None:
        if self._grad is None:
            raise ModelError(f"{self._name!r} has no gradient: it is frozen, or has no Module yet")
        self._write(self._grad, value)
        self._grad_is_assigned = True

    def __repr__(self) -> str:
        return f"Parameter(name={self._name}, requires_grad={self._requires_grad})"

    def _oriented(self, array: Array) -> Array:
        return array

    def _takes(self, array: Array, buffer: Buffer) -> bool:
        are_floats = "float" in array.dtype.name and "float" in buffer.dtype.name
        return self._oriented(array).shape == buffer.shape and (
            are_floats or np.can_cast(array.dtype, buffer.dtype, "same_kind")
        )

    def _write(self, buffer: Buffer, value: Array) -> None:
        array = np.asarray(value)
        if not self._takes(array, buffer):
            raise OptionError(
                f"{self._name!r} is {buffer.dtype}{list(self._oriented(buffer.view()).shape)}, so "
                f"it cannot take {array.dtype}{list(array.shape)}"
            )
        buffer.write(self._oriented(array))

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


class _Transposed(Parameter):
    """The same parameter, laid out as it was before the export transposed it."""

    def __init__(self, stored: Parameter) -> None:
        self.__dict__ = stored.__dict__

    def _oriented(self, array: Array) -> Array:
        return array.T


class Parameters:
    """The parameters by name. Iterating gives pairs of a name and a Parameter, sorted.

    A parameter that the export renamed is found under its original name too, and then has its
    original layout.
    """

    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._by_name = parameters
        self._by_original_name: dict[str, Parameter] = {}

    def __getitem__(self, name: str) -> Parameter:
        parameter = self._find(name)
        if parameter is None:
            near = difflib.get_close_matches(str(name), self._by_name | self._by_original_name)
            hint = f". Did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise UnknownKeyError(f"the checkpoint has no parameter {name!r}{hint}")
        parameter._loaded()
        return parameter

    def __setitem__(self, name: str, value: Array) -> None:
        self[name].data = value

    def __contains__(self, name: object) -> bool:
        return name in self._by_name or name in self._by_original_name

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        return iter(sorted(self._by_name.items()))

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(sorted(self._by_name))

    def _find(self, name: str) -> Parameter | None:
        return self._by_name.get(name) or self._by_original_name.get(name)

    def _learn_names(self, origin: str) -> None:
        try:
            for name, entry in json.loads(origin or "{}").get("names", {}).items():
                if stored := self._by_name.get(entry["stored"]):
                    original = _Transposed(stored) if entry["transposed"] else stored
                    self._by_original_name[name] = original
        except (ValueError, LookupError, AttributeError, TypeError):
            raise ModelError(
                f"the record {_core.ORIGIN_KEY!r} is damaged. Copy the checkpoint again."
            ) from None
