"""Converts models to ONNX Runtime's own format, which only that runtime can write."""

import importlib.util
from pathlib import Path

from onnxgrad.errors import ModelError, OptionError


def require_runtime(target: str) -> None:
    """Refuses, before anything is written, what the installed runtime could not convert."""
    if importlib.util.find_spec("onnxruntime") is None:
        raise OptionError("ort_format needs onnxruntime, which is not installed")
    if target != "standard" and importlib.util.find_spec("onnxruntime.training") is None:
        raise OptionError(
            "ort_format on target 'ort' needs onnxruntime-training: the installed onnxruntime "
            "lacks the training operators. Install it, or pass target='standard'."
        )


def convert(model: Path, custom_op_library: Path | None) -> None:
    """Writes the .ort file and its list of required operators beside `model`."""
    from onnxruntime.tools import convert_onnx_models_to_ort as converter

    try:
        converter.convert_onnx_models_to_ort(
            model,
            optimization_styles=[converter.OptimizationStyle.Fixed],
            custom_op_library_path=custom_op_library,
        )
    except Exception as error:  # onnxruntime's exceptions have no narrower base.
        raise ModelError(
            f"{model} is written, but its conversion to .ort failed: {error}"
        ) from error
