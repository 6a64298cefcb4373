"""Ties, singular points and quantization, where PyTorch's convention is the specification."""

import numpy as np
import torch
from gradient_oracles import Case, Fixed
from support import normal
from torch.nn import functional as F

INF = np.inf


def floats(*values):
    return np.array(values, np.float32)


def at(points, nodes, oracle, **arguments):
    return Case(nodes, x=floats(*points), oracle=oracle, **arguments)


TIED = ([1, 3, 3, 0], [2, 2, 2, 2])
ZEROS = ([0, 0, 0], [1, 0, -2])
TIES = [
    *(
        at([-1, 0, 1], f"y = {op}(x)", oracle)
        for op, oracle in [
            ("Relu", lambda x: x.relu()),
            ("Abs", lambda x: x.abs()),
            ("LeakyRelu", lambda x: F.leaky_relu(x)),
            ("Elu<alpha=0.5>", lambda x: F.elu(x, 0.5)),
            ("Selu", lambda x: F.selu(x)),
            ("Celu<alpha=0.5>", lambda x: F.celu(x, 0.5)),
            ("ThresholdedRelu", lambda x: F.threshold(x, 1, 0)),
            ("Shrink<lambd=1.0,bias=1.0>", lambda x: F.softshrink(x, 1)),
        ]
    ),
    at([-3, 0, 3], "y = HardSwish(x)", lambda x: F.hardswish(x)),
    at([-2, 0, 2], "y = HardSigmoid<alpha=0.25>(x)", lambda x: F.hardsigmoid(x * 1.5)),
    at([-1, 0, 1], "y = PRelu(x, s)", lambda x, s: F.prelu(x, s), s=(1,)),
    at(
        [-2, -1, 0, 1, 2],
        "y = Clip(x, low, high)",
        lambda x, low, high: x.clamp(low, high),
        low=np.float32(-1),
        high=np.float32(1),
    ),
    at([1, 2, 3], "y = Max(x, b)", lambda x, b: x.maximum(b), b=floats(2)),
    at([1, 2, 3], "y = Min(x, b)", lambda x, b: x.minimum(b), b=floats(1, 0, 3)),
    at(TIED, "y = ReduceMax(x, axes)", lambda x: x.amax(1, True), axes=[1]),
    at(TIED, "y = ReduceMin<keepdims=0>(x, axes)", lambda x: x.amin(1), axes=[1]),
    at([TIED], "y = MaxPool<kernel_shape=[2]>(x)", lambda x: F.max_pool1d(x, 2, 1)),
    at(
        [2, 5],
        'y = ScatterElements<reduction="max">(x, i, u)',
        lambda x, i, u: x.scatter_reduce(0, i, u, "amax"),
        i=np.array([0, 0, 1, 1]),
        u=floats(2, 1, 7, 7),
    ),
]

SINGULAR_POINTS = [
    at([*ZEROS, [1, 2, 3]], "y = ReduceProd(x, axes)", lambda x: x.prod(1, True), axes=[1]),
    at(ZEROS, "y = ReduceL2(x, axes)", lambda x: x.norm(dim=1, keepdim=True), axes=[1]),
    at(ZEROS, "y = ReduceL1(x, axes)", lambda x: x.norm(1, 1, True), axes=[1]),
    at([ZEROS], "y = GlobalLpPool(x)", lambda x: x.norm(dim=2, keepdim=True)),
    at([0, 0, 0, 2], "y = Pow(x, p)", lambda x, p: x**p, p=floats(0, 1, 2, 0)),
    at([0, -2], "y = Pow(x, p)", lambda x: x**0, p=[0.0]),
    at([0, -2], "y = Pow(x, p)", lambda x: x**2, p=[2.0]),
    at([[1, 2], [2, 4]], "y = Det(x)", lambda x: x[0, 0] * x[1, 1] - x[0, 1] * x[1, 0]),
    *(
        at([-200, -30, 30, 200], f"y = {op}(x)", oracle)
        for op, oracle in [
            ("Sigmoid", lambda x: x.sigmoid()),
            ("Tanh", lambda x: x.tanh()),
            ("Softplus", lambda x: F.softplus(x)),
            ("Mish", lambda x: F.mish(x)),
            ("Elu", lambda x: F.elu(x)),
            ("Selu", lambda x: F.selu(x)),
            ("Celu", lambda x: F.celu(x)),
            ("Gelu", lambda x: F.gelu(x)),
            ('Gelu<approximate="tanh">', lambda x: F.gelu(x, approximate="tanh")),
            ("LogSoftmax", lambda x: x.log_softmax(0)),
            ("ReduceLogSumExp", lambda x: x.logsumexp(0, True)),
        ]
    ),
    at([-200, 150, -30, 200], "y = LogCumSumExp(x)", lambda x: x.logcumsumexp(0), opset=29),
    at(
        [1, 2, 3],
        "y = Where(c, x, infinite)",
        lambda x, c: x.where(c, 0),
        c=np.array([True] * 3),
        infinite=[INF],
    ),
    at(
        [0, 2, -1],
        "c = Greater(x, zero) safe = Where(c, x, one) l = Log(safe) y = Where(c, l, x)",
        lambda x: x.where(x > 0, 1).log().where(x > 0, x),
        zero=[0.0],
        one=[1.0],
    ),
    Case(
        "y = LayerNormalization(x, S)",
        x=floats([2, 2, 2], [1, 2, 4]),
        S=(3,),
        oracle=lambda x, S: F.layer_norm(x, [3], S),
    ),
]

