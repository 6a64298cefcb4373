"""What a strategy learns over the rounds, such as FedAdam's moments or the privacy that is spent.

Flower's strategies have no interface for that, so their attributes are read: arrays, numbers that
have changed, and the ledger of a privacy accountant.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp.strategy import Strategy
from flwr.supercore.privacy_accounting import GaussianPrivacyEvent
from numpy.typing import NDArray

from onnxgrad.errors import ModelError

_GLOBAL_TENSORS = "current_arrays"  # Each round hands these to the strategy anew.


class StrategyState:
    """The arrays lie in a file beside the checkpoint, which is named after the round.

    The checkpoint is written second and holds the rest, so both always belong to one round.
    """

    def __init__(self, strategy: Strategy, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self.layers: list[Any] = [strategy]  # From the outermost wrapper inwards.
        while isinstance(inner := getattr(self.layers[-1], "strategy", None), Strategy):
            self.layers.append(inner)
        self._configured = [dict(vars(layer)) for layer in self.layers]
        accounted = (layer for layer in self.layers if getattr(layer, "accountant", None))
        self._private: Any = next(accounted, None)

    def save(self, rounds: int) -> str:
        """Writes the arrays, and returns the text for the checkpoint."""
        arrays: list[NDArray[Any]] = []
        learnt = {
            type(layer).__name__: {
                name: _stored(value, arrays)
                for name, value in vars(layer).items()
                if name != _GLOBAL_TENSORS and _is_learnt(value, configured.get(name))
            }
            for layer, configured in zip(self.layers, self._configured)
        }
        if arrays:
            with self._arrays_file(rounds).open("wb") as file:
                np.savez(file, *arrays)
                file.flush()
                os.fsync(file.fileno())
        ledger = self._private.accountant.state_dict() if self._private else None
        return json.dumps({"learnt": learnt, "privacy": ledger})

    def discard(self, rounds: int) -> None:
        self._arrays_file(rounds).unlink(missing_ok=True)

    def restore(self, text: str | None, rounds: int) -> None:
        """`text` is None for a checkpoint of a release that stored no such state."""
        saved = json.loads(text) if text else {"learnt": {}}
        if self._private:
            self._restore_budget(saved, rounds)
        for layer in self.layers:
            for name, stored in saved["learnt"].get(type(layer).__name__, {}).items():
                setattr(layer, name, self._restored(stored, rounds))

    def _restore_budget(self, saved: dict[str, Any], rounds: int) -> None:
        accountant = self._private.accountant
        if "privacy" not in saved:  # Its rounds are charged at the present noise.
            event = GaussianPrivacyEvent(
                self._private.noise_multiplier,
                self._private.num_sampled_clients,
                accountant.config.population_size,
            )
            if rounds > accountant.num_releases:
                accountant.compose(event, rounds - accountant.num_releases)
            return
        if (ledger := saved["privacy"]) is None:
            raise ModelError(
                f"{str(self._checkpoint)!r} holds rounds without privacy accounting, so no epsilon "
                "holds for it. Name another file to start afresh."
            )
        if accountant.num_releases > rounds:  # The caller has restored a ledger that covers more.
            return
        if "config" in ledger:  # The limit may be raised; what is spent stays.
            ledger["config"]["max_epsilon"] = accountant.config.max_epsilon
        try:
            accountant.load_state_dict(ledger)
        except ValueError as error:
            raise ModelError(
                f"the privacy that {str(self._checkpoint)!r} has spent cannot be restored: {error} "
                f"Its configuration was {ledger.get('config')}. Give the accountant that one."
            ) from error

    def _restored(self, stored: Any, rounds: int) -> Any:
        if not isinstance(stored, dict):
            return stored
        if not (path := self._arrays_file(rounds)).exists():
            raise ModelError(
                f"the strategy's state {str(path)!r} is missing. Keep it beside the checkpoint."
            )
        with np.load(path) as file:
            arrays = [file[f"arr_{place}"] for place in stored["places"]]
        if stored["kind"] == "dict":
            return dict(zip(stored["keys"], arrays))
        return arrays if stored["kind"] == "list" else arrays[0]

    def _arrays_file(self, rounds: int) -> Path:
        return self._checkpoint.with_name(f"{self._checkpoint.name}.strategy-{rounds}.npz")


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value]


def _is_learnt(value: Any, configured: Any) -> bool:
    """A number that stays as configured is a setting, which a restart may change."""
    if isinstance(value, int | float | np.number):
        return bool(value != configured)
    parts = _parts(value)
    return bool(parts) and all(isinstance(part, np.ndarray | np.number) for part in parts)


def _stored(value: Any, arrays: list[NDArray[Any]]) -> Any:
    if isinstance(value, int | float | np.number):
        return np.asarray(value).item()
    first = len(arrays)
    arrays += _parts(value)
    places = list(range(first, len(arrays)))
    if isinstance(value, dict):
        return {"kind": "dict", "keys": list(value), "places": places}
    return {"kind": "list" if isinstance(value, list) else "array", "places": places}
