"""What `finetune` and `try` need to know of a task. Ours lie in tasks/, one in each file."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple

import numpy as np
import onnx

from onnxgrad.api import CheckpointState, Module
from onnxgrad.errors import OptionError
from onnxgrad.finetuning import loop
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.loop import Batch, E, Pass
from onnxgrad.finetuning.settings import Settings
from onnxgrad.finetuning.source import Kind, Source

if TYPE_CHECKING:
    from onnxgrad.finetuning.saved_run import SavedRun


@dataclass(frozen=True)
class Recipe:
    """A task's defaults. The user's options win."""

    batch_size: int = 4
    learning_rate: float = 3e-4
    epochs: int = 3
    fewest_steps: int = 1
    layers: int | None = None  # How many of the last get adapters; None for all.

    def steps_for(self, examples: int) -> int:
        return max(self.epochs * math.ceil(examples / self.batch_size), self.fewest_steps)


class Evaluation(NamedTuple):
    loss: float
    score: float = 0  # Such as the accuracy. The best step has the highest, then the lowest loss.


class Measure(NamedTuple):
    """What a folder's model achieves on the held-out examples."""

    figures: dict[str, float]  # Shares, by names such as "accuracy".
    details: str = ""  # Such as a confusion matrix.


class Task(ABC, Generic[E]):
    """`E` is the type of one example. A task defines `read`, `artifact_options` and `batch`."""

    name: ClassVar[str]
    model_kind: ClassVar[Kind]
    columns: ClassVar[tuple[str, ...]] = ()  # Of its table.
    options: ClassVar[tuple[str, ...]] = ()  # Those of OPTIONS_OF_SOME_TASKS that it reads.
    takes_passes: ClassVar[bool] = True  # False if the loss compares the examples of a batch.

    recipe = Recipe()
    head_recipe: Recipe | None = None  # For the head alone, if the task has one.
    warms_head_up = False  # Whether the head trains alone before the adapters join it.

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings

    # Finding the task.

    @classmethod
    def takes(cls, data: Data) -> bool:
        return data.form == "table" and set(cls.columns) <= set(data.columns)

    @classmethod
    def describe_data(cls) -> str:
        return "a table with " + ", ".join(cls.columns)

    @classmethod
    def answers_for(cls, source: Source) -> bool:
        """Whether `onnxgrad try` is to use this task for a model of its kind."""
        return False

    # The examples.

    @abstractmethod
    def read(self, data: Data) -> list[list[E]]:
        """The examples, in groups that are held out together. The training data comes first."""

    def stratum(self, group: list[E]) -> Hashable:
        """Examples are held out from each stratum, such as from each class."""
        return None

    def describe(self) -> dict[str, str]:
        """What `read` has found and the user should know, by a word for each line."""
        return {}

    def digest(self, examples: Sequence[E]) -> str:
        """A run resumes only on examples with the same digest."""
        return hashlib.sha256(b"".join(map(_hash_of, examples))).hexdigest()

    # Training.

    @abstractmethod
    def artifact_options(self) -> dict[str, Any]:
        """Keywords of `generate_artifacts` for the loss, a new head and the inputs."""

    @abstractmethod
    def batch(self, examples: Sequence[E]) -> Batch: ...

    def weight(self, example: E) -> float:
        """How many terms the example adds to the loss's mean."""
        return 1

    def length(self, example: E) -> int:
        """Its positions, such as tokens. The memory of a pass grows with them."""
        return 1

    def start(self, state: CheckpointState, artifacts: Path) -> None:
        """May set the initial weights of a new run."""

    def prepare(self, run: "SavedRun", module: Module, passes: Sequence[Sequence[E]]) -> None:
        """Sees all examples before the first step, also where a run resumes."""

    def before_update(self, state: CheckpointState) -> None:
        """May change the gradients."""

    def as_pass(self, examples: Sequence[E]) -> Pass:
        """Its batch has the types that the model declares, such as int32 or float16."""
        batch, types = dict(self.batch(examples)), self.source.outline.element_types
        for name in batch.keys() & types.keys():
            batch[name] = np.asarray(batch[name], onnx.helper.tensor_dtype_to_np_dtype(types[name]))
        return Pass(batch, sum(map(self.weight, examples)))

    def evaluate(self, module: Module, passes: Iterable[Sequence[E]]) -> Evaluation:
        return Evaluation(loop.evaluate(module, map(self.as_pass, passes)))

    # The result.

    def config(self) -> dict[str, Any]:
        """The entries that change in the tuned folder's config.json."""
        return {}

    def measure(self, folder: Source, examples: Sequence[E]) -> Measure | None:
        """Runs the source or the tuned folder. None if that model cannot do the task."""
        return None

    def answer(self, inputs: Sequence[str]) -> str:
        """What the source makes of the arguments of `onnxgrad try`."""
        raise OptionError(f"the task {self.name!r} has nothing to try.")


def _hash_of(value: Any) -> bytes:
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value) if field.compare]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, np.ndarray):
        content = value.tobytes()
    elif isinstance(value, list | tuple):
        content = b"".join(map(_hash_of, value))
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).digest()
