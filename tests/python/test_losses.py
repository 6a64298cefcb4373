"""The built-in losses and loss models, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate, refusal
from model_runs import assert_close
from model_structure import check_shapes, check_structure
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp
from support import build_model, normal, uniform
from torch.nn import functional as F

LABELS = np.array([2, 0, 3])
TOKENS = np.array([[1, 3, -100], [0, 0, 2]])


def generate_loss(folder, dims, *options, element="float"):
    """Artifacts whose logits are the input x, so that x_grad is the loss's own gradient."""
    model = build_model(f"g ({element}[{dims}] x) => ({element}[{dims}] y) {{ y = Identity(x) }}")
    return generate(model, folder, "--optimizer", "none", "--requires-grad", "x", *options)


def check_loss(artifacts, oracle, x, tolerance=1e-4, **target):
    logits = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    tensors = [torch.tensor(array) for array in target.values()]
    loss = oracle(logits, *(t.double() if t.is_floating_point() else t for t in tensors))
    loss.backward()
    feeds = {"x": x, **target}
    check_structure(artifacts.path("training"))
    for results in (check_shapes(artifacts.model("training"), feeds), artifacts.run(feeds)):
        assert_close(results["loss"], loss.item(), tolerance)
        assert_close(results["x_grad"], logits.grad, tolerance)
    assert_close(artifacts.run(feeds, "eval")["loss"], loss.item(), tolerance)


def causal_lm(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], **options)


CLASS_OPTIONS = [
    {},
    {"reduction": "sum"},
    {"label_smoothing": 0.2},
    {"label_smoothing": 0.1, "reduction": "sum", "ignore_index": 0},
    {"ignore_index": 3},
]


def flags(options):
    return [part for k, v in options.items() for part in ("--" + k.replace("_", "-"), v)]


@pytest.mark.parametrize("scale", [1, 1e4], ids=["plain", "extreme"])
@pytest.mark.parametrize("options", CLASS_OPTIONS, ids=str)
def test_cross_entropy(options, scale, tmp_path):
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "cross-entropy", *flags(options))
    x = normal(3, 4) * np.float32(scale)
    check_loss(artifacts, lambda x, t: F.cross_entropy(x, t, **options), x, labels=LABELS)


@pytest.mark.parametrize("options", CLASS_OPTIONS, ids=str)
def test_causal_lm(options, tmp_path):
    artifacts = generate_loss(
        tmp_path, "batch, sequence, 4", "--loss", "causal-lm", *flags(options)
    )
    labels = np.where(TOKENS < 0, options.get("ignore_index", -100), TOKENS)
    check_loss(artifacts, lambda x, t: causal_lm(x, t, **options), normal(2, 3, 4), labels=labels)


@pytest.mark.parametrize("scale", [1, 1e4], ids=["plain", "extreme"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("loss", "oracle"),
    [
        ("mse", F.mse_loss),
        ("l1", F.l1_loss),
        ("bce-with-logits", F.binary_cross_entropy_with_logits),
    ],
)
def test_elementwise_loss(loss, oracle, reduction, scale, tmp_path):
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", loss, "--reduction", reduction)
    x, target = normal(3, 4) * np.float32(scale), uniform(0, 1, 3, 4)
    x[0, :2] = 0, target[0, 1]  # The kinks of a stable BCE and of L1.
    check_loss(artifacts, lambda x, t: oracle(x, t, reduction=reduction), x, target=target)


@pytest.mark.parametrize(
    ("element", "dtype", "tolerance"), [("double", np.float64, 1e-9), ("float16", np.float16, 2e-3)]
)
def test_other_element_types(element, dtype, tolerance, tmp_path):
    x, target = normal(3, 4, dtype=dtype), normal(3, 4, seed=1, dtype=dtype)
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "cross-entropy", element=element)
    check_loss(artifacts, F.cross_entropy, x, tolerance, labels=LABELS)
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "mse", element=element)
    check_loss(artifacts, F.mse_loss, x, tolerance, target=target)


def test_float16_mean_is_taken_in_float32(tmp_path):
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "mse", element="float16")
    x = np.full((20000, 4), 30, np.float16)  # Both the count and the sum overflow float16.
    check_loss(artifacts, F.mse_loss, x, 2e-3, target=np.zeros_like(x))


def test_masked_logits(tmp_path):
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "cross-entropy")
    x = normal(3, 4)
    x[:, 1] = x[2, 0] = -np.inf
    check_loss(artifacts, F.cross_entropy, x, labels=np.array([2, 0, -100]))


def test_both_customary_labels_are_ignored(tmp_path):
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "cross-entropy")
    labels = np.array([-1, 2, -100])
    check_loss(artifacts, lambda x, t: F.cross_entropy(x[1], t[1]), normal(3, 4), labels=labels)


