"""A model that ends in probabilities gets the loss of its raw scores."""

import numpy as np
import pytest
import torch
from generated_sets import generate, refusal
from model_runs import assert_close
from support import build_model, normal
from torch.nn import functional as F

from onnxgrad import artifacts, errors, onnxblock

X, LABELS = normal(6, 3), np.array([0, 1, 2, 3, 1, 0])
TARGET = np.float32(normal(6, 4) > 0)
CONSTANTS = {"one": np.float32(1), "last": np.array([1]), "same": np.array([-1, 4])}
CONSTANTS |= {"split": np.array([-1, 2, 2]), "half": np.float32(0.5), "tiny": np.float32(1e-7)}

SOFTMAX = [
    "y = Softmax(z)",
    "y = LogSoftmax(z)",
    "p = Softmax(z)  y = Log(p)",
    "p = LogSoftmax(z)  y = Exp(p)",
    "p = Softmax(z)  q = Identity(p)  r = Cast<to=11>(q)  y = Cast<to=1>(r)",
    "p = Softmax(z)  q = Reshape(p, split)  y = Reshape(q, same)",
    "t = Transpose(z)  p = Softmax<axis=0>(t)  y = Transpose(p)",
    "e = Exp(z)  s = ReduceSum(e, last)  y = Div(e, s)",
    """m = ReduceMax(z, last)  c = Sub(z, m)  e = Exp(c)  s = ReduceSum<keepdims=0>(e, last)
       u = Unsqueeze(s, last)  r = Reciprocal(u)  y = Mul(e, r)""",
    "y = local.Normalize(z)",
    "p = Softmax(z)  y = Add(p, tiny)",
    "t = ReduceLogSumExp(z, last)  l = Sub(z, t)  y = Exp(l)",
]
SIGMOID = [
    "y = Sigmoid(z)",
    "p = Sigmoid(z)  q = Reshape(p, split)  r = Identity(q)  y = Reshape(r, same)",
    "n = Neg(z)  e = Exp(n)  s = Add(one, e)  y = Div(one, s)",
    "n = Neg(z)  e = Exp(n)  s = Add(e, one)  y = Reciprocal(s)",
    "h = Mul(z, half)  t = Tanh(h)  s = Mul(half, t)  y = Add(s, half)",
    "n = Neg(z)  p = Sigmoid(n)  y = Sub(one, p)",
]
FUNCTION = '<domain: "local", opset_import: ["": 21]> Normalize (a) => (b) { b = Softmax(a) }'


def classifier(tail, weight):
    graph = f"g (float[n, 3] x) => (float[n, 4] y) {{ z = MatMul(x, W)  {tail} }}"
    return build_model(graph, {"W": weight} | CONSTANTS, functions=FUNCTION * ("local" in tail))


def assert_follows(results, loss_of, weight):
    weight = torch.tensor(weight, dtype=torch.float64, requires_grad=True)
    loss = loss_of(torch.tensor(X).double() @ weight)
    assert_close(results["loss"], loss.item())
    assert_close(results["W_grad"], torch.autograd.grad(loss, weight)[0].numpy())


# With the larger weights, the probabilities round to 0 and 1.
@pytest.mark.parametrize("weight", [normal(3, 4), 200 * normal(3, 4)], ids=["mild", "certain"])
@pytest.mark.parametrize("tail", SOFTMAX + SIGMOID)
def test_the_activation_is_applied_once(tail, weight, tmp_path):
    is_binary = tail in SIGMOID
    loss = "bce-with-logits" if is_binary else "cross-entropy"
    made = generate(classifier(tail, weight), tmp_path, "--loss", loss)
    assert "raw scores" in made.report
    assert made.warnings == ""
    results = made.run({"x": X, "labels": LABELS, "target": TARGET})
    if is_binary:
        target = torch.tensor(TARGET).double()
        assert_follows(results, lambda z: F.binary_cross_entropy_with_logits(z, target), weight)
    else:
        assert_follows(results, lambda z: F.cross_entropy(z, torch.tensor(LABELS)), weight)


def test_another_function_of_probabilities_must_be_named(tmp_path):
    model = classifier("p = Softmax(z)  y = Sqrt(p)", normal(3, 4))
    assert "give --loss-input z" in refusal(model, tmp_path, "--loss", "cross-entropy")
    assert generate(model, tmp_path, "--loss", "cross-entropy", "--loss-input", "y").warnings


@pytest.mark.parametrize(
    "mean",
    [
        "y = Mean(a, b)",
        "s = Add(a, b)  y = Mul(s, half)",
        "c = Mul(half, a)  d = Mul(b, half)  y = Sum(c, d)",
    ],
)
def test_a_mean_of_probabilities_gets_their_loss_and_a_warning(mean, tmp_path):
    model = classifier(f"a = Softmax(z)  n = Neg(z)  b = Softmax(n)  {mean}", normal(3, 4))
    made = generate(model, tmp_path, "--loss", "cross-entropy")
    assert "no raw scores" in made.warnings

    def loss_of(z):
        return F.nll_loss(((z.softmax(1) + (-z).softmax(1)) / 2).log(), torch.tensor(LABELS))

    assert_follows(made.run({"x": X, "labels": LABELS}), loss_of, normal(3, 4))


def test_a_distance_reads_the_probabilities_themselves(tmp_path):
    made = generate(classifier("y = Softmax(z)", normal(3, 4)), tmp_path, "--loss", "mse")
    results = made.run({"x": X, "target": TARGET})
    target = torch.tensor(TARGET).double()
    assert_follows(results, lambda z: F.mse_loss(z.softmax(1), target), normal(3, 4))


@pytest.mark.parametrize(
    ("tail", "block"),
    [("y = Softmax(z)", "CrossEntropyLoss"), ("y = Sigmoid(z)", "BCEWithLogitsLoss")],
)
def test_a_loss_block_is_taken_as_written_with_a_warning(tail, block, tmp_path):
    class Loss(onnxblock.Block):
        def build(self, scores):
            return getattr(onnxblock.loss, block)()(scores)

    with pytest.warns(errors.GenerationWarning, match="tensor before that, 'z'"):
        artifacts.generate_artifacts(
            classifier(tail, normal(3, 4)), loss=Loss(), artifact_directory=tmp_path
        )


@pytest.mark.parametrize("loss", ["cross-entropy", "causal-lm"])
@pytest.mark.parametrize("ending", ["y = Div(s, tau)", "e = Exp(tau)  y = Mul(s, e)"])
def test_a_temperature_still_trains(ending, loss, tmp_path):
    graph = f"g (float[n, t, 4] x) => (float[n, t, 3] y) {{ s = MatMul(x, W)  {ending} }}"
    model = build_model(graph, {"W": normal(4, 3), "tau": np.float32(1)})
    artifacts = generate(model, tmp_path, "--loss", loss, "--requires-grad", "tau")
    feeds = {"x": normal(2, 5, 4), "labels": np.ones((2, 5), np.int64)}
    low, high = (artifacts.run(feeds | {"tau": np.float32(t)})["loss"] for t in (0.99, 1.01))
    assert_close(artifacts.run(feeds)["tau_grad"], (high - low) / 0.02, 1e-3)
