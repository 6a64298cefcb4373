"""The Python package: generate_artifacts, its errors, rules in Python, and shapes."""

import _thread
import inspect
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.numpy
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import declared_shape
from support import build_model, normal

import onnxgrad
from onnxgrad import DType, Type, errors, ops
from onnxgrad.artifacts import LossType, OptimType, generate_artifacts

MLP = """g (float[batch, 4] x) => (float[batch, 3] y) {
    h = MatMul(x, w1)
    a = Tanh(h)
    y = Gemm(a, w2, b)
}"""
W = normal(2, 3)


def mlp():
    return build_model(MLP, {"w1": normal(4, 5), "w2": normal(5, 3), "b": normal(3)})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_from_memory(folder):
    """The files, without the model's path in the manifest."""
    [manifest] = folder.glob("*manifest.json")
    return contents(folder) | {manifest.name: manifest.read_bytes().replace(b"../model.onnx", b"")}


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with onnxgrad.scoped_gradients():
        yield


def test_signature_is_onnxblocks():
    parameters = inspect.signature(generate_artifacts).parameters.values()
    positional = [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == [
        ("model", None),  # With adopt there is none.
        ("requires_grad", None),
        ("frozen_params", None),
        ("loss", None),
        ("optimizer", None),
        ("artifact_directory", None),
        ("prefix", ""),
        ("ort_format", False),
        ("custom_op_library", None),
        ("additional_output_names", None),
        ("nominal_checkpoint", False),
        ("loss_input_names", None),
    ]


SAME_OPTIONS = [
    ("ort", "--loss mse", dict(loss=LossType.MSELoss, optimizer=OptimType.AdamW)),
    ("ort", "--loss l1 --optimizer none", dict(loss=LossType.L1Loss)),
    (
        "ort",
        "--loss bce-with-logits --optimizer sgd --requires-grad w2 --frozen w1 --prefix p_"
        " --nominal-checkpoint --opset 19",
        dict(
            loss=LossType.BCEWithLogitsLoss,
            optimizer=OptimType.SGD,
            requires_grad={"w2"},
            frozen_params=["w1"],
            prefix="p_",
            nominal_checkpoint=True,
            opset=19,
        ),
    ),
    (
        "standard",
        "--loss cross-entropy --class-axis -1 --ignore-index 2 --label-smoothing 0.1"
        " --reduction sum --adamw-mode torch --betas 0.8 0.9 --eps 1e-5 --weight-decay 0.2"
        " --clip-grad-norm 3",
        dict(
            loss=LossType.CrossEntropyLoss,
            class_axis=-1,
            ignore_index=2,
            label_smoothing=0.1,
            reduction="sum",
            optimizer="adamw",
            adamw_mode="torch",
            betas=(0.8, 0.9),
            eps=1e-5,
            weight_decay=0.2,
            clip_grad_norm=3,
        ),
    ),
    (
        "standard",
        "--loss mse --loss-input y --optimizer sgd --momentum 0.9 --additional-output a"
        " --stop-gradient h --dim batch=2",
        dict(
            loss="mse",
            loss_input_names=["y"],
            optimizer="sgd",
            momentum=0.9,
            additional_output_names=["a"],
            stop_gradient=["h"],
            dim={"batch": 2},
        ),
    ),
]


@pytest.mark.parametrize(("target", "flags", "keywords"), SAME_OPTIONS)
def test_same_bytes_as_the_cli(target, flags, keywords, tmp_path):
    model = mlp()
    expected = generate(model, tmp_path, *flags.split(), target=target)
    for index, source in enumerate([model, tmp_path / "model.onnx", "model.onnx"]):
        folder = tmp_path / str(index)
        report = generate_artifacts(source, artifact_directory=folder, target=target, **keywords)
        assert contents(folder) == (contents if index else as_from_memory)(expected.folder)
        # The last line gives the manifest's size.
        lines = None if index else -1
        assert str(report).splitlines()[:lines] == expected.report.splitlines()[:lines]
    assert model == mlp()


def test_loss_from_a_file(tmp_path):
    text = "l (float[n, 3] y) => (float cost) { cost = ReduceSumSquare<keepdims=0>(y) }"
    onnx.save(build_model(text), "loss.onnx")
    expected = generate(mlp(), tmp_path, "--loss", "loss.onnx", "--optimizer", "none")
    generate_artifacts(mlp(), loss="loss.onnx", artifact_directory="out", target="standard")
    assert contents(tmp_path / "out") == as_from_memory(expected.folder)


def test_report_of_a_dry_run(tmp_path):
    report = generate_artifacts(mlp(), ["w*"], ["b"], LossType.CrossEntropyLoss, dry_run=True)
    assert (report.target, report.dry_run, report.class_axis) == ("ort", True, 1)
    assert [entry.name for entry in report.trainable] == ["w1", "w2"]
    assert report.trainable[0].type.shape == [4, 5]
    assert [str(entry.type) for entry in report.inputs] == ["float32[batch, 4]", "int64[batch]"]
    assert "checkpoint" in [file.name for file in report.files]
    assert not contents(tmp_path)


def test_unknown_frozen_name_warns_the_caller():
    with pytest.warns(errors.GenerationWarning, match="nobody") as caught:
        generate_artifacts(mlp(), frozen_params=["nobody"], loss="mse")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("keywords", "error", "builtin", "blame"),
    [
        (dict(model=3), errors.OptionTypeError, TypeError, "model"),
        (dict(model="a\0b"), errors.OptionError, ValueError, "model"),
        (dict(model="absent.onnx"), errors.FileAccessError, OSError, "absent.onnx"),
        (dict(model=__file__), errors.InvalidFileError, ValueError, "ONNX"),
        (dict(model=onnx.ModelProto()), errors.Error, ValueError, "model"),
        (dict(loss=None), errors.ModelError, RuntimeError, "loss"),
        (dict(loss=3), errors.OptionTypeError, RuntimeError, "loss"),
        (dict(loss="mes"), errors.OptionError, ValueError, "'mse'"),
        (dict(optimizer=3), errors.OptionTypeError, TypeError, "optimizer"),
        (dict(target="web"), errors.OptionError, ValueError, "'standard'"),
        (dict(requires_grad="w1"), errors.OptionTypeError, TypeError, "list"),
        (dict(requires_grad=[1]), errors.OptionTypeError, TypeError, "requires_grad"),
        (dict(requires_grad=["w3"]), errors.UnknownNameError, LookupError, "w3"),
        (dict(requires_grad=["b"], frozen_params=["b"]), errors.Error, RuntimeError, "'b'"),
        (dict(additional_output_names="h"), errors.OptionTypeError, RuntimeError, "list"),
        (dict(opset=2**70), errors.OptionError, ValueError, "opset"),
        (dict(optimizer="adamw", eps=-1), errors.OptionError, ValueError, "eps"),
        (dict(custom_op_library="absent.so"), errors.FileAccessError, OSError, "absent.so"),
        (dict(ort_format=True), errors.OptionError, ValueError, "onnxruntime-training"),
    ],
)
def test_typed_errors(keywords, error, builtin, blame, tmp_path):
    with pytest.raises(error, match=blame) as caught:
        generate_artifacts(**{"model": mlp(), "loss": "mse"} | keywords)
    assert isinstance(caught.value, builtin) and isinstance(caught.value, onnxgrad.Error)
    assert not contents(tmp_path)


