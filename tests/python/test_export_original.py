"""Export as an edit of the original. The oracle is the same model, built with the new weights."""

import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import nodes_in
from onnx import helper, numpy_helper
from support import build_model, normal

import onnxgrad
from onnxgrad import errors
from onnxgrad.__main__ import main

OLD, NEW = normal(3, 400), normal(3, 400, seed=1)
X = {"x": normal(2, 3)}
HEAD = "g (float[batch, 3] x) => (float[batch, 400] y)"


def plain(w, opset=21):
    model = build_model(f"{HEAD} {{ p = MatMul(x, W) y = Tanh(p) }}", {"W": w}, opset=opset)
    model.producer_name, model.doc_string = "somebody", "a model"
    model.metadata_props.add(key="licence", value="MIT")
    model.graph.node[0].metadata_props.add(key="layer", value="first")
    return model


def float_list(w):
    model = plain(w)
    model.graph.initializer[0].CopyFrom(helper.make_tensor("W", 1, w.shape, w.ravel()))
    return model


def constant_node(w):
    model = plain(w)
    tensor = model.graph.initializer.pop()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["W"], value=tensor))
    return model


def constant_list(w):
    model = build_model(f"{HEAD} {{ p = MatMul(x, V) y = Add(p, W) }}", {"V": OLD})
    model.graph.node.insert(0, helper.make_node("Constant", [], ["W"], value_floats=w[0].tolist()))
    return model


def half(w):
    nodes = "c = Cast<to=1>(W) y = MatMul(x, c)"
    return build_model(f"{HEAD} {{ {nodes} }}", {"W": w.astype(np.float16)})


def subgraph(w):
    branches = """then_branch = t () => (float[batch, 400] a) { a = MatMul(x, W) },
        else_branch = e () => (float[batch, 400] b) { b = MatMul(x, V) }"""
    nodes = f"s = ReduceSum<keepdims=0>(x) go = Equal(s, s) y = If<{branches}>(go)"
    model = build_model(f"{HEAD} {{ {nodes} }}", {"V": OLD})
    model.graph.node[-1].attribute[0].g.initializer.append(numpy_helper.from_array(w, "W"))
    return model


def function(w):
    body = """<domain: "local", opset_import: ["": 21]>
        Layer (a, m) => (b) { p = MatMul(a, m) b = Tanh(p) }"""
    return build_model(f"{HEAD} {{ y = local.Layer(x, W) }}", {"W": w}, functions=body)


def old_opset(w):
    model = plain(w, opset=7)
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("W", 1, w.shape))
    return model


def save(tensors, folder):
    safetensors.numpy.save_file(tensors, folder / "trained.safetensors")
    return folder / "trained.safetensors"


@pytest.mark.parametrize(
    "build", [plain, float_list, constant_node, constant_list, half, subgraph, function, old_opset]
)
def test_only_the_weight_changes(build, tmp_path):
    options = ["--loss", "mse", "--requires-grad", "W", "--dim", "batch=2"]
    artifacts = generate(build(OLD), tmp_path, *options)
    old = artifacts.checkpoint["W"]
    new = NEW.ravel()[: old.size].reshape(old.shape).astype(old.dtype)
    onnxgrad.export_model(artifacts.folder, tmp_path / "out.onnx", save({"W": new}, tmp_path))
    assert onnx.load(tmp_path / "out.onnx") == build(NEW)


@pytest.mark.parametrize("ending", [".data", "_data"])
def test_external_data_stays_external_and_is_never_replaced(ending, tmp_path):
    source = tmp_path / "source" / "model.onnx"
    source.parent.mkdir()
    onnx.save(constant_list(OLD), source, save_as_external_data=True, location=source.name + ending)
    folder = generate(source, tmp_path, "--loss", "mse", "--requires-grad", "W").folder
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    with pytest.raises(onnxgrad.Error, match="would replace"):
        onnxgrad.export_model(folder, f"{source}{ending}")
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before

    out = tmp_path / "tuned.onnx"
    report = onnxgrad.export_model(folder, out, save({"W": NEW[0]}, tmp_path))
    assert [file.name for file in report.files] == [out.name + ending, out.name]
    shutil.rmtree(source.parent)
    assert_close(run(out, X)["y"], X["x"] @ OLD + NEW[0])


@pytest.mark.parametrize(("opset", "mode"), [(13, ""), (21, "<training_mode=1>")])
def test_training_mode_ends_and_statistics_go_back(opset, mode, tmp_path):
    saved = "" if mode else ", saved_mean, saved_variance"
    graph = f"""g (float[batch, 3] x) => (float[batch, 3] y) {{
        n, m, v{saved} = BatchNormalization{mode}(x, gain, shift, mean, variance)
        y = Dropout(n, ratio, on) }}"""
    weights = dict.fromkeys(["gain", "shift", "mean", "variance"], np.ones(3, np.float32))
    model = build_model(graph, weights | {"ratio": np.float32(0.5), "on": True}, opset=opset)
    folder = generate(model, tmp_path, "--loss", "mse").folder
    gain, shift, mean, variance = new = np.abs(normal(4, 3)) + 1
    out = tmp_path / "out.onnx"
    onnxgrad.export_model(folder, out, save(dict(zip(weights, new, strict=True)), tmp_path))
    onnx.checker.check_model(out, full_check=True)
    assert [node.op_type for node in nodes_in(onnx.load(out))] == ["BatchNormalization", "Dropout"]
    expected = (X["x"] - mean) / np.sqrt(variance + 1e-5) * gain + shift
    assert_close(run(out, X, optimize=False)["y"], expected)


