"""Gradients pass through what onnxruntime's quantization tool writes."""

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import check_structure, operators_in
from onnxruntime import quantization
from small_models import MLP_FEEDS, mlp, mlp_gradient


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": MLP_FEEDS["x"] * scale} for scale in (1.1, -1.1)])

    def get_next(self):
        return next(self.batches, None)


def quantize_static(source, result, per_channel):
    quantization.quantize_static(source, result, Calibration(), per_channel=per_channel)


def quantize_dynamic(source, result, per_channel):
    # Signed weights overflow in the integer kernels of some processors.
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_dynamic(source, result, per_channel=per_channel, weight_type=unsigned)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("quantize", "marker"),
    [(quantize_static, "QuantizeLinear"), (quantize_dynamic, "MatMulInteger")],
)
def test_gradient_is_that_of_the_float_model_up_to_rounding(
    quantize, marker, per_channel, tmp_path
):
    onnx.save(mlp(), tmp_path / "float.onnx")
    path = tmp_path / "quantized.onnx"
    quantize(tmp_path / "float.onnx", path, per_channel)
    assert marker in operators_in(onnx.load(path))
    artifacts = generate(path, tmp_path, "--loss", "mse", "--requires-grad", "x")
    check_structure(artifacts.path("training"))
    results = artifacts.run(MLP_FEEDS, optimize=False)
    y = run(path, MLP_FEEDS, optimize=False)["y"]
    assert_close(results["loss"], np.mean((y - MLP_FEEDS["target"]) ** 2))
    assert_close(results["x_grad"], mlp_gradient("x"), 0.05)


def test_scales_are_no_parameters(tmp_path):
    onnx.save(mlp(), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "quantized.onnx", per_channel=True)
    assert list(generate(tmp_path / "quantized.onnx", tmp_path, "--loss", "mse").checkpoint) == [
        "B1"
    ]
