"""Runs each form of examples/custom_loss as a user would, and compares it with PyTorch."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from generated_sets import Artifacts
from model_runs import assert_close
from model_structure import check_structure
from support import normal, uniform

EXAMPLE = Path(__file__).parents[2] / "examples/custom_loss"


def execute(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("two_heads") / "model.onnx"
    execute(sys.executable, EXAMPLE / "two_heads.py", path)
    return path


@pytest.mark.parametrize("form", ["with_blocks.py", "with_function.py", "loss.cc", "loss.onnxtxt"])
def test_custom_loss(form, model, tmp_path):
    if form == "loss.cc":
        build = Path(shutil.which("generate-artifacts")).parents[1]
        process = execute(build / "examples/custom_loss_example", model, tmp_path)
    elif form == "loss.onnxtxt":
        options = (
            "--target",
            "standard",
            "--loss",
            EXAMPLE / form,
            "--loss-input",
            "scores",
            "depth",
        )
        process = execute("generate-artifacts", model, "-o", tmp_path, *options)
    else:
        process = execute(sys.executable, EXAMPLE / form, model, tmp_path)
    artifacts = Artifacts(tmp_path, process)
    check_structure(artifacts.path("training"))
    feeds = {
        "x": normal(4, 2),
        "labels": np.array([2, 0, 1, 2]),
        "true_depth": normal(4, 1),
        "confidence": uniform(0, 1, 4, 1),
    }
    inputs = [value.name for value in artifacts.model("training").graph.input]
    assert inputs == [*feeds, "trunk", "classifier", "regressor"]
    results = artifacts.run(feeds)

    x, labels, true_depth, confidence = map(torch.tensor, feeds.values())
    weights = {k: torch.tensor(v, requires_grad=True) for k, v in artifacts.checkpoint.items()}
    features = torch.tanh(x @ weights["trunk"])
    errors = (features @ weights["regressor"] - true_depth).abs()
    loss = F.cross_entropy(features @ weights["classifier"], labels)
    loss = loss + 0.1 * (confidence * errors).mean()
    loss.backward()
    assert_close(results[artifacts.manifest["loss"]["output"]].reshape(()), loss.item())
    for name, weight in weights.items():
        assert_close(results[f"{name}_grad"], weight.grad, name=name)
