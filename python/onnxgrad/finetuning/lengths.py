"""Settles what becomes of the examples that are too long for a decoder."""

import warnings

from onnxgrad.errors import LimitError
from onnxgrad.finetuning.batches import Example
from onnxgrad.finetuning.source import LengthLimit


class Lengths:
    """Cuts the examples of each line if the user asks for that, and else refuses long lines."""

    def __init__(self, limit: LengthLimit) -> None:
        self._limit = limit
        self._too_long: dict[int, int] = {}  # The tokens of each such line.

    def fit(self, examples: list[Example], line: int) -> list[Example]:
        most = self._limit.tokens
        if (longest := max(len(example.tokens) for example in examples)) <= most:
            return examples
        self._too_long[line] = longest
        if not self._limit.cuts:
            return examples
        cut = [Example(e.tokens[:most].copy(), e.labels[:most].copy()) for e in examples]
        if useful := [example for example in cut if example.learnt_count]:
            return useful
        raise ValueError(
            f"nothing to learn lies within its first {most} tokens, of {longest}. "
            "Raise --max-length, or leave the line out"
        )

    def report(self, label: str) -> None:
        """After the last line of the file of that name."""
        too_long, limit = self._too_long, self._limit
        if not too_long:
            return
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
            remedy = (
                f"give --max-length {limit.context}, the model's context, to cut off their ends"
            )
        raise LimitError(
            f"{label}, line {first}: it has {too_long[first]} tokens, and the limit is "
            f"{limit.tokens}. Shorten the lines that pass it ({len(too_long)} in all), or {remedy}."
        )
