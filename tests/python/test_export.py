"""`onnxgrad export`, and the two Python calls that share its code."""

import numpy as np
import onnx
import pytest
import small_models
from generated_sets import generate
from model_runs import assert_close, run
from small_models import MLP_FEEDS, NORM_FEEDS
from support import build_model, normal

import onnxgrad
from onnxgrad import errors
from onnxgrad.__main__ import main
from onnxgrad.api import CheckpointState, Module, Optimizer

WEIGHTS = {"W1": normal(3, 400), "W2": normal(400, 2) / 20}
GRAPH = """g (float[batch, 3] x, float[1] unused) => (float[rows, 400] hidden, float[batch, 2] y) {
    a = MatMul(x, W1)  hidden = Tanh(a)  y = MatMul(hidden, W2) }"""
FEEDS = {"x": MLP_FEEDS["x"], "unused": normal(1), "target": MLP_FEEDS["target"]}
OPTIONS = ["--loss", "mse", "--loss-input", "y", "--additional-output", "y"]


@pytest.fixture(params=["ort", "standard"])
def target(request):
    return request.param


def trained(artifacts, feeds=FEEDS):
    """The state and the module in eval mode, after some steps."""
    state = CheckpointState.load_checkpoint(artifacts.folder / artifacts.manifest["checkpoint"])
    module = Module(artifacts.path("training"), state, artifacts.path("eval"))
    optimizer = Optimizer(artifacts.path("optimizer"), module)
    optimizer.set_learning_rate(0.02)
    for _ in range(3):
        module(*feeds.values())
        optimizer.step()
        module.lazy_reset_grad()
    return state, module.eval()


def test_command_writes_the_original_interface_with_trained_weights(target, tmp_path, capsys):
    original = build_model(GRAPH, WEIGHTS)
    original.metadata_props.add(key="licence", value="MIT")
    artifacts = generate(original, tmp_path, *OPTIONS, "--frozen", "W1", target=target)
    state, _ = trained(artifacts)
    CheckpointState.save_checkpoint(state, tmp_path / "trained", include_optimizer_state=True)
    out = tmp_path / "new" / "model.onnx"
    arguments = ["export", artifacts.folder, "--checkpoint", tmp_path / "trained", "-o", out]
    assert main(list(map(str, arguments))) == 0
    assert str(out) in capsys.readouterr().out

    onnx.checker.check_model(out, full_check=True)
    exported = onnx.load(out)
    assert exported.graph.node == original.graph.node
    assert exported.graph.input == original.graph.input
    assert exported.graph.output == original.graph.output
    assert exported.metadata_props == original.metadata_props
    assert not np.array_equal(state.parameters["W2"].data, WEIGHTS["W2"])
    expected = np.tanh(FEEDS["x"] @ WEIGHTS["W1"]) @ state.parameters["W2"].data
    assert_close(run(out, FEEDS)["y"], expected)


def test_module_exports_any_tensor_and_drops_needless_inputs(target, tmp_path):
    state, module = trained(
        generate(build_model(GRAPH, WEIGHTS), tmp_path, *OPTIONS, target=target)
    )
    module.export_model_for_inferencing(tmp_path / "out.onnx", ["a"])
    graph = onnx.load(tmp_path / "out.onnx").graph
    assert [value.name for value in (*graph.input, *graph.initializer)] == ["x", "W1"]
    assert_close(run(tmp_path / "out.onnx", FEEDS)["a"], FEEDS["x"] @ state.parameters["W1"].data)


def test_running_statistics_are_exported(target, tmp_path):
    options = ["--loss", "mse", "--additional-output", "y"]
    artifacts = generate(small_models.batch_norm(), tmp_path, *options, target=target)
    state, _ = trained(artifacts, NORM_FEEDS)
    onnxgrad.export_model(artifacts.folder, tmp_path / "out.onnx", state)
    loss = ((run(tmp_path / "out.onnx", NORM_FEEDS)["y"] - NORM_FEEDS["target"]) ** 2).mean()
    assert_close(loss, small_models.batch_norm_loss(**{k: p.data for k, p in state.parameters}))


def test_external_data_and_prefix(target, tmp_path):
    model = build_model(GRAPH, WEIGHTS)
    artifacts = generate(
        model, tmp_path, *OPTIONS, "--frozen", "W1", "--prefix", "p_", target=target
    )
    out = tmp_path / "out.onnx"
    with pytest.raises(errors.FileAccessError, match="their prefix"):
        onnxgrad.export_model(artifacts.folder, out)
    report = onnxgrad.export_model(artifacts.folder, out, prefix="p_", external_data=True)
    assert [file.name for file in report.files] == ["out.onnx.data", "out.onnx"]
    assert out.stat().st_size < WEIGHTS["W2"].nbytes
    assert_close(run(out, FEEDS)["y"], run(model, FEEDS)["y"])


def test_without_a_manifest_the_outputs_must_be_named(target, tmp_path):
    model = build_model(GRAPH, WEIGHTS)
    folder = generate(model, tmp_path, *OPTIONS, target=target).folder
    (folder / "manifest.json").unlink()
    with pytest.raises(errors.OptionError, match="output_names"):
        onnxgrad.export_model(folder, tmp_path / "out.onnx")
    onnxgrad.export_model(folder, tmp_path / "out.onnx", output_names=["y"])
    assert_close(run(tmp_path / "out.onnx", FEEDS)["y"], run(model, FEEDS)["y"])


def test_refusals_write_nothing(tmp_path):
    def checkpoint_of(name, weights, *options):
        made = generate(build_model(GRAPH, weights), tmp_path / name, *OPTIONS, *options)
        return made.folder / "checkpoint.safetensors"

    model = build_model(GRAPH, WEIGHTS)
    folder = generate(model, tmp_path, *OPTIONS, "--nominal-checkpoint", target="ort").folder
    narrow = generate(small_models.mlp(), tmp_path / "narrow", "--loss", "mse").folder
    before = {path: path.read_bytes() for path in folder.iterdir()}
    out = folder / "out.onnx"
    for message, arguments, keywords in [
        ("nominal", (out, folder / "nominal_checkpoint"), {}),
        ("lacks 'W1'", (out, checkpoint_of("part", WEIGHTS, "--frozen", "W1")), {}),
        (r"float32\[4, 2\] for 'W2'", (out, narrow / "checkpoint.safetensors"), {}),
        ("Did you mean 'hidden'", (out,), {"output_names": ["hiden"]}),
        ("would replace", (folder / "training_model.onnx",), {}),
        ("would replace", (folder / "checkpoint",), {}),
    ]:
        with pytest.raises(onnxgrad.Error, match=message):
            onnxgrad.export_model(folder, *arguments, **keywords)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
