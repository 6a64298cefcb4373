"""Fine-tunes a pretrained language model with LoRA through both targets, and checks the losses.

    python examples/lora.py --ort-python .venv-ort/bin/python

Exports the model with peft's adapters, generates artifacts, and trains for 20 steps on a few
paragraphs. Fails unless each target's loss falls and stays within 1e-3 of PyTorch's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this as it loads.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray

from onnxgrad import artifacts
from onnxgrad.api import CheckpointState, Module, Optimizer
from onnxgrad.finetuning import loop

HERE = Path(__file__).parent
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
STEPS = 20
BATCH_SIZE = 2
SEQUENCE_LENGTH = 64
LEARNING_RATE = 1e-3
TOLERANCE = 1e-3

Batches = NDArray[np.int64]  # Token ids, as [step, batch, sequence].


class Logits(torch.nn.Module):  # type: ignore[misc]
    """A language model as a function from token ids to logits, without a cache."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, use_cache=False).logits


def load_first_available(names: list[str]) -> tuple[Logits, Any]:
    """Returns the model, with fresh adapters, and its tokenizer."""
    for name in names:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except OSError as error:
            print(f"cannot load {name}: {error}", file=sys.stderr)
            continue
        print(f"model: {name}")
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16))
        # Without dropout, the runs can be compared step by step.
        return Logits(adapted.get_base_model()).eval(), tokenizer
    sys.exit("no model could be loaded")


def make_batches(tokenizer: Any) -> Batches:
    paragraphs = (HERE / "lora_text.txt").read_text().split("\n\n")
    rows = [tokenizer(paragraph).input_ids[:SEQUENCE_LENGTH] for paragraph in paragraphs]
    return np.resize(np.array(rows, np.int64), (STEPS, BATCH_SIZE, SEQUENCE_LENGTH))


def export(model: Logits, example: NDArray[np.int64], path: Path) -> None:
    torch.onnx.export(
        model,
        (torch.from_numpy(example),),
        path,
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 1: "sequence"},),
        optimize=False,  # It would fold small adapters into constants, and merge equal ones.
        verbose=False,
    )


def generate(model: Path, target: Literal["ort", "standard"]) -> Path:
    directory = model.parent / target
    report = artifacts.generate_artifacts(
        model,
        requires_grad=["*.lora_A.*", "*.lora_B.*"],
        loss=artifacts.LossType.CausalLMLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=directory,
        target=target,
        adamw_mode="torch",
    )
    print(report)
    return directory


def train_pytorch(model: Logits, batches: Batches) -> list[float]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    losses = []
    for tokens in torch.from_numpy(batches):
        loss = model.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(checkpoint: Path, batches: Batches) -> list[float]:
    """On stock onnxruntime, which takes the artifacts of either target."""
    state = CheckpointState.load_checkpoint(checkpoint)
    module = Module(checkpoint.with_name("training_model.onnx"), state)
    optimizer = Optimizer(checkpoint.with_name("optimizer_model.onnx"), module)
    optimizer.set_learning_rate(LEARNING_RATE)
    # The loss shifts the labels itself.
    return loop.train(module, optimizer, ({"input_ids": row, "labels": row} for row in batches))


def train_on_training_runtime(directory: Path, batches: Batches, python: str) -> list[float]:
    """The training runtime cannot share a process with stock onnxruntime, so it gets its own."""
    np.save(directory / "batches.npy", batches)
    script = HERE / "lora_ort_loop.py"
    subprocess.run([python, str(script), str(directory), str(LEARNING_RATE)], check=True)
    return list(json.loads((directory / "losses.json").read_text()))


def compare(reference: list[float], runs: dict[str, list[float]]) -> bool:
    print("step" + "".join(f"{name:>11}" for name in ("pytorch", *runs)))
    for step, row in enumerate(zip(reference, *runs.values(), strict=True), 1):
        print(f"{step:4}" + "".join(f"{loss:11.6f}" for loss in row))
    passed = True
    for target, losses in runs.items():
        worst = float(np.max(np.abs(np.array(losses) / reference - 1)))
        print(
            f"{target}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, at most {worst:.1e} from PyTorch"
        )
        passed &= worst <= TOLERANCE and losses[-1] < losses[0]
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help=f"a name or a folder (default: {', else '.join(MODELS)})")
    parser.add_argument(
        "--ort-python",
        default=os.environ.get("ONNXGRAD_ORT_PYTHON"),
        help="an interpreter that has onnxruntime-training, to run target ort on that too",
    )
    flags = parser.parse_args()

    model, tokenizer = load_first_available([flags.model] if flags.model else list(MODELS))
    batches = make_batches(tokenizer)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        export(model, batches[0], path)
        runs = {"standard": train(generate(path, "standard") / "checkpoint.safetensors", batches)}
        ort = generate(path, "ort")
        runs["ort"] = train(ort / "checkpoint", batches)
        if flags.ort_python:
            runs["ort_native"] = train_on_training_runtime(ort, batches, flags.ort_python)
    if not compare(train_pytorch(model, batches), runs):
        sys.exit("a target's loss does not fall, or strays from PyTorch's")


if __name__ == "__main__":
    main()
