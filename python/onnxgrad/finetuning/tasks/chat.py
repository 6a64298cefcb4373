"""A decoder learns conversations, completions or plain text."""

from collections.abc import Sequence
from typing import Any

from onnxgrad.errors import OptionError
from onnxgrad.finetuning import batches, metrics
from onnxgrad.finetuning.batches import IGNORED, Example
from onnxgrad.finetuning.conversations.records import FORMS, RecordEncoder
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.lengths import Lengths
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.saved_run import first_day
from onnxgrad.finetuning.serving import Writer, can_serve
from onnxgrad.finetuning.source import Kind, Source
from onnxgrad.finetuning.task import Measure, Task
from onnxgrad.finetuning.tokenizer import Tokenizer

_SAMPLES = 2
_SAMPLE_TOKENS = 32
_ANSWER_TOKENS = 256


class Chat(Task[Example]):
    name = "chat"
    model_kind = Kind.DECODER
    columns = ("messages", "prompt", "completion", "text", "conversations", "instruction", "output")
    options = ("max_length",)

    @classmethod
    def takes(cls, data: Data) -> bool:
        if data.form != "table" or {"chosen", "rejected"} <= set(data.columns):
            return False
        # Without columns, the first line is at fault, and reading tells how.
        return not data.columns or bool(set(cls.columns) & set(data.columns))

    @classmethod
    def describe_data(cls) -> str:
        return f"a table with {FORMS}, or in the layout of ShareGPT or Alpaca"

    @classmethod
    def answers_for(cls, source: Source) -> bool:
        return True

    def read(self, data: Data) -> list[list[Example]]:
        encoder = self.encoder(Tokenizer(self.source.folder))
        lengths = Lengths(encoder.limit)
        lines = data.table.convert(lambda record, line: lengths.fit(encoder.encode(record), line))
        lengths.report(data.table.label)
        return lines

    def digest(self, examples: Sequence[Example]) -> str:
        return batches.digest(examples)

    def artifact_options(self) -> dict[str, Any]:
        scores = ["logits"] if "logits" in self.source.outline.outputs else None
        return {"loss": "causal-lm", "loss_input_names": scores, "no_cache": True}

    def batch(self, examples: Sequence[Example]) -> Batch:
        return batches.as_batch(examples)

    def weight(self, example: Example) -> float:
        return example.learnt_count

    def length(self, example: Example) -> int:
        return len(example.tokens)

    def measure(self, folder: Source, examples: Sequence[Example]) -> Measure | None:
        if not can_serve(folder, self.settings.memory_budget):
            return None
        tokenizer, writer, rows = Tokenizer(folder.folder), Writer(folder), []
        for example in sorted(examples, key=self.length)[:_SAMPLES]:
            most = min(_SAMPLE_TOKENS, example.learnt_count)
            written = writer.write(example.prompt, tokenizer.stops.values(), most)
            expected = example.labels[example.labels != IGNORED][:most].tolist()
            given, decode = example.prompt, tokenizer.decode
            rows.append((decode(given), decode(expected), decode(written)))
        return Measure({}, metrics.samples(rows))

    def answer(self, inputs: Sequence[str]) -> str:
        tokenizer, writer, answers = Tokenizer(self.source.folder), Writer(self.source), []
        encoder = self.encoder(tokenizer)
        for prompt in map(encoder.prompt, inputs):
            if not 0 < len(prompt) < encoder.limit.context:
                raise OptionError("the input is empty, or longer than the model's context.")
            most = min(_ANSWER_TOKENS, encoder.limit.context - len(prompt))
            answers.append(tokenizer.decode(writer.write(prompt, tokenizer.stops.values(), most)))
        return "\n".join(answers)

    def encoder(self, tokenizer: Tokenizer) -> RecordEncoder:
        """It is not kept, since a large vocabulary takes hundreds of megabytes."""
        limit, day = (
            self.source.length_limit(self.settings.max_length),
            first_day(self.settings.output),
        )
        return RecordEncoder(tokenizer, limit, day, self.settings.ignore_keys)
