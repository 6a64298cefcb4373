"""The tasks' metrics, and how their details are shown."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_MOST_CLASSES_IN_A_MATRIX = 12
_MOST_SHOWN = 3
_LONGEST_SHOWN = 100


def confusions(expected: Sequence[str], found: Sequence[str]) -> str:
    """A matrix, or among many classes the commonest mistakes."""
    counts, names = Counter(zip(expected, found)), sorted({*expected, *found})
    if len(names) > _MOST_CLASSES_IN_A_MATRIX:
        wrong = [(pair, n) for pair, n in counts.most_common() if pair[0] != pair[1]]
        return "\n".join(f"{n} x {a!r} taken for {b!r}" for (a, b), n in wrong[:10])
    labels = [repr(name)[1:-1][:16] for name in names]
    rows = [["is \\ taken for", *labels]]
    rows += [[label, *(str(counts[a, b]) for b in names)] for label, a in zip(labels, names)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.rjust(w) for cell, w in zip(row, widths)) for row in rows)


def samples(rows: Iterable[tuple[str, str, str]]) -> str:
    """Of rows with what was given, what was expected, and what the model wrote."""
    return "\n".join(
        f"given    {given[-_LONGEST_SHOWN:]!r}\n"
        f"expected {expected[:_LONGEST_SHOWN]!r}\n"
        f"written  {written[:_LONGEST_SHOWN]!r}"
        for (given, expected, written), _ in zip(rows, range(_MOST_SHOWN))
    )


def word_error_rate(expected: Sequence[str], written: Sequence[str]) -> float:
    """Whatever the case and the punctuation."""
    pairs = [(_words(a), _words(b)) for a, b in zip(expected, written)]
    return sum(_edit_distance(a, b) for a, b in pairs) / max(sum(len(a) for a, _ in pairs), 1)


def entity_f1(expected: Sequence[Sequence[str]], found: Sequence[Sequence[str]]) -> float:
    """Of each sentence's tags, as CoNLL counts: an entity is right if its kind and span are."""
    true, guessed = (
        {(i, *entity) for i, tags in enumerate(sentences) for entity in _entities(tags)}
        for sentences in (expected, found)
    )
    return 2 * len(true & guessed) / max(len(true) + len(guessed), 1)


def _entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    entities: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        mark, kind = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("I", tag)
        if is_open and mark in "IEL" and entities[-1][0] == kind:
            entities[-1] = (kind, entities[-1][1], place)
        elif tag != "O":
            entities.append((kind, place, place))
        is_open = tag != "O" and mark in "BI"
    return entities


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.casefold())


def _edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    row = list(range(len(second) + 1))
    for count, word in enumerate(first, 1):
        above, row = row, [count]
        for place, other in enumerate(second):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]
