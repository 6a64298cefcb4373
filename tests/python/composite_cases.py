"""Spellings whose gradient is taken whole, near misses that must not be, and each fast form."""

import numpy as np
import torch
from gradient_oracles import Case, Fixed
from support import normal
from torch.nn import functional as F


def _numbers(**numbers):
    return {name: Fixed(np.float32(number)) for name, number in numbers.items()}


def _gelu(root=2**0.5, half=0.5):
    return Case(
        f"u = Div(x, root)  e = Erf(u)  p = Add(e, one)  q = Mul(x, p)  y = Mul(q, half) # {root}",
        oracle=lambda x: x * (1 + (x / root).erf()) * half,
        x=(3, 4),
        **_numbers(root=root, one=1, half=half),
    )


def _tanh_gelu(cubic=0.044715):
    return Case(
        f"""h = Mul(half, x)  c = Pow(x, three)  d = Mul(c, cubic)  s = Add(x, d) # {cubic}
        u = Mul(s, scale)  t = Tanh(u)  p = Add(one, t)  y = Mul(h, p)""",
        x=(3, 4),
        **_numbers(half=0.5, three=3, cubic=cubic, scale=(2 / np.pi) ** 0.5, one=1),
    )


def _norm(centering="d = Identity(x)", axis=-1, tail="y = Mul(u, W)", **weights):
    return Case(
        f"""{centering}  s = Pow(d, two)  v = ReduceMean(s, axes)  e = Add(v, epsilon) # {axis}
        r = Sqrt(e)  u = Div(d, r)  {tail}""",
        x=(2, 4, 4),
        axes=[axis],
        **_numbers(two=2, epsilon=0.01),
        **(weights or {"W": (4,)}),
    )


_CENTERED = "m = ReduceMean(x, axes)  d = Sub(x, m)"

# Each with the operators of its spelling that the training model no longer has.
RECOGNIZED = [
    (_gelu(), {"Div"}),
    (_tanh_gelu(), {"Pow"}),
    (_norm(), {"Pow"}),
    (_norm(_CENTERED, tail="w = Mul(W, u)  y = Add(B, w)", W=(4,), B=(4,)), {"Pow", "Sqrt"}),
    (
        Case(
            "p = LogSoftmax<axis=1>(x)  y = GatherElements<axis=1>(p, i)",
            oracle=lambda x, i: x.log_softmax(1).gather(1, i % 3),
            x=(2, 3, 2),
            i=np.array([[[2, 0]], [[-1, 1]]]),
        ),
        {"ReduceMean"},
    ),
]

_HIDDEN_ROW = np.array([[0, -np.inf, 0], [-np.inf] * 3], np.float32)


