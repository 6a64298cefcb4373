"""The tests' Flower app. Node N trains on FOLDER/N.npz, and does as FOLDER/faults.json says."""

import importlib.util
import json
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from onnxgrad.flower import CheckpointedStrategy, client_app

assert importlib.util.find_spec("torch") is None


def folder_of(context):
    return Path(context.run_config["folder"])


def fault_of(context):
    faults = json.loads((folder_of(context) / "faults.json").read_text())
    return faults.get(str(context.node_config["partition-id"]))


def artifacts(context):
    return folder_of(context) / ("other" if fault_of(context) == "origin" else ".") / "artifacts"


def batches(context, config):
    node = context.node_config["partition-id"]
    (folder_of(context) / f"node-{node}-round-{config['server-round']}").touch()
    return [dict(np.load(folder_of(context) / f"{node}.npz"))]


def spoil(message, context, call_next):
    reply, fault = call_next(message, context), fault_of(context)
    if "arrays" in reply.content:
        arrays = reply.content["arrays"]
        bias = arrays["b"].numpy()
        if fault == "missing":
            del arrays["b"]
        elif fault == "stray":
            arrays["frozen"] = Array(bias)
        elif fault == "shape":
            arrays["b"] = Array(bias[:1])  # It would broadcast.
        elif fault == "nan":
            arrays["b"] = Array(bias * np.nan)
        elif fault == "count":
            reply.content["metrics"]["num-examples"] = -5
    return reply


client = client_app(artifacts, batches, batches, mods=[spoil])
server = ServerApp()


@server.main()
def main(grid, context):
    folder, config = folder_of(context), context.run_config
    while len(list(grid.get_node_ids())) < config["nodes"]:
        time.sleep(0.2)
    averaging = FedAvg(
        fraction_evaluate=float(config["pause-after"] < 0),
        min_train_nodes=1,
        min_evaluate_nodes=1,
        min_available_nodes=1,
    )
    strategy = CheckpointedStrategy(averaging, folder / "artifacts", folder / "trained.safetensors")

    def pause(*_):
        if strategy.rounds_done == config["pause-after"]:
            (folder / "paused").touch()
            while not (folder / "go-on").exists():
                time.sleep(0.2)

    result = strategy.start(
        grid,
        strategy.arrays(),
        num_rounds=config["rounds"] - strategy.rounds_done,
        timeout=config["timeout"],
        train_config=ConfigRecord({"lr": 0.5}),
        evaluate_fn=pause,
    )
    losses = [metrics["eval_loss"] for metrics in result.evaluate_metrics_clientapp.values()]
    summary = {"travelled": sorted(result.arrays), "eval_losses": losses}
    (folder / "result.json").write_text(json.dumps(summary))
