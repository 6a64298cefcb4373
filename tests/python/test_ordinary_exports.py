"""Exports with default flags: the weights' original names, and what the export changed."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate, refusal
from model_runs import assert_close
from onnx import numpy_helper
from onnxruntime import quantization
from support import build_model, normal
from torch import nn

LOSS = ["--loss", "mse"]
IDS = torch.tensor([[1, 2, 3], [4, 5, 1]])
# The flags that the warnings name.
UNFOLDED = {
    "dynamo": {"optimize": False},
    "script": {"do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.query = nn.Linear(4, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 4))
        self.up = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.mlp(self.query(self.norm(x))) + self.up(x)


class Clean(nn.Module):
    """Nothing here changes its meaning, although the export renames much."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.body = nn.Module()  # Never called, so TorchScript's node names lack it.
        self.body.layers = nn.ModuleList([Block(), Block()])
        self.group = nn.GroupNorm(1, 3)
        self.twice = nn.Linear(4, 4, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.body.layers:
            x = layer(x)
        return self.twice(self.twice(self.group(x)).tanh())


class Changed(nn.Module):
    """Has equal weights, a tied one, a BatchNorm, a buffer and a parameter that is only read."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.layers = nn.Sequential(Block(), Block())
        self.conv = nn.Conv1d(3, 3, 1)
        self.bn = nn.BatchNorm1d(3)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Linear(2, 2)
        self.log_gain = nn.Parameter(torch.randn(4))
        self.register_buffer("positions", torch.randn(3, 4))
        for layer in self.layers:
            nn.init.zeros_(layer.up.weight)
        for tensor in (*self.bn.parameters(), self.bn.running_mean, self.bn.running_var):
            nn.init.uniform_(tensor, 1, 2)

    def forward(self, ids):
        x = self.layers(self.embedding(ids) + 2 * self.positions)
        return self.head(self.bn(self.conv(x)) * self.log_gain.exp())


def export(module, path, exporter, **flags):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dynamo = exporter == "dynamo"
        torch.onnx.export(
            module.eval(), (IDS,), path, input_names=["ids"], dynamo=dynamo, verbose=False, **flags
        )
    return path


@pytest.fixture(scope="module", params=["dynamo", "script"])
def exporter(request):
    return request.param


@pytest.fixture(scope="module")
def clean(exporter, tmp_path_factory):
    torch.manual_seed(0)
    module = Clean()
    return module, export(module, tmp_path_factory.mktemp("clean") / "model.onnx", exporter)


@pytest.fixture(scope="module")
def changed(exporter, tmp_path_factory):
    torch.manual_seed(0)
    return export(Changed(), tmp_path_factory.mktemp("changed") / "model.onnx", exporter)


def by_original_name(artifacts):
    entries = artifacts.manifest["parameters"]["trainable"]
    return {entry.get("original_name", entry["name"]): entry for entry in entries}


def test_names_layouts_and_gradients_are_the_modules(clean, tmp_path):
    module, path = clean
    artifacts = generate(path, tmp_path, *LOSS)
    assert artifacts.warnings == ""
    assert "body.layers.*.query.weight" in artifacts.report
    assert "stored transposed as" in artifacts.report
    entries = by_original_name(artifacts)
    assert entries.keys() == dict(module.named_parameters()).keys()

    target = normal(2, 3, 4)
    results = artifacts.run({"ids": IDS.numpy(), "target": target})
    loss = nn.functional.mse_loss(module(IDS), torch.tensor(target))
    gradients = torch.autograd.grad(loss, list(module.parameters()))
    for (name, _), expected in zip(module.named_parameters(), gradients, strict=True):
        gradient = results[entries[name]["name"] + "_grad"]
        gradient = gradient.T if entries[name].get("transposed") else gradient
        assert_close(gradient.reshape(expected.shape), expected.numpy(), name=name)


def test_patterns_take_original_names(clean, tmp_path):
    def chosen(*options):
        return set(by_original_name(generate(clean[1], tmp_path, *LOSS, *options)))

    first, second = (f"body.layers.{i}.query.weight" for i in range(2))
    assert chosen("--requires-grad", first) == {first}
    assert chosen("--requires-grad", "*query.weight", "--frozen", first) == {second}
    assert chosen("--lora", "*1.query*") == {f"{second}.lora_A", f"{second}.lora_B"}
    typo = first.replace("query", "qeury")
    assert f"Did you mean '{first}'" in refusal(clean[1], tmp_path, *LOSS, "--requires-grad", typo)


def test_metadata_of_nodes_is_enough(clean, tmp_path):
    model = onnx.load(clean[1])
    for described in (*model.graph.initializer, *model.graph.value_info):
        described.ClearField("metadata_props")
    artifacts = generate(model, tmp_path, *LOSS, "--requires-grad", "*.up.weight")
    assert set(by_original_name(artifacts)) == {f"body.layers.{i}.up.weight" for i in range(2)}


def warning_about(artifacts, topic):
    [line] = [line for line in artifacts.warnings.splitlines() if topic in line]
    return line


def test_warnings_name_the_tensors_and_the_flag(changed, exporter, tmp_path):
    artifacts = generate(
        changed, tmp_path, *LOSS, *["--frozen", "log_gain"] * (exporter == "dynamo")
    )
    expected = {"folded BatchNorm": "conv.weight"}
    if exporter == "script":
        expected["unknown origin"] = "onnx::Add"
    flag = "optimize=False" if exporter == "dynamo" else "do_constant_folding=False"
    for topic, subject in expected.items():
        assert subject in warning_about(artifacts, topic)
        assert flag in warning_about(artifacts, topic)
    assert len(artifacts.warnings.splitlines()) == len(expected)


def test_no_warning_about_what_does_not_train(changed, tmp_path):
    assert generate(changed, tmp_path, *LOSS, "--lora", "*query*").warnings == ""


def test_the_named_flags_help(exporter, tmp_path):
    module = Changed()
    path = export(module, tmp_path / "model.onnx", exporter, **UNFOLDED[exporter])
    used = [name for name, _ in module.named_parameters() if not name.startswith("unused")]
    artifacts = generate(path, tmp_path, *LOSS, "--requires-grad", *used)
    assert "export" not in artifacts.warnings
    assert len(artifacts.manifest["parameters"]["trainable"]) == len(used)


@pytest.mark.parametrize(
    ("name", "explanation"),
    [
        ("bn.weight", "folded its BatchNorm"),
        ("unused.weight", "the export dropped it"),
    ],
)
def test_absent_parameters_are_explained(changed, name, explanation, tmp_path):
    assert explanation in refusal(changed, tmp_path, *LOSS, "--requires-grad", name)


def test_names_of_peft_adapters(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["query", "up"], init_lora_weights=False)
    module = peft.get_peft_model(Clean(), config)
    artifacts = generate(export(module, tmp_path / "model.onnx", "script"), tmp_path, *LOSS)
    parameters = dict(module.named_parameters())
    adapters = {name: e for name, e in by_original_name(artifacts).items() if "lora" in name}
    assert adapters.keys() == {name for name in parameters if "lora" in name}
    for name, entry in adapters.items():
        np.testing.assert_array_equal(artifacts.checkpoint[entry["name"]].T, parameters[name].data)


def test_no_name_is_guessed_for_a_bare_matrix(tmp_path):
    model = build_model(
        """mixer (float[2, 4] x) => (float[2, 4] y) {
            ["/mixer/MatMul"] p = MatMul(x, "onnx::MatMul_7")
            ["/mixer/Tanh"] y = Tanh(p) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(normal(4, 4), "onnx::MatMul_7"))
    artifacts = generate(model, tmp_path, *LOSS)
    assert list(by_original_name(artifacts)) == ["onnx::MatMul_7"]
    assert "onnx::MatMul_7" in warning_about(artifacts, "unknown origin")


def test_names_outlast_quantization(clean, tmp_path):
    quantization.quantize_dynamic(clean[1], tmp_path / "quantized.onnx")
    options = ["--lora", "body.layers.1.query.weight"]
    artifacts = generate(tmp_path / "quantized.onnx", tmp_path, *LOSS, *options)
    assert len(artifacts.checkpoint) == 2
