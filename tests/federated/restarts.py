"""Restarts strategies that have a state, and tries noise on running statistics.

It runs in .venv-flower, and prints what it finds as JSON: python restarts.py JOB FOLDER
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
from flwr.app import Array, ConfigRecord, Context, RecordDict
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp import strategy
from flwr.serverapp.exception import PrivacyBudgetExhausted
from flwr.supercore import privacy_accounting as privacy
from flwr.supercore.privacy_accounting.rdp_accountant import RdpAccountant
from flwr.supercore.task_identity import TaskIdentity

from onnxgrad.api import CheckpointState
from onnxgrad.errors import ModelError
from onnxgrad.flower import CheckpointedStrategy, client_app

FOLDER = Path(sys.argv[2])
TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


class Grid:
    def __init__(self, mods):
        self._app = client_app(FOLDER / "artifacts", self._batches, mods=mods)

    def _batches(self, context, config):
        return [dict(np.load(FOLDER / f"{context.node_id - 10}.npz"))]

    def get_node_ids(self):
        return [10, 11, 12]

    def send_and_receive(self, messages, timeout=None):
        contexts = [Context(1, m.metadata.dst_node_id, {}, RecordDict(), {}) for m in messages]
        return [self._app(message, context) for message, context in zip(messages, contexts)]


def start(inner, name, rounds, mods=()):
    wrapped = CheckpointedStrategy(inner, FOLDER / "artifacts", FOLDER / f"{name}.safetensors")
    with contextlib.suppress(PrivacyBudgetExhausted):
        wrapped.start(Grid(mods), wrapped.arrays(), rounds, train_config=ConfigRecord({"lr": 0.5}))
    return wrapped


def refusal(*arguments):
    try:
        start(*arguments)
    except ModelError as error:
        return str(error)


def moments():
    """Each strategy takes three rounds in one start, and in three."""
    makers = {
        "momentum": lambda: strategy.FedAvgM(fraction_evaluate=0, server_momentum=0.9),
        "adam": lambda: strategy.FedAdam(fraction_evaluate=0),
        "yogi": lambda: strategy.FedYogi(fraction_evaluate=0),
        "adagrad": lambda: strategy.FedAdagrad(fraction_evaluate=0),
        "adaptive": lambda: strategy.DifferentialPrivacyServerSideAdaptiveClipping(
            strategy.FedAdam(fraction_evaluate=0), 0, 3, clipped_count_stddev=0
        ),
    }
    for name, make in makers.items():
        start(make(), f"{name}-whole", 3)
        for _ in range(3):
            start(make(), f"{name}-restarted", 1)
    return list(makers)


def private(max_epsilon=4):
    config = privacy.PrivacyConfig(
        1e-5,
        3,
        privacy.NeighboringRelation.ADD_OR_REMOVE_ONE,
        privacy.SamplingMethod.NO_AMPLIFICATION,
        max_epsilon,
    )
    return strategy.DifferentialPrivacyServerSideFixedClipping(
        strategy.FedAvg(fraction_evaluate=0), 2.0, 1.0, 3, accountant=RdpAccountant(config)
    )


def spent(wrapped):
    return [wrapped.rounds_done, wrapped.strategy.privacy_spent().epsilon]


def budget():
    found = {"whole": spent(start(private(), "whole", 9))}
    found["restarted"] = [spent(start(private(), "restarted", 2)) for _ in range(3)][-1]
    found["raised"] = spent(start(private(5), "restarted", 9))
    found["whole at 5"] = spent(start(private(5), "larger", 9))

    state = CheckpointState.load_checkpoint(FOLDER / "artifacts/checkpoint.safetensors")
    state.properties["federated_rounds"] = 2  # All that release 7fa2308 stored.
    CheckpointState.save_checkpoint(state, FOLDER / "released.safetensors")
    found["released"] = spent(start(private(), "released", 9))

    start(strategy.FedAvg(fraction_evaluate=0), "open", 1)
    return found | {"unaccounted": refusal(private(), "open", 1)}


def negate_variance(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"]["variance"] = Array(-reply.content["arrays"]["variance"].numpy())
    return reply


def statistics():
    averaging = strategy.FedAvg(fraction_evaluate=0)
    return {
        "local noise": refusal(averaging, "noisy", 1, [LocalDpMod(1.0, 1.0, 1.0, 1e-5)]),
        "rounds with a negative variance": start(averaging, "n", 1, [negate_variance]).rounds_done,
    }


print(json.dumps({"moments": moments, "budget": budget, "statistics": statistics}[sys.argv[1]]()))
