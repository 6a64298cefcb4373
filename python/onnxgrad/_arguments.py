"""Converts Python arguments for the library, which checks their values, and names them."""

import contextvars
import os
import reprlib
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import onnx
from google.protobuf.message import EncodeError

from onnxgrad import _core
from onnxgrad.errors import LimitError, OptionError, OptionTypeError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

# The `onnxgrad` command sets this, since its users type flags.
spells_flags = contextvars.ContextVar("spells_flags", default=False)

_KEYWORDS = {flag: name for name, flags in _core.FLAGS.items() for flag in flags.split(",")}
_KEYWORDS |= {"--output-name": "output_names", "--external-data": "external_data"}
_KEYWORDS |= {"--model": "model", "--format": "format"}


def spell_option(option: str) -> str:
    """Turns an option that a message refers to, such as "--loss mse", into "loss='mse'"."""
    flag, *values = shlex.split(option)
    if spells_flags.get() or flag not in _KEYWORDS:
        return option
    name = _KEYWORDS[flag]
    if not values:
        is_switch = name == "external_data" or getattr(_core.Options(), name, None) is False
        return f"{name}=True" if is_switch else name
    if name in _core.LIST_OPTIONS:
        return f"{name}={values!r}"
    if name == "dim":
        pairs = (value.rpartition("=") for value in values)
        return "dim={" + ", ".join(f"{label!r}: {size}" for label, _, size in pairs) + "}"
    return f"{name}={values[0] if values[0].lstrip('-').isdigit() else repr(values[0])}"


def wrong_type(name: str, expected: str, value: object) -> OptionTypeError:
    return OptionTypeError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def assign(options: object, **values: object) -> None:
    """Sets the fields of a C++ struct. None keeps a field's default."""
    for name, value in values.items():
        if value is None:
            continue
        try:
            setattr(options, name, value)
        except TypeError:
            message = f"{name} cannot be {reprlib.repr(value)}: wrong type, or out of range"
            raise OptionTypeError(message) from None


def choice(name: str, value: object, choices: Mapping[str, T]) -> T | None:
    if value is None:
        return None
    expected = "one of " + ", ".join(map(repr, choices))
    if not isinstance(value, str):
        raise wrong_type(name, expected, value)
    if value not in choices:
        raise OptionError(f"{name} must be {expected}, not {value!r}")
    return choices[value]


def as_list(name: str, items: Iterable[T] | None) -> list[T] | None:
    if items is None:
        return None
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise wrong_type(name, "a list", items)
    return list(items)


def as_path(name: str, value: object, expected: str = "a path") -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise wrong_type(name, expected, value)
    return Path(os.fsdecode(value))


def as_model(model: onnx.ModelProto | StrPath) -> bytes | Path:
    """The bytes of a ModelProto, or the path of a file."""
    if not isinstance(model, onnx.ModelProto):
        return as_path("model", model, "an onnx.ModelProto or a path")
    return serialize(model)


def serialize(model: onnx.ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise LimitError(
            "the ModelProto cannot be serialized; the limit is 2 GiB. Save it with "
            "save_as_external_data=True and pass the path."
        ) from error
