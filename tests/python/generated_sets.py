"""Generates a set with the CLI, and opens what it wrote."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from model_runs import run


def run_cli(*arguments):
    command = ["generate-artifacts", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Artifacts:
    """The folder that one run of the CLI wrote, and what the run printed."""

    def __init__(self, folder, process=None):
        self.folder = folder
        self.report = process and process.stdout
        self.warnings = process and process.stderr

    def path(self, kind):
        """`kind` is training, eval, optimizer or step."""
        return self.folder / f"{kind}_model.onnx"

    def model(self, kind):
        return onnx.load(self.path(kind))

    @property
    def manifest(self):
        return json.loads((self.folder / "manifest.json").read_text())

    @property
    def checkpoint(self):
        return safetensors.numpy.load_file(self.folder / "checkpoint.safetensors")

    def open(self):
        """The state, module and optimizer of onnxgrad.api."""
        from onnxgrad import api

        state = api.CheckpointState.load_checkpoint(self.folder / self.manifest["checkpoint"])
        module = api.Module(self.path("training"), state, self.path("eval"))
        return state, module, api.Optimizer(self.path("optimizer"), module)

    def run(self, feeds, kind="training", *, optimize=True):
        """Runs a model of target standard. What `feeds` lacks comes from the checkpoint."""
        ports = self.manifest["models"]["training"]["inputs"]
        loss_scale = {p["name"]: np.float32(0) for p in ports if p["role"] == "optimizer_state"}
        return run(self.path(kind), self.checkpoint | loss_scale | feeds, optimize=optimize)


def take_steps(module, optimizer, feeds, count):
    """The loss before each step on one batch."""
    losses = []
    for _ in range(count):
        losses.append(float(module(**feeds)))
        optimizer.step()
        module.lazy_reset_grad()
    return losses


def run_cli_on(model, folder, *options, target="standard"):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "model.onnx")
        model = folder / "model.onnx"
    return run_cli(model, "-o", folder / "artifacts", "--target", target, *options)


def generate(model, folder, *options, target="standard"):
    """Generates into folder/artifacts from a ModelProto or a path."""
    process = run_cli_on(model, folder, *options, target=target)
    assert process.returncode == 0, process.stderr
    return Artifacts(Path(folder) / "artifacts", process)


def refusal(model, folder, *options, target="standard"):
    """The message with which the CLI refuses the model."""
    process = run_cli_on(model, folder, *options, target=target)
    assert process.returncode == 1, process.stdout + process.stderr
    return process.stderr
