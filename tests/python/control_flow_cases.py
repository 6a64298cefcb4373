"""Cases of subgraphs, sequences, optionals and functions. support.Case explains the notation."""

import numpy as np
import torch
from gradient_oracles import Case, Fixed

ORT = "onnxruntime"
TRUE, FALSE = np.bool_(True), np.bool_(False)


def branch(output, condition, then_nodes, else_nodes):
    """An If whose branches compute <output>_then and <output>_else."""
    return f"""{output} = If({condition}) <
        then_branch = then_graph () => ({output}_then) {{ {then_nodes} }},
        else_branch = else_graph () => ({output}_else) {{ {else_nodes} }}>
        """


def shrink_until_small(x, W):
    while True:
        x = x * W.sigmoid()
        if x.abs().sum() <= 0.5:
            return x


def grow(x, W, n):
    for _ in range(n):
        x = torch.cat([x, (x.sum(0, keepdim=True) * W).tanh()])
    return x


BRANCHES = [
    *(
        Case(nodes, c=condition, x=(2, 3), W=(3,))
        for nodes in [
            branch("y", "c", "p = Mul(x, W) y_then = Tanh(p)", "y_else = Exp(x)"),
            branch("y", "c", "y_then = Identity(W)", "y_else = MatMul(x, W)"),
            "h = Sin(x) "
            + branch(
                "z",
                "c",
                "n = Not(c) "
                + branch("z_then", "n", "z_then_then = Neg(h)", "z_then_else = Mul(h, W)"),
                "z_else = Div(W, h)",
            )
            + "y = Mul(z, h)",
        ]
        for condition in (TRUE, FALSE)
    ),
    Case(branch("y", "c", "y_then = Mul(x, x)", "y_else = Neg(x)"), c=Fixed(TRUE), x=(2, 3)),
    Case(
        """y, unused, count = If(c) <
            then_branch = a () => (p, q, n) { p = Mul(x, x)  q = Exp(x)  n = Size(x) },
            else_branch = b () => (r, s, m) { r = Neg(x)  s = Sin(x)  m = Size(s) }>""",
        c=TRUE,
        x=(2, 3),
        opset=13,
    ),
]

RECURRENCE = """y, all = Loop(n, go, x) <body = step (int64 i, bool c, h) => (bool d, h2, out) {
    d = Identity(c)  p = MatMul(h, W)  h2 = Tanh(p)  out = Identity(h2) }>"""
