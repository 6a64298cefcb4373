"""--no-cache and --lora on real exports of decoders. The oracles are transformers and PEFT."""

import functools

import numpy as np
import onnx
import pytest
import torch
from decoder_exports import VOCABULARY, make_model, with_dynamo, with_genai, with_optimum
from generated_sets import generate, refusal
from model_runs import assert_close
from model_structure import check_structure, operators_in
from peft_oracle import LORA_OPTIONS, check_against_peft
from support import build_model, normal

from onnxgrad.__main__ import main
from onnxgrad.api import CheckpointState, Module
from onnxgrad.artifacts import generate_artifacts
from onnxgrad.errors import GenerationWarning

OPTIONS = ["--no-cache", "--loss", "causal-lm", *LORA_OPTIONS]
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 7))
MASK = (np.arange(7) < [[7], [4], [2]]).astype(np.int64)
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def optimum():
        return with_optimum(tmp_path_factory.mktemp("optimum"))

    @functools.cache
    def export(tool, architecture):
        if tool == "optimum":
            return optimum()[architecture]
        return {
            "dynamo": with_dynamo,
            "genai": with_genai,
            "genai-fused": functools.partial(with_genai, fuse_mlp_gate_up="true"),
            "genai-int4": functools.partial(with_genai, precision="int4"),
        }[tool](architecture, tmp_path_factory.mktemp(tool))

    return export


def language_loss(model):
    return model(**{name: torch.tensor(array) for name, array in BATCH.items()}).loss


@pytest.mark.parametrize(
    ("tool", "architecture"),
    [
        ("genai", "llama"),
        ("genai", "qwen2"),
        ("genai-fused", "qwen3"),
        ("genai", "phi3"),
        ("genai-fused", "lfm2"),
        ("genai", "lfm2_moe"),
        ("genai", "gpt_oss"),
        ("optimum", "llama"),
        ("optimum", "gpt2"),
        ("dynamo", "llama"),
    ],
)
def test_all_linear_without_a_cache(exported, tool, architecture, tmp_path):
    artifacts = generate(exported(tool, architecture), tmp_path, *OPTIONS, "--lora", "all-linear")
    check_structure(artifacts.path("training"))
    ports = artifacts.manifest["models"]["training"]["inputs"]
    assert [port["name"] for port in ports if port["role"] != "parameter"] == list(BATCH)
    assert [port["name"] for port in artifacts.manifest["forward_outputs"]] == ["logits"]
    check_against_peft(artifacts, make_model(architecture), "all-linear", BATCH, language_loss)
    for kind in ("training", "eval"):
        with pytest.raises(Exception, match="attention_mask_must_be_padded_on_the_right"):
            artifacts.run({name: array[:, ::-1] for name, array in BATCH.items()}, kind)


@pytest.mark.parametrize(
    ("tool", "architecture", "patterns", "targets"),
    [
        ("genai", "llama", ["*q_proj*", "*v_proj*"], ["q_proj", "v_proj"]),
        ("genai", "llama", ["*embed_tokens*", "lm_head"], ["embed_tokens", "lm_head"]),
        ("genai-fused", "qwen3", ["*up_proj*", "*.k_proj"], ["up_proj", "k_proj"]),
        ("genai", "phi3", ["*qkv_proj*", "*gate_up_proj*"], ["qkv_proj", "gate_up_proj"]),
        ("optimum", "gpt2", ["*c_attn*", "*wpe*"], ["c_attn", "wpe"]),
        ("optimum", "llama", ["model.embed_tokens"], ["embed_tokens"]),
    ],
)
def test_layers_by_their_names(exported, tool, architecture, patterns, targets, tmp_path):
    artifacts = generate(exported(tool, architecture), tmp_path, *OPTIONS, "--lora", *patterns)
    check_against_peft(artifacts, make_model(architecture), targets, BATCH, language_loss)


def test_a_pattern_for_all_parts_adapts_the_packed_weight_as_one(exported, tmp_path):
    artifacts = generate(exported("genai", "llama"), tmp_path, *OPTIONS, "--lora", "*.0.*qkv*")
    name = "model.layers.0.attn.qkv_proj.MatMul.weight"
    shapes = {name: tensor.shape for name, tensor in artifacts.checkpoint.items()}
    assert shapes == {f"{name}.lora_A": (64, 4), f"{name}.lora_B": (4, 128)}


LFM2_NAMES = {".o_proj": ".out_proj", "mlp.gate_proj": "feed_forward.w1"}
LFM2_NAMES |= {"mlp.up_proj": "feed_forward.w3", "mlp.down_proj": "feed_forward.w2"}


def dequantized(path, architecture):
    """The transformers model with the weights that the 4-bit file holds."""
    tensors = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    model, weights = make_model(architecture), {}
    for name in (name for name in tensors if name.endswith("_Q4")):
        levels = np.stack([tensors[name] & 15, tensors[name] >> 4], -1) - 8.0
        scales = tensors[name.replace("_Q4", "_scales")].reshape(len(levels), -1, 1, 1)
        matrix = torch.tensor((levels * scales).reshape(len(levels), -1), dtype=torch.float32)
        module = name.removesuffix(".MatMul.weight_Q4").replace(".attn.", ".self_attn.")
        for ours, theirs in LFM2_NAMES.items() if architecture.startswith("lfm2") else ():
            module = module.replace(ours, theirs)
        parts = zip("qkv", matrix.split([64, 32, 32]), strict=True) if "qkv" in name else []
        weights |= {module.replace("qkv", part): rows for part, rows in parts} or {module: matrix}
    for module, matrix in weights.items():
        model.get_submodule(module).weight.data.copy_(matrix)
    for name in (name for name in tensors if name.endswith(".qweight")):
        scales = tensors[name.replace("qweight", "scales")][..., None]
        levels = np.stack([tensors[name] & 15, tensors[name] >> 4], -1) - 8.0
        stack = (levels.reshape(*scales.shape[:3], -1) * scales).reshape(*scales.shape[:2], -1)
        if "gate_up" in name:  # The file interleaves the two.
            stack = np.concatenate([stack[:, ::2], stack[:, 1::2]], 1)
        own = name.removesuffix(".qweight").replace(".moe.", ".feed_forward.")
        model.get_parameter(own).data.copy_(torch.tensor(stack))
    return model


