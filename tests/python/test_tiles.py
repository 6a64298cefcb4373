"""Attention, the loss and 4-bit products in tiles, at sizes that no tile divides.

Each is held to PyTorch and to the plain form, which an additional output brings back.
"""

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import check_shapes, check_structure, declared_shape, nodes_in, operators_in
from ort_training import Job, needs_runtime, run_jobs
from support import build_model, normal
from test_runtimes import on_iree, on_openvino
from torch.nn import functional

import onnxgrad

TOKENS, HEADS, SIZE, CLASSES = 301, 2, 4, 5003
LOWEST = float(np.finfo(np.float32).min)
PINNED = ["--dim", "batch=2", f"tokens={TOKENS}"]
PLACES = np.arange(TOKENS)
IS_FUTURE = PLACES > PLACES[:, None]


def largest_tensor(artifacts, feeds):
    """The most elements that a node of the main graph gives."""
    model = artifacts.model("training")
    values = check_shapes(model, artifacts.checkpoint | feeds)
    return max(np.size(values.get(node.output[0])) for node in model.graph.node)


def assert_same(results, expected):
    for name, value in results.items():
        assert_close(value, expected[name], name=name)


# The nodes from the scores `s` to the probabilities `p`, their further inputs, and PyTorch's form.
CAUSAL = """size = Shape<start=2, end=3>(q)  n = Squeeze(size)  zero = Constant<value_int=0>()
    one = Constant<value_int=1>()  axis = Constant<value_ints=[1]>()  keys = Range(zero, n, one)
    rows = Unsqueeze(keys, axis)  future = Greater(keys, rows)"""
SQUARE = "float[batch, 1, tokens, tokens] m"
LEFT_PADDED = IS_FUTURE | (PLACES < np.array([140, 0])[:, None, None, None])
ATTENTIONS = {
    "no mask": ("p = Softmax(s)", {}, lambda s: s.softmax(-1)),
    "selected": (
        f"{CAUSAL} low = Constant<value_float=-3e38>() t = Where(future, low, s) p = Softmax(t)",
        {},
        lambda s: s.masked_fill(torch.tensor(IS_FUTURE), LOWEST).softmax(-1),
    ),
    "capped and added": (
        "c = Tanh(s) t = Add(m, c) p = Softmax<axis=3>(t)",
        {SQUARE: np.broadcast_to(IS_FUTURE * LOWEST, (2, 1, TOKENS, TOKENS))},
        lambda s, m: (s.tanh() + m).softmax(-1),
    ),
    "queries that see nothing": (
        "t = Add(s, m) p = Softmax(t)",
        {SQUARE: LEFT_PADDED * LOWEST},
        lambda s, m: (s + m).softmax(-1),
    ),
    "zeroed where NaN": (
        """t = Add(s, m) u = Softmax(t) nan = IsNaN(u) z = Constant<value_float=0.0>()
           p = Where(nan, z, u)""",
        {SQUARE: np.where(LEFT_PADDED, -np.inf, 0)},
        lambda s, m: (s + m.clamp(min=-1e9)).softmax(-1) * (m.amax(-1, keepdim=True) == 0),
    ),
    "a mild mask": (
        "t = Add(s, m) p = Softmax(t)",
        {SQUARE: np.broadcast_to(IS_FUTURE * -2.0, (2, 1, TOKENS, TOKENS))},
        lambda s, m: (s + m).softmax(-1),
    ),
    "one row for all": (
        "t = Add(s, m) p = Softmax(t)",
        {"float[batch, 1, rows, tokens] m": np.tile((PLACES > 200) * LOWEST, (2, 1, 1, 1))},
        lambda s, m: (s + m).softmax(-1),
    ),
    "a bias that trains": (
        "b = Add(bias, m) t = Add(s, b) p = Softmax(t)",
        {
            SQUARE: np.broadcast_to(IS_FUTURE * LOWEST, (2, 1, TOKENS, TOKENS)),
            "float[1, 1, tokens, tokens] bias": normal(1, 1, TOKENS, TOKENS),
        },
        lambda s, m, bias: (s + (bias + m)).softmax(-1),
    ),
}


