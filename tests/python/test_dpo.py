"""The loss for preferences. The oracle is TRL's DPOTrainer, with PEFT's adapters."""

import csv

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from generated_sets import Artifacts
from letter_models import write_lines
from model_runs import assert_close
from peft_oracle import in_peft_layout
from safetensors.numpy import load_file
from task_folders import exported

from onnxgrad.finetuning import loop
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.run import finetune
from onnxgrad.finetuning.settings import Settings
from onnxgrad.finetuning.source import Source
from onnxgrad.finetuning.tasks.preferences import Preferences

PAIRS = [
    {"prompt": "the sky is", "chosen": " blue", "rejected": " made of glass"},
    {"prompt": "grass", "chosen": " is green", "rejected": " no"},
    {"prompt": "at night it is", "chosen": " dark", "rejected": " loud"},
]
BETA = 0.3


def trl_trainer(folder, adapters, weights, output):
    config = transformers.GPT2Config.from_pretrained(
        folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    trainer = trl.DPOTrainer(
        transformers.GPT2LMHeadModel.from_pretrained(folder, config=config),
        args=trl.DPOConfig(output, beta=BETA, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=peft.LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True
        ),
    )
    parameters = dict(trainer.model.base_model.model.named_parameters())
    for name, tensor in in_peft_layout(adapters, weights).items():
        parameters[name].data = torch.tensor(tensor)
    return trainer, parameters


def test_the_loss_and_the_gradients_are_trls(tmp_path):
    source, data = exported("gpt2"), write_lines(tmp_path / "pairs.jsonl", PAIRS)
    options = {"beta": BETA, "learning_rate": 0.003}
    finetune(source, data, tmp_path / "out", steps=2, **options)
    artifacts = Artifacts(tmp_path / "out/artifacts")
    state, module, _ = artifacts.open()
    task = Preferences(Source.find(str(source), None), Settings())
    pairs = [pair for (pair,) in task.read(Data(data))]
    for pair, margin in zip(pairs, loop.run(module.eval(), task.batch(pairs))[1]):
        pair.reference_margin = margin
    state.load_from(tmp_path / "out/trained.safetensors")
    weights = {
        name: load_file(tmp_path / "out/trained.safetensors")[name] for name in artifacts.checkpoint
    }
    for part in (pairs[:2], pairs[2:]):  # Unequal passes must add up to the batch.
        loop.run(module.train(), task.batch(part))

    adapters = artifacts.manifest["adapters"]
    trainer, parameters = trl_trainer(f"{source}-torch", adapters, weights, tmp_path / "trl")
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    gradients = in_peft_layout(
        adapters, {name: state.parameters[name].grad / 2 for name in weights}
    )
    for name, gradient in gradients.items():
        assert_close(gradient, parameters[name].grad, 1e-3, name)

    # The third step's loss is that of these weights, against the reference that the run stored.
    finetune(source, data, tmp_path / "out", steps=3, **options)
    with (tmp_path / "out/losses.csv").open() as file:
        losses = [float(row["training_loss"]) for row in csv.DictReader(file)]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-5) and loss.item() < 0.6
    assert losses[2] == pytest.approx(loss.item(), rel=1e-3)