LOOPS = [
    *(
        Case(RECURRENCE, n=n, go=go, x=(2, 3), W=(3, 3), outputs=outputs, opset=opset, oracle=ORT)
        for n, go, outputs, opset in [
            (np.int64(3), TRUE, "y all", 21),
            (Fixed(np.int64(2)), Fixed(TRUE), "all", 11),
            (np.int64(1), TRUE, "y", 13),
            (np.int64(0), TRUE, "y", 21),
            (np.int64(0), TRUE, "y all", 21),
            (np.int64(3), FALSE, "y", 21),
        ]
    ),
    *(
        # No row is read, so the stack of the rows' gradients is empty.
        Case(
            """y = Loop(n, "", h0) <body = add_rows (int64 i, bool c, h) => (bool d, h2) {
                d = Identity(c)  row = Gather(x, i)  h2 = Mul(h, row) }>""",
            n=n,
            h0=(2,),
            x=(rows, 2),
            oracle=lambda h0, x, n: h0 * x[:n].prod(0),
        )
        for n, rows in [
            (np.int64(0), 3),
            (np.int64(0), 0),
            (Fixed(np.int64(0)), 3),
            (np.int64(2), 3),
        ]
    ),
    Case(
        """y = Loop("", go, x) <body = until_small (int64 i, bool c, h) => (bool d, h2) {
            s = Sigmoid(W)  h2 = Mul(h, s)  size = ReduceL1<keepdims=0>(h2)
            d = Greater(size, small) }>""",
        go=TRUE,
        small=Fixed(np.float32(0.5)),
        x=(2, 3),
        W=(3,),
        oracle=shrink_until_small,
    ),
    Case(
        """y = Loop(n, "", x) <body = growing (int64 i, bool c, h) => (bool d, h2) {
            d = Identity(c)  s = ReduceSum(h, first)  p = Mul(s, W)  t = Tanh(p)
            h2 = Concat<axis=0>(h, t) }>""",
        n=np.int64(3),
        first=[0],
        x=(1, 2),
        W=(2,),
        oracle=grow,
    ),
    Case(
        """y, z = Loop(n, "", zero, zero) <body = lag (int64 i, bool c, a, b) => (bool d, a2, b2) {
            d = Identity(c)  row = Gather(x, i)  a2 = Add(a, b)  t = Tanh(a)
            b2 = Add(t, row) }>""",
        n=np.int64(4),
        zero=[0.0, 0.0],
        x=(4, 2),
        oracle=ORT,
    ),
    Case(
        """y, z, k = Loop(n, "", x, W, n) <
            body = swap (int64 i, bool c, a, b, int64 j) => (bool d, a2, b2, int64 j2) {
                d = Identity(c)  a2 = Identity(b)  b2 = Mul(a, W)  j2 = Add(j, i) }>""",
        n=np.int64(3),
        x=(2,),
        W=(2,),
        outputs="y z",
        oracle=ORT,
    ),
    Case(
        """y = Loop(n, "", x) <body = outer (int64 i, bool c, h) => (bool d, h2) {
            d = Identity(c)
            g = Loop(i, "", h) <body = inner (int64 j, bool e, u) => (bool f, u2) {
                f = Identity(e)  p = Mul(u, W)  q = Add(p, h)  u2 = Tanh(q) }>
            first = Equal(i, zero)"""
        + branch("h2", "first", "h2_then = Sin(g)", "h2_else = Mul(g, x)")
        + "}>",
        n=np.int64(3),
        zero=Fixed(np.int64(0)),
        x=(2, 2),
        W=(2,),
        oracle=ORT,
    ),
]

SCAN_BODY = "body = step (h, row) => (h2, out) { p = Mul(h, W)  q = Add(p, row)  h2 = Tanh(q) "
SCAN_BODY += "out = Mul(h2, row) }"
SCANS = [
    *(
        Case(
            f"y, all = Scan<{attributes}num_scan_inputs=1, {SCAN_BODY}>(h0, x)",
            h0=(2,),
            x=x,
            W=(2,),
            outputs=outputs,
            opset=opset,
            oracle=ORT,
        )
        for attributes, x, outputs, opset in [
            ("", (3, 2), "y all", 21),
            ("", (1, 2), "y", 9),
            ("scan_input_directions=[1], ", (3, 2), "all", 11),
            ("scan_output_directions=[1], scan_output_axes=[-1], ", (3, 2), "y all", 16),
            ("scan_input_axes=[1], scan_input_directions=[1], ", (2, 3), "y all", 21),
        ]
    ),
    Case(
        "y, all = Scan<scan_input_directions=[1], scan_output_directions=[1], num_scan_inputs=1, "
        f"{SCAN_BODY}>(h0, x)",
        h0=(2,),
        x=(0, 2),
        W=(2,),
        outputs="y all",
        oracle=lambda h0, x, W: (h0, x),
    ),
    Case(
        """y = Scan<num_scan_inputs=2, body = pairs (a, i) => (out) {
            row = Gather(W, i)
            out = Scan<num_scan_inputs=1, body = g (e) => (f) { f = Mul(e, a) }>(row) }>(x, j)""",
        x=(3, 2),
        j=np.array([1, 0, 1]),
        W=(2, 3),
        oracle=lambda x, j, W: W[j][:, :, None] * x[:, None],
    ),
    *(
        Case(
            f"""y, all = Scan<{direction}num_scan_inputs=1,
                body = step (float[2] h, float[2] row) => (float[2] h2, float[2] out) {{
                    q = Add(h, row)  h2 = Tanh(q)  out = Mul(h2, W) }}>("", h0, x)""",
            h0=(2, 2),
            x=(2, 3, 2),
            W=(2,),
            outputs="y all",
            opset=8,
            oracle=ORT,
        )
        for direction in ("", "directions=[1], ")
    ),
]

