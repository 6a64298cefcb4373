"""Takes the place of onnxruntime.training.onnxblock. docs/migrating.md lists the differences."""

from onnxgrad.onnxblock import blocks, loss, optim
from onnxgrad.onnxblock.blocks import Block
from onnxgrad.onnxblock.checkpoint_utils import load_checkpoint_to_model, save_checkpoint
from onnxgrad.onnxblock.model_accessor import base, custom_op_library, empty_base
from onnxgrad.onnxblock.onnxblock import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "custom_op_library",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
