"""Trained adapters in each format, loaded by what consumes that format."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import nodes_in
from onnxruntime import quantization
from support import build_model, normal
from test_export_original import OLD, X, function, old_opset, save
from test_lora import FORMS, OPTIONS, trained_adapter, two_layers

import onnxgrad
from onnxgrad import errors
from onnxgrad.__main__ import main


def operators(model):
    return Counter(node.op_type for node in nodes_in(model))


def run_with_adapter(folder, feeds):
    """The first output without the adapter, and with it."""
    adapter, active = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(folder / "adapter.onnx_adapter"))
    active.add_active_adapter(adapter)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return session.run(None, feeds)[0], session.run(None, feeds, active)[0]


def randomized(artifacts):
    tensors = enumerate(artifacts.checkpoint.items())
    return {name: normal(*value.shape, seed=seed) / 4 for seed, (name, value) in tensors}


def check_onnx_formats(artifacts, tensors, feeds, expected, original):
    """Returns the operators that the default export adds."""
    folder, trained = artifacts.folder.parent, save(tensors, artifacts.folder.parent)
    for name, keeps in (("kept.onnx", True), ("merged.onnx", False)):
        report = onnxgrad.export_model(
            artifacts.folder, folder / name, trained, keep_adapters=keeps
        )
        assert not report.warnings
        assert not operators(original) - operators(onnx.load(folder / name))
        assert_close(run(folder / name, feeds, optimize=False)["y"], expected, 1e-3)
    onnxgrad.export_model(artifacts.folder, folder / "switch", trained, format="onnx-adapter")
    idle, active = run_with_adapter(folder / "switch", feeds)
    assert_close(idle, run(original, feeds, optimize=False)["y"])
    assert_close(active, expected)
    return operators(onnx.load(folder / "merged.onnx")) - operators(original)


def as_trained(artifacts, tensors, feeds, original):
    target = np.zeros_like(run(original, feeds)["y"])
    return artifacts.run(feeds | tensors | {"target": target}, "eval", optimize=False)["y"]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_product(name, tmp_path):
    form = FORMS[name]
    artifacts = generate(form.model(), tmp_path, *OPTIONS, "--lora", "W")
    adapter = trained_adapter(artifacts)
    feeds, y, _, _ = form.expected(*adapter.values())
    added = check_onnx_formats(artifacts, adapter, {"x": feeds["x"]}, y, form.model())
    assert added == ({"MatMul": 2, "Add": 1} if name == "dequantize" else {})


@pytest.mark.parametrize(
    ("model", "feeds", "options"),
    [
        (old_opset(OLD / 4), X, "--lora W"),
        (two_layers(), {"x": normal(2, 64)}, "--lora fc* --frozen fc1*.lora_A"),
        (two_layers(), {"x": normal(2, 64)}, "--lora fc1.weight --requires-grad fc*"),
    ],
)
def test_computes_what_was_trained(model, feeds, options, tmp_path):
    artifacts = generate(model, tmp_path, *OPTIONS, *options.split(), "--additional-output", "y")
    tensors = randomized(artifacts)
    expected = as_trained(artifacts, tensors, feeds, model)
    assert not check_onnx_formats(artifacts, tensors, feeds, expected, model)


def test_dynamically_quantized_layers_and_tables(tmp_path):
    model = build_model(
        "g (int64[n] x) => (float[n, 3] y) { e = Gather(E, x) h = Tanh(e) y = MatMul(h, W) }",
        {"E": normal(7, 4), "W": normal(4, 3)},
    )
    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "q.onnx", reduce_range=True)
    model, names = onnx.load(tmp_path / "q.onnx"), ["E_quantized", "W_quantized"]
    artifacts = generate(model, tmp_path, *OPTIONS, "--lora", *names, "--additional-output", "y")
    tensors, feeds = randomized(artifacts), {"x": np.array([1, 6, 1])}
    expected = as_trained(artifacts, tensors, feeds, model)
    assert check_onnx_formats(artifacts, tensors, feeds, expected, model).total() == 6


def test_one_model_serves_adapters_of_any_rank(tmp_path):
    for rank in ("2", "5"):
        options = ["--loss", "mse", "--lora", "fc*", "--lora-rank", rank]
        folder = generate(two_layers(), tmp_path, *options).folder
        onnxgrad.export_model(folder, tmp_path / rank, format="onnx-adapter")
    assert onnx.load(tmp_path / "2" / "model.onnx") == onnx.load(tmp_path / "5" / "model.onnx")


def test_half_precision_needs_no_casts(tmp_path):
    model, out = two_layers("float16", np.float16), tmp_path / "out.onnx"
    artifacts = generate(model, tmp_path, *OPTIONS, "--lora", "fc*", "--additional-output", "y")
    tensors, feeds = randomized(artifacts), {"x": normal(2, 64, dtype=np.float16)}
    onnxgrad.export_model(artifacts.folder, out, save(tensors, tmp_path), keep_adapters=True)
    assert "Cast" not in operators(onnx.load(out))
    assert_close(run(out, feeds)["y"], as_trained(artifacts, tensors, feeds, model), 0.01)


def test_a_head_is_not_merged_into_its_embedding(tmp_path):
    model = build_model(
        """g (int64[n] x) => (float[n, 7] y) {
            t = Transpose(W) e = Gather(t, x) h = Tanh(e) y = MatMul(h, W) }""",
        {"W": normal(4, 7)},
    )
    artifacts = generate(model, tmp_path, *OPTIONS, "--lora", "W", "--additional-output", "y")
    tensors, feeds = randomized(artifacts), {"x": np.array([1, 6, 1])}
    expected = as_trained(artifacts, tensors, feeds, model)
    assert check_onnx_formats(artifacts, tensors, feeds, expected, model)
    assert onnx.load(tmp_path / "merged.onnx").graph.initializer[0] == model.graph.initializer[0]


def test_a_product_within_a_function_can_only_be_merged(tmp_path):
    model, out = function(OLD), tmp_path / "out.onnx"
    artifacts = generate(model, tmp_path, *OPTIONS, "--lora", "W", "--additional-output", "y")
    tensors = randomized(artifacts)
    trained, expected = save(tensors, tmp_path), as_trained(artifacts, tensors, X, model)
    onnxgrad.export_model(artifacts.folder, out, trained)
    assert onnx.load(out).functions == model.functions
    assert_close(run(out, X)["y"], expected)
    with pytest.warns(errors.CheckpointWarning, match="part of a function"):
        onnxgrad.export_model(artifacts.folder, out, trained, keep_adapters=True)
    assert_close(run(out, X)["y"], expected)
    with pytest.raises(errors.ModelError, match="part of a function"):
        onnxgrad.export_model(artifacts.folder, tmp_path / "switch", format="onnx-adapter")


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(11, 6)
        self.conv = torch.nn.Conv1d(6, 5, 3, stride=2, padding=2, dilation=2)
        self.blocks = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh())
        self.head = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.blocks(self.conv(self.embed(x).transpose(1, 2)).transpose(1, 2)))


def test_peft_and_the_other_formats_agree_on_every_kind(tmp_path, capsys):
    import peft

    torch.manual_seed(0)
    module, x, path = Tagger().eval(), torch.arange(10).reshape(2, 5), tmp_path / "model.onnx"
    torch.onnx.export(module, (x,), path, dynamo=False, input_names=["x"], output_names=["y"])
    artifacts = generate(path, tmp_path, *OPTIONS, "--lora", "embed", "conv", "blocks.0", "head")
    kinds = sorted(adapter["kind"] for adapter in artifacts.manifest["adapters"])
    assert kinds == ["convolution", "embedding", "linear", "linear"]
    tensors, out = randomized(artifacts), tmp_path / "peft"
    arguments = ["export", artifacts.folder, "--checkpoint", save(tensors, tmp_path), "-o", out]
    assert main([*map(str, arguments), "--format", "peft"]) == 0
    assert str(out / "adapter_config.json") in capsys.readouterr().out
    expected = peft.PeftModel.from_pretrained(module, out)(x).detach().numpy()
    assert not check_onnx_formats(artifacts, tensors, {"x": x.numpy()}, expected, onnx.load(path))


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ("", {"format": "peft"}, "describes any"),
        ("", {"format": "onnx-adapter"}, "describes any"),
        ("--lora fc* --requires-grad fc1.bias", {"format": "peft"}, "'fc1.bias' changed too"),
        ("--lora fc*", {"format": "peft", "external_data": True}, "writes no model"),
        ("--lora fc*", {"format": "onnx-adapter"}, "would replace"),
        ("--lora fc*", {"format": "gguf"}, "'peft'"),
    ],
)
def test_refusals(options, keywords, message, tmp_path):
    folder = generate(two_layers(), tmp_path, "--loss", "mse", *options.split()).folder
    with pytest.raises(onnxgrad.Error, match=message):
        onnxgrad.export_model(folder, tmp_path, **keywords)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["artifacts", "model.onnx"]
