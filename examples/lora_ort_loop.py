"""The training loop of lora.py for target `ort`, on ONNX Runtime's own training API.

python lora_ort_loop.py ARTIFACT_DIR LEARNING_RATE
"""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this as it loads.

import numpy as np
from onnxruntime.training.api import CheckpointState, Module, Optimizer


def main(directory: Path, learning_rate: float) -> None:
    state = CheckpointState.load_checkpoint(directory / "checkpoint")
    module = Module(directory / "training_model.onnx", state)
    optimizer = Optimizer(directory / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(learning_rate)

    losses = []
    for tokens in np.load(directory / "batches.npy"):
        losses.append(float(module(tokens, tokens)))  # The loss shifts the labels itself.
        optimizer.step()
        module.lazy_reset_grad()
    (directory / "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
