"""Turns the layouts of ShareGPT and Alpaca into ours. Faults of a line raise ValueError."""

from typing import Any

from onnxgrad.finetuning.conversations.messages import Message, parsed
from onnxgrad.finetuning.data import text_in
from onnxgrad.finetuning.tables import Record

_ROLE_OF_SPEAKER = {"human": "user", "gpt": "assistant", "observation": "tool"}


def in_our_layout(record: Record, has_template: bool) -> Record:
    """Keys that a layout does not know stay, so that they are refused."""
    rest = dict(record)
    if "messages" in rest:
        return rest | {"messages": parsed(rest["messages"])}
    if "conversations" in rest:
        turns = parsed(rest.pop("conversations"))
        if not isinstance(turns, list):
            raise ValueError('"conversations" must be a list')
        return {"messages": [*_system_message(rest), *map(_as_message, turns)]} | rest
    if "instruction" not in rest:
        return rest
    question, answer = text_in(rest, "instruction"), text_in(rest, "output")
    if rest.get("input", "") != "":
        question += "\n\n" + text_in(rest, "input")
    # Alpaca's own file repeats each example under "text", in a prompt of its own.
    repeats = ["text"] if answer.strip() in str(rest.get("text", "")) else []
    for key in ("instruction", "input", "output", *repeats):
        rest.pop(key, None)
    if not has_template:
        return {"prompt": question + "\n\n", "completion": answer} | _checked_rest(rest)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": [*_system_message(rest), *turns]} | rest


def _checked_rest(rest: Record) -> Record:
    if clashing := [key for key in ("prompt", "completion") if key in rest]:
        raise ValueError(f"it has {clashing[0]!r} beside 'instruction'. Leave one of them out")
    return rest


def _system_message(record: Record) -> list[Message]:
    """Takes it out of the record."""
    content = record.pop("system", "")
    return [{"role": "system", "content": content}] if content else []


def _as_message(turn: Any) -> Any:
    if not isinstance(turn, dict) or "from" not in turn:
        return turn
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    speaker = str(turn["from"])
    return rest | {"role": _ROLE_OF_SPEAKER.get(speaker, speaker), "content": turn.get("value")}
