"""A decoder learns to prefer one reply to another, by direct preference optimization (DPO)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from onnxgrad.api import Module
from onnxgrad.finetuning import loop
from onnxgrad.finetuning.batches import IGNORED, Example, as_batch
from onnxgrad.finetuning.conversations.messages import parsed
from onnxgrad.finetuning.conversations.records import RecordEncoder
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.lengths import Lengths
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.saved_run import SavedRun
from onnxgrad.finetuning.serving import Writer, can_serve, log_softmax
from onnxgrad.finetuning.source import Kind, Source
from onnxgrad.finetuning.tables import Record
from onnxgrad.finetuning.task import Measure, Recipe, Task
from onnxgrad.finetuning.tasks.chat import Chat
from onnxgrad.finetuning.tokenizer import Tokenizer, common_length

_REPLIES = ("chosen", "rejected")
_RATINGS = [f"{reply}_{what}" for reply in _REPLIES for what in ("score", "rating", "model")]
_RATINGS += [f"score_{reply}" for reply in _REPLIES]


@dataclass(eq=False, slots=True)
class Pair:
    chosen: Example
    rejected: Example
    # How much likelier the untrained model finds the chosen reply, as a logarithm.
    reference_margin: float = field(default=0, compare=False)


class Preferences(Task[Pair]):
    name = "preferences"
    model_kind = Kind.DECODER
    columns = ("prompt", *_REPLIES)
    options = ("max_length", "beta")
    recipe = Recipe(learning_rate=1e-4)

    @classmethod
    def takes(cls, data: Data) -> bool:
        return data.form == "table" and set(_REPLIES) <= set(data.columns)

    def read(self, data: Data) -> list[list[Pair]]:
        encoder = Chat(self.source, self.settings).encoder(Tokenizer(self.source.folder))
        lengths = Lengths(encoder.limit)

        def pair(record: Record, line: int) -> list[Pair]:
            chosen, rejected = (lengths.fit([e], line)[0] for e in _examples(record, encoder))
            if np.array_equal(chosen.tokens, rejected.tokens):
                raise ValueError("its two replies are the same, as far as the model sees them")
            return [Pair(chosen, rejected)]

        pairs = data.table.convert(pair)
        lengths.report(data.table.label)
        return pairs

    def artifact_options(self) -> dict[str, Any]:
        options = Chat(self.source, self.settings).artifact_options()
        return options | {"loss": "dpo", "beta": self.settings.beta or 0.1}

    def batch(self, examples: Sequence[Pair]) -> Batch:
        rows = as_batch([row for pair in examples for row in (pair.chosen, pair.rejected)])
        margins = np.array([pair.reference_margin for pair in examples], np.float32)
        return {**rows, "reference_margins": margins}

    def length(self, example: Pair) -> int:
        return 2 * max(len(example.chosen.tokens), len(example.rejected.tokens))

    def prepare(self, run: SavedRun, module: Module, passes: Sequence[Sequence[Pair]]) -> None:
        """Computes the reference once. The checkpoint keeps it, for a run that resumes."""
        pairs = [pair for part in passes for pair in part]
        note, digest = run.note("reference"), self.digest(pairs)
        if note.get("examples") != digest:
            with run.untrained():
                batches = (self.as_pass(part).batch for part in tqdm(passes, "reference"))
                margins = [loop.run(module.eval(), batch)[1] for batch in batches]
            note = {"examples": digest, "margins": np.concatenate(margins).tolist()}
            run.set_note("reference", note)
        for pair, margin in zip(pairs, note["margins"], strict=True):
            pair.reference_margin = margin

    def measure(self, folder: Source, examples: Sequence[Pair]) -> Measure | None:
        if not can_serve(folder, self.settings.memory_budget):
            return None
        writer = Writer(folder)

        def likelihood(example: Example) -> float:
            labels = example.labels[1:]
            scores = writer.scores(example.tokens.tolist())[:-1][labels != IGNORED]
            return float(
                log_softmax(scores)[np.arange(len(scores)), labels[labels != IGNORED]].sum()
            )

        hits = [likelihood(pair.chosen) > likelihood(pair.rejected) for pair in examples]
        details = f"the share of {len(hits)} pairs whose chosen reply is the likelier"
        return Measure({"preferred": float(np.mean(hits))}, details)

    def answer(self, inputs: Sequence[str]) -> str:
        return Chat(self.source, self.settings).answer(inputs)


def _examples(record: Record, encoder: RecordEncoder) -> list[Example]:
    """The chosen and the rejected reply, each behind the prompt."""
    prompt, replies = _messages_or_text(record.get("prompt")), []
    for key in _REPLIES:
        if not (reply := _messages_or_text(record.get(key))):
            raise ValueError(f"its {key!r} is missing or empty")
        replies.append(reply)
    rest = {k: v for k, v in record.items() if k not in ("prompt", *_REPLIES, *_RATINGS)}
    if all(isinstance(reply, list) for reply in replies):
        # The replies may repeat the conversation before them.
        if shared := common_length(replies[0][:-1], replies[1][:-1]):
            if isinstance(prompt, list) and prompt != replies[0][:shared]:
                raise ValueError("its replies begin with other messages than its prompt")
            prompt, replies = replies[0][:shared], [reply[shared:] for reply in replies]
            rest.pop("messages", None)  # UltraFeedback repeats the chosen conversation there.
        elif isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, list):
        replies = [[{"role": "assistant", "content": reply}] for reply in replies]
    if prompt is None:
        raise ValueError("it needs a 'prompt'")
    examples = [encoder.encode(rest | {"prompt": prompt, "completion": r}) for r in replies]
    if any(len(parts) > 1 for parts in examples):
        raise ValueError("the chat template rewrites a reply's earlier turns. Give one turn each")
    return [parts[0] for parts in examples]


def _messages_or_text(value: Any) -> Any:
    """A cell of CSV holds messages as JSON text."""
    found = parsed(value)
    are_messages = isinstance(found, list) and all(isinstance(m, dict) for m in found) and found
    return found if are_messages else value