def attention(case):
    """The model, its feeds, and the options that give it gradients."""
    steps, more, _ = ATTENTIONS[case]
    heads = f"float[batch, {HEADS}, tokens, {SIZE}]"
    inputs = ", ".join([*(f"{heads} {name}" for name in "qkv"), *more])
    model = build_model(f"""g ({inputs}) => ({heads} y) {{
        kt = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, kt)  {steps}  y = MatMul(p, v) }}""")
    names = ["q", "k", "v", "target"]
    feeds = {name: normal(2, HEADS, TOKENS, SIZE, seed=seed) for seed, name in enumerate(names)}
    feeds |= {text.split()[-1]: array.astype(np.float32) for text, array in more.items()}
    wanted = [name for name in feeds if name not in ("m", "target")]
    return model, feeds, ["--loss", "mse", "--reduction", "sum", "--requires-grad", *wanted]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(case, pinned, tmp_path):
    model, feeds, options = attention(case)
    dims = [*PINNED, *["rows=1"] * (case == "one row for all")]
    tiled = generate(model, tmp_path / "tiled", *options, *(dims if pinned else ["--recompute"]))
    check_structure(tiled.path("training"))
    assert ("Loop" in operators_in(tiled.model("training"))) != pinned
    assert largest_tensor(tiled, feeds) < 2 * HEADS * TOKENS**2
    results = tiled.run(feeds)
    assert_same(results, generate(model, tmp_path / "plain", *options).run(feeds))

    t = {name: torch.tensor(array, requires_grad=True) for name, array in feeds.items()}
    p = ATTENTIONS[case][2](t["q"] @ t["k"].mT, *(t[name] for name in ("m", "bias") if name in t))
    loss = ((p @ t["v"] - t["target"]) ** 2).sum()
    loss.backward()
    assert_same(results, {"loss": loss.item()} | {f"{n}_grad": x.grad for n, x in t.items()})


@pytest.mark.parametrize("tokens", [1, 128, 129])
def test_attention_over_one_tile_and_just_more(tokens, tmp_path):
    model, feeds, options = attention("selected")
    feeds = {name: array[:, :, :tokens] for name, array in feeds.items()}
    results = generate(model, tmp_path / "tiled", *options, "--recompute").run(feeds)
    assert_same(results, generate(model, tmp_path / "plain", *options).run(feeds))


def test_the_keys_that_a_mask_hides_are_skipped(tmp_path):
    model, feeds, options = attention("one row for all")
    feeds["v"][:, :, 201:] = np.nan
    assert np.isfinite(generate(model, tmp_path, *options, "--recompute").run(feeds)["loss"])


def test_probabilities_that_are_an_output_are_not_computed_twice(tmp_path):
    model, _, options = attention("no mask")
    artifacts = generate(model, tmp_path, *options, "--recompute", "--additional-output", "p")
    assert "Loop" not in operators_in(artifacts.model("training"))


@pytest.mark.parametrize("window", [-1, 150])
def test_grouped_attention_against_its_kernel(window, tmp_path):
    model = build_model(
        f"""g (float[batch, tokens, 64] x, int32[batch] last, int32 total) => (y) {{
            y, keys, values = com.microsoft.GroupQueryAttention<
                num_heads=4, kv_num_heads=2, local_window_size={window}>(x, , , , , last, total)
        }}"""
    )
    lengths = {"last": np.array([TOKENS - 1, 99], np.int32), "total": np.array(TOKENS, np.int32)}
    feeds = {"x": normal(2, TOKENS, 64), "target": normal(2, TOKENS, 32)} | lengths
    options = ["--loss", "mse", "--requires-grad", "x", "--additional-output", "y"]
    tiled = generate(model, tmp_path / "tiled", *options, "--recompute")
    assert largest_tensor(tiled, feeds) < TOKENS**2
    results = tiled.run(feeds)
    assert_close(results["y"], run(model, feeds)["y"])
    plain = generate(model, tmp_path / "plain", *options).run(feeds)
    assert_close(results["x_grad"] * 1e4, plain["x_grad"] * 1e4)


WIDTH = 192
HEAD_WEIGHTS = {
    "first": normal(SIZE, WIDTH) / 2,
    "head": normal(WIDTH, CLASSES) / 10,
    "bias": normal(CLASSES),
}
# The nodes from the features `h` to the scores `y`, and PyTorch's form.
HEAD_FORMS = {
    "plain": ("y = MatMul(h, head)", lambda s, bias: s),
    "bias and cap": (
        "s = MatMul(h, head) b = Add(bias, s) t = Tanh(b) c = Constant<value_float=5.0>() "
        "y = Mul(t, c)",
        lambda s, bias: 5 * (s + bias).tanh(),
    ),
    "Gemm": (
        f"""rows = Flatten<axis=2>(h)  s = Gemm(rows, head, bias)  sizes = Shape<end=2>(h)
            last = Constant<value_ints=[{CLASSES}]>()  shape = Concat<axis=0>(sizes, last)
            y = Reshape(s, shape)""",
        lambda s, bias: s + bias,
    ),
}


