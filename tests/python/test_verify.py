"""`onnxgrad verify`: no alarm for right gradients, and no pass for wrong ones."""

import json

import numpy as np
import onnx
import pytest
from support import build_model, generate, normal, uniform

import onnxgrad
from onnxgrad import artifacts, errors, ops
from onnxgrad.__main__ import main
from onnxgrad.checking import Verdict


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
