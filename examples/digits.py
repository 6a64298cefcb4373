"""Trains a small classifier on scikit-learn's handwritten digits, on stock onnxruntime."""

import math
import os
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this as it loads.

import numpy as np
import onnx.parser
from sklearn.datasets import load_digits

from onnxgrad import artifacts
from onnxgrad.api import CheckpointState, Module, Optimizer
from onnxgrad.finetuning import loop

EPOCHS = 15
BATCH_SIZE = 32
HELD_OUT = 360

FORWARD_MODEL = """
<ir_version: 10, opset_import: ["": 18]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
  hidden = Gemm (pixels, hidden_weight, hidden_bias)
  activated = Relu (hidden)
  logits = Gemm (activated, head_weight, head_bias)
}
"""


def make_model(rng: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(FORWARD_MODEL)
    for layer, inputs, outputs in (("hidden", 64, 64), ("head", 64, 10)):
        weight = rng.normal(0, inputs**-0.5, (inputs, outputs))
        for name, array in ((f"{layer}_weight", weight), (f"{layer}_bias", np.zeros(outputs))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    images, digits = load_digits(return_X_y=True)
    pixels, labels = (images / 16).astype(np.float32), digits.astype(np.int64)
    test, train = np.split(rng.permutation(len(labels)), [HELD_OUT])

    with tempfile.TemporaryDirectory() as directory:
        report = artifacts.generate_artifacts(
            make_model(rng),
            loss=artifacts.LossType.CrossEntropyLoss,
            optimizer=artifacts.OptimType.AdamW,
            artifact_directory=directory,
            target="standard",
        )
        print(report)
        folder = Path(directory)
        state = CheckpointState.load_checkpoint(folder / "checkpoint.safetensors")
        module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
        optimizer = Optimizer(folder / "optimizer_model.onnx", module)
        optimizer.set_learning_rate(0.005)

        steps_per_epoch = math.ceil(len(train) / BATCH_SIZE)

        def report_epoch(step: int, loss: float) -> None:
            epoch, rest = divmod(step, steps_per_epoch)
            if rest == 0:
                accuracy = np.mean(module.predict(pixels[test]).argmax(axis=1) == labels[test])
                print(f"epoch {epoch:2}  loss {loss:.4f}  held-out accuracy {accuracy:.1%}")

        chosen = loop.shuffled_batches(list(train), BATCH_SIZE, EPOCHS * steps_per_epoch)
        batches = ({"pixels": pixels[rows], "labels": labels[rows]} for rows in chosen)
        loop.train(module, optimizer, batches, after_step=report_epoch)


if __name__ == "__main__":
    main()