CAUSAL = np.where(np.tri(3, dtype=bool), 0, -INF).astype(np.float32)
FIRST_ROW_HIDDEN = np.tri(3, k=-1, dtype=bool)
QKV = {"q": (1, 2, 3, 2), "k": (1, 2, 3, 2), "v": (1, 2, 3, 2)}
MASKS = [
    Case(
        "s = Add(x, mask) y = Softmax(s)",
        x=(3, 3),
        mask=Fixed(CAUSAL),
        oracle=lambda x, mask: (x + mask).softmax(-1),
    ),
    Case(
        "s = Add(x, mask) y = ReduceLogSumExp(s, axes)",
        x=(3, 3),
        mask=Fixed(CAUSAL),
        axes=[1],
        oracle=lambda x, mask: (x + mask).logsumexp(1, True),
    ),
    Case(
        "s = Add(x, mask) y = SoftmaxCrossEntropyLoss(s, t)",
        x=(3, 3),
        mask=Fixed(CAUSAL),
        t=np.array([0, 1, 0]),
        oracle=lambda x, mask, t: F.cross_entropy(x + mask, t),
    ),
    *(
        Case(
            "y = Attention(q, k, v, mask)",
            **QKV,
            mask=mask,
            opset=opset,
            oracle=lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
        )
        for mask, opset in [(Fixed(CAUSAL), 23), (FIRST_ROW_HIDDEN, 23), (FIRST_ROW_HIDDEN, 24)]
    ),
]


def straight_through(x, scale, zero, low, high):
    """Fake quantization whose gradient is one, except where the value saturates."""
    levels = (x / scale).round() + zero
    rounded = ((levels.clamp(low, high) - zero) * scale).detach()
    return rounded + (x - x.detach()) * ((levels >= low) & (levels <= high))


def dynamically_quantized(x):
    low, high = x.min().clamp(max=0).detach(), x.max().clamp(min=0).detach()
    scale = (high - low) / 255
    return straight_through(x, scale, (-low / scale).round(), -INF, INF)


