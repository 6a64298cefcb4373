"""Makes a set with onnxblock in each folder, and trains it on onnxruntime-training 1.19.2.

A folder holds model.onnx and feeds.npz. It gets the artifacts, a checkpoint after two steps, and in
expected.npz what three more steps give. This runs in the environment of that runtime.
"""

import sys
import traceback
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.training import api, artifacts, onnxblock


class WithLayer(onnxblock.Block):
    def build(self, y):
        scores = onnxblock.blocks.Linear(3, 5)(y)
        # The loss takes the labels' shape from an output of the graph.
        self.base.graph.output.append(onnx.helper.make_tensor_value_info(scores, 1, [4, 5]))
        return onnxblock.loss.CrossEntropyLoss()(scores)


def make_and_train(folder):
    model = onnx.load(folder / "model.onnx")
    weights = [t.name for t in model.graph.initializer if t.data_type == 1 and t.dims]
    frozen = [name for name in weights if "running_" in name or "frozen" in name]
    artifacts.generate_artifacts(
        model,
        requires_grad=[name for name in weights if name not in frozen],
        frozen_params=frozen,
        loss=WithLayer() if "layer" in folder.name else artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.SGD if "sgd" in folder.name else artifacts.OptimType.AdamW,
        artifact_directory=str(folder),
    )
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.01)
    feeds, losses = np.load(folder / "feeds.npz"), []
    for step in range(5):
        if step == 2:
            state.properties["epoch"] = 7
            api.CheckpointState.save_checkpoint(state, folder / "checkpoint", True)
        losses.append(module(feeds["x"], feeds["labels"]))
        optimizer.step()
        module.lazy_reset_grad()
    np.savez(folder / "expected.npz", losses=losses[2:], **{n: p.data for n, p in state.parameters})


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        try:
            make_and_train(path)
        except Exception:
            (path / "error.txt").write_text(traceback.format_exc())
