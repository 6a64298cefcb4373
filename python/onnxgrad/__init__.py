"""Turns a forward ONNX model into training artifacts."""

from onnxgrad import _core, _pickling, artifacts, errors, onnxblock, ops
from onnxgrad._core import (
    Backward,
    Builder,
    Dim,
    DType,
    Forward,
    Manifest,
    PortInfo,
    Report,
    Type,
    Value,
)
from onnxgrad.checking import compare, verify
from onnxgrad.errors import Error
from onnxgrad.export import export_model
from onnxgrad.gradients import gradient, remove_gradient, scoped_gradients
from onnxgrad.manifest import read_manifest
from onnxgrad.optimizers import TensorUpdate, UpdateRule
from onnxgrad.shapes import infer_shapes

__version__ = _core.version()
_pickling.register()

__all__ = [
    "Backward",
    "Builder",
    "DType",
    "Dim",
    "Error",
    "Forward",
    "Manifest",
    "PortInfo",
    "Report",
    "TensorUpdate",
    "Type",
    "UpdateRule",
    "Value",
    "artifacts",
    "compare",
    "errors",
    "export_model",
    "gradient",
    "infer_shapes",
    "onnxblock",
    "ops",
    "read_manifest",
    "remove_gradient",
    "scoped_gradients",
    "verify",
]
