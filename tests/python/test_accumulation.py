"""Batches of unequal sizes add up to PyTorch's gradient on one large batch."""

import numpy as np
import pytest
import torch
from generated_sets import Artifacts, generate
from model_runs import assert_close
from support import build_model, normal
from torch.nn import functional

from onnxgrad import artifacts, ops

W, X = normal(3, 4) / 2, normal(6, 5, 3)
TARGET = np.abs(normal(6, 5, 4))
LABELS = np.where(normal(6, 5) > 0, np.arange(5) % 4, -100)
MODEL = "g (float[n, t, 3] x) => (float[n, t, 4] y) { y = MatMul(x, W) }"


def with_penalty(model):
    y, weight = model.output(0), model.tensor("W")
    return ops.CrossEntropyLoss(y, model.LabelsFor("labels", y)) + ops.SumAll(weight * weight)


def two_means(model):
    y = model.output(0)
    target = model.InputLike("target", y)
    return ops.MseLoss(y, target) + 0.5 * ops.L1Loss(y, target)


CASES = {
    "soft labels on sequences": (
        {"loss": "soft-cross-entropy", "class_axis": -1},
        TARGET,
        lambda y, target, _: functional.cross_entropy(y.transpose(1, 2), target.transpose(1, 2)),
    ),
    "a penalty on the weights": (
        {"loss": with_penalty},
        LABELS,
        lambda y, labels, w: functional.cross_entropy(y.transpose(1, 2), labels) + (w * w).sum(),
    ),
    "two means": (
        {"loss": two_means},
        TARGET,
        lambda y, target, _: functional.mse_loss(y, target) + functional.l1_loss(y, target) / 2,
    ),
}


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize("name", CASES)
def test_unequal_batches_give_the_gradient_of_one(name, target, tmp_path):
    options, wanted, oracle = CASES[name]
    model = build_model(MODEL, {"W": W})
    artifacts.generate_artifacts(
        model, optimizer="sgd", target=target, artifact_directory=tmp_path, **options
    )
    state, module, _ = Artifacts(tmp_path).open()
    for rows in slice(0, 1), slice(1, 5), slice(5, 6):
        module(X[rows], wanted[rows])
    weight = torch.tensor(W, requires_grad=True)
    oracle(torch.tensor(X) @ weight, torch.tensor(wanted), weight).backward()
    assert_close(state.parameters["W"].grad / 3, weight.grad.numpy())


def test_a_model_with_noise_opens_in_silence(tmp_path, capfd):
    graph = MODEL.replace("y = MatMul(x, W)", "r = RandomNormalLike(x)  y = MatMul(r, W)")
    generate(build_model(graph, {"W": W}), tmp_path, "--loss", "mse").open()
    assert capfd.readouterr().err == ""
