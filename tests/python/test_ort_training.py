"""Training with target ort on onnxruntime-training."""

import numpy as np
import pytest
import torch
from generated_sets import generate, run_cli_on
from model_runs import assert_close, run
from optimizer_oracles import LEARNING_RATE, ORT_OPTIMIZERS, train_in_torch
from ort_training import Job, needs_runtime, run_jobs
from small_models import (
    MLP_FEEDS,
    MLP_WEIGHTS,
    NORM_FEEDS,
    NORM_WEIGHTS,
    batch_norm,
    batch_norm_loss,
    batch_statistics,
    mlp,
    mlp_gradient,
    mlp_loss,
)
from support import build_model, normal
from torch.nn import functional as F

STEPS = 5
SGD = "--optimizer sgd"

LOGITS = normal(2, 3, 4) * 50
LABELS = np.array([[1, 3, -100], [0, -1, 2]])
TARGET = np.float32(LOGITS > 10)
LOSSES = {
    "cross-entropy --class-axis 2": lambda x, t, _: F.cross_entropy(x.mT, t),
    "cross-entropy --class-axis 2 --label-smoothing 0.1 --reduction sum": lambda x, t, _: (
        F.cross_entropy(x.mT, t, label_smoothing=0.1, reduction="sum")
    ),
    "causal-lm": lambda x, t, _: F.cross_entropy(x[:, :-1].mT, t[:, 1:]),
    "l1": lambda x, _, t: F.l1_loss(x, t),
    "bce-with-logits": lambda x, _, t: F.binary_cross_entropy_with_logits(x, t),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    def job(model, feeds, options, **settings):
        folder = tmp_path_factory.mktemp("ort")
        return Job(generate(model, folder, *options.split(), target="ort"), feeds, **settings)

    def mlp_job(options, **settings):
        settings = {"steps": STEPS, "learning_rate": LEARNING_RATE} | settings
        return job(mlp(), MLP_FEEDS, f"--loss mse {options}", **settings)

    logits = build_model("g () => (float[2, 3, 4] y) { y = Identity(W) }", {"W": LOGITS})
    dropout = build_model(
        "g () => (float loss) { y = Dropout(W, ratio, on)  loss = ReduceSum<keepdims=0>(y) }",
        {"W": np.ones(200, np.float32), "ratio": np.float32(0.5), "on": np.bool_(True)},
    )
    jobs = {
        **{options: mlp_job(options) for options in ORT_OPTIMIZERS},
        **{k: job(logits, {"labels": LABELS, "target": TARGET}, f"--loss {k}") for k in LOSSES},
        "ignored": job(logits, {"labels": np.full((2, 3), -100)}, "--loss causal-lm"),
        "accumulate": mlp_job("", steps=2, learning_rate=None),
        "frozen": mlp_job(f"{SGD} --requires-grad W1 --frozen W2"),
        "nominal": mlp_job(f"{SGD} --nominal-checkpoint", nominal=True),
        "export": mlp_job(SGD, export=["y"]),
        "batch norm": job(batch_norm(), NORM_FEEDS, "--loss mse", steps=2),
        "dropout": job(dropout, {}, ""),
    }
    run_jobs(jobs.values())
    return jobs


def assert_trained(results, options, names=tuple(MLP_WEIGHTS)):
    weights = {name: MLP_WEIGHTS[name] for name in names}
    for name, expected in train_in_torch(options, weights, mlp_loss, STEPS).items():
        assert_close(results[name], expected, 2e-5, name)


@needs_runtime
class TestOnTheRuntime:
    @pytest.mark.parametrize("options", ORT_OPTIMIZERS)
    def test_steps_match_pytorch(self, options, jobs):
        assert_trained(jobs[options].results(), options)

    @pytest.mark.parametrize("loss", LOSSES)
    def test_loss(self, loss, jobs):
        x = torch.tensor(LOGITS).double().requires_grad_()
        labels = torch.tensor(np.where(LABELS < 0, -100, LABELS))
        expected = LOSSES[loss](x, labels, torch.tensor(TARGET).double())
        expected.backward()
        results = jobs[loss].results()
        assert_close(results["loss"], expected.item())
        assert_close(results["eval_loss"], expected.item())
        assert_close(results["W_grad"], x.grad)

    def test_all_labels_ignored_gives_zero(self, jobs):
        results = jobs["ignored"].results()
        assert results["loss"] == 0
        assert not results["W_grad"].any()

    def test_gradients_accumulate_until_reset(self, jobs):
        results = jobs["accumulate"].results()
        for name in MLP_WEIGHTS:
            assert_close(results[f"{name}_grad"], 2 * mlp_gradient(name))

    def test_frozen_parameter_is_in_the_checkpoint_and_stays(self, jobs):
        results = jobs["frozen"].results()
        assert_trained(results, SGD, ["W1"])
        np.testing.assert_array_equal(results["W2"], MLP_WEIGHTS["W2"])
        assert not {"W2_grad", "B1"} & results.keys()

    def test_nominal_checkpoint(self, jobs):
        assert_trained(jobs["nominal"].results(), SGD)

    def test_export_for_inferencing(self, jobs):
        results = jobs["export"].results()
        y = run(jobs["export"].folder / "inference.onnx", {"x": MLP_FEEDS["x"]})["y"]
        assert_close(y, np.tanh(MLP_FEEDS["x"] @ results["W1"] + results["B1"]) @ results["W2"])

    def test_running_statistics_persist_and_serve_eval(self, jobs):
        results = jobs["batch norm"].results()
        assert_close(results["loss"], batch_norm_loss(**NORM_WEIGHTS | batch_statistics()))
        for name, value in batch_statistics().items():
            assert_close(results[name], 0.64 * NORM_WEIGHTS[name] + 0.36 * value)
        assert_close(results["eval_loss"], batch_norm_loss(**{k: results[k] for k in NORM_WEIGHTS}))

    def test_dropout_reuses_its_mask_and_is_off_in_eval(self, jobs):
        results = jobs["dropout"].results()
        assert set(results["W_grad"]) == {0, 2}
        assert results["loss"] == results["W_grad"].sum()
        assert results["eval_loss"] == 200


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (mlp(), "--optimizer sgd --momentum 0.9", "momentum"),
        (mlp("float16"), "", "float16"),
        (mlp(), "--opset 22", "21"),
    ],
    ids=["momentum", "float16", "opset"],
)
def test_what_the_runtime_cannot_do_is_refused(model, options, reason, tmp_path):
    process = run_cli_on(model, tmp_path, "--loss", "mse", *options.split(), target="ort")
    assert process.returncode in (1, 2)
    assert reason in process.stderr
