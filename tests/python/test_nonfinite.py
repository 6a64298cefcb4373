"""Steps that are not finite, weights that are not, and the dynamic loss scale of float16."""

import math

import numpy as np
import pytest
import safetensors.numpy
from generated_sets import Artifacts, generate, run_cli, take_steps
from model_runs import assert_close
from small_models import MLP_FEEDS, NORM_FEEDS, batch_norm, mlp
from support import build_model, normal

import onnxgrad
from onnxgrad import errors
from onnxgrad.api import CheckpointState, Module, Optimizer

MSE = ("--loss", "mse")


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_by_default_a_bad_step_changes_nothing_and_ten_are_an_error(bad, target, tmp_path):
    state, module, optimizer = generate(batch_norm(), tmp_path, *MSE, target=target).open()
    take_steps(module, optimizer, NORM_FEEDS, 2)
    before = state.to_bytes(include_optimizer_state=True)
    feeds = NORM_FEEDS | {"x": np.full_like(NORM_FEEDS["x"], bad)}
    with pytest.warns(errors.TrainingWarning, match="not finite"):
        take_steps(module, optimizer, feeds, 9)
    with pytest.raises(onnxgrad.Error, match="last 10 steps were not finite"):
        take_steps(module, optimizer, feeds, 1)
    assert state.to_bytes(include_optimizer_state=True) == before
    module.lazy_reset_grad()
    take_steps(module, optimizer, NORM_FEEDS, 1)
    assert math.isfinite(optimizer.grad_norm)
    assert state.to_bytes(include_optimizer_state=True) != before


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_ruined_weights_are_neither_saved_nor_exported(bad, dtype, tmp_path):
    artifacts = generate(mlp(dtype), tmp_path, *MSE)
    state, path = artifacts.open()[0], tmp_path / "trained.safetensors"
    CheckpointState.save_checkpoint(state, path)
    good = path.read_bytes()
    state.parameters["W1"].data[2, 3] = bad
    with pytest.raises(errors.ModelError, match="'W1' holds NaN or infinity"):
        CheckpointState.save_checkpoint(state, path)
    assert path.read_bytes() == good

    safetensors.numpy.save_file({name: p.data for name, p in state.parameters}, path)
    for checkpoint in state, path:
        with pytest.raises(errors.ModelError, match="'W1' holds NaN or infinity"):
            onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx", checkpoint)
    assert not (tmp_path / "tuned.onnx").exists()


def offset_model(weight_type=np.float16):
    """onnxruntime's CPU provider computes in float32, and rounds only where it moves data."""
    graph = """g (float16[n, 1000] x) => (float16[1000, n] y) {
        b = Cast<to=10>(bias)  h = Add(x, b)  t = Transpose(h)  axes = Constant<value_ints=[0]>()
        back = Constant<value_ints=[-1]>()  end = Constant<value_ints=[-9999]>()
        y = Slice(t, back, end, axes, back) }"""
    return build_model(graph, {"bias": np.zeros(1000, weight_type)})


def offset_feeds(error, rows):
    x = np.zeros((rows, 1000), np.float16)
    return {"x": x, "target": x.T + np.float16(error)}


@pytest.mark.parametrize(("target", "dtype"), [("standard", np.float16), ("ort", np.float32)])
def test_small_float16_gradients_survive_by_default(target, dtype, tmp_path):
    def gradient(*flags):
        artifacts = generate(offset_model(dtype), tmp_path, *MSE, *flags, target=target)
        state, module, _ = artifacts.open()
        module(**offset_feeds(2**-7, rows=1000))
        return state.parameters["bias"].grad

    assert not gradient("--loss-scale", 1).any()
    assert_close(gradient() * 1000 * 2**7, np.full(1000, -2), 1e-2)


@pytest.mark.parametrize(
    ("reduction", "error", "rows"),
    [("sum", 100, 5), ("mean", 2**-15, 1000)],
    ids=["falls", "rises"],
)
def test_the_scale_finds_the_gradients(reduction, error, rows, tmp_path):
    artifacts = generate(offset_model(), tmp_path, *MSE, "--reduction", reduction)
    state, module, optimizer = artifacts.open()
    optimizer.set_learning_rate(0)
    take_steps(module, optimizer, offset_feeds(error, rows), 9)
    expected = -2 * error * (rows if reduction == "sum" else 1e-3)
    assert_close(state.parameters["bias"].grad / expected, np.ones(1000), 1e-2)


def test_the_scale_is_saved_adopted_and_kept_by_the_step_model(tmp_path):
    first = generate(offset_model(), tmp_path, *MSE, "--reduction", "sum", "--step-model")
    state, module, optimizer = first.open()
    feeds = offset_feeds(100, rows=5)
    take_steps(module, optimizer, feeds, 7)
    path = tmp_path / "trained.safetensors"
    CheckpointState.save_checkpoint(state, path, include_optimizer_state=True)
    saved = safetensors.numpy.load_file(path)
    assert saved["bias_loss_scale"] < 0

    scalars = {"learning_rate": np.float32(1e-3), "step": np.int64(3)}
    stepped = first.run(saved | feeds | scalars, "step")
    assert np.isfinite(stepped["grad_norm"])
    assert stepped["bias_loss_scale_next"] > saved["bias_loss_scale"]

    adopted = Artifacts(tmp_path / "adopted")
    flags = "--adopt", first.folder, "--checkpoint", path, "-o", adopted.folder
    assert "dynamic loss scale" in run_cli(*flags, "--target", "ort").stderr
    assert run_cli(*flags, "--target", "standard").returncode == 0
    resumed, other, other_optimizer = adopted.open()
    assert take_steps(other, other_optimizer, feeds, 3) == take_steps(module, optimizer, feeds, 3)
    np.testing.assert_array_equal(resumed.parameters["bias"].data, state.parameters["bias"].data)


def test_a_checkpoint_without_the_scale_goes_on(tmp_path):
    feeds = {name: array.astype(np.float16) for name, array in MLP_FEEDS.items()}
    unscaled = generate(mlp("float16"), tmp_path / "unscaled", *MSE, "--loss-scale", 1)
    assert "loss_scale" not in str(unscaled.manifest)
    state, module, optimizer = unscaled.open()
    take_steps(module, optimizer, feeds, 3)
    scaled = generate(mlp("float16"), tmp_path / "scaled", *MSE)
    other = Module(scaled.path("training"), CheckpointState.load_checkpoint(state.to_bytes(True)))
    found = take_steps(other, Optimizer(scaled.path("optimizer"), other), feeds, 3)
    assert_close(found, take_steps(module, optimizer, feeds, 3), 1e-2)


def test_float32_and_bfloat16_need_no_scale(tmp_path):
    import ml_dtypes

    graph = "g (float[n, 3] x) => (float[n, 2] y) { w = Cast<to=1>(W)  y = MatMul(x, w) }"
    for dtype in np.float32, ml_dtypes.bfloat16:
        model = build_model(graph, {"W": normal(3, 2).astype(dtype)})
        assert "dynamic_loss_scale" not in generate(model, tmp_path, *MSE).manifest["optimizer"]
