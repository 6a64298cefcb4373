"""Reads a file of examples within stated limits, and names the lines that it refuses."""

import json
import warnings
from pathlib import Path
from typing import Any

from onnxgrad.errors import Error, FileAccessError, InvalidFileError, LimitError
from onnxgrad.finetuning.batches import Example
from onnxgrad.finetuning.records import FORMS, RecordEncoder
from onnxgrad.finetuning.source import LengthLimit

# The tokenizer needs some 200 bytes for each byte of a line, and all tokens stay in memory.
MOST_LINE_BYTES = 1 << 20
MOST_FILE_BYTES = 128 << 20
MOST_LINES = 1_000_000
_MOST_FAULTS = 10


def read_examples(path: Path, encoder: RecordEncoder) -> list[list[Example]]:
    """The examples of each line."""
    label, limit = repr(str(path)), encoder.limit
    lines: list[list[Example]] = []
    faults: list[str] = []
    too_long: dict[int, int] = {}  # The tokens of each such line.
    for number, line in enumerate(_lines_of(path), 1):
        try:
            # Where files were joined, any line may start with a byte-order mark.
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            examples = encoder.encode(json.loads(text, object_pairs_hook=_without_repeats))
            if (longest := max(len(example.tokens) for example in examples)) > limit.tokens:
                too_long[number] = longest
            if limit.cuts or number not in too_long:
                lines.append(_cut(examples, limit.tokens))
        except Error:
            raise
        except (ValueError, RecursionError) as error:
            faults.append(f"{label}, line {number}: {_reason(error)}.")
            if len(faults) == _MOST_FAULTS:
                break
    if faults:
        raise InvalidFileError("\n".join(faults))
    if too_long:
        _report_lengths(label, too_long, limit)
    if not lines:
        raise InvalidFileError(f"{label} is empty. Each line needs {FORMS}.")
    return lines


def _lines_of(path: Path) -> list[bytes]:
    label = repr(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise FileAccessError(f"cannot read {label}: {error.strerror}") from error
    if len(content) > MOST_FILE_BYTES or max(map(content.count, b"\r\n")) > MOST_LINES:
        raise LimitError(
            f"{label} passes the limit of {MOST_FILE_BYTES >> 20} MiB and {MOST_LINES:,} lines. "
            "Tune on a part of it, and then tune the result on the next."
        )
    lines = content.splitlines()
    for number, line in enumerate(lines, 1):
        if len(line) > MOST_LINE_BYTES:
            raise LimitError(
                f"{label}, line {number}: it has {len(line):,} bytes, and the limit is "
                f"{MOST_LINE_BYTES >> 20} MiB. Split it into several lines, each a JSON object."
            )
    return lines


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's parser would keep only the last value of a key."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"an object has the key {key!r} twice. Give each value its own object")
    return fields


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "no UTF-8. Save the file so"
    if isinstance(error, json.JSONDecodeError):
        return f"no JSON at column {error.colno} ({error.msg}). Put one whole object on each line"
    return str(error)


def _cut(examples: list[Example], length: int) -> list[Example]:
    cut = [
        Example(e.tokens[:length].copy(), e.labels[:length].copy()) if len(e.tokens) > length else e
        for e in examples
    ]
    if useful := [example for example in cut if example.learnt_count]:
        return useful
    raise ValueError(
        f"nothing to learn lies within its first {length} tokens, of {len(examples[0].tokens)}. "
        "Raise --max-length, or leave the line out"
    )


def _report_lengths(label: str, too_long: dict[int, int], limit: LengthLimit) -> None:
    first, longest = next(iter(too_long)), max(too_long.values())
    if limit.cuts:
        warnings.warn(
            f"as --max-length asks, {len(too_long)} of the examples in {label}, first that of "
            f"line {first}, are cut after {limit.tokens} tokens.",
            stacklevel=1,
        )
        return
    remedy = f"give --max-length {longest} to learn all whole, which takes more memory"
    if longest > limit.context:
        remedy = f"give --max-length {limit.context}, the model's context, to cut off their ends"
    raise LimitError(
        f"{label}, line {first}: it has {too_long[first]} tokens, and the limit is {limit.tokens}. "
        f"Shorten the lines that pass it ({len(too_long)} in all), or {remedy}."
    )
