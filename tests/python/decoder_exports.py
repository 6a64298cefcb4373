"""Tiny decoders with a key-value cache, as the real exporters write them."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from public_models import CACHE

VOCABULARY, LAYERS, SHARED_HEADS, HEAD_SIZE = 48, 2, 2, 16
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 4 * HEAD_SIZE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GATED = SIZES | {"intermediate_size": 96, "num_key_value_heads": SHARED_HEADS}
HYBRID = GATED | {"layer_types": ["conv", "full_attention"]}
CONFIGS = {
    "llama": transformers.LlamaConfig(**GATED, tie_word_embeddings=True),
    "qwen2": transformers.Qwen2Config(**GATED),
    "qwen3": transformers.Qwen3Config(**GATED, head_dim=HEAD_SIZE),
    "phi3": transformers.Phi3Config(**GATED, original_max_position_embeddings=32),
    "phi3-long-rope": transformers.Phi3Config(
        **GATED,
        original_max_position_embeddings=16,
        rope_parameters={
            "rope_type": "longrope",
            "type": "longrope",
            "rope_theta": 100.0,
            "short_factor": [1.0] * (HEAD_SIZE // 2),
            "long_factor": [3.0] * (HEAD_SIZE // 2),
        },
    ),
    "gemma2": transformers.Gemma2Config(
        **GATED, head_dim=HEAD_SIZE, sliding_window=4, query_pre_attn_scalar=HEAD_SIZE
    ),
    "granitemoehybrid": transformers.GraniteMoeHybridConfig(
        **GATED,
        shared_intermediate_size=96,
        num_local_experts=0,
        layer_types=["attention"] * LAYERS,
        position_embedding_type="rope",
    ),
    "lfm2": transformers.Lfm2Config(**HYBRID, block_auto_adjust_ff_dim=False),
    "lfm2_moe": transformers.Lfm2MoeConfig(
        **HYBRID, num_dense_layers=1, moe_intermediate_size=32, num_experts=4, num_experts_per_tok=2
    ),
    "gpt_oss": transformers.GptOssConfig(
        **GATED | {"max_position_embeddings": 2048},
        head_dim=HEAD_SIZE,
        sliding_window=4,
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 1024,
        },
    ),
    "gpt2": transformers.GPT2Config(**SIZES),
}


def make_model(architecture):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[architecture]).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)  # Exporters drop or merge zeros.
    return model


def with_genai(architecture, folder, precision="fp32", **options):
    from onnxruntime_genai.models import builder

    source, output = str(folder / "source"), str(folder / "onnx")
    make_model(architecture).save_pretrained(source)
    arguments = (None, source, output, precision, "cpu", str(folder / "cache"))
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    extra = builder.parse_extra_options(*arguments, [f"{k}={v}" for k, v in options.items()])
    builder.create_model(*arguments, **extra)
    return folder / "onnx" / "model.onnx"


class _WithFlatCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.lm_head = model.model, model.lm_head

    def forward(self, input_ids, attention_mask, position_ids, past_key_values):
        cache = transformers.DynamicCache()
        for index, (keys, values) in enumerate(past_key_values):
            cache.update(keys, values, index)
        hidden = self.model(input_ids, attention_mask, position_ids, cache).last_hidden_state
        return self.lm_head(hidden), [(layer.keys, layer.values) for layer in cache.layers]


def with_dynamo(architecture, folder):
    ids, free = torch.zeros(2, 3, dtype=torch.int64), torch.export.Dim.DYNAMIC
    past = [[torch.randn(2, SHARED_HEADS, 5, HEAD_SIZE) for _ in "kv"] for _ in range(LAYERS)]
    torch.onnx.export(
        _WithFlatCache(make_model(architecture)).eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids + torch.arange(5, 8), past),
        folder / "model.onnx",
        dynamic_shapes=[{0: free, 1: free}] * 3 + [[[{0: free, 2: free}] * 2] * LAYERS],
        output_names=["logits"],
        verbose=False,
    )
    return folder / "model.onnx"


_OPTIMUM_SCRIPT = """
import sys
from optimum.exporters.onnx import export, main_export
from optimum.exporters.onnx.model_configs import GPT2OnnxConfig
from optimum.onnx import merge_decoders
from pathlib import Path
from transformers import AutoModelForCausalLM

folder = Path(sys.argv[1])
task = "text-generation"
main_export(str(folder / "llama"), folder / "with_past", f"{task}-with-past", do_validation=False)
model = AutoModelForCausalLM.from_pretrained(folder / "gpt2")
first, later = folder / "first.onnx", folder / "later.onnx"
for path in (first, later):
    config = GPT2OnnxConfig(model.config, task, use_past=True, use_past_in_inputs=path == later)
    export(model, config, path, disable_dynamic_axes_fix=True)
merge_decoders(first, later, save_path=folder / "merged.onnx")
"""


def optimum_packages():
    requirements = Path(__file__).parents[2] / "requirements" / "optimum.txt"
    folder = CACHE.parent / f"optimum-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            install = ["install", "--quiet", "--no-deps", "-r", requirements, "--target"]
            subprocess.run([sys.executable, "-m", "pip", *install, f"{scratch}/new"], check=True)
            if not folder.exists():  # A parallel test may have been faster.
                Path(scratch, "new").rename(folder)
    return folder


def with_optimum(folder):
    """Llama with a past, and GPT-2 as a merged decoder."""
    for architecture in ("llama", "gpt2"):
        make_model(architecture).save_pretrained(folder / architecture)
    environment = os.environ | {"PYTHONPATH": str(optimum_packages())}
    subprocess.run([sys.executable, "-c", _OPTIMUM_SCRIPT, folder], env=environment, check=True)
    return {"llama": folder / "with_past" / "model.onnx", "gpt2": folder / "merged.onnx"}
