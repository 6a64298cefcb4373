"""The examples of a decoder as tokens, and their batches."""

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
    def prompt(self) -> list[int]:
        """The tokens before the first that is learnt, but at least one."""
        return list(self.tokens[: max(1, int(np.argmax(self.labels != IGNORED)))].tolist())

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


def padded(rows: Sequence[Tokens], filler: int = 0) -> NDArray[np.int64]:
    """On the right, where no real token of a causal model can see the padding."""
    table = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for line, row in zip(table, rows):
        line[: len(row)] = row
    return table


def as_inputs(rows: Sequence[Tokens]) -> dict[str, NDArray[np.int64]]:
    return {"input_ids": padded(rows), "attention_mask": padded([*map(np.ones_like, rows)])}


def as_batch(examples: Sequence[Example]) -> dict[str, NDArray[np.int64]]:
    labels = padded([example.labels for example in examples], IGNORED)
    return as_inputs([example.tokens for example in examples]) | {"labels": labels}
