"""Symbolic shapes: what is inferred, that it is what a runtime finds, and what artifacts keep."""

import itertools

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_structure import check_shapes, declared_shape, operators_in
from support import build_model, normal

import onnxgrad

SIZES = [
    {"batch": 2, "sequence": 5, "past": 3, "height": 9},
    {"batch": 1, "sequence": 1, "past": 0, "height": 4},
    {"batch": 3, "sequence": 2, "past": 7, "height": 14},
]
END = 2**63 - 1
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "at0": [0],
    "at1": [1],
    "at2": [2],
    "at3": [3],
    "open": [-1],
    "back2": [-2],
    "end": [END],
}
INPUTS = "float[batch, sequence, 8] x, float[batch, past, 8] old, float[batch, 8, height] image"
PRELUDE = """
    dims = Shape(x)
    b = Slice(dims, at0, at1)
    s = Slice(dims, at1, at2)
    n = Gather(dims, one)
    p = Shape<start = 1, end = 2>(old)
    all = Concat<axis = 1>(old, x)
    total = Shape<start = 1, end = 2>(all)
"""

# The nodes that lead to `y`, and its shape.
CASES = {
    "y = Identity(all)": "batch, past + sequence, 8",
    "y = Flatten<axis = 2>(all)": "batch * past + batch * sequence, 8",
    "t = Concat<axis = 0>(open, s) y = Reshape(x, t)": "batch * 8, sequence",
    "t = Concat<axis = 0>(b, open, at2) y = Reshape(x, t)": "batch, sequence * 4, 2",
    "k = ReduceProd(dims) y = Reshape(x, k)": "batch * sequence * 8",
    "y = Slice(all, p, total, at1)": "batch, sequence, 8",
    "y = Slice(all, at0, p, at1)": "batch, past, 8",
    "k = Neg(s) y = Slice(all, k, end, at1)": "batch, sequence, 8",
    "k = Neg(s) y = Slice(all, at0, k, at1)": "batch, past, 8",
    "u = Slice(x, at2, end, at1) v = Slice(x, at0, at2, at1) y = Concat<axis = 1>(u, v)": (
        "batch, sequence, 8"
    ),
    "u = Slice(x, back2, end, at1) v = Slice(x, at0, back2, at1) y = Concat<axis = 1>(u, v)": (
        "batch, sequence, 8"
    ),
    "y = Slice(x, at0, end, at1, at2)": "batch, (sequence + 1) // 2, 8",
    "y = Slice(x, at0, at3, at1)": "batch, min(3, sequence), 8",
    "t = Concat<axis = 0>(p, dims) u = Slice(t, back2, end) y = ConstantOfShape(u)": "sequence, 8",
    "k = Squeeze(p) m = Add(k, n) y = Range(k, m, one)": "sequence",
    "k = Mul(n, two) y = Range(k, zero, minus)": "sequence * 2",
    # What TorchScript writes for x.expand(-1, ...).
    """t = Concat<axis = 0>(p, open, s, open) e = Equal(t, open) u = Where(e, at1, t)
       y = Expand(x, u)""": "past, batch, sequence, 8",
    "k = Mod(total, at2) t = Sub(total, k) y = Expand(one, t)": "((past + sequence) // 2) * 2",
    "t = Concat<axis = 0>(at2, p, at1) y = Tile(x, t)": "batch * 2, past * sequence, 8",
    "t = Concat<axis = 0>(p, at1) y = Pad(x, t, , at1)": "batch, past + sequence + 1, 8",
    "t = Concat<axis = 0>(p, s) u, y = Split<axis = 1>(all, t)": "batch, sequence, 8",
    "y, i = TopK<axis = 1>(all, s)": "batch, sequence, 8",
    'y = Einsum<equation = "bqd,bkd->bqk">(x, all)': "batch, sequence, past + sequence",
    "y = Conv<strides = [2], pads = [1, 1]>(image, kernel)": "batch, 2, (height + 1) // 2",
    "y = Resize(image, , scales)": "batch, 8, height * 2",
    """go = Greater(n, two)
       y = If<then_branch = t () => (float[?, ?, ?] u) { u = Concat<axis = 1>(x, old) },
              else_branch = e () => (float[?, ?, ?] v) { v = Relu(all) }>(go)""": (
        "batch, past + sequence, 8"
    ),
    """last, y = Loop<body = l (int64 i, bool go, float[?, ?, ?] h)
                                => (bool on, float[?, ?, ?] u, float[?, ?] v) {
           on = Identity(go) u = Tanh(h) v = Gather<axis = 1>(h, i) }>(n, , x)""": (
        "sequence, batch, 8"
    ),
    "y = com.microsoft.FusedMatMul<transB = 1>(x, all)": "batch, sequence, past + sequence",
    "y = com.microsoft.SkipLayerNormalization(x, x, gain)": "batch, sequence, 8",
    "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, all, all)": "batch, sequence, 8",
}