@pytest.mark.parametrize("loss", ["cross-entropy", "causal-lm"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_all_labels_ignored_gives_zero(loss, smoothing, tmp_path):
    options = ["--loss", loss, "--label-smoothing", smoothing]
    artifacts = generate_loss(tmp_path, "batch, sequence, 4", *options)
    check_loss(artifacts, lambda x, t: 0 * x.sum(), normal(2, 3, 4), labels=np.full((2, 3), -100))


@pytest.mark.parametrize(
    ("label", "options"),
    [(4, []), (-2, []), (-4, []), (2**32, []), (-1, ["--ignore-index", 0])],
)
@pytest.mark.parametrize("kind", ["training", "eval"])
def test_label_out_of_range_is_never_another_class(label, options, kind, tmp_path):
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", "cross-entropy", *options)
    try:
        loss = artifacts.run({"x": normal(2, 4), "labels": np.array([label, 1])}, kind)["loss"]
    except (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException):
        return
    assert np.isnan(loss)


@pytest.mark.parametrize(
    ("dims", "shape", "options", "axis"),
    [
        ("batch, sequence, 4", (2, 3, 4), [], 2),
        ("batch, 4, length", (2, 4, 3), [], 1),
        ("batch, 4, length", (2, 4, 3), ["--dim", "length=3"], 1),
        ("batch, 4, 4", (2, 4, 4), ["--class-axis", -1], 2),
        ("batch, 4, 3", (2, 4, 3), ["--class-axis", 1], 1),
        ("batch, 4, height, width", (2, 4, 3, 5), [], 1),
        ("4, batch", (4, 3), ["--class-axis", 0], 0),
    ],
)
def test_class_axis(dims, shape, options, axis, tmp_path):
    artifacts = generate_loss(tmp_path, dims, "--loss", "cross-entropy", *options)
    x = normal(*shape)
    labels = normal(*shape, seed=1).argmax(axis)
    check_loss(artifacts, lambda x, t: F.cross_entropy(x.movedim(axis, 1), t), x, labels=labels)


def test_loss_model(tmp_path):
    loss = build_model(
        """huber (float[n, 4] prediction, float[n, 4] wanted) => (float cost) {
            x = Sub(prediction, wanted)  y = Cosh(x)  z = Log(y)  w = Mul(z, weight)
            cost = ReduceMean<keepdims=0, axes=[0, 1]>(w) }""",
        {"weight": np.float32([1, 2, 3, 4])},
        opset=13,
    )
    onnx.save(loss, tmp_path / "loss.onnx")
    artifacts = generate_loss(tmp_path, "batch, 4", "--loss", tmp_path / "loss.onnx")
    x, wanted = torch.tensor(normal(3, 4), requires_grad=True), normal(3, 4, seed=1)
    cost = ((x - torch.tensor(wanted)).cosh().log() * torch.arange(1, 5)).mean()
    cost.backward()
    actual_cost, gradient = artifacts.run({"x": normal(3, 4), "wanted": wanted}).values()
    assert_close(actual_cost, cost.item())
    assert_close(gradient, x.grad)


TWO_OUTPUTS = build_model(
    "g (float[n, 3] x) => (float[n, 3] a, float[n, 3] b) { a = Mul(x, W)  b = Add(x, V) }",
    {"W": normal(3), "V": normal(3, seed=1)},
)


def test_second_loss_input_is_the_target(tmp_path):
    artifacts = generate(TWO_OUTPUTS, tmp_path, "--loss", "mse", "--loss-input", "a", "b")
    assert [value.name for value in artifacts.model("training").graph.input] == ["x", "W", "V"]
    x = normal(2, 3)
    difference = x * normal(3) - x - normal(3, seed=1)
    results = artifacts.run({"x": x})
    assert_close(results["loss"], (difference**2).mean())
    assert_close(results["W_grad"], (difference * x).sum(0) / 3)
    assert_close(results["V_grad"], -difference.sum(0) / 3)


def test_several_outputs_need_a_loss_input(tmp_path):
    assert "--loss-input" in refusal(TWO_OUTPUTS, tmp_path, "--loss", "mse")


def test_without_a_loss_the_first_output_is_the_loss_and_all_are_kept(tmp_path):
    model = build_model(
        "g (float[3] x) => (float[1] cost, float[3] y) { y = Mul(x, W)  cost = ReduceSum(y) }",
        {"W": normal(3)},
    )
    results = generate(model, tmp_path, "--additional-output", "y").run({"x": normal(3, seed=1)})
    assert list(results) == ["cost", "y", "W_grad"]
    assert_close(results["W_grad"], normal(3, seed=1))


@pytest.mark.parametrize("delta", [None, 0.3])
def test_huber(delta, tmp_path):
    options = [] if delta is None else ["--delta", delta]
    results = generate(mlp(), tmp_path, "--loss", "huber", *options).run(MLP_FEEDS)
    t = {name: torch.tensor(array).double() for name, array in (MLP_WEIGHTS | MLP_FEEDS).items()}
    y = (t["x"] @ t["W1"].requires_grad_() + t["B1"]).tanh() @ t["W2"]
    loss = torch.nn.functional.huber_loss(y, t["target"], delta=delta or 1)
    assert_close(results["loss"], loss.item())
    assert_close(results["W1_grad"], torch.autograd.grad(loss, t["W1"])[0])


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize(("name", "loss"), [("labels", "cross-entropy"), ("target", "mse")])
def test_the_new_input_yields_its_name_to_an_output(name, loss, target, tmp_path):
    graph = f"g (float[n, 5] x) => (float[n, 4] {name}) {{ {name} = MatMul(x, w) }}"
    x, w = normal(3, 5), normal(5, 4)
    model = build_model(graph, {"w": w})
    _, module, _ = generate(model, tmp_path, "--loss", loss, target=target).open()
    truth, oracle = (normal(3, 4), F.mse_loss) if loss == "mse" else (LABELS, F.cross_entropy)
    expected = oracle(torch.tensor(x @ w), torch.tensor(truth))
    assert_close(module(x=x, **{f"true_{name}": truth}), expected)