def language_model(form):
    model = build_model(
        f"""g (float[batch, tokens, {SIZE}] x) => (float[batch, tokens, {CLASSES}] y) {{
            f = MatMul(x, first)  h = Tanh(f)  {HEAD_FORMS[form][0]} }}""",
        HEAD_WEIGHTS,
    )
    labels = np.random.default_rng(0).integers(CLASSES, size=(2, TOKENS))
    labels[0, :37] = labels[1, 290:] = -100
    return model, {"x": normal(2, TOKENS, SIZE), "labels": labels}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("plain", "--requires-grad first"),
        ("plain", "--recompute --requires-grad first head"),
        ("bias and cap", "--requires-grad first bias --label-smoothing 0.1"),
        ("Gemm", "--recompute --reduction sum"),
    ],
)
def test_the_last_product_and_the_loss(form, flags, pinned, tmp_path):
    model, feeds = language_model(form)
    options = ["--loss", "causal-lm", *flags.split(), *PINNED * pinned]
    tiled = generate(model, tmp_path / "tiled", *options)
    check_structure(tiled.path("training"))
    assert largest_tensor(tiled, feeds) < TOKENS * CLASSES
    results = tiled.run(feeds)
    plain = generate(model, tmp_path / "plain", *options, "--additional-output", "y")
    assert "Loop" not in operators_in(plain.model("training"))
    assert_same(results, plain.run(feeds))

    w = {name: torch.tensor(array, requires_grad=True) for name, array in HEAD_WEIGHTS.items()}
    scores = HEAD_FORMS[form][1](
        (torch.tensor(feeds["x"]) @ w["first"]).tanh() @ w["head"], w["bias"]
    )
    loss = functional.cross_entropy(
        scores[:, :-1].mT,
        torch.tensor(feeds["labels"][:, 1:]),
        label_smoothing=0.1 * ("smoothing" in flags),
        reduction="sum" if "sum" in flags else "mean",
    )
    loss.backward()
    assert_close(results.pop("loss"), loss.item())
    for name, gradient in results.items():
        expected = w[name.removesuffix("_grad")].grad
        assert_close(
            gradient / expected.abs().max().item(), expected / expected.abs().max(), name=name
        )


def test_ignored_positions_are_skipped_and_wrong_labels_fail(tmp_path):
    model, feeds = language_model("plain")
    artifacts = generate(model, tmp_path, "--loss", "causal-lm", "--requires-grad", "first")
    expected = artifacts.run(feeds)["loss"]
    feeds["x"][1, 295] = np.nan
    assert artifacts.run(feeds)["loss"] == expected

    feeds = {"x": feeds["x"][:1], "labels": np.full((1, TOKENS), -100)}
    results = artifacts.run(feeds)
    assert results["loss"] == 0 and not results["first_grad"].any()
    feeds["labels"][0, 200] = CLASSES
    with pytest.raises(Exception, match="each_label_must_be_a_class"):
        artifacts.run(feeds)


def test_an_adapter_on_the_head(tmp_path):
    model, feeds = language_model("plain")
    options = ["--loss", "causal-lm", "--lora", "head"]
    feeds["head.lora_B"] = normal(8, CLASSES) / 10
    tiled = generate(model, tmp_path / "tiled", *options)
    assert largest_tensor(tiled, feeds) < TOKENS * CLASSES
    plain = generate(model, tmp_path / "plain", *options, "--additional-output", "y").run(feeds)
    for name, value in tiled.run(feeds).items():
        assert_close(value * 100, plain[name] * 100, name=name)


