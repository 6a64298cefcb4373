"""Runs Flower's strategies on three clients in this process, and saves what each gives.

It runs in .venv-flower: python strategies.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.serverapp import strategy
from flwr.supercore.task_identity import TaskIdentity

from onnxgrad.flower import CheckpointedStrategy, client_app

FOLDER = Path(sys.argv[1])
TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def batches(context, config):
    return [dict(np.load(FOLDER / f"{context.node_id - 10}.npz"))] * 2


class Grid:
    def __init__(self, is_odd):
        self._app, self._is_odd = client_app(FOLDER / "artifacts", batches), is_odd

    def get_node_ids(self):
        return [10, 11, 12]

    def send_and_receive(self, messages, timeout=None):
        replies = [
            self._app(message, Context(1, message.metadata.dst_node_id, {}, RecordDict(), {}))
            for message in messages
        ]
        if self._is_odd and replies:
            content = replies[0].content
            content["arrays"] = ArrayRecord(dict(reversed(list(content["arrays"].items()))))
            content["metrics"]["of its own"] = 1.0
        return replies


for name, inner in {
    "momentum": strategy.FedAvgM(fraction_evaluate=0, server_momentum=0.9),
    "odd": strategy.FedAvgM(fraction_evaluate=0, server_momentum=0.9),
    "adam": strategy.FedAdam(fraction_evaluate=0),
    "proximal": strategy.FedProx(fraction_evaluate=0, proximal_mu=0.7),
}.items():
    wrapped = CheckpointedStrategy(inner, FOLDER / "artifacts", FOLDER / f"{name}.safetensors")
    rounds, config = 1 if name == "proximal" else 3, ConfigRecord({"lr": 0.5})
    wrapped.start(Grid(name == "odd"), wrapped.arrays(), rounds, train_config=config)
