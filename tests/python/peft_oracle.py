"""Compares the adapters of a set of artifacts with PEFT's, going by the manifest alone."""

import numpy as np
import peft
import torch
from model_runs import assert_close
from support import normal
from transformers.pytorch_utils import Conv1D

RANK, ALPHA = 4, 6
LORA_OPTIONS = ["--lora-rank", RANK, "--lora-alpha", ALPHA]


def with_peft(model, targets, adapters):
    fan_in_fan_out = any(adapter["fan_in_fan_out"] for adapter in adapters)
    config = peft.LoraConfig(
        r=RANK, lora_alpha=ALPHA, target_modules=targets, fan_in_fan_out=fan_in_fan_out
    )
    return peft.get_peft_model(model, config).base_model.model.eval()


def in_peft_layout(adapters, tensors):
    """By the names of PEFT's parameters."""
    result = {}
    for adapter in adapters:
        a, b, module = tensors[adapter["a"]], tensors[adapter["b"]], adapter["module"]
        if adapter["kind"] != "convolution":
            a, b = a.T, b.T
        is_table = adapter["kind"] == "embedding"
        name = module + (".lora_embedding_{}.default" if is_table else ".lora_{}.default.weight")
        result[name.format("A")] = a
        result[name.format("B")] = np.concatenate([result.get(name.format("B"), b[:0]), b])
    return result


def check_against_peft(artifacts, model, targets, feeds, loss_of, tolerance=1e-4):
    """PEFT must choose the same layers, start them alike, and get the same loss and gradients."""
    adapters = artifacts.manifest["adapters"]
    model = with_peft(model, targets, adapters)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert {a["module"] for a in adapters if a["fan_in_fan_out"]} == {
        name
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "base_layer", None), Conv1D)
    }
    initial = in_peft_layout(adapters, artifacts.checkpoint)
    assert sorted(initial) == sorted(parameters)
    for name, parameter in parameters.items():
        assert initial[name].shape == parameter.shape
        assert 0.7 * parameter.std() <= initial[name].std() <= 1.4 * parameter.std(), name

    trained = {
        name: normal(*tensor.shape, seed=seed) / 10
        for seed, (name, tensor) in enumerate(sorted(artifacts.checkpoint.items()))
    }
    for name, tensor in in_peft_layout(adapters, trained).items():
        parameters[name].data = torch.tensor(tensor)
    loss = loss_of(model)
    loss.backward()
    results = artifacts.run(feeds | trained)
    assert_close(results["loss"], loss.item(), tolerance)
    gradients = in_peft_layout(adapters, {name: results[f"{name}_grad"] for name in trained})
    for name, parameter in parameters.items():
        assert_close(gradients[name], parameter.grad.numpy(), tolerance, name)
