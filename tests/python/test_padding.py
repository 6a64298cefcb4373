"""Padding must not count: in a mean over positions, in CTC, and on the left of a decoder."""

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate, refusal
from model_runs import assert_close, run
from support import build_model, normal
from torch.nn import functional

import onnxgrad

LENGTHS = np.array([23, 11, 16])
REAL = np.arange(23) < LENGTHS[:, None]
COLUMN = "axis = Constant<value_ints=[2]>()  zero = Constant<value_float=0.0>()"
COUNTED = """axes = Constant<value_ints=[1, 2]>()  second = Constant<value_ints=[1]>()
    first = Constant<value_int=0>()  one = Constant<value_int=1>()  sizes = Shape(x)
    count = Gather(sizes, one)  steps = Range(first, count, one)  rows = Unsqueeze(steps, second)
    ends = Unsqueeze(lengths, axes)  is_real = Less(rows, ends)"""

# The second input, the nodes that make `kept` of x with zeros for its padding, and a feed.
MARKINGS = {
    "attention mask": (
        "int64[n, t] attention_mask",
        "f = Cast<to=1>(attention_mask)  c = Unsqueeze(f, axis)  kept = Mul(x, c)",
        REAL.astype(np.int64),
    ),
    "true at the padding": (
        "bool[n, t] padding_mask",
        "c = Unsqueeze(padding_mask, axis)  kept = Where(c, zero, x)",
        ~REAL,
    ),
    "the same name, true at the real positions": (
        "bool[n, t] padding_mask",
        "c = Unsqueeze(padding_mask, axis)  kept = Where(c, x, zero)",
        REAL,
    ),
    "a plain name, true at the padding": (
        "bool[n, other] mask",
        "r = Not(mask)  f = Cast<to=1>(r)  c = Unsqueeze(f, axis)  kept = Mul(c, x)",
        ~REAL,
    ),
    "lengths": ("int64[n] lengths", f"{COUNTED}  kept = Where(is_real, x, zero)", LENGTHS),
    "lengths of any name": (
        "int64[n] sizes_in",
        f"{COUNTED.replace('lengths', 'sizes_in')}  kept = Where(is_real, x, zero)",
        LENGTHS,
    ),
    "an attention mask, true at the padding": (
        "bool[n, t] attention_mask",
        "c = Unsqueeze(attention_mask, axis)  kept = Where(c, zero, x)",
        ~REAL,
    ),
    "a mask of any name": (
        "bool[n, t] arg1",
        """c = Unsqueeze(arg1, axis)  low = Constant<value_float=-1e9>()  s = Where(c, low, x)
        kept = Softmax<axis=1>(s)""",
        ~REAL,
    ),
    "added to the scores": (
        "float[n, t] attention_mask",
        "c = Unsqueeze(attention_mask, axis)  s = Add(x, c)  kept = Softmax<axis=1>(s)",
        np.where(REAL, 0, -1e9).astype(np.float32),
    ),
    "with a further axis": (
        "float[n, t, 1] mask",
        "kept = Mul(x, mask)",
        REAL[..., None].astype(np.float32),
    ),
}
# The nodes that make `y` of `kept`, and the number of frames for a number of samples.
ENCODERS = {
    "tokens": ("h = MatMul(kept, W)  y = Add(h, B)", lambda n: n),
    "frames": (
        """a = Transpose<perm=[0, 2, 1]>(kept)  b = Conv<strides=[2]>(a, K1, B)
        d = Conv<strides=[2], pads=[1, 0]>(b, K2)  y = Transpose<perm=[0, 2, 1]>(d)""",
        lambda n: (((n - 3) // 2 + 1) + 1 - 2) // 2 + 1,
    ),
}
WEIGHTS = {"W": normal(3, 4), "B": normal(4), "K1": normal(4, 3, 3), "K2": normal(4, 4, 2) / 4}
X = normal(3, 23, 3)


def encoder(marking, kind):
    declaration, masking, feed = MARKINGS[marking]
    nodes = f"{COLUMN}  {masking}  {ENCODERS[kind][0]}"
    graph = f"g (float[n, t, 3] x, {declaration}) => (float[n, frames, 4] y) {{ {nodes} }}"
    weights = {name: array for name, array in WEIGHTS.items() if f" {name}" in nodes}
    return build_model(graph, weights), {"x": X, declaration.split()[-1]: feed}


each_encoder = pytest.mark.parametrize(
    ("marking", "kind"), [(marking, kind) for marking in MARKINGS for kind in ENCODERS]
)
POOLED = ("--loss", "cross-entropy", "--new-head", 3, "--pool", "mean", "--head-input", "y")


@each_encoder
def test_a_mean_leaves_the_padding_out(marking, kind, tmp_path):
    model, feeds = encoder(marking, kind)
    artifacts = generate(model, tmp_path, *POOLED)
    state, module, _ = artifacts.open()
    frames = ENCODERS[kind][1](LENGTHS)
    means = np.stack([row[:count].mean(0) for row, count in zip(run(model, feeds)["y"], frames)])
    weight, bias = (state.parameters[f"new_head.{name}"].data for name in ("weight", "bias"))
    assert_close(module.predict(**feeds), means @ weight.T + bias)
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx", state)
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    assert_close(run(tmp_path / "tuned.onnx", feeds)["logits"], means @ weight.T + bias)


@each_encoder
def test_ctc_leaves_the_padding_out(marking, kind, tmp_path):
    model, feeds = encoder(marking, kind)
    labels = np.array([[1, 2, 2], [3, -100, -100], [2, 1, -100]])
    artifacts = generate(model, tmp_path, "--loss", "ctc", "--requires-grad", "x")
    scores = torch.tensor(run(model, feeds)["y"], dtype=torch.float64, requires_grad=True)
    frames, text = torch.tensor(ENCODERS[kind][1](LENGTHS)), torch.tensor(labels)
    logs = scores.log_softmax(-1).transpose(0, 1)
    expected = functional.ctc_loss(logs, text[text >= 0], frames, (text >= 0).sum(1))
    results = artifacts.run(feeds | {"labels": labels})
    assert_close(results["loss"], expected.detach())
    if kind == "tokens" and "Softmax" not in MARKINGS[marking][1]:
        expected.backward()
        assert_close(results["x_grad"], scores.grad.numpy() @ WEIGHTS["W"].T)


def test_a_mask_over_samples_must_be_padded_on_the_right(tmp_path):
    model, feeds = encoder("attention mask", "frames")
    _, module, _ = generate(model, tmp_path, *POOLED).open()
    with pytest.raises(onnxgrad.Error, match="attention_mask_must_be_padded_on_the_right"):
        module(X, feeds["attention_mask"][:, ::-1], np.arange(3))


def test_a_mask_that_cannot_be_read_is_refused_and_the_remedies_work(tmp_path):
    graph = f"""g (float[n, t, 4] x, float[n, t] padding) => (float[n, t, 4] y) {{ {COLUMN}
        real = Cos(padding)  c = Unsqueeze(real, axis)  y = Mul(x, c) }}"""
    model, x = build_model(graph), normal(3, 23, 4)
    message = refusal(model, tmp_path, *POOLED)
    assert "'padding'" in message and "--padding-mask" in message
    for named in "real", "none":
        artifacts = generate(model, tmp_path / named, *POOLED, "--padding-mask", named)
        assert artifacts.manifest["head"]["mask"] == named.replace("none", "")
        assert artifacts.open()[1].predict(x, np.zeros((3, 23), "f")).shape == (3, 3)


def test_a_recurrent_layer_tells_its_lengths(tmp_path):
    graph = """g (float[n, t, 3] x, int32[n] counts) => (float[n, t, 4] y) {
        a = Transpose<perm=[1, 0, 2]>(x)  h = RNN<hidden_size=4>(a, W, R, "", counts)
        axis = Constant<value_ints=[1]>()  s = Squeeze(h, axis)
        y = Transpose<perm=[1, 0, 2]>(s) }"""
    model = build_model(graph, {"W": normal(1, 4, 3), "R": normal(1, 4, 4)})
    _, module, _ = generate(model, tmp_path, *POOLED).open()
    counts = LENGTHS.astype(np.int32)
    assert_close(module.predict(X, counts)[1:2], module.predict(X[1:2, :11], counts[1:2]))


def test_the_mask_of_another_tower_is_left_alone(tmp_path):
    graph = """g (float[n, 5, 4] pixels, int64[n, t] attention_mask) => (float[n, 5, 4] y) {
        y = Relu(pixels) }"""
    assert generate(build_model(graph), tmp_path, *POOLED).manifest["head"]["mask"] == ""


def decoder_with_cache(takes_positions):
    declared, positions = "", "e = Gather(table, input_ids)"
    if takes_positions:
        declared = "int64[n, t] position_ids,"
        positions = "a = Gather(table, input_ids)  b = Gather(table, position_ids)  e = Add(a, b)"
    graph = f"""g (int64[n, t] input_ids, int64[n, total] attention_mask, {declared}
        float[n, past, 4] past_key) => (float[n, t, 7] logits) {{
        {positions}  logits = MatMul(e, head) }}"""
    return build_model(graph, {"table": normal(7, 4), "head": normal(4, 7)})


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize("takes_positions", [False, True])
def test_left_padding_must_not_shift_a_decoder_with_a_cache(takes_positions, target, tmp_path):
    model = decoder_with_cache(takes_positions)
    _, module, _ = generate(model, tmp_path, "--loss", "causal-lm", target=target).open()

    def loss(mask, positions):
        mask = np.array([mask])
        tokens = np.zeros_like(mask)
        tokens[mask == 1] = 3, 5, 2
        labels = np.where(tokens % 3 == 0, -100, tokens)
        feeds = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        feeds |= {"past_key": np.zeros((1, 0, 4), "f"), "position_ids": np.array([positions])}
        return module(*(feeds[name] for name in module.input_names()))

    alone = loss([1, 1, 1], [0, 1, 2])
    assert_close(loss([1, 1, 1, 0], [0, 1, 2, 3]), alone)
    with pytest.raises(onnxgrad.Error, match="must_be_padded_on_the_right|must_not_count"):
        loss([0, 1, 1, 1], [0, 1, 2, 3])
    if takes_positions:
        assert_close(loss([0, 1, 1, 1], [1, 0, 1, 2]), alone)
