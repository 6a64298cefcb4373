"""Runs each example as a user would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from model_runs import assert_close, run
from support import normal

EXAMPLES = Path(__file__).parents[2] / "examples"
CUSTOM = EXAMPLES / "custom_gradients"


def output_of(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_digits_are_learned():
    accuracies = re.findall(
        r"accuracy ([\d.]+)%", output_of(sys.executable, EXAMPLES / "digits.py")
    )
    assert float(accuracies[-1]) > 95


def test_lora_follows_pytorch():
    output = output_of(sys.executable, EXAMPLES / "lora.py", "--model", "distilbert/distilgpt2")
    results = re.findall(r"^(\w+): loss (\S+) -> (\S+), at most (\S+) from", output, re.MULTILINE)
    targets = ["standard", "ort"] + (
        ["ort_native"] if os.environ.get("ONNXGRAD_ORT_PYTHON") else []
    )
    assert [target for target, *_ in results] == targets
    for _, first, last, difference in results:
        assert float(last) < 0.9 * float(first)
        assert float(difference) <= 1e-3


@pytest.mark.parametrize("front", ["c++", "python", "cli"])
def test_custom_gradients(front, tmp_path):
    model, out = tmp_path / "model.onnx", tmp_path / "out"
    output_of(sys.executable, CUSTOM / "make_model.py", model)
    if front == "c++":
        build = Path(shutil.which("generate-artifacts")).parents[1]
        output_of(build / "examples/custom_gradients", model, out)
    elif front == "python":
        output_of(sys.executable, CUSTOM / "rules.py", model, out)
    else:
        options = [
            "--target",
            "standard",
            "--loss",
            "mse",
            "--custom-grads",
            CUSTOM / "rules.onnxtxt",
        ]
        output_of("generate-artifacts", model, "-o", out, *options)

    feeds = safetensors.numpy.load_file(out / "checkpoint.safetensors")
    feeds |= {"x": normal(5, 3), "target": normal(5, 2)}
    results = run(out / "training_model.onnx", feeds)

    x, target, weight, mixing = (
        torch.tensor(feeds[name], requires_grad=True)
        for name in ("x", "target", "weight", "mixing")
    )
    quantized = weight + (weight.round() - weight).detach()
    torch.nn.functional.mse_loss(x @ quantized @ mixing.inverse(), target).backward()
    assert_close(results["weight_grad"], weight.grad)
    assert_close(results["mixing_grad"], mixing.grad)


def test_transfer_learning_gives_a_classifier(tmp_path):
    model = tmp_path / "classifier.onnx"
    output = output_of(sys.executable, EXAMPLES / "transfer_learning.py", "-o", model)
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", output))) > 60  # Chance is 17.
    ones = torch.ones(3, 5, dtype=torch.int64).numpy()
    feeds = {"input_ids": ones, "attention_mask": ones, "token_type_ids": 0 * ones}
    assert {name: y.shape for name, y in run(model, feeds).items()} == {"logits": (3, 6)}
