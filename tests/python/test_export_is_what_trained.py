"""The export builds on the very model that trained, and reads the same pixels."""

import numpy as np
import onnx
import pytest
from generated_sets import generate, take_steps
from model_runs import assert_close, run
from support import build_model, normal

import onnxgrad
from onnxgrad import errors
from onnxgrad.api import CheckpointState, Module


def embedding_model(changed_row=None):
    table = normal(3000, 64)
    if changed_row is not None:
        table[changed_row, 7] += 1
    graph = "g (int64[n] x) => (float[n, 4] y) { e = Gather(table, x)  y = MatMul(e, W) }"
    return build_model(graph, {"table": table, "W": normal(64, 4)})


def test_a_sibling_that_differs_in_one_number_is_another_model(tmp_path):
    flags = "--loss", "mse", "--lora", "W", "--lora-rank", 2
    artifacts = generate(embedding_model(), tmp_path / "base", *flags)
    sibling = generate(embedding_model(changed_row=1234), tmp_path / "sibling", *flags)
    state = artifacts.open()[0]
    with pytest.raises(errors.ModelError, match="not the model that the artifacts were made from"):
        onnxgrad.export_model(
            artifacts.folder, tmp_path / "tuned.onnx", state, model=tmp_path / "sibling/model.onnx"
        )
    with pytest.raises(errors.ModelError, match="another base model"):
        Module(sibling.path("training"), state)


def test_a_checkpoint_with_one_trained_row_is_kept(tmp_path):
    artifacts = generate(embedding_model(), tmp_path, "--loss", "mse")
    path = artifacts.folder / "checkpoint.safetensors"
    trained = bytearray(path.read_bytes())
    trained[len(trained) // 2 + 4096] ^= 1
    path.write_bytes(trained)
    generate(embedding_model(), tmp_path, "--loss", "mse")
    assert (artifacts.folder / "checkpoint.kept-1.safetensors").read_bytes() == trained
    assert CheckpointState.load_checkpoint(path).parameters["table"].data.shape == (3000, 64)


@pytest.mark.parametrize("sizes", ["12, 13", "height, width"])
@pytest.mark.parametrize(
    ("node", "kernel", "flags"),
    [
        ('Conv<auto_pad="SAME_UPPER", strides=[4, 4]>(x, W)', 1, ""),
        ('Conv<auto_pad="SAME_LOWER", strides=[6, 6]>(x, W)', 2, ""),
        ('Conv<auto_pad="SAME_UPPER", strides=[6, 6]>(x, W)', 3, "--lora W --lora-rank 1"),
    ],
)
def test_same_padding_is_exported_as_it_trained(node, kernel, flags, sizes, tmp_path):
    graph = f"g (float[n, 2, {sizes}] x) => (float[n, 3, rows, columns] y) {{ y = {node} }}"
    model, x = build_model(graph, {"W": normal(3, 2, kernel, kernel)}), normal(2, 2, 12, 13)
    artifacts = generate(model, tmp_path, "--loss", "mse", *flags.split())
    state, module, optimizer = artifacts.open()
    optimizer.set_learning_rate(0.1)
    take_steps(module, optimizer, {"x": x, "target": np.ones_like(module.predict(x))}, 3)
    path = tmp_path / "tuned.onnx"
    report = onnxgrad.export_model(artifacts.folder, path, state, keep_adapters=bool(flags))
    assert not report.warnings
    onnx.checker.check_model(path, full_check=True)
    assert_close(run(path, {"x": x})["y"], module.predict(x))
