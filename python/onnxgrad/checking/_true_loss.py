"""Holds a loss that is computed from raw scores against the probabilities that they stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxgrad.checking._graph import Array, Arrays, Graph
from onnxgrad.checking._results import Check, Verdict
from onnxgrad.checking._rounding import MARGIN
from onnxgrad.checking._subject import Subject

_UNBOUNDED = 1e100  # In place of infinity, which a weight of zero would turn into NaN.


def check_against_probabilities(
    subject: Subject, forward: Graph, feeds: Arrays, actual: float, tolerance: float
) -> list[Check]:
    """Nothing, unless the loss sees through a final activation and has a target of its own."""
    loss = subject.loss
    targets = [feeds[name] for name, role in subject.roles.items() if role == "loss_input"]
    name = forward.tensor_behind(loss.get("reads", ""))
    if "activation" not in loss or name not in forward or len(targets) != 1:
        return []
    output = forward.without_dropout().runner([name])(feeds)[name]
    p = output.astype(np.float64)
    p = np.exp(p) if loss["activation"] == "log_softmax" else p
    # Near 0 and 1, a rounded probability only bounds the loss.
    slack = MARGIN * float(np.finfo(output.dtype).eps)
    low, middle, high = (_loss(loss, p, targets[0], shift) for shift in (slack, 0, -slack))
    label, note = "its probabilities", f"{actual:.7g} against {middle:.7g}"
    gap = abs(actual - middle) / (max(abs(actual), middle) or 1)
    if gap <= tolerance:
        return [Check(label, Verdict.AGREES, gap, note)]
    if low * (1 - tolerance) <= actual <= high * (1 + tolerance):
        return [Check(label, Verdict.UNDECIDED, gap, "they are too near 0 or 1 to tell")]
    return [Check(label, Verdict.DISAGREES, gap, note)]


def _loss(loss: Mapping[str, Any], p: Array, target: Array, shift: float) -> float:
    """The loss if each probability, and each complement of one, were larger by `shift`."""

    def surprise(probability: Array) -> Array:
        shifted = np.minimum(probability + shift, 1)
        return np.where(shifted > 0, -np.log(np.where(shifted > 0, shifted, 1)), _UNBOUNDED)

    if "class_axis" in loss:
        surprises = np.moveaxis(surprise(p), loss["class_axis"], -1)
        if loss["type"] == "causal-lm":
            surprises, target = surprises[..., :-1, :], target[..., 1:]
        counts = ~np.isin(target, loss["ignored_labels"])
        rows, smoothing = surprises[counts], loss["label_smoothing"]
        picked = rows[np.arange(len(rows)), target[counts]]
        terms = (1 - smoothing) * picked + smoothing * rows.mean(axis=-1)
    else:
        terms = target * surprise(p) + (1 - target) * surprise(1 - p)
    return float(terms.sum() / (max(terms.size, 1) if loss["reduction"] == "mean" else 1))
