"""Stopped gradients and custom rules reach what they name and nothing else, or say so."""

import numpy as np
import pytest
import torch
from generated_sets import generate, refusal
from model_runs import assert_close, run
from small_models import MLP_FEEDS, mlp
from support import build_model, normal

import onnxgrad
from onnxgrad import artifacts, onnxblock
from onnxgrad.gradients import scoped_gradients

HEADER = '<ir_version: 10, opset_import: ["": 18]>\nunused () => () {}\n'


def rule_for(operator):
    return f"""<domain: "onnxgrad", opset_import: ["": 18]>
        {operator}Grad (x, y, dy) => (dx) {{ dx = Identity (dy) }}\n"""


@pytest.mark.parametrize("stopped", ["W1", "a", "hidden"])
def test_a_stop_holds_for_adapters(stopped, tmp_path):
    options = ["--loss", "mse", "--stop-gradient", stopped, "--lora", "W?"]
    names = [
        p["name"] for p in generate(mlp(), tmp_path, *options).manifest["parameters"]["trainable"]
    ]
    assert names == ["W2.lora_A", "W2.lora_B"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "script"])
def test_a_stop_takes_the_original_name(dynamo, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    torch.onnx.export(model.eval(), (torch.ones(2, 3, 4),), tmp_path / "m.onnx", dynamo=dynamo)
    made = generate(tmp_path / "m.onnx", tmp_path, "--loss", "mse", "--stop-gradient", "0.weight")
    entries = made.manifest["parameters"]["trainable"]
    assert {p.get("original_name", p["name"]) for p in entries} == {"0.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize("loss", ["l1", "block"])
def test_a_rule_leaves_the_librarys_losses_alone(loss, tmp_path):
    class Distance(onnxblock.Block):
        def build(self, y):
            return onnxblock.loss.L1Loss()(y, "target")

    model = build_model(
        "g (float[4] x) => (float[4] y) { a = Abs(W)  y = Mul(a, x) }", {"W": normal(4)}
    )
    with scoped_gradients():
        onnxgrad.gradient("", "Abs")(lambda n: n.dy())
        artifacts.generate_artifacts(
            model,
            loss=Distance() if loss == "block" else loss,
            artifact_directory=tmp_path,
            target="standard",
        )
    feeds = {"W": normal(4), "x": np.float32([1, 2, 3, 4]), "target": np.float32([9, -9, 9, -9])}
    assert_close(run(tmp_path / "training_model.onnx", feeds)["W_grad"], [-0.25, 0.5, -0.75, 1])


def test_a_rule_that_matches_nothing_is_named(tmp_path):
    (tmp_path / "rules").write_text(HEADER + rule_for("Tanh") + rule_for("Tahn"))
    made = generate(mlp(), tmp_path, "--loss", "mse", "--custom-grads", tmp_path / "rules")
    assert "rule for 'Tahn' has no effect" in made.warnings
    assert "rule for 'Tanh'" not in made.warnings
    assert np.isfinite(made.run(MLP_FEEDS)["W1_grad"]).all()


@pytest.mark.parametrize(
    "content",
    [
        (HEADER + rule_for("Neg") + "\0" + rule_for("Tanh")).encode(),
        (HEADER + rule_for("Tanh")).encode("utf-16"),
    ],
    ids=["cut short", "utf-16"],
)
def test_rules_with_a_nul_are_refused(content, tmp_path):
    (tmp_path / "rules").write_bytes(content)
    message = refusal(mlp(), tmp_path, "--loss", "mse", "--custom-grads", tmp_path / "rules")
    assert "NUL" in message


@pytest.mark.parametrize("option", ["--requires-grad", "--frozen", "--lora"])
@pytest.mark.parametrize("content", ["", "\ufeff\r\n  \n"])
def test_an_empty_list_is_refused(option, content, tmp_path):
    (tmp_path / "list").write_text(content)
    assert "empty list" in refusal(mlp(), tmp_path, "--loss", "mse", option, f"@{tmp_path}/list")
