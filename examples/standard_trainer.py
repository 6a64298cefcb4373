"""The training loop for target `standard`, on any onnxruntime. The examples share it."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from safetensors.numpy import load_file

Arrays = dict[str, NDArray[Any]]


def run(session: onnxruntime.InferenceSession, arrays: Arrays) -> Arrays:
    """Feeds the session what it asks for, and returns its outputs by name."""
    outputs = session.run(None, {value.name: arrays[value.name] for value in session.get_inputs()})
    return {value.name: array for value, array in zip(session.get_outputs(), outputs)}


class StandardTrainer:
    """Keeps the parameters and the optimizer's state between the calls of stateless models."""

    def __init__(self, directory: Path, learning_rate: float) -> None:
        self._training = onnxruntime.InferenceSession(directory / "training_model.onnx")
        self._eval = onnxruntime.InferenceSession(directory / "eval_model.onnx")
        self._optimizer = onnxruntime.InferenceSession(directory / "optimizer_model.onnx")
        self._state: Arrays = load_file(directory / "checkpoint.safetensors")
        self._state["learning_rate"] = np.array(learning_rate, np.float32)
        self._state["step"] = np.array(0, np.int64)
        for value in self._optimizer.get_outputs():  # The optimizer's own state starts at zero.
            self._state.setdefault(
                value.name.removesuffix("_next"), np.zeros(value.shape, np.float32)
            )

    def step(self, batch: Arrays) -> float:
        """Trains on the batch, and returns its loss before the update."""
        self._state["step"] += 1
        outputs = run(self._training, self._state | batch)
        outputs |= run(self._optimizer, self._state | outputs)
        for name, array in outputs.items():
            if name.endswith("_next"):
                self._state[name.removesuffix("_next")] = array
        return float(outputs["loss"])

    def evaluate(self, batch: Arrays) -> Arrays:
        return run(self._eval, self._state | batch)
