"""The sets in tests/released/, which earlier releases wrote, and what is done with them.

With a release installed, `python released_sets.py FOLDER` records it into a new folder.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from model_runs import run
from support import build_model, normal, uniform

import onnxgrad
from onnxgrad.api import CheckpointState, Module, Optimizer

RELEASES = Path(__file__).parents[1] / "released"
SETS = {
    "ort": "--frozen shift --clip-grad-norm 1",
    "ort-sgd": "--optimizer sgd --lora out --lora-rank 2",
    "standard": "--target standard --lora out --lora-rank 2 --requires-grad gain --step-model",
    "standard-sgd": "--target standard --optimizer sgd --momentum 0.5 --requires-grad into x",
    "standard-decay": "--target standard --optimizer sgd --momentum 0.9 --weight-decay 0.3",
    "standard-adafactor": "--target standard --optimizer adafactor --skip-nonfinite --frozen out",
}
X = np.sin(np.arange(15, dtype=np.float32) ** 2).reshape(5, 3)
TARGET = np.cos(np.arange(10, dtype=np.float32)).reshape(5, 2)


def train(folder, checkpoint):
    state = CheckpointState.load_checkpoint(checkpoint)
    module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    optimizer = Optimizer(folder / "optimizer_model.onnx", module)
    if "epoch" not in state.properties:
        optimizer.set_learning_rate(0.03)
    losses = []
    for _ in range(4):
        outputs = module(X, TARGET)
        losses.append(float(outputs[0] if isinstance(outputs, tuple) else outputs))
        optimizer.step()
        module.lazy_reset_grad()
    return state, losses, module.output_names()


def resume_and_export(folder, scratch):
    state, losses, names = train(folder, folder / "trained")
    onnxgrad.export_model(folder, scratch / "tuned.onnx", folder / "trained")
    return {
        "losses": losses,
        "output_names": names,
        "properties": dict(state.properties),
        "exported": run(scratch / "tuned.onnx", {"x": X})["y"].tolist(),
    }


def record(release):
    release.mkdir(parents=True)
    weights = {"into": normal(3, 4), "gain": normal(4), "shift": normal(4, seed=1)}
    weights |= {"mean": normal(4, seed=2), "variance": uniform(1, 2, 4), "out": normal(4, 2)}
    graph = """g (float[n, 3] x) => (float[n, 2] y) {
        a = MatMul(x, into)
        b, m, v = BatchNormalization<training_mode=1>(a, gain, shift, mean, variance)
        c = Sigmoid(b)  y = MatMul(c, out) }"""
    onnx.save(build_model(graph, weights, opset=17), release / "model.onnx")
    results = {}
    for name, options in SETS.items():
        command = ["generate-artifacts", "model.onnx", "-o", name, "--loss", "mse"]
        subprocess.run([*command, *options.split()], cwd=release, check=True)
        folder = release / name
        state, *_ = train(folder, next(folder.glob("checkpoint*")))
        state.properties["epoch"], state.properties["note"] = 1, "caf\xe9"
        CheckpointState.save_checkpoint(state, folder / "trained", include_optimizer_state=True)
        results[name] = resume_and_export(folder, release)
    (release / "tuned.onnx").unlink()
    (release / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