INT8_WEIGHT = (normal(4, 3) * 40).astype(np.int8)
UINT8_WEIGHT = (INT8_WEIGHT.astype(int) // 2 + 120).astype(np.uint8)
LEVELS = {"s": Fixed(np.float32(2**-6)), "z": Fixed(np.uint8(120))}


def on_levels(x):
    return straight_through(x, 2**-6, 120, 0, 255)


QUANTIZATION = [
    *(
        Case(
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
            x=(3, 4),
            s=Fixed(np.float32(0.006)),
            z=Fixed(zero),
            opset=opset,
            oracle=lambda x, s, z: straight_through(
                x, s, z.double(), torch.iinfo(z.dtype).min, torch.iinfo(z.dtype).max
            ),
        )
        for zero, opset in [(np.uint8(100), 10), (np.int8(-20), 13), (np.int16(32700), 21)]
    ),
    Case(
        "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
        x=(3, 4),
        s=Fixed(np.float32(0.004)),
        oracle=lambda x, s: straight_through(x, s, 0, 0, 255),
    ),
    Case(
        "q = QuantizeLinear<axis=0>(x, s, z) y = DequantizeLinear<axis=0>(q, s, z)",
        x=(2, 5),
        s=[0.004, 0.1],
        z=Fixed(np.int8([3, -5])),
        oracle=lambda x, s, z: straight_through(x, s[:, None], z[:, None], -128, 127),
    ),
    Case(
        "q = QuantizeLinear<block_size=2>(x, s, z) y = DequantizeLinear<block_size=2>(q, s, z)",
        x=(2, 4),
        s=[[0.004, 0.1], [0.05, 0.002]],
        z=Fixed(np.zeros((2, 2), np.int8)),
        oracle=lambda x, s: straight_through(x, s.repeat_interleave(2, 1), 0, -128, 127),
    ),
    Case(
        "q = QuantizeLinear(x, s, z) t = Transpose(q) y = DequantizeLinear(t, s, z)",
        x=(2, 3),
        s=Fixed(np.float32(0.006)),
        z=Fixed(np.int8(0)),
        oracle=lambda x, s: straight_through(x, s, 0, -128, 127).T,
    ),
    Case(
        "w = DequantizeLinear(q, s) y = Mul(x, w)",
        x=(4, 3),
        q=Fixed(INT8_WEIGHT),
        s=(3,),
        oracle=lambda x, q, s: x * q * s,
    ),
    Case(
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        x=(2, 4),
        oracle=dynamically_quantized,
    ),
    Case(
        """q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z, w_zero)
        f = Cast<to=1>(p)  scale = Mul(s, w_scale)  y = Mul(f, scale)""",
        x=(2, 2, 4),
        w=Fixed(INT8_WEIGHT // 2),
        w_zero=Fixed(np.int8(3)),
        w_scale=[0.01, 0.02, 0.03],
        oracle=lambda x, w, w_scale: dynamically_quantized(x) @ ((w - 3) * w_scale),
    ),
    Case(
        """q, s, z = DynamicQuantizeLinear(x)  p = ConvInteger<pads=[1,0,1,0]>(q, w, z)
        f = Cast<to=1>(p)  scale = Mul(s, w_scale)  y = Mul(f, scale)""",
        x=(1, 2, 3, 3),
        w=Fixed(np.abs(INT8_WEIGHT).astype(np.uint8).reshape(1, 2, 3, 2)),
        w_scale=[0.01],
        oracle=lambda x, w: F.conv2d(dynamically_quantized(x), w.double() * 0.01, padding=(1, 0)),
    ),
    *(
        Case(
            nodes,
            x=(2, 4),
            w=Fixed(INT8_WEIGHT // 2),
            w_zero=Fixed(np.int8(3)),
            w_scale=[0.01, 0.02, 0.03],
            B=(3,),
            oracle=lambda x, w, w_scale, B: dynamically_quantized(x) @ ((w - 3) * w_scale) + B,
        )
        for nodes in (
            "y = com.microsoft.DynamicQuantizeMatMul(x, w, w_scale, w_zero, B)",
            """q, s, z = DynamicQuantizeLinear(x)
            y = com.microsoft.MatMulIntegerToFloat(q, w, s, w_scale, z, w_zero, B)""",
        )
    ),
    Case(
        """q = com.microsoft.QuantizeLinear(x, s, z)
        y = com.microsoft.DequantizeLinear(q, s, z)""",
        x=(3, 4),
        **LEVELS,
        oracle=lambda x: on_levels(x),
    ),
    Case(
        """q = QuantizeLinear(x, s, z)  p = QLinearMatMul(q, s, z, w, w_scale, z, s, z)
        y = DequantizeLinear(p, s, z)""",
        x=(2, 4),
        opset=19,  # At 21, onnxruntime 1.19.2 has no kernel for it.
        w=Fixed(UINT8_WEIGHT),
        w_scale=Fixed(np.float32(0.0137)),
        **LEVELS,
        oracle=lambda x, w, w_scale: on_levels(on_levels(x) @ ((w.double() - 120) * w_scale)),
    ),
    Case(
        """q = QuantizeLinear(x, s, z)  p = QLinearConv(q, s, z, w, w_scale, z, s, z)
        y = DequantizeLinear(p, s, z)""",
        x=(1, 2, 4, 3),
        w=Fixed(UINT8_WEIGHT.reshape(1, 2, 3, 2)),
        w_scale=Fixed(np.float32(0.0137)),
        **LEVELS,
        oracle=lambda x, w, w_scale: on_levels(
            F.conv2d(on_levels(x), (w.double() - 120) * w_scale)
        ),
    ),
]

SINGULAR_CASES = [*TIES, *SINGULAR_POINTS, *MASKS, *QUANTIZATION]
