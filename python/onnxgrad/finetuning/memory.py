"""Fits a run into the free memory: it splits batches into passes, and recomputes if it must."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from onnxgrad.errors import Error
from onnxgrad.finetuning.generator import Generator
from onnxgrad.finetuning.loop import Batch, E
from onnxgrad.finetuning.task import Task

_SHARE_TO_USE = 0.8  # Of the free memory.
_CGROUP = Path("/sys/fs/cgroup")
# Several times what networks need for a position, so that most runs need no closer look.
_BYTES_PER_POSITION_AND_WEIGHT = 1 / 32
_LEAST_BYTES_PER_POSITION = 1 << 19
_BYTES_PER_WEIGHT = 12
_PADDING_WORTH_A_PASS = 128  # In positions.


@dataclass(frozen=True)
class MemoryPlan:
    recompute: bool = False
    most_positions: float = math.inf  # Of a pass, with its padding.

    def split(
        self, examples: Sequence[E], length_of: Callable[[E], int], spares_padding: bool = False
    ) -> list[list[E]]:
        """Examples of similar lengths share a pass. The longest come first, so that a run which
        does not fit fails at once."""
        passes: list[list[E]] = []
        for index, example in enumerate(sorted(examples, key=length_of, reverse=True)):
            width = length_of(passes[-1][0]) if passes else math.inf
            spared = (width - length_of(example)) * (len(examples) - index) if spares_padding else 0
            fits = passes and (len(passes[-1]) + 1) * width <= self.most_positions
            if fits and spared < _PADDING_WORTH_A_PASS:
                passes[-1].append(example)
            else:
                passes.append([example])
        return passes if len(passes) > 1 else [list(examples)]


def free_memory() -> int:
    """In bytes. A container may have less than its host."""
    free = int(psutil.virtual_memory().available)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # There is no such limit.
            free = min(
                free, int((_CGROUP / limit).read_text()) - psutil.Process().memory_info().rss
            )
    return free


def plan_memory(
    task: Task[E], generator: Generator, examples: Sequence[E], batch_size: int
) -> MemoryPlan:
    settings, longest = task.settings, max(examples, key=task.length)
    budget = settings.memory_budget or _SHARE_TO_USE * free_memory()
    length, batch_size = task.length(longest), min(batch_size, len(examples))
    weights = task.source.outline.weight_count * (2 if task.source.other_files else 1)
    per_position = max(weights * _BYTES_PER_POSITION_AND_WEIGHT, _LEAST_BYTES_PER_POSITION)
    roughly_fitting = (budget - weights * _BYTES_PER_WEIGHT) / (length * per_position)
    if roughly_fitting >= batch_size:
        return MemoryPlan(settings.recompute)

    fewest = 1 if task.takes_passes else batch_size
    # The dims of the loss's own inputs follow from those of the model's.
    inputs = {
        entry.name: entry.type.shape or []
        for entry in generator.dry_run().inputs
        if entry.name.removeprefix("decoder_") in {"input_ids", *task.source.outline.inputs}
    }

    def need(count: int, recompute: bool) -> int | None:
        sizes = _sizes_by_name(inputs, task.batch([longest] * count))
        with contextlib.suppress(Error):  # The model cannot be pinned, so it has no estimate.
            return generator.dry_run(dim=sizes, recompute=recompute).step_memory
        return None

    recompute = settings.recompute
    least = need(fewest, recompute)
    if not recompute and (least > budget if least else roughly_fitting < fewest):
        recompute, least = True, need(fewest, True)
    if least and least > budget:
        warnings.warn(
            f"a step needs about {least >> 20} MiB, and {int(budget) >> 20} MiB are free. Give "
            f"fewer --layers, or a smaller {'--max-length' if fewest == 1 else '--batch-size'}.",
            stacklevel=1,
        )
    if fewest == batch_size:
        return MemoryPlan(recompute)
    fitting = roughly_fitting
    if least and (whole := need(batch_size, recompute)):
        fitting = 1 + (budget - least) * (batch_size - 1) / max(whole - least, 1)
    return MemoryPlan(recompute, math.inf if fitting >= batch_size else max(fitting, 1) * length)


def _sizes_by_name(inputs: dict[str, list[Any]], batch: Batch) -> dict[str, int]:
    return {
        str(dim): size
        for name in inputs.keys() & batch.keys()
        for dim, size in zip(inputs[name], batch[name].shape)
        if dim.constant() is None and not dim.is_unknown()
    }
