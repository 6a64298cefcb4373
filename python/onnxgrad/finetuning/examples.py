"""Reads a file of examples, and deals them into batches."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgrad.errors import Error, FileAccessError, InvalidFileError
from onnxgrad.finetuning.tokenizer import IGNORED, Example, Message, Tokenizer

_FORMS = '"messages", "prompt" and "completion", or "text"'
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_FAULTS = 10


def read_examples(path: Path, tokenizer: Tokenizer, max_length: int) -> list[Example]:
    label = repr(str(path))
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidFileError(f"{label}, line {number}: no UTF-8. Save the file so.") from error
    except OSError as error:
        raise FileAccessError(f"cannot read {label}: {error.strerror}") from error
    examples, cut = [], []
    faults: list[str] = []
    for number, line in enumerate(lines, 1):
        # Where files were joined, any line may start with a byte-order mark.
        if not (line := line.removeprefix("\ufeff").strip()) or len(faults) == _MOST_FAULTS:
            continue
        try:
            example = _encode(_parse(line), tokenizer)
            examples.append(_shortened(example, max_length))
        except Error:
            raise
        except (ValueError, RecursionError) as error:
            faults.append(f"{label}, line {number}: {error}.")
        else:
            cut += [number] * (len(example.tokens) > max_length)
    if faults or not examples:
        raise InvalidFileError("\n".join(faults) or f"{label} is empty. Each line needs {_FORMS}.")
    if cut:
        warnings.warn(
            f"{len(cut)} of the examples in {label}, first that of line {cut[0]}, are cut after "
            f"{max_length} tokens. To learn them whole, raise --max-length.",
            stacklevel=1,
        )
    return examples


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"no JSON at column {error.colno} ({error.msg}). Put one whole object on each line"
        ) from error


def _encode(record: Any, tokenizer: Tokenizer) -> Example:
    if not isinstance(record, dict):
        raise ValueError(f"no JSON object. Put one on each line, with {_FORMS}")
    keys = ("messages", "prompt", "completion", "text", "tools")
    messages, prompt, completion, text, tools = map(record.get, keys)
    if messages is not None:
        return tokenizer.encode_chat(_messages(messages), 0, tools)
    if isinstance(prompt, list) and isinstance(completion, list):
        return tokenizer.encode_chat(_messages(prompt + completion), len(prompt), tools)
    if prompt is None and completion is None:
        prompt, completion = "", text
    if not isinstance(prompt, str) or not isinstance(completion, str):
        found = ", ".join(f"{key!r} ({type(value).__name__})" for key, value in record.items())
        raise ValueError(f"it has {found or 'no key'}, but needs {_FORMS}, the last three as text")
    if not completion.strip():
        raise ValueError("the text to learn is empty")
    return tokenizer.encode_text(prompt, completion)


def _messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f'message {number} needs a "role", one of {", ".join(_ROLES)}')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f'message {number} needs a "content" that is text')
    return messages


def _shortened(example: Example, max_length: int) -> Example:
    # Nothing predicts the first token, so its label does not count.
    if set(example.labels[1:max_length]) <= {IGNORED}:
        raise ValueError(
            f"nothing to learn lies within its first {max_length} tokens, of "
            f"{len(example.tokens)}. Raise --max-length, or leave the line out"
        )
    return Example(example.tokens[:max_length], example.labels[:max_length])


def split_off(
    examples: list[Example], share: float | None, seed: int
) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those to evaluate on. By default, a small set is all trained on."""
    if share is None:
        count = min(len(examples) // 10, 100) if len(examples) >= 20 else 0
    else:
        count = min(int(np.ceil(share * len(examples))), len(examples) - 1)
    shuffled = [examples[i] for i in np.random.default_rng(seed).permutation(len(examples))]
    return shuffled[count:], shuffled[:count]


def examples_of_step(examples: list[Example], step: int, size: int, seed: int) -> list[Example]:
    """Each pass has an order of its own, which follows from the step alone, so a run can resume."""
    epoch, batch = divmod(step, -(-len(examples) // size))
    order = np.random.default_rng([seed, epoch]).permutation(len(examples))
    return [examples[i] for i in order[batch * size : (batch + 1) * size]]


def as_batch(examples: Sequence[Example]) -> dict[str, NDArray[np.int64]]:
    """Padded on the right, where no real token of a causal model can see the padding."""
    length = max(len(example.tokens) for example in examples)

    def padded(rows: list[list[int]], filler: int) -> NDArray[np.int64]:
        return np.array([row + [filler] * (length - len(row)) for row in rows], np.int64)

    return {
        "input_ids": padded([example.tokens for example in examples], 0),
        "attention_mask": padded([[1] * len(example.tokens) for example in examples], 0),
        "labels": padded([example.labels for example in examples], IGNORED),
    }
