"""Keeps prepared pictures and clips, so that each is decoded once and memory stays bounded."""

import hashlib
import io
import math
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_BYTES_IN_MEMORY = 256 << 20


@dataclass(frozen=True, slots=True)
class Shelved:
    digest: bytes
    offset: int = field(compare=False)
    shape: tuple[int, ...] = field(compare=False)
    dtype: np.dtype[Any] = field(compare=False)


class Shelf:
    """Beyond its bound, it is a file without a name on the disk of `output`, which ends with the
    process. The system's folder for such files may lie in memory."""

    def __init__(self, output: Path) -> None:
        output = output.resolve()
        folder = next(path for path in (output, *output.parents) if path.is_dir())
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(folder))
        weakref.finalize(self, self._file.close)

    def put(self, array: NDArray[Any]) -> Shelved:
        offset, content = self._file.seek(0, io.SEEK_END), array.tobytes()
        self._file.write(content)
        return Shelved(hashlib.sha256(content).digest(), offset, array.shape, array.dtype)

    def get(self, item: Shelved) -> NDArray[Any]:
        self._file.seek(item.offset)
        content = self._file.read(math.prod(item.shape) * item.dtype.itemsize)
        return np.frombuffer(content, item.dtype).reshape(item.shape)
