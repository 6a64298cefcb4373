"""Runs artifacts of target ort on onnxruntime-training, which needs an environment of its own.

Importing it is slow, so `run_jobs` hands many jobs to one process: this file, as a script.
"""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

INTERPRETER = os.environ.get("ONNXGRAD_ORT_PYTHON")
needs_runtime = pytest.mark.skipif(
    not INTERPRETER, reason="ONNXGRAD_ORT_PYTHON names no Python with onnxruntime-training"
)


class Job:
    """Train steps on one batch, then an eval step.

    Without `learning_rate` nothing is updated, and the gradients of the steps add up. `export`
    names the outputs of inference.onnx, which is written at the end.
    """

    def __init__(self, artifacts, feeds, *, steps=1, learning_rate=None, nominal=False, export=()):
        self.folder = artifacts.folder
        np.savez(self.folder / "feeds.npz", **feeds)
        settings = {
            "steps": steps,
            "learning_rate": learning_rate,
            "nominal": nominal,
            "export": export,
        }
        (self.folder / "job.json").write_text(json.dumps(settings))

    def results(self):
        """loss and eval_loss, each parameter by its name, and <p>_grad of the last step."""
        error = self.folder / "error.txt"
        assert not error.exists(), error.read_text()
        with np.load(self.folder / "results.npz") as results:
            return dict(results)


def run_jobs(jobs):
    folders = "\n".join(str(job.folder) for job in jobs)
    command = [INTERPRETER, "-I", __file__]
    process = subprocess.run(command, input=folders, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout[-300:] + process.stderr[-3000:]


def _run_job(folder, steps, learning_rate, nominal, export):
    from onnxruntime.training.api import CheckpointState, Module, Optimizer

    def load(checkpoint):
        state = CheckpointState.load_checkpoint(folder / checkpoint)
        return state, Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")

    def first(outputs):
        output = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
        return output.numpy() if hasattr(output, "numpy") else output  # If there is no input.

    state, module = load("checkpoint")
    if nominal:
        values = module.get_contiguous_parameters(trainable_only=False)
        state, module = load("nominal_checkpoint")
        module.copy_buffer_to_parameters(values, trainable_only=False)
    if learning_rate:
        optimizer = Optimizer(folder / "optimizer_model.onnx", module)
        optimizer.set_learning_rate(learning_rate)
    feeds = np.load(folder / "feeds.npz")
    results = {}
    for _ in range(steps):
        results["loss"] = first(module.train()(*(feeds[name] for name in module.input_names())))
        if learning_rate:
            optimizer.step()
            module.lazy_reset_grad()
    results["eval_loss"] = first(module.eval()(*(feeds[name] for name in module.input_names())))
    for name, parameter in state.parameters:
        results[name] = parameter.data
        if parameter.requires_grad:
            results[f"{name}_grad"] = parameter.grad
    if export:
        module.export_model_for_inferencing(folder / "inference.onnx", export)
    np.savez(folder / "results.npz", **results)


def _main():
    for folder in map(Path, sys.stdin.read().splitlines()):
        print(folder, flush=True)  # Names the culprit if the runtime crashes.
        try:
            _run_job(folder, **json.loads((folder / "job.json").read_text()))
        except Exception:
            (folder / "error.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    _main()
