"""An encoder and its decoder, such as T5 or BART, learn to write one text for another."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad.errors import ModelError
from onnxgrad.finetuning import metrics
from onnxgrad.finetuning.batches import as_inputs
from onnxgrad.finetuning.data import Data, text_in
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.serving import Arrays, Writer
from onnxgrad.finetuning.source import Kind
from onnxgrad.finetuning.tables import Record
from onnxgrad.finetuning.task import Recipe
from onnxgrad.finetuning.text_encoding import TextEncoding
from onnxgrad.finetuning.transducing import Transducing, Transduction

# Their two texts are cut into tokens differently, which tokenizer.json does not tell.
_WITH_TWO_LANGUAGES = ("m2m_100", "mbart", "nllb-moe", "marian", "fsmt")


class TextToText(Transducing):
    name = "text-to-text"
    model_kind = Kind.TEXT_TO_TEXT
    columns = ("prompt", "completion")
    options = ("max_length",)
    recipe = Recipe(batch_size=8, learning_rate=2e-3, fewest_steps=100)

    @functools.cached_property
    def _encoding(self) -> TextEncoding:
        if (family := self.source.config.get("model_type")) in _WITH_TWO_LANGUAGES:
            raise ModelError(
                f"a model of the type {family} has tokens for each language, which this task does "
                "not know. Write a task of your own: see docs/finetuning.md."
            )
        return TextEncoding(self.source, self.settings.max_length)

    def read(self, data: Data) -> list[list[Transduction]]:
        unknown = self.tokenizer.id_of(self.tokenizer.special_tokens.get("unk_token", ""))

        def example(record: Record) -> list[Transduction]:
            prompt, completion = (text_in(record, key) for key in self.columns)
            tokens = self.tokenizer.encode(completion, adds_special_tokens=True)
            if unknown in tokens:
                message = "some completions have characters that the model cannot write."
                warnings.warn(message, stacklevel=1)
            written = self.as_written([self.first_token], tokens)
            return [Transduction(self._encoding.encode(prompt), written, prompt)]

        return data.convert(self.columns, example)

    def encoder_inputs(self, given: Sequence[Any]) -> Batch:
        return as_inputs(given)

    def length(self, example: Transduction) -> int:
        return len(example.given) + len(example.written.tokens)

    def prompt(self, writer: Writer, context: Arrays) -> list[int]:
        return [self.first_token, *self.tokenizer.start]

    def figures(self, expected: list[str], written: list[str]) -> dict[str, float]:
        return {
            "exact answers": float(np.mean([a == b for a, b in zip(expected, written)])),
            "word error rate": metrics.word_error_rate(expected, written),
        }

    def answer(self, inputs: Sequence[str]) -> str:
        return "\n".join(self.write(self.source, map(self._encoding.encode, inputs)))
