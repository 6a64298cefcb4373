"""Checks a conversation as users write it, and gives it one form. Faults raise ValueError."""

import json
from collections.abc import Callable, Iterator
from typing import Any

Message = dict[str, Any]

# Each family of templates reads an assistant's thoughts under one of these keys.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "weight", *REASONING_KEYS)


def read_messages(messages: Any, is_allowed: Callable[[str], bool]) -> list[Message]:
    """Each has a "content" that is text, and may have "reasoning" and "tool_calls".

    `is_allowed` tells which further keys a message may have.
    """
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list')
    checked = []
    for number, message in enumerate(messages, 1):
        try:
            checked.append(_message(message, is_allowed))
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from error
    return checked


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = parsed(tools or None)
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError('"tools" must be a list of objects, or such a list as JSON text')
    return tools or None


def texts_in(value: Any) -> Iterator[str]:
    """The keys and the strings of a JSON value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from texts_in(part)


def _message(given: Any, is_allowed: Callable[[str], bool]) -> Message:
    role = given.get("role") if isinstance(given, dict) else None
    if role not in _ROLES:
        found = "" if role is None else f", not {role!r}"
        raise ValueError(f'needs a "role", one of {", ".join(_ROLES)}{found}')
    # Logs and tables write null or an empty list for a field that a message lacks.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if unknown := [key for key in message if key not in _KEYS and not is_allowed(key)]:
        raise ValueError(
            f"has the key {unknown[0]!r}, which the chat template does not read. Move its text "
            f'into "content" or "tool_calls", or give --ignore-keys {unknown[0]}'
        )
    if message.get("weight", 1) not in (0, 1):
        raise ValueError('needs a "weight" of 0 or 1')
    thoughts = [text for key in REASONING_KEYS if (text := message.pop(key, ""))]
    if any(not isinstance(text, str) or text != thoughts[0] for text in thoughts):
        raise ValueError(f"needs one text under {' or '.join(map(repr, REASONING_KEYS))}")
    if thoughts:
        message["reasoning"] = thoughts[0]
    if calls := parsed(message.pop("tool_calls", None)):
        if not isinstance(calls, list):
            raise ValueError('needs "tool_calls" as a list')
        message["tool_calls"] = [_call(call) for call in calls]
    if (calls or thoughts) and message["role"] != "assistant":
        raise ValueError('has tool calls or reasoning, so it needs the "role" assistant')
    return message | {"content": _content(message.get("content", "" if calls else None))}


def _content(content: Any) -> str:
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError('needs a "content" that is text')
    return content


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('needs each tool call as {"function": {"name": ..., "arguments": ...}}')
    known = ("id", "index", "type", "function", "name", "arguments")
    if unknown := [k for k, value in (call | function).items() if value and k not in known]:
        raise ValueError(f'has a tool call with the key {unknown[0]!r}. Use "arguments"')
    arguments = parsed(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise ValueError('needs a tool call\'s "arguments" as an object, or as one in JSON text')
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments}
    return identity | {"type": "function", "function": function}


def parsed(value: Any) -> Any:
    """OpenAI's files and TRL's data sets hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except json.JSONDecodeError:
        return value
