"""`onnxgrad verify`: no alarm for right gradients, and no pass for wrong ones."""

import json

import numpy as np
import onnx
import pytest
from generated_sets import generate
from support import build_model, normal, uniform

import onnxgrad
from onnxgrad import artifacts, errors, ops
from onnxgrad.__main__ import main
from onnxgrad.checking import Verdict
from onnxgrad.checking._graph import Graph
from onnxgrad.checking._rounding import shaken_runs
from onnxgrad.checking._subject import load_artifacts


def net(nodes, dtype="float", **weights):
    """`nodes` compute b from a, between two dense layers."""
    cast = np.float16 if dtype == "float16" else np.float32
    dense = {"W1": normal(5, 6) / 2, "B1": np.zeros(6), "W2": normal(6, 3) / 2}
    return build_model(
        f"""net ({dtype}[batch, 5] x) => ({dtype}[batch, 3] y) {{
            a = Gemm(x, W1, B1)  {nodes}  y = MatMul(b, W2) }}""",
        {name: array.astype(cast) for name, array in dense.items()} | weights,
    )


def conv_net():
    weights = {"K1": normal(8, 3, 3, 3) / 4, "K2": normal(8, 8, 3, 3) / 8, "W": normal(8, 4)}
    weights |= {"S": uniform(0.5, 2, 8), "B": normal(8), "mean": normal(8, seed=1)}
    return build_model(
        """net (float[batch, 3, height, width] x) => (float[batch, 4] y) {
            a = Conv(x, K1)
            n, m, v = BatchNormalization<training_mode=1>(a, S, B, mean, var)
            r = Relu(n)  p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
            c = Conv(p, K2)  d = Clip(c, low, high)  e = GlobalAveragePool(d)
            f = Flatten(e)  y = MatMul(f, W) }""",
        weights | {"var": uniform(1, 2, 8), "low": np.float32(0), "high": np.float32(2)},
    )


def make(model, folder, **options):
    options = {"loss": "mse", "target": "standard"} | options
    artifacts.generate_artifacts(model, artifact_directory=folder, **options)
    return folder


