"""Trained checkpoints are not lost, and none is accepted where it does not fit."""

import stat

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close, run
from onnx import numpy_helper
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp

import onnxgrad
from onnxgrad import errors
from onnxgrad.api import CheckpointState, Module, Optimizer

pytestmark = pytest.mark.parametrize("target", ["ort", "standard"])


def made(folder, target, *options, model=None):
    return generate(model or mlp(), folder, "--loss", "mse", *options, target=target)


def checkpoint_of(artifacts):
    return artifacts.folder / artifacts.manifest["checkpoint"]


def trained(artifacts, path, with_optimizer=False):
    state = CheckpointState.load_checkpoint(checkpoint_of(artifacts))
    module = Module(artifacts.path("training"), state)
    module(*MLP_FEEDS.values())
    Optimizer(artifacts.path("optimizer"), module).step()
    CheckpointState.save_checkpoint(state, path, with_optimizer)
    return path


def assert_refused(artifacts, checkpoint, cause):
    with pytest.raises(errors.ModelError, match=cause):
        Module(artifacts.path("training"), CheckpointState.load_checkpoint(checkpoint))
    with pytest.raises(errors.ModelError, match=cause):
        onnxgrad.export_model(artifacts.folder, artifacts.folder.parent / "out.onnx", checkpoint)


def test_generating_again_keeps_each_trained_checkpoint(target, tmp_path):
    artifacts, saved = made(tmp_path, target), []
    fresh = checkpoint_of(artifacts).read_bytes()
    for with_optimizer in (False, True):
        saved.append(trained(artifacts, checkpoint_of(artifacts), with_optimizer).read_bytes())
        assert f"checkpoint.kept-{len(saved)}" in made(tmp_path, target).warnings
        assert checkpoint_of(artifacts).read_bytes() == fresh
    assert [path.read_bytes() for path in sorted(artifacts.folder.glob("*.kept-*"))] == saved


def test_generating_again_keeps_a_strangers_file(target, tmp_path):
    checkpoint_of(made(tmp_path, target)).write_text('model_checkpoint_path: "step-100"')
    (kept,) = made(tmp_path, target).folder.glob("*.kept-*")
    assert kept.read_text() == 'model_checkpoint_path: "step-100"'


def test_an_untrained_checkpoint_is_replaced_without_a_word(target, tmp_path):
    made(tmp_path, target, "--lora", "W1")
    again = made(tmp_path, target, "--requires-grad", "W2")
    assert again.warnings == ""
    assert not list(again.folder.glob("*.kept-*"))


def test_saving_keeps_the_mode_and_follows_the_link(target, tmp_path):
    private, link = tmp_path / "private", tmp_path / "latest"
    private.touch(0o600)
    link.symlink_to("private")
    trained(made(tmp_path, target), link)
    assert link.is_symlink()
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert len(CheckpointState.load_checkpoint(private).parameters) == len(MLP_WEIGHTS)


def test_another_alpha_is_refused(target, tmp_path):
    checkpoint = trained(made(tmp_path / "a", target, "--lora", "W1"), tmp_path / "trained")
    other = made(tmp_path / "b", target, "--lora", "W1", "--lora-alpha", 32)
    assert_refused(other, checkpoint, "alpha / rank = 2, but the model has 4")


@pytest.mark.parametrize("options", [["--lora", "W1"], ["--requires-grad", "W2"]])
def test_another_base_model_is_refused(target, options, tmp_path):
    checkpoint = trained(made(tmp_path / "a", target, *options), tmp_path / "trained")
    model = mlp()
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(-MLP_WEIGHTS["W1"], "W1"))
    assert_refused(made(tmp_path / "b", target, *options, model=model), checkpoint, "base.*'W1'")


def test_a_missing_parameter_is_refused(target, tmp_path):
    checkpoint = trained(made(tmp_path / "a", target, "--requires-grad", "W2"), tmp_path / "part")
    assert_refused(made(tmp_path / "b", target), checkpoint, "'W1'")


def test_a_frozen_tensor_that_the_model_would_ignore_is_refused(target, tmp_path):
    first = made(tmp_path / "a", "ort", "--frozen", "W1")
    state = CheckpointState.load_checkpoint(checkpoint_of(first))
    state.parameters["W1"].data = np.zeros((3, 4))
    CheckpointState.save_checkpoint(state, tmp_path / "edited")
    other = made(tmp_path / "b", target, "--requires-grad", "W2", "B1")
    assert_refused(other, tmp_path / "edited", "other values for 'W1'")
    Module(first.path("training"), CheckpointState.load_checkpoint(tmp_path / "edited"))


@pytest.mark.parametrize(("first", "second"), [("adamw", "sgd"), ("sgd", "adamw")])
def test_another_optimizers_state_is_refused(target, first, second, tmp_path):
    checkpoint = trained(made(tmp_path / "a", target, "--optimizer", first), tmp_path / "t", True)
    other = made(tmp_path / "b", target, "--optimizer", second)
    state = CheckpointState.load_checkpoint(checkpoint)
    with pytest.raises(errors.ModelError, match="save the checkpoint without optimizer state"):
        Optimizer(other.path("optimizer"), Module(other.path("training"), state))
    CheckpointState.save_checkpoint(state, checkpoint)
    state = CheckpointState.load_checkpoint(checkpoint)
    module = Module(other.path("training"), state)
    module(**MLP_FEEDS)
    Optimizer(other.path("optimizer"), module).step()


def test_a_checkpoint_serves_the_other_target_and_other_options(target, tmp_path):
    checkpoint = trained(made(tmp_path / "a", "standard", "--lora", "W1"), tmp_path / "trained")
    other = made(tmp_path / "b", target, "--lora", "W1", "--recompute", "--seed", 3)
    module = Module(other.path("training"), CheckpointState.load_checkpoint(checkpoint))
    assert np.isfinite(module(*MLP_FEEDS.values()))


@pytest.mark.parametrize("has_data_file", [False, True])
def test_an_export_over_the_original_keeps_that(target, has_data_file, tmp_path):
    path = tmp_path / "model.onnx"
    options = {"location": "model.onnx.data", "size_threshold": 0}
    onnx.save(mlp(), path, save_as_external_data=has_data_file, **options)
    before, artifacts = run(path, MLP_FEEDS)["y"], made(tmp_path, target, model=path)
    state = CheckpointState.load_checkpoint(trained(artifacts, tmp_path / "trained"))
    module = Module(artifacts.path("training"), state, artifacts.path("eval"))
    with pytest.warns(errors.CheckpointWarning, match="model.onnx.kept-1"):
        module.export_model_for_inferencing(path, ["y"])
    assert_close(
        np.mean((run(path, MLP_FEEDS)["y"] - MLP_FEEDS["target"]) ** 2), module(*MLP_FEEDS.values())
    )
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Gemm", "Tanh", "MatMul"]
    np.testing.assert_array_equal(
        run(tmp_path / "model.onnx.kept-1/model.onnx", MLP_FEEDS)["y"], before
    )


def test_an_export_of_the_untrained_checkpoint_says_so(target, tmp_path):
    with pytest.warns(errors.CheckpointWarning, match="is untrained"):
        onnxgrad.export_model(made(tmp_path, target).folder, tmp_path / "tuned.onnx")
