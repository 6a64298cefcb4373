"""Loads what is to be checked: a model, or an artifact set of either target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path
from onnxgrad.checking._graph import Array, Arrays, Graph
from onnxgrad.errors import FileAccessError, InvalidFileError, OptionError

_MANIFEST = "manifest.json"


@dataclass
class Subject:
    """A model. That of an artifact set is its training model, in the form of target standard."""

    graph: Graph
    state: Arrays = field(default_factory=dict)  # The inputs that the checkpoint holds.
    roles: dict[str, str] = field(default_factory=dict)  # Of the inputs, as in the manifest.
    gradients: dict[str, str] = field(default_factory=dict)  # The output for each variable.
    original_names: dict[str, str] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)  # As in the manifest.
    stop_gradient: list[str] = field(default_factory=list)
    load_eval: Callable[[], Graph] | None = None

    @property
    def data_inputs(self) -> list[str]:
        return [name for name in self.graph.inputs if name not in self.state]

    def unpacked(self) -> "Subject":
        """Packed tokens are not those of the forward model. The eval model has those, and the
        same loss."""
        if "onnxgrad.packs_tokens" not in self.graph.metadata or self.load_eval is None:
            return self
        return replace(self, graph=self.load_eval())


def load(source: onnx.ModelProto | StrPath) -> Subject:
    if isinstance(source, onnx.ModelProto):
        return load_model(source)
    path = as_path("what is compared", source, "an onnx.ModelProto or a path")
    is_set = path.is_dir() or path.name.endswith(_MANIFEST)
    return load_artifacts(path) if is_set else load_model(path)


def load_model(source: onnx.ModelProto | StrPath) -> Subject:
    if isinstance(source, onnx.ModelProto):
        return Subject(Graph(source, Path.cwd(), f"the model {source.graph.name!r}"))
    return Subject(_read_graph(as_path("model", source, "an onnx.ModelProto or a path")))


def load_artifacts(path: Path) -> Subject:
    """`path` is the folder or the manifest."""
    path = _find_manifest(path)
    manifest, folder = _core.read_manifest(path), path.parent

    def read_model(kind: str) -> Graph:
        path = folder / manifest.models[kind].file
        if manifest.target == "standard" or not (converted := _core.convert_to_standard(path, [])):
            return _read_graph(path)
        content, data_folder = converted
        return Graph(onnx.ModelProto.FromString(content), data_folder or folder, repr(str(path)))

    graph, listed = read_model("training"), manifest.models["training"]
    checkpoint = folder / manifest.checkpoint
    state = {p.name: _as_array(p.data) for p in _core.load_checkpoint(checkpoint).parameters}
    stored = [p.name for p in listed.inputs if p.role in ("parameter", "frozen", "statistic")]
    if missing := [name for name in stored if name not in state]:
        raise InvalidFileError(f"{str(checkpoint)!r} lacks {missing[0]!r}; is it of another set?")
    state |= {
        p.name: np.zeros((), np.float32) for p in listed.inputs if p.role == "optimizer_state"
    }
    variables = [entry.name for entry in manifest.trainable]
    variables += [port.of for port in listed.outputs if port.role == "input_gradient"]
    found = _core.assign_roles(
        graph.metadata.get(_core.ROLES_KEY, ""),
        set(stored),
        [(name, _core.Type(0)) for name in graph.inputs],
        [(name, _core.Type(0)) for name in graph.outputs],
    )
    gradients = {p.of: p.name for p in found.outputs if p.role in ("gradient", "input_gradient")}
    needed = [
        manifest.loss.get("output", "loss"),
        *(gradients.get(n, f"{n}_grad") for n in variables),
    ]
    if missing := [name for name in needed if name not in graph.outputs]:
        raise InvalidFileError(
            f"{graph.label} lacks the output {missing[0]!r}; is it of another set?"
        )
    return Subject(
        graph=graph,
        state=state,
        roles={port.name: port.role for port in listed.inputs},
        gradients={name: gradients[name] for name in variables},
        original_names={e.name: e.original_name for e in manifest.trainable if e.original_name},
        loss=manifest.loss,
        stop_gradient=manifest.stop_gradient,
        load_eval=lambda: read_model("eval"),
    )


def _as_array(data: _core.TensorData) -> Array:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(int(data.dtype))
    return np.frombuffer(bytes(data), dtype).reshape(data.dims)


def _find_manifest(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = sorted(path.glob(f"*{_MANIFEST}"))
    if not found:
        raise FileAccessError(
            f"{str(path)!r} holds no {_MANIFEST}; name a folder that generate-artifacts wrote"
        )
    if len(found) > 1:
        names = [manifest.name for manifest in found]
        raise OptionError(f"{str(path)!r} holds several sets; give the path of one of {names}")
    return found[0]


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF or not path.is_file():
            raise InvalidFileError(f"{str(path)!r} is no regular file of less than 2 GiB")
        return path.read_bytes()
    except OSError as error:
        raise FileAccessError(f"cannot read {str(path)!r}: {error.strerror}") from error


def _read_graph(path: Path) -> Graph:
    try:
        model = onnx.ModelProto.FromString(_read(path))
    except DecodeError as error:
        raise InvalidFileError(f"{str(path)!r} is no ONNX model, or is damaged") from error
    if not model.graph.output:
        raise InvalidFileError(f"{str(path)!r} is no ONNX model, or one without outputs")
    return Graph(model, path.absolute().parent, repr(str(path)))