def model_of(nodes, outputs="y", **constants):
    weights = {name: np.array(value) for name, value in (CONSTANTS | constants).items()}
    weights |= {
        "minus": np.array(-1),
        "kernel": normal(2, 8, 3),
        "gain": normal(8),
        "scales": np.float32([1, 1, 2]),
    }
    return build_model(f"g ({INPUTS}) => ({outputs}) {{ {PRELUDE} {nodes} }}", weights)


def feeds_for(model, sizes):
    feeds = {}
    for value in model.graph.input:
        shape = [eval(str(dim), {}, sizes) for dim in declared_shape(value)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        feeds[value.name] = np.ones(shape, dtype)
    return feeds


def shapes_in(graph):
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: ", ".join(map(str, declared_shape(value))) for value in values}


@pytest.mark.parametrize("nodes", CASES, ids=lambda nodes: " ".join(nodes.split())[:60])
def test_inferred_shape_is_the_real_one(nodes):
    inferred = onnxgrad.infer_shapes(model_of(nodes))
    assert shapes_in(inferred.graph)["y"] == CASES[nodes]
    for sizes in SIZES:
        check_shapes(inferred, feeds_for(inferred, sizes))


def test_no_slice_has_a_wrong_size():
    numbers = {f"k{index}": [k] for index, k in enumerate([-END, -9, -2, -1, 0, 1, 4, END])}
    bounds = [*numbers, "s", "p", "total", "minus_s", "p_minus_s"]
    nodes = ["minus_s = Neg(s) p_minus_s = Sub(p, s)"]
    for index, (data, start, end, step) in enumerate(
        itertools.product(["x", "all"], bounds, bounds, ["at1", "at3", "open", "back2"])
    ):
        nodes.append(f"y{index} = Slice({data}, {start}, {end}, at1, {step})")
    inferred = onnxgrad.infer_shapes(model_of("\n".join(nodes), "y0", **numbers))
    for sizes in SIZES:
        check_shapes(inferred, feeds_for(inferred, sizes))


def test_a_size_that_depends_on_data_is_named_but_not_guessed():
    model = model_of("found = NonZero(x) y = Transpose(found)")
    shapes = shapes_in(onnxgrad.infer_shapes(model).graph)
    count = shapes["found"].removeprefix("3, ")
    assert count.startswith("unknown_") and shapes["y"] == f"{count}, 3"


def test_stale_declarations_are_corrected():
    model = model_of("y = Relu(all)", "float[batch, sequence, 8] y")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("all", 1, [1, 1, 8]))
    shapes = shapes_in(onnxgrad.infer_shapes(model).graph)
    assert shapes["all"] == shapes["y"] == "batch, past + sequence, 8"


def test_subgraphs_are_annotated():
    loop = next(nodes for nodes in CASES if "Loop" in nodes)
    body = onnxgrad.infer_shapes(model_of(loop)).graph.node[-1].attribute[0].g
    assert shapes_in(body).items() >= {"h": "batch, sequence, 8", "v": "batch, 8"}.items()


@pytest.mark.parametrize(
    ("nodes", "option", "without", "expected"),
    [
        (
            "y = Add(x, old)",
            {"auto_merge": True},
            "batch, max(past, sequence), 8",
            "batch, sequence, 8",
        ),
        ("u = local.Unknown(x) y = Shape(u)", {"guess_output_rank": True}, "unknown_", "3"),
        (
            "y = Slice(x, at0, at3, at1)",
            {"int_max": 3},
            "batch, min(3, sequence), 8",
            "batch, sequence, 8",
        ),
    ],
)
def test_assumptions_are_made_only_on_request(nodes, option, without, expected):
    model = model_of(nodes)
    assert shapes_in(onnxgrad.infer_shapes(model).graph)["y"].startswith(without)
    assert shapes_in(onnxgrad.infer_shapes(model, **option).graph)["y"] == expected


