"""No name that a user chooses changes what a tensor is."""

import pytest
from generated_sets import run_cli_on
from model_runs import assert_close
from optimizer_oracles import LEARNING_RATE, train_in_torch
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp_loss
from support import build_model

from onnxgrad.api import CheckpointState, Module, Optimizer

NAMES = ["W1_next", "W1_grad", "W1_exp_avg", "W1_exp_avg_next", "x_grad", "learning_rate", "step"]


@pytest.mark.parametrize("target", ["ort", "standard"])
@pytest.mark.parametrize("place", ["x", "hidden", "W2"])
@pytest.mark.parametrize("name", NAMES)
def test_training_is_right_or_refused(name, place, target, tmp_path):
    x, hidden, second = (name if place == usual else usual for usual in ("x", "hidden", "W2"))
    weights = {second if key == "W2" else key: value for key, value in MLP_WEIGHTS.items()}
    graph = f"""g (float[n, 3] {x}) => (float[n, 2] y) {{
        a = Gemm({x}, W1, B1)  {hidden} = Tanh(a)  y = MatMul({hidden}, {second}) }}"""
    options = ["--loss", "mse", "--additional-output", hidden]
    process = run_cli_on(build_model(graph, weights), tmp_path, *options, target=target)
    if process.returncode != 0:
        assert f"'{name}'" in process.stderr
        assert "Rename" in process.stderr
        return
    folder = tmp_path / "artifacts"
    state = CheckpointState.load_checkpoint(next(folder.glob("checkpoint*")))
    module = Module(folder / "training_model.onnx", state)
    optimizer = Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)
    assert module.input_names() == [x, "target"]
    assert module.output_names() == ["loss", hidden]
    for _ in range(2):
        module(*MLP_FEEDS.values())
        optimizer.step()
        module.lazy_reset_grad()
    expected = train_in_torch("--optimizer adamw", MLP_WEIGHTS, mlp_loss, 2)
    for key, usual in zip(weights, MLP_WEIGHTS, strict=True):
        assert_close(state.parameters[key].data, expected[usual], name=key)
