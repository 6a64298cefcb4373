"""The table of operator cases. support.Case explains the notation."""

import math

import numpy as np
import torch
from gradient_oracles import Case, Fixed
from support import normal, uniform
from torch.nn import functional as F

A = np.array
ORT = "onnxruntime"
END = 2**63 - 1
INDICES = A([[0, 2, 0], [-1, 2, 1]])
MASK = A([[True, False, True], [False, False, True]])


def positive(*shape, seed=0):
    return uniform(0.5, 2, *shape, seed=seed)


def spaced(*shape):
    """Distinct values, far enough apart for coarse finite differences."""
    size = math.prod(shape)
    values = (np.random.default_rng(size).permutation(size) - size / 2 + 0.25) * 0.05
    return values.reshape(shape).astype(np.float32)


def each(nodes, variants, separator=" | ", **arguments):
    """One case for each variant, which takes the place of $ in `nodes`."""
    return [Case(nodes.replace("$", part), **arguments) for part in variants.split(separator)]


ELEMENTWISE = [
    *each(
        "y = $(x)",
        "Abs Neg Exp Sin Cos Sinh Cosh Atan Asinh Tanh Sigmoid Relu Softplus Softsign Mish "
        "Identity HardSwish HardSigmoid HardSigmoid<alpha=0.7,beta=0.3> Elu Elu<alpha=0.4> Selu "
        "Selu<alpha=1.2,gamma=0.8> Celu Celu<alpha=2.0> LeakyRelu LeakyRelu<alpha=-0.3> Shrink "
        "Shrink<bias=0.2,lambd=0.8> ThresholdedRelu ThresholdedRelu<alpha=-0.5> "
        'Gelu<approximate="tanh">',
        " ",
        x=uniform(-3.5, 3.5, 3, 4),
    ),
    *each("y = $(x)", "Log Sqrt Reciprocal Acosh", " ", x=positive(2, 3) + 1),
    *each("y = $(x)", "Asin Acos Atanh Tan", " ", x=uniform(-0.9, 0.9, 2, 3)),
    Case("y = Erf(x)", x=(2, 3), oracle=lambda x: x.erf()),
    Case("y = Gelu(x)", x=(2, 3), oracle=lambda x: F.gelu(x)),
    *each("y = Swish$(x)", " | <alpha=1.7>", x=(2, 3), opset=24),
    *each("y = $(x)", "Log1p | Expm1", x=uniform(-0.9, 2, 2, 3), opset=29),
    Case("y = SwiGLU<alpha=0.7>(a, b)", a=(2, 3), b=(2, 3), opset=28),
    Case("y = GeGLU(a, b)", a=(2, 3), b=(2, 3), opset=29, oracle=lambda a, b: F.gelu(a) * b),
    Case('y = GeGLU<approximate="tanh">(a, b)', a=(2, 3), b=(2, 3), opset=29),
    *each("s = $(x) y = Mul(s, x)", "Floor Ceil Round Sign Hardmax", " ", x=(2, 3)),
    Case("d = Cast<to=11>(x) e = Exp(d) y = Cast<to=1>(e)", x=(2, 3)),
    Case("i = Cast<to=7>(x) f = Cast<to=1>(i) y = Mul(f, x)", x=normal(2, 3) * 3),
    Case("d = CastLike(x, like) y = Mul(d, like)", x=(2, 3), like=normal(3, dtype=np.float64)),
    Case("y = Clip(x)", x=(2, 3)),
    Case("y = Clip(x, low, high)", x=(3, 4), low=np.float32(-0.5), high=np.float32(0.6)),
    Case("y = Clip(x, low, high)", x=(3, 2), low=np.float32(0.5), high=np.float32(-0.6)),
    Case("y = Clip(x, low)", x=(3, 4), low=np.float32(-0.5)),
    Case('y = Clip(x, "", high)', x=(3, 4), high=np.float32(0.5)),
    Case("y = Dropout(x)", x=(2, 3)),
    Case("y = Dropout(x, r, t)", x=(2, 3), r=Fixed(np.float32(0.5)), t=np.bool_(False)),
    Case(
        # Scalar weights would be refused, since the length of y is inferred from them.
        "start = Squeeze(a) limit = Squeeze(b) delta = Squeeze(c) y = Range(start, limit, delta)",
        a=np.float32([0.3]),
        b=[2.5],
        c=np.float32([0.5]),
    ),
]

BROADCASTS = [
    *(
        Case(f"y = {op}(a, b)", a=positive(*a), b=positive(*b, seed=1))
        for op in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max")
        for a, b in [((2, 1, 3), (4, 1)), ((), (2, 3)), ((1, 3), (1, 3))]
    ),
    *each("y = $(x, x)", "Add Sub Mul Div Pow Max", " ", x=positive(2, 3)),
    *each("y = $(a, b, c)", "Sum Min Max", " ", a=(2, 1), b=(3,), c=(2, 2, 3)),
    Case("y = Mean(a, b, a)", a=(2, 3), b=(2, 3)),
    Case("y = Mean(a, b)", a=(2, 1), b=(3,), oracle=lambda a, b: (a + b) / 2),
    *each("y = $(a)", "Sum Mean Min Max", " ", a=(2, 3)),
    Case("y = Add(a, b)", a=(0, 3), b=(1, 3)),
    *(Case("y = Pow(x, p)", x=(2, 3), p=p) for p in ([2.0], [3.0], [1.0], [0.0], [-1.0], [3])),
    Case("y = Pow(x, p)", x=(2, 3), p=A([2, 0, 3])),
    Case("y = Pow(x, p)", x=positive(2, 3), p=normal(3, dtype=np.float64)),
    Case("y = Pow(base, x)", x=(2, 3), base=[2.5]),
    Case("y = Mod<fmod=1>(a, b)", a=normal(2, 3) * 4, b=A([0.7, -1.3, 0.9], np.float32)),
    Case(
        "y = Mod(a, b)",
        a=normal(2, 3) * 4,
        b=A([0.7, -1.3, 0.9], np.float32),
        opset=28,
        oracle=lambda a, b: a % b,
    ),
    *(Case("y = PRelu(x, s)", x=(2, 3, 4), s=s) for s in [(3, 1), (4,), (1,)]),
    Case("y = Where(c, a, b)", c=MASK, a=(2, 1, 1), b=(3,)),
    Case("y = Where(c, a, a)", c=MASK, a=(1, 3)),
    Case("c = Greater(a, b) y = Where(c, a, b)", a=(2, 3), b=()),
    Case("y = Expand(x, s)", x=(3, 1), s=[2, 1, 4]),
    Case("y = Expand(x, s)", x=(2, 1, 1), s=A([3, 1])),
    Case("s = Shape(b) e = Expand(a, s) y = Mul(e, b)", a=(1, 3), b=(2, 1)),
]

