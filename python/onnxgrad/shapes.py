"""Symbolic shape inference."""

from pathlib import Path

import onnx

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_model, assign
from onnxgrad.errors import FileAccessError, InvalidFileError


def infer_shapes(
    model: onnx.ModelProto | StrPath,
    auto_merge: bool = False,
    guess_output_rank: bool = False,
    int_max: int = 2**31 - 1,
) -> onnx.ModelProto:
    """Returns a copy of the model with a value_info for each value, in subgraphs too.

    External data is not loaded: the copy refers to the same files as the original.

    Args:
        model: A ModelProto, or the path of a model.
        auto_merge: Assume that differently named dims which meet in a broadcast are equal.
        guess_output_rank: Assume that an unknown operator's outputs have the type and rank of its
            first input.
        int_max: A Slice bound of this size or more means "to the end".
    """
    options = _core.ShapeOptions()
    assign(options, auto_merge=auto_merge, guess_output_rank=guess_output_rank, int_max=int_max)
    source = as_model(model)
    if isinstance(source, Path):
        assign(options, data_directory=source.absolute().parent)
        source = _read(source)
    return onnx.ModelProto.FromString(_core.infer_shapes(source, options))


def _read(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InvalidFileError(f"{str(path)!r} is no regular file; name the .onnx file")
        if size > onnx.checker.MAXIMUM_PROTOBUF:
            raise InvalidFileError(f"{str(path)!r} is too large for an ONNX model; is it the data?")
        return path.read_bytes()
    except OSError as error:
        raise FileAccessError(f"cannot read {str(path)!r}: {error.strerror}") from error
