"""Reads the inputs that the user gives, and makes up plausible values for the rest."""

import ast
import operator
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxgrad._arguments import StrPath, as_path, wrong_type
from onnxgrad.checking._graph import FLOAT_TYPES, Array, Arrays, Graph, attributes_of, reads
from onnxgrad.checking._subject import Subject
from onnxgrad.errors import FileAccessError, InvalidFileError, OptionError, UnknownNameError

Inputs = Mapping[str, Array] | StrPath | None

_BATCH_SIZE = 2
_LENGTH = 7
_IMAGE_SIZE = 32  # Survives the five halvings of a common backbone.

_KEEPS_ELEMENTS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def make_generator(seed: int) -> np.random.Generator:
    if not isinstance(seed, int) or seed < 0:
        raise OptionError(f"the seed must be an integer of 0 or more, not {seed!r}")
    return np.random.default_rng(seed)


def read_inputs(inputs: Inputs) -> Arrays:
    if inputs is None or isinstance(inputs, Mapping):
        return {name: np.asarray(array) for name, array in (inputs or {}).items()}
    path = as_path("inputs", inputs, "a mapping of arrays, or the path of an .npz file")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise FileAccessError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidFileError(
            f"{str(path)!r} holds no named arrays ({error}); write it with numpy.savez"
        ) from error


def check_names(given: Arrays, dim: Mapping[str, int], subjects: Iterable[Subject]) -> None:
    """Refuses inputs and dims that none of the subjects has."""
    if not isinstance(dim, Mapping):
        raise wrong_type("dim", 'a mapping such as {"batch": 8}', dim)
    values = [value for subject in subjects for value in subject.graph.inputs.values()]
    data = sorted({name for subject in subjects for name in subject.data_inputs})
    symbols = sorted({d for value in values for d in _dims(value) if isinstance(d, str)})
    if unknown := sorted(given.keys() - {value.name for value in values}):
        raise UnknownNameError(f"--inputs: there is no input {unknown[0]!r}; there are {data}")
    for name, size in dim.items():
        if name not in symbols:
            raise UnknownNameError(f"--dim: no input has a dimension {name!r}; they have {symbols}")
        if not isinstance(size, int) or size < 0:
            raise OptionError(f"--dim: the size of {name!r} must be 0 or more, not {size!r}")


def make_feeds(
    subject: Subject, given: Arrays, dim: Mapping[str, int], rng: np.random.Generator
) -> Arrays:
    """A value for every input: given, else from the checkpoint, else made up."""
    graph, sizes, feeds = subject.graph, dict(dim), dict(subject.state)
    for name in given.keys() & graph.inputs.keys():
        feeds[name] = _conform(given[name], graph.inputs[name])
        for declared, size in zip(_dims(graph.inputs[name]), feeds[name].shape):
            if isinstance(declared, str):
                sizes[declared] = size
    for name, value in graph.inputs.items():
        if name in feeds:
            continue
        made = _make_loss_target(subject, value, feeds, rng)
        feeds[name] = _make(graph, value, _shape(value, sizes), rng) if made is None else made
    return feeds


def sizes_fixed_by(subject: Subject, other: Subject) -> dict[str, int]:
    """The symbolic dims of `subject` for which the same input of `other` has a number."""
    return {
        dim: size
        for name in subject.data_inputs
        if name in other.graph.inputs
        for dim, size in zip(_dims(subject.graph.inputs[name]), _dims(other.graph.inputs[name]))
        if isinstance(dim, str) and isinstance(size, int)
    }


def _dims(value: onnx.ValueInfoProto) -> list[int | str | None]:
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in value.type.tensor_type.shape.dim
    ]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    element = value.type.tensor_type.elem_type
    if not element:
        raise OptionError(f"the input {value.name!r} is no tensor, and only tensors can be fed")
    return helper.tensor_dtype_to_np_dtype(element)


