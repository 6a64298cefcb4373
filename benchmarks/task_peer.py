"""The recipe of `onnxgrad finetune` in PyTorch and PEFT, on the batches that our task makes.

    python benchmarks/task_peer.py TASK NAME ONNX_FOLDER DATA HELD_OUT STEPS

The networks stay in eval mode, since the exports have no Dropout. A head is warmed up on features
that are computed once. benchmarks/tasks.py runs this.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch.nn import functional

from onnxgrad.finetuning import loop, metrics, tasks
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.holding_out import flattened
from onnxgrad.finetuning.settings import Settings
from onnxgrad.finetuning.source import Source
from onnxgrad.finetuning.task import Recipe

Tensor = Any
Examples = Sequence[Any]


class Peer:
    auto_class = "AutoModel"
    stack = "layer"  # Of which the last layers train.

    def __init__(self, task: Any, name: str) -> None:
        self.task = task
        network = getattr(transformers, self.auto_class).from_pretrained(name, dtype=torch.float32)
        last = range(network.config.num_hidden_layers)[-(task.recipe.layers or 0) :]
        targets = [
            path
            for path, layer in network.named_modules()
            if type(layer).__name__ in ("Linear", "Conv1D")
            and layer is not network.get_output_embeddings()
            and (not task.recipe.layers or any(f"{self.stack}.{i}." in path for i in last))
        ]
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets)
        self.network = peft.get_peft_model(network, config).eval()
        self.groups: list[Any] = [
            {"params": [p for p in self.network.parameters() if p.requires_grad]}
        ]

    def batch(self, examples: Examples) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in self.task.batch(examples).items()}

    def prepare(self, examples: Examples, held_out: Examples) -> None: ...

    def loss(self, examples: Examples) -> Tensor:
        raise NotImplementedError

    def score(self, examples: Examples) -> tuple[float, float]:
        """Higher is better."""
        parts = _in_parts(examples, self.task.recipe.batch_size)
        weights = [sum(map(self.task.weight, part)) for part in parts]
        return 0, -float(np.average([self.loss(part).item() for part in parts], weights=weights))

    def figures(self, examples: Examples) -> dict[str, float]:
        return {}


class Chat(Peer):
    auto_class = "AutoModelForCausalLM"

    def token_losses(self, batch: dict[str, Tensor]) -> Tensor:
        labels = batch.pop("labels")[:, 1:]
        scores = self.network(**batch, use_cache=False).logits[:, :-1].flatten(0, 1)
        return functional.cross_entropy(scores, labels.flatten(), reduction="none").view_as(labels)

    def loss(self, examples: Examples) -> Tensor:
        return self.token_losses(self.batch(examples)).sum() / sum(map(self.task.weight, examples))


class Preferences(Chat):
    def margins(self, examples: Examples) -> Tensor:
        batch = self.batch(examples)
        del batch["reference_margins"]
        losses = self.token_losses(batch).sum(1)
        return losses[1::2] - losses[::2]

    def prepare(self, examples: Examples, held_out: Examples) -> None:
        with torch.no_grad():
            for part in _in_parts([*examples, *held_out], self.task.recipe.batch_size):
                for pair, margin in zip(part, self.margins(part)):
                    pair.reference_margin = margin.item()

    def loss(self, examples: Examples) -> Tensor:
        gain = self.margins(examples) - self.batch(examples)["reference_margins"]
        return -functional.logsigmoid(0.1 * gain).mean()

    def figures(self, examples: Examples) -> dict[str, float]:
        return {"preferred": float(np.mean([self.margins([pair]).item() > 0 for pair in examples]))}


class TextToText(Chat):
    auto_class = "AutoModelForSeq2SeqLM"
    generation: dict[str, str] = {}

    def figures(self, examples: Examples) -> dict[str, float]:
        examples, decode = examples[:50], self.task.tokenizer.decode
        most, written = 2 * max(len(example.written.tokens) for example in examples), []
        for example in examples:
            inputs = {
                k: torch.tensor(v) for k, v in self.task.encoder_inputs([example.given]).items()
            }
            tokens = self.network.generate(**inputs, max_new_tokens=most, **self.generation)
            written.append(decode(tokens[0].tolist()).strip())
        return dict(
            self.task.figures([decode(e.written.tokens).strip() for e in examples], written)
        )


class Speech(TextToText):
    auto_class = "AutoModelForSpeechSeq2Seq"
    stack = "decoder.layers"
    generation = {"language": "en", "task": "transcribe"}


class Embeddings(Peer):
    def vectors(self, examples: Examples) -> Tensor:
        batch = self.batch(examples)
        return functional.normalize(_mean(self.network(**batch).last_hidden_state, batch))

    def loss(self, examples: Examples) -> Tensor:
        vectors = self.vectors(examples)
        scores = (vectors @ vectors.T / 0.05).masked_fill(torch.eye(len(vectors)) > 0, -1e30)
        return functional.cross_entropy(scores, torch.arange(len(vectors)) ^ 1)

    def figures(self, examples: Examples) -> dict[str, float]:
        vectors = self.vectors(examples)
        nearest = (vectors[::2] @ vectors[1::2].T).argmax(1)
        hits = [np.array_equal(examples[i].positive, p.positive) for i, p in zip(nearest, examples)]
        return {"retrieval": float(np.mean(hits))}


class Classes(Peer):
    def features(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """A row for each label, and the labels."""
        batch = self.batch(examples)
        labels = batch.pop("labels")
        states = self.network(**batch).last_hidden_state
        if labels.ndim == 2:
            return states[labels >= 0], labels[labels >= 0]
        return states[:, 0] if "pixel_values" in batch else _mean(states, batch), labels

    def prepare(self, examples: Examples, held_out: Examples) -> None:
        self.head = torch.nn.Linear(self.network.config.hidden_size, len(self.task.classes))
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)
        size = self.task.head_recipe.batch_size
        with torch.no_grad():
            epoch = loop.shuffled_batches(examples, size, math.ceil(len(examples) / size))
            known = list(map(self.features, epoch))

        def loss(batches: Examples) -> Tensor:
            [(features, labels)] = batches
            return functional.cross_entropy(self.head(features), labels)

        recipe, head = (
            self.task.head_recipe,
            {"params": [*self.head.parameters()], "weight_decay": 0},
        )
        steps, recipe = recipe.steps_for(len(examples)), dataclasses.replace(recipe, batch_size=1)
        train([dict(head)], loss, known, recipe, steps, lambda _: None)
        self.groups.append(head)

    def loss(self, examples: Examples) -> Tensor:
        features, labels = self.features(examples)
        return functional.cross_entropy(self.head(features), labels)

    def score(self, examples: Examples) -> tuple[float, float]:
        features, labels = map(torch.cat, zip(*map(self.features, _in_parts(examples, 16))))
        self.pairs = labels, self.head(features).argmax(1)
        accuracy = (self.pairs[0] == self.pairs[1]).float().mean().item()
        return accuracy, -functional.cross_entropy(self.head(features), labels).item()

    def figures(self, examples: Examples) -> dict[str, float]:
        accuracy, _ = self.score(examples)
        expected, found = ([[self.task.classes[i] for i in numbers]] for numbers in self.pairs)
        is_tagging = self.task.name == "token-classes"
        return {"F1": metrics.entity_f1(expected, found)} if is_tagging else {"accuracy": accuracy}


def _mean(states: Tensor, batch: dict[str, Tensor]) -> Tensor:
    mask = batch["attention_mask"][..., None]
    return (states * mask).sum(1) / mask.sum(1)


def _in_parts(examples: Examples, size: int) -> list[Examples]:
    return [examples[first : first + size] for first in range(0, len(examples), size)]


def train(
    groups: list[Any],
    loss_of: Callable[[Examples], Tensor],
    examples: Examples,
    recipe: Recipe,
    steps: int,
    after_step: Callable[[int], None],
) -> None:
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for step, batch in enumerate(loop.shuffled_batches(examples, recipe.batch_size, steps), 1):
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        after_step(step)


PEERS: dict[str, type[Peer]] = {
    "chat": Chat,
    "preferences": Preferences,
    "text-to-text": TextToText,
    "speech": Speech,
    "embeddings": Embeddings,
}


def main(task_name: str, name: str, folder: str, data: str, eval_data: str, count: str) -> None:
    torch.manual_seed(0)
    settings = Settings(language="en" if task_name == "speech" else None)
    task = tasks.named(task_name)(Source.find(folder, None), settings)
    examples, held_out = (
        flattened(task.read(Data(Path(p), task.columns))) for p in (data, eval_data)
    )
    peer, steps = PEERS.get(task_name, Classes)(task, name), int(count)
    peer.prepare(examples, held_out)
    trained = [parameter for group in peer.groups for parameter in group["params"]]
    results = []

    def evaluate(step: int) -> None:
        if step == steps or step % math.ceil(steps / 10) == 0:
            with torch.no_grad():
                score = peer.score(held_out)
                if step or task.warms_head_up:
                    results.append((score, [parameter.clone() for parameter in trained]))

    evaluate(0)
    train(peer.groups, peer.loss, examples, task.recipe, steps, evaluate)
    (_, negated_loss), best = max(results, key=lambda result: result[0])
    with torch.no_grad():
        for parameter, value in zip(trained, best):
            parameter.copy_(value)
        figures = [f"{name} {share:.1%}" for name, share in peer.figures(held_out).items()]
    print(", ".join([*figures, f"loss {-negated_loss:.3f}"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
