"""Makes a classifier of your own texts from a downloaded network, in two stages.

    pip install '.[finetune]'
    python examples/transfer_learning.py [FILE...] [-o classifier.onnx]

Each FILE is one class, with one text on each line. Without files, it learns to tell from which
package of Python's standard library a docstring comes. A fifth of the texts is held out.
"""

import argparse
import ast
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this as it loads.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import onnxgrad
from onnxgrad import api
from onnxgrad.artifacts import generate_artifacts
from onnxgrad.finetuning import loop

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")
BATCH_SIZE = 16
MOST_TOKENS = 32
WEIGHT_DECAY = 0.01
# For each stage: its epochs, the head's rate, and what else trains.
STAGES: list[tuple[int, float, list[str]]] = [
    (3, 2e-2, []),
    (2, 2e-3, ["*layer.4.*", "*layer.5.*"]),
]
LAYERS_RATE_FACTOR = 0.1

Example = tuple[str, int]
Batch = dict[str, NDArray[Any]]


def docstrings(package: str, most: int = 120) -> list[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())) if "test" not in path.parts else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                found.add(" ".join(str(ast.get_docstring(node)).split()))
    return list(map(str, np.random.default_rng(0).permutation(sorted(found))[:most]))


def split(classes: list[list[str]]) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to hold out."""
    examples = [(text, label) for label, texts in enumerate(classes) for text in texts]
    return [example for i, example in enumerate(examples) if i % 5], examples[::5]


def batches(tokenizer: Tokenizer, examples: list[Example], seed: int = 0) -> Iterator[Batch]:
    order = np.random.default_rng(seed).permutation(len(examples))
    for start in range(0, len(order), BATCH_SIZE):
        texts, labels = zip(*(examples[i] for i in order[start : start + BATCH_SIZE]))
        encoded = tokenizer.encode_batch(list(texts))
        yield {
            "input_ids": np.array([text.ids for text in encoded]),
            "attention_mask": np.array([text.attention_mask for text in encoded]),
            "token_type_ids": np.array([text.type_ids for text in encoded]),
            "labels": np.array(labels),
        }


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer.truncation = tokenizers.Truncation(max_length=MOST_TOKENS)
        tokenizer.padding = tokenizers.Padding()
        return tokenizer.compile()
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    return tokenizer


def train(classes: list[list[str]], folder: Path) -> api.CheckpointState:
    tokenizer, (training, held_out) = load_tokenizer(), split(classes)
    earlier = None
    for stage, (epochs, rate, layers) in enumerate(STAGES, 1):
        generate_artifacts(
            hf_hub_download(REPOSITORY, "onnx/model.onnx"),
            artifact_directory=folder,
            target="standard",
            loss="cross-entropy",
            new_head=len(classes),
            pool="mean",
            requires_grad=layers,
            optimizer="adamw",
            adamw_mode="torch",
            weight_decay=WEIGHT_DECAY,
            no_decay=["*.bias"],
            lr_scale=dict.fromkeys(layers, LAYERS_RATE_FACTOR),
            clip_grad_norm=1,
            skip_nonfinite=True,
        )
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint.safetensors")
        if earlier:
            state.load_from(earlier)
        module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
        steps = [batch for epoch in range(epochs) for batch in batches(tokenizer, training, epoch)]
        schedule = api.CosineLRScheduler(optimizer, len(steps) // 10, len(steps), rate)
        loop.train(module, optimizer, steps, schedule=schedule)
        right = sum(
            (module.predict(**batch).argmax(1) == batch["labels"]).sum()
            for batch in batches(tokenizer, held_out)
        )
        print(f"stage {stage}: held-out accuracy {right / len(held_out):.1%}", flush=True)
        earlier = state
    return state


def read_class(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {path} as UTF-8 text: {error}")
    return [line.strip() for line in lines if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, default=Path("classifier.onnx"))
    arguments = parser.parse_args()
    classes = list(map(read_class, arguments.files)) or list(map(docstrings, PACKAGES))
    if len(classes) < 2 or min(map(len, classes)) < 5:
        parser.error("give at least two files, each with at least five texts")
    with tempfile.TemporaryDirectory() as folder:
        onnxgrad.export_model(folder, arguments.output, train(classes, Path(folder)))
    names = [path.stem for path in arguments.files] or PACKAGES
    print(f"wrote {arguments.output}, whose logits are for {', '.join(names)}")


if __name__ == "__main__":
    main()
