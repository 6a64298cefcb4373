"""What the tasks of an encoder with its decoders share. The decoder learns to write a text."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxgrad.errors import ModelError
from onnxgrad.finetuning import metrics
from onnxgrad.finetuning.batches import IGNORED, Example, as_batch
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.serving import Arrays, Writer
from onnxgrad.finetuning.source import Source, read_json
from onnxgrad.finetuning.task import Measure, Task
from onnxgrad.finetuning.tokenizer import Tokenizer

_MOST_MEASURED = 50


@dataclass(frozen=True, eq=False, slots=True)
class Transduction:
    given: Any  # Tokens, or a clip.
    written: Example  # The decoder's tokens.
    title: str = field(compare=False)  # Stands for `given` among the sample answers.


class Transducing(Task[Transduction]):
    @abstractmethod
    def encoder_inputs(self, given: Sequence[Any]) -> Batch: ...

    @abstractmethod
    def prompt(self, writer: Writer, context: Arrays) -> list[int]:
        """The decoder's first tokens, for what the encoder has made of an input."""

    @abstractmethod
    def figures(self, expected: list[str], written: list[str]) -> dict[str, float]: ...

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source.folder)

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.source.config | read_json(self.source.folder / "generation_config.json")

    @functools.cached_property
    def first_token(self) -> int:
        if (token := self.generation_config.get("decoder_start_token_id")) is None:
            raise ModelError('the model\'s config.json lacks the "decoder_start_token_id".')
        return int(token)

    @property
    def most_written(self) -> int:
        limit = self.source.length_limit(None).tokens
        return int(self.source.config.get("max_target_positions") or limit)

    @classmethod
    def answers_for(cls, source: Source) -> bool:
        return True

    def as_written(self, prompt: list[int], tokens: list[int]) -> Example:
        """The decoder learns all but its first token, and to stop."""
        stops = list(self.tokenizer.stops.values())
        whole = [*prompt, *tokens, *([] if set(tokens[-1:]) & set(stops) else stops[:1])]
        if len(whole) > self.most_written:
            raise ValueError(
                f"its text has {len(whole)} tokens, and the limit is {self.most_written}. Split it"
            )
        return Example.learnt_from(1, whole)

    def artifact_options(self) -> dict[str, Any]:
        return {"loss": "causal-lm", "loss_input_names": ["logits"], "no_cache": True}

    def batch(self, examples: Sequence[Transduction]) -> Batch:
        written = as_batch([example.written for example in examples])
        return {
            **self.encoder_inputs([example.given for example in examples]),
            "decoder_input_ids": written["input_ids"],
            "decoder_attention_mask": written["attention_mask"],
            "labels": written["labels"],
        }

    def weight(self, example: Transduction) -> float:
        return example.written.learnt_count

    def measure(self, folder: Source, examples: Sequence[Transduction]) -> Measure:
        examples = examples[:_MOST_MEASURED]
        most = 2 * max(len(example.written.tokens) for example in examples)
        written = self.write(folder, [example.given for example in examples], most)
        labels = (example.written.labels for example in examples)
        expected = [self.tokenizer.decode(row[row != IGNORED].tolist()).strip() for row in labels]
        details = metrics.samples(zip((example.title for example in examples), expected, written))
        return Measure(self.figures(expected, written), details)

    def write(self, folder: Source, inputs: Iterable[Any], most: int = 256) -> list[str]:
        writer, texts = Writer(folder), []
        for given in inputs:
            context = writer.encode(self.encoder_inputs([given]))
            prompt = self.prompt(writer, context)
            room = min(most, self.most_written - len(prompt))
            tokens = writer.write(prompt, self.tokenizer.stops.values(), room, context)
            texts.append(self.tokenizer.decode(tokens).strip())
        return texts