def test_ort_format(tmp_path):
    generate_artifacts(mlp(), loss="mse", optimizer="sgd", target="standard", ort_format=True)
    feeds = safetensors.numpy.load_file("checkpoint.safetensors")
    feeds |= {"x": normal(2, 4), "target": normal(2, 3)}
    assert_close(*(run(f"training_model.{kind}", feeds)["b_grad"] for kind in ("ort", "onnx")))
    assert len(list(tmp_path.glob("*.ort"))) == 4


@pytest.mark.parametrize("order", ["onnxgrad, onnxruntime", "onnxruntime, onnx, onnxgrad"])
def test_imports_beside_other_copies_of_onnx(order):
    assert run_python("-c", f"import {order}").returncode == 0


def test_threads_generate_side_by_side(tmp_path):
    onnxgrad.gradient("", "Tanh")(lambda n: n.dy() * (1 - n.y() ** 2))
    folders = [tmp_path / str(index) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda to: generate_artifacts(mlp(), loss="mse", artifact_directory=to), folders
            )
        )
    assert all(contents(folder) == contents(folders[0]) for folder in folders)


def test_another_thread_can_interrupt(tmp_path):
    chain = "".join(f"t{i + 1} = Tanh(t{i})\n" for i in range(50_000))
    graph = f"g (float[4] x) => (float[4] y) {{ t0 = Mul(x, w)\n{chain} y = Round(t50000) }}"
    started = threading.Event()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    @onnxgrad.gradient("", "Round")
    def announce(n):
        started.set()
        return n.dy()

    threading.Thread(
        target=lambda: started.wait() and _thread.interrupt_main(), daemon=True
    ).start()
    with pytest.raises(KeyboardInterrupt):
        generate_artifacts(build_model(graph, {"w": normal(4)}), loss="mse")
    assert not contents(tmp_path)


