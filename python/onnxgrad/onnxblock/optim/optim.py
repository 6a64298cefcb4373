"""The library's optimizers, on names. They build models for ONNX Runtime's training API."""

from collections.abc import Callable, Sequence

import onnx
from onnx import helper

from onnxgrad import _core
from onnxgrad._arguments import wrong_type
from onnxgrad.errors import ModelError, OptionError
from onnxgrad.onnxblock import _graph
from onnxgrad.onnxblock.blocks import Block, _add_library_block, _infer
from onnxgrad.onnxblock.onnxblock import ForwardBlock

_Parameters = tuple[Sequence[onnx.TensorProto], Sequence[onnx.TensorProto]]


def _add(token: str, body: Callable[..., _core.Value], *names: str) -> str:
    infos = _infer()
    return _add_library_block(token, body, [_graph.find(infos, name) for name in names])


class ClipGradNorm(Block):
    """Scales a sequence of gradients so that their joint L2 norm is at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        super().__init__()
        if not max_norm > 0:
            raise OptionError(f"max_norm must be above 0, not {max_norm}")
        self._max_norm = max_norm

    def build(self, gradients_name: str) -> str:
        return _add(
            "clip_grad_norm", lambda g: _core.ClipGradNorm(g, self._max_norm), gradients_name
        )


class AdamWOptimizer(Block):
    """The node alone, without the model's inputs."""

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self._settings = betas, eps, weight_decay, bool(bias_correction)

    def build(
        self,
        learning_rate_name: str,
        step_name: str,
        parameter_sequence_name: str,
        gradient_sequence_name: str,
        first_order_moment_sequence_name: str,
        second_order_moment_sequence_name: str,
    ) -> str:
        return _add(
            "adamw.updated_flag",
            lambda rate, step, parameters, gradients, first, second: _core.AdamWOptimizer(
                rate, step, parameters, gradients, first, second, *self._settings
            ),
            learning_rate_name,
            step_name,
            parameter_sequence_name,
            gradient_sequence_name,
            first_order_moment_sequence_name,
            second_order_moment_sequence_name,
        )


class SGDOptimizer(Block):
    """The node alone, without the model's inputs."""

    def build(self, learning_rate_name: str, params_name: str, gradients_name: str) -> str:
        names = learning_rate_name, params_name, gradients_name
        return _add("update_completed", _core.SgdOptimizer, *names)


class _Optimizer(ForwardBlock):
    def __init__(self, clip_grad: Block | None = None) -> None:
        super().__init__()
        self._clip_grad = clip_grad

    def _add_inputs(self, parameters: _Parameters, moments: int) -> list[str]:
        """Adds what the runtime feeds, used or not. Returns the names, with clipped gradients."""
        if not isinstance(parameters, tuple | list) or len(parameters) != 2:
            raise wrong_type(
                "parameters", "the two lists of TrainingBlock.parameters()", parameters
            )
        # The runtime trains nothing but float32.
        element = parameters[0][0].data_type if parameters[0] else onnx.TensorProto.FLOAT
        if element != onnx.TensorProto.FLOAT:
            raise ModelError(
                f"ONNX Runtime's optimizers take only float32, which {parameters[0][0].name!r} is "
                "not. Export the model in float32."
            )
        ports = _core.OrtOptimizerInputs(moments)
        for port in ports:
            declare = (
                helper.make_tensor_sequence_value_info
                if port.type.is_sequence
                else helper.make_tensor_value_info
            )
            shape = None if port.type.shape is None else [dim.constant() for dim in port.type.shape]
            self.base.graph.input.append(declare(port.name, int(port.type.dtype), shape))
        clip = self._clip_grad
        return [str(clip(p.name)) if clip and p.role == "gradient" else p.name for p in ports]

    def _as_options(self) -> dict[str, object] | None:
        """The keywords of generate_artifacts that say the same, unless a subclass changes it."""
        if type(self) not in (AdamW, SGD):
            return None
        if type(self._clip_grad) is ClipGradNorm:
            return {"clip_grad_norm": self._clip_grad._max_norm}
        return {} if self._clip_grad is None else None


class AdamW(_Optimizer):
    """Call it with `TrainingBlock.parameters()` within `empty_base()`."""

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: Block | None = None,
    ) -> None:
        super().__init__(clip_grad)
        self._node = AdamWOptimizer(bias_correction, betas, eps, weight_decay)

    def build(self, parameters: _Parameters) -> str:
        return str(self._node(*self._add_inputs(parameters, moments=2)))

    def _as_options(self) -> dict[str, object] | None:
        options = super()._as_options()
        names = "betas", "eps", "weight_decay", "bias_correction"
        return None if options is None else options | dict(zip(names, self._node._settings))


class SGD(_Optimizer):
    """Call it with `TrainingBlock.parameters()` within `empty_base()`."""

    def build(self, parameters: _Parameters) -> str:
        rate, _, weights, gradients, _ = self._add_inputs(parameters, moments=1)
        return str(SGDOptimizer()(rate, weights, gradients))
