"""The tensors of a set of artifacts that travel between the server and its clients."""

import functools
import hashlib
from pathlib import Path

import numpy as np
import onnx
from flwr.app import Array, ArrayRecord

from onnxgrad._arguments import StrPath, as_path
from onnxgrad.api import CheckpointState
from onnxgrad.errors import ModelError
from onnxgrad.manifest import read_manifest

# Keys in Flower's records. The first three are its strategies' defaults.
ARRAYS, CONFIG, EXAMPLES, ORIGIN = "arrays", "config", "num-examples", "onnxgrad-origin"


class Weights:
    """The trainable tensors and the running statistics, by name."""

    def __init__(self, artifacts: StrPath) -> None:
        self._folder = as_path("artifacts", artifacts)
        self._manifest = manifest = read_manifest(self._folder / "manifest.json")
        self.statistics = [entry.name for entry in manifest.statistics]
        self.names = [entry.name for entry in manifest.trainable + manifest.statistics]
        self.state = CheckpointState.load_checkpoint(self._folder / manifest.checkpoint)

    def model(self, kind: str) -> Path:
        if kind not in self._manifest.models:
            raise ModelError(
                f"{str(self._folder)!r} has no {kind} model. "
                "Generate it with --loss and --optimizer."
            )
        return self._folder / self._manifest.models[kind].file

    @property
    def origin(self) -> str:
        """Differs between sets with other frozen weights or another LoRA scale."""
        return hashlib.sha256(self.state._origin.encode()).hexdigest()[:16]

    def check_takes_noise(self) -> None:
        if self.statistics:
            raise ModelError(
                "noise would make the running variances negative. Export the model in eval mode, "
                "so that its BatchNorm layers keep their statistics."
            )

    @functools.cached_property
    def _variances(self) -> set[str]:
        """The running statistics that the eval model's BatchNormalization nodes divide by."""
        if not self.statistics:
            return set()
        nodes = onnx.load(self.model("eval"), load_external_data=False).graph.node
        uncast = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Cast"}
        read = [node.input[4] for node in nodes if node.op_type == "BatchNormalization"]
        return {uncast.get(name, name) for name in read} & set(self.statistics)

    def arrays(self) -> ArrayRecord:
        """At least float32: Flower averages in the type that it gets, and has no bfloat16."""
        tensors = {name: self.state.parameters[name].data for name in self.names}
        return ArrayRecord(
            {
                name: Array(tensor.astype(np.float32) if tensor.itemsize < 4 else tensor)
                for name, tensor in tensors.items()
            }
        )

    def fault_of(self, arrays: ArrayRecord) -> str | None:
        """Why they cannot be loaded."""
        if missing := [name for name in self.names if name not in arrays]:
            return f"{missing[0]!r} is missing"
        if strays := sorted(arrays.keys() - set(self.names)):
            return f"{strays[0]!r} is no tensor that trains"
        for name in self.names:
            own = self.state.parameters[name].data
            try:
                other = arrays[name].numpy()
            except (TypeError, ValueError, EOFError, MemoryError) as error:
                return f"{name!r} cannot be read: {error}"
            if other.shape != own.shape or other.dtype.kind != "f":
                return f"{name!r} is {other.dtype}{list(other.shape)}, not float{list(own.shape)}"
            with np.errstate(over="ignore"):
                if not np.isfinite(other.astype(own.dtype, copy=False)).all():
                    return f"{name!r} holds a NaN or an infinity"
            if name in self._variances and (other < 0).any():
                return f"{name!r} is a running variance, but negative, as noise can make it"
        return None

    def load(self, arrays: ArrayRecord, advice: str) -> None:
        if fault := self.fault_of(arrays):
            raise ModelError(f"the arrays do not fit {str(self._folder)!r}: {fault}. {advice}")
        for name in self.names:
            self.state.parameters[name] = arrays[name].numpy()
