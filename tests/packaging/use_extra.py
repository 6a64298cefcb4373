"""Does the main job of an extra, in a copy of the released tuning folder: use_extra.py EXTRA"""

import csv
import os
import subprocess
import sys
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", FLWR_TELEMETRY_ENABLED="0")

import numpy as np

import onnxgrad

BATCH = {"input_ids": np.int64([[5, 6, 7, 0]]), "labels": np.int64([[5, 6, 7, 0]])}


def generate():
    onnxgrad.artifacts.generate_artifacts(
        "base/model.onnx",
        artifact_directory="set",
        target="standard",
        loss="causal-lm",
        optimizer="sgd",
    )


def runtime():
    from onnxgrad.api import CheckpointState, Module, Optimizer

    generate()
    state = CheckpointState.load_checkpoint("set/checkpoint.safetensors")
    module = Module("set/training_model.onnx", state)
    before = float(module(**BATCH))
    Optimizer("set/optimizer_model.onnx", module).step()
    assert float(module(**BATCH)) < before
    onnxgrad.export_model("set", "tuned.onnx", state)


def finetune():
    """The first losses depend on each token and label, and the pinned packages recorded them."""
    options = "--steps 8 --batch-size 2 --learning-rate 0.02 --hold-out 0.2 --lora-rank 2 -o new"
    command = [Path(sys.executable).with_name("onnxgrad"), "finetune", "base"]
    subprocess.run([*command, "--data", "examples.jsonl", *options.split()], check=True)
    found, expected = (
        [float(row["training_loss"] or 0) for row in csv.DictReader(Path(name).open())]
        for name in ("new/losses.csv", "uninterrupted_losses.csv")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert Path("new/model/model.onnx").is_file()


def flower():
    from flwr.app import ConfigRecord, Context, RecordDict
    from flwr.serverapp.strategy import FedAvg
    from flwr.supercore.task_identity import TaskIdentity

    from onnxgrad.flower import CheckpointedStrategy, client_app

    generate()
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    client = client_app("set", lambda context, config: [BATCH])

    class Grid:
        def get_node_ids(self):
            return [10, 11]

        def send_and_receive(self, messages, timeout=None):
            return [client(message, Context(1, 10, {}, RecordDict(), {})) for message in messages]

    strategy = CheckpointedStrategy(FedAvg(fraction_evaluate=0), "set", "trained.safetensors")
    result = strategy.start(Grid(), strategy.arrays(), 2, train_config=ConfigRecord({"lr": 0.1}))
    first, second = (metrics["train_loss"] for metrics in result.train_metrics_clientapp.values())
    assert second < first and strategy.rounds_done == 2


if __name__ == "__main__":
    {"runtime": runtime, "finetune": finetune, "flower": flower}[sys.argv[1]]()
