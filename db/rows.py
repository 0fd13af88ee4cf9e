"""Adds rows to a log, unless it has them. Ids never collide, so that is all a merge needs."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tilewright.db.schema import TABLES

Row = tuple[sa.Table, Mapping[str, Any]]

AT_ONCE = 2000
# Columns that `export --best` leaves blank, or that an older log lacks. A fuller row fills them in.
BLANKS = {
    "model_tasks": ("layers", None),
    "trials": ("samples", "[]"),
    "verdicts": ("evidence", "{}"),
    "choices": ("evidence", "{}"),
}


def add_rows(connection: sa.Connection, rows: Iterable[Row]) -> None:
    """Inserts rows in batches, skipping those that the log has.

    No row may come long before one that it refers to, where the database checks that.
    """
    waiting: dict[sa.Table, list[Mapping[str, Any]]] = {table: [] for table in TABLES}

    def flush() -> None:
        for table, own in waiting.items():
            if own:
                connection.execute(_insertion(table, connection.dialect.name), own)
                own.clear()

    for count, (table, row) in enumerate(rows, 1):
        waiting[table].append({name: _storable(value) for name, value in row.items()})
        if count % AT_ONCE == 0:
            flush()
    flush()


@functools.cache
def _insertion(table: sa.Table, dialect: str) -> sa.Executable:
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    if table.name not in BLANKS:
        return insert.on_conflict_do_nothing()
    name, blank = BLANKS[table.name]
    old, new = table.c[name], insert.excluded[name]
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={name: new},
        where=(old == blank) & (new != blank),
    )


def _storable(value: object) -> object:
    """The value with any characters that a database would refuse replaced.

    PostgreSQL refuses a NUL, and every database a name that is not Unicode.
    """
    if isinstance(value, str) and ("\0" in value or not value.isascii()):
        return value.replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace").decode()
    return value
