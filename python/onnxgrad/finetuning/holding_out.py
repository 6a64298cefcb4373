"""Chooses the examples that a run evaluates on and does not learn."""

import math
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from onnxgrad.finetuning.loop import E

_FEWEST_TO_SPLIT = 20
_MOST_OF_A_STRATUM = 100
_FEWEST_OF_A_STRATUM_TO_SPLIT = 3


def split_off(
    groups: list[list[E]],
    share: float | None,
    seed: int,
    stratum_of: Callable[[list[E]], Hashable] = lambda _: None,
) -> tuple[list[E], list[E]]:
    """The examples to train on, and those to evaluate on. Each stratum keeps one to train on."""

    def count_among(size: int) -> int:
        if share is not None:
            return min(math.ceil(share * size), size - 1)
        if len(groups) < _FEWEST_TO_SPLIT or size < _FEWEST_OF_A_STRATUM_TO_SPLIT:
            return 0
        return min(max(size // 10, 1), _MOST_OF_A_STRATUM)

    wanted = {key: count_among(size) for key, size in Counter(map(stratum_of, groups)).items()}
    training: list[E] = []
    held_out: list[E] = []
    for index in np.random.default_rng(seed).permutation(len(groups)):
        stratum = stratum_of(groups[index])
        (held_out if wanted[stratum] > 0 else training).extend(groups[index])
        wanted[stratum] -= 1
    return training, held_out


def flattened(groups: list[list[E]]) -> list[E]:
    return [example for group in groups for example in group]
