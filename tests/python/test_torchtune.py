"""An onnxblock script for torchtune's LoRA Llama 2, with nothing changed but its imports."""

import importlib
import sys
from unittest import mock

import pytest
import torch
from generated_sets import Artifacts
from model_runs import assert_close
from ort_training import Job, needs_runtime, run_jobs

from onnxgrad import artifacts
from onnxgrad.api import CheckpointState, Module, Optimizer

VOCABULARY = 32

# torchtune imports these for quantization, images, data sets and tokenizers. Its Llama uses none.
UNUSED_MODULES = """
    datasets datasets.distributed omegaconf PIL sentencepiece tiktoken tiktoken.load torchao
    torchao.dtypes torchao.dtypes.nf4tensor torchvision torchvision.transforms
    torchvision.transforms.v2
""".split()


@pytest.fixture(scope="module")
def lora_llama2():
    with pytest.MonkeyPatch.context() as patch:
        for name in UNUSED_MODULES:
            patch.setitem(sys.modules, name, mock.MagicMock())
        return importlib.import_module("torchtune.models.llama2").lora_llama2


@pytest.fixture(scope="module", params=["adapters", "all"])
def script(request, lora_llama2, tmp_path_factory):
    """The folder that the script wrote, a batch, and PyTorch's loss and gradients for that."""
    torch.manual_seed(0)
    model = lora_llama2(
        lora_attn_modules=["q_proj", "v_proj"],
        vocab_size=VOCABULARY,
        num_layers=2,
        num_heads=4,
        num_kv_heads=4,
        embed_dim=32,
        max_seq_len=VOCABULARY,
        lora_rank=4,
        lora_alpha=8,
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad = request.param == "all" or "lora" in name
        parameter.data += torch.randn_like(parameter) / 20  # A zero lora_b hides all gradients.

    # The exporter would pass the defaults of forward's keyword-only parameters by position.
    model.forward = lambda tokens: type(model).forward(model, tokens)

    folder = tmp_path_factory.mktemp(request.param)
    path = str(folder / "llama.onnx")
    torch.onnx.export(
        model,
        (torch.randint(VOCABULARY, (2, 8)),),
        path,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": {0: "batch_size"}, "output": {0: "batch_size"}},
        opset_version=14,
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.TRAINING,
        dynamo=False,
    )
    artifacts.generate_artifacts(
        path,
        optimizer=artifacts.OptimType.AdamW,
        loss=artifacts.LossType.CrossEntropyLoss,
        requires_grad=[name for name, p in model.named_parameters() if p.requires_grad],
        frozen_params=[name for name, p in model.named_parameters() if not p.requires_grad],
        artifact_directory=folder,
        additional_output_names=["output"],
    )

    tokens, labels = torch.randint(VOCABULARY, (2, 3, 8))
    loss = torch.nn.functional.cross_entropy(model(tokens).mT, labels)
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return folder, {"input": tokens.numpy(), "labels": labels.numpy()}, loss.item(), gradients


def test_it_trains_with_pytorchs_gradients(script):
    folder, feeds, expected_loss, gradients = script
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    module = Module(folder / "training_model.onnx", state)
    optimizer = Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.01)

    loss, output = module(*feeds.values())
    assert output.shape == (3, 8, VOCABULARY)
    assert_close(loss, expected_loss)
    assert {name for name, p in state.parameters if p.requires_grad} == gradients.keys()
    for name, gradient in gradients.items():
        assert_close(state.parameters[name].grad, gradient, name=name)

    for _ in range(10):
        optimizer.step()
        module.lazy_reset_grad()
        loss, _ = module(*feeds.values())
    assert loss < expected_loss - 0.05


@needs_runtime
def test_the_training_runtime_gets_pytorchs_gradients(script):
    folder, feeds, expected_loss, gradients = script
    job = Job(Artifacts(folder), feeds)
    run_jobs([job])
    results = job.results()
    assert_close(results["loss"], expected_loss)
    for name, gradient in gradients.items():
        assert_close(results[f"{name}_grad"], gradient, name=name)
