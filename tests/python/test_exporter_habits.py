"""What trains by default in the files of producers other than PyTorch, and in doubtful cases."""

import numpy as np
import onnx
import pytest
import skl2onnx
import torch
from generated_sets import generate
from model_runs import assert_close
from sklearn import decomposition, linear_model, pipeline
from support import build_model, normal

PLAIN = "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, W)  %s }"


def trainable(model, folder):
    artifacts = generate(model, folder, "--loss", "mse")
    return {p["name"] for p in artifacts.manifest["parameters"]["trainable"]}, artifacts.warnings


def test_weights_in_constant_nodes_train(tmp_path):
    weights = {"W": normal(4, 4), "B": normal(4), "helper.constant.0": np.float32([6])}
    model = build_model(PLAIN % 'b = Add(h, B)  y = Div(b, "helper.constant.0")')
    for name, array in weights.items():
        value = onnx.numpy_helper.from_array(array)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    assert trainable(model, tmp_path) == ({"W", "B"}, "")


def test_layers_in_constant_nodes_train_beside_initializers(tmp_path):
    nodes = "p = MatMul(h, V)  b = Add(p, B)  y = Mul(b, window)"
    model = build_model(PLAIN % nodes, {"W": normal(4, 4)})
    for name, array in {"V": normal(4, 4, seed=1), "B": normal(4), "window": normal(4)}.items():
        value = onnx.numpy_helper.from_array(array)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    assert trainable(model, tmp_path) == ({"W", "V", "B"}, "")


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
@pytest.mark.parametrize("operator", ["Mul", "Add", "Max", "Pow"])
def test_one_number_stays(operator, shape, tmp_path):
    weights = {"W": normal(4, 4), "c7": np.full(shape, 2, np.float32)}
    assert trainable(build_model(PLAIN % f"y = {operator}(h, c7)", weights), tmp_path)[0] == {"W"}


def fourier_basis(size):
    rows = np.fft.fft(np.eye(size))[: size // 2 + 1] * np.hanning(size)
    return np.float32(np.vstack([rows.real, rows.imag])[:, None])


@pytest.mark.parametrize(
    ("kernel", "is_learnt"),
    [
        (fourier_basis(256), False),
        (fourier_basis(64), False),
        (np.arange(16, dtype=np.float32).reshape(1, 1, 16), False),
        (normal(258, 1, 256), True),
    ],
    ids=["fourier", "short fourier", "decoding", "learnt"],
)
def test_fixed_tables_stay(kernel, is_learnt, tmp_path):
    graph = "g (float[n, 1, 300] x) => (float[n, c, t] y) { a = Conv(x, K)  y = Conv(a, W) }"
    model = build_model(graph, {"K": kernel, "W": normal(2, len(kernel), 1)})
    assert trainable(model, tmp_path)[0] == ({"W", "K"} if is_learnt else {"W"})


@pytest.mark.parametrize(("second", "is_split"), [("V", True), ("W", False)])
def test_a_bias_that_tf2onnx_merged_is_split_by_layers(second, is_split, tmp_path):
    weights = {"W": normal(4, 4), "V": normal(4, 4, seed=1), "bias": np.zeros(4, np.float32)}
    nodes = f'a = Add(h, bias)  b = MatMul(a, {second})  ["late"] y = Add(b, bias)'
    model = build_model(PLAIN % nodes, weights)
    model.producer_name = "tf2onnx"
    artifacts = generate(model, tmp_path, "--loss", "mse", "--requires-grad", "bias")
    x, target = normal(3, 4), normal(3, 4, seed=1)
    results = artifacts.run({"x": x, "target": target})
    late = 2 * (x @ weights["W"] @ weights[second] - target).sum(0) / target.size
    early = late @ weights[second].T
    expected = {"bias": early, "late.bias": late} if is_split else {"bias": early + late}
    assert artifacts.checkpoint.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_close(results[f"{name}_grad"], gradient)


def test_what_scikit_learn_fitted_to_the_data_stays(tmp_path):
    steps = pipeline.make_pipeline(decomposition.PCA(2), linear_model.LinearRegression())
    model = skl2onnx.to_onnx(steps.fit(normal(20, 4), normal(20)), normal(1, 4))
    names, _ = trainable(model, tmp_path)
    assert {name.rpartition(".")[2] for name in names} == {"coefficients", "intercepts"}


class Snake(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.gain = torch.nn.Parameter(torch.tensor(1.5))
        self.frequency = torch.nn.Parameter(torch.tensor(normal(4)))
        self.register_buffer("offset", torch.tensor(0.25))

    def forward(self, x):
        return torch.sin(self.linear(x) * self.frequency) * self.gain + self.offset


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "script"])
def test_scalars_and_frequencies_train_or_are_named(dynamo, tmp_path):
    torch.onnx.export(Snake().eval(), (torch.ones(2, 4),), tmp_path / "m.onnx", dynamo=dynamo)
    names, warnings = trainable(tmp_path / "m.onnx", tmp_path)
    assert "offset" not in names
    # Only the dynamo exporter marks what is a parameter.
    for name in ("gain", "frequency"):
        assert name in names or (not dynamo and f"'{name}'" in warnings)


def test_an_inputs_mean_and_deviation_stay_and_are_named(tmp_path):
    graph = (
        "g (float[n, 4] x) => (float[n, 4] y) { c = Sub(x, c1)  s = Div(c, c2)  y = MatMul(s, W) }"
    )
    weights = {"c1": normal(1, 4), "c2": normal(1, 4, seed=1), "W": normal(4, 4)}
    names, warnings = trainable(build_model(graph, weights), tmp_path)
    assert names == {"W"}
    assert "--requires-grad '*' 'c1' 'c2'" in warnings