def gradient_by(rule, node="y = Round(w)"):
    """What the rule for the node's operator gives for `w`, when dy is all ones."""
    model = build_model(
        f"g () => (float loss) {{ {node} loss = ReduceSum<keepdims=0>(y) }}", {"w": W}
    )
    if rule is not None:
        onnxgrad.gradient("", model.graph.node[-2].op_type)(rule)
    generate_artifacts(model, target="standard")
    return run("training_model.onnx", {"w": W})["w_grad"]


def as_float(x):
    return ops.Cast(x, DType.float32)


VOCABULARY = {
    "arithmetic": (
        lambda x: (2 - x) / 4 + 3 * x - 1 / (1 + x**2),
        (2 - W) / 4 + 3 * W - 1 / (1 + W**2),
    ),
    "numpy scalars": (lambda x: np.float32(0.5) * -abs(x) + np.int64(2), 2 - abs(W) / 2),
    "logic": (lambda x: as_float((x > 0) & ~(x >= 1) | (x < -1)), (W > 0) & (W < 1) | (W < -1)),
    "equality": (lambda x: as_float(ops.Sign(x) == 1) - as_float(ops.Sign(x) != 1), np.sign(W)),
    "choices": (lambda x: ops.Where(x <= 0, ops.Max(x, -0.5), ops.Min(0.5, x)), W.clip(-0.5, 0.5)),
    "functions": (lambda x: ops.Log(ops.Sqrt(ops.Exp(ops.Tanh(x)))), np.tanh(W) / 2),
    "products": (lambda x: x @ ops.Transpose(x, [1, 0]) @ x, W @ W.T @ W),
    "reductions": (
        lambda x: ops.Expand(ops.ReduceSum(x, [0]) + ops.MeanAll(x), [ops.ShapeOf(x)]),
        np.tile(W.sum(0) + W.mean(), (2, 1)),
    ),
    "slices": (
        lambda x: ops.Concat([ops.Slice(x, 1, 1, 3), ops.Gather(x, x.builder().List([0]), 1)], 1),
        np.roll(W, -1, 1),
    ),
    "reshapes": (
        lambda x: ops.SumLike(ops.Unsqueeze(ops.Reshape(x, [ops.SizeOf(x, 0), -1]), [0]), x),
        W,
    ),
    "attributes": (
        lambda x: ops.Op("Elu", [x], {"alpha": 0.5}),
        np.where(W > 0, W, np.expm1(W) / 2),
    ),
    "omitted input": (lambda x: ops.Op("Clip", [x, None, 0.25]), W.clip(max=0.25)),
    "outputs": (
        lambda x: ops.Concat(x.builder().Op("Split", [x], {"num_outputs": 2}, 2)[::-1], 0),
        W[::-1],
    ),
    "constants": (lambda x: x * x.builder().Constant([1, 2, 3], [3], x.dtype()), W * [1, 2, 3]),
    "vendor operator": (
        lambda x: x.builder().CustomOp(
            "com.microsoft", "QuickGelu", [x], {"alpha": 1.0}, [Type(x.dtype(), [x.dim(0), 3])]
        ),
        W / (1 + np.exp(-W)),
    ),
}