MATRICES = [
    # The weight's gradient sums over no rows.
    *each(
        "r = Slice(x, one, end)  $  t = ReduceSum<keepdims=0>(m, first)  y = Add(t, B)",
        "m = MatMul(r, W) | m = Gemm<transB=1>(r, W) | "
        "s = Transpose(r)  m = Gemm<transA=1>(s, W) | "
        "s = Transpose(r)  p = MatMul(W, s)  m = Transpose(p)",
        oracle=lambda x, W, B: (x[1:] @ W).sum(0) + B,
        x=(1, 3),
        W=(3, 3),
        B=(3,),
        one=[1],
        end=[END],
        first=[0],
    ),
    *(
        Case("y = MatMul(a, b)", a=a, b=b)
        for a, b in [
            ((2, 3), (3, 4)),
            ((2, 2, 3), (3, 4)),
            ((2, 3), (2, 3, 4)),
            ((2, 1, 2, 3), (3, 3, 2)),
            ((1, 2, 3), (2, 3, 1)),
            ((3,), (3,)),
            ((3,), (2, 3, 4)),
            ((2, 2, 3), (3,)),
            ((0, 2, 3), (3, 4)),
        ]
    ),
    Case("y = MatMul(x, W)", x=(2, 1, 2, 3), W=(3, 4)),
    Case("y = MatMul(x, x)", x=(2, 3, 3)),
    Case("t = Transpose(W) y = MatMul(x, t)", x=(2, 2, 3), W=(4, 3)),
    *each(
        "y = Gemm<$>(a, b, c)",
        "alpha=0.5,beta=2.0 transA=1 transB=1 transA=1,transB=1,alpha=-2.0 alpha=0.0 beta=0.0",
        " ",
        a=(3, 3),
        b=(3, 3),
        c=(3,),
    ),
    *(Case("y = Gemm(a, b, c)", a=(2, 3), b=(3, 4), c=c) for c in [(), (2, 1), (1, 4), (2, 4)]),
    Case("y = Gemm<transA=1,transB=1>(a, b)", a=(3, 2), b=(4, 3)),
    Case("y = Gemm<transB=1,beta=0.5>(a, b, c)", a=(2, 3), b=(4, 3), c=(4,), opset=29),
    *(
        Case(f'y = Einsum<equation="{equation}">({", ".join(shapes)})', **shapes)
        for equation, shapes in [
            ("bij,bjk->bik", {"a": (2, 2, 3), "b": (2, 3, 4)}),
            ("bij,bjk->bik", {"a": (1, 2, 3), "b": (2, 3, 4)}),
            ("kj, ji", {"a": (2, 3), "b": (3, 4)}),
            ("ij,k->i", {"a": (2, 3), "b": (4,)}),
            ("i,i", {"a": (3,), "b": (3,)}),
            ("ij->", {"a": (2, 3)}),
            ("ijk->kj", {"a": (2, 3, 4)}),
            ("ii->i", {"a": (3, 3)}),
            ("ii", {"a": (3, 3)}),
            ("...ii,i->...i", {"a": (2, 3, 3), "b": (3,)}),
            ("...ij,...jk->...ik", {"a": (2, 1, 2, 3), "b": (1, 3, 3, 2)}),
            ("aB,Bc,cd", {"a": (2, 3), "b": (3, 4), "c": (4, 2)}),
        ]
    ),
    *(Case("y = Det(x)", x=x) for x in [(1, 1), (3, 3), (2, 4, 4)]),
    Case("y = Det(x)", x=A([[0, 2, 1], [3, 0, 1], [1, 1, 0]], np.float32)),
    Case("y = GroupedMatMul(x, W, i, B)", x=(2, 3), W=(3, 3, 2), i=INDICES % 3, B=(3, 2), opset=29),
    Case("y = GroupedMatMul<transB=1>(x, W, i)", x=(2, 3), W=(3, 2, 3), i=INDICES % 3, opset=29),
]

REDUCE = "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()
REDUCTIONS = [
    *(
        Case(f"y = Reduce{op}{rest}", x=positive(2, 3, 2) if "Log" in op else (2, 3, 2), **axes)
        for op in REDUCE
        for rest, axes in [
            ("<keepdims=0>(x, axes)", {"axes": [-1, 0]}),
            ("(x, axes)", {"axes": [1]}),
            ("<keepdims=0>(x)", {}),
            ("<keepdims=0>(x, axes)", {"axes": A([-2])}),
        ]
    ),
    *(
        Case(f"y = Reduce{op}<noop_with_empty_axes=1>(x, axes)", x=(2, 3), axes=[], oracle=oracle)
        for op, oracle in [
            ("Sum", lambda x: x),
            ("Mean", lambda x: x),
            ("Max", lambda x: x),
            ("Prod", lambda x: x),
            ("SumSquare", lambda x: x * x),
            ("L2", lambda x: x.abs()),
        ]
    ),
    Case("y = ReduceMean(x, axes)", x=(2, 3), axes=[]),
    Case("y = ReduceMean(x)", x=()),
    *each(
        "y = CumSum$(x, axis)",
        " | <reverse=1> | <exclusive=1> | <exclusive=1,reverse=1>",
        x=(2, 4),
        axis=Fixed(np.int64(-1)),
    ),
    Case("y = CumSum(x, axis)", x=(3, 2), axis=np.int32(0)),
    *each(
        "y = CumProd$(x, axis)",
        " | <reverse=1> | <exclusive=1> | <exclusive=1,reverse=1>",
        x=A([[1.5, -2, 0.5, 3], [2, 0, 3, -1], [0.5, 0, 2, 0]], np.float32),
        axis=Fixed(np.int64(1)),
        opset=26,
    ),
    *each("y = LogCumSumExp<axis=$>(x)", "0 | -1", x=(3, 4), opset=29),
    *each("y = $(x)", "Softmax Softmax<axis=0> LogSoftmax LogSoftmax<axis=-2>", " ", x=(2, 3, 4)),
    *each("y, i = TopK$(x, k)", " | <axis=0,largest=0>", x=(3, 4), k=[2]),
    Case("y, i = TopK(x, k)", x=(3, 4), k=A([3])),
]

