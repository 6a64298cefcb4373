"""com.microsoft.MatMulNBits, against onnxruntime's kernel."""

import numpy as np
import onnx
import pytest
from generated_sets import generate, refusal
from model_runs import assert_close, run
from model_structure import check_structure, operators_in
from support import build_model, normal

import onnxgrad

ROWS, BLOCK = 5, 16


def packed_model(columns=32, bits=4, zeros=None, groups=False, bias=False, flat=False):
    random = np.random.default_rng(0)
    blocks = -(-columns // BLOCK)
    weights = {
        "fc.weight_Q4": random.integers(0, 256, (ROWS, blocks, BLOCK * bits // 8), np.uint8),
        "scales": random.uniform(0.5, 1, (ROWS, blocks)).astype(np.float32) / 2**bits,
    }
    if zeros == "packed":
        weights["zeros"] = random.integers(0, 256, (ROWS, -(-blocks * bits // 8)), np.uint8)
    if zeros == "float":
        weights["zeros"] = random.uniform(0, 2**bits, (ROWS, blocks)).astype(np.float32)
    if flat:
        weights |= {name: weights[name].ravel() for name in ("scales", "zeros")}
    if groups:
        weights["groups"] = random.permutation(np.arange(columns, dtype=np.int32) // BLOCK)
    if bias:
        weights["bias"] = normal(ROWS)
    model = build_model(
        f"""packed (float[batch, {columns}] x) => (y) {{
            y = com.microsoft.MatMulNBits<K={columns}, N={ROWS}, bits={bits}, block_size={BLOCK}>(
                x, "fc.weight_Q4", scales) }}""",
        weights,
        opset=18,
    )
    model.graph.node[0].input.extend(n if n in weights else "" for n in ("zeros", "groups", "bias"))
    return model


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"columns": 40, "zeros": "packed", "bias": True},
        {"columns": 48, "zeros": "packed", "flat": True},
        {"zeros": "float"},
        # With groups, onnxruntime 1.32 ignores zero points that are packed.
        {"zeros": "float", "groups": True},
        {"columns": 40, "bits": 8, "zeros": "packed"},
        {"bits": 8},
        {"columns": 48, "bits": 2, "zeros": "packed"},
        {"bits": 2},
    ],
    ids=str,
)
def test_output_and_gradients(variant, tmp_path):
    model, columns = packed_model(**variant), variant.get("columns", 32)
    wanted = ["x", "bias"] if variant.get("bias") else ["x"]
    options = ["--lora", "fc.weight", "--requires-grad", *wanted, "--additional-output", "y"]
    artifacts = generate(model, tmp_path, "--loss", "mse", "--reduction", "sum", *options)
    check_structure(artifacts.path("training"))
    stored = {t.name: t.data_type for t in artifacts.model("training").graph.initializer}
    assert stored["fc.weight_Q4"] == onnx.TensorProto.UINT8

    # The node is affine, so the kernel's outputs for unit vectors give its matrix.
    offset = run(model, {"x": np.zeros((1, columns), np.float32)})["y"]
    matrix = run(model, {"x": np.eye(columns, dtype=np.float32)})["y"] - offset
    x, target, b = normal(3, columns), normal(3, ROWS), normal(8, ROWS)
    a = artifacts.checkpoint["fc.weight_Q4.lora_A"]
    results = artifacts.run({"x": x, "target": target, "fc.weight_Q4.lora_B": b})
    adapted = matrix + 2 * a @ b
    dy = 2 * (x @ adapted + offset - target)
    assert_close(results["y"], x @ adapted + offset)
    assert_close(results["x_grad"], dy @ adapted.T)
    assert_close(results["fc.weight_Q4.lora_A_grad"], 2 * x.T @ dy @ b.T)
    assert_close(results["fc.weight_Q4.lora_B_grad"], 2 * (x @ a).T @ dy)
    if "bias" in wanted:
        assert_close(results["bias_grad"], dy.sum(0))


def test_scales_and_zero_points_do_not_train(tmp_path):
    model = packed_model(zeros="float", bias=True)
    assert list(generate(model, tmp_path, "--loss", "mse").checkpoint) == ["bias"]
    message = refusal(model, tmp_path, "--loss", "mse", "--requires-grad", "scales")
    assert "cannot be trained" in message


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_the_exported_model_has_the_kernel_again(target, tmp_path):
    model = packed_model(columns=4096, zeros="packed", bias=True)
    artifacts = generate(model, tmp_path, "--loss", "mse", "--lora", "fc.weight", target=target)
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert "com.microsoft.MatMulNBits" in operators_in(tuned)
    assert "DequantizeLinear" not in operators_in(tuned) and not tuned.metadata_props
    feeds = {"x": normal(3, 4096)}
    assert_close(run(tuned, feeds)["y"], run(model, feeds)["y"])
