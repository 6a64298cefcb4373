"""`onnxgrad compare`: equal models agree, and a difference is found where it arises."""

import numpy as np
import onnx
import pytest
from generated_sets import generate
from real_models import Export
from support import build_model, normal

import onnxgrad
from onnxgrad import errors
from onnxgrad.__main__ import main


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """The TorchScript and the dynamo export of one Llama."""
    folder = tmp_path_factory.mktemp("llamas")
    return [Export("llama", dynamo, folder / f"{dynamo}.onnx").path for dynamo in (False, True)]


def changed(path, choose, change):
    """The model with one initializer changed, and the nodes that read that one."""
    model = onnx.load(path)
    tensor = next(t for t in model.graph.initializer if choose(onnx.numpy_helper.to_array(t)))
    array = change(onnx.numpy_helper.to_array(tensor)).astype(np.float32)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model, [node for node in model.graph.node if tensor.name in node.input]


@pytest.mark.parametrize("optimize", [None, "b", "both"])
def test_the_two_exports_agree(llamas, optimize):
    found = onnxgrad.compare(*llamas, optimize=optimize)
    assert found and found.divergence is None, str(found)
    assert sum(pair.a != pair.b for pair in found.pairs) > found.tensor_counts[0] / 2


@pytest.mark.parametrize("change", [lambda w: w * 1.05, lambda w: w[::-1]])
def test_a_changed_weight_is_found_at_its_product(llamas, change):
    other, (reader,) = changed(llamas[1], lambda w: w.shape == (16, 24), change)
    found = onnxgrad.compare(llamas[0], other)
    assert not found
    assert found.divergence.pair.b == reader.output[0], str(found)
    assert "_proj/MatMul" in found.divergence.pair.a
    assert len(found.divergence.last_agreeing) == 1


@pytest.mark.parametrize("optimize", [None, "b"])
def test_a_changed_epsilon_is_shown_side_by_side(llamas, optimize, tmp_path, capsys):
    other, _ = changed(llamas[1], lambda w: w.size == 1 and 0 < w < 1e-4, lambda w: w * 0 + 0.01)
    onnx.save(other, tmp_path / "other.onnx")
    options = ["--optimize", optimize] if optimize else []
    with pytest.raises(SystemExit, match="1"):
        main(["compare", str(llamas[0]), str(tmp_path / "other.onnx"), *options])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line]
    left, right = ("".join(row[side].strip() for row in rows) for side in (0, 1))
    assert "input_layernorm" in left and "self_attn" not in left
    assert "= 1e-06" in left and "= 0.01" in right


def test_artifact_sets_pair_their_gradients(llamas, tmp_path):
    a = generate(llamas[0], tmp_path / "a", "--loss", "causal-lm")
    b = generate(llamas[1], tmp_path / "b", "--loss", "causal-lm", target="ort")
    found = onnxgrad.compare(a.folder, b.folder)
    assert found and not found.only_in_a and not found.only_in_b, str(found)
    assert len(found.outputs) == 1 + len(a.manifest["parameters"]["trainable"])
    assert [pair.a for pair in onnxgrad.compare(llamas[0], a.folder).outputs] == ["logits"]


W = normal(3, 4)
PLAIN = build_model("g (float[n, 3] x) => (y) { h = MatMul(x, W)  y = Tanh(h) }", {"W": W})


def test_names_and_layouts_do_not_matter():
    transposed = build_model(
        """g (float[rows, 3] u) => (v) {
            t = Transpose(u)  p = MatMul(V, t)  q = Tanh(p)  v = Transpose(q) }""",
        {"V": W.T},
    )
    found = onnxgrad.compare(PLAIN, transposed, dim={"n": 5})
    assert found and found.inputs["u"].shape == (5, 3)
    assert ("h", "p") in [(pair.a, pair.b) for pair in found.pairs]


def test_outputs_must_agree_in_layout_and_in_nan():
    for last in ("Transpose", "Log"):
        nodes = f"h = MatMul(x, W)  t = Tanh(h)  y = {last}(t)"
        other = build_model(f"g (float[n, 3] x) => (y) {{ {nodes} }}", {"W": W})
        found = onnxgrad.compare(PLAIN, other, inputs={"x": normal(4, 3)})
        assert not found and "first divergence" in str(found)


def test_what_cannot_be_compared(tmp_path):
    noisy = build_model("g (float[n, 3] x) => (y) { y = RandomNormalLike(x) }")
    with pytest.raises(errors.ModelError, match="draws random numbers"):
        onnxgrad.compare(PLAIN, noisy)
    with pytest.raises(errors.ModelError, match="neither by name nor by position"):
        onnxgrad.compare(PLAIN, build_model("g (float[2] a, float[2] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(errors.FileAccessError, match="cannot read"):
        onnxgrad.compare(PLAIN, tmp_path / "absent.onnx")


def test_a_size_that_only_the_second_model_fixes():
    pinned = build_model("g (float[5, 3] x) => (y) { h = MatMul(x, W)  y = Tanh(h) }", {"W": W})
    assert onnxgrad.compare(PLAIN, pinned)
