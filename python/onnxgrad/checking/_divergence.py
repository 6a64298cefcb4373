"""Finds the first tensors that correspond but differ.

Most tensors without an equal are harmless: the inner steps of what the other model fuses or orders
differently, after which the two meet again. So the search goes back from the outputs that differ,
and ends at tensors that are equal.
"""

import math

import numpy as np
from onnx import NodeProto

from onnxgrad.checking._graph import Array, Arrays, Graph, attributes_of, reads, reads_elements
from onnxgrad.checking._pairing import Index, aligned, comparable, difference, gaps, magnitude
from onnxgrad.checking._results import Divergence, Pair, describe_array
from onnxgrad.checking._subject import Subject

# A difference can fade below the tolerance and grow again. Equal for sure is this fraction of it.
_CERTAIN = 0.1
_RESEMBLING = 0.5  # Unrelated tensors are at a distance of about 1.4.
_MOST_STEPS = 10

Equals = dict[str, dict[str, float]]  # For each tensor, its equals with their differences.


class Trace:
    """A model, and the value of each of its tensors in one run."""

    def __init__(self, subject: Subject, values: Arrays) -> None:
        self.subject, self.graph, self.values = subject, subject.graph, values
        self.nodes = self.graph.nodes(self.graph.outputs)
        self.varying = set(subject.data_inputs)  # All else follows from the weights alone.
        for node in self.nodes:
            if self.varying.intersection(reads(node)):
                self.varying.update(node.output)
        self.tensors = {
            name: values[name]
            for node in self.nodes
            for name in node.output
            if name in self.varying and name in values and values[name].dtype.kind == "f"
        }

    def equals_in(self, other: "Trace", tolerance: float) -> Equals:
        index = Index(other.tensors)
        return {
            name: index.find(name, x, place / len(self.tensors), tolerance)
            for place, (name, x) in enumerate(self.tensors.items())
        }


def find_divergence(
    a: Trace, b: Trace, outputs: list[Pair], equals_of_a: Equals, tolerance: float
) -> Divergence | None:
    differing = [pair for pair in outputs if not pair.agrees]
    if not differing:
        return None
    settled_a = _settled(equals_of_a, tolerance)
    equals_of_b = b.equals_in(a, tolerance)
    settled_b = _settled(equals_of_b, tolerance)
    suspects_a = _suspects(a, [pair.a for pair in differing], settled_a)
    suspects_b = _suspects(b, [pair.b for pair in differing], settled_b)
    pair = differing[0]
    for name in suspects_a:
        if partner := _counterpart(a, b, name, suspects_b, equals_of_a):
            gap = difference(a.values[name], aligned(b.values[partner], a.values[name]))
            pair = Pair(name, partner, gap, gap <= tolerance)
            break

    settled_a -= _barely_changed(a, equals_of_a)
    settled_b -= _barely_changed(b, equals_of_b)
    steps_a, steps_b = _steps(a, pair.a, settled_a), _steps(b, pair.b, settled_b)
    starts = dict.fromkeys(name for node in steps_a for name in reads(node) if name in settled_a)
    ends = {name for node in steps_b for name in reads(node)}
    last_agreeing = []
    for name in starts:
        other = min(equals_of_a[name], key=lambda other: other not in ends)
        last_agreeing.append(Pair(name, other, equals_of_a[name][other], True))
    return Divergence(
        pair,
        tuple(last_agreeing),
        _describe_steps(a, steps_a),
        _describe_steps(b, steps_b),
        *_describe_values(a.values[pair.a], b.values[pair.b]),
    )


def _settled(equals: Equals, tolerance: float) -> set[str]:
    """The tensors that the other model has for sure."""
    return {
        name
        for name, found in equals.items()
        if min(found.values(), default=math.inf) <= _CERTAIN * tolerance
    }


def _barely_changed(trace: Trace, equals: Equals) -> set[str]:
    """Sums with a term too small to tell, such as an epsilon, which may be the very difference."""
    return {
        name
        for name, found in equals.items()
        if (node := trace.graph.producers[name]).op_type == "Add"
        and any(found.keys() & equals.get(source, {}).keys() for source in node.input)
    }


