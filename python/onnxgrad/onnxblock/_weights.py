"""Handles the weights of a ModelProto, which may be too large to serialize or still on disk."""

import contextlib
import copy
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import external_data_helper, helper

from onnxgrad._arguments import serialize
from onnxgrad.errors import FileAccessError, LimitError, ModelError

_MOST_ELEMENTS_OF_SHAPES = 1024  # No larger tensor bears on shape inference.


def _without_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that is made without ever touching the weights."""
    graph = {f.name: value for f, value in model.graph.ListFields() if f.name != "initializer"}
    fields: dict[str, Any] = {field.name: value for field, value in model.ListFields()}
    fields["graph"] = onnx.GraphProto(**graph)
    return onnx.ModelProto(**fields)


def without_large_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each large initializer is an input."""
    light = _without_initializers(model)
    inputs = {value.name for value in model.graph.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _MOST_ELEMENTS_OF_SHAPES:
            light.graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(info)
    return light


def _cached_blob(path: Path) -> Path | None:
    """The file behind a link in a Hugging Face cache, which onnx itself would not follow."""
    blob = path.resolve()
    snapshots = blob.parent.with_name("snapshots") if blob.parent.name == "blobs" else None
    return blob if snapshots and path.parent.resolve().is_relative_to(snapshots) else None


def with_data(tensor: onnx.TensorProto, origin: Path | None) -> onnx.TensorProto:
    """The tensor, or a copy that holds what it has in an external file beside `origin`."""
    if not external_data_helper.uses_external_data(tensor):
        return tensor
    if origin is None:
        raise ModelError(
            f"the data of {tensor.name!r} lies in an external file. Load the model with its "
            "external data, or give onnxblock.base its path."
        )
    loaded = copy.deepcopy(tensor)
    folder = origin.absolute().parent
    for entry in loaded.external_data:
        if entry.key == "location" and (blob := _cached_blob(folder / entry.value)):
            folder, entry.value = blob.parent, blob.name
    try:
        external_data_helper.load_external_data_for_tensor(loaded, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise FileAccessError(f"cannot read the data of {tensor.name!r}: {error}") from error
    set_data(loaded, loaded.raw_data)
    return loaded


def set_data(tensor: onnx.TensorProto, data: bytes) -> None:
    """Replaces the tensor's elements, wherever they lay."""
    for kind in ("float", "double", "int32", "int64", "uint64", "external"):
        tensor.ClearField(f"{kind}_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def named_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """All that can be a parameter: initializers and Constant nodes' tensors, in subgraphs too."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from named_tensors(attribute.g)
            elif node.op_type == "Constant" and attribute.HasField("t"):
                yield node.output[0], attribute.t


@contextlib.contextmanager
def serialized(model: onnx.ModelProto, origin: Path | None) -> Iterator[tuple[bytes, Path | None]]:
    """The model's bytes, and the path beside which their external data lies.

    The weights of a model above protobuf's limit go into a temporary file.
    """
    content = None
    with contextlib.suppress(LimitError):
        content = serialize(model)
    if content is not None:
        yield content, origin
        return
    light = _without_initializers(model)
    with tempfile.TemporaryDirectory(prefix="onnxgrad-") as folder:
        with open(Path(folder, "weights"), "wb") as file:
            for weight in model.graph.initializer:
                tensor = with_data(weight, origin)
                if not tensor.HasField("raw_data"):
                    light.graph.initializer.append(tensor)
                    continue
                place = {"location": "weights", "offset": file.tell()}
                place["length"] = file.write(tensor.raw_data)
                light.graph.initializer.add(
                    name=tensor.name,
                    data_type=tensor.data_type,
                    dims=tensor.dims,
                    metadata_props=tensor.metadata_props,
                    data_location=onnx.TensorProto.EXTERNAL,
                    external_data=[{"key": k, "value": str(v)} for k, v in place.items()],
                )
        yield serialize(light), Path(folder, "model.onnx")


def parse_with_data(content: bytes, files: dict[str, bytes]) -> onnx.ModelProto:
    """Parses a model, and fills in its external data from the files' contents."""
    model = onnx.ModelProto.FromString(content)
    for tensor in model.graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            place = {entry.key: entry.value for entry in tensor.external_data}
            start = int(place["offset"])
            set_data(tensor, files[place["location"]][start : start + int(place["length"])])
    return model
