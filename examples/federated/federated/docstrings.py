"""LoRA adapters learn to describe the functions of Python's standard library, as its authors do."""

import datetime
import importlib
import inspect
from pathlib import Path

import numpy as np
from flwr.app import UserConfig

from federated.task import Indices, Task
from onnxgrad.api import Module
from onnxgrad.artifacts import generate_artifacts
from onnxgrad.finetuning.batches import IGNORED, as_batch
from onnxgrad.finetuning.conversations.records import RecordEncoder
from onnxgrad.finetuning.source import Source
from onnxgrad.finetuning.tokenizer import Tokenizer
from onnxgrad.flower import Batch

_MODULES = ("base64", "cmath", "heapq", "math", "operator", "shutil", "statistics", "time")


class Docstrings(Task):
    def __init__(self, config: UserConfig) -> None:
        self._source = Source.find(str(Path(str(config["language-model"])).expanduser()), None)
        tokenizer, limit = Tokenizer(self._source.folder), self._source.length_limit(None)
        encoder = RecordEncoder(tokenizer, limit, datetime.date.today())
        self._examples, topics = [], []
        for topic, module in enumerate(_MODULES):
            for name, function in inspect.getmembers(importlib.import_module(module), callable):
                if not name.startswith("_") and (text := inspect.getdoc(function)):
                    question = {"role": "user", "content": f"What does {module}.{name} do?"}
                    answer = {"role": "assistant", "content": text.splitlines()[0]}
                    self._examples.append(encoder.encode({"messages": [question, answer]})[0])
                    topics.append(topic)
        super().__init__(config, np.array(topics))

    def generate(self, folder: Path) -> None:
        generate_artifacts(
            self._source.model,
            artifact_directory=folder,
            target="standard",
            no_cache=True,
            lora=["*q_proj*", "*v_proj*"],
            loss="causal-lm",
            optimizer="adamw",
        )

    def batch(self, examples: Indices) -> Batch:
        return as_batch([self._examples[index] for index in examples])

    def accuracy(self, module: Module, batch: Batch) -> dict[str, float]:
        """The share of the answers' tokens that the model foresees."""
        foreseen, following = module.predict(**batch)[:, :-1].argmax(-1), batch["labels"][:, 1:]
        return {"accuracy": np.mean((foreseen == following)[following != IGNORED])}
