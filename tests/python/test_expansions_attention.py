"""onnxruntime's fused attention operators against its kernels."""

import numpy as np
import pytest
from expansion_support import (
    check_expansion,
    check_in_dtype,
    covered_by,
    int32,
    kernel,
    refusal_of,
    restated,
)
from generated_sets import generate
from gradient_oracles import Fixed
from model_runs import assert_close, run
from support import normal

TOKENS = (2, 3, 4)
KEY_MASK = int32([[1, 1, 0], [0, 1, 1]])
PAIR_MASK = int32([[[1, 0, 0], [1, 0, 1], [1, 1, 1]], [[0, 1, 1], [1, 1, 0], [0, 0, 1]]])


def node(op, attributes, formals, outputs, inputs):
    names = ", ".join(name if name in inputs else "" for name in formals.split()).rstrip(", ")
    return f"{outputs} = com.microsoft.{op}<{attributes.strip(', ')}>({names})"


def attention(attributes="", outputs="y", **inputs):
    inputs = {"x": TOKENS, "W": normal(4, 12) / 2, "B": (12,)} | inputs
    formals = "x W B mask past extra"
    text = node("Attention", f"{attributes}, num_heads=2", formals, outputs, inputs)
    return kernel(text, outputs=outputs, **inputs)


def multi_head(attributes="", outputs="y", **inputs):
    inputs = {"q": TOKENS, "k": TOKENS, "v": TOKENS} | inputs
    formals = "q k v B mask extra pk pv"
    text = node("MultiHeadAttention", f"{attributes}, num_heads=2", formals, outputs, inputs)
    return kernel(text, outputs=outputs, **inputs)


def with_scores(**inputs):
    case = multi_head("mask_filter_value=-2.0", "y, keys, values, qk", **inputs)
    typed = case.forward_model()
    typed.graph.output[3].type.tensor_type.elem_type = 1  # onnxruntime does not infer it.
    case.forward_model = lambda: typed
    return case


def packed_multi_head(names, count):
    """The CPU has no kernel for packed inputs, so the oracle unpacks them."""
    parts = ["q", "k", "v"][-count:]
    operator = "com.microsoft.MultiHeadAttention<num_heads=2>"
    return restated(
        f"y = {operator}({names})",
        f"{', '.join(f'{p}5' for p in parts)} = Split<axis=3, num_outputs={count}>(packed)\n"
        + "".join(f"{p} = Reshape({p}5, merged)\n" for p in parts)
        + f"y = {operator}(q, k, v, B)",
        packed=(2, 3, 2, count, 2),
        merged=list(TOKENS),
        B=(12,),
        **({"q": TOKENS} if count == 2 else {}),
    )


def grouped(attributes="", *, lengths=(3, 3), new=3, past=None, size=8, packed=False, **inputs):
    """`lengths` counts each sequence's old and new tokens; `past` is the size of the cache."""
    batch = len(lengths)
    if packed:
        inputs["q"] = (batch, new, 8 * size)
    else:
        inputs = (
            {"q": (batch, new, 4 * size)} | dict.fromkeys("kv", (batch, new, 2 * size)) | inputs
        )
    if past is not None:
        inputs |= dict.fromkeys(["pk", "pv"], (batch, 2, past, size))
    inputs |= {"last": int32(lengths) - 1, "total": int32(max(lengths))}
    formals = "q k v pk pv last total Cos Sin places extra Sink"
    outputs = "y, keys, values"
    attributes += ", num_heads=4, kv_num_heads=2"
    text = node("GroupQueryAttention", attributes, formals, outputs, inputs)
    return kernel(text, outputs=outputs, **inputs)


def borrowing(attributes="", *, lengths, size=8, **arguments):
    """A layer without new keys and values, which reads an earlier layer's cache."""
    empty = dict.fromkeys("kv", (len(lengths), 0, 2 * size))
    return grouped(attributes, lengths=lengths, size=size, **empty, **arguments)


def rotary(attributes, x, places, width):
    return kernel(
        f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, places, Cos, Sin)",
        x=x,
        places=np.array(places),
        Cos=(6, width),
        Sin=(6, width),
    )


