"""Writes a Llama-shaped ONNX model of any size without holding its weights in memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from string import Template

# The graph is ONNX text. In a layer, @ stands for the layer's prefix.
_START = """
<ir_version: 8, opset_import: ["" : 18]>
decoder (int64[batch, sequence] input_ids) => (float[batch, sequence, $vocabulary] logits) {
  zero = Constant <value_int = 0> ()
  one = Constant <value_int = 1> ()
  second_axis = Constant <value_ints = [1]> ()
  last_axis = Constant <value_ints = [-1]> ()
  by_head = Constant <value_ints = [0, 0, $heads, $head_size]> ()
  by_token = Constant <value_ints = [0, 0, $hidden]> ()
  two = Constant <value_float = 2.0> ()
  epsilon = Constant <value_float = 0.00001> ()
  scale = Constant <value_float = $scale> ()
  frequencies = Constant <value_floats = $frequencies> ()

  ids_shape = Shape (input_ids)
  length = Gather (ids_shape, one)
  steps = Range (zero, length, one)
  positions = Cast <to = 1> (steps)
  position_column = Unsqueeze (positions, second_axis)
  angles = Mul (position_column, frequencies)
  cos = Cos (angles)
  sin = Sin (angles)
  lengths = Unsqueeze (length, last_axis)
  mask_shape = Concat <axis = 0> (lengths, lengths)
  all_masked = ConstantOfShape <value = float[1] {-1e30}> (mask_shape)
  mask = Trilu <upper = 1> (all_masked, one)
  embedded = Gather (embed_tokens_weight, input_ids)
"""

_NORM = """
  ${y}_squares = Pow ($x, two)
  ${y}_mean = ReduceMean (${y}_squares, last_axis)
  ${y}_padded = Add (${y}_mean, epsilon)
  ${y}_rms = Sqrt (${y}_padded)
  ${y}_unit = Div ($x, ${y}_rms)
  $y = Mul (${y}_unit, ${y}_weight)
"""

_HEADS = """
  @${p}_flat = MatMul (@input_norm, @${p}_proj_weight)
  @${p}_split = Reshape (@${p}_flat, by_head)
  @$p = Transpose <perm = [0, 2, 1, 3]> (@${p}_split)
"""

_ROTARY = """
  @${p}_first, @${p}_second = Split <axis = -1, num_outputs = 2> (@$p)
  @${p}_first_cos = Mul (@${p}_first, cos)
  @${p}_first_sin = Mul (@${p}_first, sin)
  @${p}_second_cos = Mul (@${p}_second, cos)
  @${p}_second_sin = Mul (@${p}_second, sin)
  @${p}_real = Sub (@${p}_first_cos, @${p}_second_sin)
  @${p}_imaginary = Add (@${p}_first_sin, @${p}_second_cos)
  @${p}_rotated = Concat <axis = -1> (@${p}_real, @${p}_imaginary)
"""

_ATTENTION = """
  @k_transposed = Transpose <perm = [0, 1, 3, 2]> (@k_rotated)
  @products = MatMul (@q_rotated, @k_transposed)
  @scaled = Mul (@products, scale)
  @masked = Add (@scaled, mask)
  @attention = Softmax (@masked)
  @mixed = MatMul (@attention, @v)
  @mixed_by_token = Transpose <perm = [0, 2, 1, 3]> (@mixed)
  @mixed_flat = Reshape (@mixed_by_token, by_token)
  @o = MatMul (@mixed_flat, @o_proj_weight)
  @attended = Add ($x, @o)
"""

_FEED_FORWARD = """
  @gate = MatMul (@post_attention_norm, @gate_proj_weight)
  @up = MatMul (@post_attention_norm, @up_proj_weight)
  @gate_sigmoid = Sigmoid (@gate)
  @silu = Mul (@gate, @gate_sigmoid)
  @gated = Mul (@silu, @up)
  @down = MatMul (@gated, @down_proj_weight)
  @output = Add (@attended, @down)
"""

_END = """
  logits = MatMul (norm, lm_head_weight)
}
"""

_NOISE_VALUES = 1 << 20  # Every weight is cut from repetitions of this many random numbers.


def _fill(text: str, **values: object) -> str:
    return Template(text).substitute(values)


def _layer(x: str) -> str:
    return "".join(
        [
            _fill(_NORM, x=x, y="@input_norm"),
            *(_fill(_HEADS, p=p) for p in "qkv"),
            *(_fill(_ROTARY, p=p) for p in "qk"),
            _fill(_ATTENTION, x=x),
            _fill(_NORM, x="@attended", y="@post_attention_norm"),
            _FEED_FORWARD,
        ]
    )


@dataclass(frozen=True)
class Decoder:
    """By default Llama-2-7B: 6,738,415,616 parameters."""

    layers: int = 32
    vocabulary: int = 32000
    hidden: int = 4096
    intermediate: int = 11008
    heads: int = 32

    @staticmethod
    def with_nodes(count: int) -> "Decoder":
        """A deep and narrow one, whose weights cost next to nothing."""
        layers = round(count / _layer("x").count(" (")) or 1
        return Decoder(layers, vocabulary=32, hidden=8, intermediate=16, heads=2)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, intermediate = self.hidden, self.intermediate
        layer = {
            "input_norm": (hidden,),
            **{f"{p}_proj": (hidden, hidden) for p in "qkvo"},
            "post_attention_norm": (hidden,),
            "gate_proj": (hidden, intermediate),
            "up_proj": (hidden, intermediate),
            "down_proj": (intermediate, hidden),
        }
        shapes = {
            "embed_tokens": (self.vocabulary, hidden),
            **{f"layer{i}_{name}": layer[name] for i in range(self.layers) for name in layer},
            "norm": (hidden,),
            "lm_head": (hidden, self.vocabulary),
        }
        return {f"{name}_weight": shape for name, shape in shapes.items()}

    @property
    def weight_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.weight_shapes().values()))

    def _text(self) -> str:
        head_size = self.hidden // self.heads
        parts = [
            _fill(
                _START,
                **vars(self),
                head_size=head_size,
                scale=head_size**-0.5,
                frequencies=[10000.0 ** (-i / head_size) for i in range(0, head_size, 2)],
            )
        ]
        x = "embedded"
        for index in range(self.layers):
            parts.append(_layer(x).replace("@", f"layer{index}_"))
            x = f"layer{index}_output"
        return "".join([*parts, _fill(_NORM, x=x, y="norm"), _END])

    def write(self, path: Path) -> int:
        """Writes the model and its data file beside it. Returns the number of nodes."""
        # Imported late: the launcher uses this class too, and its size counts in its children's.
        import numpy as np
        import onnx.parser

        model = onnx.parser.parse_model(self._text())
        noise = np.random.default_rng(0).normal(0, 0.02, _NOISE_VALUES).astype("<f4")
        location = f"{path.name}.data"
        with path.with_name(location).open("wb") as data:
            for name, shape in self.weight_shapes().items():
                count = math.prod(shape)
                tensor = model.graph.initializer.add(
                    name=name,
                    dims=shape,
                    data_type=onnx.TensorProto.FLOAT,
                    data_location=onnx.TensorProto.EXTERNAL,
                )
                place = {"location": location, "offset": data.tell(), "length": 4 * count}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                for written in range(0, count, _NOISE_VALUES):
                    data.write(noise[: count - written].data)
        path.write_bytes(model.SerializeToString())
        return len(model.graph.node)
