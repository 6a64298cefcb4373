"""Turns texts into the inputs of an encoder."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onnxgrad.errors import OptionError
from onnxgrad.finetuning.batches import Tokens, as_inputs
from onnxgrad.finetuning.source import Source, read_json
from onnxgrad.finetuning.tokenizer import Tokenizer

# These count their positions from the padding's index on, so two of their table are lost.
_POSITIONS_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")


class TextEncoding:
    def __init__(self, source: Source, max_length: int | None) -> None:
        self.tokenizer = Tokenizer(source.folder)
        lost = 2 if source.config.get("model_type") in _POSITIONS_FROM_TWO else 0
        limit = source.length_limit(None)
        context = limit.context - lost
        if max_length and max_length > context:
            raise OptionError(f"the model sees {context} tokens, so give --max-length {context}.")
        stated = [
            self.tokenizer.config.get("model_max_length"),
            read_json(source.folder / "sentence_bert_config.json").get("max_seq_length"),
        ]
        self.most_tokens = max_length or int(min(context, limit.tokens, *filter(None, stated)))
        # For the text itself, between the tokens that the tokenizer puts around it.
        self.room = self.most_tokens - len(self.tokenizer.start) - len(self.tokenizer.end)
        if self.room < 1:
            raise OptionError(f"--max-length {max_length} leaves no room for a text.")

    def encode(self, text: str) -> Tokens:
        """Cuts a long text as the model's servers do."""
        tokens = self.tokenizer.encode(text)
        if len(tokens) > self.room:
            warnings.warn(
                f"some texts have over {self.most_tokens} tokens, and the model sees only those.",
                stacklevel=1,
            )
        return self.framed(tokens[: self.room])

    def framed(self, tokens: Sequence[int]) -> Tokens:
        if not (framed := [*self.tokenizer.start, *tokens, *self.tokenizer.end]):
            raise ValueError("the tokenizer makes no token of its text")
        return np.array(framed, np.int32)


def encoder_inputs(rows: Sequence[Tokens]) -> dict[str, NDArray[np.int64]]:
    inputs = as_inputs(rows)
    zeros = np.zeros_like(inputs["input_ids"])
    return inputs | {"token_type_ids": zeros, "position_ids": zeros + np.arange(zeros.shape[1])}
