"""Reads and checks the inputs and sizes that the user gives."""

import zipfile
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.checking._dims import declared_dims, named_dims, symbols_in
from onnxgrad.checking._graph import Array, Arrays
from onnxgrad.checking._subject import Subject
from onnxgrad.errors import FileAccessError, InvalidFileError, OptionError, UnknownNameError

Inputs = Mapping[str, Array] | StrPath | None


def make_generator(seed: int) -> np.random.Generator:
    if not isinstance(seed, int) or seed < 0:
        raise OptionError(f"the seed must be an integer of 0 or more, not {seed!r}")
    return np.random.default_rng(seed)


def read_inputs(inputs: Inputs) -> Arrays:
    if inputs is None or isinstance(inputs, Mapping):
        return {name: np.asarray(array) for name, array in (inputs or {}).items()}
    path = as_path("inputs", inputs, "a mapping of arrays, or the path of an .npz file")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise FileAccessError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidFileError(
            f"{str(path)!r} holds no named arrays ({error}); write it with numpy.savez"
        ) from error


def check_names(given: Arrays, dim: Mapping[str, int], subjects: Collection[Subject]) -> None:
    """Refuses inputs and dims that none of the subjects has."""
    if not isinstance(dim, Mapping):
        raise wrong_type("dim", 'a mapping such as {"batch": 8}', dim)
    data = sorted({name for subject in subjects for name in subject.data_inputs})
    for name in given:
        if not any(name in subject.graph.inputs for subject in subjects):
            raise UnknownNameError(f"`inputs`: there is no input {name!r}; there are {data}")
    symbols = {
        symbol
        for subject in subjects
        for dims in named_dims(subject.graph.inputs.values()).values()
        for declared in dims
        if isinstance(declared, str)
        for symbol in (declared, *symbols_in(declared))
    }
    for name, size in dim.items():
        if name not in symbols:
            raise UnknownNameError(
                f"`dim`: no input has a dimension {name!r}; they have {sorted(symbols)}"
            )
        if not isinstance(size, int) or size < 0:
            raise OptionError(f"`dim`: the size of {name!r} must be 0 or more, not {size!r}")


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    element = value.type.tensor_type.elem_type
    if not element:
        raise OptionError(f"the input {value.name!r} is no tensor, and only tensors can be fed")
    return helper.tensor_dtype_to_np_dtype(element)


def conform(array: Array, value: onnx.ValueInfoProto) -> Array:
    """The array in the input's type, if it fits."""
    dtype, dims = dtype_of(value), declared_dims(value)
    fits = not value.type.tensor_type.HasField("shape") or (
        len(dims) == array.ndim
        and all(d == size for d, size in zip(dims, array.shape) if isinstance(d, int))
    )
    if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise OptionError(
            f"`inputs`: {value.name!r} must be {dtype}{dims}, not {array.dtype}{list(array.shape)}"
        )
    return array.astype(dtype)
