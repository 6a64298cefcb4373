"""The workloads as PyTorch modules with seeded random weights, and their export to ONNX."""

import json
from pathlib import Path
from typing import Any

import onnx
import peft
import torch
import transformers
from workloads import Workload


class _Scores(torch.nn.Module):  # type: ignore[misc]
    """Reduces a model of transformers to one input and one matrix of scores."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        # Without a mask, transformers looks for packed sequences, which TorchScript cannot export.
        mask = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
        logits = self.model(x, **mask).logits
        return logits.reshape(-1, int(logits.shape[-1])) if logits.ndim > 2 else logits


def _mlp(workload: Workload) -> Any:
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    return torch.nn.Sequential(
        linear(workload.input_shape[1], 1024),
        relu(),
        linear(1024, 1024),
        relu(),
        linear(1024, workload.classes),
    )


def _resnet18(workload: Workload) -> Any:
    config = transformers.ResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        num_labels=workload.classes,
    )
    return transformers.ResNetForImageClassification(config)


def _mobilenetv2(workload: Workload) -> Any:
    config = transformers.MobileNetV2Config(
        tf_padding=False, classifier_dropout_prob=0.0, num_labels=workload.classes
    )
    return transformers.MobileNetV2ForImageClassification(config)


def _bert(workload: Workload, attention: str) -> Any:
    config = transformers.BertConfig(
        vocab_size=workload.vocabulary,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=12,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        num_labels=workload.classes,
        attn_implementation=attention,
    )
    return transformers.BertForSequenceClassification(config)


def _llama(workload: Workload, attention: str) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=workload.vocabulary,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation=attention,
    )
    return transformers.LlamaForCausalLM(config)


def _llama_lora(workload: Workload, attention: str) -> Any:
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    return peft.inject_adapter_in_model(config, _llama(workload, attention))


def build(workload: Workload, attention: str = "sdpa") -> Any:
    """The same weights in every process. Nothing drops out, so that losses can be compared."""
    torch.manual_seed(0)
    match workload.name:
        case "mlp":
            return _mlp(workload).train()
        case "resnet18":
            model = _resnet18(workload)
        case "mobilenetv2":
            model = _mobilenetv2(workload)
        case "bert":
            model = _bert(workload, attention)
        case "llama":
            model = _llama(workload, attention)
        case "llama-lora":
            model = _llama_lora(workload, attention)
    return _Scores(model).train()


def export(workload: Workload, example: Any, folder: Path) -> None:
    """Writes model.onnx, and parameters.json with the names that both generators are given.

    This is the export that onnxblock asks for: TorchScript, training mode, nothing folded.
    """
    module = build(workload, attention="eager")
    path = folder / "model.onnx"
    axes = {0: "batch", 1: "sequence"} if workload.vocabulary else {0: "batch"}
    torch.onnx.export(
        module,
        (torch.from_numpy(example),),
        path,
        input_names=["x"],
        output_names=["scores"],
        dynamic_axes={"x": axes, "scores": {0: "tokens" if workload.label_per_token else "batch"}},
        # onnxblock 1.19.2 fails on the LayerNormalization that is exported from opset 17 on.
        opset_version=16 if workload.name == "bert" else 17,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        dynamo=False,
    )
    parameters = dict(module.named_parameters(remove_duplicate=False))
    names = [tensor.name for tensor in onnx.load(path).graph.initializer]
    trainable = [name for name in names if name in parameters and parameters[name].requires_grad]
    # Frozen weights are in neither list. They stay initializers, which the runtime can prepare.
    statistics = [name for name in names if name.endswith((".running_mean", ".running_var"))]
    lists = {"requires_grad": trainable, "frozen_params": statistics}
    (folder / "parameters.json").write_text(json.dumps(lists))
