"""What keeps a training step quick and small, as far as the graph shows it."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from composite_cases import RECOGNIZED
from generated_sets import generate, refusal, run_cli
from model_runs import assert_close, run
from model_structure import check_structure, nodes_in, operators_in
from ort_training import Job, needs_runtime, run_jobs
from small_models import MLP_FEEDS, NORM_FEEDS, batch_norm, mlp
from support import build_model, normal

WIDTH = 96
MEAN_SQUARE = ["--loss", "mse"]


def stack(layer, layers, **weights):
    """`layer` repeated. It turns @x into @y, and @ stands for a prefix of the layer's own."""
    text = "".join(
        f"l{i}_x = Identity({f'l{i - 1}_y' if i else 'x'}) {layer.replace('@', f'l{i}_')}\n"
        for i in range(layers)
    )
    shape = f"float[batch, sequence, {WIDTH}]"
    arrays = {
        f"l{i}_{name}": normal(*dims, seed=100 * i + seed) / 10
        for i in range(layers)
        for seed, (name, dims) in enumerate(weights.items())
    }
    return build_model(
        f"g ({shape} x) => ({shape} y) {{ {text} y = Identity(l{layers - 1}_y) }}", arrays
    )


def transformer(dropout="", layers=6):
    layer = f"""@n = LayerNormalization(@x, @scale)  @t = Transpose(@q)  @a = MatMul(@n, @t)
        @k = Transpose<perm=[0, 2, 1]>(@n)  @s = MatMul(@a, @k)  @p = Softmax(@s)
        {dropout or "@d = Identity(@p)"}  @c = MatMul(@d, @n)  @h = MatMul(@c, @up)
        @g = Sigmoid(@h)  @e = Mul(@h, @g)  @y = Add(@x, @e)"""
    return stack(layer, layers, scale=(WIDTH,), q=(WIDTH, WIDTH), up=(WIDTH, WIDTH))


def perceptron():
    return stack("@h = MatMul(@x, @w)  @y = Tanh(@h)", 36, w=(WIDTH, WIDTH))


FEEDS = {"x": normal(2, 7, WIDTH), "target": normal(2, 7, WIDTH, seed=1)}


def estimate(artifacts):
    number, unit = re.search(r"training step: about ([\d.]+) (.)iB", artifacts.report).groups()
    return float(number) * 1024 ** (1 + "KMG".index(unit))


MEASURE_STEP = """
import sys, numpy as np
from onnxgrad.api import CheckpointState, Module
def peak():
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if "VmHWM" in l)
start = peak()
state = CheckpointState.load_checkpoint(sys.argv[1] + "/checkpoint.safetensors")
module = Module(sys.argv[1] + "/training_model.onnx", state)
x = np.ones((8, 1024, 96), np.float32)
before = peak()
module(x, x)
print(peak() - before, peak() - start)
"""


def measured_memory(artifacts):
    """What one step adds to the resident memory of a new process, without and with loading."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE_STEP, artifacts.folder])
    return [int(number) for number in output.split()]


def executed_nodes(path, feeds, folder):
    """The names of the nodes in the order in which an optimizing onnxruntime runs them."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, feeds)
    with open(session.end_profiling()) as profile:
        events = [event["name"] for event in json.load(profile)]
    return [name.removesuffix("_kernel_time") for name in events if name.endswith("_kernel_time")]


@pytest.mark.parametrize("case, gone", RECOGNIZED, ids=[repr(case) for case, _ in RECOGNIZED])
def test_a_spelled_out_function_is_differentiated_whole(case, gone, tmp_path):
    options = ["--requires-grad", *case.variables]
    assert not gone & operators_in(generate(case.model(), tmp_path, *options).model("training"))


def test_a_custom_rule_is_not_passed_over_by_recognition(tmp_path):
    rules = tmp_path / "rules.onnxtxt"
    rules.write_text("""<ir_version: 8, opset_import: ["": 18, "onnxgrad": 1]> g () => () {}
        <domain: "onnxgrad", opset_import: ["": 18]>
        SigmoidGrad (x, y, dy) => (dx) { dx = Sub(dy, dy) }""")
    weight = normal(3)
    model = build_model(
        "g () => (float y) { s = Sigmoid(W)  p = Mul(W, s)  y = ReduceSum<keepdims=0>(p) }",
        {"W": weight},
    )
    results = generate(model, tmp_path, "--custom-grads", rules).run({})
    assert_close(results["W_grad"], 1 / (1 + np.exp(-weight)))


def test_no_weight_is_transposed_and_no_activation_waits_for_its_shape(tmp_path):
    nodes = nodes_in(generate(transformer(), tmp_path, *MEAN_SQUARE).model("training"))
    assert "l0_q" in {name for node in nodes for name in node.input}
    assert not [n.name for n in nodes if n.op_type == "Transpose" and n.input[0].endswith("_q")]
    assert {node.input[0] for node in nodes if node.op_type == "Shape"} <= {"x", "target"} | {
        node.output[0] for node in nodes if node.name.startswith("loss")
    }


