"""What `finetune` needs to know of an ONNX file, without keeping its weights."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxgrad.errors import InvalidFileError

Dims = list[int | str]  # Sizes, or their names.


@dataclass(frozen=True)
class Outline:
    inputs: dict[str, Dims] = field(default_factory=dict)
    outputs: dict[str, Dims] = field(default_factory=dict)
    element_types: dict[str, int] = field(default_factory=dict)  # Of the inputs.
    data_files: frozenset[str] = frozenset()
    kernels: tuple[str, ...] = ()  # The weights of the convolutions that can take adapters.
    weight_count: int = 0  # Roughly.

    @staticmethod
    def of(path: Path) -> "Outline":
        try:
            graph = onnx.load(path, load_external_data=False).graph
        except DecodeError as error:
            raise InvalidFileError(
                f"{str(path)!r} is not an ONNX model. Download it again; a clone needs "
                "`git lfs pull`."
            ) from error
        weights = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        entries = (entry for tensor in weights.values() for entry in tensor.external_data)
        return Outline(
            {value.name: _dims_of(value) for value in inputs},
            {value.name: _dims_of(value) for value in graph.output},
            {value.name: value.type.tensor_type.elem_type for value in inputs},
            frozenset(entry.value for entry in entries if entry.key == "location"),
            tuple(n.input[1] for n in graph.node if _is_plain_conv(n) and n.input[1] in weights),
            sum(map(_weight_count, weights.values())),
        )


def _dims_of(value: onnx.ValueInfoProto) -> Dims:
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _is_plain_conv(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" and all(a.name != "group" or a.i == 1 for a in node.attribute)


def _weight_count(tensor: onnx.TensorProto) -> int:
    """A byte of a quantized matrix may hold two."""
    return math.prod(tensor.dims) * (2 if tensor.data_type == onnx.TensorProto.UINT8 else 1)