LAYOUT = [
    Case("y = Reshape(x, s)", x=(2, 3, 2), s=[0, -1]),
    Case("y = Reshape(x, s)", x=(2, 3, 2), s=A([-1, 0, 1])),
    Case("y = Reshape<allowzero=1>(x, s)", x=(2, 0, 3), s=[0, 6]),
    Case("y = Reshape(x, s)", x=(1, 1), s=[]),
    *each("y = Flatten<axis=$>(x)", "0 1 -1 3", " ", x=(2, 3, 2)),
    *each("y = Transpose$(x)", " | <perm=[1,2,0]>", x=(2, 3, 4)),
    *(Case("y = Squeeze(x, axes)", x=(1, 3, 1), axes=axes) for axes in ([-1], A([0]))),
    Case("y = Squeeze(x)", x=(1, 3, 1)),
    *(Case("y = Unsqueeze(x, axes)", x=(2, 3), axes=axes) for axes in ([-1, 0], A([1]))),
    Case("y = Concat<axis=-1>(a, b, a)", a=(2, 1), b=(2, 3)),
    Case("y = Concat<axis=0>(a, c, b)", a=(0, 2), b=(3, 2), c=[[1.0, 2.0]]),
    Case("y = Concat<axis=0>(a)", a=(2, 3)),
    Case("y, z = Split<axis=1,num_outputs=2>(x)", x=(2, 5), outputs="y z"),
    Case("u, y, v = Split<axis=-1,num_outputs=3>(x)", x=(2, 7)),
    *(
        Case("y, u, z = Split(x, s)", x=(5, 2), s=s, outputs="y z")
        for s in ([1, 2, 2], A([3, 2, 0]))
    ),
    Case("y = Slice(x, s, e)", x=(4, 3), s=[1], e=[-1]),
    *(
        Case("y = Slice(x, s, e, axes, steps)", x=(4, 5), s=s, e=e, axes=axes, steps=steps)
        for s, e, axes, steps in [
            ([1, -3], [END, 4], [0, -1], [1, 1]),
            ([-100, 1], [100, END], [1, 0], [2, 2]),
            ([-1], [-END], [1], [-1]),
            ([END, 3], [0, -100], [1, 0], [-3, -2]),
            ([3], [1], [0], [1]),
            ([7], [9], [0], [1]),
            (A([-3]), A([9]), [1], [1]),
            (A([4, 0]), A([0, 3]), A([-1, 0]), A([-2, 2])),
            (A([1], np.int32), A([3], np.int32), A([1], np.int32), A([1], np.int32)),
        ]
    ),
    *(Case("y = Tile(x, r)", x=(2, 3), r=r) for r in ([2, 3], [1, 2], A([3, 1]))),
    *(
        case
        for pads in ([1, 2, 0, 1], A([2, 0, 1, 3]))
        for case in each(
            'y = Pad<mode="$">(x, p)', "constant reflect edge wrap", " ", x=(3, 4), p=pads
        )
    ),
    Case("y = Pad(x, p, v, axes)", x=(2, 3), p=[1, 2], v=(), axes=[-1]),
    Case("y = Pad(x, p, v, axes)", x=(2, 3), p=A([1, 2]), v=(), axes=A([0])),
    Case('y = Pad<mode="wrap">(x, p, "", axes)', x=(2, 3), p=[4, 2], axes=[1]),
    Case(
        'y = Pad<mode="wrap">(x, p)',
        x=(3, 4),
        p=[-1, 5, 3, -2],
        oracle=lambda x: x[1:, :2][[0, 1, 0, 1, 0]][:, [1, 0, 1, 0, 1, 0, 1]],
    ),
    *each(
        'y = Pad<mode="$">(x, p)',
        "constant edge reflect",
        " ",
        x=(4, 5),
        p=[-1, 2, 1, -2],
        oracle=ORT,
    ),
    *(Case("y = CenterCropPad(x, s)", x=(5, 2), s=s) for s in ([2, 5], A([6, 1]))),
    Case("y = CenterCropPad<axes=[-1]>(x, s)", x=(2, 5), s=[2]),
    *each("y = Trilu$", "(x) | <upper=0>(x)", x=(2, 3, 4)),
    Case("y = Trilu<upper=0>(x, k)", x=(3, 4), k=np.int64(-1)),
    *each('y = DepthToSpace<blocksize=2,mode="$">(x)', "DCR | CRD", x=(1, 8, 1, 2)),
    Case("y = SpaceToDepth<blocksize=2>(x)", x=(1, 2, 2, 4)),
    Case('y = SpaceToDepth<blocksize=2,mode="CRD">(x)', x=(1, 2, 2, 4), opset=28),
    Case("y = ReverseSequence(x, n)", x=(4, 2, 2), n=A([3, 1])),
    Case("y = ReverseSequence<batch_axis=0,time_axis=1>(x, n)", x=(2, 4), n=A([2, 4])),
    Case("y = Col2Im(x, image, block)", x=(1, 8, 4), image=[3, 3], block=[2, 2]),
    Case(
        "y = Col2Im<strides=[2,1],pads=[1,0,0,1],dilations=[1,2]>(x, image, block)",
        x=(2, 4, 6),
        image=A([3, 4]),
        block=[2, 2],
        oracle=ORT,
    ),
]

