"""Turns the JSON object of one line into examples. Faults of the line raise ValueError."""

import datetime
import shlex
import warnings
from collections.abc import Collection
from typing import Any

from onnxgrad.errors import ModelError
from onnxgrad.finetuning.batches import Example
from onnxgrad.finetuning.conversations.chat_template import ChatTemplate, template_sources
from onnxgrad.finetuning.conversations.conversation import encode_conversation
from onnxgrad.finetuning.conversations.layouts import in_our_layout
from onnxgrad.finetuning.conversations.messages import read_messages, read_tools
from onnxgrad.finetuning.conversations.replies import ReplyFinder
from onnxgrad.finetuning.data import is_bookkeeping
from onnxgrad.finetuning.source import LengthLimit
from onnxgrad.finetuning.tokenizer import Tokenizer

FORMS = '"messages", "prompt" and "completion", or "text"'
_CHAT_KEYS = ("tools", "chat_template_kwargs")


class RecordEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: LengthLimit,
        today: datetime.date,
        ignored_keys: Collection[str] = (),
    ) -> None:
        """`today` is the date for templates that write one."""
        self.limit = limit
        self._tokenizer, self._today, self._ignored_keys = tokenizer, today, ignored_keys
        self._sources = template_sources(tokenizer)
        self._templates: dict[str, ChatTemplate] = {}

    def encode(self, given: dict[str, Any]) -> list[Example]:
        """An example may pass the limit, unless it is plain text."""
        record = in_our_layout(self._without_ignored(given), self.has_template)
        prompt, completion = record.get("prompt"), record.get("completion")
        if "messages" in record:
            _check_keys(record, "messages", *_CHAT_KEYS)
            return self._conversation(record["messages"], 0, record)
        if isinstance(prompt, list) and isinstance(completion, list):
            _check_keys(record, "prompt", "completion", *_CHAT_KEYS)
            return self._conversation(prompt + completion, len(prompt), record)
        if isinstance(prompt, str) and isinstance(completion, str):
            _check_keys(record, "prompt", "completion")
            if prompt and self._sources:
                warnings.warn(
                    '"prompt" and "completion" are taken as they stand, without the chat template. '
                    'If you will chat with the model, write the examples as "messages".',
                    stacklevel=1,
                )
            return [self._completion(prompt, completion)]
        if isinstance(record.get("text"), str):
            _check_keys(record, "text")
            return self._pieces(self._completion("", record["text"]))
        found = ", ".join(f"{key!r} ({type(value).__name__})" for key, value in given.items())
        raise ValueError(f"it has {found or 'no key'}, but needs {FORMS}, the last three as text")

    @property
    def has_template(self) -> bool:
        return bool(self._sources)

    def prompt(self, text: str) -> list[int]:
        """The tokens behind which a server lets the model answer a text."""
        if not self.has_template:
            return self._tokenizer.encode(text, adds_special_tokens=True)
        messages = [{"role": "user", "content": text}]
        return self._tokenizer.encode(self._template("default").render(messages, {}, True))

    def _without_ignored(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in fields.items() if v is not None and k not in self._ignored_keys}

    def _completion(self, prompt: str, completion: str) -> Example:
        if not completion.strip():
            raise ValueError("the text to learn is empty")
        return self._tokenizer.encode_completion(prompt, completion)

    def _pieces(self, text: Example) -> list[Example]:
        """Each piece of a long text begins with the start token and the last token before it."""
        start = self._tokenizer.start
        step = self.limit.tokens - len(start) - 1
        if len(text.tokens) <= self.limit.tokens or self.limit.cuts or step < 1:
            return [text]
        return [
            Example.learnt_from(len(start) + 1, start + text.tokens[i : i + step + 1].tolist())
            if i > len(start)
            else Example(text.tokens[: self.limit.tokens], text.labels[: self.limit.tokens])
            for i in range(len(start), len(text.tokens) - 1, step)
        ]

    def _conversation(self, given: Any, first_learnt: int, record: dict[str, Any]) -> list[Example]:
        tools, variables = read_tools(record.get("tools")), record.get("chat_template_kwargs", {})
        if not isinstance(variables, dict):
            raise ValueError('"chat_template_kwargs" must be an object')
        template = self._template(
            "tool_use" if tools and "tool_use" in self._sources else "default"
        )
        if isinstance(given, list):
            given = [self._without_ignored(m) if isinstance(m, dict) else m for m in given]
        messages = read_messages(given, lambda key: is_bookkeeping(key) or template.reads(key))
        finder = ReplyFinder(self._tokenizer, template, messages, {"tools": tools} | variables)
        return encode_conversation(finder, first_learnt, self.limit.tokens)

    def _template(self, name: str) -> ChatTemplate:
        if name not in self._sources:
            raise ModelError(
                'the model has no chat template, so it cannot take "messages". Give "prompt" and '
                '"completion" as strings, or put a chat_template.jinja into its folder.'
            )
        if name not in self._templates:
            special_tokens = self._tokenizer.special_tokens
            self._templates[name] = ChatTemplate(self._sources[name], special_tokens, self._today)
        return self._templates[name]


def _check_keys(record: dict[str, Any], *read: str) -> None:
    filled = [key for key, value in record.items() if value not in ("", [], {})]
    if unread := [key for key in filled if key not in read and not is_bookkeeping(key)]:
        raise ValueError(
            f"{', '.join(map(repr, unread))} beside {read[0]!r} would not be learnt. Put all that "
            f"matters into one of {FORMS}; or give --ignore-keys {shlex.join(unread)}"
        )
