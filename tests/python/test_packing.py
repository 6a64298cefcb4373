"""Padding and shared prefixes are computed once. Each form is held to that of --no-packing."""

import functools
import re

import numpy as np
import onnx
import pytest
import torch
import transformers
from decoder_exports import VOCABULARY, with_dynamo, with_genai, with_optimum
from generated_sets import generate
from model_runs import assert_close
from model_structure import check_shapes, check_structure, declared_shape
from ort_training import Job, needs_runtime, run_jobs
from support import build_model, normal
from test_runtimes import on_openvino

from onnxgrad.finetuning.memory import MemoryPlan


def padded(rows, filler=0, side="right"):
    length = max(map(len, rows))
    pads = [(0, length - len(row))[:: 1 if side == "right" else -1] for row in rows]
    return np.array(
        [np.pad(row, pad, constant_values=filler) for row, pad in zip(rows, pads)], np.int64
    )


def batch_of(rows, learnt_from=0, side="right"):
    labels = [[-100] * learnt_from + row[learnt_from:] for row in rows]
    return {
        "input_ids": padded(rows, 0, side),
        "attention_mask": padded([[1] * len(row) for row in rows], 0, side),
        "labels": padded(labels, -100, side),
    }


def distinct_prefixes(rows):
    """The last token of a row predicts nothing."""
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row))})


def tokens(count, seed):
    return np.random.default_rng(seed).integers(1, VOCABULARY, count).tolist()


SYSTEM = tokens(9, 0)
ROWS = [
    SYSTEM + [1, *tokens(8, 1)],
    tokens(3, 2),
    SYSTEM + [2, 5, *tokens(2, 3)],
    SYSTEM[:4],
    SYSTEM + [2, 5, *tokens(11, 4)],
    tokens(3, 2),
]


class Pair:
    """The packed and the plain set of one model."""

    def __init__(self, model, folder, *options):
        self.packed = generate(model, folder / "packed", *options)
        self.plain = generate(model, folder / "plain", *options, "--no-packing")
        # An adapter starts at zero, where half of its gradients vanish.
        self.state = {
            name: tensor + normal(*tensor.shape, seed=seed) / 20
            for seed, (name, tensor) in enumerate(sorted(self.packed.checkpoint.items()))
        }

    def computed_tokens(self, feeds):
        """Compares the two, and gives the length of the row. None if there is no row."""
        feeds = self.state | feeds
        expected = self.plain.run(feeds)
        for name, value in self.packed.run(feeds).items():
            assert_close(value, expected[name], 2e-5, name)
        model = self.packed.model("training")
        shapeless = {v.name for v in model.graph.value_info if None in declared_shape(v)}
        assert shapeless <= {"cos_cache", "sin_cache"}  # Long-rope's tables differ in length.
        values = check_shapes(model, feeds)
        if "onnxgrad.packs_tokens" not in {entry.key for entry in model.metadata_props}:
            return None
        for value in model.graph.value_info:
            if re.fullmatch(r"packed_tokens_\d+", str(*declared_shape(value)[-1:])):
                return values[value.name].shape[-1]
        pytest.fail("no tensor has the length of the row")


@pytest.fixture(scope="module")
def optimum(tmp_path_factory):
    return functools.cache(lambda: with_optimum(tmp_path_factory.mktemp("optimum")))


DECODER = ["--no-cache", "--loss", "causal-lm"]
ADAPTERS = ["--lora", "all-linear"]


@pytest.mark.parametrize(
    ("tool", "architecture", "options"),
    [
        ("genai", "llama", []),
        ("genai", "qwen3", [*ADAPTERS, "--recompute"]),
        ("genai", "gemma2", ADAPTERS),  # With a sliding window of 4 tokens.
        ("genai", "phi3-long-rope", ADAPTERS),
        ("genai", "llama", ["--lora", "*layers.1.*_proj*"]),
        ("genai-int4", "llama", ADAPTERS),
        ("optimum", "llama", ADAPTERS),
        ("optimum", "gpt2", []),
        ("dynamo", "llama", ADAPTERS),
        ("dynamo", "gemma2", ADAPTERS),
    ],
)
def test_a_decoder_computes_each_distinct_token_once(
    tool, architecture, options, optimum, tmp_path
):
    if tool == "optimum":
        model = optimum()[architecture]
    elif tool == "dynamo":
        model = with_dynamo(architecture, tmp_path)
    else:
        model = with_genai(architecture, tmp_path, "int4" if "int4" in tool else "fp32")
    pair = Pair(model, tmp_path, *DECODER, *options)
    check_structure(pair.packed.path("training"))
    # Long-rope turns to its other table above 16 tokens.
    for rows in ROWS, ROWS[1:4], ROWS[:1]:
        assert pair.computed_tokens(batch_of(rows, 2)) == distinct_prefixes(rows)


