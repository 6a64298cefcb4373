"""A client's part of a round: it takes the server's tensors, and trains or evaluates them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.clientapp.typing import Mod
from numpy.typing import NDArray

from onnxgrad._arguments import StrPath
from onnxgrad.api import Module, Optimizer
from onnxgrad.errors import ModelError, OptionError
from onnxgrad.finetuning import loop
from onnxgrad.flower._weights import ARRAYS, CONFIG, EXAMPLES, ORIGIN, Weights

Batch = Mapping[str, NDArray[Any]]  # By the inputs' names, with the examples along the first axis.
Batches = Callable[[Context, ConfigRecord], Iterable[Batch]]
Metrics = Callable[[Module, Batch], Mapping[str, float]]

_SAME_SET = "Give the server and all clients the same set of artifacts."


class LocalTrainer:
    """What `client_app` does with a message, for handlers of your own and for the server.

    `module_options` go to `onnxgrad.api.Module`, such as `device` and `session_options`.
    """

    def __init__(self, artifacts: StrPath, **module_options: Any) -> None:
        self._weights = weights = Weights(artifacts)
        self.module = Module(
            weights.model("training"), weights.state, weights.model("eval"), **module_options
        )
        self._optimizer: Optimizer | None = None

    def arrays(self) -> ArrayRecord:
        return self._weights.arrays()

    def load(self, arrays: ArrayRecord) -> None:
        self._weights.load(arrays, _SAME_SET)

    def train(
        self, batches: Iterable[Batch], learning_rate: float, proximal_mu: float = 0
    ) -> MetricRecord:
        """Takes a step on each batch. `proximal_mu` is FedProx's pull towards the start."""
        optimizer = self._optimizer or Optimizer(self._weights.model("optimizer"), self.module)
        self._optimizer = optimizer
        optimizer.set_learning_rate(learning_rate)
        starts = [(p, p.data.copy()) for p in self.module._chosen(True)] if proximal_mu else []

        def pull_towards_start() -> None:
            for parameter, start in starts:
                parameter.grad = proximal_mu * (parameter.data - start) + np.asarray(parameter.grad)

        sizes: list[int] = []
        counted = _counted(batches, sizes)
        losses = loop.train(self.module, optimizer, counted, before_update=pull_towards_start)
        return _mean_over_examples([{"train_loss": loss} for loss in losses], sizes)

    def evaluate(self, batches: Iterable[Batch], metrics: Metrics | None = None) -> MetricRecord:
        def measure(batch: Batch) -> Mapping[str, float]:
            loss = float(loop.run(self.module.eval(), batch)[0].item())
            return {"eval_loss": loss, **(metrics(self.module, batch) if metrics else {})}

        sizes: list[int] = []
        return _mean_over_examples([*map(measure, _counted(batches, sizes))], sizes)


def client_app(
    artifacts: StrPath | Callable[[Context], StrPath],
    train_batches: Batches,
    eval_batches: Batches | None = None,
    metrics: Metrics | None = None,
    *,
    mods: Sequence[Mod] = (),
    **module_options: Any,
) -> ClientApp:
    """A ClientApp that keeps nothing between rounds, so each starts with a fresh optimizer.

    Args:
        artifacts: The folder of the set, of either target, or a function that finds it.
        train_batches: Gives a round's batches, from the node's context and the server's config.
        eval_batches: The same for evaluation. Without it, give the strategy `fraction_evaluate=0`.
        metrics: Gives a batch's further means for evaluation, such as its accuracy.
        mods: Flower's mods.
        module_options: For `onnxgrad.api.Module`.
    """
    app = ClientApp(mods=list(mods))

    def receive(message: Message, context: Context) -> tuple[LocalTrainer, ConfigRecord]:
        if ARRAYS not in message.content or CONFIG not in message.content:
            raise OptionError("keep the strategy's default arrayrecord_key and configrecord_key.")
        folder = artifacts(context) if callable(artifacts) else artifacts
        trainer, config = (
            LocalTrainer(folder, **module_options),
            message.content.config_records[CONFIG],
        )
        if config.get(ORIGIN) not in (None, trainer._weights.origin):
            raise ModelError(
                f"{str(folder)!r} has other frozen weights or adapters than the server. {_SAME_SET}"
            )
        trainer.load(message.content.array_records[ARRAYS])
        return trainer, config

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trainer, config = receive(message, context)
        if any(isinstance(mod, LocalDpMod) for mod in mods):
            trainer._weights.check_takes_noise()
        if not isinstance(rate := config.get("lr"), int | float):
            raise OptionError(
                'the server sent no learning rate. Give train_config=ConfigRecord({"lr": 0.01}) '
                "to the strategy's start."
            )
        # Otherwise every client, in every round, would drop the same units.
        identity = repr((context.node_id, config.get("server-round", message.metadata.message_id)))
        trainer.module.set_seed(zlib.crc32(identity.encode()))
        measured = trainer.train(
            train_batches(context, config), rate, float(str(config.get("proximal-mu", 0)))
        )
        return Message(
            RecordDict({ARRAYS: trainer.arrays(), "metrics": measured}), reply_to=message
        )

    if eval_batches is not None:

        @app.evaluate()
        def evaluate(message: Message, context: Context) -> Message:
            trainer, config = receive(message, context)
            measured = trainer.evaluate(eval_batches(context, config), metrics)
            return Message(RecordDict({"metrics": measured}), reply_to=message)

    return app


def _counted(batches: Iterable[Batch], sizes: list[int]) -> Iterator[Batch]:
    """The batches that hold examples. `sizes` receives how many."""
    for batch in batches:
        if not isinstance(batch, Mapping):
            raise OptionError(
                f"a batch is a {type(batch).__name__}. Give a dict of the inputs by name."
            )
        if size := next((len(tensor) for tensor in batch.values() if tensor.ndim), 1):
            sizes.append(size)
            yield batch


def _mean_over_examples(means: Sequence[Mapping[str, float]], sizes: list[int]) -> MetricRecord:
    if not sizes:
        raise OptionError("there are no examples in this round. Give at least one batch.")
    sums: dict[str, float] = defaultdict(float)
    for of_batch, size in zip(means, sizes):
        for name, mean in of_batch.items():
            sums[name] += float(mean) * size
    examples = sum(sizes)
    return MetricRecord({EXAMPLES: examples, **{n: total / examples for n, total in sums.items()}})
