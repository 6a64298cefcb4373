"""What --data names: a table, a folder of clips with their table, or folders of pictures."""

import fnmatch
import functools
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

from onnxgrad.finetuning.tables import Record, T, Table

# These tell where a line came from. Any other key may hold what the user wants learnt.
_BOOKKEEPING = ["id", "*_id", "uuid", "idx", "index", "source", "url", "meta", "metadata"]
_BOOKKEEPING += ["timestamp", "created_at", "license", "dataset", "split", "parallel_tool_calls"]
_METADATA = ("metadata.csv", "metadata.jsonl")


class Data:
    def __init__(
        self, path: Path, known_columns: Collection[str] = (), ignored_keys: Collection[str] = ()
    ) -> None:
        self._known_columns, self._ignored_keys = known_columns, ignored_keys
        self.path = self._table_path = path
        self.form: Literal["table", "listed files", "folders"] = "table"
        if path.name.lower() in _METADATA and "file_name" in self.columns:
            self.path, self.form = path.parent, "listed files"
        elif path.is_dir():
            listings = [entry for entry in entries_of(path) if entry.name.lower() in _METADATA]
            self._table_path = listings[0] if listings else path
            self.form = "listed files" if listings else "folders"

    @functools.cached_property
    def table(self) -> Table:
        return Table(self._table_path, self._known_columns)

    @functools.cached_property
    def columns(self) -> list[str]:
        found = [] if self.form == "folders" else self.table.columns()
        return [name for name in found if name not in self._ignored_keys]

    def convert(self, read: Collection[str], convert: Callable[[Record], T]) -> list[T]:
        """`convert` reads those columns of each record, and raises ValueError to refuse it."""
        results = self.table.convert(lambda record, _: convert(record))
        if unread := [
            name for name in self.columns if name not in read and not is_bookkeeping(name)
        ]:
            listed = ", ".join(map(repr, unread))
            warnings.warn(f"the model does not see {listed} of {self.table.label}.", stacklevel=1)
        return results

    def describe(self) -> str:
        if self.form == "folders":
            folders = sum(entry.is_dir() for entry in entries_of(self.path))
            return f"a folder with {folders or 'no'} folders in it, and no metadata.csv"
        columns = ", ".join(map(repr, self.columns[:12])) or "no columns that can be read"
        if self.form == "table":
            return f"a table with {columns}"
        return f"a folder whose {self._table_path.name} has {columns}"


def entries_of(folder: Path) -> list[Path]:
    """Without what operating systems and editors leave there."""
    return sorted(e for e in folder.iterdir() if not e.name.startswith((".", "__MACOSX", "@eaDir")))


def is_bookkeeping(key: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in _BOOKKEEPING)


def text_in(record: Record, key: str) -> str:
    value: Any = record.get(key)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError(f"its {key!r} is missing or empty. Fill it in, or leave the line out")
    if not isinstance(value, str):
        raise ValueError(f"its {key!r} must be text, but is a {type(value).__name__}")
    return value
