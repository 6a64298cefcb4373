"""Turns texts and conversations into tokens as the model's server does, and marks the replies."""

import datetime
import functools
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from onnxgrad.errors import Error, InvalidFileError, ModelError
from onnxgrad.finetuning.source import read_json

IGNORED = -100
Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    labels: list[int]  # The token where it is to be learnt, else IGNORED.


class Tokenizer:
    """Its methods raise ValueError for an example that they cannot encode."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing more specific.
            raise InvalidFileError(
                f"cannot read tokenizer.json in {str(folder)!r}: {error}. Copy it there from the "
                "model's page on the hub."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = read_json(folder / "special_tokens_map.json")
        self._config |= read_json(folder / "tokenizer_config.json")
        self._special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        file = folder / "chat_template.jinja"
        text = file.read_text("utf-8-sig") if file.exists() else self._config.get("chat_template")
        if isinstance(text, list):
            text = next((entry["template"] for entry in text if entry["name"] == "default"), None)
        self._template_text: str | None = text

    def encode_text(self, prompt: str, completion: str) -> Example:
        """The model learns the completion, and to stop after it."""
        if prompt and self._template_text:
            warnings.warn(
                '"prompt" and "completion" are taken as they stand, without the chat template. If '
                'you will chat with the model, write the examples as "messages".',
                stacklevel=1,
            )
        example = self._encode(prompt + completion, [(len(prompt), len(prompt + completion))], True)
        end = self._end_of_text
        if example.tokens[-1:] == [end]:
            return Example(example.tokens, [*example.labels[:-1], end])
        return Example([*example.tokens, end], [*example.labels, end])

    def encode_chat(self, messages: Sequence[Message], first_learnt: int, tools: Any) -> Example:
        """The model learns the assistant's messages from `first_learnt` on, with their ends."""
        text = self._render(messages, tools, asks_for_reply=False)
        replies = [
            self._find_reply(text, messages[: index + 1], tools, index == len(messages) - 1)
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
            and index >= first_learnt
            and message.get("weight") != 0
        ]
        if not replies:
            raise ValueError('it has no message with the role "assistant", so nothing to learn')
        # A template writes its own special tokens.
        return self._encode(text, replies, adds_special_tokens=False)

    def _find_reply(
        self, text: str, messages: Sequence[Message], tools: Any, is_last: bool
    ) -> tuple[int, int]:
        """Where the last of `messages` stands in the whole conversation's text."""
        prompt = self._render(messages[:-1], tools, asks_for_reply=True)
        upto = text if is_last else self._render(messages, tools, asks_for_reply=False)
        if text.startswith(upto) and upto.startswith(prompt):
            return len(prompt), len(upto.rstrip())
        # Some templates write a turn differently once another follows, as by leaving out thoughts.
        content = (messages[-1].get("content") or "").strip()
        known = next((i for i, (a, b) in enumerate(zip(text, prompt)) if a != b), len(prompt))
        start = text.find(content, known) if content else -1
        if start < 0:
            raise ValueError(
                f"the chat template rewrites message {len(messages)}, so the reply cannot be told "
                'from the prompt. Give that turn a line of its own, with "prompt" and "completion"'
            )
        end = start + len(content)
        ends = self._tokenizer.get_added_tokens_decoder().values()
        closing = [len(token.content) for token in ends if text.startswith(token.content, end)]
        return start, end + max(closing, default=0)

    def _encode(
        self, text: str, spans: list[tuple[int, int]], adds_special_tokens: bool
    ) -> Example:
        text.encode()  # Raises for half a surrogate pair, which JSON lets through.
        encoding = self._tokenizer.encode(text, add_special_tokens=adds_special_tokens)
        # A token that reaches into a span belongs to it, as a word does with the space before it.
        labels = [
            token if any(start < last <= end for start, end in spans) else IGNORED
            for token, (_, last) in zip(encoding.ids, encoding.offsets, strict=True)
        ]
        return Example(encoding.ids, labels)

    @functools.cached_property
    def _end_of_text(self) -> int:
        found = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        if found is None:
            found = read_json(self._folder / "config.json").get("eos_token_id")
        if found is None:
            raise ModelError(
                'the model does not say which token ends a text. Set "eos_token" in its '
                "tokenizer_config.json."
            )
        return int(found[0] if isinstance(found, list) else found)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if not self._template_text:
            raise ModelError(
                'the model has no chat template, so it cannot take "messages". Give "prompt" and '
                '"completion" as strings, or put a chat_template.jinja into its folder.'
            )
        # The template is a stranger's code.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.date.today().strftime}
        return sandbox.from_string(self._template_text, self._special | helpers)

    def _render(self, messages: Sequence[Message], tools: Any, asks_for_reply: bool) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, add_generation_prompt=asks_for_reply
            )
        except Error:
            raise
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template fails on it: {error}") from error


class _Generation(jinja2.ext.Extension):
    """Some templates mark the replies with {% generation %}, which changes nothing in the text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