def _conform(array: Array, value: onnx.ValueInfoProto) -> Array:
    dtype, dims = _dtype(value), _dims(value)
    fits = not value.type.tensor_type.HasField("shape") or (
        len(dims) == array.ndim
        and all(d == size for d, size in zip(dims, array.shape) if isinstance(d, int))
    )
    if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise OptionError(
            f"--inputs: {value.name!r} must be {dtype}{dims}, not {array.dtype}{list(array.shape)}"
        )
    return array.astype(dtype)


def _shape(value: onnx.ValueInfoProto, sizes: dict[str, int]) -> list[int]:
    if _dtype(value).kind not in "fiub" or not value.type.tensor_type.HasField("shape"):
        raise OptionError(
            f"cannot make up the input {value.name!r}, for want of a shape or a plain number type; "
            "give it with --inputs"
        )
    dims, shape = _dims(value), []
    for axis, dim in enumerate(dims):
        is_spatial = axis >= 2 and len(dims) >= 4
        default = _BATCH_SIZE if axis == 0 else _IMAGE_SIZE if is_spatial else _LENGTH
        if isinstance(dim, str) and dim not in sizes:
            try:
                sizes[dim] = max(_evaluate(ast.parse(dim, mode="eval").body, sizes, default), 0)
            except (SyntaxError, ValueError, ZeroDivisionError):
                sizes[dim] = default
        shape.append(sizes[dim] if isinstance(dim, str) else default if dim is None else dim)
    return shape


def _evaluate(term: ast.expr, sizes: dict[str, int], default: int) -> int:
    """The size of a dim such as "past + length". Symbols that are new get the default."""
    match term:
        case ast.Name(id=symbol):
            return sizes.setdefault(symbol, default)
        case ast.Constant(value=int(number)):
            return number
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            operands = (_evaluate(side, sizes, default) for side in (left, right))
            return _ARITHMETIC[type(op)](*operands)
    raise ValueError("no arithmetic")


def _make(
    graph: Graph, value: onnx.ValueInfoProto, shape: list[int], rng: np.random.Generator
) -> Array:
    dtype, name = _dtype(value), value.name.lower()
    if "mask" in name:
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return np.asarray(rng.normal(size=shape), dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    limit = 256 if dtype == np.uint8 else 2
    return np.asarray(rng.integers(_table_size(graph, value.name) or limit, size=shape), dtype)


def _table_size(graph: Graph, name: str) -> int | None:
    """The number of rows of the smallest table in which the input is looked up."""
    aliases, sizes = {name}, []
    for node in graph.nodes(graph.outputs):
        if node.op_type in _KEEPS_ELEMENTS and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif node.op_type == "Gather" and node.input[1] in aliases:
            table, axis = node.input[0], attributes_of(node).get("axis", 0)
            if table in graph.constants:
                sizes += graph.constants[table].dims[axis:][:1]
            elif table in graph.inputs:
                sizes += [d for d in _dims(graph.inputs[table])[axis:][:1] if isinstance(d, int)]
    return min(sizes, default=None)


def _make_loss_target(
    subject: Subject, value: onnx.ValueInfoProto, feeds: Arrays, rng: np.random.Generator
) -> Array | None:
    """Labels or a target to fit the prediction, whose size may show only when the model runs."""
    graph, loss = subject.graph, subject.loss
    if "reduction" not in loss or subject.roles.get(value.name) != "loss_input":
        return None
    # The nodes of a built-in loss are named "loss/...", and the prediction is what enters them.
    of_model = {name for name, node in graph.producers.items() if not node.name.startswith("loss/")}
    entering = {
        name
        for node in graph.nodes([loss["output"]], stop_at=of_model)
        for name in reads(node)
        if name in of_model and graph.types.get(name) in FLOAT_TYPES
    }
    if len(entering) != 1 or value.name in graph.sources(entering):
        return None
    (prediction,) = graph.runner(entering)(feeds).values()
    shape = list(prediction.shape)
    classes = shape.pop(loss["class_axis"]) if "class_axis" in loss else None
    if len(shape) != len(_dims(value)):
        return None
    if classes:
        return np.asarray(rng.integers(classes, size=shape), _dtype(value))
    draw = rng.uniform if loss["type"] == "bce-with-logits" else rng.normal
    return np.asarray(draw(size=shape), _dtype(value))