class Encoder(transformers.BertModel):
    def forward(self, input_ids, attention_mask, token_type_ids):
        return super().forward(input_ids, attention_mask, token_type_ids).last_hidden_state


def bert(folder, dynamo):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    model = Encoder(config, add_pooling_layer=False).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    axes = {name: {0: "batch", 1: "sequence"} for name in names}
    example = batch_of(ROWS[1:3]) | {"token_type_ids": padded(ROWS[1:3]) % 2}
    torch.onnx.export(
        model,
        tuple(torch.tensor(example[name]) for name in names),
        folder / "model.onnx",
        input_names=names,
        dynamo=dynamo,
        **({"dynamic_shapes": axes, "verbose": False} if dynamo else {"dynamic_axes": axes}),
    )
    return folder / "model.onnx"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_text_encoder_leaves_out_its_padding(dynamo, tmp_path):
    model, real = bert(tmp_path, dynamo), sum(map(len, ROWS))
    for pool in "first", "mean", None:
        head = ["--new-head", VOCABULARY, *["--pool", pool] * bool(pool)]
        pair = Pair(model, tmp_path / str(pool), *head, "--loss", "cross-entropy", *ADAPTERS)
        feeds = batch_of(ROWS) | {"token_type_ids": padded(ROWS) % 2}
        feeds |= {"labels": np.arange(len(ROWS))} if pool else {}
        assert pair.computed_tokens(feeds) == real


WIDTH = 8
CAUSAL = "Greater(places, column)"
NOT_CAUSAL = "Less(column, zero)"


def transformer(hidden=CAUSAL, padding="Equal(mask, zero)", between="Identity(x1)", classes=50):
    """Two attentions. `hidden` and `padding` hide keys, and `extra` is a bias of each example."""
    layer = """q{i} = MatMul({x}, wq) q4{i} = Unsqueeze(q{i}, second) k{i} = Unsqueeze({x}, second)
        kt{i} = Transpose<perm=[0, 1, 3, 2]>(k{i}) s{i} = MatMul(q4{i}, kt{i})
        t{i} = Add(s{i}, bias) p{i} = Softmax(t{i}) a{i} = MatMul(p{i}, k{i})
        o{i} = Squeeze(a{i}, second) x{i} = Add({x}, o{i})"""
    graph = f"""g (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask,
        float[batch, 1, 1, tokens] extra) => (float[batch, tokens, {classes}] logits) {{
        zero = Constant<value_int=0>() one = Constant<value_int=1>()
        second = Constant<value_ints=[1]>() middle = Constant<value_ints=[1, 2]>()
        low = Constant<value_float=-10000.0>() shift = Constant<value_ints=[0, 1, 0, 0, -1, 0]>()
        size = Shape<start=1>(input_ids) n = Squeeze(size) places = Range(zero, n, one)
        column = Unsqueeze(places, second) mask = Unsqueeze(attention_mask, middle)
        late = {hidden} absent = {padding} unseen = Or(late, absent)
        bias = Where(unseen, low, extra) x0 = Gather(table, input_ids)
        {layer.format(i=1, x="x0")} y = {between} {layer.format(i=2, x="y")}
        logits = MatMul(x2, head) }}"""
    shapes = {"table": (VOCABULARY, WIDTH), "wq": (WIDTH, WIDTH), "head": (WIDTH, classes)}
    return build_model(graph, {name: normal(*shape) / 2 for name, shape in shapes.items()})


def with_extra(batch):
    return batch | {"extra": np.zeros_like(batch["input_ids"], np.float32)[:, None, None]}


REAL, ALL = sum(map(len, ROWS)), padded(ROWS).size
BEFORE_LAST = REAL - len(ROWS)


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, distinct_prefixes(ROWS)),
        ({"classes": 5003}, distinct_prefixes(ROWS)),
        ({"padding": "Less(mask, zero)"}, distinct_prefixes(ROWS)),
        ({"hidden": NOT_CAUSAL}, REAL),
        ({"hidden": NOT_CAUSAL, "padding": "Less(mask, zero)"}, ALL),
        ({"hidden": NOT_CAUSAL, "padding": "Equal(mask, one)"}, ALL),
        ({"between": "CumSum(x1, one)"}, None),
        ({"between": "Pad(x1, shift)"}, None),
        ({"between": "Softmax<axis=0>(x1)"}, None),
    ],
    ids=str,
)
def test_only_what_the_model_cannot_see_is_left_out(changes, count, tmp_path):
    pair = Pair(transformer(**changes), tmp_path, "--loss", "causal-lm", "--frozen", "head")
    assert pair.computed_tokens(with_extra(batch_of(ROWS))) == count


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return Pair(transformer(), tmp_path_factory.mktemp("causal"), "--loss", "causal-lm")


