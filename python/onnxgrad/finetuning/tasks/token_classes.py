"""An encoder learns to give each word a tag, such as the kind of a name."""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgrad.errors import OptionError
from onnxgrad.finetuning import metrics
from onnxgrad.finetuning.batches import IGNORED, padded
from onnxgrad.finetuning.classifying import Classifying, Labelled, as_label, check_spellings
from onnxgrad.finetuning.conversations.messages import parsed
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.serving import Session
from onnxgrad.finetuning.source import Kind
from onnxgrad.finetuning.tables import Record
from onnxgrad.finetuning.task import Recipe
from onnxgrad.finetuning.text_encoding import TextEncoding, encoder_inputs


class TokenClasses(Classifying):
    name = "token-classes"
    model_kind = Kind.TEXT_ENCODER
    columns = ("tokens", "tags")
    options = ("max_length", "classes")
    head_name = "TokenClassification"
    recipe = Recipe(batch_size=16, learning_rate=1e-3, epochs=4, fewest_steps=60)
    head_recipe = Recipe(batch_size=16, learning_rate=1e-2, epochs=5, fewest_steps=100)

    @functools.cached_property
    def _encoding(self) -> TextEncoding:
        return TextEncoding(self.source, self.settings.max_length)

    @classmethod
    def takes(cls, data: Data) -> bool:
        has_tags = "tags" in data.columns or "ner_tags" in data.columns
        return data.form == "table" and "tokens" in data.columns and has_tags

    def read_examples(self, data: Data) -> list[list[Labelled]]:
        key = "tags" if "tags" in data.columns else "ner_tags"

        def examples(record: Record) -> list[Labelled]:
            words, tags = _list_in(record, "tokens"), _list_in(record, key)
            if len(words) != len(tags):
                raise ValueError(f"it has {len(words)} tokens and {len(tags)} tags")
            if not all(isinstance(word, str) for word in words):
                raise ValueError("its tokens must be text")
            if not (pieces := self._pieces(words, [*map(as_label, tags)])):
                raise ValueError("the tokenizer makes no token of its words")
            return pieces

        groups = check_spellings(data.convert(("tokens", key), examples))
        self._counts = Counter(tag for group in groups for e in group for tag in e.labels if tag)
        return groups

    def stratum(self, group: list[Labelled]) -> Hashable:
        """The sentence's rarest tag."""
        tags = {tag for example in group for tag in example.labels if tag}
        return min(sorted(tags), key=self._counts.__getitem__)

    def head_options(self) -> dict[str, Any]:
        name, dims = self.source.main_output
        if len(dims) == 2:
            raise OptionError(
                "the model gives one result for a whole text. Start from its encoder alone, as "
                "Optimum exports it for feature-extraction."
            )
        # The generator would warn that the head scores each position, which is meant here.
        warnings.filterwarnings("ignore", "the new head scores each position")
        return {} if name == "logits" else {"head_input": name}

    def inputs(self, examples: Sequence[Labelled]) -> Batch:
        return encoder_inputs([example.content for example in examples])

    def labels(self, examples: Sequence[Labelled]) -> NDArray[np.int64]:
        rows = [np.array([*map(self.id_of, example.labels)], np.int32) for example in examples]
        return padded(rows, IGNORED)

    def length(self, example: Labelled) -> int:
        return len(example.content)

    def further_figures(
        self, expected: list[list[str]], found: list[list[str]]
    ) -> dict[str, float]:
        return {"F1": metrics.entity_f1(expected, found)} if "O" in self.classes else {}

    def answer(self, inputs: Sequence[str]) -> str:
        session, lines = Session(self.source.model), []
        for words in (re.findall(r"\w+|[^\w\s]", text) for text in inputs):
            tagged = []
            for piece in self._pieces(words, words):
                best = session.run(self.inputs([piece]))["logits"][0].argmax(1)
                tagged += [f"{w}/{self.own_classes[i]}" for w, i in zip(piece.labels, best) if w]
            lines.append(" ".join(tagged))
        return "\n".join(lines)

    def _pieces(self, words: Sequence[str], tags: Sequence[str]) -> list[Labelled]:
        """A word's first token has its tag. A long sentence is split between words."""
        encoding, tokenizer = self._encoding, self._encoding.tokenizer
        pieces: list[list[tuple[int, str | None]]] = [[]]
        for word, tag in zip(words, tags):
            # The space is that before a word in running text, which some vocabularies hold.
            tokens = tokenizer.encode(f" {word}")[: encoding.room]
            if len(pieces[-1]) + len(tokens) > encoding.room:
                pieces.append([])
            pieces[-1] += [(token, None if place else tag) for place, token in enumerate(tokens)]
        before, after = (None,) * len(tokenizer.start), (None,) * len(tokenizer.end)
        return [
            Labelled(
                encoding.framed([t for t, _ in piece]), (*before, *(t for _, t in piece), *after)
            )
            for piece in pieces
            if piece
        ]


def _list_in(record: Record, key: str) -> list[Any]:
    """A cell of CSV holds a list as JSON, or with spaces between its items."""
    value = record.get(key)
    if isinstance(value, str):
        if value.lstrip().startswith("['"):
            raise ValueError(f'its {key!r} are in single quotes. Write them as JSON: ["a", "b"]')
        value = parsed(value) if isinstance(parsed(value), list) else value.split()
    if not isinstance(value, list) or not value:
        raise ValueError(f"it needs {key!r} as a list that is not empty")
    return value
