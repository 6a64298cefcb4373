"""Writes a model for inference from artifacts and trained weights."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_list, as_path, assign, choice
from onnxgrad._core import ExportReport
from onnxgrad.errors import CheckpointWarning

if TYPE_CHECKING:
    from onnxgrad.api import CheckpointState

FORMATS = {
    "onnx": _core.ExportFormat.ONNX,
    "peft": _core.ExportFormat.PEFT,
    "onnx-adapter": _core.ExportFormat.ONNX_ADAPTER,
}


def export_model(
    artifact_directory: StrPath,
    output: StrPath,
    checkpoint: "StrPath | CheckpointState | None" = None,
    *,
    output_names: Iterable[str] | None = None,
    prefix: str = "",
    keep_adapters: bool = False,
    external_data: bool = False,
    model: StrPath | None = None,
    format: str = "onnx",
) -> ExportReport:
    """Writes the original model with the weights of `checkpoint`, or its adapters alone.

    Args:
        artifact_directory: Artifacts of either target, or their eval model.
        output: The model to write, or the folder for a `format` other than "onnx".
        checkpoint: A file or a state. The default is the checkpoint among the artifacts.
        output_names: Other tensors to output; inputs that they do not need are dropped. Artifacts
            without a manifest need this.
        prefix: That of the artifacts' files.
        keep_adapters: Leaves LoRA adapters as nodes, rather than merging them into float weights.
        external_data: Writes `<output>.data` whatever the size.
        model: The model that the artifacts were made from, if it has moved or was no file.
        format: "onnx", "peft" or "onnx-adapter".
    """
    options, state = _core.ExportOptions(), None
    if checkpoint is not None and hasattr(checkpoint, "_as_stored"):
        state = checkpoint._as_stored()
    elif checkpoint is not None:
        assign(options, checkpoint=as_path("checkpoint", checkpoint, "a path or a CheckpointState"))
    assign(
        options,
        output_names=as_list("output_names", output_names),
        prefix=prefix,
        keep_adapters=keep_adapters,
        external_data=external_data,
        format=choice("format", format, FORMATS),
    )
    if model is not None:
        assign(options, model=as_path("model", model))
    source = as_path("artifact_directory", artifact_directory)
    report = _core.export_model(source, as_path("output", output), options, state)
    for warning in report.warnings:
        warnings.warn(warning, CheckpointWarning, stacklevel=2)
    return report
