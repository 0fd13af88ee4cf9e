"""The log as JSON Lines: a header, and then a row to a line."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tilewright.db.records import decoded
from tilewright.db.rows import BLANKS, Row
from tilewright.db.schema import REVISIONS, TABLES
from tilewright.errors import InputError, suggestion
from tilewright.files import FileKind, open_text

HEADER = "tilewright_log"
EXPORT = FileKind.starting_with("an export", rf'\s*\{{\s*"{HEADER}"\s*:\s*"\d+"\s*\}}')

# Columns that hold JSON stand in a line as JSON, unless that would not give the same text back.
_TIGHT = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
_LOOSE = json.JSONEncoder().encode
_NESTED = dict.fromkeys(("description", "key", "knobs"), _TIGHT)
_NESTED |= dict.fromkeys(("inputs", "layers", "settings", "samples", "evidence"), _LOOSE)
_WANTED = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class _BadLine(Exception):
    """A line of an export is invalid. The message says why."""


def as_lines(rows: Iterable[Row]) -> Iterator[str]:
    yield json.dumps({HEADER: REVISIONS[-1]}) + "\n"
    for table, row in rows:
        fields = {name: _unpacked(name, value) for name, value in row.items() if value is not None}
        yield json.dumps({"table": table.name, **fields}, separators=(",", ":")) + "\n"


def read_lines(path: Path) -> Iterator[Row]:
    """Yields the checked rows of an export.

    Lines may be repeated and in any order, as after joining two exports.
    """
    readers = {table.name: _Reader(table) for table in TABLES}
    ids: set[tuple[str, str]] = set()
    missed: dict[tuple[str, str], int] = {}  # with the first line that refers to each
    number = 0
    try:
        with open_text(path) as file:
            for number, line in enumerate(file, 1):
                if (fields := _fields(line)) is None:
                    continue
                if (reader := readers.get(name := str(fields.pop("table", "")))) is None:
                    raise _BadLine(
                        f"there is no table {name!r}.{suggestion(name.lower(), readers)}"
                    )
                row = reader.row(fields)
                ids.add((name, row.get("id", "")))
                for column, other in reader.links.items():
                    if row[column] is not None and (other, row[column]) not in ids:
                        missed.setdefault((other, row[column]), number)
                yield reader.table, row
        for (other, wanted), first in missed.items():
            if (other, wanted) not in ids:
                number = first
                raise _BadLine(f"it refers to {wanted!r}, which no line of {other!r} has.")
    except _BadLine as problem:
        raise InputError(
            f"{path}, line {number}: {problem} Mend that line, or export the log again."
        ) from None


def _fields(line: str) -> dict[str, Any] | None:
    """Parses one line of an export. Returns None for a header or an empty line."""
    if not (line := line.lstrip("\ufeff").strip()):
        return None
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        raise _BadLine("it marks a merge conflict. Keep both sides and delete the marks.")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise _BadLine(f"it is cut short or not JSON{where}.") from None
    if not isinstance(fields, dict):
        raise _BadLine("it is not a JSON object.")
    if HEADER in fields and fields[HEADER] not in REVISIONS:
        raise InputError(
            f"The export has the format {fields[HEADER]!r}, from a newer Tilewright; "
            f"this one reads up to {REVISIONS[-1]!r}. Upgrade Tilewright."
        )
    return None if HEADER in fields else fields


class _Reader:
    """Checks the fields of a line against one table's columns."""

    def __init__(self, table: sa.Table) -> None:
        self.table = table
        self.links = {key.parent.name: key.column.table.name for key in table.foreign_keys}
        self._types = {column.name: column.type.python_type for column in table.c}
        self._limits = {
            c.name: 2 ** (63 if isinstance(c.type, sa.BigInteger) else 31) for c in table.c
        }
        self._defaults: dict[str, object] = {c.name: None for c in table.c if c.nullable}
        self._defaults.update([BLANKS[table.name]] if table.name in BLANKS else [])

    def row(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        row = dict(self._defaults)
        for name, value in fields.items():
            if name not in self._types:
                raise _BadLine(f"it has the unknown field {name!r}.{suggestion(name, self._types)}")
            if value is not None:
                row[name] = self._checked(name, value)
        if len(row) < len(self._types):
            raise _BadLine(f"it lacks {', '.join(repr(n) for n in self._types if n not in row)}.")
        return row

    def _checked(self, name: str, value: Any) -> object:
        wanted = self._types[name]
        if name in _NESTED and isinstance(value, dict | list):
            return _NESTED[name](value)
        if type(value) is wanted and wanted in (str, bool):
            return value
        # JSON has one kind of number, and other programs write 2 as 2.0, or the other way round.
        number = type(value) in (int, float) and abs(value) < self._limits[name]
        if number and wanted in (int, float) and wanted(value) == value:
            return wanted(value)
        raise _BadLine(f"its {name!r} is {json.dumps(value)[:40]}, and must be {_WANTED[wanted]}.")


def _unpacked(name: str, value: object) -> object:
    if name in _NESTED and isinstance(value, str):
        nested = decoded(value)
        if isinstance(nested, dict | list) and _NESTED[name](nested) == value:
            return nested
    return value
