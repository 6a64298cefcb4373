"""BatchNormalization and Dropout in the training model and in the eval model."""

import numpy as np
import pytest
from generated_sets import generate, refusal
from model_runs import assert_close
from model_structure import check_structure
from small_models import NORM_FEEDS, NORM_WEIGHTS, batch_norm, batch_norm_loss, batch_statistics
from support import build_model, normal, uniform


@pytest.mark.parametrize(
    "model",
    [batch_norm(), batch_norm("y, m, v, saved_m, saved_v = BatchNormalization<momentum=0.8>", 12)],
    ids=["opset 15", "opset 12"],
)
def test_batch_norm_in_training_mode(model, tmp_path):
    artifacts = generate(model, tmp_path, "--loss", "mse")
    check_structure(artifacts.path("training"))
    check_structure(artifacts.path("eval"))
    results = artifacts.run(NORM_FEEDS)
    assert list(results) == ["loss", "S_grad", "B_grad", "mean_next", "var_next"]
    assert_close(results["loss"], batch_norm_loss(**NORM_WEIGHTS | batch_statistics()))
    for name, value in batch_statistics().items():
        assert_close(results[f"{name}_next"], 0.8 * NORM_WEIGHTS[name] + 0.2 * value)
    updated = {name: results[f"{name}_next"] for name in ("mean", "var")}
    evaluated = artifacts.run(NORM_FEEDS | updated, "eval")
    assert_close(evaluated["loss"], batch_norm_loss(**NORM_WEIGHTS | updated))


def test_batch_norm_in_inference_mode_keeps_its_statistics(tmp_path):
    results = generate(batch_norm("y = BatchNormalization"), tmp_path, "--loss", "mse").run(
        NORM_FEEDS
    )
    assert list(results) == ["loss", "S_grad", "B_grad"]
    assert_close(results["loss"], batch_norm_loss(**NORM_WEIGHTS))


def test_running_statistic_cannot_train(tmp_path):
    assert "mean" in refusal(batch_norm(), tmp_path, "--loss", "mse", "--requires-grad", "mean")


DROPOUTS = {
    "plain": "y = Dropout(x, ratio, on)",
    "seeded, with a mask": "y, mask = Dropout<seed=3>(x, ratio, on)",
    "in a branch": """y = If(go) <then_branch = a () => (t) { t = Dropout(x, ratio, on) },
                                  else_branch = b () => (e) { e = Neg(x) }>""",
    "in a loop": """y = Loop(two, go, x) <body = b (int64 i, bool c, h) => (bool d, h2) {
                        d = Identity(c)  h2 = Dropout(h, ratio, on) }>""",
    "in a scan": """y = Scan<num_scan_inputs=1, body = b (row) => (out) {
                        out = Dropout(row, ratio, on) }>(x)""",
    "in a nested loop": """y = Loop(two, go, x) <body = b (int64 i, bool c, h) => (bool d, h2) {
        d = Identity(c)
        h2 = Scan<num_scan_inputs=1, body = s (row) => (out) { out = Dropout(row, ratio, on) }>(h)
    }>""",
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("nodes", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_reuses_its_mask_and_is_off_in_eval(nodes, optimize, tmp_path):
    model = build_model(
        f"""g (float[n, 50] x, bool go) => (float loss, float[n, 50] y) {{
            {nodes}  loss = ReduceSum<keepdims=0>(y) }}""",
        {"ratio": np.float32(0.25), "on": np.bool_(True), "two": np.int64(2)},
    )
    artifacts = generate(model, tmp_path, "--requires-grad", "x", "--optimizer", "none")
    check_structure(artifacts.path("training"))
    feeds = {"x": uniform(1, 2, 8, 50), "go": np.bool_(True)}
    results = artifacts.run(feeds, optimize=optimize)
    assert 0.1 < (results["y"] == 0).mean() < 0.6
    assert_close(results["x_grad"], results["y"] / feeds["x"])
    assert_close(artifacts.run(feeds, "eval", optimize=optimize)["y"], feeds["x"])


@pytest.mark.parametrize("training", [False, True])
def test_dropout_switched_at_run_time(training, tmp_path):
    model = build_model("""g (float[n] x, bool on) => (float loss, float[n] y) {
        y = Dropout(x, "", on)  loss = ReduceSum<keepdims=0>(y) }""")
    artifacts = generate(model, tmp_path, "--requires-grad", "x", "--optimizer", "none")
    feeds = {"x": normal(100), "on": np.bool_(training)}
    results = artifacts.run(feeds)
    assert set(results["x_grad"]) == ({0, 2} if training else {1})
    assert_close(results["x_grad"] * feeds["x"], results["y"])
    assert_close(artifacts.run(feeds, "eval")["y"], feeds["x"])
