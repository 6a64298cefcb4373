"""Searches for inputs on which the models run.

A file does not say which sizes it needs. So the search starts from the defaults, changes what may
matter to the node that fails, and goes on from the guess that got furthest.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxgrad.checking._dims import symbols_in
from onnxgrad.checking._graph import Arrays
from onnxgrad.checking._made_up import BATCH_SIZE, Choice, InputMaker
from onnxgrad.checking._operand_dims import OperandDims
from onnxgrad.checking._probe import Cramped, Obstacle

_MOST_GUESSES = 600
_MOST_ELEMENTS = 2**23  # In the inputs of a guess, unless the defaults already have more.
# Powers of two, and what windows over images and sound commonly divide.
_LADDER = sorted([2**power for power in range(3, 19)] + [28, 48, 96, 224, 320, 384, 480, 16000])


@dataclass
class _Lead:
    progress: tuple[int, int]  # The model that fails, and the position of the node in it.
    guesses: Iterator[Choice]


def find_feeds(
    maker: InputMaker, trials: list[Callable[[Arrays], bool]], rng: np.random.Generator
) -> Arrays:
    """Each trial runs a model, and raises Obstacle or says whether it gave numbers and not NaN.

    If nothing passes, the result is a guess that at least ran; if none did, the error is that of
    the defaults.
    """
    if not maker.missing:
        return maker.make(Choice(), rng)
    start, leads = rng.bit_generator.state, [_Lead((-1, 0), iter([Choice()]))]
    most_elements = max(_MOST_ELEMENTS, maker.count_elements(Choice()))
    tried: list[Choice] = []
    obstacles: dict[tuple[int, int, str], Obstacle] = {}
    with_nan: Arrays | None = None
    cramped: Arrays | None = None
    while leads and len(tried) < _MOST_GUESSES:
        lead = max(leads, key=lambda lead: lead.progress)
        if (choice := next(lead.guesses, None)) is None:
            leads.remove(lead)
            continue
        if choice in tried or maker.count_elements(choice) > most_elements:
            continue
        tried.append(choice)
        rng.bit_generator.state, passed = start, []
        try:
            feeds = maker.make(choice, rng)
            for trial in trials:
                passed.append(trial(feeds))
        except Obstacle as obstacle:
            cramped = cramped or (feeds if isinstance(obstacle, Cramped) else None)
            progress = (len(passed), obstacle.position)
            kind = (*progress, re.sub(r"[-\d]+", "", obstacle.detail))
            if kind not in obstacles and with_nan is None:
                obstacles[kind] = obstacle
                leads.append(_Lead(progress, _guesses_past(obstacle, maker, choice)))
            continue
        if all(passed):
            return feeds
        if with_nan is None:
            with_nan = feeds
            leads = [_Lead((0, 0), _other_values(maker, maker.missing, choice))]
    if ran := with_nan or cramped:
        return ran
    raise next(iter(obstacles.values()))


def _other_values(maker: InputMaker, names: list[str], choice: Choice) -> Iterator[Choice]:
    """Changes each input alone, and then all together."""
    options = {name: maker.other_levels(name, choice) for name in names}
    changes = [{name: level} for name, levels in options.items() for level in levels]
    for change in [*changes, {name: levels[0] for name, levels in options.items()}]:
        yield replace(choice, levels={**choice.levels, **change})


def _guesses_past(obstacle: Obstacle, maker: InputMaker, choice: Choice) -> Iterator[Choice]:
    """The likeliest come first."""
    names = [name for name in maker.missing if name in obstacle.sources] or maker.missing
    sizes = maker.sizes(choice)
    groups = _groups(maker, names)
    operands = OperandDims(obstacle, maker.dims)
    numbers = operands.numbers()
    numbers += map(int, re.findall(r"\b\d{1,6}\b", obstacle.detail))
    numbers = [number for number in dict.fromkeys(numbers) if number > 1]
    sums = [a + b for a, b in itertools.combinations(sorted(set(sizes.values())), 2)]

    solved = [(group, size) for group in groups for size in operands.solve(group, numbers, sizes)]
    matched = [(group, size) for group in groups for size in sizes.values()]
    # One example is as good as two, whereas a sequence of one element hides much.
    matched += [(group, 1) for group in groups if maker.free[group[0]] == BATCH_SIZE]
    matched += [(group, size) for size in (*numbers, *sums) for group in groups]
    grown = [(group, size) for size in _LADDER for group in groups if size > sizes[group[0]]]
    grown.sort(key=lambda guess: maker.free[guess[0][0]] == BATCH_SIZE)

    def resized(guesses: list[tuple[list[str], int]]) -> Iterator[Choice]:
        for group, size in guesses:
            if any(sizes[symbol] != size for symbol in group):
                yield replace(choice, sizes={**choice.sizes, **dict.fromkeys(group, size)})

    yield from _shapes_asked_for(obstacle, maker, names, choice)
    yield from resized(grown + solved + matched if obstacle.wants_more else solved + matched)
    yield from _other_values(maker, names, choice)
    yield from resized(grown + [(group, size) for size in (4, 3, 2, 1, 0) for group in groups])


def _shapes_asked_for(
    obstacle: Obstacle, maker: InputMaker, names: list[str], choice: Choice
) -> Iterator[Choice]:
    """Some kernels spell out the shape that they want, which may differ in several dims."""
    wanted = re.search(r"(?:must have|[Ee]xpected)[^{]*\{([\d, ]+)\}", obstacle.detail)
    shape = [int(size) for size in re.findall(r"\d+", wanted[1])] if wanted else []
    for dims in (maker.dims[name] for name in reversed(names)):
        if shape and len(dims) == len(shape):
            sizes = {str(dim): size for dim, size in zip(dims, shape) if dim in maker.free}
            yield replace(choice, sizes={**choice.sizes, **sizes})


def _groups(maker: InputMaker, names: list[str]) -> list[list[str]]:
    """The free symbols: those of one kind together, as height and width, then each alone."""
    dims = [dim for name in names for dim in maker.dims[name] if isinstance(dim, str)]
    used = {symbol for dim in dims for symbol in symbols_in(dim)}
    # A batch is seldom at fault, and later inputs should yield to earlier ones.
    symbols = [symbol for symbol in reversed(maker.free) if symbol in used]
    symbols.sort(key=maker.kinds.__getitem__, reverse=True)
    kinds = [list(kind) for _, kind in itertools.groupby(symbols, maker.kinds.get)]
    return [kind for kind in kinds if len(kind) > 1] + [[symbol] for symbol in symbols]
