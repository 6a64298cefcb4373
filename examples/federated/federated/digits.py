"""A small network classifies the handwritten digits that come with scikit-learn."""

from pathlib import Path

import numpy as np
import onnx.parser
from flwr.app import UserConfig
from sklearn.datasets import load_digits

from federated.task import Indices, Task
from onnxgrad.api import Module
from onnxgrad.artifacts import generate_artifacts
from onnxgrad.flower import Batch

_HIDDEN_LAYER = """
<ir_version: 10, opset_import: ["": 18]>
digits (float[batch, 64] pixels) => (float[batch, 128] features) {
  hidden = MatMul (pixels, weight)
  features = Relu (hidden)
}
"""


class Digits(Task):
    def __init__(self, config: UserConfig) -> None:
        images, digits = load_digits(return_X_y=True)
        self._pixels, self._labels = (images / 8 - 1).astype(np.float32), digits.astype(np.int64)
        super().__init__(config, self._labels)

    def generate(self, folder: Path) -> None:
        model = onnx.parser.parse_model(_HIDDEN_LAYER)
        weight = np.random.default_rng(0).normal(0, 1 / 8, (64, 128)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
        self.output.mkdir(parents=True, exist_ok=True)
        onnx.save(model, self.output / "digits.onnx")
        generate_artifacts(
            self.output / "digits.onnx",
            artifact_directory=folder,
            target="standard",
            new_head=10,
            head_input="features",
            requires_grad=["weight"],
            loss="cross-entropy",
            optimizer="sgd",
        )

    def batch(self, examples: Indices) -> Batch:
        return {"pixels": self._pixels[examples], "labels": self._labels[examples]}

    def accuracy(self, module: Module, batch: Batch) -> dict[str, float]:
        return {"accuracy": np.mean(module.predict(**batch).argmax(-1) == batch["labels"])}