SCATTER_REDUCTIONS = "add mul max min"
INDEXING = [
    *each("y = Gather<axis=$>(x, i)", "0 1 -1", " ", x=(3, 3, 3), i=INDICES),
    Case("y = Gather(W, i)", W=(4, 2), i=INDICES.astype(np.int32)),
    Case("y = Gather(x, i)", x=(4,), i=[3, 3, -4]),
    Case("y = Gather<axis=1>(x, i)", x=(2, 3), i=Fixed(np.int64(-1))),
    Case("y = Gather(x, i)", x=(3, 2), i=np.int64(1)),
    Case("y = Gather(x, i)", x=(3, 2), i=np.zeros(0, np.int64)),
    Case("y = GatherElements<axis=-1>(x, i)", x=(2, 4), i=INDICES, oracle=ORT),
    Case("y = GatherElements(x, i)", x=(3, 4), i=INDICES.astype(np.int32), oracle=ORT),
    Case("y = GatherND(x, i)", x=(3, 3, 2), i=A([[0, 1], [-1, -3], [0, 1]])),
    Case("y = GatherND(x, i)", x=(3, 2), i=INDICES[..., None]),
    Case("y = GatherND(x, i)", x=(2, 3), i=A([1, 2])),
    Case("y = GatherND<batch_dims=1>(x, i)", x=(2, 3, 2), i=INDICES[..., None]),
    Case("y = GatherND<batch_dims=2>(x, i)", x=(2, 3, 3), i=INDICES[..., None], opset=29),
    Case("y = ScatterElements<axis=1>(x, i, u)", x=(3, 4), i=A([[1, -1], [0, 2]]), u=(2, 2)),
    *each(
        'y = ScatterElements<axis=-1,reduction="$">(x, i, u)',
        SCATTER_REDUCTIONS,
        " ",
        x=(2, 4),
        i=INDICES,
        u=(2, 3),
    ),
    Case(
        'y = ScatterElements<reduction="mul">(x, i, u)',
        x=A([2, 0, 3, -1], np.float32),
        i=A([0, 0, 1, 2, 2, 3]),
        u=A([0, 1.5, 2, 0, 0, -2], np.float32),
    ),
    Case('y = ScatterElements<reduction="add">(x, i, u)', x=(3, 3), i=INDICES, u=(2, 3), opset=29),
    Case("y = ScatterND(x, i, u)", x=(3, 2), i=A([[2], [-3]]), u=(2, 2)),
    Case("y = ScatterND(x, i, u)", x=(3, 2), i=A([[[2, 0], [0, 1]]]), u=(1, 2), opset=29),
    *each(
        'y = ScatterND<reduction="$">(x, i, u)',
        SCATTER_REDUCTIONS,
        " ",
        x=(4, 2),
        i=A([[1], [-1], [1]]),
        u=(3, 2),
    ),
    Case("y = TensorScatter(x, u)", x=(2, 4, 2), u=(2, 2, 2), opset=24),
    Case("y = TensorScatter(x, u, i)", x=(2, 1, 4, 2), u=(2, 1, 2, 2), i=A([2, 1]), opset=24),
    Case(
        'y = TensorScatter<mode="circular",axis=1>(x, u, i)',
        x=(2, 3, 2),
        u=(2, 2, 2),
        i=A([2, 4]),
        opset=24,
    ),
    *each("y = Compress$(x, c)", " | <axis=0> | <axis=-1>", x=(3, 4), c=MASK[0]),
    Case("c = Less(x, z) n = NonZero(c) i = Transpose(n) y = GatherND(x, i)", x=(3, 3), z=[0.0]),
    *each(
        "y = OneHot<axis=$>(i, n, v)", "-1 | 0", i=INDICES, n=Fixed(np.int64(3)), v=(2,), oracle=ORT
    ),
    *each("y = Unique$(x)", " | <sorted=0> | <axis=1>", x=spaced(2, 3), oracle=ORT),
]

CONVOLUTIONS = [
    *each(
        "y = Conv$(x, W, B)",
        " | <pads=[1,1,1,1]> | <strides=[2,3],pads=[0,2,1,0]> | <dilations=[2,1],strides=[1,2]> | "
        '<pads=[3,2,4,3]> | <auto_pad="SAME_UPPER",strides=[2,2]> | <auto_pad="SAME_LOWER"> | '
        '<auto_pad="SAME_LOWER",strides=[3,4]> | <auto_pad="VALID",strides=[2,2]>',
        x=(2, 2, 6, 5),
        W=(3, 2, 3, 2),
        B=(3,),
        oracle=ORT,
    ),
    *each(
        "y = Conv$(x, W)",
        " | <strides=[2,2]> | <pads=[1,0,0,1]>",
        x=(2, 3, 4, 3),
        W=(2, 3, 1, 1),
        oracle=ORT,
    ),
    *(
        Case(f"y = Conv<{attributes}>(x, W)", x=x, W=w, oracle=ORT)
        for attributes, x, w in [
            ("group=2,strides=[2,1]", (2, 4, 5, 3), (6, 2, 2, 2)),
            ("group=2", (2, 4, 2, 3), (2, 2, 1, 1)),
            ("group=3,pads=[1,1,1,1]", (2, 3, 3, 4), (3, 1, 3, 3)),
            ("group=2,strides=[2,2]", (2, 2, 4, 5), (4, 1, 2, 2)),
            ("strides=[2,2]", (1, 2, 5, 4), (3, 2, 2, 2)),
            ("group=2,strides=[2],dilations=[2],pads=[2,1]", (2, 4, 8), (2, 2, 3)),
            ("strides=[1,2,1],pads=[0,1,0,1,0,0]", (1, 2, 3, 4, 3), (2, 2, 2, 2, 2)),
            ("group=2", (2, 2, 3, 2, 3), (2, 1, 2, 1, 2)),
        ]
    ),
    Case("y = Conv<kernel_shape=[2],strides=[2]>(x, w, b)", x=(2, 2, 5), w=(3, 2, 2), b=(3,)),
    Case("y = Conv<pads=[1,0]>(x, w)", x=(2, 2, 5), w=(3, 2, 2)),
    *each(
        "y = ConvTranspose$(x, W, B)",
        " | <strides=[2,3],pads=[0,1,2,0]> | <strides=[2,2],output_padding=[1,0]> | "
        "<dilations=[2,1],strides=[1,2]> | <strides=[2,2],output_shape=[6,5]> | "
        '<strides=[2,2],output_shape=[8,7]> | <auto_pad="SAME_UPPER",strides=[2,1]> | '
        '<auto_pad="SAME_LOWER",strides=[2,2]> | <auto_pad="VALID",strides=[2,2]> | '
        "<dilations=[2,2],strides=[3,2],output_padding=[2,1],pads=[1,1,1,1]>",
        x=(2, 2, 3, 3),
        W=(2, 3, 3, 2),
        B=(3,),
        oracle=ORT,
    ),
    *each(
        'y = ConvTranspose<auto_pad="SAME_$>(x, w, B)',
        'UPPER",strides=[2,2],output_padding=[1,1] | LOWER",strides=[2,2],output_padding=[1,0] | '
        'UPPER",strides=[5,4],output_padding=[1,3] | '
        'LOWER",strides=[3,3],dilations=[2,1],output_padding=[1,2] | '
        'UPPER",strides=[2,2],output_padding=[1,1],output_shape=[6,5]',
        x=(2, 2, 3, 3),
        w=(2, 3, 3, 2),
        B=(3,),
        oracle=ORT,
    ),
    Case("y = ConvTranspose<group=2,strides=[2]>(x, W)", x=(2, 4, 3), W=(4, 3, 3), oracle=ORT),
    Case("y = ConvTranspose(x, W)", x=(1, 2, 2, 2, 2), W=(2, 1, 2, 1, 2), oracle=ORT),
    Case("y, s = CausalConvWithState(x, W)", x=(2, 2, 4), W=(2, 1, 3), opset=27),
    Case(
        'y, s = CausalConvWithState<activation="silu",dilation=2>(x, W, B, past)',
        x=(1, 2, 3),
        W=(2, 1, 3),
        B=(2,),
        past=(1, 2, 4),
        outputs="y s",
        opset=29,
        # onnx.reference takes silu in float32, which is too coarse for finite differences.
        oracle=lambda x, W, B, past: (
            F.silu(F.conv1d(torch.cat([past, x], 2), W, B, dilation=2, groups=2)),
            torch.cat([past, x], 2)[..., -4:],
        ),
    ),
]

