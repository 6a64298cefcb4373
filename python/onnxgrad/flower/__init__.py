"""Federated training of a set of artifacts on Flower. docs/federated.md is the manual."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "onnxgrad.flower runs on Flower. Install it: pip install 'onnxgrad[flower]'", name="flwr"
    )

from onnxgrad.flower.client import Batch, LocalTrainer, client_app
from onnxgrad.flower.server import CheckpointedStrategy

__all__ = ["Batch", "CheckpointedStrategy", "LocalTrainer", "client_app"]
