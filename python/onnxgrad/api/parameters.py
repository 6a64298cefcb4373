"""The tensors of a checkpoint, by their own names and by those before the export."""

import difflib
import json
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxgrad import _core
from onnxgrad.api._buffer import Array, as_array, numpy_type, to_tensor_data
from onnxgrad.errors import ModelError, OptionError, UnknownKeyError


@dataclass
class LatestGradients:
    """Those of the latest Module on a state. They outlive it, but do not keep its models open."""

    buffers: dict[str, _core.Buffer] = field(default_factory=dict)
    session: "weakref.ref[_core.Session] | None" = None


class Parameter:
    """A tensor of the checkpoint. On the CPU, `data` and `grad` are views that follow training."""

    def __init__(self, state: _core.State, name: str, gradients: LatestGradients) -> None:
        self._state, self._name, self._gradients = state, name, gradients
        self._stored = state.find(name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def requires_grad(self) -> bool:
        return self._stored.trainable

    @property
    def data(self) -> Array:
        self._require_values()
        array = self._oriented(as_array(self._stored.data))
        if self._stored.is_ignored:
            array.flags.writeable = False
        return array

    @data.setter
    def data(self, value: Array) -> None:
        array = np.asarray(value)
        if self._stored.has_shape:
            array = self._converted(array, self._stored.data)
        self._state.update(self._name, to_tensor_data(array))

    @property
    def grad(self) -> Array | None:
        """The gradients since the last reset, added up. None if frozen, or without a Module."""
        buffer = self._gradients.buffers.get(self._name)
        return None if buffer is None else self._oriented(as_array(buffer))

    @grad.setter
    def grad(self, value: Array) -> None:
        session = self._gradients.session() if self._gradients.session else None
        if session is None or self._name not in self._gradients.buffers:
            raise ModelError(f"{self._name!r} has no gradient: it is frozen, or has no Module")
        array = self._converted(np.asarray(value), self._gradients.buffers[self._name])
        session.set_gradient(self._name, to_tensor_data(array))

    def __repr__(self) -> str:
        return f"Parameter(name={self._name}, requires_grad={self.requires_grad})"

    def _oriented(self, array: Array) -> Array:
        return array

    def _takes(self, array: Array, buffer: _core.Buffer) -> bool:
        dtype = numpy_type(buffer.dtype)
        are_floats = "float" in array.dtype.name and "float" in dtype.name
        return list(self._oriented(array).shape) == buffer.dims and (
            are_floats or np.can_cast(array.dtype, dtype, "same_kind")
        )

    def _converted(self, array: Array, buffer: _core.Buffer) -> Array:
        """In the buffer's type and layout."""
        if not self._takes(array, buffer):
            own = self._oriented(as_array(buffer))
            raise OptionError(
                f"{self._name!r} is {own.dtype}{list(own.shape)}, so it cannot take "
                f"{array.dtype}{list(array.shape)}"
            )
        return np.asarray(self._oriented(array), numpy_type(buffer.dtype), order="C")

    def _require_values(self) -> None:
        if not self._stored.has_values:
            raise ModelError(
                f"the checkpoint is nominal, and {self._name!r} has no value yet. Load the "
                "parameters first, with copy_buffer_to_parameters(buffer, trainable_only=False)."
            )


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
        parameter._require_values()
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