@pytest.mark.parametrize("name", VOCABULARY)
def test_vocabulary(name):
    formula, expected = VOCABULARY[name]
    assert_close(gradient_by(lambda n: formula(n.x())), expected)


def test_rule_sees_its_node():
    def rule(n):
        assert (n.op_type(), n.attributes()) == ("Gemm", {"alpha": 0.5})
        assert (n.Float("alpha"), n.Int("transA", 7), n.has("beta")) == (0.5, 7, False)
        assert (n.needs(0), n.needs(1), n.has_dy(0), n.x(2)) == (False, True, True, None)
        assert (n.y().shape(), n.y().axis(-1), n.y().dtype()) == ([1, 3], 1, DType.float32)
        return None, ops.FullLike(n.x(1), n.Float("alpha"))

    nodes = "c = Constant<value = float[1, 2] {1, 2}>() y = Gemm<alpha = 0.5>(c, w)"
    assert_close(gradient_by(rule, nodes), np.full_like(W, 0.5))


def test_removing_and_scoping_rules():
    with onnxgrad.scoped_gradients():
        assert_close(gradient_by(lambda n: 2 * n.dy(), "y = Neg(w)"), np.full_like(W, 2))
    assert_close(gradient_by(None, "y = Neg(w)"), np.full_like(W, -1))
    onnxgrad.gradient("ai.onnx", "Neg")(lambda n: n.dy())
    onnxgrad.remove_gradient("", "Neg")
    assert_close(gradient_by(None, "y = Neg(w)"), np.full_like(W, -1))
    with pytest.raises(errors.UnknownNameError):
        onnxgrad.remove_gradient("", "Neg")


@pytest.mark.parametrize("error", [ZeroDivisionError(), KeyboardInterrupt()])
def test_exception_in_a_rule_reaches_the_caller(error, tmp_path):
    def broken_rule(n):
        raise error

    with pytest.raises(type(error)) as caught:
        gradient_by(broken_rule)
    assert caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "broken_rule"
    assert not contents(tmp_path)


