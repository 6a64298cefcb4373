"""Renders messages with a model's chat template, as transformers does."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from onnxgrad.errors import ModelError
from onnxgrad.finetuning.conversations.messages import REASONING_KEYS, Message
from onnxgrad.finetuning.tokenizer import Tokenizer

_PROBE_CALL = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"probe_key": "probe_value"}},
}


class ChatTemplate:
    """Takes messages in the form of `read_messages`, and hands them on as the template wants."""

    def __init__(self, source: str, special_tokens: dict[str, str], today: datetime.date) -> None:
        self._source = source
        # The template is a stranger's code.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": today.strftime}
        try:
            self._template = sandbox.from_string(source, special_tokens | helpers)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"line {error.lineno} of the model's chat template is damaged: {error.message} "
                "Download the model again."
            ) from error
        self._wants_parts = self._wants_arguments_as_text = False
        self._find_dialect()

    def reads(self, key: str) -> bool:
        """Whether the template looks for such a key in a message."""
        name = re.escape(key)
        return bool(re.search(rf"""\w\.{name}\b(?!\()|(\[|get\()['"]{name}['"]""", self._source))

    def render(
        self, messages: Sequence[Message], variables: dict[str, Any], asks_for_reply: bool
    ) -> str:
        """Raises ValueError if the template fails on the messages."""
        try:
            return self._template.render(
                {"tools": None, "documents": None} | variables,
                messages=[self._adapted(message) for message in messages],
                add_generation_prompt=asks_for_reply,
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template fails on it: {error}") from error

    def between_turns(self, after_call: bool) -> str:
        """What the template writes from the end of a reply to the next question or tool result."""
        reply: Message = {"role": "assistant", "content": "probe_value"}
        following = {"role": "user", "content": "probe_next"}
        if after_call:
            reply |= {"content": "", "tool_calls": [_PROBE_CALL]}
            following |= {"role": "tool", "tool_call_id": "probe0001", "name": "probe_tool"}
        return self._probe(reply, following).partition("probe_next")[0].rpartition("probe_value")[2]

    def _find_dialect(self) -> None:
        """Templates for pictures read only lists of parts, and some paste arguments as text."""
        if "probe_question" not in self._probe():
            self._wants_parts = True
            self._wants_parts = "probe_question" in self._probe()
        call = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
        as_object = self._probe(call)
        if "probe_value" not in as_object or "{'probe_key'" in as_object:
            self._wants_arguments_as_text = True
            self._wants_arguments_as_text = '{"probe_key": "probe_value"}' in self._probe(call)

    def _probe(self, *later_messages: Message) -> str:
        question = {"role": "user", "content": "probe_question"}
        try:
            return self.render([question, *later_messages], {}, asks_for_reply=False)
        except ValueError:
            return ""

    def _adapted(self, message: Message) -> Message:
        adapted = dict(message)
        if "reasoning" in message:
            adapted |= dict.fromkeys(REASONING_KEYS, message["reasoning"])
        if self._wants_parts:
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        if self._wants_arguments_as_text and "tool_calls" in message:
            adapted["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return adapted


def template_sources(tokenizer: Tokenizer) -> dict[str, str]:
    """By their names, such as "default" and "tool_use". Files win over tokenizer_config.json."""
    folder = tokenizer.folder
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    stated = tokenizer.config.get("chat_template") or {}
    if isinstance(stated, list):
        stated = {entry["name"]: entry["template"] for entry in stated}
    sources: dict[str, str] = {"default": stated} if isinstance(stated, str) else stated
    return sources | {name: path.read_text("utf-8-sig") for name, path in files.items()}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": _to_json(function["arguments"])}}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(jinja2.ext.Extension):
    """Some templates mark the replies with {% generation %}, which changes nothing in the text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