def _suspects(trace: Trace, outputs: list[str], settled: set[str]) -> list[str]:
    """The tensors between the settled ones and `outputs`, in the order of the model."""
    between = trace.graph.sources(outputs, stop_at=settled.difference(outputs)) - settled
    # What also goes into a settled tensor is innocent. One of all zeros proves nothing.
    witnesses = {name for name in settled if magnitude(trace.tensors[name]) > 0}
    innocent = trace.graph.sources(witnesses)
    return [name for name in trace.tensors if name in between and name not in innocent]


def _counterpart(a: Trace, b: Trace, name: str, suspects: list[str], equals: Equals) -> str | None:
    """The suspect of B that comes from the same operation on the same tensors, or looks alike."""
    x, node = a.values[name], a.graph.producers[name]
    candidates = [other for other in suspects if b.values[other].size == x.size]
    distances = {other: _distance(x, aligned(b.values[other], x)) for other in candidates}
    nearest = min(distances.values(), default=math.inf)
    if nearest <= _RESEMBLING:
        return next(other for other in candidates if distances[other] <= 1.001 * nearest)
    operands = [source for source in reads_elements(node) if source in a.varying]
    twins = []
    for other in candidates:
        twin = b.graph.producers[other]
        twin_operands = [source for source in reads_elements(twin) if source in b.varying]
        if (
            twin.op_type == node.op_type
            and b.values[other].shape == x.shape
            and len(twin_operands) == len(operands)
            and all(q in equals.get(p, [q]) for p, q in zip(operands, twin_operands))
        ):
            twins.append(other)
    return min(twins, key=distances.__getitem__, default=None)


def _distance(x: Array, y: Array) -> float:
    """Relative, over the elements that are finite in both."""
    x, y = comparable(x), comparable(y)
    both = np.isfinite(x) & np.isfinite(y)
    size = max(float(np.linalg.norm(x[both])), float(np.linalg.norm(y[both])))
    return float(np.linalg.norm(x[both] - y[both])) / size if size else math.inf


def _steps(trace: Trace, name: str, settled: set[str]) -> list[NodeProto]:
    """The nodes that compute `name` from settled tensors, without those that work on sizes."""
    others = trace.graph.producers.keys() - trace.tensors.keys()
    return trace.graph.nodes([name], (settled | others) - {name})


def _describe_steps(trace: Trace, steps: list[NodeProto]) -> tuple[str, ...]:
    earlier = [f"({len(steps) - _MOST_STEPS} earlier nodes)"] if len(steps) > _MOST_STEPS else []
    return (*earlier, *(_describe_node(trace, node) for node in steps[-_MOST_STEPS:]))


def _describe_node(trace: Trace, node: NodeProto) -> str:
    """The node with its attributes and its weights, which is where two models tend to differ."""
    lines = [f"{node.op_type} {node.name}"]
    for key, value in attributes_of(node).items():
        if isinstance(value, int | float | bytes) or (isinstance(value, list) and len(value) <= 8):
            lines.append(
                f"  {key} = {value:.6g}" if isinstance(value, float) else f"  {key} = {value!r}"
            )
    weights = [name for name in node.input if name and name not in trace.varying]
    for name, x in _values_of(trace.graph, weights, trace.values).items():
        if x.size <= 4:
            lines.append(f"  {name} = {', '.join(f'{element:.6g}' for element in x.flat)}")
        else:
            rms = np.sqrt(np.mean(np.square(x, dtype=np.float64)))
            lines.append(f"  {name}: {describe_array(x)}, rms {rms:.6g}")
    return "\n".join(lines)


def _values_of(graph: Graph, names: list[str], known: Arrays) -> Arrays:
    stored = [name for name in names if name not in known]
    values = known | (graph.runner(stored)({}) if stored else {})
    return {name: values[name] for name in names if name in values}


def _describe_values(x: Array, y: Array) -> tuple[str, str]:
    if x.size != y.size or x.size == 0:
        return f"  {describe_array(x)}", f"  {describe_array(y)}"
    shape, y = describe_array(y), aligned(y, x)
    worst = np.unravel_index(gaps(x, y).argmax(), x.shape)
    return (
        f"  {describe_array(x)}\n  {x[worst]:.7g} at {[int(i) for i in worst]}",
        f"  {shape}\n  {y[worst]:.7g} there",
    )
