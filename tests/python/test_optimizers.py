"""The optimizer model of target standard."""

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close, runner
from model_structure import check_structure, declared_shape
from optimizer_oracles import LEARNING_RATE, OPTIMIZERS, train_in_torch
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp, mlp_loss

STEPS = 5


def train(artifacts, dtype, steps=STEPS, rate=LEARNING_RATE):
    step_inputs = artifacts.model("optimizer").graph.input
    backward, update = runner(artifacts.path("training")), runner(artifacts.path("optimizer"))
    state = artifacts.checkpoint
    for value in step_inputs[2:]:
        element = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        state.setdefault(value.name, np.zeros(declared_shape(value), element))
    feeds = {name: array.astype(dtype) for name, array in MLP_FEEDS.items()}
    for step in range(1, steps + 1):
        state |= backward(state | feeds)
        updated = update(state | {"learning_rate": np.float32(rate), "step": np.int64(step)})
        state |= {name.removesuffix("_next"): array for name, array in updated.items()}
    return state


@pytest.mark.parametrize("options", OPTIMIZERS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-6), ("float16", 1e-2)]
)
def test_steps_match_pytorch(options, dtype, tolerance, tmp_path):
    artifacts = generate(mlp(dtype), tmp_path, "--loss", "mse", *options.split())
    check_structure(artifacts.path("optimizer"))
    state = train(artifacts, dtype)
    for name, expected in train_in_torch(options, MLP_WEIGHTS, mlp_loss, STEPS).items():
        assert_close(state[name], expected, tolerance, name)


@pytest.mark.parametrize(
    ("options", "states"),
    [
        ("--optimizer adamw", ["_exp_avg", "_exp_avg_sq"]),
        ("--optimizer sgd", []),
        ("--optimizer sgd --momentum 0.9", ["_momentum"]),
    ],
)
def test_inputs_and_outputs(options, states, tmp_path):
    graph = generate(mlp(), tmp_path, "--loss", "mse", *options.split()).model("optimizer").graph
    inputs = [name + suffix for name in MLP_WEIGHTS for suffix in ("", "_grad", *states)]
    assert [value.name for value in graph.input] == ["learning_rate", "step", *inputs]
    assert [v.name for v in graph.output] == [f"{n}_next" for n in inputs if "_grad" not in n]


def test_none_writes_no_model(tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", "--optimizer", "none")
    assert not artifacts.path("optimizer").exists()


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_float16_weights_move_by_steps_below_their_resolution(optimizer, tmp_path):
    def trained(dtype):
        options = ["--loss", "mse", "--optimizer", optimizer]
        artifacts = generate(mlp(dtype), tmp_path / dtype, *options)
        state = train(artifacts, dtype, steps=400, rate=5e-5)
        return state["W1"].astype(np.float32) - artifacts.checkpoint["W1"]

    expected = trained("float32")
    assert np.abs(expected).max() > 0.005
    np.testing.assert_allclose(trained("float16"), expected, rtol=0, atol=1e-3)
