"""Writes the demo's artifacts into a folder: a small network that knows strokes, with a new head.

The network learns here, in some seconds, to tell hundreds of invented symbols apart.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from numpy.typing import NDArray

import onnxgrad
from onnxgrad import artifacts
from onnxgrad.api import CheckpointState, LinearLRScheduler, Module, Optimizer

SIDE = 32  # This and CLASSES are also in drawings.ts.
CLASSES = 6
INVENTED_SYMBOLS = 400
STROKES, POINTS = 3, 32
STEPS, BATCH_SIZE = 700, 64

Floats = NDArray[np.floating]

NETWORK = f"""
<ir_version: 10, opset_import: ["": 18]>
strokes (float[batch, 1, {SIDE}, {SIDE}] pixels) => (float[batch, {INVENTED_SYMBOLS}] scores) {{
  a = Conv<strides=[2, 2], pads=[2, 2, 2, 2]>(pixels, conv1)  b = Relu(a)
  c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(b, conv2)  d = Relu(c)
  e = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(d, conv3)  f = Relu(e)
  g = Flatten(f)  h = Gemm<transB=1>(g, dense)  features = Tanh(h)
  scores = Gemm<transB=1>(features, head)
}}
"""
SHAPES = {
    "conv1": (16, 1, 5, 5),
    "conv2": (32, 16, 3, 3),
    "conv3": (48, 32, 3, 3),
    "dense": (128, 48 * 4 * 4),
    "head": (INVENTED_SYMBOLS, 128),
}


def make_network(rng: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(NETWORK)
    for name, shape in SHAPES.items():
        weight = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def invent_symbols(rng: np.random.Generator) -> Floats:
    """The four control points of each stroke's Bézier curve. Some strokes are straight."""
    controls = rng.uniform(-1, 1, (INVENTED_SYMBOLS, STROKES, 4, 2))
    controls[:, :, 1:3] *= 2
    straight = np.linspace(controls[:, :, 0], controls[:, :, 3], 4, axis=2)
    return np.where(rng.random((INVENTED_SYMBOLS, STROKES, 1, 1)) < 0.4, straight, controls)


def draw(controls: Floats, rng: np.random.Generator) -> Floats:
    """Images of these symbols as an unsteady hand would draw them."""
    count = len(controls)
    slant = np.eye(2) + rng.normal(0, 0.13, (count, 1, 2, 2))
    t = np.linspace(0, 1, POINTS)[:, None]
    bezier = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    points = bezier @ (controls + rng.normal(0, 0.1, controls.shape)) @ slant
    low, high = points.min((1, 2), keepdims=True), points.max((1, 2), keepdims=True)
    scale = SIDE * rng.uniform(0.65, 0.85, (count, 1, 1, 1)) / (high - low).max(3, keepdims=True)
    points = (points - (low + high) / 2) * scale + SIDE / 2 + rng.normal(0, 0.7, (count, 1, 1, 2))
    lengths = np.linalg.norm(np.gradient(points, axis=2), axis=3).reshape(count, -1, 1)
    # Each point leaves a round blot, which is a product of one profile for each axis.
    offsets = points.reshape(count, -1, 2, 1).astype(np.float32) - np.arange(SIDE, dtype="f4") - 0.5
    profiles = np.exp(-np.minimum(offsets**2, 20))
    ink = (profiles[:, :, 1] * lengths).transpose(0, 2, 1) @ profiles[:, :, 0]
    return np.asarray(np.minimum(ink, 1)[:, None], np.float32)


def pretrain(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    onnx.save(make_network(rng), folder / "untrained.onnx")
    generate(folder / "untrained.onnx", folder)
    state = CheckpointState.load_checkpoint(folder / "checkpoint.safetensors")
    module = Module(folder / "training_model.onnx", state)
    optimizer = Optimizer(folder / "optimizer_model.onnx", module)
    schedule = LinearLRScheduler(optimizer, STEPS // 20, STEPS, 4e-3)
    symbols = invent_symbols(rng)
    for _ in range(STEPS):
        labels = rng.integers(INVENTED_SYMBOLS, size=BATCH_SIZE)
        loss = module(draw(symbols[labels], rng), labels)
        schedule.step()
        optimizer.step()
        module.lazy_reset_grad()
    print(f"Pretrained on {INVENTED_SYMBOLS} invented symbols, down to a loss of {loss:.2f}")
    onnxgrad.export_model(folder, folder / "strokes.onnx", state)
    return folder / "strokes.onnx"


def generate(model: Path, folder: Path, new_head: int | None = None) -> None:
    artifacts.generate_artifacts(
        model,
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
        target="standard",
        new_head=new_head,
        additional_output_names=["logits"] if new_head else [],
    )


def main(output: Path) -> None:
    # The network lies beside its artifacts, so that a downloaded checkpoint can be exported.
    network = output / "strokes.onnx"
    if not network.exists() or network.stat().st_mtime < Path(__file__).stat().st_mtime:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            pretrain(Path(scratch)).replace(network)
    generate(network, output, CLASSES)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
