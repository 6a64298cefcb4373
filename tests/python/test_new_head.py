"""--new-head, --free-batch, and new parameters in losses and blocks."""

import types

import numpy as np
import onnx
import pytest
import torch
from generated_sets import Artifacts, generate, refusal, take_steps
from model_runs import assert_close, run
from onnxruntime import quantization
from public_models import MODELS
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp
from support import build_model, normal
from torch import nn

import onnxgrad
from onnxgrad import onnxblock, ops
from onnxgrad.artifacts import generate_artifacts

HEAD = ("--loss", "cross-entropy", "--new-head", 3)


def head_of(state, features):
    return (
        features @ state.parameters["new_head.weight"].data.T
        + state.parameters["new_head.bias"].data
    )


def exported(artifacts, state, feeds):
    onnxgrad.export_model(artifacts.folder, artifacts.folder / "tuned.onnx", state)
    onnx.checker.check_model(artifacts.folder / "tuned.onnx", full_check=True)
    return run(artifacts.folder / "tuned.onnx", feeds)


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize(
    ("flags", "trains"),
    [((), []), (("--requires-grad", "B1"), ["B1"]), (("--lora", "W1"), ["W1.lora_A", "W1.lora_B"])],
)
def test_the_head_replaces_the_last_layer(flags, trains, target, tmp_path):
    artifacts = generate(mlp(), tmp_path, *HEAD, *flags, target=target)
    state, module, optimizer = artifacts.open()
    names = [name for name, parameter in state.parameters if parameter.requires_grad]
    assert names == [*trains, "new_head.bias", "new_head.weight"]
    x = MLP_FEEDS["x"]
    assert_close(
        module.predict(x), head_of(state, np.tanh(x @ MLP_WEIGHTS["W1"] + MLP_WEIGHTS["B1"]))
    )
    optimizer.set_learning_rate(0.05)
    losses = take_steps(module, optimizer, {"x": x, "labels": np.array([0, 1, 2, 0, 1])}, 20)
    assert losses[-1] < 0.7 * losses[0]
    outputs = exported(artifacts, state, {"x": x})
    assert list(outputs) == ["logits"]
    assert_close(outputs["logits"], module.predict(x))


