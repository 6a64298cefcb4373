"""Block, and the blocks that add one operator. Blocks take and return the names of tensors."""

import abc
import copy
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxgrad import _core
from onnxgrad._arguments import choice, wrong_type
from onnxgrad.errors import OptionError
from onnxgrad.onnxblock import _graph, model_accessor

_NEW_LAYER_KEY = "onnxgrad.new_layer"  # The library looks for it in an initializer's metadata.

# The model for which some block's `build` is running.
_building: ContextVar[model_accessor.ModelAccessor | None] = ContextVar("building", default=None)


class Block(abc.ABC):
    """Adds to the model of the enclosing `onnxblock.base`. Subclasses define `build`.

    Attributes:
        base: That model, once the block is called. `build` may append to it directly.
    """

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "temp.onnx") -> None:
        """`temp_file_name` is accepted as in onnxblock, but no such file is written."""
        if os.path.isabs(temp_file_name):
            raise OptionError(f"temp_file_name must be relative, not {temp_file_name!r}")
        self.base = None  # type: ignore[assignment]

    @abc.abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Adds the nodes, and returns the name of the result or a tuple of names."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `build`. The outermost call then checks the model."""
        accessor = model_accessor.current()
        self.base = accessor.model
        is_outermost = _building.get() is not accessor
        token = _building.set(accessor)
        try:
            result = self.build(*args, **kwargs)
        finally:
            _building.reset(token)
        if is_outermost:
            _graph.inferred_graph(accessor.model, accessor.origin)
        return result

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        """A copy of the model with a value_info for each value."""
        accessor = model_accessor.current()
        inferred = _graph.inferred_graph(accessor.model, accessor.origin)
        model = copy.deepcopy(accessor.model)
        for field in ("node", "value_info", "output"):
            model.graph.ClearField(field)
            getattr(model.graph, field).extend(getattr(inferred, field))
        return model


def _add_node(op_type: str, inputs: Sequence[str], domain: str = "", **attributes: Any) -> str:
    for name in inputs:
        if not isinstance(name, str):
            raise wrong_type(f"an input of {op_type}", "a tensor's name", name)
    accessor = model_accessor.current()
    output = accessor.new_name(f"{op_type.lower()}_output")
    node = helper.make_node(
        op_type, inputs, [output], f"{output}/{op_type}", domain=domain or None, **attributes
    )
    accessor.model.graph.node.append(node)
    return output


def _add_initializer(token: str, values: Any) -> str:
    accessor = model_accessor.current()
    name = accessor.new_name(token)
    tensor = numpy_helper.from_array(np.asarray(values, np.float32), name)
    accessor.model.graph.initializer.append(tensor)
    return name


def _infer() -> _graph.Infos:
    accessor = model_accessor.current()
    return _graph.infer(accessor.model, accessor.origin)


def _add_library_block(
    token: str, body: Callable[..., _core.Value], inputs: Sequence[onnx.ValueInfoProto]
) -> str:
    """Adds a block of the C++ library, which `body` calls with the inputs' values."""
    accessor = model_accessor.current()
    return _graph.add_library_block(accessor.model, body, inputs, accessor.new_name(token))


class _Binary(Block):
    _op_type: str

    def build(self, input_name1: str, input_name2: str) -> str:
        return _add_node(self._op_type, [input_name1, input_name2])


class Add(_Binary):
    _op_type = "Add"


class Sub(_Binary):
    _op_type = "Sub"


class Mul(_Binary):
    _op_type = "Mul"


class Div(_Binary):
    _op_type = "Div"


class _Unary(Block):
    _op_type: str

    def build(self, input_name: str) -> str:
        return _add_node(self._op_type, [input_name])


class Sigmoid(_Unary):
    _op_type = "Sigmoid"


class Log(_Unary):
    _op_type = "Log"


class Neg(_Unary):
    _op_type = "Neg"


class Abs(_Unary):
    _op_type = "Abs"


class _Reduction(Block):
    _op_type: str

    def __init__(self, keepdims: bool = True) -> None:
        super().__init__()
        self._keepdims = keepdims

    def build(self, input_name: str) -> str:
        return _add_node(self._op_type, [input_name], keepdims=int(self._keepdims))


class ReduceMean(_Reduction):
    """The mean over all axes."""

    _op_type = "ReduceMean"


class ReduceSum(_Reduction):
    """The sum over all axes."""

    _op_type = "ReduceSum"


class Pow(Block):
    def __init__(self, exponent: float) -> None:
        super().__init__()
        self._exponent = exponent

    def build(self, pow_input_name: str) -> str:
        return _add_node(
            "Pow", [pow_input_name, _add_initializer("pow_exponent", [self._exponent])]
        )


class Constant(Block):
    """A float32 initializer of the shape [1]."""

    def __init__(self, value_float: float) -> None:
        super().__init__()
        self._value = value_float

    def build(self) -> str:
        return _add_initializer("constant", [self._value])


