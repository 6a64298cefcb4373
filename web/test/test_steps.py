"""onnxgrad-web takes the same steps as onnxgrad.api, and each goes on from the other's."""

import json
import shutil

import numpy as np
import onnx
import pytest
from decoder_exports import VOCABULARY, with_genai
from generated_sets import generate
from model_runs import assert_close
from model_structure import operators_in
from real_models import ARCHITECTURES, Export
from released_sets import RELEASES, TARGET, X
from remote import WebError
from small_models import NORM_FEEDS, batch_norm
from small_networks import conv_net, images, mlp, rows

from onnxgrad.api import CheckpointState, Module, Optimizer

RATE = 0.01


class Reference:
    """onnxgrad.api on a set."""

    def __init__(self, artifacts, checkpoint=None):
        path = checkpoint or artifacts.folder / "checkpoint.safetensors"
        self.state = CheckpointState.load_checkpoint(path)
        self.module = Module(artifacts.path("training"), self.state, artifacts.path("eval"))
        self.optimizer = Optimizer(artifacts.path("optimizer"), self.module)

    def loss(self, feeds, training=True):
        return self.module.train(training)(*(feeds[name] for name in self.module.input_names()))

    def update(self):
        self.optimizer.step()
        self.module.lazy_reset_grad()


def update_both(session, reference, tolerance=1e-4):
    session.runOptimizerStep()
    session.lazyResetGrad()
    reference.update()
    expected = reference.module.get_contiguous_parameters(trainable_only=False).numpy()
    assert_close(session.getContiguousParameters(False), expected, tolerance)


def step_both(session, reference, *batches, tolerance=1e-4):
    for feeds in batches:
        assert_close(session.runTrainStep(feeds)["loss"], reference.loss(feeds), tolerance)
    update_both(session, reference, tolerance)


def start(web, artifacts, host="page", rate=RATE):
    session, reference = web.create(artifacts.folder, host), Reference(artifacts)
    session.setLearningRate(rate)
    reference.optimizer.set_learning_rate(rate)
    return session, reference


@pytest.mark.parametrize("host", ["page", "worker", "node"])
def test_mlp(web, tmp_path, host):
    artifacts = generate(mlp(), tmp_path, "--loss", "cross-entropy")
    session, reference = start(web, artifacts, host)
    for step in range(10):
        step_both(session, reference, rows(step))
    feeds = rows(10)
    assert_close(session.runEvalStep(feeds)["loss"], reference.loss(feeds, training=False))
    assert_close(session.predict({"x": feeds["x"]})["y"], reference.module.predict(feeds["x"]))


@pytest.mark.parametrize(
    "options",
    [
        "--clip-grad-norm 0.1",
        "--optimizer sgd --momentum 0.9",
        "--optimizer adafactor",
        "--new-head 3",
    ],
)
def test_gradients_add_up_until_they_are_reset(web, tmp_path, options):
    artifacts = generate(mlp(), tmp_path, "--loss", "cross-entropy", *options.split())
    session, reference = start(web, artifacts)
    for step in range(3):
        step_both(session, reference, *(rows(3 * step + part) for part in range(3)))


@pytest.mark.parametrize("host", ["page", "node"])  # Only the first has a Float16Array.
@pytest.mark.parametrize("options", [[], ["--loss-scale", 64]])
def test_float16(web, tmp_path, host, options):
    options = ["--loss", "cross-entropy", "--optimizer", "sgd", *options]
    session, reference = start(web, generate(mlp("float16"), tmp_path, *options), host, rate=0.3)
    for step in range(3):
        batches = (rows(2 * step + part, np.float16) for part in range(2))
        step_both(session, reference, *batches, tolerance=1e-2)


