"""onnxgrad.onnxblock, and blocks and functions as the loss or optimizer, against PyTorch."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
from model_runs import assert_close, run
from model_structure import declared_shape
from onnx import helper, numpy_helper
from support import build_model, normal, uniform

import onnxgrad
from onnxgrad import DType, Type, errors, onnxblock, ops
from onnxgrad.artifacts import generate_artifacts
from onnxgrad.onnxblock import _weights, blocks, loss, optim

X, W, B = normal(5, 4), normal(4, 3), normal(3)
LABELS = np.array([0, 2, 1, 2, 0])
PER_CLASS = np.float32([0.5, 2, 1])


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear(opset=14, outputs="float[batch, 3] y"):
    graph = f"g (float[batch, 4] x) => ({outputs}) {{ h = MatMul(x, w)  y = Add(h, b) }}"
    return build_model(graph, {"w": W, "b": B}, opset=opset)


def block_of(function, kind=onnxblock.Block):
    return type("Custom", (kind,), {"build": lambda self, *names: function(*names)})()


def forward_model(function, model, *names):
    block = block_of(function, onnxblock.ForwardBlock)
    with onnxblock.base(model):
        block(*names)
    return block.to_model_proto()


def names(values):
    return [value.name for value in values]


def train_step(model, feeds, **options):
    report = generate_artifacts(model, target="standard", **options)
    results = run(
        "training_model.onnx", safetensors.numpy.load_file("checkpoint.safetensors") | feeds
    )
    return report, results | {"loss": results[report.outputs[0].name]}


def assert_as_torch(results, formula):
    """`formula` gets h and y of the linear model."""
    w, b = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (W, B))
    h = torch.tensor(X).double() @ w
    expected = formula(h, h + b)
    expected.backward()
    assert_close(results["loss"].reshape(()), expected.item())
    assert_close(results["w_grad"], w.grad)
    assert_close(results["b_grad"], b.grad)


def tensor(array):
    return torch.tensor(array, dtype=torch.float64 if array.dtype.kind == "f" else None)


TARGET = uniform(0, 1, 5, 3)
LOSSES = {
    "mse": (loss.MSELoss, {}, F.mse_loss, TARGET),
    "l1": (loss.L1Loss, {}, F.l1_loss, TARGET),
    "bce": (
        loss.BCEWithLogitsLoss,
        {"weight": PER_CLASS[::-1].copy(), "pos_weight": PER_CLASS},
        F.binary_cross_entropy_with_logits,
        TARGET,
    ),
    "cross-entropy": (loss.CrossEntropyLoss, {}, F.cross_entropy, LABELS),
    "weighted cross-entropy": (
        loss.CrossEntropyLoss,
        {"weight": PER_CLASS, "ignore_index": 0, "label_smoothing": 0.1},
        F.cross_entropy,
        LABELS,
    ),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("opset", [11, 13, 17, 21])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_blocks(name, opset, reduction):
    kind, options, oracle, target = LOSSES[name]
    block = kind(reduction=reduction, **options)
    options = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    feeds = {"x": X, "labels" if target is LABELS else "target": target}

    def formula(h, y):
        return oracle(y, tensor(target), reduction=reduction, **options)

    model = forward_model(block, linear(opset), "y")
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    assert (names(model.graph.input), names(model.graph.initializer)) == ([*feeds], ["w", "b"])
    (value,) = run(model, feeds).values()
    assert_close(value, formula(None, tensor(X @ W + B)))

    squared = block_of(lambda y: blocks.ReduceSum()(blocks.Pow(2)(block(y))))
    report, results = train_step(linear(opset), feeds, loss=squared)
    assert names(report.trainable) == ["w", "b"]
    assert_as_torch(results, lambda h, y: formula(h, y).square().sum())


def test_bce_does_not_saturate():
    model = build_model("g (float[2] z) => (float[2] y) { y = Identity(z) }")
    model = forward_model(loss.BCEWithLogitsLoss(reduction="none", pos_weight=2), model, "y")
    (value,) = run(model, {"z": np.float32([-200, 200]), "target": np.float32([1, 0])}).values()
    assert_close(value, [400, 200])


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(
    ("shape", "given", "options", "axis"),
    [
        ("n, t, 4", "", {}, 2),
        ("n, 3, t", "", {}, 1),
        ("n, 3, 4", "", {"class_axis": 1}, 1),
        ("n, 3, 4", ", int64[n, 4] labels", {}, 1),
        ("n, 3, 4", ", int64[n, 3] labels", {}, 2),
    ],
)
def test_class_axis(shape, given, options, axis, opset):
    graph = f"g (float[{shape}] z{given}) => (float[{shape}] y) {{ y = Neg(z) }}"
    model = forward_model(loss.CrossEntropyLoss(**options), build_model(graph, opset=opset), "y")
    z = normal(2, 3, 4)
    labels = z.argmax(axis)
    (value,) = run(model, {"z": z, "labels": labels}).values()
    assert_close(value, F.cross_entropy(-tensor(z).movedim(axis, 1), tensor(labels)))


def test_inner_tensors_and_given_targets():
    def terms(y):
        towards_one = loss.MSELoss()("h", blocks.Constant(1.0)())
        return blocks.Add()(blocks.Add()(towards_one, loss.L1Loss()("h")), loss.MSELoss()(y, "w_y"))

    model = linear()
    model.graph.node.append(helper.make_node("Tanh", ["h"], ["w_y"]))
    _, results = train_step(model, {"x": X, "target": TARGET}, loss=block_of(terms))
    assert_as_torch(
        results,
        lambda h, y: (
            (h - 1).square().mean() + F.l1_loss(h, tensor(TARGET)) + F.mse_loss(y, h.tanh())
        ),
    )


def test_tensors_of_a_loss_block_do_not_train_by_default():
    class Scaled(onnxblock.Block):
        def __init__(self):  # As many users do, it does not call the base's.
            self.head = blocks.Linear(3, 2, bias=False)

        def build(self, y):
            self.base.graph.initializer.append(numpy_helper.from_array(PER_CLASS, "scales"))
            scaled = blocks.Mul()(y, "scales")
            return blocks.ReduceMean()(self.head(scaled)), scaled

    report, results = train_step(linear(), {"x": X}, loss=Scaled(), additional_output_names=["h"])
    assert names(report.trainable) == ["w", "b", "onnx::linear.weight::2"]
    assert names(report.outputs)[1:] == ["onnx::mul_output::1", "h"]
    assert_close(results["onnx::mul_output::1"], (X @ W + B) * PER_CLASS)


def test_other_blocks():
    def build(x):
        codes = blocks.Cast(onnx.TensorProto.INT64)(blocks.Clip(clip_min=0)(x))
        encoder = blocks.LabelEncoder(7, keys_int64s=[0, 1], values_floats=[5, 6])
        return *blocks.PassThrough()(encoder(codes)), blocks.SequenceConstruct()(x, x)

    model = forward_model(build, linear(), "x")
    encoded, sequence = run(model, {"x": X}).values()
    assert_close(encoded, np.minimum(X.clip(0).astype(int), 2) + 5)
    assert_close(np.stack(sequence), [X, X])

    graph = forward_model(blocks.ReduceAllL2(), linear(), "w", "b").graph
    assert (graph.node[-1].op_type, declared_shape(graph.output[0])) == ("ReduceAllL2", [1])


def test_infer_shapes_on_base():
    model = build_model(
        "g (float[n, 4] x) => (y) { h = MatMul(x, w) y = Neg(h) }", {"w": normal(4, 999)}
    )
    with onnxblock.base(model):
        inferred = blocks.Neg().infer_shapes_on_base()
    assert declared_shape(inferred.graph.value_info[0]) == ["n", 999]
    assert inferred.graph.initializer == model.graph.initializer


def trained_block(model, path=None, **requires_grad):
    block = block_of(loss.MSELoss(), onnxblock.TrainingBlock)
    for name, value in requires_grad.items():
        block.requires_grad(name, value)
    with onnxblock.base(model, path) as accessor:
        result = block("y")
    assert accessor.model is block.to_model_proto()[0]
    assert [model.graph.output[0].name for model in block.to_model_proto()] == [result, result]
    return block


def test_training_block():
    model = linear()
    block = trained_block(model, b=True, w=False, x=True)
    training, evaluation = block.to_model_proto()
    buffers = ["b_grad.accumulation.buffer", "x_grad.accumulation.buffer"]
    assert names(training.graph.input) == ["x", "target", "w", "b", *buffers, "lazy_reset_grad"]
    assert names(evaluation.graph.input) == ["x", "target", "w", "b"]
    assert block.parameters() == ([model.graph.initializer[1]], [model.graph.initializer[0]])
    assert model == linear()


def test_nothing_to_train_warns():
    with pytest.warns(errors.GenerationWarning, match="nothing to train"):
        assert trained_block(linear()).parameters() == ([], [])
    model = build_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.warns(errors.GenerationWarning, match="nothing to train"):
        generate_artifacts(model, loss="mse")
    with pytest.raises(errors.ModelError, match="nothing to train"):
        generate_artifacts(model, loss="mse", optimizer="sgd")


def test_external_data_stays_where_it_is(tmp_path):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in/eval_model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="data", size_threshold=0)
    _, results = train_step(path, {"x": X, "target": TARGET}, loss=loss.MSELoss())
    assert_as_torch(results, lambda h, y: F.mse_loss(y, tensor(TARGET)))
    with pytest.raises(onnxgrad.Error, match="eval_model.onnx"):
        generate_artifacts(path, loss=loss.MSELoss(), artifact_directory="in")
    block = trained_block(onnx.load(path, load_external_data=False), path, w=True)
    assert_close(numpy_helper.to_array(block.parameters()[0][0]), W)
    assert sorted(names(path.parent.iterdir())) == ["data", "eval_model.onnx"]


def test_a_model_too_large_to_serialize(monkeypatch):
    def serialize(model):
        if any(tensor.raw_data for tensor in model.graph.initializer):
            raise errors.LimitError("too large")
        return model.SerializeToString()

    monkeypatch.setattr(_weights, "serialize", serialize)
    _, results = train_step(linear(), {"x": X, "target": TARGET}, loss=loss.MSELoss())
    assert_as_torch(results, lambda h, y: F.mse_loss(y, tensor(TARGET)))


def test_checkpoints(tmp_path):
    typed = helper.make_tensor("b", onnx.TensorProto.FLOAT, [3], B + 1)
    parameters = [numpy_helper.from_array(W + 1, "w")], [typed, numpy_helper.from_array(B, "extra")]
    onnxblock.save_checkpoint(parameters, tmp_path / "full")
    model = linear()
    onnxblock.load_checkpoint_to_model("full", model)
    assert_close(run(model, {"x": X})["y"], X @ (W + 1) + B + 1)

    onnxblock.save_checkpoint(parameters, "nominal", nominal_checkpoint=True)
    onnxblock.save_checkpoint((parameters[0], [numpy_helper.from_array(X, "b")]), "misfit")
    for name, blame in (("nominal", "nominal"), ("misfit", r"'b' is float32\[5, 4\]")):
        model = linear()
        with pytest.raises(errors.ModelError, match=blame):
            onnxblock.load_checkpoint_to_model(name, model)
        assert model == linear()
    for wrong in (None, ([typed], [typed])):
        with pytest.raises(errors.OptionError):
            onnxblock.save_checkpoint(wrong, "refused")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("target", ["ort", "standard"])
def test_built_in_optimizer_blocks_are_options(target, tmp_path):
    block = optim.AdamW(False, (0.5, 0.6), 0.01, 0.2, optim.ClipGradNorm(3))
    same = dict(bias_correction=False, betas=(0.5, 0.6), eps=0.01, weight_decay=0.2)
    generate_artifacts(linear(), None, None, "mse", block, "a", target=target)
    generate_artifacts(
        linear(), None, None, "mse", "adamw", "b", target=target, clip_grad_norm=3, **same
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_standard_adamw_without_bias_correction():
    optimizer = optim.AdamW(bias_correction=False)
    generate_artifacts(linear(), ["b"], loss="mse", optimizer=optimizer, target="standard")
    zeros, gradient = np.zeros_like(B), normal(3, seed=1)
    feeds = {"b": B, "b_grad": gradient, "b_exp_avg": zeros, "b_exp_avg_sq": zeros}
    feeds |= {"learning_rate": np.float32(0.1), "step": np.int64(1)}
    expected = B - 0.1 * 0.1 * gradient / (np.sqrt(0.001 * gradient**2) + 1e-6)
    assert_close(run("optimizer_model.onnx", feeds)["b_next"], expected)


class OwnSGD(optim.SGD):
    pass


def test_own_optimizer_is_part_of_the_set(tmp_path):
    block = OwnSGD()
    generate_artifacts(linear(), loss="mse", optimizer=block, prefix="p_")
    written = contents(tmp_path)
    assert written["p_optimizer_model.onnx"] == block.to_model_proto().SerializeToString()
    manifest = json.loads(written["p_manifest.json"])
    assert manifest["optimizer"] == {"type": "custom"}
    assert {file["name"] for file in manifest["files"]} == written.keys() - {"p_manifest.json"}
    assert manifest["models"]["optimizer"]["inputs"][2]["role"] == "parameter"

    for build, error in (
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: blocks.Constant(1)(), errors.ModelError),
    ):
        with pytest.raises(error):
            broken = block_of(build, onnxblock.ForwardBlock)
            generate_artifacts(linear(), loss="l1", optimizer=broken, prefix="p_")
        assert contents(tmp_path) == written


def test_empty_base_suits_the_training_runtime():
    with onnxblock.empty_base() as accessor:
        optim.SGD()(([], []))
    assert accessor.model.ir_version <= 10 and accessor.model.opset_import[1].version <= 21
    assert declared_shape(accessor.model.graph.output[0]) == []
    onnx.checker.check_model(accessor.model)


def test_blocks_give_the_same_bytes_in_every_run_and_thread(tmp_path):
    def generate(folder):
        generate_artifacts(linear(), loss=loss.CrossEntropyLoss(), artifact_directory=folder)
        return contents(tmp_path / folder)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(generate, "abc")
    assert others == [first, first]


def within_base(action):
    with onnxblock.base(linear()):
        action()


MISUSES = {
    "no base": (lambda: blocks.Neg()("y"), RuntimeError, "onnxblock.base"),
    "nested base": (lambda: within_base(lambda: within_base(print)), RuntimeError, "nested"),
    "no model": (lambda: onnxblock.base(None).__enter__(), RuntimeError, "ModelProto"),
    "no library": (lambda: onnxblock.custom_op_library("x.so").__enter__(), RuntimeError, "x.so"),
    "reduction": (lambda: loss.MSELoss("median"), RuntimeError, "'sum'"),
    "not called": (lambda: optim.SGD().to_model_proto(), RuntimeError, "Call it"),
    "not trained": (
        lambda: block_of(str, onnxblock.TrainingBlock).parameters(),
        RuntimeError,
        "Call it",
    ),
    "unknown input": (lambda: within_base(lambda: loss.L1Loss()("nobody")), LookupError, "nobody"),
    "unknown result": (lambda: forward_model(lambda: "nobody", linear()), LookupError, "nobody"),
    "no result": (lambda: forward_model(lambda: None, linear()), TypeError, "build"),
    "bad node": (lambda: within_base(lambda: blocks.Add()("x", "y")), errors.ModelError, "Add"),
    "misfit target": (
        lambda: within_base(lambda: loss.L1Loss()("b", "w")),
        errors.ModelError,
        "shape",
    ),
    "class weights": (
        lambda: within_base(lambda: loss.CrossEntropyLoss([1, 2])("y")),
        errors.ModelError,
        "3 classes",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuse(name):
    action, error, blame = MISUSES[name]
    with pytest.raises(error, match=blame):
        action()
    within_base(lambda: blocks.Neg()("y"))


def test_loss_function():
    def objective(model):
        y, h = model.outputs()
        each = ops.CrossEntropyLoss(y, model.LabelsFor("labels", y), reduction="none")
        fit = ops.MeanAll(each * model.Input("importance", Type(DType.float32, [y.dim(0)])))
        model.Output("fit", fit)
        pull = ops.BceWithLogitsLoss(h, model.InputLike("target", h), pos_weight=[1, 2, 3])
        return fit + 0.5 * pull + 0.1 * ops.SumAll((model.tensor("h") - model.tensor("b")) ** 2)

    importance = uniform(0, 2, 5)
    feeds = {"x": X, "labels": LABELS, "importance": importance, "target": TARGET}
    model = linear(outputs="float[batch, 3] y, float[batch, 3] h")
    report, results = train_step(model, feeds, loss=objective, additional_output_names=["y"])
    assert (names(report.inputs), names(report.outputs)) == ([*feeds], ["loss", "fit", "y"])

    def fit(y):
        return (F.cross_entropy(y, tensor(LABELS), reduction="none") * tensor(importance)).mean()

    def formula(h, y):
        pull = F.binary_cross_entropy_with_logits(h, tensor(TARGET), pos_weight=torch.arange(1, 4))
        return fit(y) + 0.5 * pull + 0.1 * (2 * h - y).square().sum()

    assert_as_torch(results, formula)
    assert_close(results["fit"], fit(tensor(X @ W + B)))


@pytest.mark.parametrize(
    ("options", "error", "blame"),
    [
        (dict(loss=lambda m: m.output()), errors.ModelError, "one number"),
        (dict(loss=lambda m: 1.0), TypeError, "Value"),
        (dict(loss=lambda m: 1 / 0), ZeroDivisionError, "zero"),
        (dict(loss=lambda m: ops.SumAll(m.output(2))), errors.ModelError, "output 2"),
        (dict(loss=lambda m: ops.SumAll(m.tensor("nobody"))), LookupError, "nobody"),
        (dict(loss=lambda m: ops.MseLoss(m.output(), m.tensor("b"))), errors.ModelError, "shape"),
        (dict(loss=lambda m: ops.CrossEntropyLoss(*m.outputs())), errors.ModelError, "int64"),
        (
            dict(loss=lambda m: ops.L1Loss(m.output(), m.InputLike("x", m.output()))),
            errors.ModelError,
            "'x'",
        ),
        (dict(loss=loss.MSELoss), TypeError, "instance"),
        (dict(loss=loss.MSELoss()), errors.ModelError, "loss_input_names"),
        (dict(loss=loss.MSELoss("none"), loss_input_names=["y"]), errors.ModelError, "one number"),
        (dict(loss=loss.MSELoss(), model="absent.onnx"), OSError, "absent"),
        (dict(loss=loss.MSELoss(), model=__file__), errors.InvalidFileError, "ONNX"),
        (dict(optimizer=optim.AdamW(), eps=0.1), errors.OptionError, "eps"),
        (dict(optimizer=blocks.Add()), TypeError, "to_model_proto"),
        (dict(optimizer=OwnSGD(), target="standard"), errors.OptionError, "'ort'"),
    ],
)
def test_refusals(options, error, blame, tmp_path):
    model = linear(outputs="float[batch, 3] y, float[batch, 3] h")
    with pytest.raises(error, match=blame):
        generate_artifacts(**{"model": model} | options)
    assert not contents(tmp_path)


def test_eval_model_has_onnxblocks_form():
    graph = """g (float[batch, 3] x) => (float[batch, 3] y) <bool on = {1}> {
        h, m, v = BatchNormalization<training_mode = 1>(x, scale, b, mean, variance)
        y = Dropout(h, "", on)
    }"""
    weights = {"scale": PER_CLASS, "b": B, "mean": B, "variance": PER_CLASS}
    generate_artifacts(build_model(graph, weights), loss="mse", additional_output_names=["y"])
    nodes = {node.op_type: node for node in onnx.load("eval_model.onnx").graph.node}
    assert nodes["Dropout"].input[2] == ""
    assert helper.get_node_attr_value(nodes["BatchNormalization"], "training_mode") == 0
    y = run("eval_model.onnx", weights | {"x": TARGET, "target": TARGET})["y"]
    assert_close(y, (TARGET - B) / np.sqrt(PER_CLASS + 1e-5) * PER_CLASS + B)
