"""The server's part: it keeps bad updates from a strategy, and each round's result in a file."""

import logging
from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from onnxgrad._arguments import StrPath, as_path
from onnxgrad.api import CheckpointState
from onnxgrad.errors import ModelError
from onnxgrad.flower._strategy_state import StrategyState
from onnxgrad.flower._weights import ARRAYS, EXAMPLES, ORIGIN, Weights

_ROUNDS, _STRATEGY = "federated_rounds", "federated_strategy"  # Properties of the checkpoint.
_log = logging.getLogger("flwr")  # `flwr run --stream` shows this one.


class CheckpointedStrategy(Strategy):
    """Wraps any of Flower's strategies, and goes on from `checkpoint` if that exists.

    The strategy's own state and the privacy that it has spent go on too. The wrapped strategy and
    the clients see the rounds numbered across restarts. A round without a usable update does not
    count.
    """

    def __init__(self, strategy: Strategy, artifacts: StrPath, checkpoint: StrPath) -> None:
        self.strategy = strategy
        self.rounds_done = 0
        self._weights = Weights(artifacts)
        self._path = as_path("checkpoint", checkpoint)
        self._state = StrategyState(strategy, self._path)
        if any(hasattr(layer, "noise_multiplier") for layer in self._state.layers):
            self._weights.check_takes_noise()
        if self._path.exists():
            self._resume()
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def arrays(self) -> ArrayRecord:
        """The latest global tensors, to start from."""
        return self._weights.arrays()

    def summary(self) -> None:
        _log.info("\t├──> Checkpoint: %s, after %d rounds", self._path, self.rounds_done)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config[ORIGIN] = self._weights.origin
        return self.strategy.configure_train(self.rounds_done + 1, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        usable = self._usable(replies, is_update=True)
        updates = [reply.content.array_records[ARRAYS] for reply in usable if not reply.has_error()]
        statistics = {
            n: [update[n].numpy() for update in updates] for n in self._weights.statistics
        }
        arrays, metrics = self.strategy.aggregate_train(self.rounds_done + 1, usable)
        if arrays is None:
            _log.warning(
                "Round %d brought no usable update, and does not count", self.rounds_done + 1
            )
            return None, metrics
        # A server's optimizer overshoots what was measured, and a variance may fall below 0.
        for name, measured in statistics.items():
            bounds = np.min(measured, axis=0), np.max(measured, axis=0)
            arrays[name] = Array(np.clip(arrays[name].numpy(), *bounds))
        self._weights.load(arrays, "The strategy made them, so lower its learning rate or noise.")
        self.rounds_done += 1
        self._weights.state.properties[_ROUNDS] = self.rounds_done
        self._weights.state.properties[_STRATEGY] = self._state.save(self.rounds_done)
        CheckpointState.save_checkpoint(self._weights.state, self._path)
        self._state.discard(self.rounds_done - 1)
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config[ORIGIN] = self._weights.origin
        return self.strategy.configure_evaluate(self.rounds_done, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(self.rounds_done, self._usable(replies, False))

    def _resume(self) -> None:
        saved, weights = CheckpointState.load_checkpoint(self._path), self._weights
        advice = "Name another file to start afresh."
        if _ROUNDS not in saved.properties:
            raise ModelError(f"{str(self._path)!r} is no checkpoint of a federation. {advice}")
        if saved._origin != weights.state._origin or weights.state.load_from(saved).left:
            raise ModelError(f"{str(self._path)!r} belongs to other artifacts. {advice}")
        self.rounds_done = int(saved.properties[_ROUNDS])
        state = str(saved.properties[_STRATEGY]) if _STRATEGY in saved.properties else None
        self._state.restore(state, self.rounds_done)

    def _usable(self, replies: Iterable[Message], is_update: bool) -> list[Message]:
        """Strategies pair tensors by their places, and stop at metrics that some replies lack."""
        usable = [reply for reply in replies if self._accepts(reply, is_update)]
        contents = [reply.content for reply in usable if not reply.has_error()]
        measured = [set(content.metric_records["metrics"]) for content in contents]
        for content, names in zip(contents, measured):
            for name in names - set.intersection(*measured):
                del content.metric_records["metrics"][name]
            if is_update:
                arrays = content.array_records[ARRAYS]
                content[ARRAYS] = ArrayRecord({name: arrays[name] for name in self._weights.names})
        return usable

    def _accepts(self, reply: Message, is_update: bool) -> bool:
        """The strategy reports the replies that are errors."""
        fault = None if reply.has_error() else self._fault_of(reply.content, is_update)
        if fault:
            _log.warning("Refused the reply of node %d: %s", reply.metadata.src_node_id, fault)
        return not fault

    def _fault_of(self, content: RecordDict, is_update: bool) -> str | None:
        if is_update and list(content.array_records) != [ARRAYS]:
            return f"it needs one ArrayRecord, named {ARRAYS!r}"
        if is_update and (fault := self._weights.fault_of(content.array_records[ARRAYS])):
            return fault
        if list(content.metric_records) != ["metrics"]:
            return "it needs one MetricRecord, named 'metrics'"
        examples = content.metric_records["metrics"].get(EXAMPLES)
        if not isinstance(examples, int | float) or not 0 < examples < np.inf:
            return f"{EXAMPLES!r} is {examples}, not a positive number"
        if not np.isfinite(content.metric_records["metrics"].get("train_loss", 0)).all():
            return "its 'train_loss' is not finite"
        return None