def packed(rows, columns, flat=False):
    """A model of one MatMulNBits, and its matrix."""
    random, blocks = np.random.default_rng(0), (rows, columns // 32)
    codes = random.integers(256, size=(*blocks, 16), dtype=np.uint8)
    scales = random.uniform(-0.01, 0.01, blocks).astype(np.float32)
    model = build_model(
        f"""g (float[batch, tokens, {columns}] x) => (float[batch, tokens, {rows}] y) {{
            h = Mul(x, gain)  y = com.microsoft.MatMulNBits<
                K={columns}, N={rows}, bits=4, block_size=32>(h, codes, scales) }}""",
        {"codes": codes, "scales": scales.ravel() if flat else scales, "gain": normal(columns)},
        opset=18,
    )
    levels = np.stack([codes % 16, codes // 16], -1).reshape(*blocks, 32)
    return model, ((levels - np.float32(8)) * scales[..., None]).reshape(rows, columns)


@pytest.mark.parametrize("flat", [False, True])
def test_a_large_packed_matrix_is_floats_a_tile_at_a_time(flat, tmp_path):
    model, matrix = packed(CLASSES, 4096, flat)
    artifacts = generate(model, tmp_path, "--loss", "mse", "--reduction", "sum")
    feeds = {"x": normal(1, 3, 4096), "target": normal(1, 3, CLASSES)}
    for kind in ("training", "eval"):
        shapes = map(declared_shape, artifacts.model(kind).graph.value_info)
        assert max(np.prod([d for d in s if isinstance(d, int)]) for s in shapes) < matrix.size / 2
    error = (feeds["x"] * artifacts.checkpoint["gain"]) @ matrix.T - feeds["target"]
    expected = {
        "loss": np.sum(error**2),
        "gain_grad": (2 * error @ matrix * feeds["x"]).sum((0, 1)),
    }
    assert_same(artifacts.run(feeds), expected)
    assert_same(artifacts.run(feeds, "eval"), expected)

    # Cut from the eval model, the tiles become one node again.
    (artifacts.folder / "manifest.json").unlink()
    onnxgrad.export_model(artifacts.folder, tmp_path / "cut.onnx", output_names=["y"])
    kinds = [node.op_type for node in nodes_in(onnx.load(tmp_path / "cut.onnx"))]
    assert kinds.count("MatMulNBits") == 1 and "Floor" not in kinds
    assert_close(run(tmp_path / "cut.onnx", feeds)["y"], error + feeds["target"])


def all_three():
    """Attention before a 4-bit head."""
    model, _ = packed(CLASSES, 32)
    front = build_model(f"""g () => () {{
        axes = Constant<value_ints=[1]>()  q = Unsqueeze(h, axes)  {CAUSAL}
        kt = Transpose<perm=[0, 1, 3, 2]>(q)  s = MatMul(q, kt)  low = Constant<value_float=-3e38>()
        t = Where(future, low, s)  p = Softmax(t)  o = MatMul(p, q)  mixed = Squeeze(o, axes) }}""")
    model.graph.node[1].input[0] = "mixed"
    for node in reversed(front.graph.node):
        model.graph.node.insert(1, node)
    return model, language_model("plain")[1] | {"x": normal(2, TOKENS, 32) / 3}


@pytest.mark.parametrize("runtime", [on_openvino, on_iree])
def test_compilers_match_with_pinned_dims(runtime, tmp_path):
    model, feeds = all_three()
    artifacts = generate(model, tmp_path, "--loss", "causal-lm", "--recompute", *PINNED)
    assert largest_tensor(artifacts, feeds) < TOKENS * CLASSES
    feeds |= artifacts.checkpoint
    ordered = {value.name: feeds[value.name] for value in artifacts.model("training").graph.input}
    results = runtime(artifacts.path("training"), ordered, tmp_path)
    for result, array in zip(results, artifacts.run(feeds).values(), strict=True):
        assert_close(result / np.abs(array).max(), array / np.abs(array).max())


@needs_runtime
def test_target_ort_has_the_tiles_too(tmp_path):
    model, feeds = all_three()
    options = ["--loss", "causal-lm", "--reduction", "sum"]
    expected = generate(model, tmp_path, *options, "--additional-output", "p", "y").run(feeds)
    variants = [
        generate(model, tmp_path / str(index), *options, *more, target="ort")
        for index, more in enumerate([[], PINNED])
    ]
    # One more examines the mask, to pack the tokens.
    assert [node.op_type for node in nodes_in(variants[0].model("training"))].count("Loop") == 4
    jobs = [Job(variant, feeds) for variant in variants]
    run_jobs(jobs)
    for job in jobs:
        assert_same({name: job.results()[name] for name in ("loss", "gain_grad")}, expected)