def exit_code(*arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


TANH = "b = Tanh(a)"
FAKE_QUANTIZED = "q = QuantizeLinear(t, s, z)  b = DequantizeLinear(q, s, z)"
RIGHT = {
    "smooth": net(TANH),
    "float16": net(TANH, "float16"),
    "float32 only": net("b = Erf(a)"),
    "kinks": net("r = Relu(a)  l = LeakyRelu(a)  n = Neg(l)  b = Max(r, n)"),
    "dropout": net("t = Tanh(a)  b = Dropout(t, p, on)", p=np.float32(0.3), on=np.array(True)),
    "noise": net("n = RandomNormalLike(a)  b = Mul(a, n)"),
    "rounding": net("r = Round(a)  b = Mul(a, r)"),
    "saturated quantizer": net(f"t = Tanh(a)  {FAKE_QUANTIZED}", s=np.float32(4e-3), z=np.int8(3)),
    "quantizer by axis": net(
        f"t = Tanh(a)  {FAKE_QUANTIZED}", s=uniform(0.01, 0.1, 6), z=np.full(6, 128, np.uint8)
    ),
    "dynamic quantizer": net(
        """q, s, z = DynamicQuantizeLinear(a)  i = MatMulInteger(q, Q, z)
           f = Cast<to=1>(i)  k = Mul(s, step)  b = Mul(f, k)""",
        Q=(normal(6, 6) * 30).astype(np.int8),
        step=np.float32(0.01),
    ),
    "zero by symmetry": net("c = Add(a, C)  b = Softmax<axis=0>(c)", C=normal(6)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_gradients_agree(name, tmp_path):
    found = onnxgrad.verify(make(RIGHT[name], tmp_path), dim={"batch": 8})
    assert found, str(found)
    assert {"W1", "B1", "W2"} <= {check.name for check in found.gradients}


@pytest.mark.parametrize("name", RIGHT)
def test_a_fault_shows_through_all_that(name, tmp_path):
    with onnxgrad.scoped_gradients():

        @onnxgrad.gradient("", "Gemm")
        def too_large(n):
            return None, 1.2 * ops.Transpose(n.x(), [1, 0]) @ n.dy(), ops.SumLike(n.dy(), n.x(2))

        make(RIGHT[name], tmp_path)
    found = onnxgrad.verify(tmp_path, dim={"batch": 8})
    assert found.disagreeing + found.undecided == ["W1"], str(found)
    assert found.verdict is (Verdict.UNDECIDED if name == "rounding" else Verdict.DISAGREES)


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_conv_net_on_both_targets(target, tmp_path):
    make(conv_net(), tmp_path, target=target, loss="cross-entropy", frozen_params=["B"])
    found = onnxgrad.verify(tmp_path, model=conv_net())
    assert found, str(found)
    assert [check.name for check in found.losses] == ["the forward model"]
    assert [check.name for check in found.gradients] == ["K1", "K2", "W", "S"]


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_command_names_the_parameters_behind_a_wrong_custom_gradient(target, tmp_path, capsys):
    def verify_with(derivative):
        (tmp_path / "rules.onnxtxt").write_text(f"""
            <ir_version: 10, opset_import: ["": 18]> unused () => () {{}}
            <domain: "onnxgrad", opset_import: ["": 18]>
            TanhGrad (x, y, dy) => (dx) {{
                one = Constant<value_float=1.0>()  {derivative}  dx = Mul(dy, slope) }}""")
        options = ["--loss", "mse", "--custom-grads", tmp_path / "rules.onnxtxt"]
        folder = generate(net(TANH), tmp_path, *options, target=target).folder
        return exit_code("verify", folder, "--model", tmp_path / "model.onnx")

    assert verify_with("square = Mul(y, y)  slope = Sub(one, square)") == 0
    assert "3 of 3 gradients agree" in capsys.readouterr().out
    assert verify_with("slope = Sub(one, y)") == 1
    assert "Wrong: W1, B1\n" in capsys.readouterr().out


WRONG_RULES = {
    "one percent": lambda dx: dx * 1.01,
    "zero": lambda dx: dx * 0,
    "NaN": lambda dx: dx * float("nan"),
    # The slope along this gradient is right; only other directions show what it lacks.
    "a column left out": lambda dx: dx * dx.builder().Constant([0, 1, 1, 1, 1, 1], [6], dx.dtype()),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_subtle_faults(name, tmp_path):
    with onnxgrad.scoped_gradients():
        onnxgrad.gradient("", "Tanh")(lambda n: WRONG_RULES[name](n.dy() * (1 - n.y() * n.y())))
        make(net(TANH), tmp_path)
    assert onnxgrad.verify(tmp_path).disagreeing == ["W1", "B1"]


def test_a_zero_matrix_hides_nothing(tmp_path):
    with onnxgrad.scoped_gradients():
        onnxgrad.gradient("", "Tanh")(lambda n: n.dy())
        make(net("t = Tanh(a)  b = MatMul(t, Z)", Z=np.zeros((6, 6), np.float32)), tmp_path)
    assert onnxgrad.verify(tmp_path).disagreeing == ["W1", "B1"]


def test_deliberate_departures_are_no_alarm(tmp_path):
    model = net("t = Tanh(a)  b = Mul(a, t)")
    assert onnxgrad.verify(make(model, tmp_path / "stopped", stop_gradient=["t"]))
    with onnxgrad.scoped_gradients():
        onnxgrad.gradient("", "Round")(lambda n: n.dy())
        found = onnxgrad.verify(make(RIGHT["rounding"], tmp_path / "through"))
    assert found and "straight-through" in found.gradients[0].note


def test_inputs_on_which_nothing_shows_are_undecided(tmp_path, capsys):
    folder = make(net(TANH), tmp_path / "out", requires_grad=["W1"])
    np.savez(tmp_path / "inputs.npz", x=np.zeros((4, 5)))
    assert exit_code("verify", folder, "--inputs", tmp_path / "inputs.npz") == 3
    assert "Undecided: W1" in capsys.readouterr().out


def test_loss_is_held_against_the_forward_model(tmp_path):
    found = onnxgrad.verify(make(net(TANH), tmp_path), model=net("b = Sigmoid(a)"))
    assert [check.verdict for check in found.losses] == [Verdict.AGREES, Verdict.DISAGREES]
    assert not found and not found.disagreeing


def test_made_up_inputs_fit_the_model(tmp_path):
    model = build_model(
        """net (int64[batch, length] ids) => (float[rows, columns, 9] y) {
            e = Gather(E, ids)  y = MatMul(e, W) }""",
        {"E": normal(50, 4), "W": normal(4, 9)},
    )
    make(model, tmp_path, loss="causal-lm", prefix="lm_")
    found = onnxgrad.verify(tmp_path, dim={"length": 40}, parameters=["E*"])
    assert found and [check.name for check in found.gradients] == ["E"]
    assert found.inputs["labels"].shape == (2, 40)
    assert found.inputs["labels"].max() == 8 and 40 < found.inputs["ids"].max() < 50


def _attention_with_cache():
    return build_model(
        """net (int64[batch, length] ids, int64[batch, total] attention_mask,
                float[batch, past_length, head] past) => (float[batch, length, 12] y) {
            e = Gather(E, ids)  keys = Concat<axis=1>(past, e)  t = Transpose<perm=[0, 2, 1]>(keys)
            s = MatMul(e, t)  m = Cast<to=1>(attention_mask)  u = Unsqueeze(m, one)
            masked = Mul(s, u)  y = MatMul(masked, keys) }""",
        {"E": normal(20, 12) / 4, "one": np.array([1])},
    )


def _recurrent_detector():
    """It has no names for its dims, and divides by zero unless it knows the sample rate."""
    return build_model(
        """net (float[?, ?] x, float[2, ?, 3] state, int64 hertz) => (float[?, 3] y) {
            known = Equal(hertz, rate)  gate = Cast<to=1>(known)  u = Unsqueeze(x, one)
            c = Conv<strides=[64]>(u, K)  f = ReduceMean<keepdims=0>(c, two)
            h = Gather(state, zero)  both = Concat<axis=1>(f, h)  z = MatMul(both, W)
            y = Div(z, gate) }""",
        {"K": normal(4, 1, 200) / 14, "W": normal(7, 3), "rate": np.array(8000)}
        | {"zero": np.array(0), "one": np.array([1]), "two": np.array([2])},
    )


def _sized(inputs, nodes, **weights):
    return build_model(f"net ({inputs}) => (y) {{ {nodes} }}", weights)


# Each has a model, and the shapes that its inputs must get.
PARTICULAR = {
    "long kernels": (
        _sized(
            "float[n, 1, ?] x",
            "a = Conv<strides=[8]>(x, K)  b = Conv<strides=[8]>(a, L)  y = Conv(b, L)",
            K=normal(2, 1, 32),
            L=normal(2, 2, 9),
        ),
        {"x": (2, 1, 1024)},
    ),
    "a dense layer after a convolution": (
        _sized(
            "float[?, ?, ?, ?] x",
            "a = Conv<strides=[2, 2]>(x, K)  f = Flatten(a)  y = MatMul(f, W)",
            K=normal(2, 3, 3, 3),
            W=normal(2 * 21 * 21, 3),
        ),
        {"x": (2, 3, 43, 43)},
    ),
    "a window that onnxruntime lets overhang": (
        _sized(
            "float[n, 1, t] x",
            "a = Conv(x, K)  y = AveragePool<kernel_shape=[10], strides=[10]>(a)",
            K=normal(2, 1, 1),
        ),
        {"x": (2, 1, 16)},
    ),
    "whole frames": (
        _sized(
            "float[n, samples] x",
            "f = Reshape(x, frames)  y = MatMul(f, W)",
            frames=np.array([0, -1, 160]),
            W=normal(160, 2),
        ),
        {"x": (2, 160)},
    ),
    "two names for one size": (
        _sized(
            "float[a, 4] x, float[3, b, 4] h",
            "s = ReduceMean<keepdims=0>(h, zero)  c = Concat<axis=1>(x, s)  y = MatMul(c, W)",
            zero=np.array([0]),
            W=normal(8, 2),
        ),
        {"x": (2, 4), "h": (3, 2, 4)},
    ),
    "a recurrent state": (
        _sized(
            "float[?, ?, 4] x, float[?, ?, ?] h",
            'y = GRU<hidden_size=5>(x, W, R, "", "", h)',
            W=normal(1, 15, 4),
            R=normal(1, 15, 5),
        ),
        {"h": (1, 7, 5)},
    ),
    "a logarithm": (
        _sized("float[n, 4] x", "l = Log(x)  y = MatMul(l, W)", W=normal(4, 2)),
        {"x": (2, 4)},
    ),
    "a cache": (_attention_with_cache(), {"attention_mask": (2, 14), "past": (2, 7, 12)}),
    "a sample rate": (_recurrent_detector(), {"x": (2, 224), "state": (2, 2, 3)}),
}


@pytest.mark.parametrize("name", PARTICULAR)
def test_inputs_that_run_are_found(name, tmp_path):
    model, shapes = PARTICULAR[name]
    found = onnxgrad.verify(make(model, tmp_path), model=model)
    assert found, str(found)
    assert {name: found.inputs[name].shape for name in shapes} == shapes
    assert onnxgrad.compare(model, tmp_path)


def test_dims_without_a_name_go_by_those_of_the_report(tmp_path):
    artifacts = generate(_recurrent_detector(), tmp_path, "--loss", "mse")
    assert "[?0, ?1]" in artifacts.report and "[2, ?2, 3]" in artifacts.report
    found = onnxgrad.verify(artifacts.folder, dim={"?1": 300, "?2": 5})
    assert found and found.inputs["x"].shape == (5, 300)


def test_the_users_sizes_are_never_changed(tmp_path, capsys):
    make(_recurrent_detector(), tmp_path)
    with pytest.raises(errors.ModelError, match="other sizes with `dim`"):
        onnxgrad.verify(tmp_path, dim={"?1": 100})
    assert exit_code("verify", tmp_path, "--dim", "?1=100") == 1
    assert "other sizes with --dim" in capsys.readouterr().err


@pytest.mark.parametrize("size", [10**7, 10**16, 10**30])
def test_a_lack_of_memory_ends_in_a_message(size, tmp_path, capsys):
    """At the smallest size the input fits, but not its product with itself."""
    nodes = "a = Mul(x, W)  t = Transpose(a)  y = MatMul(a, t)"
    make(_sized("float[n, 1] x", nodes, W=normal(1, 1)), tmp_path, requires_grad=["W"])
    for command in (["verify", tmp_path], ["compare", tmp_path, tmp_path]):
        assert exit_code(*command, "--dim", f"n={size}") == 1
        assert "too little memory" in capsys.readouterr().err


def confident(activation, bias):
    return _sized(
        "float[1, 64] x",
        f"z = Gemm(x, W, B)  {activation}",
        W=normal(64, 3) / 40,
        B=np.array([bias, -bias, -bias] if "Sigmoid" not in activation else [bias] * 3, np.float32),
    )


ACTIVATIONS = {
    "sigmoid": "y = Sigmoid(z)",
    "tanh": "y = Tanh(z)",
    "softmax": "y = Softmax(z)",
    "erf": "y = Erf(z)",
    "softplus": "y = Softplus(z)",
    "in a branch": """total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, total)  y = If(positive) <
        then_branch = a () => (p) { p = Tanh(z) }, else_branch = b () => (q) { q = Sigmoid(z) }>""",
}


@pytest.mark.parametrize("bias", [-120, -18, -14, -10, 4, 8, 15, 30])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_saturation_is_no_alarm(name, bias, tmp_path):
    model = confident(ACTIVATIONS[name], bias)
    make(model, tmp_path)
    for seed in range(3):
        found = onnxgrad.verify(tmp_path, model=model, seed=seed)
        assert found.verdict is not Verdict.DISAGREES, str(found)


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize("margin", [6, 7, 8, 9, 60])
def test_a_loss_near_zero_is_no_alarm(margin, target, tmp_path):
    model = confident("y = Identity(z)", margin)
    make(model, tmp_path, loss="cross-entropy", target=target)
    for seed in range(5):
        found = onnxgrad.verify(tmp_path, model=model, inputs={"labels": np.array([0])}, seed=seed)
        assert found.verdict is not Verdict.DISAGREES, str(found)


@pytest.mark.parametrize("bias", [-8, 8])
@pytest.mark.parametrize("factor", [0, 1.05])
def test_a_fault_shows_near_saturation(factor, bias, tmp_path):
    with onnxgrad.scoped_gradients():
        onnxgrad.gradient("", "Sigmoid")(lambda n: factor * n.dy() * n.y() * (1 - n.y()))
        make(confident(ACTIVATIONS["sigmoid"], bias), tmp_path)
    assert onnxgrad.verify(tmp_path).disagreeing == ["W", "B"]


@pytest.mark.parametrize("sharpness", [1, 100])
@pytest.mark.parametrize(
    ("operator", "activation", "options"),
    [
        ("Sigmoid", "sigmoid", {"loss": "bce-with-logits"}),
        ("Softmax", "softmax", {"loss": "cross-entropy", "label_smoothing": 0.1}),
        ("LogSoftmax", "log_softmax", {"loss": "causal-lm", "reduction": "sum"}),
    ],
)
def test_loss_is_held_against_probabilities(
    operator, activation, options, sharpness, tmp_path, monkeypatch
):
    def verdicts(scores):
        nodes = f"z = MatMul(x, W)  other = Neg(z)  y = {operator}(z)"
        model = _sized("float[n, length, 5] x", nodes, W=sharpness * normal(5, 4))
        make(model, tmp_path / scores, loss_input_names=[scores], **options)
        found = onnxgrad.verify(tmp_path / scores, model=model)
        return {check.name: check.verdict for check in found.losses}

    # The generator would never read the wrong tensor, so the manifest is made to claim it.
    def load_with_claim(path):
        subject = load_artifacts(path)
        subject.loss = subject.loss | {"activation": activation, "reads": "y"}
        return subject

    monkeypatch.setattr("onnxgrad.checking._verify.load_artifacts", load_with_claim)
    right, wrong = (verdicts(scores)["its probabilities"] for scores in ("z", "other"))
    assert right is not Verdict.DISAGREES and wrong is not Verdict.AGREES
    if sharpness == 1:
        assert (right, wrong) == (Verdict.AGREES, Verdict.DISAGREES)


def test_gradients_of_inputs(tmp_path):
    found = onnxgrad.verify(make(net(TANH), tmp_path, requires_grad=["x"]))
    assert found and [check.name for check in found.gradients] == ["x"]


def test_refusals(tmp_path):
    folder = make(net(TANH), tmp_path / "out")
    stranger = onnx.compose.add_prefix(net(TANH), "other_")
    for options, error, message in [
        ({"inputs": {"z": normal(2, 5)}}, errors.UnknownNameError, "no input 'z'"),
        ({"inputs": {"x": normal(2, 4)}}, errors.OptionError, r"must be float32\['batch', 5\]"),
        ({"inputs": {"x": normal(2, 5) * np.nan}}, errors.ModelError, "the loss is nan"),
        ({"inputs": folder / "manifest.json"}, errors.InvalidFileError, "numpy.savez"),
        ({"dim": {"size": 2}}, errors.UnknownNameError, "batch"),
        ({"parameters": ["V*"]}, errors.UnknownNameError, "matches nothing"),
        ({"tolerance": 0}, errors.OptionError, "between 0 and 1"),
        ({"model": stranger}, errors.ModelError, "not made from"),
    ]:
        with pytest.raises(error, match=message):
            onnxgrad.verify(folder, **options)
    with pytest.raises(errors.FileAccessError, match="holds no manifest"):
        onnxgrad.verify(tmp_path)
    (folder / "manifest.json").write_text(json.dumps({"format_version": 1}))
    with pytest.raises(errors.InvalidFileError, match="no manifest of these"):
        onnxgrad.verify(folder)


@pytest.mark.parametrize("opset", [18, 22])
def test_rounding_errors_have_a_random_sign_in_any_opset(opset, tmp_path):
    model = build_model("g (float[64] x) => (float[64] y) { y = Tanh(x) }", opset=opset)
    runs = shaken_runs(Graph(model, tmp_path, "the model"), ["y"], {"x": np.zeros(64, np.float32)})
    first, second, *_ = (run["y"] / np.finfo(np.float32).eps for run in runs)
    assert set(first) == set(second) == {-1, 1}
    assert not np.array_equal(first, second)
