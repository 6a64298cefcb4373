"""An optimizer of your own, for target `standard`."""

import abc
from dataclasses import dataclass

from onnxgrad._core import Value


@dataclass
class TensorUpdate:
    """All but the state have one float type: the parameter's, or float32 for a 16-bit one."""

    parameter: Value
    gradient: Value  # Already clipped, if clip_grad_norm asks for that.
    learning_rate: Value  # A scalar.
    step: Value  # A scalar that counts from 1.
    state: dict[str, Value]


class UpdateRule(abc.ABC):
    """Pass an instance as `optimizer` to generate_artifacts. Write it with `onnxgrad.ops`."""

    def initial_state(self, parameter: Value) -> dict[str, Value]:
        """The tensors to keep for this parameter, by name, as they are before the first step."""
        return {}

    @abc.abstractmethod
    def update(self, tensor: TensorUpdate, /) -> Value:
        """Returns the parameter's new value, and puts the new state into `tensor.state`."""