WINDOWS = (
    "strides=[1,1] | strides=[2,2] | strides=[3,2] | strides=[2,1],pads=[1,0,2,1] | "
    "strides=[2,2],ceil_mode=1 | strides=[2,3],ceil_mode=1,pads=[1,1,1,1] | dilations=[2,2] | "
    'strides=[2,2],auto_pad="SAME_UPPER" | auto_pad="SAME_LOWER"'
)
POOLING = [
    *(
        case
        for op in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<")
        for case in each(
            f"y = {op}$,kernel_shape=[3,2]>(x)", WINDOWS, x=spaced(2, 2, 6, 5), oracle=ORT
        )
    ),
    *(
        Case(f"y = {op}{attributes}>(x)", x=spaced(*x), oracle=ORT)
        for op in ("MaxPool<", "AveragePool<", "LpPool<p=3,")
        for attributes, x in [
            ("kernel_shape=[3],strides=[2],pads=[1,1]", (2, 2, 6)),
            ("kernel_shape=[2,2,2],strides=[1,2,1]", (1, 2, 3, 4, 3)),
        ]
    ),
    Case("y, i = MaxPool<kernel_shape=[2,2],storage_order=1>(x)", x=spaced(2, 2, 3, 4), oracle=ORT),
    *each(
        "y = Global$(x)",
        "AveragePool MaxPool LpPool LpPool<p=3>",
        " ",
        x=spaced(2, 2, 3, 2),
        oracle=ORT,
    ),
    *each(
        "s = Shape(x) p, i = MaxPool<kernel_shape=[2,2],strides=[2,2]>(x) "
        "y = MaxUnpool<kernel_shape=[2,2],strides=[2,2]>($)",
        "p, i | p, i, s",
        x=spaced(2, 2, 4, 4),
        oracle=ORT,
    ),
]


