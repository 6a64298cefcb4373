"""`onnxgrad shapes`: prints each value's shape, and can save the annotated model."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import onnx
from google.protobuf.message import Message

from onnxgrad import _core
from onnxgrad._core import Type
from onnxgrad.errors import OptionError
from onnxgrad.shapes import infer_shapes

M = TypeVar("M", bound=Message)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument(
        "-o", "--output", metavar="OUT", type=Path, help="save the model with shapes"
    )
    parser.add_argument(
        "--auto-merge",
        action="store_true",
        help="assume that differently named dims which meet in a broadcast are equal",
    )
    parser.add_argument(
        "--guess-output-rank",
        action="store_true",
        help="assume that an unknown operator keeps the type and rank of its first input",
    )
    parser.add_argument(
        "--int-max",
        metavar="N",
        type=int,
        default=2**31 - 1,
        help='a Slice bound of N or more means "to the end" (default %(default)s)',
    )
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    model = infer_shapes(flags.model, flags.auto_merge, flags.guess_output_rank, flags.int_max)
    if flags.output is not None:
        _check_destination(model, flags.model, flags.output)
        _save(model, flags.output)
    for index, graph in enumerate(_find_all(model.graph, onnx.GraphProto)):
        if index > 0:
            print(_printable(f"subgraph {graph.name!r}"))
        types = {
            value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)
        }
        names = [value.name for value in graph.input]
        names += [name for node in graph.node for name in node.output if name]
        for name in names:
            print(_printable(f"{name!s}: {_describe(types.get(name, onnx.TypeProto()))}"))


def _find_all(message: Message, kind: type[M]) -> Iterator[M]:
    """Every message of that kind within `message`, outermost first."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        return  # They hold no graph or tensor, and listing a tensor's fields would copy its data.
    for field, content in message.ListFields():
        if field.message_type is not None:
            for child in [content] if isinstance(content, Message) else content:
                yield from _find_all(child, kind)


def _describe(declared: onnx.TypeProto) -> str:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')}<{_describe(getattr(declared, kind).elem_type)}>"
    if kind != "tensor_type":
        return "?" if kind is None else kind.removesuffix("_type")
    tensor = declared.tensor_type
    if not tensor.HasField("shape"):
        return str(Type(tensor.elem_type))
    dims = (
        d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in tensor.shape.dim
    )
    return str(Type(tensor.elem_type, [])).replace("[]", f"[{', '.join(map(str, dims))}]")


def _printable(text: str) -> str:
    """Keeps names from the model from steering the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _check_destination(model: onnx.ModelProto, source: Path, destination: Path) -> None:
    data_files = {
        source.parent / os.fsdecode(entry.value)
        for tensor in _find_all(model, onnx.TensorProto)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    if any(_same_file(destination, path) for path in (source, *data_files)):
        raise OptionError(f"{str(destination)!r} is the input model or its data; choose another -o")
    if data_files and not _same_file(destination.parent, source.parent):
        raise OptionError(
            "the model refers to external data by relative paths, so -o must name a file in its "
            f"folder, {str(source.parent)!r}"
        )


def _same_file(a: Path, b: Path) -> bool:
    return os.path.exists(a) and os.path.exists(b) and a.samefile(b)


def _save(model: onnx.ModelProto, path: Path) -> None:
    """Replaces `path` in one step, so that a failed write leaves what was there."""
    if os.path.exists(path) and not path.is_file():
        raise OptionError(f"{str(path)!r} is no regular file; choose another -o")
    _core.write_file(path, model.SerializeToString())
