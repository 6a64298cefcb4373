"""What the user asks of a run. docs/finetuning.md explains each field, as an option."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves the choice to the task."""

    output: Path = Path()
    model_file: str | None = None

    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0

    max_length: int | None = None
    ignore_keys: Sequence[str] = ()
    new_examples: bool = False
    eval_data: Path | None = None
    hold_out: float | None = None

    adapter: Path | None = None
    layers: int | None = None
    lora: Sequence[str] | None = None
    lora_rank: int = 8
    lora_alpha: float | None = None

    recompute: bool = False
    memory_budget: int | None = None  # In bytes.
    device: str = "cpu"

    language: str | None = None
    beta: float | None = None
    classes: str | None = None


# A task that does not list one of these in `Task.options` refuses it.
OPTIONS_OF_SOME_TASKS = ("max_length", "language", "beta", "classes")
