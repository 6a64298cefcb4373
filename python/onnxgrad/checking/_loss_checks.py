"""Holds a training model's loss against that of a model without a backward pass."""

import math

from onnxgrad.checking._first_step import first_step_feeds
from onnxgrad.checking._graph import FLOAT_TYPES, SAMPLERS, Array, Arrays, Graph, reads, with_nested
from onnxgrad.checking._pairing import difference
from onnxgrad.checking._results import Check, Verdict
from onnxgrad.checking._rounding import MARGIN, shaken_runs
from onnxgrad.checking._subject import Subject
from onnxgrad.checking._surrogate import QUANTIZERS
from onnxgrad.checking._true_loss import check_against_probabilities
from onnxgrad.errors import ModelError


def check_against_eval(subject: Subject, feeds: Arrays, tolerance: float) -> list[Check]:
    """Nothing, where the two models differ by design in more than Dropout."""
    training, loss = subject.graph.without_dropout(), subject.loss["output"]
    if subject.load_eval is None or "statistic" in subject.roles.values() or _is_random(training):
        return []
    actual = training.runner([loss], optimize=True)(feeds)[loss]
    expected = subject.load_eval().runner([loss])(feeds)[loss]
    return [
        _judge("the eval model", training, feeds, {loss: actual}, {loss: expected}, loss, tolerance)
    ]


def check_against_forward(
    subject: Subject, forward: Graph, feeds: Arrays, tolerance: float
) -> list[Check]:
    """Runs the forward model as it is, and applies the artifacts' loss to what it gives."""
    training, loss = subject.unpacked().graph.without_dropout(), subject.loss["output"]
    label = "the forward model"
    predictions = _predictions(training, forward, loss)
    forward_feeds = feeds | first_step_feeds(forward, feeds)
    if not predictions or not forward.inputs.keys() <= forward_feeds.keys():
        raise ModelError(
            f"the artifacts were not made from {forward.label}: they lack its inputs, or their "
            "loss reads none of its tensors. Give `model` the file that they were generated from."
        )
    if _is_random(training):
        return [Check(label, Verdict.UNDECIDED, 0.0, "the model draws random numbers")]
    expected = forward.without_dropout().runner(predictions)(forward_feeds)
    actual = training.runner([loss, *expected], optimize=True)(feeds)
    if all(actual[name].shape == array.shape for name, array in expected.items()):
        spliced = training.copy()
        for name, array in expected.items():
            spliced.replace(name, spliced.constant(array.astype(actual[name].dtype)))
        expected |= spliced.runner([loss])(feeds)
    return [
        _judge(label, training, feeds, actual, expected, loss, tolerance),
        *check_against_probabilities(
            subject, forward, forward_feeds, actual[loss].item(), tolerance
        ),
    ]


def _predictions(training: Graph, forward: Graph, loss: str) -> list[str]:
    """The last tensors on the way to the loss that the forward model also has."""
    for candidates in (forward.outputs, forward.producers):
        shared = {
            name
            for name in candidates
            if name in training.producers and training.types.get(name) in FLOAT_TYPES
        }
        met = {loss, *(name for node in training.nodes([loss], shared) for name in reads(node))}
        if met & shared:
            return sorted(met & shared)
    return []


def _is_random(graph: Graph) -> bool:
    return any(node.op_type in SAMPLERS for node in with_nested(graph.nodes(graph.outputs)))


def _judge(
    label: str,
    training: Graph,
    feeds: Arrays,
    actual: Arrays,
    expected: Arrays,
    loss: str,
    tolerance: float,
) -> Check:
    # A loss can hide much: near its initial value, it hardly depends on the predictions.
    differences = {name: difference(actual[name], array) for name, array in expected.items()}
    worst = max(differences, key=differences.__getitem__)
    note = f"{_number(actual[loss])} against {_number(expected[loss])}" if loss in expected else ""
    if differences[worst] <= tolerance:
        return Check(label, Verdict.AGREES, differences[worst], note)
    if worst != loss:
        note = f"{note}; {worst!r} differs by {differences[worst]:.1e}".removeprefix("; ")
    if _is_rounding(training, feeds, actual, differences, tolerance):
        # Fused kernels round in their own way, so the model as it is written has the last word.
        plain = training.runner(expected)(feeds)
        gap = max(difference(plain[name], array) for name, array in expected.items())
        if gap <= tolerance:
            return Check(label, Verdict.AGREES, gap, note.partition("; ")[0])
        note += "; rounding can do that, as where an activation saturates"
        return Check(label, Verdict.UNDECIDED, differences[worst], note)
    if any(node.op_type in QUANTIZERS for node in with_nested(training.nodes([loss]))):
        note += "; a quantizer can turn rounding error into a whole step"
        return Check(label, Verdict.UNDECIDED, differences[worst], note)
    return Check(label, Verdict.DISAGREES, differences[worst], note)


def _is_rounding(
    training: Graph, feeds: Arrays, actual: Arrays, differences: dict[str, float], tolerance: float
) -> bool:
    runs = list(shaken_runs(training, differences, feeds))
    return all(
        gap <= tolerance + MARGIN * max(difference(run[name], actual[name]) for run in runs)
        for name, gap in differences.items()
    ) and all(map(math.isfinite, differences.values()))


def _number(loss: Array) -> str:
    return f"{loss.item():.7g}"