def test_the_start_is_pytorchs_and_follows_the_seed(tmp_path):
    model = build_model("g (float[n, 400] x) => (float[n, 400] y) { y = Relu(x) }")
    first, again, other = (
        generate(model, tmp_path / str(i), *HEAD, "--seed", seed).checkpoint["new_head.weight"]
        for i, seed in enumerate([1, 1, 2])
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert np.abs(first).max() <= 1 / 20
    assert first.std() == pytest.approx(1 / 20 / 3**0.5, rel=0.1)


@pytest.mark.parametrize("pool", ["mean", "first"])
def test_tokens_are_pooled_under_the_mask(pool, tmp_path):
    graph = """g (float[n, t, 4] x, int64[n, t] attention_mask) => (float[n, t, 4] y) {
        h = Relu(x)  y = Neg(h) }"""
    artifacts = generate(build_model(graph), tmp_path, *HEAD, "--head-input", "h", "--pool", pool)
    state, module, _ = artifacts.open()
    feeds = {"x": normal(2, 3, 4), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}
    h = np.maximum(feeds["x"], 0)
    expected = head_of(
        state, h[:, 0] if pool == "first" else np.stack([h[0].mean(0), h[1, :2].mean(0)])
    )
    assert_close(module.predict(**feeds), expected)
    assert_close(exported(artifacts, state, feeds)["logits"], expected)


class Mixed(nn.Module):
    """With all that an exporter writes a batch size into."""

    def __init__(self):
        super().__init__()
        self.conv, self.token = nn.Conv2d(2, 4, 3), nn.Parameter(torch.randn(1, 1, 4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.lstm, self.out = nn.LSTM(4, 4, batch_first=True), nn.Linear(4 * 17, 2)

    def forward(self, x):
        pixels = nn.functional.interpolate(self.conv(x), size=(4, 4)).reshape(1, 4, 16)
        tokens = self.attention(torch.cat([self.token, pixels.transpose(1, 2)], 1))
        return self.out(self.lstm(tokens)[0].reshape(1, -1)).softmax(-1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_freed_batch_gives_what_each_example_gives_alone(dynamo, tmp_path):
    torch.manual_seed(0)
    x, path = normal(3, 2, 5, 5), tmp_path / "fixed.onnx"
    torch.onnx.export(
        Mixed().eval(),
        (torch.tensor(x[:1]),),
        path,
        input_names=["x"],
        output_names=["y"],
        dynamo=dynamo,
    )
    artifacts = generate(path, tmp_path, "--loss", "cross-entropy", "--free-batch")
    state, module, _ = artifacts.open()
    alone = np.concatenate([run(path, {"x": one[None]})["y"] for one in x])
    assert_close(module.predict(x), alone)
    assert_close(exported(artifacts, state, {"x": x})["y"], alone)
    labels = np.array([0, 1, 1])
    module(x, labels)
    together = state.parameters["conv.weight"].grad.copy()
    module.lazy_reset_grad()
    for i in range(3):
        module(x[i : i + 1], labels[i : i + 1])
    assert_close(together, state.parameters["conv.weight"].grad / 3)


def test_a_batch_of_four_is_freed_too(tmp_path):
    graph = "g (float[4, 2, 3] x) => (float[4, 2] y) { h = Reshape(x, sizes)  y = MatMul(h, W) }"
    model = build_model(graph, {"sizes": np.array([4, 6]), "W": normal(6, 2)})
    _, module, _ = generate(model, tmp_path, "--loss", "mse", "--free-batch").open()
    assert_close(module.predict(normal(3, 2, 3)), normal(3, 2, 3).reshape(3, 6) @ normal(6, 2))


@pytest.mark.parametrize(
    "mixing",
    [
        "[culprit] m = ReduceMean(h)  y = Sub(h, m)",
        "[culprit] y = Softmax<axis=0>(h)",
        "[culprit] y = Gather(h, zero)",
        "t = Transpose(h)  [culprit] s = MatMul(h, t)  y = Mul(s, s)",
        "s = Shape<end=1>(h)  n = Cast<to=1>(s)  [culprit] y = Div(h, n)",
    ],
)
def test_a_node_that_mixes_examples_is_named(mixing, tmp_path):
    graph = f"g (float[1, 3] x) => (float[1, ?] y) {{ h = MatMul(x, W)  {mixing} }}"
    model = build_model(graph, {"W": normal(3, 2), "zero": np.array([0])})
    assert "'culprit'" in refusal(model, tmp_path, "--loss", "mse", "--free-batch")


def test_a_download_takes_a_head_and_any_batch(tmp_path):
    artifacts = generate(MODELS["ocr_classifier"].fetch(), tmp_path, *HEAD, "--free-batch")
    state, module, _ = artifacts.open()
    x = normal(3, 3, 48, 192)
    assert_close(module.predict(x), np.concatenate([module.predict(one[None]) for one in x]))
    assert_close(exported(artifacts, state, {"x": x})["logits"], module.predict(x))


def test_a_custom_loss_has_parameters_of_its_own(tmp_path):
    def loss(forward):
        gain = forward.Parameter("gain", [2], mean=2, bound=0.1, seed=3)
        return ops.SumAll(forward.output() * gain)

    generate_artifacts(
        mlp(),
        loss=loss,
        optimizer="sgd",
        lora=["W1"],
        target="standard",
        artifact_directory=tmp_path,
    )
    state, module, _ = Artifacts(tmp_path).open()
    module(MLP_FEEDS["x"])
    assert 0 < np.abs(state.parameters["gain"].data - 2).max() <= 0.1
    assert_close(state.parameters["gain"].grad, module.predict(MLP_FEEDS["x"]).sum(0))


def test_a_linear_block_has_a_name_and_a_start_and_trains_beside_adapters(tmp_path):
    class Loss(onnxblock.Block):
        def build(self, y):
            scores = onnxblock.blocks.Linear(2, 50, name="top", start="torch", seed=1)(y)
            return onnxblock.loss.CrossEntropyLoss()(scores)

    for folder in "ab":
        generate_artifacts(
            mlp(),
            loss=Loss(),
            lora=["W1"],
            target="standard",
            artifact_directory=tmp_path / folder,
            additional_output_names=["top"],
        )
    first, second = (Artifacts(tmp_path / folder).checkpoint for folder in "ab")
    assert sorted(first) == ["W1.lora_A", "W1.lora_B", "top.bias", "top.weight"]
    assert 0.6 < np.abs(first["top.weight"]).max() <= 2**-0.5
    np.testing.assert_array_equal(first["top.weight"], second["top.weight"])


@pytest.mark.parametrize("batch", ["n", "1"])
def test_time_before_the_batch(batch, tmp_path):
    graph = f"""g (float[{batch}, t, 4] x) => (float[t, {batch}, 4] y) {{
        h = Relu(x)  y = Transpose<perm=[1, 0, 2]>(h) }}"""
    x = normal(5 if batch == "n" else 1, 5, 4)
    artifacts = generate(build_model(graph), tmp_path, *HEAD, "--pool", "mean")
    state, module, _ = artifacts.open()
    expected = head_of(state, np.maximum(x, 0).mean(1))
    assert_close(module.predict(x), expected)
    assert_close(exported(artifacts, state, {"x": x})["logits"], expected)

    artifacts = generate(build_model(graph), tmp_path, "--loss", "ctc", "--requires-grad", "x")
    labels, scores = np.ones((len(x), 2), np.int64), torch.tensor(x).relu().transpose(0, 1)
    lengths = [5] * len(x), [2] * len(x)
    loss = nn.functional.ctc_loss(scores.log_softmax(2), torch.tensor(labels), *lengths)
    assert_close(artifacts.run({"x": x, "labels": labels})["loss"], loss)


def test_features_on_the_last_of_four_axes(tmp_path):
    graph = "g (float[n, 6] x) => (float[n, 1, 1, 6] y) { y = Unsqueeze(x, axes) }"
    state, module, _ = generate(build_model(graph, {"axes": [1, 2]}), tmp_path, *HEAD).open()
    assert_close(module.predict(normal(2, 6)), head_of(state, normal(2, 6)))


def test_a_head_avoids_probabilities_or_is_refused(tmp_path):
    def generated(ending, how=generate):
        graph = f"g (float[n, 4] x) => (float[n, 6] y) {{ s = MatMul(x, w)  {ending} }}"
        return how(build_model(graph, {"w": normal(4, 6), "one": [1]}), tmp_path, *HEAD)

    spelled_out = (
        "m = ReduceMax(s, one) d = Sub(s, m) e = Exp(d) t = ReduceSum(e, one) y = Div(e, t)"
    )
    assert generated(spelled_out).checkpoint["new_head.weight"].shape == (3, 4)
    assert "stand on the probabilities" in generated("r = Relu(s) y = Softmax(r)", refusal)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    "last_layer",
    [
        "y = Gemm(features, W2, B2)",
        "s = MatMul(features, W2)  y = Add(s, B2)",
        "s = Gemm(features, W2, B2)  y = Softmax(s)",
    ],
)
def test_the_head_replaces_a_statically_quantized_layer(last_layer, form, tmp_path):
    graph = f"""g (float[n, 8] x) => (float[n, 2] y) {{
        h = MatMul(x, W1)  features = Sigmoid(h)  {last_layer} }}"""
    weights, x = {"W1": normal(8, 16) / 3, "W2": normal(16, 2), "B2": normal(2)}, normal(50, 8)
    onnx.save(build_model(graph, weights, opset=18), tmp_path / "float.onnx")
    batches = iter([{"x": x}])
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", reader, quantization.QuantFormat[form]
    )
    artifacts = generate(tmp_path / "int8.onnx", tmp_path, *HEAD)
    state, module, _ = artifacts.open()
    expected = head_of(state, 1 / (1 + np.exp(-x @ weights["W1"])))
    assert_close(module.predict(x), expected, 2e-2)
    (tmp_path / "int8.onnx").unlink()
    assert_close(exported(artifacts, state, {"x": x})["logits"], expected, 2e-2)


def test_the_head_replaces_a_dynamically_quantized_convolution(tmp_path):
    graph = """g (float[n, 8, 3, 3] x) => (float[n, 2] y) {
        features = GlobalAveragePool(x)  s = Conv(features, K, B)  y = Flatten(s) }"""
    weights, x = {"K": normal(2, 8, 1, 1), "B": normal(2)}, normal(5, 8, 3, 3)
    onnx.save(build_model(graph, weights, opset=18), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    artifacts = generate(tmp_path / "int8.onnx", tmp_path, *HEAD)
    state = artifacts.open()[0]
    assert_close(exported(artifacts, state, {"x": x})["logits"], head_of(state, x.mean((2, 3))))