def _convolution(channels, outputs, kernel, size, **settings):
    settings = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | settings
    attributes = (
        f"strides={[settings['stride']] * 2}, pads={[settings['padding']] * 4}, "
        f"dilations={[settings['dilation']] * 2}, group={settings['groups']}"
    )
    return Case(
        f"y = Conv<{attributes}>(x, W, B)",
        oracle=lambda x, W, B: F.conv2d(x, W, B, **settings),
        x=(2, channels, size, size + 1),
        W=(outputs, channels // settings["groups"], *kernel),
        B=(outputs,),
    )


def _pinned_channels(case):
    """The same with x as a weight, whose channels are known under symbolic shapes too."""
    return Case(
        case.nodes.replace("(x,", "(X,"),
        oracle=lambda X, W, B: case.oracle(X, W, B),
        **{"X" if name == "x" else name: array for name, array in case.variables.items()},
    )


COMPOSITE_CASES = [
    *(case for case, _ in RECOGNIZED),
    _gelu(root=1.41),
    _gelu(half=0.6),
    _tanh_gelu(cubic=0.045),
    _norm(axis=1),
    _norm(W=(4, 1)),
    _norm("m = ReduceMean<keepdims=0>(x, axes)  n = Unsqueeze(m, axes)  d = Sub(n, x)"),
    Case("s = Sigmoid(x)  y = Mul(x, s)", x=(3, 4)),
    Case("a = Mul(x, alpha)  s = Sigmoid(a)  y = Mul(s, x)", x=(3, 4), **_numbers(alpha=-1.7)),
    Case("s = Sigmoid(x)  y = Mul(x, s)", outputs="y, s", x=(2, 4)),
    Case("s = Sigmoid(x)  y = Mul(z, s)", x=(3, 4), z=(3, 4)),
    Case("a = Mul(x, Alpha)  s = Sigmoid(a)  y = Mul(s, x)", x=(3, 4), Alpha=()),
    Case(
        "p = LogSoftmax(x)  y = GatherElements<axis=1>(p, i)",
        oracle=lambda x, i: x.log_softmax(1).gather(1, i),
        x=(2, 3),
        i=np.array([[2, 2], [0, 1]]),
    ),
    Case(
        "a = Add(x, mask)  s = Softmax(a)  y = Where(hidden, zero, s)",
        oracle=lambda x, mask: torch.stack([(x[0] + mask[0]).softmax(0), x[1] * 0]),
        x=(2, 3),
        mask=Fixed(_HIDDEN_ROW),
        hidden=Fixed([[False], [True]]),
        **_numbers(zero=0),
    ),
    # The infinite slope of the root at zero must not get through the closed gate.
    Case("r = Relu(x)  s = Add(r, r)  y = Sqrt(s)", oracle=lambda x: (2 * x.relu()).sqrt(), x=(9,)),
    Case(
        "s = Sigmoid(x)  y = Log(s)",
        oracle=lambda x: F.logsigmoid(x),
        x=np.float32([-40, -1, 0, 30]),
    ),
    # A variance that is lost beside the mean, and none at all.
    Case(
        "y = LayerNormalization<epsilon=1e-6>(x, W)",
        oracle=lambda x, W: F.layer_norm(x, [24], W, eps=1e-6),
        x=np.stack([normal(24) + 100, np.full(24, 3.25, np.float32)]),
        W=(24,),
    ),
    # An expert that gets no token.
    Case(
        "n = NonZero(chosen)  i = Squeeze(n, first)  r = Gather(x, i)  m = MatMul(r, W)  "
        "t = ReduceSum<keepdims=0>(m, first)  y = Add(t, B)",
        oracle=lambda x, W, B: (x[:0] @ W).sum(0) + B,
        x=(2, 3),
        W=(3, 4),
        B=(4,),
        chosen=np.zeros(2, bool),
        first=[0],
    ),
    Case("y = Unsqueeze(x, a)", oracle=lambda x: x[:, None], x=(2, 3), a=Fixed(np.array(1))),
    Case("t = Transpose(W)  y = MatMul(x, t)", x=(2, 3, 4), W=(5, 4)),
    Case("s = Transpose(x)  t = Transpose(W)  y = Gemm<transB=1>(s, t)", x=(4, 3), W=(4, 5)),
    _convolution(3, 4, (1, 1), 3),
    _convolution(3, 4, (1, 1), 3, padding=1),
    _convolution(4, 8, (3, 2), 5, groups=4, padding=1),
    _convolution(4, 4, (3, 3), 6, groups=4, stride=2, padding=1, dilation=2),
    _convolution(4, 6, (2, 3), 5, groups=2, padding=3),
    _pinned_channels(_convolution(16, 2, (3, 2), 6, padding=1, dilation=2)),
    _pinned_channels(_convolution(16, 3, (3, 3), 7, stride=3, padding=1)),
    _pinned_channels(_convolution(16, 3, (1, 1), 4, stride=2)),
    Case(
        "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 1, 0]>(X, W)",
        oracle=lambda X, W: F.conv_transpose2d(X, W, stride=2, padding=(1, 0)),
        X=normal(2, 3, 3, 2),
        W=(3, 16, 3, 2),
    ),
]
