"""A task of your own for `onnxgrad finetune`: an encoder learns to give each text a number.

    onnxgrad finetune Xenova/all-MiniLM-L6-v2 --data reviews.csv -o rated --task custom_task.py

The table has the columns `text` and `stars`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad.finetuning.batches import Tokens
from onnxgrad.finetuning.data import Data, text_in
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.source import Kind
from onnxgrad.finetuning.task import Recipe, Task
from onnxgrad.finetuning.text_encoding import TextEncoding, encoder_inputs

Review = tuple[Tokens, float]


class Stars(Task[Review]):
    name = "stars"
    model_kind = Kind.TEXT_ENCODER
    columns = ("text", "stars")
    recipe = Recipe(batch_size=16, learning_rate=2e-3, fewest_steps=50)

    def read(self, data: Data) -> list[list[Review]]:
        encoding = TextEncoding(self.source, max_length=None)

        def review(record: dict[str, Any]) -> list[Review]:
            return [(encoding.encode(text_in(record, "text")), float(record.get("stars", "")))]

        return data.convert(self.columns, review)

    def artifact_options(self) -> dict[str, Any]:
        return {"new_head": 1, "pool": "mean", "loss": "mse"}

    def batch(self, examples: Sequence[Review]) -> Batch:
        texts, stars = zip(*examples)
        return {**encoder_inputs(texts), "target": np.array(stars, np.float32)[:, None]}

    def length(self, example: Review) -> int:
        return len(example[0])

    def config(self) -> dict[str, Any]:
        return {"id2label": {"0": "stars"}, "label2id": {"stars": 0}, "problem_type": "regression"}
