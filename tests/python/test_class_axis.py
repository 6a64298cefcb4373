"""The last layer tells which axis holds the classes. Where nothing does, the loss is refused."""

import numpy as np
import pytest
import torch
from generated_sets import generate, refusal
from model_runs import assert_close, run
from support import build_model, normal
from torch.nn import functional

import onnxgrad
from onnxgrad import onnxblock

WEIGHTS = {"W": normal(5, 5), "B": normal(5), "K1": normal(5, 5, 1), "K2": normal(5, 5, 1, 1)}
WEIGHTS |= {"G": normal(5, 5, 5), "V": normal(5, 1)}
# The sizes after the batch, the nodes, and the axis of the classes.
LAST_LAYERS = {
    "linear": ("5, 5", "h = MatMul(x, W)  y = Add(h, B)", 2),
    "linear on pixels": ("5, 5, 5", "h = MatMul(x, W)  y = Add(h, B)", 3),
    "linear, transposed": ("5, 5", "h = MatMul(x, W)  y = Transpose<perm=[0, 2, 1]>(h)", 1),
    "the weight on the left": ("5, 5", "y = MatMul(W, x)", 1),
    "einsum": ("5, 5", 'y = Einsum<equation="btd,dc->bct">(x, W)', 1),
    "convolution": ("5, 5", "y = Conv(x, K1)", 1),
    "convolution, channels last": (
        "5, 5, 5",
        "h = Conv(x, K2)  r = Relu(h)  y = Transpose<perm=[0, 2, 3, 1]>(r)",
        3,
    ),
    "a normalized weight on the left": ("5, 5", "n = LpNormalization(W)  y = MatMul(n, x)", 1),
    "a factorized weight": ("5, 5", "f = MatMul(W, W)  t = Transpose(f)  y = MatMul(x, t)", 2),
    "linear, then a graph's adjacency": ("5, 5", "h = MatMul(x, W)  y = MatMul(W, h)", 2),
    "a head for each class": (
        "5, 5",
        "h = MatMul(x, V)  s = Sin(h)  c = Cos(h)  y = Concat<axis=-1>(h, s, c, s, h)",
        2,
    ),
    "convolution, then a norm over the image": (
        "5, 5, 5",
        "h = Conv(x, K2)  y = LayerNormalization<axis=1>(h, G)",
        1,
    ),
    "convolution, then a norm in groups": (
        "5, 5, 5",
        """h = Conv(x, K2)  s = Constant<value_ints=[0, 5, -1]>()  groups = Reshape(h, s)
        n = InstanceNormalization(groups, B, B)  whole = Shape(x)  y = Reshape(n, whole)""",
        1,
    ),
    "convolution, then a mean": (
        "5, 5",
        """a = Constant<value_ints=[2]>()  image = Unsqueeze(x, a)  h = Conv(image, K2)
        y = ReduceMean<keepdims=0>(h, a)""",
        1,
    ),
    "linear, then one index": (
        "5, 5",
        """a = Constant<value_ints=[1]>()  u = Unsqueeze(x, a)  h = MatMul(u, W)
        i = Constant<value_int=0>()  y = Gather<axis=1>(h, i)""",
        2,
    ),
    "Gemm on rows": (
        "5, 5",
        """s = Constant<value_ints=[-1, 5]>()  rows = Reshape(x, s)  h = Gemm(rows, W, B)
        whole = Shape(x)  y = Reshape(h, whole)""",
        2,
    ),
}


def classifier(sizes, nodes):
    graph = f"g (float[n, {sizes}] x) => (float[n, {sizes}] y) {{ {nodes} }}"
    return build_model(graph, {name: array for name, array in WEIGHTS.items() if name in nodes})


@pytest.mark.parametrize("name", LAST_LAYERS)
def test_the_last_layer_tells(name, tmp_path):
    sizes, nodes, axis = LAST_LAYERS[name]
    model = classifier(sizes, nodes)
    artifacts = generate(model, tmp_path, "--loss", "cross-entropy")
    x = normal(2, *[5] * len(sizes.split(",")))
    labels = np.random.default_rng(0).integers(5, size=x.shape[:-1])
    scores = torch.tensor(run(model, {"x": x})["y"]).movedim(axis, 1)
    expected = functional.cross_entropy(scores, torch.tensor(labels))
    assert_close(artifacts.run({"x": x, "labels": labels})["loss"], expected)
    assert not artifacts.warnings

    with onnxblock.base(model):
        loss = onnxblock.loss.CrossEntropyLoss()("y")
        model = onnxblock.model_accessor.current().model
    model.graph.output.add(name=loss)
    assert_close(run(model, {"x": x, "labels": labels})[loss], expected)


def test_without_a_layer_only_one_fixed_size_tells(tmp_path):
    for sizes, axis in ("t, 5", 2), ("5, t", 1):
        model = build_model(
            f"g (float[n, {sizes}] x) => (float[n, {sizes}] y) {{ y = Mul(x, S) }}",
            {"S": normal(1, 1, 1)},
        )
        flags = "--loss", "cross-entropy", "--requires-grad", "S", "--dim", "t=7"
        assert generate(model, tmp_path / str(axis), *flags).manifest["loss"]["class_axis"] == axis

    model = classifier("5, 5", "y = Add(x, B)")
    assert "--class-axis" in refusal(model, tmp_path, "--loss", "cross-entropy")
    generate(model, tmp_path, "--loss", "cross-entropy", "--class-axis", 2)
    with onnxblock.base(model), pytest.raises(onnxgrad.Error, match="class_axis"):
        onnxblock.loss.CrossEntropyLoss()("y")


def test_two_sets_of_features_that_are_compared_do_not_tell(tmp_path):
    model = classifier("5, 5", "queries = MatMul(x, W)  p = Conv(x, K1)  y = MatMul(queries, p)")
    assert "--class-axis" in refusal(model, tmp_path, "--loss", "cross-entropy")


@pytest.mark.parametrize(
    "ending", ["BatchNormalization(h, B, B, B, B)", "MaxPool<kernel_shape=[1]>(h)"]
)
def test_layers_that_disagree_do_not_tell(ending, tmp_path):
    model = classifier("5, 5", f"h = MatMul(x, W)  y = {ending}")
    assert "--class-axis" in refusal(model, tmp_path, "--loss", "cross-entropy")