def test_four_bits(exported, tmp_path):
    path, patterns = exported("genai-int4", "llama"), ["*q_proj*", "*v_proj*", "*embed_tokens*"]
    assert "com.microsoft.GatherBlockQuantized" in operators_in(onnx.load(path))
    artifacts = generate(path, tmp_path, *OPTIONS, "--lora", *patterns)
    check_structure(artifacts.path("training"))
    assert "Quantized and frozen: 11 tensors" in artifacts.report
    assert "4-bit [64, 128]" in artifacts.report
    targets = [pattern.strip("*") for pattern in patterns]
    check_against_peft(artifacts, dequantized(path, "llama"), targets, BATCH, language_loss)


@pytest.mark.parametrize("options", [[], ["--recompute"]], ids=str)
def test_four_bit_experts(exported, options, tmp_path):
    path = exported("genai-int4", "lfm2_moe")
    artifacts = generate(path, tmp_path, *OPTIONS, "--lora", "all-linear", *options)
    check_structure(artifacts.path("training"))
    types = {t.name: t.data_type for t in artifacts.model("training").graph.initializer}
    assert types["model.layers.1.moe.experts.down_proj.qweight"] == onnx.TensorProto.UINT8
    check_against_peft(artifacts, dequantized(path, "lfm2_moe"), "all-linear", BATCH, language_loss)
    assert main(["export", str(artifacts.folder), "-o", str(tmp_path / "tuned.onnx")]) == 0
    assert "com.microsoft.QMoE" in operators_in(onnx.load(tmp_path / "tuned.onnx"))


@pytest.mark.parametrize("target", ["ort", "standard"])
def test_full_training_from_python(exported, target, tmp_path):
    generate_artifacts(
        exported("genai", "llama"),
        loss="causal-lm",
        no_cache=True,
        target=target,
        artifact_directory=tmp_path,
    )
    state = CheckpointState.load_checkpoint(next(tmp_path.glob("checkpoint*")))
    module = Module(tmp_path / "training_model.onnx", state, tmp_path / "eval_model.onnx")
    assert module.input_names() == list(BATCH)
    assert_close(module(*BATCH.values()), language_loss(make_model("llama")).item())


@pytest.mark.parametrize(
    ("tool", "architecture"), [("genai", "llama"), ("genai", "lfm2_moe"), ("optimum", "gpt2")]
)
def test_verify_gives_the_original_an_empty_cache(exported, tool, architecture, tmp_path):
    path = exported(tool, architecture)
    artifacts = generate(path, tmp_path, *OPTIONS, "--lora", "*.0.mlp.*")
    assert main(["verify", str(artifacts.folder), "--model", str(path)]) == 0


def test_the_cache_stays_without_the_option(exported, tmp_path):
    path = exported("genai", "llama")
    assert "--no-cache" in refusal(path, tmp_path, "--loss", "causal-lm")
    with pytest.warns(GenerationWarning, match="no.cache"):
        report = generate_artifacts(
            path, loss="causal-lm", loss_input_names=["logits"], artifact_directory=tmp_path
        )
    original = [value.name for value in onnx.load(path).graph.input]
    assert [entry.name for entry in report.inputs] == [*original, "labels"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("int64[b, s] words, float[b, 2, p, 4] past_key", "no input 'input_ids'"),
        ("int64[b, 1] input_ids, float[b, 2, p, 4] past_key", "one token at a time"),
        ("int64[b, s] input_ids, float[b, 2, 9, 4] past_key", "cannot be empty"),
        ("int64[b, s] input_ids, float[b, 2, p, width] past_key", "--dim 'width=SIZE'"),
        ("int64[b, s] input_ids, float[b, 2, p, 4] past_key_encoder", "the encoder's results"),
    ],
)
def test_caches_that_cannot_go(inputs, message, tmp_path):
    tokens, cache = (part.split()[-1] for part in inputs.split(", float"))
    nodes = f"e = Gather(W, {tokens}) c = ReduceSum<keepdims=0>({cache}) y = Add(e, c)"
    model = build_model(f"decoder ({inputs}) => (y) {{ {nodes} }}", {"W": normal(5, 5)})
    assert message in refusal(model, tmp_path, "--no-cache", "--loss", "causal-lm")


def test_a_cache_among_the_outputs_alone(tmp_path):
    graph = """first (float[b, s, 5] x) => (y, present_key, present_value) {
        y = MatMul(x, W) present_key = Relu(x) present_value = Tanh(x) }"""
    model = build_model(graph, {"W": normal(5, 5)})
    assert "--no-cache" in refusal(model, tmp_path, "--loss", "causal-lm")
    artifacts = generate(model, tmp_path, "--loss", "causal-lm", "--no-cache")
    assert [port["name"] for port in artifacts.manifest["forward_outputs"]] == ["y"]