class Clip(Block):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        super().__init__()
        self._bounds = {"min": clip_min, "max": clip_max}

    def build(self, clip_input_name: str) -> str:
        if _graph.standard_opset(self.base) < 11:
            given: dict[str, Any] = {k: float(v) for k, v in self._bounds.items() if v is not None}
            return _add_node("Clip", [clip_input_name], **given)
        bounds = [
            "" if bound is None else _add_initializer(f"clip_{side}", bound)
            for side, bound in self._bounds.items()
        ]
        return _add_node("Clip", [clip_input_name, *bounds])


class Cast(Block):
    def __init__(self, to: int) -> None:
        super().__init__()
        self._to = to

    def build(self, cast_input_name: str) -> str:
        return _add_node("Cast", [cast_input_name], to=self._to)


class Linear(Block):
    """A Gemm whose weight and bias are drawn anew at each call. They train beside adapters too.

    Args:
        name: Of the output. The parameters are then "NAME.weight" and "NAME.bias".
        start: "torch" is torch.nn.Linear's. "normal" has a deviation of 1, as in onnxblock, and
            learns far worse.
        seed: Without one, the numbers come from numpy's global generator.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        alpha: float = 1.0,
        beta: float = 1.0,
        *,
        name: str | None = None,
        start: Literal["normal", "torch"] = "torch",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._shapes: dict[str, tuple[int, ...]] = {"weight": (in_features, out_features)}
        if bias:
            self._shapes["bias"] = (out_features,)
        self._alpha, self._beta = float(alpha), float(beta)
        self._name = name
        self._bound = choice("start", start, {"normal": None, "torch": max(in_features, 1) ** -0.5})
        self._random = np.random if seed is None else np.random.default_rng(seed)

    def build(self, linear_input_name: str) -> str:
        graph, weights = self.base.graph, []
        for role, shape in self._shapes.items():
            values = (
                self._random.standard_normal(shape)
                if self._bound is None
                else self._random.uniform(-self._bound, self._bound, shape)
            )
            _add_initializer(f"linear.{role}", values)
            weight = graph.initializer[-1]
            weight.name = f"{self._name}.{role}" if self._name else weight.name
            weight.metadata_props.add(key=_NEW_LAYER_KEY)
            weights.append(weight.name)
        _add_node("Gemm", [linear_input_name, *weights], alpha=self._alpha, beta=self._beta)
        outputs = graph.node[-1].output
        outputs[0] = self._name or outputs[0]
        return str(outputs[0])


class InputLike(Block):
    """A new graph input with the type and shape of the tensor `like`."""

    def __init__(self, like: str) -> None:
        super().__init__()
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        info = _graph.find(_infer(), self._like)
        info.name = input_name or model_accessor.current().new_name("input")
        self.base.graph.input.append(info)
        return str(info.name)


class PassThrough(Block):
    def build(self, *input_names: str) -> tuple[str, ...]:
        return input_names


class SequenceConstruct(Block):
    def build(self, *sequence_input_names: str) -> str:
        return _add_node("SequenceConstruct", sequence_input_names)


class ReduceAllL2(Block):
    """The joint L2 norm of the tensors, as an operator of onnxruntime-training."""

    def build(self, *reduce_node_input_names: str) -> str:
        _graph.import_domain(self.base, "com.microsoft", 1)
        norm = _add_node("ReduceAllL2", reduce_node_input_names, domain="com.microsoft")
        info = helper.make_tensor_value_info(norm, onnx.TensorProto.FLOAT, [1])
        self.base.graph.value_info.append(info)
        return norm


class LabelEncoder(Block):
    """Maps each of the keys to its value, and anything else to the default of the values' type."""

    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        keys_floats: Sequence[float] | None = None,
        keys_int64s: Sequence[int] | None = None,
        keys_strings: Sequence[str] | None = None,
        values_floats: Sequence[float] | None = None,
        values_int64s: Sequence[int] | None = None,
        values_strings: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        # make_node skips None, and tells an attribute's type from its Python type.
        self._attributes: dict[str, Any] = {
            "default_float": float(default_float),
            "default_int64": default_int64,
            "default_string": default_string,
            "keys_floats": None if keys_floats is None else list(map(float, keys_floats)),
            "keys_int64s": keys_int64s,
            "keys_strings": keys_strings,
            "values_floats": None if values_floats is None else list(map(float, values_floats)),
            "values_int64s": values_int64s,
            "values_strings": values_strings,
        }

    def build(self, label_encoder_input_name: str) -> str:
        _graph.import_domain(self.base, "ai.onnx.ml", 2)
        return _add_node(
            "LabelEncoder", [label_encoder_input_name], domain="ai.onnx.ml", **self._attributes
        )
