"""Sets whose tuned model each trainer must write as `onnxgrad export` does from the original."""

import shutil

import numpy as np
import onnx
import safetensors.numpy
from generated_sets import generate
from onnx import helper, numpy_helper
from small_models import batch_norm
from support import build_model, normal

import onnxgrad
from onnxgrad.api import CheckpointState


def layers(element="float", dtype=np.float32):
    graph = f"""g ({element}[n, 24] x) => ({element}[n, 20] y) {{
        a = MatMul(x, W1)  b = Tanh(a)  y = Gemm<transB = 1, alpha = 0.5>(b, W2) }}"""
    return build_model(
        graph, {"W1": normal(24, 40, dtype=dtype), "W2": normal(20, 40, dtype=dtype)}
    )


def quantized():
    graph = """g (float[n, 24] x) => (float[n, 50] y) {
        w = DequantizeLinear(Q, scale)  y = Gemm<transB = 1, alpha = 0.5>(x, w) }"""
    return build_model(graph, {"Q": (normal(50, 24) * 30).astype("i1"), "scale": np.float32(0.01)})


def convolution():
    graph = "g (float[n, 4, 9] x) => (float[n, 30, 7] y) { y = Conv(x, W) }"
    return build_model(graph, {"W": normal(30, 4, 3)})


def tied():
    graph = "g (int64[n] x) => (float[n, 50] y) { e = Gather(table, x)  y = MatMul(e, val_7) }"
    return build_model(graph, {"table": normal(50, 8), "val_7": normal(50, 8).T})


def lists():
    """Weights that are lists of floats: in a tensor, and in an attribute."""
    model = build_model("g (float[n, 24] x) => (float[n, 40] y) { p = MatMul(x, V) y = Add(p, W) }")
    model.graph.initializer.append(helper.make_tensor("V", 1, (24, 40), normal(24 * 40)))
    bias = helper.make_node("Constant", [], ["W"], value_floats=normal(40).tolist())
    model.graph.node.insert(0, bias)
    return model


def nested():
    branches = """then_branch = t () => (float[n, 40] a) { a = MatMul(x, W1) },
        else_branch = e () => (float[n, 40] b) { b = MatMul(x, W2) }"""
    graph = f"""g (float[n, 24] x) => (float[n, 40] y) {{
        s = ReduceSum<keepdims = 0>(x)  go = Equal(s, s)  y = If<{branches}>(go) }}"""
    model = build_model(graph, {"W1": normal(24, 40)})
    inner = numpy_helper.from_array(normal(24, 40, seed=1), "W2")
    model.graph.node[-1].attribute[1].g.initializer.append(inner)
    return model


# The model, the options, and whether the model has a data file.
CASES = {
    "weights": (layers, "--frozen W1", False),
    "statistics": (batch_norm, "", False),
    "merged adapters": (layers, "--lora W1 W2", False),
    "an adapter on a weight that trains": (layers, "--lora W2 --requires-grad W2", False),
    "a frozen half of an adapter": (layers, "--lora W1 --frozen W1.lora_A", False),
    "float16": (lambda: layers("float16", np.float16), "--lora W1 W2", False),
    "quantized": (quantized, "--lora Q", False),
    "convolution": (convolution, "--lora W", False),
    "tied": (tied, "", False),
    "lists": (lists, "--requires-grad W", False),
    "new head": (layers, "--new-head 3", False),
    "data file": (layers, "--lora W1", True),
    "data file in a branch": (nested, "--requires-grad W1", True),
}


def prepare(case, folder, name="model.onnx", target="standard"):
    """The set, a trained checkpoint, and the tuned model's files by name. The original is gone."""
    build, options, has_data_file = CASES[case]
    source = folder / "source" / "original.onnx"
    source.parent.mkdir(parents=True)
    onnx.save(build(), source, save_as_external_data=has_data_file, location="original.onnx_data")
    artifacts = generate(source, folder, "--loss", "mse", *options.split(), target=target)
    state = CheckpointState.load_checkpoint(artifacts.folder / artifacts.manifest["checkpoint"])
    tensors = {}
    for seed, (key, parameter) in enumerate(state.parameters, 1):
        old = parameter.data
        changes = parameter.requires_grad or case == "statistics"
        tensors[key] = old + abs(normal(*old.shape, seed=seed)).astype(old.dtype) * changes
    trained = folder / "trained.safetensors"
    safetensors.numpy.save_file(tensors, trained)
    onnxgrad.export_model(artifacts.folder, folder / "expected" / name, trained)
    shutil.rmtree(source.parent)
    return artifacts.folder, trained, files_in(folder / "expected")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