def same_padded(x, mode, reach, stride):
    """TensorFlow's padding of the last axis, which is never negative."""
    total = max((x.shape[-1] - 1) // stride * stride + reach - x.shape[-1], 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return F.pad(x, (before, total - before))


def same_padding_cases(mode, stride, dilation, length):
    window = f'auto_pad="{mode}",kernel_shape=[2],strides=[{stride}],dilations=[{dilation}]'
    x = (2, 2, length)

    def taps(x):
        padded = same_padded(x, mode, dilation + 1, stride)
        return padded.unfold(-1, dilation + 1, stride)[..., ::dilation]

    return [
        Case(
            f"y = Conv<{window}>(x, W)",
            x=x,
            W=(3, 2, 2),
            oracle=lambda x, W: torch.einsum("ncik,ock->noi", taps(x), W),
        ),
        Case(
            f"y = AveragePool<{window}>(x)",
            x=x,
            oracle=lambda x: taps(x).sum(-1) / taps(torch.ones_like(x)).sum(-1),
        ),
        Case(
            f"y = AveragePool<count_include_pad=1,{window}>(x)",
            x=x,
            oracle=lambda x: taps(x).mean(-1),
        ),
        Case(f"y = LpPool<{window}>(x)", x=x, oracle=lambda x: taps(x).norm(dim=-1)),
    ]


# onnxruntime's kernels shift their windows here, each in its own way, or ignore the dilation.
SAME_PADDING = [
    *same_padding_cases("SAME_UPPER", stride=6, dilation=1, length=12),
    *same_padding_cases("SAME_LOWER", stride=6, dilation=1, length=12),
    *same_padding_cases("SAME_LOWER", stride=6, dilation=1, length=13),
    *same_padding_cases("SAME_UPPER", stride=3, dilation=1, length=6),
    *same_padding_cases("SAME_LOWER", stride=3, dilation=1, length=6),
    *same_padding_cases("SAME_UPPER", stride=1, dilation=3, length=7),
    *each(
        'y = ConvTranspose<auto_pad="$",strides=[5]>(x, W)',
        "SAME_UPPER | SAME_LOWER",
        x=(1, 2, 3),
        W=(2, 1, 2),
        oracle=ORT,
    ),
]

TRANSFORMS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric".split()
RESIZING = [
    *(
        Case(
            f'y = Resize<mode="{mode}",coordinate_transformation_mode="{transform}">'
            f'(x, "", {rest})',
            x=(1, 2, 4, 5),
            oracle=ORT,
            **size,
        )
        for mode in ("nearest", "linear", "cubic")
        for transform in TRANSFORMS
        for rest, size in [("s", {"s": [1, 1, 1.7, 0.65]}), ('"", n', {"n": [1, 2, 1, 8]})]
    ),
    *each(
        'y = Resize<$>(x, "", s)',
        'nearest_mode="floor" | nearest_mode="ceil" | nearest_mode="round_prefer_ceil" | '
        'nearest_mode="round_prefer_floor" | mode="cubic",exclude_outside=1,cubic_coeff_a=-0.5 | '
        'mode="linear",antialias=1 | mode="cubic",antialias=1',
        x=(1, 1, 3, 8),
        s=[1, 1, 2.0, 0.5],
        oracle=ORT,
    ),
    *each(
        'y = Resize<keep_aspect_ratio_policy="$",mode="linear",axes=[3,2]>(x, "", "", n)',
        "stretch not_larger not_smaller",
        " ",
        x=(1, 1, 3, 4),
        n=[7, 4],
        oracle=ORT,
    ),
    *each(
        'y = Resize<mode="$",coordinate_transformation_mode="tf_crop_and_resize",'
        'extrapolation_value=2.0>(x, roi, "", n)',
        "linear | nearest",
        x=(1, 1, 4, 4),
        roi=[0, 0, 0.2, 0.3, 1, 1, 1.3, 0.8],
        n=[1, 1, 4, 3],
        oracle=ORT,
    ),
    Case('y = Resize<mode="linear">(x, "", "", N)', x=(1, 1, 2, 3, 2), N=A([1, 1, 3, 2, 4])),
    Case('y = Resize<mode="linear">(x, "", s)', x=(1, 2, 3), s=[1, 1, 2.0]),
    Case(
        'y = Resize<nearest_mode="floor",coordinate_transformation_mode="asymmetric">(x, "", s)',
        x=(2, 1, 2, 3),
        s=[1, 1, 2.0, 3],
    ),
    *each(
        "y = AffineGrid<align_corners=$>(t, n)", "0 | 1", t=(2, 2, 3), n=[2, 1, 3, 4], oracle=ORT
    ),
    Case("y = AffineGrid(t, n)", t=(1, 3, 4), n=A([1, 1, 2, 3, 2]), oracle=ORT),
]

CHANNELS = {"x": (2, 4, 3), "S": (4,), "B": (4,)}
NORMALIZATIONS = [
    *(
        Case(f"y = {op}", x=(2, 3, 4), opset=opset, oracle=oracle, **weights)
        for op, opset, weights, oracle in [
            (
                "LayerNormalization(x, S, B)",
                17,
                {"S": (4,), "B": (4,)},
                lambda x, S, B: F.layer_norm(x, [4], S, B),
            ),
            (
                "LayerNormalization<axis=1,epsilon=0.1>(x, s)",
                21,
                {"s": (3, 4)},
                lambda x, s: F.layer_norm(x, [3, 4], s, eps=0.1),
            ),
            (
                "LayerNormalization<axis=-2>(x, S, B)",
                21,
                {"S": (4,), "B": (4,)},
                lambda x, S, B: F.layer_norm(x, [3, 4]) * S + B,
            ),
            ("RMSNormalization(x, S)", 23, {"S": (4,)}, lambda x, S: F.rms_norm(x, [4], S, 1e-5)),
            (
                "RMSNormalization<axis=1,epsilon=0.1>(x, s)",
                23,
                {"s": (3, 1)},
                lambda x, s: F.rms_norm(x, [3, 4], eps=0.1) * s,
            ),
            (
                "GroupNormalization<num_groups=1,epsilon=0.1>(x, S, B)",
                21,
                {"S": (3,), "B": (3,)},
                lambda x, S, B: F.group_norm(x, 1, S, B, 0.1),
            ),
        ]
    ),
    Case("y, m, r = LayerNormalization(x, S)", x=(2, 4), S=(4,), outputs="y m r", oracle=ORT),
    Case("u, y = LayerNormalization(x, S)", x=(2, 4), S=[1.0] * 4, oracle=ORT),
    Case("y = LayerNormalization(x, S, B)", x=(3, 1), S=(1,), B=(1,)),
    Case("y = SimplifiedLayerNormalization(x, S)", x=(2, 3, 4), S=(4,), opset=17, oracle=ORT),
    Case(
        "y = GroupNormalization<num_groups=2>(x, S, B)",
        **CHANNELS,
        oracle=lambda x, S, B: F.group_norm(x, 2, S, B),
    ),
    *each("y = InstanceNormalization$(x, S, B)", " | <epsilon=0.1>", **CHANNELS),
    Case("y = InstanceNormalization(x, s, b)", x=(1, 2, 2, 3), s=(2,), b=(2,)),
    Case(
        "y = BatchNormalization<epsilon=0.1>(x, S, B, m, v)",
        **CHANNELS,
        m=(4,),
        v=positive(4),
        oracle=lambda x, S, B, m, v: ((x.mT - m) / (v + 0.1).sqrt() * S + B).mT,
    ),
    *(
        Case(
            "y, m2, v2 = BatchNormalization<training_mode=1>(x, S, B, m, v)",
            x=x,
            S=(2,),
            B=(2,),
            m=[0.5, -1],
            v=[1.5, 2],
            oracle=lambda x, S, B: F.batch_norm(x, None, None, S, B, training=True),
        )
        for x in [(4, 2), (2, 2, 3, 2)]
    ),
    *each("y = MeanVarianceNormalization$(x)", " | <axes=[1,-1]>", x=(2, 2, 2, 3), oracle=ORT),
    Case(
        "y = MeanVarianceNormalization<axes=[1]>(x)",
        x=(2, 4),
        opset=29,
        oracle=lambda x: F.layer_norm(x, [4], eps=0),
    ),
    Case("y = LpNormalization(x)", x=(2, 3), oracle=lambda x: F.normalize(x, dim=-1)),
    Case("y = LpNormalization<p=1,axis=0>(x)", x=(3, 2), oracle=lambda x: F.normalize(x, 1, 0)),
    *each(
        "y = LRN<$>(x)",
        "size=3,alpha=0.8 | size=5,alpha=2.0,beta=0.4,bias=1.5",
        x=(2, 4, 2, 2),
        oracle=ORT,
    ),
]

QKV = {"q": (2, 2, 3, 2), "k": (2, 2, 4, 2), "v": (2, 2, 4, 3)}
ROTARY = {"cos": (5, 2), "sin": (5, 2), "i": A([[0, 3, 3], [4, 1, 2]])}
ATTENTION = [
    *each("y = Attention$(q, k, v)", " | <is_causal=1> | <scale=0.3,softcap=0.8>", **QKV, opset=23),
    Case("y = Attention(q, k, v, mask)", **QKV, mask=(3, 4), opset=23),
    Case("y = Attention(q, k, v, mask)", **QKV, mask=np.tri(3, 4, 1, dtype=bool), opset=24),
    Case('y = Attention(q, k, v, "", "", "", n)', **QKV, n=A([2, 4]), opset=24),
    Case("y = Attention<left_window_size=1,right_window_size=1>(q, k, v)", **QKV, opset=25),
    Case(
        "y = Attention<q_num_heads=4,kv_num_heads=2>(q, k, v)",
        q=(1, 2, 8),
        k=(1, 3, 4),
        v=(1, 3, 6),
        opset=23,
    ),
    *each(
        "y, k2, v2, scores = Attention<is_causal=1,qk_matmul_output_mode=$>"
        '(q, k, v, "", past_k, past_v)',
        "0 | 3",
        q=(1, 2, 2, 2),
        k=(1, 1, 2, 2),
        v=(1, 1, 2, 2),
        past_k=(1, 1, 3, 2),
        past_v=(1, 1, 3, 2),
        outputs="y k2 v2 scores",
        opset=24,
    ),
    *each(
        "y = RotaryEmbedding$(x, cos, sin, i)",
        " | <interleaved=1>",
        x=(2, 2, 3, 4),
        **ROTARY,
        opset=23,
    ),
    Case(
        "y = RotaryEmbedding<num_heads=2,rotary_embedding_dim=2>(x, cos, sin)",
        x=(1, 2, 8),
        cos=(1, 2, 1),
        sin=(1, 2, 1),
        opset=23,
    ),
    Case(
        'y, s = LinearAttention<q_num_heads=2,kv_num_heads=1,update_rule="linear">(q, k, v)',
        q=(1, 3, 4),
        k=(1, 3, 2),
        v=(1, 3, 2),
        opset=27,
        oracle=lambda q, k, v: (
            torch.cat([(h @ k.mT).tril() @ v for h in q.chunk(2, -1)], -1) / 2**0.5
        ),
    ),
    Case(
        "y, s = LinearAttention<q_num_heads=1,kv_num_heads=1>(q, k, v, past, decay, beta)",
        q=(1, 3, 2),
        k=(1, 3, 2),
        v=(1, 3, 2),
        past=(1, 1, 2, 2),
        decay=-positive(1, 3, 2),
        beta=uniform(0, 1, 1, 3, 1),
        outputs="y s",
        opset=29,
        oracle=lambda q, k, v, past, decay, beta: gated_delta(q, k, v, past, decay, beta),
    ),
]


def gated_delta(q, k, v, past, decay, beta):
    state, outputs = past[0, 0], []
    for t in range(q.shape[1]):
        state = decay[0, t].exp()[:, None] * state
        state = state + beta[0, t] * k[0, t].outer(v[0, t] - k[0, t] @ state)
        outputs.append(q[0, t] @ state / 2**0.5)
    return torch.stack(outputs)[None], state[None, None]


LOSSES = [
    *(
        case
        for op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
        for case in [
            Case(f"y = {op}(x, t)", x=(4, 3), t=A([0, 2, 2, 1], np.int32)),
            Case(f"y = {op}<ignore_index=-100>(x, t)", x=(3, 3), t=A([0, -100, 2])),
            *each(
                f'y = {op}<reduction="$",ignore_index=1>(x, t, w)',
                "mean sum none",
                " ",
                x=(2, 3, 3),
                t=INDICES % 3,
                w=positive(3),
            ),
        ]
    ),
    *(
        Case("l, p = SoftmaxCrossEntropyLoss(x, t)", x=(2, 3), t=A([0, 2]), outputs=outputs)
        for outputs in ("l p", "p")
    ),
]

SIGNALS = [
    *(
        case
        for x in [(2, 4, 1), (1, 5, 2)]
        for case in each("y = DFT$(x)", " | <inverse=1>", x=x, oracle=ORT)
    ),
    *(Case("y = DFT<onesided=1>(x)", x=(1, n, 1), oracle=ORT) for n in (4, 5)),
    *(Case("y = DFT(x, n)", x=(1, 4, 2), n=np.int64(n), oracle=ORT) for n in (3, 6)),
    Case('y = DFT(x, "", axis)', x=(1, 3, 2, 2), axis=Fixed(np.int64(1)), oracle=ORT),
    Case("y = DFT<axis=2,onesided=1>(x, n)", x=(1, 2, 3, 1), n=np.int64(4), opset=17, oracle=ORT),
    Case(
        "y = DFT<inverse=1,onesided=1>(x)",
        x=(1, 3, 2),
        oracle=lambda x: torch.fft.irfft(torch.view_as_complex(x))[..., None],
    ),
    Case(
        "y = DFT<inverse=1,onesided=1>(x, n)",
        x=(1, 3, 2),
        n=np.int64(5),
        oracle=lambda x: torch.fft.irfft(torch.view_as_complex(x), 5)[..., None],
    ),
]

OLD_OPSETS = [
    Case(nodes, opset=opset, oracle=ORT, **inputs)
    for opset, nodes, inputs in [
        (7, 'y = Upsample<mode="linear",scales=[1.0,1.0,2.0,1.5]>(x)', {"x": (1, 1, 3, 4)}),
        *(
            (opset, f'y = {op}<mode="{mode}">(x, s)', {"x": (1, 1, 5, 4), "s": [1, 1, *scales]})
            for mode in ("nearest", "linear")
            for opset, op, scales in [
                (9, "Upsample", [1.5, 2]),
                (10, "Resize", [1.5, 2.5]),
                (10, "Resize", [0.6, 0.75]),
            ]
        ),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, r, r, n)',
            {"x": (1, 1, 3, 4), "r": Fixed(np.zeros(0, np.float32)), "n": [1, 1, 5, 3]},
        ),
        (7, "y = Softmax(x)", {"x": (2, 3, 2)}),
        (11, "y = Softmax<axis=0>(x)", {"x": (2, 3)}),
        (12, "y = LogSoftmax<axis=-2>(x)", {"x": (2, 3, 2)}),
        (11, "h = Hardmax(x) y = Mul(h, x)", {"x": spaced(2, 3, 2)}),
        (7, "y = Clip<min=-0.1,max=0.2>(x)", {"x": spaced(3, 4)}),
        (10, "y = Clip<max=0.1>(x)", {"x": spaced(3, 4)}),
        (7, "y = Pad<pads=[1,0,0,2],value=1.5>(x)", {"x": (2, 3)}),
        (10, 'y = Pad<pads=[1,0,0,2],mode="reflect">(x)', {"x": (2, 3)}),
        (9, "y = Slice<starts=[1,-3],ends=[9,-1],axes=[1,0]>(x)", {"x": (4, 3)}),
        (7, "u, y = Split<axis=1,split=[1,2]>(x)", {"x": (2, 3)}),
        (11, "u, y = Split<axis=-1>(x)", {"x": (2, 4)}),
        (13, "y, u = Split(x)", {"x": (4, 2)}),
        (11, "s = Squeeze<axes=[0]>(x) y = Unsqueeze<axes=[-1,1]>(s)", {"x": (1, 2, 3)}),
        (11, "y = ReduceSum<axes=[-1],keepdims=0>(x)", {"x": (2, 3)}),
        *((17, f"y = Reduce{op}<axes=[0]>(x)", {"x": spaced(2, 3) + 1}) for op in REDUCE[1:]),
        (9, "y, i = TopK<k=2>(x)", {"x": spaced(2, 4)}),
        (9, "y = Scatter<axis=1>(x, i, u)", {"x": (2, 3), "i": A([[1], [0]]), "u": (2, 1)}),
        (7, "y = Dropout<ratio=0.5>(x)", {"x": (2, 3)}),
        (10, "y, mask = Dropout(x)", {"x": (2, 3)}),
        (7, "y = Gemm<transB=1>(x, W, B)", {"x": (2, 3), "W": (4, 3), "B": (4,)}),
        *(
            (opset, "y = BatchNormalization(x, S, B, m, v)", CHANNELS | {"m": (4,), "v": [2.0] * 4})
            for opset in (7, 9, 14)
        ),
        (9, "y = MeanVarianceNormalization(x)", {"x": (2, 2, 2, 2)}),
        (7, "y = AveragePool<kernel_shape=[2],pads=[1,0]>(x)", {"x": (1, 2, 4)}),
    ]
] + [
    Case(
        "y = GroupNormalization<num_groups=2>(x, S, B)",  # One scale for each group.
        x=(2, 4, 3),
        S=(2,),
        B=(2,),
        opset=18,
        oracle=lambda x, S, B: F.group_norm(x, 2, S.repeat_interleave(2), B.repeat_interleave(2)),
    ),
]

