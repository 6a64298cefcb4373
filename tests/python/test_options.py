"""The choice of parameters, --opset and --dim, judged by the gradients that come out."""

import numpy as np
import onnx
import pytest
from generated_sets import generate, refusal
from model_runs import assert_close
from model_structure import check_structure, declared_shape, operators_in
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp, mlp_gradient, mlp_loss
from support import NEWEST_RUNNABLE_OPSET, build_model, normal


def assert_gradients(artifacts, names):
    results = artifacts.run(MLP_FEEDS)
    assert list(results) == ["loss", *(f"{name}_grad" for name in names)]
    assert_close(results["loss"], mlp_loss())
    for name in names:
        assert_close(results[f"{name}_grad"], mlp_gradient(name))


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ("", "W2 W1 B1"),
        ("--frozen W*", "B1"),
        ("--requires-grad B1 W2", "W2 B1"),
        ("--requires-grad *1 --frozen B*", "W1"),
        ("--requires-grad W1 --frozen W*", "W1"),
    ],
)
def test_chosen_parameters_train_in_initializer_order(options, trained, tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", *options.split())
    assert_gradients(artifacts, trained.split())
    assert set(artifacts.checkpoint) == set(trained.split())
    for name, array in artifacts.checkpoint.items():
        np.testing.assert_array_equal(array, MLP_WEIGHTS[name])


WITH_CONSTANTS = build_model(
    """g (float[n, 3] x) => (float[n, 3] y) {
        angle = Mul(x, frequencies)  wave = Cos(angle)  scaled = Mul(wave, temperature)
        shift = Constant<value_floats=[1.0, 2.0, 3.0]>()
        a = Mul(scaled, W)  b = Mul(a, val_7)  c = Add(b, bias)  d = Add(c, shift)
        scores = Add(d, mask)  y = Softmax(scores) }""",
    {
        "frequencies": normal(3),
        "temperature": np.float32(0.5),
        "W": normal(3, seed=1),
        "val_7": np.float32([2]),
        "bias": np.float32([0.1]),
        "mask": np.float32([0, 0, -np.inf]),
        "unused": normal(3),
    },
)


@pytest.mark.parametrize("options", [[], ["--requires-grad", "*"]])
def test_constants_are_passed_over_and_reported(options, tmp_path):
    artifacts = generate(WITH_CONSTANTS, tmp_path, "--loss", "mse", *options)
    assert set(artifacts.checkpoint) == {"W", "bias"}
    for name in ("frequencies", "temperature", "val_7", "mask"):
        assert name in artifacts.report


def test_exact_names_train_constants(tmp_path):
    names = ["frequencies", "temperature", "shift"]
    artifacts = generate(WITH_CONSTANTS, tmp_path, "--loss", "mse", "--requires-grad", *names)
    results = artifacts.run({"x": normal(2, 3), "target": normal(2, 3, seed=1)})
    assert all(results[f"{name}_grad"].any() for name in names)


def test_parameter_that_cannot_reach_the_loss_is_refused(tmp_path):
    assert "unused" in refusal(
        WITH_CONSTANTS, tmp_path, "--loss", "mse", "--requires-grad", "unused"
    )


@pytest.mark.parametrize("source", [7, 29])
@pytest.mark.parametrize("opset", range(18, NEWEST_RUNNABLE_OPSET + 1))
def test_opset(source, opset, tmp_path):
    artifacts = generate(mlp(opset=source), tmp_path, "--loss", "mse", "--opset", opset)
    for kind in ("training", "eval", "optimizer"):
        check_structure(artifacts.path(kind))
        model = artifacts.model(kind)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
        assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import)
    assert_gradients(artifacts, MLP_WEIGHTS)


@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [("standard", 11, 18), ("standard", 29, 29), ("ort", 20, 20), ("ort", 23, 21)],
)
def test_default_opset(target, source, expected, tmp_path):
    model = generate(mlp(opset=source), tmp_path, "--loss", "mse", target=target).model("training")
    assert {entry.domain: entry.version for entry in model.opset_import}[""] == expected


def test_pinned_dim(tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", "--dim", "batch=5")
    model = artifacts.model("training")
    assert not {"Shape", "Size"} & operators_in(model)
    for value in (*model.graph.input, *model.graph.value_info):
        assert all(isinstance(dim, int) for dim in declared_shape(value))
    assert_gradients(artifacts, MLP_WEIGHTS)


def test_additional_output(tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", "--additional-output", "hidden")
    hidden = np.tanh(MLP_FEEDS["x"] @ MLP_WEIGHTS["W1"] + MLP_WEIGHTS["B1"])
    for kind in ("training", "eval"):
        results = artifacts.run(MLP_FEEDS, kind)
        assert list(results)[:2] == ["loss", "hidden"]
        assert_close(results["hidden"], hidden)


def test_another_programs_manifest_is_not_replaced(tmp_path):
    manifest = tmp_path / "artifacts" / "manifest.json"
    manifest.parent.mkdir()
    manifest.write_text('{"name": "My app"}')
    assert "not written by onnxgrad" in refusal(mlp(), tmp_path, "--loss", "mse")
    assert manifest.read_text() == '{"name": "My app"}'


def test_a_label_that_stays_unpinned_is_named(tmp_path):
    model = build_model(
        """g (float[past, 2] x, float["past + 1", 2] z) => (y) {
            c = Concat<axis=0>(x, z)  y = Mul(c, W) }""",
        {"W": normal(2)},
    )
    assert (
        "--dim 'past + 1=SIZE'"
        in generate(model, tmp_path, "--loss", "mse", "--dim", "past=3").warnings
    )
