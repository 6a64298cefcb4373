"""The row `browser`: a step of onnxgrad-web beside TensorFlow.js, in headless Chromium."""

import json
import statistics
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
from bench import Bench
from numpy.typing import NDArray
from processes import Result, Unmeasured

from onnxgrad import artifacts

# Each network's input, and the shapes of its layers' weights in the layout of TensorFlow.js. All
# but the last layer have a ReLU, and a convolution is followed by a MaxPool.
NETWORKS: dict[str, tuple[list[int], list[tuple[int, ...]]]] = {
    "mlp": ([64, 784], [(784, 256), (256, 128), (128, 10)]),
    "cnn": ([32, 1, 28, 28], [(3, 3, 1, 16), (3, 3, 16, 32), (7 * 7 * 32, 10)]),
}
_RUNNER = Path(__file__).resolve().parent.parent / "web" / "bench" / "run.js"
_TURNS = 7


def _write_network(name: str, folder: Path) -> None:
    """Writes the artifacts, and job.json with the same weights for TensorFlow.js."""
    rng = np.random.default_rng(0)
    input_shape, layers = NETWORKS[name]
    initializers: dict[str, NDArray[np.float32]] = {}
    lines, weights, x, channels = [], [], "x", 1
    for i, shape in enumerate(layers):
        weight = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)
        bias = np.zeros(shape[-1], np.float32)
        weights += [{"shape": a.shape, "values": a.ravel().tolist()} for a in (weight, bias)]
        if len(shape) == 4:
            weight, channels = weight.transpose(3, 2, 0, 1), shape[-1]
            lines += [f"a{i} = Conv<pads=[1, 1, 1, 1]>({x}, w{i}, b{i})  r{i} = Relu(a{i})"]
            lines += [f"h{i} = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r{i})"]
        else:
            weight = weight.reshape(-1, channels, shape[-1]).swapaxes(0, 1).reshape(shape)
            channels = 1
            lines += [f"f{i} = Flatten({x})  a{i} = Gemm(f{i}, w{i}, b{i})  h{i} = Relu(a{i})"]
        initializers |= {f"w{i}": weight, f"b{i}": bias}
        x = f"h{i}"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        {name} (float{input_shape} x) => (float[{input_shape[0]}, 10] a{len(layers) - 1})
        {{ {" ".join(lines)} }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, key) for key, array in initializers.items()
    )
    artifacts.generate_artifacts(
        model,
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
        target="standard",
        adamw_mode="torch",
        weight_decay=0,
    )
    (folder / "job.json").write_text(json.dumps({"input": input_shape, "weights": weights}))


def _fastest(runs: dict[str, Result], ours: bool) -> Result:
    runs = {name: run for name, run in runs.items() if name.startswith("onnxgrad") == ours}
    errors = {name: run["error"] for name, run in runs.items() if "error" in run}
    medians = {name: statistics.median(runs[name]["samples"]) for name in runs.keys() - errors}
    if not medians:
        raise Unmeasured(str(errors))
    best = min(medians, key=lambda name: medians[name])
    return runs[best] | {"seconds": medians[best], "backend": best, "backends": medians | errors}


def measure_browser(bench: Bench) -> None:
    folder = bench.cache / "browser"
    for name in NETWORKS:
        _write_network(name, folder / name)
        command = [_RUNNER, folder, name, bench.threads, bench.repeats or _TURNS]
        runs = json.loads(subprocess.check_output(["node", *map(str, command)]))
        for peer in "standard", "tfjs":
            bench.record("browser", name, peer, partial(_fastest, runs, peer == "standard"))
