"""Fine-tunes a downloaded ONNX file without PyTorch: adapters, a custom loss, and an export.

    pip install '.[finetune]'
    python examples/sentence_embeddings.py [-o tuned.onnx]

As downloaded, all-MiniLM-L6-v2 finds "The room was clean" nearer to "The room was dirty" than to a
paraphrase. It learns better from a few model-written pairs. The score is the share of held-out
sentences that are nearer to their paraphrase than to their opposite.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this as it loads.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import onnxgrad
from onnxgrad import artifacts, ops
from onnxgrad.api import CheckpointState, Module, Optimizer
from onnxgrad.finetuning import loop

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
HELD_OUT = 16
BATCH_SIZE = 8
MOST_EPOCHS = 12
LEARNING_RATE = 2e-3
TEMPERATURE = 0.1
WANTED_GAIN = 0.3

Array = NDArray[Any]
Feeds = dict[str, Array]


def ranking_loss(forward: onnxgrad.Forward) -> onnxgrad.Value:
    """A batch holds a sentence, its paraphrase and its opposite, then the next three, and so on."""
    tokens = forward.output()
    mask = ops.Unsqueeze(ops.Cast(forward.tensor("attention_mask"), tokens.dtype()), [2])
    pooled = ops.ReduceSum(tokens * mask, [1], False)
    unit = pooled / ops.Sqrt(ops.ReduceSum(pooled * pooled, [1]))
    triples = ops.Reshape(unit, [-1, 3, ops.SizeOf(unit, 1)])
    sentence, same, opposite = (ops.Slice(triples, 1, i, i + 1) for i in range(3))
    lead = ops.ReduceSum(sentence * (same - opposite), [2])
    return ops.MeanAll(ops.Op("Softplus", [-lead / TEMPERATURE]))


def load_tokenizer() -> Tokenizer:
    """It pads to the longest text of a batch."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer.padding = tokenizers.Padding()
        return tokenizer.compile()
    tokenizer.enable_padding()
    return tokenizer


def encode(tokenizer: Tokenizer, triples: Array) -> Feeds:
    rows = tokenizer.encode_batch(triples.ravel().tolist())
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def score(model: Callable[[Feeds], Array], feeds: Feeds) -> tuple[float, float]:
    """The share of triples in the right order, and the paraphrase's mean lead in similarity."""
    pooled = (model(feeds) * feeds["attention_mask"][..., None]).sum(axis=1)
    unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    lead = (unit[0::3] * (unit[1::3] - unit[2::3])).sum(axis=1)
    return float(np.mean(lead > 0)), float(lead.mean())


def score_file(path: str | Path, feeds: Feeds) -> tuple[float, float]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return score(lambda inputs: session.run(None, inputs)[0], feeds)


def show(label: str, result: tuple[float, float]) -> None:
    print(f"{label:22} held-out score {result[0]:6.1%}  mean lead {result[1]:+.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, help="where to keep the tuned model")
    output = parser.parse_args().output

    original = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = load_tokenizer()
    lines = Path(__file__).with_name("sentence_pairs.txt").read_text().splitlines()
    triples = np.array([line.split(" | ") for line in lines if not line.startswith("#")])
    training, held_out = triples[:-HELD_OUT], encode(tokenizer, triples[-HELD_OUT:])
    before = score_file(original, held_out)

    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        report = artifacts.generate_artifacts(
            original,
            loss=ranking_loss,
            optimizer="adamw",
            artifact_directory=folder,
            target="standard",
            lora=["*.query.weight", "*.value.weight"],
        )
        print(report)
        state = CheckpointState.load_checkpoint(folder / "checkpoint.safetensors")
        module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
        optimizer = Optimizer(folder / "optimizer_model.onnx", module)
        optimizer.set_learning_rate(LEARNING_RATE)

        show("downloaded", before)
        rng = np.random.default_rng(0)
        for epoch in range(1, MOST_EPOCHS + 1):
            batches = np.split(rng.permutation(training), len(training) // BATCH_SIZE)
            losses = loop.train(module, optimizer, (encode(tokenizer, rows) for rows in batches))
            after = score(lambda feeds: module.predict(**feeds), held_out)
            show(f"epoch {epoch:2}, loss {np.mean(losses):.3f}", after)
            if after[0] >= before[0] + WANTED_GAIN:
                break
        else:
            sys.exit("the held-out score has not improved enough")

        tuned = output or folder / "tuned.onnx"
        onnxgrad.export_model(folder, tuned, state)
        exported = score_file(tuned, held_out)
    show("exported", exported)
    if not np.allclose(exported, after, rtol=0, atol=1e-4):
        sys.exit("the exported model does not score as the trained one does")


if __name__ == "__main__":
    main()
