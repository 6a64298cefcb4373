"""Random nodes stay random in a plain session, whose graph optimizer assumes inference."""

import numpy as np
import pytest
from generated_sets import generate
from model_runs import runner
from support import build_model, normal

from onnxgrad.api import CheckpointState, Module

ONES = np.ones((1, 4096), np.float32)
DROPPED = {
    "plain": "d = Dropout(x, ratio, on)",
    "unread mask": "d, mask = Dropout(x, ratio, on)",
    "of a constant": "e = Dropout(ones, ratio, on)  d = Mul(x, e)",
    "in a branch": """d = If(on) <then_branch = a () => (float[1, 4096] p) {
        p = Dropout(x, ratio, on) }, else_branch = b () => (float[1, 4096] q) { q = Neg(x) }>""",
}


def head_on(nodes):
    weights = {"W": ONES[0], "ones": ONES, "ratio": np.float32(0.5), "on": np.array(True)}
    graph = f"g (float[1, 4096] x) => (float[1, 4096] y) {{ {nodes}  y = Mul(d, W) }}"
    return build_model(graph, weights)


def share_of_zeros(gradient):
    return np.mean(gradient == 0)


@pytest.mark.parametrize("nodes", DROPPED.values(), ids=DROPPED)
def test_dropout_before_a_head_drops(nodes, tmp_path):
    options = ["--loss", "mse", "--requires-grad", "W", "--step-model", "--optimizer", "sgd"]
    artifacts = generate(head_on(nodes), tmp_path, *options)
    feeds = artifacts.checkpoint | {"x": ONES, "target": 0 * ONES}
    step = runner(artifacts.path("training"))
    first, second = step(feeds)["W_grad"], step(feeds)["W_grad"]
    assert share_of_zeros(first) == pytest.approx(0.5, abs=0.05)
    assert share_of_zeros(first - second) == pytest.approx(0.5, abs=0.05)
    moved = artifacts.run(feeds | {"learning_rate": np.float32(1), "step": np.int64(1)}, "step")
    assert share_of_zeros(moved["W_next"] - 1) == pytest.approx(0.5, abs=0.05)
    assert artifacts.run(feeds, "eval")["loss"] == 1


def test_dropout_of_target_ort_drops_on_stock_onnxruntime(tmp_path):
    options = ["--loss", "mse", "--requires-grad", "W"]
    artifacts = generate(head_on(DROPPED["plain"]), tmp_path, *options, target="ort")
    state = CheckpointState.load_checkpoint(artifacts.folder / "checkpoint")
    Module(artifacts.path("training"), state)(ONES, 0 * ONES)
    assert share_of_zeros(state.parameters["W"].grad) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("draw", "equal"),
    [("Bernoulli(half)", 0.5), ("RandomNormalLike(x)", 0), ("Dropout(x, ratio, on)", 0.5)],
)
def test_two_draws_stay_two(draw, equal, tmp_path):
    model = head_on(f"half = Mul(x, ratio)  a = {draw}  b = {draw}  d = Sub(a, b)")
    artifacts = generate(model, tmp_path, "--loss", "mse", "--requires-grad", "W")
    gradient = artifacts.run({"x": ONES, "target": normal(1, 4096)})["W_grad"]
    assert share_of_zeros(gradient) == pytest.approx(equal, abs=0.05)
