"""Checkpoints pass both ways between onnxgrad.api and onnxruntime-training.

The other runtime's part is this file as a script, run once for all cases.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

STEPS = 3
PROPERTIES = {"epoch": 7, "loss": 0.25, "note": "é"}
SAVES = [(optimizer, form) for optimizer in ("adamw", "sgd") for form in ("inline", "external")]

NODES = "a = Gemm(x, W, B)  h = Relu(a)  y = MatMul(h, V)"
SHAPES = {"W": (3, 16), "B": (16,), "V": (16, 2)}


def train(api, folder, checkpoint):
    """The state after some steps from `checkpoint`. `api` is either runtime's module."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 3)).astype(np.float32)
    target = rng.normal(size=(5, 2)).astype(np.float32)
    state = api.CheckpointState.load_checkpoint(str(folder / checkpoint))
    module = api.Module(str(folder / "training_model.onnx"), state, str(folder / "eval_model.onnx"))
    optimizer = api.Optimizer(str(folder / "optimizer_model.onnx"), module)
    optimizer.set_learning_rate(0.05)
    for _ in range(STEPS):
        module(x, target)
        optimizer.step()
        module.lazy_reset_grad()
    return state


def run_on_training_runtime(root):
    from onnxruntime.training import api

    for optimizer, form in SAVES:
        folder = root / optimizer / "artifacts"
        state = train(api, folder, f"ours_{form}")
        state.properties["seen"] = repr(
            sorted(p for p in state.properties if p[0] != "onnxgrad.origin")
        )
        api.CheckpointState.save_checkpoint(state, str(folder / f"theirs_{form}"), True)


if __name__ == "__main__":
    run_on_training_runtime(Path(sys.argv[1]))
    sys.exit()

from generated_sets import generate  # noqa: E402
from model_runs import assert_close  # noqa: E402
from ort_training import INTERPRETER, needs_runtime  # noqa: E402
from support import build_model, normal  # noqa: E402

from onnxgrad import _core, api  # noqa: E402

pytestmark = needs_runtime


def forward_model():
    weights = {name: normal(*shape) for name, shape in SHAPES.items()}
    return build_model(f"g (float[n, 3] x) => (float[n, 2] y) {{ {NODES} }}", weights, opset=17)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("exchange")
    for optimizer in ("adamw", "sgd"):
        options = ["--loss", "mse", "--optimizer", optimizer, "--frozen", "B"]
        folder = generate(forward_model(), root / optimizer, *options, target="ort").folder
        state = train(api, folder, "checkpoint")
        for name, value in PROPERTIES.items():
            state.properties[name] = value
        api.CheckpointState.save_checkpoint(state, folder / "ours_inline", True)
        stored = _core.load_checkpoint(folder / "ours_inline")
        _core.save_checkpoint(stored, folder / "ours_external", inline_limit=0)
    command = [INTERPRETER, "-I", __file__, root]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-3000:]
    return root


def assert_same_parameters(actual, expected):
    assert len(actual.parameters) == len(expected.parameters) == len(SHAPES)
    for name, parameter in expected.parameters:
        assert_close(actual.parameters[name].data, parameter.data, 1e-5, name)
        assert actual.parameters[name].requires_grad == parameter.requires_grad


@pytest.mark.parametrize(("optimizer", "form"), SAVES)
def test_each_runtime_resumes_from_the_other(root, optimizer, form):
    folder = root / optimizer / "artifacts"
    assert (folder / f"theirs_{form}.data").exists() == (form == "external")
    theirs = api.CheckpointState.load_checkpoint(folder / f"theirs_{form}")
    assert dict(theirs.properties) == PROPERTIES | {"seen": repr(sorted(PROPERTIES.items()))}
    ours = train(api, folder, f"ours_{form}")
    assert_same_parameters(theirs, ours)
    api.CheckpointState.save_checkpoint(ours, folder / "later", True)
    assert_same_parameters(train(api, folder, f"theirs_{form}"), train(api, folder, "later"))