# onnxruntime has no float64 kernel for Conv, AveragePool, Erf and many activations.
ELEMENT_TYPES = [
    *(
        Case(nodes, dtype=dtype, **inputs)
        for dtype in (np.float64, np.float16)
        for nodes, inputs in [
            ("h = Gemm(x, W, B) t = Tanh(h) y = Sigmoid(t)", {"x": (2, 3), "W": (3, 2), "B": (2,)}),
            ("h = MatMul(x, W) r = Relu(h) y = Softmax(r)", {"x": (2, 2, 3), "W": (3, 4)}),
            ("e = Exp(b) d = Div(a, e) y = LogSoftmax(d)", {"a": (2, 3), "b": (3,)}),
            ("p = Pow(x, two) m = ReduceMean(p) y = Sqrt(m)", {"x": (2, 3), "two": [2.0]}),
            ("g = Gather(W, i) y = ReduceMax(g, axes)", {"W": (3, 4), "i": INDICES, "axes": [-1]}),
            ("a = Abs(x) y = Slice(a, s, e, s, e)", {"x": (2, 5), "s": [1], "e": [3]}),
            (
                "y = LayerNormalization(x, S)",
                {"x": (2, 4), "S": (4,), "oracle": lambda x, S: F.layer_norm(x, [4], S)},
            ),
        ]
    ),
    Case("y = Conv<strides=[2]>(x, W, B)", x=(2, 2, 5), W=(2, 2, 2), B=(2,), dtype=np.float16),
    Case("y = SoftmaxCrossEntropyLoss(x, t)", x=(2, 3), t=A([0, 2]), dtype=np.float16),
    Case("y = Gelu(x)", x=(2, 3), dtype=np.float16, oracle=lambda x: F.gelu(x)),
    Case(
        "y = RMSNormalization(x, S)",  # The squares overflow float16.
        x=normal(2, 4, dtype=np.float16) * 400,
        S=normal(4, dtype=np.float16) * 100,
        opset=23,
        oracle=lambda x, S: F.rms_norm(x, [4], S, 1e-5),
    ),
]

OPERATOR_CASES = [
    *ELEMENTWISE,
    *BROADCASTS,
    *MATRICES,
    *REDUCTIONS,
    *LAYOUT,
    *INDEXING,
    *CONVOLUTIONS,
    *POOLING,
    *SAME_PADDING,
    *RESIZING,
    *NORMALIZATIONS,
    *ATTENTION,
    *LOSSES,
    *SIGNALS,
    *OLD_OPSETS,
    *ELEMENT_TYPES,
]