def test_conv_net_with_batch_norm_and_dropout(web, tmp_path):
    """Both drivers draw the same masks. Python's twin, which is given them, has no Dropout."""
    options = ["--loss", "cross-entropy"]
    artifacts = generate(conv_net(), tmp_path, *options, "--additional-output", "mask")
    twin = Reference(generate(conv_net(takes_mask=True), tmp_path / "twin", *options))
    session, reference = start(web, artifacts)
    twin.optimizer.set_learning_rate(RATE)
    masks = set()
    for step in range(8):
        results = session.runTrainStep(images(step))
        assert 0.65 < results["mask"].mean() < 0.85
        assert np.array_equal(results["mask"], reference.loss(images(step))[1])
        masks.add(results["mask"].tobytes())
        assert_close(results["loss"], twin.loss(images(step) | {"mask": results["mask"]}))
        update_both(session, twin)
    assert len(masks) == 8

    (tmp_path / "trained.safetensors").write_bytes(session.saveCheckpoint())
    reference = Reference(artifacts, tmp_path / "trained.safetensors")
    loss, _ = reference.loss(images(8), training=False)
    assert_close(session.runEvalStep(images(8))["loss"], loss)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_lora_llama_with_external_data(web, tmp_path, precision):
    model = with_genai("llama", tmp_path, precision)
    options = ["--no-cache", "--loss", "causal-lm", "--lora", "all-linear", "--lora-rank", 2]
    artifacts = generate(model, tmp_path, *options)
    assert (artifacts.folder / "frozen_weights.data").exists()
    is_quantized = "com.microsoft.MatMulNBits" in operators_in(onnx.load(model))
    assert is_quantized == (precision == "int4")
    session, reference = start(web, artifacts, rate=1e-3)
    for step in range(5):
        tokens = np.random.default_rng(step).integers(VOCABULARY, size=(2, 6 + step))
        mask = np.ones_like(tokens)
        mask[0, -2:] = 0
        feeds = {"input_ids": tokens, "attention_mask": mask}
        step_both(session, reference, feeds | {"labels": np.where(mask, tokens, -100)})
    expected = reference.module.predict(**feeds)
    assert_close(session.predict(feeds)["logits"][1], expected[1])


def test_data_that_stays_in_the_models_own_file(web, tmp_path):
    model = tmp_path / "artifacts" / "model.onnx"
    model.parent.mkdir()
    onnx.save(
        mlp(), model, save_as_external_data=True, location="my weights.data", size_threshold=0
    )
    artifacts = generate(model, tmp_path, "--loss", "cross-entropy", "--requires-grad", "W2")
    assert [file["name"] for file in artifacts.manifest["referenced_files"]] == ["my weights.data"]
    step_both(*start(web, artifacts), rows(0))


def test_checkpoints_go_both_ways(web, tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "cross-entropy")
    path, properties = tmp_path / "saved.safetensors", {"seed": 2**62 + 1, "note": '"caf\xe9"'}
    unbroken = Reference(artifacts)
    unbroken.optimizer.set_learning_rate(0.02)
    for name, value in properties.items():
        unbroken.state.properties[name] = value
    unbroken.loss(rows(0))
    unbroken.update()
    CheckpointState.save_checkpoint(unbroken.state, path, include_optimizer_state=True)

    session = web.create(artifacts.folder, checkpoint=path.read_bytes())
    for step in 1, 2:
        step_both(session, unbroken, rows(step))
    path.write_bytes(session.saveCheckpoint())

    resumed = Reference(artifacts, path)
    assert dict(resumed.state.properties) == properties
    for step in 3, 4:
        step_both(session, resumed, rows(step))


@pytest.mark.parametrize("flags", [[], ["--skip-nonfinite"]])
def test_a_bad_step_is_skipped(web, tmp_path, flags):
    artifacts = generate(batch_norm(), tmp_path, "--loss", "mse", *flags)
    session, reference = start(web, artifacts)
    step_both(session, reference, NORM_FEEDS)
    before = session.saveCheckpoint()
    session.runTrainStep(NORM_FEEDS | {"x": NORM_FEEDS["x"] * np.inf})
    session.runOptimizerStep()
    session.lazyResetGrad()
    assert session.saveCheckpoint() == before
    step_both(session, reference, NORM_FEEDS)

    session.loadParametersBuffer((session.getContiguousParameters() * np.nan).tobytes())
    with pytest.raises(WebError, match="holds NaN or infinity"):
        session.saveCheckpoint()


def test_parameters_as_one_buffer(web, tmp_path):
    session, reference = start(web, generate(mlp(), tmp_path, "--loss", "cross-entropy"))
    assert session.getParametersSize() == reference.module.get_parameters_size()
    halved = session.getContiguousParameters() / 2
    session.loadParametersBuffer(halved.tobytes())
    reference.module.copy_buffer_to_parameters(halved)
    step_both(session, reference, rows(0))


@pytest.mark.parametrize("name", ["standard", "standard-sgd"])
def test_released_sets_resume(web, tmp_path, name):
    release = RELEASES / "275ab18"
    folder = shutil.copytree(release / name, tmp_path / name)
    session = web.create(folder, checkpoint=(folder / "trained").read_bytes())
    for expected in json.loads((release / "results.json").read_text())[name]["losses"]:
        assert_close(session.runTrainStep({"x": X, "target": TARGET})["loss"], expected)
        session.runOptimizerStep()
        session.lazyResetGrad()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_real_architectures(web, tmp_path, architecture):
    export = Export(architecture, False, tmp_path / "model.onnx")
    artifacts = generate(export.path, tmp_path, "--loss", export.module.loss, "--optimizer", "sgd")
    session, reference = start(web, artifacts, rate=0.1)
    for feeds, *_ in export.batches:
        step_both(session, reference, feeds)
