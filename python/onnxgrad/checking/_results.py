"""What the checks find, and how it is printed."""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxgrad.checking._graph import Array
from onnxgrad.errors import OptionError

_COLUMN_WIDTH = 58
_MOST_ROWS = 12


class Verdict(enum.Enum):
    AGREES = "agrees"
    DISAGREES = "disagrees"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Check:
    """The finding for one parameter's gradient, or for the loss against one model."""

    name: str
    verdict: Verdict
    difference: float  # Relative.
    note: str = ""
    original_name: str = ""  # The parameter's name before the export, if that renamed it.


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if everything agrees."""

    inputs: Mapping[str, Array]
    losses: tuple[Check, ...]
    gradients: tuple[Check, ...]
    tolerance: float

    @property
    def verdict(self) -> Verdict:
        found = {check.verdict for check in self.losses + self.gradients}
        return next(
            (v for v in (Verdict.DISAGREES, Verdict.UNDECIDED) if v in found), Verdict.AGREES
        )

    @property
    def disagreeing(self) -> list[str]:
        """The parameters whose gradient is wrong."""
        return [check.name for check in self.gradients if check.verdict is Verdict.DISAGREES]

    @property
    def undecided(self) -> list[str]:
        """The parameters whose gradient could be neither confirmed nor refuted."""
        return [check.name for check in self.gradients if check.verdict is Verdict.UNDECIDED]

    def __bool__(self) -> bool:
        return self.verdict is Verdict.AGREES

    def __str__(self) -> str:
        lines = [_describe_inputs(self.inputs), "", "loss, against"]
        lines += _check_rows(self.losses) or [
            "  nothing: the eval model differs by design. Give the forward model with `model`."
        ]
        lines += ["", f"gradients, against finite differences (tolerance {self.tolerance:g})"]
        lines += [*_check_rows(self.gradients), ""]
        agreeing = len(self.gradients) - len(self.disagreeing) - len(self.undecided)
        lines.append(f"{agreeing} of {len(self.gradients)} gradients agree.")
        for label, names in (("Wrong", self.disagreeing), ("Undecided", self.undecided)):
            if names:
                lines.append(f"{label}: {', '.join(names)}")
        if any(check.verdict is Verdict.DISAGREES for check in self.losses):
            lines.append("The loss is wrong.")
        return _printable(lines)


@dataclass(frozen=True)
class Pair:
    """A tensor of A and its partner in B."""

    a: str
    b: str
    difference: float  # The largest among the elements, relative to the largest element.
    agrees: bool


@dataclass(frozen=True)
class Divergence:
    """The first pair that differs on the way to an output that differs."""

    pair: Pair
    last_agreeing: tuple[Pair, ...]  # What it is computed from.
    steps_a: tuple[str, ...]  # The nodes from there to the pair, described.
    steps_b: tuple[str, ...]
    values_a: str  # Where the two differ most.
    values_b: str


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if the outputs that the two have in common agree."""

    labels: tuple[str, str]
    inputs: Mapping[str, Array]
    outputs: tuple[Pair, ...]
    only_in_a: tuple[str, ...]  # Outputs without a partner.
    only_in_b: tuple[str, ...]
    pairs: tuple[Pair, ...]  # All computed float tensors that agree, in A's order.
    tensor_counts: tuple[int, int]
    divergence: Divergence | None

    def __bool__(self) -> bool:
        return all(pair.agrees for pair in self.outputs)

    def __str__(self) -> str:
        return self.format()

    def format(self, *, pairs: bool = False) -> str:
        """The findings as text; with `pairs`, that lists every output and every equal tensor."""
        lines = [f"A: {self.labels[0]}", f"B: {self.labels[1]}", _describe_inputs(self.inputs), ""]
        shown = sorted(self.outputs, key=lambda pair: pair.agrees)[: None if pairs else _MOST_ROWS]
        lines += ["outputs", *_pair_rows(shown)]
        if hidden := len(self.outputs) - len(shown):
            lines.append(f"  and {hidden} more")
        for side, names in (("A", self.only_in_a), ("B", self.only_in_b)):
            if names:
                more = f" and {len(names) - 4} more" if len(names) > 4 else ""
                lines.append(f"  only in {side}: {', '.join(names[:4])}{more}")
        count_a, count_b = self.tensor_counts
        lines += [
            "",
            f"{len(self.pairs)} of A's {count_a} tensors have an equal among B's {count_b}.",
        ]
        lines += _pair_rows(self.pairs) if pairs else []
        if (found := self.divergence) is not None:
            rows = [("A", "B")]
            rows += [(f"= {pair.a}", f"= {pair.b}") for pair in found.last_agreeing]
            rows += itertools.zip_longest(found.steps_a, found.steps_b, fillvalue="")
            rows += [(f"! {found.pair.a}", f"! {found.pair.b}"), (found.values_a, found.values_b)]
            lines += ["", f"first divergence, by {found.pair.difference:.1e} (= agrees, ! differs)"]
            lines += _side_by_side(rows)
        differing = sum(not pair.agrees for pair in self.outputs)
        summary = f"{differing} of {len(self.outputs)} outputs differ."
        return _printable([*lines, "", summary if differing else "The outputs agree."])


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
        raise OptionError(f"the tolerance must lie between 0 and 1, not {tolerance!r}")


def describe_array(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _pair_rows(pairs: Iterable[Pair]) -> list[str]:
    return _table(
        [("agrees" if p.agrees else "DIFFERS", _short(p.difference), p.a, p.b) for p in pairs]
    )


def _printable(lines: Iterable[str]) -> str:
    """Keeps names from the model from steering the terminal."""
    return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)


def _describe_inputs(inputs: Mapping[str, Array]) -> str:
    described = (f"{name} {describe_array(array)}" for name, array in inputs.items())
    return f"inputs: {', '.join(described) or 'none'}"


def _short(difference: float) -> str:
    return f"{difference:.1e}" if math.isfinite(difference) else "-"


def _check_rows(checks: Sequence[Check]) -> list[str]:
    return _table(
        [
            (
                c.verdict.value if c.verdict is Verdict.AGREES else c.verdict.name,
                _short(c.difference),
                f"{c.name} ({c.original_name})" if c.original_name else c.name,
                c.note,
            )
            for c in checks
        ]
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _side_by_side(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Two columns. A cell may have several lines, and long ones go on in the next."""

    def fold(cell: str) -> list[str]:
        return [
            line[start : start + _COLUMN_WIDTH]
            for line in cell.split("\n")
            for start in range(0, len(line), _COLUMN_WIDTH)
        ]

    return _table(
        [
            (left, "|", right)
            for row in rows
            for left, right in itertools.zip_longest(*map(fold, row), fillvalue="")
        ]
    )
