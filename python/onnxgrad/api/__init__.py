"""The classes of `onnxruntime.training.api`, on stock onnxruntime and for both targets."""

from importlib.util import find_spec

if find_spec("onnxruntime") is None:
    raise ModuleNotFoundError(
        "onnxgrad.api runs on onnxruntime. Install it: pip install 'onnxgrad[runtime]'",
        name="onnxruntime",
    )

from onnxgrad.api.checkpoint_state import CheckpointState
from onnxgrad.api.lr_scheduler import CosineLRScheduler, LinearLRScheduler
from onnxgrad.api.module import Module
from onnxgrad.api.optimizer import Optimizer
from onnxgrad.api.parameters import Parameter

__all__ = [
    "CheckpointState",
    "CosineLRScheduler",
    "LinearLRScheduler",
    "Module",
    "Optimizer",
    "Parameter",
]