def test_dropout_ends_within_a_function(tmp_path):
    body = """<domain: "local", opset_import: ["": 21]>
        Drop (a, r, mode) => (b) { b = Dropout(a, r, mode) }"""
    nodes = "p = MatMul(x, W) q = Dropout(p, ratio, mode) y = local.Drop(q, ratio, on)"
    weights = {"W": OLD, "ratio": np.float32(0.5), "on": True, "mode": False}
    model = build_model(f"{HEAD} {{ {nodes} }}", weights, functions=body)
    onnxgrad.export_model(generate(model, tmp_path, "--loss", "mse").folder, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph == model.graph
    assert_close(run(tmp_path / "out.onnx", X, optimize=False)["y"], X["x"] @ OLD)


def test_the_original_is_found_and_checked(tmp_path, capsys):
    generate(plain(OLD), tmp_path / "first", "--loss", "mse")
    home = (tmp_path / "first").rename(tmp_path / "second")
    folder, out, trained = home / "artifacts", tmp_path / "out.onnx", save({"W": NEW}, tmp_path)
    assert not onnxgrad.export_model(folder, out, trained).warnings
    assert onnx.load(out) == plain(NEW)

    def comes_from_the_set(message):
        assert not onnxgrad.export_model(folder, out, trained).warnings
        assert onnx.load(out) == plain(NEW)
        with pytest.raises(errors.ModelError, match=message):
            onnxgrad.export_model(folder, out, trained, external_data=True)

    moved = (home / "model.onnx").rename(tmp_path / "moved.onnx")
    comes_from_the_set("is gone")
    for other in (plain(-OLD), plain(OLD, opset=20), function(OLD)):
        onnx.save(other, home / "model.onnx")
        comes_from_the_set("is not the model")
        with pytest.raises(errors.ModelError, match="is not the model"):
            onnxgrad.export_model(folder, out, model=home / "model.onnx")
    arguments = ["export", folder, "--checkpoint", trained, "-o", out, "--model", moved]
    assert main(list(map(str, arguments))) == 0
    assert not capsys.readouterr().err
    assert onnx.load(out) == plain(NEW)


def test_a_model_from_memory_can_be_named_however_it_is_saved(tmp_path):
    folder, out, path = tmp_path / "artifacts", tmp_path / "out.onnx", tmp_path / "model.onnx"
    onnxgrad.artifacts.generate_artifacts(plain(OLD), loss="mse", artifact_directory=folder)
    assert not onnxgrad.export_model(folder, out, folder / "checkpoint").warnings
    assert onnx.load(out) == plain(OLD)
    with pytest.raises(errors.ModelError, match="in memory"):
        onnxgrad.export_model(folder, out, output_names=["p"])
    onnx.save(plain(OLD), path, save_as_external_data=True)
    assert not onnxgrad.export_model(folder, out, folder / "checkpoint", model=path).warnings
    assert onnx.load(out).graph.node == plain(OLD).graph.node


def test_artifacts_without_a_record_take_no_model(tmp_path):
    artifacts = generate(plain(OLD), tmp_path, "--loss", "mse")
    manifest = {key: value for key, value in artifacts.manifest.items() if key != "original"}
    (artifacts.folder / "manifest.json").write_text(json.dumps(manifest))
    checkpoint = artifacts.folder / "checkpoint.safetensors"
    assert not onnxgrad.export_model(artifacts.folder, tmp_path / "out.onnx", checkpoint).warnings
    with pytest.raises(errors.ModelError, match="Generate them again"):
        onnxgrad.export_model(artifacts.folder, tmp_path / "b.onnx", model=tmp_path / "model.onnx")


def test_warns_if_nothing_trained_reaches_an_output(tmp_path):
    options = ["--loss", "mse", "--requires-grad", "W"]
    folder = generate(constant_list(OLD), tmp_path, *options).folder
    with pytest.warns(errors.CheckpointWarning, match="reaches an output"):
        onnxgrad.export_model(folder, tmp_path / "out.onnx", output_names=["p"])
    assert [node.op_type for node in nodes_in(onnx.load(tmp_path / "out.onnx"))] == ["MatMul"]


def test_the_loss_comes_from_the_eval_model(tmp_path):
    folder = generate(plain(OLD), tmp_path, "--loss", "mse").folder
    onnxgrad.export_model(folder, tmp_path / "out.onnx", output_names=["loss"])
    loss = run(tmp_path / "out.onnx", X | {"target": np.zeros((2, 400), np.float32)})["loss"]
    assert_close(loss, np.mean(np.tanh(X["x"] @ OLD) ** 2))
