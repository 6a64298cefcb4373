"""Tensors that keep their address, so that sessions can stay bound to them from step to step."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import NodeArg, OrtValue

from onnxgrad import _core
from onnxgrad.errors import OptionError

Array = NDArray[Any]

_CACHE_LINE = 64


class Device(NamedTuple):
    kind: str
    number: int = 0

    @classmethod
    def parse(cls, text: str) -> "Device":
        match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(text).lower())
        if match is None:
            raise OptionError(
                f"device must be 'cpu', 'cuda' or 'cuda:N', not {text!r}. Choose other hardware "
                "with `providers`."
            )
        return cls(match[1], int(match[2] or 0))


CPU = Device("cpu")


def numpy_type(element_type: _core.DType | int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(int(element_type)))


def element_type(dtype: np.dtype[Any]) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def declared_type(value: NodeArg) -> np.dtype[Any]:
    """For a session's input or output, whose type reads "tensor(float)"."""
    name = value.type.removeprefix("tensor(").removesuffix(")")
    return numpy_type(onnx.TensorProto.DataType.Value(name.upper()))


def to_tensor_data(array: Array) -> _core.TensorData:
    """Borrows a contiguous array."""
    return _core.TensorData(element_type(array.dtype), array.shape, array.ravel().view(np.uint8))


def owning_value(array: Array, device: Device = CPU) -> OrtValue:
    """A copy that owns its memory, which the arrays from its `numpy()` then keep alive."""
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, *device)
    value.update_inplace(array)
    return value


class Buffer:
    """An OrtValue of fixed type and shape, which starts as zeros."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any], device: Device = CPU) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.size = math.prod(shape)
        self._array: Array | None = None
        memory = np.zeros(self.size * dtype.itemsize + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        array: Array = np.ndarray(self.shape, dtype, memory, start)
        if device != CPU:
            self.value = OrtValue.ortvalue_from_numpy(array, *device)
        elif dtype.name == "bfloat16":  # Not one of numpy's own types.
            self._array, self._bits = array, array.view(np.uint16)
            self.value = OrtValue.ortvalue_from_numpy_with_onnx_type(
                self._bits, element_type(dtype)
            )
        else:
            self._array = array
            self.value = OrtValue.ortvalue_from_numpy(array)

    @classmethod
    def holding(cls, array: Array, device: Device = CPU) -> "Buffer":
        buffer = cls(array.shape, array.dtype, device)
        buffer.write(array)
        return buffer

    @classmethod
    def from_tensor_data(cls, data: _core.TensorData) -> "Buffer":
        return cls.holding(
            np.frombuffer(memoryview(data), numpy_type(data.dtype)).reshape(data.dims)
        )

    def view(self) -> Array:
        """The content, for reading at once. On the CPU it is no copy."""
        return self.value.numpy() if self._array is None else self._array

    def shared(self) -> Array:
        """The content for the user. A copy is read-only, so that no change to it is lost."""
        if self._array is not None:
            return self._array.view()
        copy = self.view()
        copy.flags.writeable = False
        return copy

    def write(self, array: Array | float) -> None:
        if self._array is None:
            self.value.update_inplace(np.asarray(array, self.dtype, order="C"))
        else:
            self._array[...] = array