def test_the_runtime_finishes_each_layers_gradients_before_the_next(tmp_path):
    artifacts = generate(transformer(), tmp_path, *MEAN_SQUARE)
    order = executed_nodes(artifacts.path("training"), artifacts.checkpoint | FEEDS, tmp_path)
    layers = [int(found[1]) for name in order if (found := re.match(r"l(\d)_.*/grad/Gemm", name))]
    assert len(layers) > 12
    assert layers == sorted(layers, reverse=True)


@pytest.mark.parametrize("make", [lambda: transformer(layers=9), perceptron])
def test_recomputation_halves_the_memory_and_keeps_the_gradients(make, tmp_path):
    pinned = [*MEAN_SQUARE, "--dim", "batch=8", "sequence=1024"]
    plain, rebuilt = (
        generate(make(), tmp_path / str(len(more)), *pinned, *more)
        for more in ([], ["--recompute"])
    )
    sizes = [measured_memory(plain), measured_memory(rebuilt)]
    assert sizes[1][0] < sizes[0][0] / 2
    for artifacts, (_, size) in zip((plain, rebuilt), sizes, strict=True):
        assert estimate(artifacts) == pytest.approx(size, rel=0.25)

    expected = generate(make(), tmp_path / "kept", *MEAN_SQUARE).run(FEEDS)
    artifacts = generate(make(), tmp_path / "rebuilt", *MEAN_SQUARE, "--recompute")
    check_structure(artifacts.path("training"))
    for name, value in artifacts.run(FEEDS).items():
        assert_close(value, expected[name], name=name)

    order = executed_nodes(artifacts.path("training"), artifacts.checkpoint | FEEDS, tmp_path)
    again = [at for at, name in enumerate(order) if re.search("/again/(LayerNorm|Tanh)", name)]
    assert len(again) >= 5
    products = [at for at, name in enumerate(order) if "/grad/Gemm" in name]
    assert again[0] > min(at for at, name in enumerate(order) if name.startswith("loss/grad"))
    assert again[-1] > products[len(products) // 2]


def test_recomputation_draws_no_second_dropout_mask(tmp_path):
    dropout = """@r = Constant<value_float=0.5>()  @on = Constant<value=bool {1}>()
        @d = Dropout(@p, @r, @on)"""
    plain, rebuilt = (
        generate(transformer(dropout), tmp_path / str(len(more)), *MEAN_SQUARE, *more)
        for more in ([], ["--recompute"])
    )
    results = []
    for artifacts in plain, rebuilt:
        state, module, _ = artifacts.open()
        loss = module(**FEEDS)
        results.append({"loss": loss} | {name: p.grad.copy() for name, p in state.parameters})
        assert module(**FEEDS) != loss
    for name, value in results[1].items():
        assert_close(value, results[0][name], name=name)


@needs_runtime
def test_kernels_and_recomputation_on_target_ort_keep_the_gradients(tmp_path):
    expected = generate(transformer(), tmp_path, *MEAN_SQUARE).run(FEEDS)
    variants = [
        generate(transformer(), tmp_path / str(index), *MEAN_SQUARE, *more, target="ort")
        for index, more in enumerate([[], ["--no-fuse"], ["--recompute"]])
    ]
    vendors = [{op for op in operators_in(v.model("training")) if "." in op} for v in variants]
    assert vendors[0] - vendors[1] == {"com.microsoft.QuickGeluGrad"}
    assert vendors[1] == {"com.microsoft.InPlaceAccumulatorV2"}
    jobs = [Job(variant, FEEDS) for variant in variants]
    run_jobs(jobs)
    for job in jobs:
        for name, value in expected.items():
            assert_close(job.results()[name], value, name=name)


@pytest.mark.parametrize(
    "model, feeds, options",
    [
        (mlp(), MLP_FEEDS, ["--clip-grad-norm", "0.1", "--additional-output", "hidden"]),
        (batch_norm(), NORM_FEEDS, ["--optimizer", "sgd", "--momentum", "0.9"]),
        (transformer(), FEEDS, ["--recompute"]),
    ],
    ids=["clipped", "statistics", "recomputed"],
)
def test_the_step_model_is_training_and_optimizer_in_one(model, feeds, options, tmp_path):
    artifacts = generate(model, tmp_path, *MEAN_SQUARE, "--step-model", *options)
    check_structure(artifacts.path("step"))
    ports = artifacts.manifest["models"]
    states = [p for p in ports["optimizer"]["inputs"] if p["role"] == "optimizer_state"]
    update = {"learning_rate": np.float32(0.1), "step": np.int64(3)}
    update |= {p["name"]: np.abs(normal(*p["shape"])) for p in states}
    names = [p["name"] for p in ports["training"]["inputs"]]
    assert [p["name"] for p in ports["step"]["inputs"]] == names + list(update)
    roles = ["loss", "output", "next_parameter", "next_statistic", "next_optimizer_state"]
    found = [p["role"] for p in ports["step"]["outputs"]]
    assert found == sorted(found, key=roles.index)

    expected = artifacts.run(feeds)
    expected |= artifacts.run(expected | update, "optimizer")
    results = artifacts.run(feeds | update, "step")
    assert set(results) == {name for name in expected if not name.endswith("_grad")}
    for name, value in results.items():
        assert_close(value, expected[name], name=name)


def test_the_step_model_needs_target_standard(tmp_path):
    message = refusal(mlp(), tmp_path, *MEAN_SQUARE, "--step-model", target="ort")
    assert "--target standard" in message


def test_frozen_weights_in_the_output_folder_are_not_copied(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(transformer(), path, save_as_external_data=True, location="weights.bin")
    options = [*MEAN_SQUARE, "--requires-grad", "*_scale"]
    process = run_cli(path, "-o", tmp_path, "--target", "standard", *options)
    assert "weights.bin" in process.stdout
    assert not (tmp_path / "frozen_weights.data").exists()
    (entry,) = json.loads((tmp_path / "manifest.json").read_text())["referenced_files"]
    assert entry == {"name": "weights.bin", "size": (tmp_path / "weights.bin").stat().st_size}

    copied = generate(path, tmp_path / "elsewhere", *options)
    assert (copied.folder / "frozen_weights.data").exists()
    expected = copied.run(FEEDS)
    for name, value in run(tmp_path / "training_model.onnx", copied.checkpoint | FEEDS).items():
        assert_close(value, expected[name], name=name)


def test_a_tied_embedding_gets_its_rows_added_in_place(tmp_path):
    table, tokens = normal(700, WIDTH) / 10, np.array([[3, 3, 699], [0, 3, 5]])
    model = build_model(
        """g (int64[batch, sequence] tokens) => (float[batch, sequence, 700] y) {
            e = Gather(Table, tokens)  t = Transpose(Table)  y = MatMul(e, t) }""",
        {"Table": table},
    )
    artifacts = generate(model, tmp_path, "--loss", "causal-lm")
    nodes = nodes_in(artifacts.model("training"))
    (scatter,) = [node for node in nodes if node.output[0] == "Table_grad"]
    assert scatter.op_type == "ScatterElements"
    assert [node.op_type for node in nodes if node.output[0] == scatter.input[0]] == ["Gemm"]

    weight = torch.tensor(table, requires_grad=True)
    scores = weight[tokens] @ weight.T
    torch.nn.functional.cross_entropy(scores[:, :-1].mT, torch.tensor(tokens[:, 1:])).backward()
    assert_close(artifacts.run({"tokens": tokens, "labels": tokens})["Table_grad"], weight.grad)


def test_an_embeddings_zeros_are_no_constant_to_the_runtime(tmp_path):
    model = build_model(
        f"g (int64[batch] tokens) => (float[batch, {WIDTH}] y) {{ y = Gather(Table, tokens) }}",
        {"Table": normal(700, WIDTH)},
    )
    artifacts = generate(model, tmp_path, *MEAN_SQUARE, "--reduction", "sum")
    tokens = np.array([4, 4, 9])
    feeds = artifacts.checkpoint | {"tokens": tokens, "target": np.zeros((3, WIDTH), np.float32)}
    assert any(
        "Cast" in name for name in executed_nodes(artifacts.path("training"), feeds, tmp_path)
    )
    counts = np.bincount(tokens, minlength=700)[:, None]
    assert_close(artifacts.run(feeds)["Table_grad"], 2 * counts * feeds["Table"])


def test_the_mask_of_a_clip_is_made_in_the_forward_pass(tmp_path):
    layer = """@h = MatMul(@x, @w)  @low = Constant<value_float=0.0>()
        @high = Constant<value_float=0.5>()  @y = Clip(@h, @low, @high)"""
    artifacts = generate(stack(layer, 3, w=(WIDTH, WIDTH)), tmp_path, *MEAN_SQUARE)
    order = executed_nodes(artifacts.path("training"), artifacts.checkpoint | FEEDS, tmp_path)
    masks = [at for at, name in enumerate(order) if re.match(r"l\d_y/.*Equal", name)]
    assert len(masks) == 3
    assert max(masks) < min(at for at, name in enumerate(order) if "/grad/Gemm" in name)


def test_a_dropout_that_drops_nothing_goes(tmp_path):
    dropout = """@r = Constant<value_float=0.0>()  @on = Constant<value=bool {1}>()
        @d = Dropout(@p, @r, @on)"""
    idle = generate(transformer(dropout), tmp_path / "idle", *MEAN_SQUARE)
    assert "Dropout" not in operators_in(idle.model("training"))
    assert (
        idle.run(FEEDS)["loss"]
        == generate(transformer(), tmp_path, *MEAN_SQUARE).run(FEEDS)["loss"]
    )