ANGLES = {"size": 16, "Cos": Fixed(np.cos(normal(8, 8))), "Sin": Fixed(np.sin(normal(8, 8)))}
PLACES = [[0, 2, 5], [1, 1, 3]]
COMPLETE = [
    attention(
        "unidirectional=1",
        "y, present",
        past=(2, 2, 2, 2, 2),
        mask=int32([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]]),
    ),
    multi_head("scale=0.3", B=(12,), mask=KEY_MASK, extra=(1, 2, 3, 3)),
    grouped("do_rotary=1", lengths=(4, 2), new=1, past=3, **ANGLES),
    rotary("interleaved=0", (2, 3, 8), PLACES, 2),
]
CASES = [
    *COMPLETE,
    attention(),
    attention("scale=0.3", extra=(2, 1, 3, 3)),
    attention(mask=KEY_MASK),
    attention(mask=PAIR_MASK),
    attention(mask=int32([2, 3])),
    attention(mask=int32([3, 2, 1, 0])),
    attention("mask_filter_value=-1.5", mask=KEY_MASK),
    attention("unidirectional=1", mask=int32([[1, 0, 1], [1, 1, 0]])),
    attention("qkv_hidden_sizes=[2,2,8]"),
    multi_head(),
    multi_head(k=(2, 5, 4), v=(2, 5, 6), B=(14,), mask=int32([4, 2])),
    multi_head(k=(2, 2, 5, 2), v=(2, 2, 5, 2), B=(12,)),
    multi_head(mask=PAIR_MASK),
    multi_head(mask=int32([2, 3, 0, 3, 6, 0, 3, 6])),
    multi_head("unidirectional=1", "y, keys, values", B=(12,), pk=(2, 2, 2, 2), pv=(2, 2, 2, 2)),
    multi_head("unidirectional=1", k=(2, 5, 4), v=(2, 5, 4)),
    multi_head("unidirectional=1", q=(2, 1, 4)),
    multi_head("mask_filter_value=-1.5, unidirectional=1", mask=KEY_MASK),
    with_scores(mask=KEY_MASK, extra=(2, 2, 3, 3)),
    packed_multi_head("packed, , , B", 3),
    packed_multi_head("q, packed, , B", 2),
    grouped(),
    grouped("scale=0.2", packed=True, past=0),
    grouped("local_window_size=2", lengths=(4,), new=4),
    grouped("local_window_size=2", lengths=(5, 2), new=1, past=4),
    grouped("softcap=1.5", extra=(2, 1, 3, 3)),
    grouped("smooth_softmax=1"),
    grouped("causal=0"),
    grouped(Sink=(4,)),
    grouped(lengths=(3, 2)),
    grouped(lengths=(5,), new=2, past=3),
    grouped(lengths=(3, 2), new=1, past=5, extra=(1, 4, 1, 3)),
    grouped("do_rotary=1, rotary_interleaved=1", lengths=(3,), packed=True, **ANGLES),
    grouped("do_rotary=1", lengths=(2,), new=2, **ANGLES | {"size": 32}),
    grouped("do_rotary=1", places=np.array([[2, 3, 7], [1, 1, 3]]), **ANGLES),
    grouped("do_rotary=1", lengths=(4,), new=2, past=2, places=np.array([[6, 1]]), **ANGLES),
    grouped("local_window_size=2", lengths=(6, 2), new=6),
    grouped("local_window_size=1, smooth_softmax=1", lengths=(1, 4), new=4, past=5),
    grouped("local_window_size=2, softcap=3.0", lengths=(5, 2), new=5),
    grouped("local_window_size=2", lengths=(5, 2), new=5, Sink=(4,)),
    grouped("local_window_size=2", lengths=(5, 2), new=5, extra=(2, 1, 5, 5)),
    borrowing("local_window_size=2, softcap=3.0", lengths=(5, 1), new=5, past=5),
    borrowing(lengths=(3, 2), past=3),
    borrowing(lengths=(4, 2), new=1, past=5),
    borrowing("local_window_size=2", lengths=(5, 1), new=5, past=5),
    borrowing("do_rotary=1", lengths=(3, 3), past=3, **ANGLES),
    borrowing("do_rotary=1, local_window_size=2", lengths=(5,), new=2, past=5, **ANGLES),
    rotary("interleaved=1", (2, 2, 3, 4), PLACES, 2),
    rotary("interleaved=0", (2, 3, 8), [2], 2),
    rotary("num_heads=2, rotary_embedding_dim=4", (2, 3, 12), PLACES, 2),
    rotary("num_heads=2, rotary_embedding_dim=2, interleaved=1", (2, 2, 3, 4), [1], 1),
]
COVERED = {name for name in covered_by(CASES) if name.startswith("com.microsoft.")}


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_matches_the_kernel(case, tmp_path):
    check_expansion(case, tmp_path)


# No rotary embedding exists in float64.
@pytest.mark.parametrize("case", [c for c in COMPLETE if "Cos" not in c.nodes], ids=repr)
def test_float64(case, tmp_path):
    check_in_dtype(case, np.float64, tmp_path)


@pytest.mark.parametrize("case", COMPLETE, ids=repr)
def test_float16(case, tmp_path):
    check_in_dtype(case, np.float16, tmp_path)


def test_window_over_padding_in_float16(tmp_path):
    case = grouped("local_window_size=2", lengths=(6, 2), new=6, dtype=np.float16)
    artifacts = generate(case.model(), tmp_path, "--additional-output", "y")
    expected = run(case.forward_model(), case.variables | case.data)["y"]
    assert_close(artifacts.run(case.data)["y"], expected, case.tolerance)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Attention(x, W)", "num_heads"),
        ("Attention<num_heads=5>(x, W)", "must split"),
        ("Attention<num_heads=2, qkv_hidden_sizes=[4,4]>(x, W)", "must split"),
        ("Attention<num_heads=2, do_rotary=1>(x, W)", "do_rotary"),
        ("Attention<num_heads=2, past_present_share_buffer=1>(x, W)", "share_buffer"),
        ("MultiHeadAttention<num_heads=3>(x, x, x)", "must divide"),
        ("MultiHeadAttention<num_heads=2>(x, x)", "key and a value"),
        ("MultiHeadAttention<num_heads=2>(x, x, x, , , , , , n)", "index 8"),
        ("GroupQueryAttention<num_heads=2, kv_num_heads=0>(x, x, x, , , n, n)", "kv_num_heads"),
        ("GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x)", "seqlens_k"),
        ('GroupQueryAttention<k_quant_type="PER_TENSOR">(x, x, x, , , n, n)', "PER_TENSOR"),
        ("RotaryEmbedding<is_packed_batching=1>(x, n, W, W)", "is_packed_batching"),
        ("RotaryEmbedding<rotary_embedding_dim=2>(x, n, W, W)", "half as wide"),
        ("RotaryEmbedding(x, n, W, W)", "hidden size"),
    ],
)
def test_refusals(text, reason, tmp_path):
    nodes = f"y = com.microsoft.{text}"
    assert reason in refusal_of(nodes, tmp_path, x=TOKENS, W=(4, 12), n=int32([2]))
