"""`onnxgrad inspect`, whose command must work."""

import json
import shlex
import subprocess

import onnx
import pytest
from decoder_exports import with_genai
from public_models import MODELS
from support import build_model, normal

from onnxgrad.__main__ import main


@pytest.fixture
def inspect(capsys):
    def printed(path, *flags):
        capsys.readouterr()
        assert main(["inspect", str(path), *flags]) == 0
        return capsys.readouterr().out

    return printed


def run_last_line(text, folder):
    assert len(text.splitlines()) <= 50
    words = shlex.split(text.splitlines()[-1])
    assert words[0] == "generate-artifacts", text
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    return json.loads((folder / "artifacts" / "manifest.json").read_text())


def names(entries):
    return [entry["name"] for entry in entries]


def test_a_classifier(inspect, tmp_path):
    graph = """classifier (float[n, 4] x) => (int64[n] label, float[n, 3] chances) {
        inner = MatMul(x, V) hidden = Relu(inner) product = MatMul(hidden, W) raw = Add(product, B)
        chances = Softmax(raw) label = ArgMax<axis=1, keepdims=0>(chances) }"""
    path = tmp_path / "my model's.onnx"
    onnx.save(build_model(graph, {"V": normal(4, 5), "W": normal(5, 3), "B": normal(3)}), path)
    found = json.loads(inspect(path, "--json"))
    assert names(found["parameters"]) == ["V", "W", "B"]
    assert (names(found["scores"]), names(found["features"])) == (["raw"], ["hidden"])
    assert found["command"] == inspect(path).splitlines()[-1].strip()
    assert run_last_line(inspect(path), tmp_path)["loss"]["type"] == "cross-entropy"


def test_a_quantized_decoder(inspect, tmp_path):
    path = with_genai("llama", tmp_path, "int4")
    text = inspect(path)
    assert "model.layers.*.self_attn.q_proj" in text
    assert "4-bit" in text
    assert text.endswith("--loss causal-lm --no-cache --lora all-linear\n")
    assert len(run_last_line(text, tmp_path)["adapters"]) == 14


def test_a_model_that_cannot_train(inspect, tmp_path):
    onnx.save(build_model("plain (float[4] x) => (y) { y = Relu(x) }"), tmp_path / "plain.onnx")
    found = json.loads(inspect(tmp_path / "plain.onnx", "--json"))
    assert found["command"] is None
    assert "nothing to train" in found["obstacle"]


def test_a_file_that_is_no_model(tmp_path, capsys):
    (tmp_path / "notes.onnx").write_text("These are notes.")
    assert main(["inspect", str(tmp_path / "notes.onnx")]) == 1
    assert "notes.onnx" in capsys.readouterr().err


@pytest.mark.parametrize("name", MODELS)
def test_public_models(name, inspect, tmp_path):
    text = inspect(MODELS[name].fetch())
    if MODELS[name].named:
        assert "all look like constants" in text
    else:
        assert run_last_line(text, tmp_path)["parameters"]["trainable"]