def test_layers_that_read_one_mask_in_opposite_ways(tmp_path):
    model = transformer()
    for node in model.graph.node:
        if node.output[0] in ("t1", "t2"):
            scores = node.input[0]
            node.op_type = "Where"
            node.input[:] = ["unseen", *["low", scores][:: 1 if scores == "s1" else -1]]
    pair = Pair(model, tmp_path, "--loss", "causal-lm")
    assert pair.computed_tokens(with_extra(batch_of(ROWS))) == ALL


def test_examples_with_other_biases_share_nothing(causal):
    feeds = with_extra(batch_of(ROWS))
    feeds["extra"][2, ..., 3] = 1
    assert causal.computed_tokens(feeds) == BEFORE_LAST


def test_padding_with_labels_is_computed(causal):
    feeds = with_extra(batch_of(ROWS[:2]))
    feeds["labels"] = feeds["input_ids"]
    assert causal.computed_tokens(feeds) == distinct_prefixes(feeds["input_ids"].tolist())


def test_padding_on_the_left(causal):
    assert causal.computed_tokens(with_extra(batch_of(ROWS[:2], 1, "left"))) < 2 * 18
    # The last padding predicts the first token, and sees all keys alike.
    assert causal.computed_tokens(with_extra(batch_of(ROWS[:2], 0, "left"))) == 2 * 18


def test_a_batch_without_labels(causal):
    assert causal.computed_tokens(with_extra(batch_of(ROWS[1:2], 3))) == 1


def test_examples_that_span_several_tiles(causal):
    prompt = tokens(150, 0)
    rows = [prompt + [i + 1, *tokens(count, i)] for i, count in enumerate([140, 3, 61, 200])]
    assert causal.computed_tokens(with_extra(batch_of(rows, 150))) == distinct_prefixes(rows)


def test_features_that_are_fed_are_shared_only_if_all_are_equal(tmp_path):
    model = transformer()
    lookup = next(node for node in model.graph.node if node.output[0] == "x0")
    model.graph.node.remove(lookup)
    del model.graph.initializer[0]
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("x0", 1, ["batch", "tokens", WIDTH])
    )
    feeds = with_extra(batch_of(ROWS)) | {"x0": normal(VOCABULARY, WIDTH)[padded(ROWS)]}
    pair = Pair(model, tmp_path / "frozen", "--loss", "causal-lm")
    assert pair.computed_tokens(feeds) == distinct_prefixes(ROWS)
    # Each example has its own gradient.
    wanted = Pair(model, tmp_path / "wanted", "--loss", "causal-lm", "--requires-grad", "x0")
    assert wanted.computed_tokens(feeds) == BEFORE_LAST
    feeds["x0"][2, 3, -1] += 1
    assert pair.computed_tokens(feeds) == BEFORE_LAST


def test_an_output_of_every_token_keeps_the_padding(tmp_path):
    pair = Pair(transformer(), tmp_path, "--loss", "causal-lm", "--additional-output", "logits")
    assert pair.computed_tokens(with_extra(batch_of(ROWS))) is None


def test_on_openvino(causal):
    feeds = causal.state | with_extra(batch_of(ROWS))
    results = on_openvino(causal.packed.path("training"), feeds, None)
    for result, (name, expected) in zip(results, causal.plain.run(feeds).items(), strict=True):
        assert_close(result, expected, name=name)


@needs_runtime
def test_on_target_ort(causal, tmp_path):
    feeds = with_extra(batch_of(ROWS))
    job = Job(generate(transformer(), tmp_path, "--loss", "causal-lm", target="ort"), feeds)
    run_jobs([job])
    for name, expected in causal.plain.run(feeds).items():
        assert_close(job.results()[name], expected, name=name)


def test_finetune_groups_by_length_where_a_model_is_not_packed():
    lengths = [20, 300, 25, 290, 31, 100]
    assert MemoryPlan().split(lengths, int) == [lengths]
    assert MemoryPlan().split(lengths, int, spares_padding=True) == [
        [300, 290],
        [100],
        [31, 25, 20],
    ]
    assert MemoryPlan().split([9, 30, 12], int, spares_padding=True) == [[9, 30, 12]]
