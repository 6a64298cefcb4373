"""Each mistake gets an error that names its remedy, and costs no state."""

import numpy as np
import pytest
from generated_sets import generate
from remote import WebError
from small_networks import mlp, rows

X, LABELS = rows(0).values()


def classifier(folder, *options, seed=0, target="standard"):
    return generate(mlp(seed=seed), folder, "--loss", "cross-entropy", *options, target=target)


@pytest.mark.parametrize(
    "feeds, message",
    [
        (
            {"x": X},
            r"'labels' is missing. Pass Tensors as { x: float32\[batch, 20\], labels: int64",
        ),
        ({"x": X, "label": LABELS}, "no input 'label'. Pass"),
        ({"x": X.tolist(), "labels": LABELS}, "'x' is no Tensor. Pass"),
        ({"x": X[:, :7], "labels": LABELS}, r"'x' is float32\[4, 7\]. Pass"),
        ({"x": X, "labels": LABELS.astype(np.int32)}, r"'labels' is int32\[4\]. Pass"),
        ({"x": X, "labels": LABELS[:3]}, "while 'x' has batch = 4. Pass"),
        ({"x": X, "labels": LABELS + 3}, "labels and tokens are in range"),
    ],
)
def test_wrong_inputs(web, tmp_path, feeds, message):
    folder = classifier(tmp_path).folder
    session, untroubled = web.create(folder), web.create(folder)
    with pytest.raises(WebError, match=message):
        session.runTrainStep(feeds)
    for each in session, untroubled:
        each.runTrainStep(rows(1))
        each.runOptimizerStep()
    assert session.saveCheckpoint() == untroubled.saveCheckpoint()


@pytest.mark.parametrize(
    "name",
    ["manifest.json", "optimizer_model.onnx", "checkpoint.safetensors", "frozen_weights.data"],
)
def test_missing_and_replaced_files(web, tmp_path, name):
    folder = classifier(tmp_path, "--requires-grad", "W2").folder
    (folder / name).write_text("<!doctype html>")  # What many servers answer for a missing file.
    with pytest.raises(WebError, match="Give the folder|Copy all files|Copy it again"):
        web.create(folder)
    (folder / name).unlink()
    with pytest.raises(WebError, match=f"cannot read {name}: .* 404\nGive the folder"):
        web.create(folder)


def test_target_ort(web, tmp_path):
    with pytest.raises(WebError, match="of target ort.*--target standard"):
        web.create(classifier(tmp_path, target="ort").folder)


def test_checkpoints_that_do_not_fit(web, tmp_path):
    head = ["--requires-grad", "W2"]
    session = web.create(classifier(tmp_path, *head).folder)
    session.runTrainStep(rows(0))
    session.runOptimizerStep()
    saved = session.saveCheckpoint()
    sgd = classifier(tmp_path / "sgd", *head, "--optimizer", "sgd")
    for artifacts, checkpoint, message in [
        (classifier(tmp_path / "all"), saved, "lacks 'W1'"),
        (classifier(tmp_path / "base", *head, seed=1), saved, "another base model"),
        (sgd, saved, "optimizerState: false"),
        (sgd, saved[:-1], "cut off"),
    ]:
        with pytest.raises(WebError, match=message):
            web.create(artifacts.folder, checkpoint=checkpoint)
    changed = web.create(sgd.folder, checkpoint=session.saveCheckpoint({"optimizerState": False}))
    assert np.array_equal(changed.getContiguousParameters(), session.getContiguousParameters())


def test_wrong_calls(web, tmp_path):
    session = web.create(classifier(tmp_path, "--optimizer", "none").folder)
    with pytest.raises(WebError, match="without --optimizer none"):
        session.runOptimizerStep()
    with pytest.raises(WebError, match="must be a finite number"):
        session.setLearningRate("0.1")
    with pytest.raises(WebError, match="must have 1548 bytes of float32, but it has 3"):
        session.loadParametersBuffer(b"abc")
    with pytest.raises(WebError, match="decay must be 'linear' or 'cosine'"):
        session.setSchedule({"learningRate": 0.1, "totalSteps": 5})
    session.release()
    with pytest.raises(WebError, match="released. Create another"):
        session.runTrainStep(rows(0))