SEQUENCES = [
    *(
        Case(nodes, a=(2, 3), b=(1, 3), oracle=ORT, **indices)
        for nodes, indices in [
            ("s = SequenceConstruct(a, b, a) y = ConcatFromSequence<axis=0>(s)", {}),
            ("s = SequenceConstruct(a, b) y = SequenceAt(s, i)", {"i": np.int64(-1)}),
            (
                "s = SequenceConstruct(a, b) p = SequenceAt(s, i) q = SequenceAt(s, j) "
                "r = SequenceAt(s, i) y = Sum(p, q, r)",
                {"i": Fixed(np.int64(0)), "j": np.int32(1)},
            ),
            (
                "e = SequenceEmpty() s = SequenceInsert(e, a) t = SequenceInsert(s, b, i) "
                "y = ConcatFromSequence<axis=-2>(t)",
                {"i": np.int64(-1)},
            ),
            (
                "s = SequenceConstruct(a, b, a, b) t = SequenceErase(s, i) u = SequenceErase(t) "
                "y = ConcatFromSequence<axis=0>(u)",
                {"i": np.int64(0)},
            ),
            (
                "s = SequenceConstruct(a, b) "
                "t = SequenceMap<body = f (float[?,3] e, float[1,3] w) => (float[?,3] r) { "
                "p = Mul(e, w) r = Tanh(p) }>(s, b) y = ConcatFromSequence<axis=0>(t)",
                {},
            ),
        ]
    ),
    Case(
        "s = SplitToSequence<axis=1,keepdims=0>(x) y = ConcatFromSequence<axis=-1,new_axis=1>(s)",
        x=(2, 3, 2),
        oracle=ORT,
    ),
    *(
        Case(
            "s = SplitToSequence<axis=-1>(x, n) y = SequenceAt(s, i)",
            x=(2, 5),
            n=n,
            i=np.int64(-1),
            oracle=ORT,
        )
        for n in (Fixed(np.int64(2)), [2, 3], np.array([4, 1]))
    ),
    Case(
        """e = SequenceEmpty()
        last, s = Loop(n, "", x, e) <
            body = collect (int64 i, bool c, h, seq(float[]) t) => (bool d, h2, seq(float[]) t2) {
                d = Identity(c)  p = MatMul(h, W)  h2 = Tanh(p)  t2 = SequenceInsert(t, h2) }>
        y = ConcatFromSequence<axis=0,new_axis=1>(s)""",
        n=np.int64(3),
        x=(2, 3),
        W=(3, 3),
        oracle=ORT,
    ),
    Case(
        "o = Optional(x) g = OptionalGetElement(o) y = Mul(g, x)", x=(2, 3), oracle=lambda x: x * x
    ),
    Case(
        "o = Optional(x) c = OptionalHasElement(o) "
        + branch("y", "c", "g = OptionalGetElement(o) y_then = Sin(g)", "y_else = Neg(x)"),
        x=(2, 3),
        oracle=lambda x: x.sin(),
    ),
]

FUNCTIONS = [
    Case(
        "h = local.Outer<slope=0.3>(x, W) y = local.Inner(h)",
        functions="""
            <domain: "local", opset_import: ["": 21]>
            Inner <alpha: float = 0.1> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }
            <domain: "local", opset_import: ["": 21, "local": 1]>
            Outer <slope> (a, w) => (b) { p = Mul(a, w)  b = local.Inner<alpha: float = @slope>(p) }
            """,
        x=(2, 3),
        W=(3,),
        oracle=lambda x, W: torch.where(x * W > 0, x * W, 0.03 * x * W),
    )
]

CONTROL_FLOW_CASES = [*BRANCHES, *LOOPS, *SCANS, *SEQUENCES, *FUNCTIONS]
