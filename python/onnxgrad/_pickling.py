"""Lets a Report leave its process, as the result of a worker in a pool does."""

import copyreg
from types import SimpleNamespace
from typing import Any

from onnxgrad import _core


class Snapshot(SimpleNamespace):
    """The fields and the text of a Report, or of one of its parts."""

    def __str__(self) -> str:
        return str(self._text)


def _reduce(native: Any) -> tuple[Any, ...]:
    kind = type(native)
    names = [name for name in dir(kind) if isinstance(getattr(kind, name), property)]
    return Snapshot, (), {name: getattr(native, name) for name in names} | {"_text": str(native)}


def register() -> None:
    for kind in (_core.Report, _core.Report.Entry, _core.Report.File, _core.Type, _core.Dim):
        copyreg.pickle(kind, _reduce)
