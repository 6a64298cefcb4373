"""--custom-grads, --stop-gradient and gradients of inputs."""

import numpy as np
import onnx
import pytest
from generated_sets import generate, refusal
from model_runs import assert_close, run
from model_structure import check_structure
from small_models import MLP_FEEDS, mlp, mlp_gradient
from support import build_model, normal

import onnxgrad
from onnxgrad import ops
from onnxgrad.artifacts import generate_artifacts

X, W = normal(2, 3), normal(3) * 3


def summed(nodes, functions=""):
    graph = f"g (float[n, 3] x) => (float loss) {{ {nodes}  loss = ReduceSum<keepdims=0>(y) }}"
    return build_model(graph, {"W": W}, functions=functions)


def rules(folder, function, domain="onnxgrad", binary=False):
    """The options that load one rule."""
    text = f"""<ir_version: 10, opset_import: ["": 21, "{domain}": 1]> rules () => () {{}}
        <domain: "{domain}", opset_import: ["": 21]> {function}"""
    path = folder / ("rules.onnx" if binary else "rules.onnxtxt")
    path.write_bytes(onnx.parser.parse_model(text).SerializeToString() if binary else text.encode())
    return "--custom-grads", path


@pytest.mark.parametrize("binary", [False, True])
def test_straight_through_round(binary, tmp_path):
    options = rules(tmp_path, "RoundGrad (x, y, dy) => (dx) { dx = Identity(dy) }", binary=binary)
    artifacts = generate(summed("r = Round(W) y = Mul(x, r)"), tmp_path, *options)
    check_structure(artifacts.path("training"))
    results = artifacts.run({"x": X})
    assert_close(results["loss"], (X * W.round()).sum())
    assert_close(results["W_grad"], X.sum(0))


def test_rule_of_a_local_function_gets_its_attributes(tmp_path):
    model = summed(
        "r = local.Reverse<gain=-0.5>(W) y = Mul(x, r)",
        '<domain: "local", opset_import: ["": 21]> Reverse <gain> (a) => (b) { b = Identity(a) }',
    )
    rule = """ReverseGrad <gain> (a, b, db) => (da) {
        g = Constant<value_float: float = @gain>()  da = Mul(db, g) }"""
    artifacts = generate(model, tmp_path, *rules(tmp_path, rule, "local"))
    check_structure(artifacts.path("training"))
    assert_close(artifacts.run({"x": X})["W_grad"], -0.5 * X.sum(0))


def test_omitted_inputs_keep_their_places(tmp_path):
    model = summed('h = Constant<value_float=0.5>() c = Clip(W, "", h) y = Mul(x, c)')
    rule = "ClipGrad (x, low, high, y, dy) => (dx) { dx = Mul(dy, high) }"
    results = generate(model, tmp_path, *rules(tmp_path, rule)).run({"x": X})
    assert_close(results["W_grad"], 0.5 * X.sum(0))


def test_rule_for_an_operator_that_only_the_runtime_knows(tmp_path):
    model = summed("a = Mul(x, W) m = Trilu(a) y = com.microsoft.Trilu(m)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("y", 1, ["n", 3]))
    message = refusal(model, tmp_path)
    assert "Trilu" in message
    assert "--custom-grads" in message
    rule = "TriluGrad (x, y, dy) => (dx) { dx = Trilu(dy) }"
    artifacts = generate(model, tmp_path, *rules(tmp_path, rule, "com.microsoft"))
    assert "Trilu" in artifacts.warnings
    assert_close(artifacts.run({"x": X})["W_grad"], np.triu(X).sum(0))


@pytest.mark.parametrize(
    "rule",
    [
        "MulGrad (a, b, y, dy) => (da) { da = Mul(dy, b) }",
        "MulGrad (a, b, y, dy) => (da, db) { da = Identity(dy)  db = Shape(b) }",
        "MulGrad (a, b, y, dy) => (da, db) { da = Identity(dy)  db = Concat<axis=0>(b, b) }",
        "MulGrad (a, b, y, dy) => (p, q, r) { p = Neg(a)  q = Neg(b)  r = Neg(b) }",
    ],
    ids=["uncovered input", "type", "shape", "count"],
)
def test_wrong_rule_is_refused_by_name(rule, tmp_path):
    assert "Mul" in refusal(summed("y = Mul(x, W)"), tmp_path, *rules(tmp_path, rule))


def test_stop_gradient_cuts_one_path(tmp_path):
    model = summed("a = Mul(x, W) b = Identity(a) y = Mul(a, b)")
    results = generate(model, tmp_path, "--stop-gradient", "b").run({"x": X})
    assert_close(results["W_grad"], (X * X * W).sum(0))


def test_what_lies_behind_a_stop_does_not_train(tmp_path):
    options = ["--loss", "mse", "--stop-gradient", "hidden"]
    assert list(generate(mlp(), tmp_path, *options).run(MLP_FEEDS)) == ["loss", "W2_grad"]
    assert "W1" in refusal(mlp(), tmp_path, *options, "--requires-grad", "W1")


def test_input_gradient(tmp_path):
    options = ["--loss", "mse", "--requires-grad", "x", "W1"]
    artifacts = generate(mlp(), tmp_path, *options)
    results = artifacts.run(MLP_FEEDS)
    assert_close(results["x_grad"], mlp_gradient("x"))
    assert_close(results["W1_grad"], mlp_gradient("W1"))
    assert list(artifacts.checkpoint) == ["W1"]
    assert "standard" in refusal(mlp(), tmp_path, *options, target="ort")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_where_chooses_between_two_numbers(dtype, tmp_path):
    element = "float" if dtype is np.float32 else "double"
    model = build_model(
        f"g () => ({element} y) {{ r = Round(W)  y = ReduceSum<keepdims=0>(r) }}",
        {"W": np.array([-1, 2], dtype)},
    )
    with onnxgrad.gradients.scoped_gradients():
        onnxgrad.gradient("", "Round")(lambda n: n.dy() * ops.Where(n.x() > 0, 1.0, 0.1))
        generate_artifacts(model, artifact_directory=tmp_path, target="standard")
    results = run(tmp_path / "training_model.onnx", {"W": np.array([-1, 2], dtype)})
    np.testing.assert_array_equal(results["W_grad"], np.array([0.1, 1], dtype))
