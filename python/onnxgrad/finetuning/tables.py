"""Reads JSON Lines, a JSON array or CSV as records, within stated limits."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from onnxgrad.errors import Error, FileAccessError, InvalidFileError, LimitError

Record = dict[str, Any]
T = TypeVar("T")

# The tokenizer needs some 200 bytes for each byte of a line, and all tokens stay in memory.
MOST_LINE_BYTES = 1 << 20
MOST_FILE_BYTES = 128 << 20
MOST_LINES = 1_000_000
_MOST_FAULTS = 10
_MOST_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_SPACE = re.compile(r"\s*")


class Table:
    """A file whose name ends in .csv or .tsv is CSV. `known_columns` help to find its header."""

    def __init__(self, path: Path, known_columns: Collection[str] = ()) -> None:
        self.label, self._known = repr(str(path)), known_columns
        self._content = _read_within_limit(path)
        self.is_csv = path.suffix.lower() in (".csv", ".tsv")
        self._is_array = bool(re.match(rb"(\xef\xbb\xbf)?\s*\[", self._content))
        if self.is_csv or not self._is_array:
            for number, line in enumerate(self._content.splitlines(), 1):
                self._check_size(number, len(line))

    def columns(self) -> list[str]:
        """Those of the first record. Empty if that is at fault, which `convert` then tells."""
        if self.is_csv:
            return [name for name in self._header()[2] if name]
        _, first = next(self._records(), (0, None))
        return list(first) if isinstance(first, dict) else []

    def first_fault(self) -> str | None:
        """Why the first record cannot be read, if that is so."""
        number, first = next(self._records(), (0, None))
        return self._fault(number, first) if isinstance(first, Exception) else None

    def convert(self, convert: Callable[[Record, int], T]) -> list[T]:
        """`convert` gets each record and its line's number, and raises ValueError to refuse it."""
        results, faults = [], []
        for number, record in self._records():
            try:
                if isinstance(record, Exception):
                    raise record
                if not isinstance(record, dict):
                    raise ValueError("no JSON object. Give each example as one")
                results.append(convert(record, number))
            except Error:
                raise
            except (ValueError, RecursionError) as error:
                faults.append(self._fault(number, error))
                if len(faults) == _MOST_FAULTS:
                    break
        if faults:
            raise InvalidFileError("\n".join(faults))
        if not results:
            raise InvalidFileError(f"{self.label} is empty. It needs at least one example.")
        return results

    def _records(self) -> Iterator[tuple[int, Any]]:
        """Each with its line's number. A record that cannot be read is its exception."""
        if self.is_csv:
            return self._rows()
        return self._elements() if self._is_array else self._lines()

    def _lines(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(self._content.splitlines(), 1):
            try:
                # Where files were joined, any line may start with a byte-order mark.
                if text := line.decode("utf-8-sig").strip():
                    yield number, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                yield number, error

    def _elements(self) -> Iterator[tuple[int, Any]]:
        text = self._text()
        number, counted = 1, 0

        def after_space(position: int) -> int:
            return position + len((_SPACE.match(text, position) or [""])[0])

        start = after_space(text.index("[") + 1)
        while not text.startswith("]", start):
            number, counted = number + text.count("\n", counted, start), start
            try:
                element, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                yield getattr(error, "lineno", number), error
                return
            self._check_size(number, end - start)
            yield number, element
            start = after_space(end)
            if text.startswith(",", start):
                start = after_space(start + 1)
        if text[start + 1 :].strip():
            yield text.count("\n", 0, start) + 1, ValueError("more follows the end of the array")

    def _rows(self) -> Iterator[tuple[int, Any]]:
        skipped, delimiter, header = self._header()
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InvalidFileError(f"{self.label} has the column {twice[0]!r} twice. Rename one.")
        reader = self._reader(delimiter, strict=True)
        last_line = 0
        try:
            for index, row in enumerate(reader):
                number, last_line = last_line + 1, reader.line_num
                if index > skipped and "".join(row).strip() and _names(row) != header:
                    yield number, _as_record(header, row)
        except csv.Error as error:
            yield last_line + 1, ValueError(f'no CSV ({error}). Within quotes, write " as ""')

    def _header(self) -> tuple[int, str, list[str]]:
        """How many rows stand above it, the delimiter, and the columns' names."""
        candidates = [
            (index, delimiter, _names(row))
            for delimiter in _DELIMITERS
            for index, row in enumerate(itertools.islice(self._reader(delimiter), _MOST_TITLE_ROWS))
            if "".join(row).strip()
        ]

        def fitness(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
            index, _, names = candidate
            return len(set(names).intersection(self._known)), -index, len(names)

        return max(candidates, key=fitness, default=(0, ",", []))

    def _reader(self, delimiter: str, strict: bool = False) -> Any:
        csv.field_size_limit(MOST_FILE_BYTES)
        return csv.reader(io.StringIO(self._text(), None), delimiter=delimiter, strict=strict)

    def _text(self) -> str:
        try:
            return self._content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            number = self._content.count(b"\n", 0, error.start) + 1
            raise InvalidFileError(self._fault(number, error)) from error

    def _fault(self, number: int, error: Exception) -> str:
        return f"{self.label}, line {number}: {_reason(error)}."

    def _check_size(self, number: int, size: int) -> None:
        if size > MOST_LINE_BYTES:
            raise LimitError(
                f"{self.label}, line {number}: it has {size:,} bytes, and the limit is "
                f"{MOST_LINE_BYTES >> 20} MiB. Split it into several examples."
            )


def _read_within_limit(path: Path) -> bytes:
    label = repr(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise FileAccessError(f"cannot read {label}: {error.strerror}") from error
    if len(content) > MOST_FILE_BYTES or max(map(content.count, b"\r\n")) > MOST_LINES:
        raise LimitError(
            f"{label} passes the limit of {MOST_FILE_BYTES >> 20} MiB and {MOST_LINES:,} lines. "
            "Tune on a part of it, and then tune the result on the next."
        )
    if content.startswith((b"PK\x03\x04", b"PAR1")):
        raise InvalidFileError(f"{label} is a workbook, an archive or Parquet. Save it as CSV.")
    return content


def _names(row: list[str]) -> list[str]:
    return ["_".join(cell.strip('\ufeff" ').lower().split()) for cell in row]


def _as_record(header: list[str], row: list[str]) -> Record | ValueError:
    cells = list(itertools.zip_longest(header, row, fillvalue=""))
    # A first column without a name is an index, as pandas writes it.
    if any(cell.strip() and not name for name, cell in cells[1:]):
        return ValueError("a cell has no column. If a text holds the delimiter, put it in quotes")
    return {name: cell for name, cell in cells if name and cell}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    """JSON's parser would keep only the last value of a key."""
    fields: Record = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"an object has the key {key!r} twice. Give each value its own object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return 'no UTF-8. Save the file in that encoding; a spreadsheet calls it "CSV UTF-8"'
    if isinstance(error, json.JSONDecodeError):
        return (
            f"no JSON at column {error.colno} ({error.msg}). Put one whole object on each line, or "
            "all into one array; the name of a CSV file must end in .csv"
        )
    return str(error)
