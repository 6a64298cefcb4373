"""What the server and the clients need to know of the model and its data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flwr.app import UserConfig
from numpy.typing import NDArray

from onnxgrad.api import Module
from onnxgrad.flower import Batch

Indices = NDArray[np.int64]

_HELD_OUT = 0.2
_SKEW = 0.3  # Dirichlet's concentration: the lower it is, the fewer topics a client sees.


class Task(ABC):
    """`topics` has the class or subject of each example."""

    def __init__(self, config: UserConfig, topics: Indices) -> None:
        self.output = Path(str(config["output"])).expanduser()
        self._batch_size, self._topics = int(config["batch-size"]), topics
        order = np.random.default_rng(0).permutation(len(topics))
        self.held_out, self.training = np.split(order, [int(_HELD_OUT * len(order))])

    def artifacts(self) -> Path:
        """The same options give the same bytes, so each machine makes its own set."""
        folder = self.output / "artifacts"
        if not (folder / "manifest.json").exists():
            self.generate(folder)
        return folder

    def share(self, client: int, clients: int) -> Indices:
        """One example for each client, and the rest by a size and a taste that it draws."""
        rng = np.random.default_rng(1)
        tastes = rng.dirichlet([_SKEW] * (self._topics.max() + 1), clients)
        demand = tastes * rng.lognormal(0, 0.7, (clients, 1))
        owners = np.array(
            [rng.choice(clients, p=d / d.sum()) for d in demand.T[self._topics[self.training]]]
        )
        owners[:clients] = np.arange(clients)
        return self.training[np.flatnonzero(owners == client)]

    def batches(self, examples: Indices, seed: int = 0) -> Iterator[Batch]:
        order = np.random.default_rng(seed).permutation(examples)
        for first in range(0, len(order), self._batch_size):
            yield self.batch(order[first : first + self._batch_size])

    @abstractmethod
    def generate(self, folder: Path) -> None: ...

    @abstractmethod
    def batch(self, examples: Indices) -> Batch: ...

    @abstractmethod
    def accuracy(self, module: Module, batch: Batch) -> dict[str, float]: ...


def load_task(config: UserConfig) -> Task:
    # Each needs packages that the other does not.
    if config["language-model"]:
        from federated.docstrings import Docstrings

        return Docstrings(config)
    from federated.digits import Digits

    return Digits(config)
