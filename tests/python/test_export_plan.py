"""The tuned model from a set alone. The oracle is the export from the original."""

import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
from export_cases import CASES, files_in, layers, prepare
from generated_sets import generate, run_cli
from model_runs import assert_close, run
from support import build_model, normal

import onnxgrad
from onnxgrad import errors

# The length of each message that holds the data file's name needs another byte for this one.
LONG_NAME = "tuned" * 30 + ".onnx"


@pytest.mark.parametrize("case", CASES)
def test_the_set_alone_gives_the_same_bytes(case, tmp_path):
    folder, trained, expected = prepare(case, tmp_path, LONG_NAME)
    assert not onnxgrad.export_model(folder, tmp_path / "found" / LONG_NAME, trained).warnings
    assert files_in(tmp_path / "found") == expected
    # Each frozen weight has more bytes than this, and lies in frozen_weights.data alone.
    is_small = (folder / "export_plan.data").stat().st_size < 1024
    assert is_small or case in ("a frozen half of an adapter", "convolution")


@pytest.mark.parametrize("case", ["weights", "merged adapters", "data file"])
def test_target_ort(case, tmp_path):
    folder, trained, expected = prepare(case, tmp_path, target="ort")
    onnxgrad.export_model(folder, tmp_path / "found" / "model.onnx", trained)
    assert files_in(tmp_path / "found") == expected
    assert (folder / "export_plan.data").stat().st_size < 1024


def test_weights_that_are_read_in_place_are_not_copied(tmp_path):
    source, x = tmp_path / "artifacts" / "m.onnx", {"x": normal(2, 24)}
    source.parent.mkdir()
    onnx.save(layers(), source, save_as_external_data=True, location="weights.bin")
    folder = generate(source, tmp_path, "--loss", "mse", "--lora", "W1").folder
    source.unlink()
    onnxgrad.export_model(folder, tmp_path / "out.onnx", folder / "checkpoint.safetensors")
    assert_close(run(tmp_path / "out.onnx", x)["y"], run(layers(), x)["y"])
    assert (folder / "export_plan.data").stat().st_size < 1024


@pytest.mark.parametrize("name", ["frozen_weights.data", "export_plan.data", "export_plan.json"])
def test_a_changed_file_is_refused(name, tmp_path):
    folder, trained, _ = prepare("merged adapters", tmp_path)
    content = bytearray((folder / name).read_bytes())
    # The last bytes of the plan are its id, and those of the frozen weights the set's stamp.
    content[5 if name == "frozen_weights.data" else -5] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(onnxgrad.Error, match=f"'{name}' is damaged, or belongs to another set"):
        onnxgrad.export_model(folder, tmp_path / "out.onnx", trained)


@pytest.mark.parametrize(
    ("case", "value", "message"),
    [("float16", 300, "too large for float16"), ("statistics", np.nan, "NaN or infinity")],
)
def test_what_is_not_finite_is_refused(case, value, message, tmp_path):
    folder, trained, _ = prepare(case, tmp_path)
    manifest, tensors = (
        onnxgrad.read_manifest(folder / "manifest.json"),
        safetensors.numpy.load_file(trained),
    )
    for entry in manifest.statistics or manifest.trainable:
        tensors[entry.name] = np.full_like(tensors[entry.name], value)
    safetensors.numpy.save_file(tensors, trained)
    with pytest.raises(onnxgrad.Error, match=message):
        onnxgrad.export_model(folder, tmp_path / "out.onnx", trained)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    "keywords", [{"keep_adapters": True}, {"external_data": True}, {"output_names": ["b"]}]
)
def test_other_exports_need_the_original(keywords, tmp_path):
    folder, trained, _ = prepare("merged adapters", tmp_path)
    with pytest.raises(errors.ModelError, match="'original.onnx' is gone. Name the original"):
        onnxgrad.export_model(folder, tmp_path / "out.onnx", trained, **keywords)


def test_no_file_names_the_authors_folders_and_the_original_is_still_found(tmp_path):
    model, source = layers(), tmp_path / "alice" / "takeover" / "model.onnx"
    model.graph.doc_string = f"converted from {source.parent}"
    model.graph.node[0].doc_string = f"{source.parent}/net.py(12): forward"
    trace = f'File "{source.parent}/net.py", line 12'
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    source.parent.mkdir(parents=True)
    onnx.save(model, source)
    folder = generate(source, tmp_path, "--loss", "mse", "--lora", "W1", target="ort").folder
    adopted = tmp_path / "site" / "adopted"
    assert run_cli("--adopt", folder, "--target", "standard", "-o", adopted).returncode == 0
    for each in folder, adopted:
        assert not any(b"alice" in data or b"takeover" in data for data in files_in(each).values())
        assert "file" in json.loads((each / "manifest.json").read_text())["export"]
        onnxgrad.export_model(each, tmp_path / "switch", format="onnx-adapter")


def test_a_set_that_records_no_original_gets_a_plan_when_it_is_adopted(tmp_path):
    folder, trained, _ = prepare("weights", tmp_path, target="ort")
    (folder / "manifest.json").unlink()
    adopted, x = tmp_path / "adopted", {"x": normal(2, 24)}
    process = run_cli("--adopt", folder, "--target", "standard", "-o", adopted)
    assert process.returncode == 0, process.stderr
    shutil.rmtree(folder)
    assert "file" in json.loads((adopted / "manifest.json").read_text())["export"]
    safetensors.numpy.save_file({"W2": safetensors.numpy.load_file(trained)["W2"]}, trained)
    onnxgrad.export_model(adopted, tmp_path / "out.onnx", trained)
    expected = run(tmp_path / "expected" / "model.onnx", x)["y"]
    assert_close(run(tmp_path / "out.onnx", x)["y"], expected)


def test_a_set_without_a_plan_is_generated_and_says_why(tmp_path):
    body = """<domain: "local", opset_import: ["": 21]>
        Layer (a, q, s) => (b) { w = DequantizeLinear(q, s)  b = MatMul(a, w) }"""
    graph = "g (float[n, 3] x) => (float[n, 4] y) { y = local.Layer(x, Q, scale) }"
    weights = {"Q": np.ones((3, 4), np.int8), "scale": np.float32(0.5)}
    model = build_model(graph, weights, functions=body)
    artifacts = generate(model, tmp_path, "--loss", "mse", "--lora", "Q")
    assert "part of a function" in artifacts.manifest["export"]["obstacle"]
    (tmp_path / "model.onnx").unlink()
    with pytest.raises(errors.ModelError, match="needs the original"):
        onnxgrad.export_model(artifacts.folder, tmp_path / "out.onnx")
