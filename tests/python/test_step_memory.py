"""Quantized weights stay packed in a plain session, and --memory-budget chooses a plan."""

import re
import subprocess
import sys

import numpy as np
import pytest
from generated_sets import generate, refusal
from model_runs import assert_close, run
from support import build_model, normal
from test_step_cost import MEAN_SQUARE, estimate, transformer

LAYERS, SIDE = 24, 1024
IN_A_PLAIN_SESSION = f"""
import sys, numpy as np, onnxruntime
def peak():
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if "VmHWM" in l)
before = peak()
x = np.ones((3, {SIDE}), np.float32)
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(x=x, target=x))
print(peak() - before)
"""
IN_A_MODULE = """
import ctypes, gc, sys, numpy as np
from onnxgrad import api
import onnxruntime
onnxruntime.create_and_register_allocator = None  # The process's allocator is its own.
def resident():
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if "VmRSS" in l)
before, x = resident(), np.ones((2048, 2048), np.float32)
state = api.CheckpointState.load_checkpoint(f"{sys.argv[1]}/checkpoint.safetensors")
module = api.Module(f"{sys.argv[1]}/training_model.onnx", state)
optimizer = api.Optimizer(f"{sys.argv[1]}/optimizer_model.onnx", module)
module(x, x)
optimizer.step()
del state, module, optimizer, x
gc.collect()
print(resident() - before)
"""
QUANTIZED = {
    "DequantizeLinear": (
        "f@ = DequantizeLinear<axis=1>(w@, s@)  y@ = MatMul(x@, f@)",
        (SIDE, SIDE),
        (SIDE,),
    ),
    "MatMulNBits": (
        f"y@ = com.microsoft.MatMulNBits<K={SIDE}, N={SIDE}, block_size=32>(x@, w@, s@)",
        (SIDE, SIDE // 32, 16),
        (SIDE, SIDE // 32),
    ),
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_weights_are_never_all_floats(kind, tmp_path):
    layer, weight_shape, scale_shape = QUANTIZED[kind]
    random, weights, text = np.random.default_rng(0), {}, "x0 = Identity(x)"
    is_packed = kind == "MatMulNBits"
    for i in range(LAYERS):
        codes = random.integers(256, size=weight_shape, dtype=np.uint8)
        weights[f"w{i}"] = codes if is_packed else codes.view(np.int8)
        weights[f"s{i}"] = np.full(scale_shape, 1 / (1500 if is_packed else 24000), np.float32)
        text += f" {layer.replace('@', str(i))}  x{i + 1} = Add(x{i}, y{i})"
    shape = f"float[batch, {SIDE}]"
    model = build_model(f"g ({shape} x) => ({shape} x{LAYERS}) {{ {text} }}", weights)
    artifacts = generate(
        model, tmp_path, *MEAN_SQUARE, "--reduction", "sum", "--requires-grad", "x"
    )
    command = [sys.executable, "-c", IN_A_PLAIN_SESSION, artifacts.path("training")]
    assert int(subprocess.check_output(command)) < 0.75 * LAYERS * 4 * SIDE**2

    x, target = normal(3, SIDE), normal(3, SIDE, seed=1)
    dx = artifacts.run({"x": x, "target": target})["x_grad"]
    y = run(model, {"x": x}, optimize=False)[f"x{LAYERS}"]
    # The model is linear, so the slope along x follows from its output.
    assert_close(np.sum(dx * x), np.sum(2 * (y - target) * y))


def test_the_memory_ends_with_the_module(tmp_path):
    weight = normal(2048, 2048)
    graph = "g (float[n, 2048] x) => (float[n, 2048] y) { a = MatMul(x, W)  y = Tanh(a) }"
    artifacts = generate(build_model(graph, {"W": weight}), tmp_path, *MEAN_SQUARE)
    left = subprocess.check_output([sys.executable, "-c", IN_A_MODULE, artifacts.folder])
    assert int(left) < 2 * weight.nbytes


def test_a_budget_takes_the_fastest_plan_that_fits(tmp_path):
    options = [*MEAN_SQUARE, "--dim", "batch=8", "sequence=200"]
    plain = generate(transformer(), tmp_path / "plain", *options)
    roomy = generate(transformer(), tmp_path / "roomy", *options, "--memory-budget", "1.5 GB")
    assert roomy.path("training").read_bytes() == plain.path("training").read_bytes()

    message = refusal(transformer(), tmp_path / "none", *options, "--memory-budget", "1MiB")
    assert not list((tmp_path / "none").glob("artifacts/*"))
    least = re.search(r"Give --memory-budget (\d+)MiB", message)[1]
    tight = generate(transformer(), tmp_path / "tight", *options, "--memory-budget", f"{least}MiB")
    assert estimate(tight) <= int(least) << 20 < 0.7 * estimate(plain)
    feeds = {"x": normal(8, 200, 96), "target": normal(8, 200, 96, seed=1)}
    expected = plain.run(feeds)
    for name, value in tight.run(feeds).items():
        assert_close(value, expected[name], name=name)


def test_a_budget_needs_all_sizes(tmp_path):
    message = refusal(transformer(), tmp_path, *MEAN_SQUARE, "--memory-budget", "1GiB")
    assert "--dim" in message and "sequence=SIZE" in message
