"""Runs two models on the same inputs, and finds where they part."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from onnxgrad._arguments import StrPath, choice
from onnxgrad.checking._dims import named_dims
from onnxgrad.checking._divergence import Trace, find_divergence
from onnxgrad.checking._graph import SAMPLERS, Arrays, with_nested
from onnxgrad.checking._inputs import Inputs, check_names, make_generator, read_inputs
from onnxgrad.checking._limits import memory_errors_explained
from onnxgrad.checking._made_up import Choice, InputMaker
from onnxgrad.checking._pairing import Index, aligned, difference, magnitude
from onnxgrad.checking._probe import Probe
from onnxgrad.checking._results import Comparison, Pair, check_tolerance
from onnxgrad.checking._search import find_feeds
from onnxgrad.checking._subject import Subject, load
from onnxgrad.errors import ModelError

_TOLERANCE = 1e-4
_FLOAT16_TOLERANCE = 1e-2
# A gradient that is zero in exact arithmetic is noise. So each is measured against at least this
# fraction of the largest.
_GRADIENT_FLOOR = 1e-2


@memory_errors_explained()
def compare(
    a: onnx.ModelProto | StrPath,
    b: onnx.ModelProto | StrPath,
    *,
    inputs: Inputs = None,
    dim: Mapping[str, int] | None = None,
    optimize: Literal["a", "b", "both"] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Comparison:
    """Runs both on the same inputs, pairs their tensors by value, and finds the first divergence.

    Args:
        a: A model, or the folder or manifest of an artifact set, whose training model then runs.
        b: The same. Its inputs take those of `a` by name, or else by position.
        inputs: Arrays by name, or an .npz file. Inputs that it lacks are made up.
        dim: Sizes of symbolic dimensions, for the inputs that are made up.
        optimize: Which side onnxruntime optimises first. By default, both run as they are written.
        tolerance: The difference allowed, relative to a tensor's largest element. The default is
            1e-4, or 1e-2 where a model computes in float16.
        seed: Of the inputs that are made up.

    Returns:
        The findings, whose str() is what `onnxgrad compare` prints. They are true if the outputs
        agree.

    Raises:
        onnxgrad.Error: The comparison cannot run.
    """
    check_tolerance(tolerance)
    optimized = choice("optimize", optimize, {"a": "a", "b": "b", "both": "ab"}) or ""
    rng = make_generator(seed)
    subjects = load(a), load(b)
    if not all(subject.gradients for subject in subjects):
        subjects = subjects[0].unpacked(), subjects[1].unpacked()
    given = read_inputs(inputs)
    check_names(given, dim or {}, subjects)
    feeds_a, feeds_b = _find_feeds(*subjects, given, dim or {}, rng)

    with tempfile.TemporaryDirectory() as scratch:
        first = _trace(subjects[0], feeds_a, Path(scratch, "a") if "a" in optimized else None)
        second = _trace(subjects[1], feeds_b, Path(scratch, "b") if "b" in optimized else None)
        is_half = any(x.dtype == np.float16 for t in (first, second) for x in t.tensors.values())
        tolerance = tolerance or (_FLOAT16_TOLERANCE if is_half else _TOLERANCE)
        outputs = _pair_outputs(first, second, tolerance)
        equals = first.equals_in(second, tolerance)
        divergence = find_divergence(first, second, outputs, equals, tolerance)
    pairs = [
        Pair(name, *next(iter(found.items())), True) for name, found in equals.items() if found
    ]
    return Comparison(
        labels=(first.graph.label, second.graph.label),
        inputs={n: feeds_a[n] for n in subjects[0].data_inputs}
        | {n: feeds_b[n] for n in subjects[1].data_inputs},
        outputs=tuple(outputs),
        only_in_a=tuple(n for n in first.graph.outputs if n not in {p.a for p in outputs}),
        only_in_b=tuple(n for n in second.graph.outputs if n not in {p.b for p in outputs}),
        pairs=tuple(pairs),
        tensor_counts=(len(first.tensors), len(second.tensors)),
        divergence=divergence,
    )


def _find_feeds(
    a: Subject, b: Subject, given: Arrays, dim: Mapping[str, int], rng: np.random.Generator
) -> tuple[Arrays, Arrays]:
    partners, dims_a = _pair_inputs(a, b), named_dims(a.graph.inputs.values())
    fixed_by_b = {
        symbol: size
        for name_b, name_a in partners.items()
        for symbol, size in zip(dims_a[name_a], b.graph.dims(name_b))
        if isinstance(symbol, str) and isinstance(size, int)
    }
    given_for_a = {partners[name]: x for name, x in given.items() if name in partners} | given
    maker, probe_b = InputMaker(a, given_for_a, {**fixed_by_b, **dim}), Probe(b.graph)

    def for_b(feeds: Arrays) -> Arrays:
        passed_on = {name_b: feeds[name_a] for name_b, name_a in partners.items()}
        return InputMaker(b, passed_on | given, dim).make(Choice(), rng)

    feeds = find_feeds(
        maker,
        [
            functools.partial(maker.probe.gives_numbers, _results(a)),
            lambda feeds: probe_b.gives_numbers(_results(b), for_b(feeds)),
        ],
        rng,
    )
    return feeds, for_b(feeds)


def _results(subject: Subject) -> list[str]:
    """A gradient that is NaN is a finding, which other inputs must not hide."""
    return [subject.loss["output"]] if subject.loss else subject.graph.outputs


def _pair_inputs(a: Subject, b: Subject) -> dict[str, str]:
    """For each input of B that has a partner, its name in A."""
    shared = {name: name for name in b.data_inputs if name in a.data_inputs}
    rest_a, rest_b = (
        [n for n in side.data_inputs if n not in shared and side.roles.get(n) != "loss_input"]
        for side in (a, b)
    )
    if len(rest_a) == len(rest_b):
        shared |= dict(zip(rest_b, rest_a))
    elif rest_a and rest_b:
        raise ModelError(
            f"the inputs {rest_a} of {a.graph.label} and {rest_b} of {b.graph.label} pair neither "
            "by name nor by position. Give the models the same input names."
        )
    return shared


def _trace(subject: Subject, feeds: Arrays, scratch: Path | None) -> Trace:
    """Runs the model with every tensor as an output; first optimised, if there is a `scratch`."""
    graph = subject.graph.without_dropout()
    nodes = with_nested(graph.nodes(graph.outputs))
    if sampler := next((node for node in nodes if node.op_type in SAMPLERS), None):
        raise ModelError(
            f"{graph.label} draws random numbers in node {sampler.name!r} ({sampler.op_type}), so "
            "no two runs agree. Make that tensor an input."
        )
    if scratch is not None:
        scratch.mkdir()
        graph = graph.optimized(scratch)
    computed = [name for node in graph.nodes(graph.outputs) for name in node.output if name]
    values = feeds | graph.runner(computed + graph.outputs)(feeds)
    return Trace(dataclasses.replace(subject, graph=graph), values)


def _pair_outputs(a: Trace, b: Trace, tolerance: float) -> list[Pair]:
    gradients_a, gradients_b = (set(t.subject.gradients.values()) for t in (a, b))
    rest_a = [name for name in a.graph.outputs if name in a.values and name not in gradients_a]
    rest_b = [name for name in b.graph.outputs if name in b.values and name not in gradients_b]
    # A forward model's output is an inner tensor of its training model.
    is_mixed = bool(gradients_a) != bool(gradients_b)
    shared = [
        name
        for name in dict.fromkeys(rest_a + rest_b)
        if (
            name in a.values and name in b.values if is_mixed else name in rest_a and name in rest_b
        )
    ]
    names = [(name, name) for name in shared]
    rest_a, rest_b = ([name for name in rest if name not in shared] for rest in (rest_a, rest_b))
    if len(rest_a) == len(rest_b) and not is_mixed:
        names += zip(rest_a, rest_b)
    if not names:
        raise ModelError(
            f"the outputs of {a.graph.label} and {b.graph.label} pair neither by name nor by "
            "position. Give the models the same output names."
        )
    # Outputs must agree in layout too.
    differences = {(x, y): difference(a.values[x], b.values[y]) for x, y in names}
    differences |= _pair_gradients(a, b, tolerance)
    return [Pair(x, y, gap, gap <= tolerance) for (x, y), gap in differences.items()]


def _pair_gradients(a: Trace, b: Trace, tolerance: float) -> dict[tuple[str, str], float]:
    """Gradients pair as their variables do: by value, or else by name."""
    floor = _GRADIENT_FLOOR * max(
        (magnitude(a.values[name]) for name in a.subject.gradients.values()), default=0
    )

    def gap(variable_a: str, variable_b: str) -> float:
        x = a.values[a.subject.gradients[variable_a]]
        return difference(x, aligned(b.values[b.subject.gradients[variable_b]], x), floor)

    index = Index({name: b.values[name] for name in b.subject.gradients})
    free = {name: b.subject.original_names.get(name, name) for name in b.subject.gradients}
    partners: dict[str, str] = {}
    for place, name in enumerate(a.subject.gradients):
        original = a.subject.original_names.get(name, name)
        equals = index.find(name, a.values[name], place / len(a.subject.gradients), tolerance)
        # Equal parameters, such as norms of ones, are told apart by name or by their gradients.
        options = [other for other in free if free[other] == original and other in equals]
        if options := options or [other for other in equals if other in free]:
            partners[name] = min(options, key=lambda other: gap(name, other))
            del free[partners[name]]
    by_name = {original: name for name, original in free.items()}
    for name in a.subject.gradients:
        if name not in partners and (
            other := by_name.get(a.subject.original_names.get(name, name))
        ):
            partners[name] = other
    return {
        (a.subject.gradients[x], b.subject.gradients[y]): gap(x, y) for x, y in partners.items()
    }