WRONG_RULES = {
    "nothing": lambda n: None,
    "number": lambda n: [1.0],
    "no gradient": lambda n: [],
    "too many": lambda n: [n.dy(), n.dy()],
    "type": lambda n: ops.Cast(n.dy(), DType.float64),
    "shape": lambda n: ops.Transpose(n.dy(), [1, 0]),
    "permutation": lambda n: ops.Transpose(n.dy(), [5, -9]),
    "axis": lambda n: ops.Slice(n.dy(), 7, 0, 1),
    "operator": lambda n: ops.Op("NoSuchOperator", [n.dy()]),
    "no inputs": lambda n: ops.Op("Add", [None, None]),
    "element count": lambda n: n.builder().Constant([1], [2, 3], DType.float32),
    "own fault": lambda n: n.builder().Fail("unsupported") * n.dy(),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_wrong_rule_is_refused_by_name(name):
    with pytest.raises(onnxgrad.Error, match="Round"):
        gradient_by(WRONG_RULES[name])


@pytest.mark.parametrize(
    "rule",
    [
        lambda n: n.dy() if n.x() > 0 else -n.dy(),
        lambda n: n.dy() * n.x(1),
        lambda n: ops.Exp(None),
        lambda n: ops.Min(1, 2),
        lambda n: ops.Op("Elu", [n.x()], {"alpha": object()}),
    ],
)
def test_misuse_of_the_builder_is_a_type_error(rule):
    with pytest.raises(TypeError):
        gradient_by(rule)


def test_handles_do_not_outlive_their_rule():
    kept = []
    gradient_by(lambda n: kept.extend([n, n.builder(), n.dy()]) or n.dy())
    node, builder, value = kept
    for use in (node.x, value.shape, lambda: builder.Index(1), lambda: value + 1):
        with pytest.raises(errors.GradientError, match="another call"):
            use()
    for rule in (lambda n: value, lambda n: n.dy() * value):
        with pytest.raises(errors.GradientError, match="another call"):
            gradient_by(rule)
    with pytest.raises(errors.GradientError, match="inside a gradient rule"):
        ops.Op("Relu", [1])


def inferred(model, **options):
    graph = onnxgrad.infer_shapes(model, **options).graph
    return {value.name: declared_shape(value) for value in (*graph.value_info, *graph.output)}


def test_infer_shapes_leaves_the_model_alone():
    model = mlp()
    onnx.save(model, "model.onnx")
    assert inferred(model)["h"] == inferred("model.onnx")["h"] == ["batch", 5]
    assert model == mlp()
    assert onnxgrad.infer_shapes(model).graph.initializer == model.graph.initializer


def test_infer_shapes_options():
    merging = build_model("g (float[a] p, float[b] q) => (y) { y = Add(p, q) }")
    assert inferred(merging, auto_merge=True)["y"] in (["a"], ["b"])
    assert inferred(merging)["y"] not in (["a"], ["b"])
    unknown = build_model("g (float[a, 2] p) => (y) { y = local.Mystery(p) }")
    assert len(inferred(unknown, guess_output_rank=True)["y"]) == 2
    sliced = build_model("g (float[a] p) => (y) { y = Slice(p, s, e) }", {"s": [0], "e": [999]})
    assert inferred(sliced, int_max=999)["y"] == ["a"] != inferred(sliced)["y"]


def test_infer_shapes_errors(tmp_path):
    with pytest.raises(errors.FileAccessError, match="absent"):
        onnxgrad.infer_shapes("absent.onnx")
    for path in (__file__, tmp_path):
        with pytest.raises(errors.InvalidFileError):
            onnxgrad.infer_shapes(path)


def test_shapes_command(tmp_path):
    model = mlp()
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "h\x1b[2J"
    onnx.save(model, "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    before = contents(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    for refused in ("model.onnx", "data", "elsewhere/out.onnx"):
        assert run_python("-m", "onnxgrad", "shapes", "model.onnx", "-o", refused).returncode == 2
    (tmp_path / "elsewhere").rmdir()
    assert contents(tmp_path) == before

    process = run_python("-m", "onnxgrad", "shapes", "model.onnx", "-o", "out.onnx")
    assert process.stdout.splitlines() == [
        "x: float32[batch, 4]",
        r"h\x1b[2J: float32[batch, 5]",
        "a: float32[batch, 5]",
        "y: float32[batch, 3]",
    ]
    assert contents(tmp_path).keys() == {*before, "out.onnx"}
    assert_close(*(run(source, {"x": normal(2, 4)})["y"] for source in ("out.onnx", mlp())))
    assert run_python("-m", "onnxgrad", "shapes", "data").returncode == 1


def test_a_report_can_be_pickled(tmp_path):
    report = generate_artifacts(mlp(), loss="mse", artifact_directory=tmp_path)
    copy = pickle.loads(pickle.dumps(report))
    assert str(copy) == str(report)
    assert [(e.name, str(e.type)) for e in copy.trainable] == [
        (e.name, str(e.type)) for e in report.trainable
    ]
