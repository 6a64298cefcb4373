"""Turns a conversation into examples, in which each reply follows the prompt that a server makes.

Usually one example holds all replies. Where the template writes a turn differently once another
follows, as by dropping its thoughts, that turn needs an example of its own.
"""

import itertools

import numpy as np

from onnxgrad.finetuning.batches import IGNORED, Example
from onnxgrad.finetuning.conversations.replies import Reply, ReplyFinder

# Rendering all that precedes a reply, for each reply, costs the square of their number.
MOST_FULL_RENDERINGS = 100


def encode_conversation(finder: ReplyFinder, first_learnt: int, max_length: int) -> list[Example]:
    """The assistant's messages from `first_learnt` on are learnt, as far as `max_length` reaches.

    A longer conversation gives an example that is longer, for the caller to cut or refuse.
    """
    messages = finder.messages
    learnt = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index >= first_learnt and message.get("weight") != 0
    ]
    if not learnt:
        raise ValueError('it has no message with the role "assistant" that is to be learnt')
    # A template that closes no turn leaves no place for the last reply's stop token.
    tokens = [*finder.whole(), next(iter(finder.tokenizer.stops.values()))]
    whole = Example.learnt_from(len(tokens), tokens)
    excerpts = _Excerpts(finder, whole)
    apart: list[Example] = []
    full_renderings = 0
    start = None  # Of the previous reply, if `whole` holds it.
    for previous, index in zip([0, *learnt], learnt):
        if start is not None:
            start = excerpts.label(previous, start, index)
        if start is None:
            if (full_renderings := full_renderings + 1) > MOST_FULL_RENDERINGS:
                raise ValueError(
                    f"it has over {MOST_FULL_RENDERINGS} replies, and the chat template rewrites "
                    "earlier turns, so each needs an example of its own. Split the conversation"
                )
            reply = finder.reply(range(index + 1), previous)
            if _label(whole, reply):
                start = reply.start
            else:
                apart = _with_own_example(apart, reply)
        if (len(apart[-1].tokens) if start is None else start) > max_length:
            break
    if whole.labels[-1] == IGNORED:
        whole = Example(whole.tokens[:-1], whole.labels[:-1])
    return [*apart, whole] if whole.learnt_count or index != learnt[-1] else apart


class _Excerpts:
    """Finds a reply in the whole conversation from the few messages since the previous reply."""

    def __init__(self, finder: ReplyFinder, whole: Example) -> None:
        self._finder, self._whole = finder, whole
        roles = [message["role"] for message in finder.messages]
        self._head = next(i for i, role in enumerate(roles) if role not in ("system", "developer"))
        questions = (index if role == "user" else -1 for index, role in enumerate(roles))
        self._last_question = list(itertools.accumulate(questions, max))

    def label(self, previous: int, previous_start: int, index: int) -> int | None:
        """Returns the reply's start, or None if the excerpt reads otherwise than the whole."""
        question = self._last_question[previous]
        context = [*range(self._head), *[question] * (question >= 0)]
        try:
            known = self._finder.prompt(context)
            reply = self._finder.reply([*context, *range(previous, index + 1)], previous)
        except ValueError:  # If the line is at fault, the full rendering tells.
            return None
        if reply.tokens[: len(known)] != known:
            return None
        added = Reply(reply.tokens[len(known) :], reply.start - len(known))
        rest = Example(self._whole.tokens[previous_start:], self._whole.labels[previous_start:])
        return previous_start + added.start if _label(rest, added) else None


def _label(example: Example, reply: Reply) -> bool:
    """Learns the reply within `example`, if that begins with the same tokens.

    The last token may differ: the model is taught to stop, whatever the template writes there.
    """
    end = len(reply.tokens)
    if end > len(example.tokens) or not np.array_equal(
        example.tokens[: end - 1], reply.tokens[:-1]
    ):
        return False
    if (example.labels[reply.start : end] != IGNORED).any():
        return False
    example.labels[reply.start : end] = reply.tokens[reply.start :]
    return True


def _with_own_example(examples: list[Example], reply: Reply) -> list[Example]:
    """The reply's example takes in the last of `examples`, if it continues that one."""
    own = Example.learnt_from(reply.start, reply.tokens)
    for last in examples[-1:]:
        end = len(last.tokens)
        if end <= reply.start and np.array_equal(own.tokens[: end - 1], last.tokens[:-1]):
            own.labels[:end] = last.labels
            return [*examples[:-1], own]
    return [*examples, own]