LAYERS = 24
CACHE = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def cached_decoder():
    """Attention layers with a key/value cache, named as Optimum's exports are."""
    inputs = ["float[batch, sequence, 8] h0"]
    inputs += [f'float[batch, 2, past, 4] "past_key_values.{entry}"' for entry in CACHE]
    inputs.append('float[batch, "past + sequence"] mask')
    outputs = [f"float[batch, sequence, 8] h{LAYERS}"]
    outputs += [f'float[batch, 2, "past + sequence", 4] "present.{entry}"' for entry in CACHE]
    nodes = [
        "lead = Shape<end = 2>(h0) split = Concat<axis = 0>(lead, heads)",
        "joined = Concat<axis = 0>(lead, open) bias = Unsqueeze(mask, middle)",
    ]
    weights = {"heads": np.array([2, 4]), "open": np.array([-1]), "middle": np.array([1, 2])}
    for i in range(LAYERS):
        weights[f"w{i}"] = normal(8, 8, seed=i) / 4
        nodes.append(f"""
            a{i} = MatMul(h{i}, w{i})
            b{i} = Reshape(a{i}, split)
            q{i} = Transpose<perm = [0, 2, 1, 3]>(b{i})
            "present.{i}.key" = Concat<axis = 2>("past_key_values.{i}.key", q{i})
            "present.{i}.value" = Concat<axis = 2>("past_key_values.{i}.value", q{i})
            k{i} = Transpose<perm = [0, 1, 3, 2]>("present.{i}.key")
            s{i} = MatMul(q{i}, k{i})
            m{i} = Add(s{i}, bias)
            p{i} = Softmax(m{i})
            v{i} = MatMul(p{i}, "present.{i}.value")
            t{i} = Transpose<perm = [0, 2, 1, 3]>(v{i})
            h{i + 1} = Reshape(t{i}, joined)""")
    graph = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    return build_model(graph, weights)


DECODER_OPTIONS = ["--loss", "mse", "--loss-input", f"h{LAYERS}"]
DECODER_OPTIONS += ["--additional-output", "present.7.key"]


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_names_survive_with_many_cache_inputs(target, tmp_path):
    model = cached_decoder()
    expected = shapes_in(model.graph)
    artifacts = generate(model, tmp_path, *DECODER_OPTIONS, target=target)
    for kind in ("training", "eval"):
        shapes = shapes_in(artifacts.model(kind).graph)
        for name in [*(value.name for value in model.graph.input), "present.7.key"]:
            assert shapes[name] == expected[name]
        assert shapes["target"] == "batch, sequence, 8"
        listed = artifacts.manifest["models"][kind]["inputs"]
        assert listed[2]["shape"] == ["batch", 2, "past", 4]


def test_every_dim_of_a_cached_decoder_is_known_and_right(tmp_path):
    artifacts = generate(cached_decoder(), tmp_path, *DECODER_OPTIONS)
    training = artifacts.model("training")
    for value in training.graph.value_info:
        assert value.type.tensor_type.HasField("shape"), value.name
        assert None not in declared_shape(value), value.name
    for sizes in SIZES[:2]:
        check_shapes(training, feeds_for(training, sizes) | artifacts.checkpoint)


def test_pinning_leaves_no_shape_arithmetic(tmp_path):
    pins = ["--dim", "batch=2", "sequence=5", "past=3"]
    artifacts = generate(cached_decoder(), tmp_path, *DECODER_OPTIONS, *pins)
    for kind in ("training", "eval"):
        model = artifacts.model(kind)
        assert not {"Shape", "Size"} & operators_in(model)
        for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
            assert value.type.tensor_type.elem_type != onnx.TensorProto.INT64, value.name
            assert all(isinstance(dim, int) for dim in declared_shape(value)), value.name
        check_shapes(model, feeds_for(model, {}) | artifacts.checkpoint)
