"""The library's losses, on names.

Each reads the tensor that its second name stands for, or else adds an input of that name.
`reduction` is "mean", "sum" or "none".
"""

import abc

import onnx
from numpy.typing import ArrayLike

from onnxgrad import ops
from onnxgrad._arguments import choice
from onnxgrad._core import Value
from onnxgrad.errors import ModelError
from onnxgrad.onnxblock import _graph, model_accessor
from onnxgrad.onnxblock.blocks import Block, _add_library_block, _infer

# The word in the name of a loss's result.
_RESULT_TOKENS = {"mean": "reducemean_output", "sum": "reducesum_output", "none": "loss"}


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        choice("reduction", str(reduction), _RESULT_TOKENS)
        self._reduction = reduction

    def _has(self, name: str) -> bool:
        return name in _graph.value_names(self.base)


class _TargetLoss(_Loss):
    @abc.abstractmethod
    def _compute(self, prediction: Value, target: Value) -> Value: ...

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        infos = _infer()
        prediction = _graph.find(infos, loss_input_name)
        is_given = self._has(target_name)
        if is_given:
            target = _graph.find(infos, target_name)
        else:
            target = onnx.ValueInfoProto(name=target_name, type=prediction.type)
            self.base.graph.input.append(target)

        def compute(x: Value, t: Value) -> Value:
            # A given target may broadcast to the prediction, but not the other way.
            return self._compute(x, ops.Expand(t, [ops.ShapeOf(x)]) if is_given else t)

        return _add_library_block(_RESULT_TOKENS[self._reduction], compute, [prediction, target])


class MSELoss(_TargetLoss):
    def _compute(self, prediction: Value, target: Value) -> Value:
        return ops.MseLoss(prediction, target, reduction=self._reduction)


class L1Loss(_TargetLoss):
    def _compute(self, prediction: Value, target: Value) -> Value:
        return ops.L1Loss(prediction, target, reduction=self._reduction)


class BCEWithLogitsLoss(_TargetLoss):
    """`weight` scales each loss, and `pos_weight` the positive class's term. Both broadcast."""

    def __init__(
        self,
        weight: ArrayLike | None = None,
        reduction: str = "mean",
        pos_weight: ArrayLike | None = None,
    ) -> None:
        super().__init__(reduction)
        self._weight, self._pos_weight = weight, pos_weight

    def _compute(self, prediction: Value, target: Value) -> Value:
        return ops.BceWithLogitsLoss(
            prediction,
            target,
            reduction=self._reduction,
            weight=self._weight,
            pos_weight=self._pos_weight,
        )


class CrossEntropyLoss(_Loss):
    """`weight` has one number per class. Without `ignore_index`, -100 and -1 are ignored.

    Without `class_axis`, the axis is the one that given labels leave out, or else the one that
    generate_artifacts would take.
    """

    def __init__(
        self,
        weight: ArrayLike | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        *,
        class_axis: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction)
        self._weight = weight
        self._ignored = None if ignore_index is None else [ignore_index]
        self._class_axis = class_axis
        self._label_smoothing = label_smoothing

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        infos = _infer()
        scores = _graph.find(infos, scores_input_name)
        given = _graph.find(infos, labels_name) if self._has(labels_name) else None
        axis = self._choose_axis(scores, given)
        labels = given or _labels_for(scores, axis, labels_name)
        if given is None:
            self.base.graph.input.append(labels)

        def compute(x: Value, y: Value) -> Value:
            return ops.CrossEntropyLoss(
                x,
                y,
                class_axis=axis,
                ignored_labels=self._ignored,
                class_weights=self._weight,
                label_smoothing=self._label_smoothing,
                reduction=self._reduction,
            )

        return _add_library_block("loss", compute, [scores, labels])

    def _choose_axis(self, scores: onnx.ValueInfoProto, labels: onnx.ValueInfoProto | None) -> int:
        if self._class_axis is not None:
            return self._class_axis
        if len(_dims(scores)) < 3:
            return -1
        if labels is not None:
            fitting = [a for a in (1, -1) if _dims(_labels_for(scores, a, "")) == _dims(labels)]
            if len(fitting) == 1:
                return fitting[0]
        axis = _graph.class_axis(self.base, model_accessor.current().origin, scores.name)
        if axis is None:
            raise ModelError(
                f"neither the last layer nor the shape {_dims(scores)} tells which axis of "
                f"{scores.name!r} holds the classes. Give CrossEntropyLoss its class_axis."
            )
        return axis


def _dims(info: onnx.ValueInfoProto) -> list[int | str]:
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def _labels_for(scores: onnx.ValueInfoProto, axis: int, name: str) -> onnx.ValueInfoProto:
    labels = onnx.ValueInfoProto(name=name, type=scores.type)
    tensor = labels.type.tensor_type
    if not -len(tensor.shape.dim) <= axis < len(tensor.shape.dim):
        raise ModelError(
            f"the scores {scores.name!r} have the shape {_dims(scores)}, or an unknown one, so no "
            f"axis {axis} for the classes. Declare their shape, or give another class_axis."
        )
    tensor.elem_type = onnx.TensorProto.INT64
    del tensor.shape.dim[axis]
    return labels
