"""Gradients that a shortcut would get wrong without a word."""

import numpy as np
import pytest
import torch
from generated_sets import Artifacts, generate
from model_runs import assert_close
from support import build_model, normal
from torch.nn import functional as F

import onnxgrad
from onnxgrad import api, artifacts, ops

SUMMED = ["--loss", "mse", "--reduction", "sum"]


@pytest.mark.parametrize(
    ("node", "oracle"),
    [
        ("Clip(h, low, high)", lambda h: h.clamp(0, 6)),
        ("Max(h, low)", lambda h: h.clamp(min=0)),
        ("Min(h, high)", lambda h: h.clamp(max=6)),
        ("ReduceMax(h, last)", lambda h: h.amax(1, keepdim=True)),
        (
            'ScatterElements<axis=1, reduction="max">(h, places, h)',
            lambda h: h.scatter_reduce(1, torch.tensor([[1, 1]] * 4), h[:, :2], "amax"),
        ),
    ],
)
def test_float16_picks_are_found_though_the_runtime_rounds_late(node, oracle, tmp_path):
    x, weight = (a.astype(np.float16) for a in (normal(4, 3), normal(3, 2) * 3))
    model = build_model(
        f"g (float16[n, 3] x) => (y) {{ h = MatMul(x, W)  p = {node}  y = Flatten(p) }}",
        {"W": weight, "low": np.float16(0), "high": np.float16(6), "last": [1]}
        | {"places": np.ones((4, 2), np.int64)},
    )
    leaf = torch.tensor(weight.astype(np.float64), requires_grad=True)
    y = oracle(torch.tensor(x.astype(np.float64)) @ leaf)
    (y + 1).square().sum().backward()
    feeds = {"x": x, "target": np.full(y.shape, -1, np.float16)}
    assert_close(generate(model, tmp_path, *SUMMED).run(feeds)["W_grad"], leaf.grad, 1e-2)


@pytest.mark.parametrize("size", [(1, 5), (2, 5)])
def test_one_name_for_a_height_and_a_width(size, tmp_path):
    model = build_model(
        """g (float[1, 3, dynamic, dynamic] x) => (y) {
            h = Mul(x, W)  a = Tanh(h)  y = GlobalAveragePool(a) }""",
        {"W": normal(3, 1, 1)},
    )
    x, leaf = normal(1, 3, *size), torch.tensor(normal(3, 1, 1), requires_grad=True)
    (torch.tensor(x) * leaf).tanh().mean((2, 3)).square().sum().backward()
    feeds = {"x": x, "target": np.zeros((1, 3, 1, 1), np.float32)}
    assert_close(generate(model, tmp_path, *SUMMED).run(feeds)["W_grad"], leaf.grad)


def test_one_name_for_the_lengths_of_two_inputs(tmp_path):
    model = build_model(
        """g (float[n, T, 4] q, float[n, T, 4] k) => (y) {
            a = MatMul(q, W)  b = MatMul(k, W)  t = Transpose<perm=[0, 2, 1]>(b)  s = MatMul(a, t)
            p = Tanh(s)  m = ReduceMean(p, last)  c = MatMul(p, b)  r = Add(c, a)
            y = Mul(r, m) }""",
        {"W": normal(4, 4) / 2, "last": [2]},
    )
    q, k = normal(2, 3, 4), normal(2, 5, 4)
    leaf = torch.tensor(normal(4, 4) / 2, requires_grad=True)
    a, b = torch.tensor(q) @ leaf, torch.tensor(k) @ leaf
    p = (a @ b.mT).tanh()
    ((p @ b + a) * p.mean(2, keepdim=True)).square().sum().backward()
    # A bare session would itself reuse buffers by the names of dims, and fail.
    folder = generate(model, tmp_path, *SUMMED).folder
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint.safetensors")
    api.Module(folder / "training_model.onnx", state)(q, k, np.zeros_like(q))
    assert_close(state.parameters["W"].grad, leaf.grad)


def gradients_with(rule_of, nodes, loss, feeds, folder):
    """With a rule that passes the gradient straight through that operator."""
    model = build_model(
        f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", {"V": normal(3), "W": normal(3, 3)}
    )
    with onnxgrad.scoped_gradients():
        onnxgrad.gradient("", rule_of)(lambda n: n.dy())
        artifacts.generate_artifacts(model, loss=loss, artifact_directory=folder, target="standard")
    return Artifacts(folder).run(feeds)


def test_an_override_leaves_the_built_in_loss_alone(tmp_path):
    feeds = {"x": normal(2, 3), "labels": np.array([2, 0])}
    nodes = "a = Mul(x, V)  b = Neg(a)  y = MatMul(b, W)"
    results = gradients_with("Neg", nodes, "cross-entropy", feeds, tmp_path)
    v, w = (torch.tensor(a, requires_grad=True) for a in (normal(3), normal(3, 3)))
    F.cross_entropy(-(torch.tensor(feeds["x"]) * v) @ w, torch.tensor([2, 0])).backward()
    assert_close(results["W_grad"], w.grad)
    assert_close(results["V_grad"], -v.grad)


def test_an_override_of_rounding_serves_a_loss_function(tmp_path):
    def loss(model):
        return ops.SumAll(ops.Op("Round", [model.output()]))

    x = normal(2, 3)
    results = gradients_with("Round", "a = Add(x, V)  y = MatMul(a, W)", loss, {"x": x}, tmp_path)
    assert_close(results["V_grad"], 2 * normal(3, 3).sum(1))
