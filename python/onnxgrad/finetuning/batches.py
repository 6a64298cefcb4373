"""Examples as tokens, and how they are dealt into batches."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    tokens: Tokens
    labels: Tokens  # What the model is to write at each place, or IGNORED.

    @staticmethod
    def learnt_from(start: int, tokens: Sequence[int]) -> "Example":
        labels = np.array(tokens, np.int32)
        labels[:start] = IGNORED
        return Example(np.array(tokens, np.int32), labels)

    @property
    def learnt_count(self) -> int:
        """Nothing predicts the first token, so its label does not count."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))


def digest(examples: Sequence[Example]) -> str:
    """The hash of the examples as a JSON list. Checkpoints store it, so its form is fixed."""
    hashed = hashlib.sha256(b"[")
    for index, example in enumerate(examples):
        entry = {"tokens": example.tokens.tolist(), "labels": example.labels.tolist()}
        hashed.update((", " * (index > 0) + json.dumps(entry)).encode())
    hashed.update(b"]")
    return hashed.hexdigest()


def split_off(
    lines: list[list[Example]], share: float | None, seed: int
) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to evaluate on. Those of one line stay together."""
    if share is None:
        count = min(len(lines) // 10, 100) if len(lines) >= 20 else 0
    else:
        count = min(int(np.ceil(share * len(lines))), len(lines) - 1)
    shuffled = [lines[i] for i in np.random.default_rng(seed).permutation(len(lines))]
    return flattened(shuffled[count:]), flattened(shuffled[:count])


def flattened(lines: list[list[Example]]) -> list[Example]:
    return [example for line in lines for example in line]


def examples_of_step(examples: list[Example], step: int, size: int, seed: int) -> list[Example]:
    """Each pass has an order of its own, which follows from the step alone, so a run can resume."""
    epoch, batch = divmod(step, -(-len(examples) // size))
    order = np.random.default_rng([seed, epoch]).permutation(len(examples))
    return [examples[i] for i in order[batch * size : (batch + 1) * size]]


def as_batch(examples: Sequence[Example]) -> dict[str, NDArray[np.int64]]:
    """Padded on the right, where no real token of a causal model can see the padding."""
    length = max(len(example.tokens) for example in examples)

    def padded(rows: list[Tokens], filler: int) -> NDArray[np.int64]:
        full = [np.pad(row, (0, length - len(row)), constant_values=filler) for row in rows]
        return np.array(full, np.int64)

    return {
        "input_ids": padded([example.tokens for example in examples], 0),
        "attention_mask": padded([np.ones_like(example.tokens) for example in examples], 0),
        "labels": padded([example.labels for example in examples], IGNORED),
    }
