"""Turns text into tokens as the model's server does, and knows the tokens that stop the model."""

import functools
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from onnxgrad.errors import InvalidFileError, ModelError
from onnxgrad.finetuning.batches import Example
from onnxgrad.finetuning.source import read_json


class Tokenizer:
    """It asks the library for ids alone, since tokenizers 1.0 gives no offsets."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
        except Exception as error:  # The library raises nothing more specific.
            raise InvalidFileError(
                f"cannot read tokenizer.json in {str(folder)!r}: {error}. Copy it there from the "
                "model's page on the hub."
            ) from error
        self._tokenizer = tokenizer
        self.config = read_json(folder / "special_tokens_map.json")
        self.config |= read_json(folder / "tokenizer_config.json")
        self.special_tokens: dict[str, str] = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    def encode(self, text: str, adds_special_tokens: bool = False) -> list[int]:
        text.encode()  # Raises ValueError for half a surrogate pair, which JSON lets through.
        return list(self._tokenizer.encode(text, add_special_tokens=adds_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=True))

    def id_of(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def encode_completion(self, prompt: str, completion: str) -> Example:
        """The model learns the completion, and to stop after it."""
        stop_text, stop = next(iter(self.stops.items()))
        start_text = "".join(map(self._tokenizer.id_to_token, self.start))
        # The text may spell out the tokens that are added here anyway.
        text = (prompt + completion).removeprefix(start_text).removesuffix(stop_text)
        tokens = self.encode(text, adds_special_tokens=True)
        if tokens[-1:] != [stop]:
            tokens.append(stop)
        given = self.encode(prompt.removeprefix(start_text), adds_special_tokens=True)
        return Example.learnt_from(common_length(given, tokens[:-1]), tokens)

    @functools.cached_property
    def start(self) -> list[int]:
        """The tokens that the tokenizer puts before any text."""
        return self.encode("", True)[: common_length(self.encode("", True), self.encode("a", True))]

    @functools.cached_property
    def end(self) -> list[int]:
        """The tokens that the tokenizer puts after any text."""
        return self.encode("", True)[len(self.start) :]

    @functools.cached_property
    def stops(self) -> dict[str, int]:
        """The tokens at which a server ends the reply, by their text. The first ends a text."""
        ids = [self._tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))]
        served = [
            read_json(self.folder / "genai_config.json").get("model", {}),
            read_json(self.folder / "generation_config.json"),
            read_json(self.folder / "config.json"),
        ]
        for config in served:
            stated = config.get("eos_token_id")
            ids += stated if isinstance(stated, list) else [stated]
        known = [number for number in ids if isinstance(number, int) and number >= 0]
        stops = {text: i for i in known if (text := self._tokenizer.id_to_token(i))}
        if not stops:
            raise ModelError(
                'the model does not say which token ends a text. Set "eos_token" in its '
                "tokenizer_config.json."
            )
        return stops


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that both have."""
    pairs = enumerate(zip(first, second))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
