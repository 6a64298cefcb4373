"""The model that blocks add to. Each thread has its own."""

import contextlib
import copy
import itertools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import onnx
from onnx import helper

from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.errors import Error, FileAccessError
from onnxgrad.onnxblock import _graph

_NEWEST_TRAINING_OPSET = 21  # The newest that ONNX Runtime's training API loads.


class ModelAccessor:
    """A model under construction, and the file that it stems from."""

    def __init__(self, model: onnx.ModelProto, model_path: StrPath | None = None) -> None:
        self.model = model
        self.origin = None if model_path is None else as_path("model_path", model_path)
        # Numbering by model, not by process, gives the same names in every run.
        matches = (re.match(r"onnx::.+?::(\d+)", name) for name in _graph.value_names(model))
        self._numbers = itertools.count(max((int(m[1]) for m in matches if m), default=0) + 1)

    @property
    def has_path(self) -> bool:
        return self.origin is not None

    @property
    def path(self) -> str:
        if self.origin is None:
            raise Error("this model has no path. Give one to onnxblock.base as model_path.")
        return str(self.origin)

    def new_name(self, token: str) -> str:
        return f"onnx::{token}::{next(self._numbers)}"


_accessor: ContextVar[ModelAccessor | None] = ContextVar("accessor", default=None)
_library: ContextVar[Path | None] = ContextVar("library", default=None)


def current() -> ModelAccessor:
    accessor = _accessor.get()
    if accessor is None:
        raise Error(
            "a block needs a model to add to. Call it within `with onnxblock.base(model):` or "
            "`with onnxblock.empty_base():`."
        )
    return accessor


def current_library() -> Path | None:
    return _library.get()


@contextlib.contextmanager
def editing(accessor: ModelAccessor) -> Iterator[ModelAccessor]:
    """Lets blocks add to that model, whatever they added to before."""
    token = _accessor.set(accessor)
    try:
        yield accessor
    finally:
        _accessor.reset(token)


@contextlib.contextmanager
def base(model: onnx.ModelProto, model_path: StrPath | None = None) -> Iterator[ModelAccessor]:
    """Lets blocks add to a copy of `model`.

    External data that is not loaded stays on disk, and is sought beside `model_path`.
    """
    if _accessor.get() is not None:
        raise Error("onnxblock.base and empty_base cannot be nested. Leave the outer one first.")
    if not isinstance(model, onnx.ModelProto):
        raise wrong_type("model", "an onnx.ModelProto", model)
    with editing(ModelAccessor(copy.deepcopy(model), model_path)) as accessor:
        yield accessor


@contextlib.contextmanager
def empty_base(opset_version: int | None = None) -> Iterator[ModelAccessor]:
    """Lets blocks add to a new model, such as an optimizer's."""
    with base(empty_model(opset_version)) as accessor:
        yield accessor


def empty_model(opset_version: int | None) -> onnx.ModelProto:
    if opset_version is None:
        opset_version = min(onnx.defs.onnx_opset_version(), _NEWEST_TRAINING_OPSET)
    standard = helper.make_opsetid("", opset_version)
    return onnx.ModelProto(
        ir_version=max(helper.find_min_ir_version_for([standard]), onnx.IR_VERSION_2020_5_8),
        producer_name="onnxgrad",
        opset_import=[helper.make_opsetid("com.microsoft", 1), standard],
        graph=onnx.GraphProto(name="graph"),
    )


@contextlib.contextmanager
def custom_op_library(custom_op_library_path: StrPath) -> Iterator[StrPath]:
    """Names the library of kernels for generate_artifacts' `ort_format`. Gradients need none."""
    if _library.get() is not None:
        raise Error("onnxblock.custom_op_library cannot be nested. Leave the outer one first.")
    token = _library.set(existing_library(custom_op_library_path))
    try:
        yield custom_op_library_path
    finally:
        _library.reset(token)


def existing_library(path: StrPath) -> Path:
    library = as_path("custom_op_library", path)
    if not os.path.isfile(library):
        raise FileAccessError(f"the custom_op_library {str(library)!r} is no file")
    return library
