"""Finds what a model must write for one reply, and refuses what the chat template would lose.

A chat template is a program that may move, rewrite or drop any part of a conversation. To see
what became of a field, the conversation is rendered again with a mark in the field's place.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxgrad.finetuning.conversations.chat_template import ChatTemplate
from onnxgrad.finetuning.conversations.messages import Message, texts_in
from onnxgrad.finetuning.tokenizer import Tokenizer, common_length

_END_OF_QUESTION = "mark0end"
_OTHER_TEMPLATE = "or put a chat_template.jinja that writes it into the model's folder"


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # The prompt, the reply, and a token that stops the model.
    start: int  # The prompt's length.


@dataclass(frozen=True)
class ReplyFinder:
    """Its methods take the indices of the messages to render, and raise ValueError to refuse."""

    tokenizer: Tokenizer
    template: ChatTemplate
    messages: Sequence[Message]
    variables: dict[str, Any]  # For the template, such as "tools".

    def whole(self) -> list[int]:
        return self.tokenizer.encode(self.template.render(self.messages, self.variables, False))

    def prompt(self, indices: Sequence[int]) -> list[int]:
        return self.tokenizer.encode(self._render([self.messages[i] for i in indices], True))

    def reply(self, indices: Sequence[int], first_unchecked: int) -> Reply:
        """The last of the messages, behind the prompt that a server makes of the others."""
        *earlier, message = (self.messages[index] for index in indices)
        number = indices[-1] + 1
        if not message["content"].strip() and "tool_calls" not in message:
            raise ValueError(f'message {number} is empty. Fill it in, or give it "weight": 0')
        self._check_marks(indices, first_unchecked)
        prompt, text = self._split(earlier, message, number)
        text, stop = self._until_stop(text, message, number)
        tokens = self.tokenizer.encode(prompt + text)
        if not tokens or tokens[-1] != stop:
            tokens.append(stop)
        # A token that reaches into the reply belongs to it, as a word does with its space.
        return Reply(tokens, common_length(self.tokenizer.encode(prompt), tokens[:-1]))

    def _render(self, messages: Sequence[Message], asks_for_reply: bool) -> str:
        return self.template.render(messages, self.variables, asks_for_reply)

    def _split(self, earlier: list[Message], message: Message, number: int) -> tuple[str, str]:
        """The prompt, and the text that the reply adds to it."""
        prompt, answered = self._render(earlier, True), self._render([*earlier, message], False)
        if answered.startswith(prompt):
            return prompt, answered[len(prompt) :]
        # The template rewrites the prompt once it is answered, as Mistral's drop the system
        # message. So only what follows the question is compared.
        marked = [*earlier[:-1], *(m | {"content": _END_OF_QUESTION} for m in earlier[-1:])]
        opening = self._render(marked, True).rpartition(_END_OF_QUESTION)[2]
        _, mark, turn = self._render([*marked, message], False).rpartition(_END_OF_QUESTION)
        if not (mark and prompt.endswith(opening) and answered.endswith(turn)):
            raise ValueError(
                f"the chat template rewrites message {number}, so the reply cannot be told from "
                'the prompt. Write the line with "prompt" and "completion" as text'
            )
        shared = common_length(opening, turn)
        # Two different tags may begin alike.
        if shared < len(opening) and (tag := re.search(r"<[^<>\s]*\Z", opening[:shared])):
            shared = tag.start()
        if _is_closed_thought(opening[shared:]) and "reasoning" not in message:
            return prompt, turn[shared:]
        return prompt[: len(prompt) - len(opening) + shared], turn[shared:]

    def _until_stop(self, text: str, message: Message, number: int) -> tuple[str, int]:
        """The reply's text as far as the model gets to write, and the token that stops it."""
        stops = self.tokenizer.stops
        any_stop = re.compile("|".join(map(re.escape, stops)))
        if found := any_stop.search(text):
            written, stop = text[: found.end()], stops[found[0]]
        else:  # Such as GLM, which stops by opening the next turn.
            found = any_stop.search(self.template.between_turns("tool_calls" in message))
            written, stop = text.rstrip(), stops[found[0]] if found else next(iter(stops.values()))
        for field, value in _learnt_fields(message):
            if not _has_words(text, value):
                raise ValueError(
                    f"the chat template leaves out a part of the {field} of message {number}. "
                    f"Remove that part, {_OTHER_TEMPLATE}"
                )
            if not _has_words(written, value):
                raise ValueError(
                    f"the model would stop at {found and found[0]} before it has written the "
                    f"{field} of message {number}. Remove that token, or split the message"
                )
        return written, stop

    def _check_marks(self, indices: Sequence[int], first_unchecked: int) -> None:
        marks: list[dict[str, str]] = [{} for _ in indices]
        marked = [_marked(self.messages[i], i + 1, found) for i, found in zip(indices, marks)]
        prompt = self._render(marked[:-1], True)
        expected = [
            (mark, field, prompt)
            for index, found in zip(indices[:-1], marks)
            for mark, field in found.items()
            if index >= first_unchecked and not _is_history(self.messages[index], field)
        ]
        answered = self._render(marked, False)
        expected += [(mark, field, answered) for mark, field in marks[-1].items()]
        for mark, field, text in expected:
            if mark not in text:
                raise ValueError(
                    f"the chat template leaves out the {field}. Remove it, {_OTHER_TEMPLATE}"
                )
        has_tools = first_unchecked == 0 and self.variables.get("tools")
        if has_tools and prompt == self._without_tools(marked[:-1]):
            raise ValueError(
                'the chat template leaves out "tools". Describe them in a message and give '
                f"--ignore-keys tools, {_OTHER_TEMPLATE}"
            )

    def _without_tools(self, messages: Sequence[Message]) -> str | None:
        try:
            return self.template.render(messages, self.variables | {"tools": None}, True)
        except ValueError:  # A template for tools may insist on them.
            return None


def _marked(message: Message, number: int, marks: dict[str, str]) -> Message:
    """The message with a mark for each field. `marks` receives the fields' names."""

    def mark(field: str) -> str:
        text = f"mark{number}x{len(marks)}x"
        marks[text] = f"{field} of message {number} ({message['role']})"
        return text

    marked = message | {k: mark(k) for k in ("content", "reasoning") if message.get(k, "").strip()}
    if "tool_calls" in message:
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": mark(f"tool call {place}")}}
            for place, call in enumerate(message["tool_calls"], 1)
        ]
    return marked


def _is_history(message: Message, field: str) -> bool:
    """Templates drop earlier thoughts, and words beside earlier calls, for servers too."""
    return field.startswith("reasoning") or field.startswith("content") and "tool_calls" in message


def _is_closed_thought(opening: str) -> bool:
    """Whether a prompt ends with an empty block of thoughts, which the reply is to follow."""
    return bool(re.search(r"(</\w+>|<\w+\|>)\s*\Z", opening))


def _learnt_fields(message: Message) -> Iterator[tuple[str, str]]:
    # The prompt may hold the tag that opens the thoughts.
    yield "content", re.sub("</?think>", " ", message["content"])
    yield "reasoning", message.get("reasoning", "")
    for place, call in enumerate(message.get("tool_calls", ()), 1):
        for text in (call["function"]["name"], *texts_in(call["function"]["arguments"])):
            yield f"tool call {place}", text


def _has_words(text: str, field: str) -> bool:
    """Whether the field's words come in order. Templates trim and escape what lies between."""
    position = 0
    for word in re.findall(r"\w+", field):
        if (position := text.find(word, position)) < 0:
            return False
        position += len(word)
    return True
