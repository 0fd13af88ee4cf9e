"""Copies whole logs: `log export`, `import` and `merge`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.address import Address, file_of
from tilewright.db.connection import Database
from tilewright.db.jsonl import EXPORT, as_lines
from tilewright.db.records import duration
from tilewright.db.retention import PLACE, among, best_ids
from tilewright.db.rows import AT_ONCE, BLANKS, Row, add_rows
from tilewright.errors import InputError
from tilewright.files import check_destination, replacing


def exported(source: Address, best: bool = False) -> Iterator[str]:
    """Yields the lines of a log's export.

    The same log gives the same lines, and a new row changes no other line.
    """
    with Database(source) as database, database.transaction() as connection:
        yield from as_lines(_rows(database, connection, best))


def export(source: Address, output: Path, best: bool = False) -> int:
    """Writes a log's export to a file, and returns the number of rows."""
    check_destination(output, file_of(source))
    with replacing(output, EXPORT) as draft:
        return sum(bool(draft.write(line.encode())) for line in exported(source, best)) - 1


def merge(sources: Sequence[Address], output: Address) -> dict[str, int]:
    """Adds logs or exports to a log, all or nothing. Returns the new rows of each table."""
    if isinstance(output, Path):
        if output.suffix == ".jsonl":
            raise InputError(
                f"{output} is named like an export. Write to a log, and then export that."
            )
        check_destination(output)
        sources = [source for source in sources if not _is_same(source, output)]
    with ExitStack() as stack:
        databases = [stack.enter_context(Database(source)) for source in sources]
        with Database(output, "write") as log, log.bulk_transaction() as destination:
            before = _counts(destination)
            for database in databases:
                with database.transaction() as connection:
                    add_rows(destination, _rows(database, connection))
            return {name: count - before[name] for name, count in _counts(destination).items()}


def _rows(database: Database, connection: sa.Connection, best: bool = False) -> Iterator[Row]:
    rows = (_best_rows if best else _all_rows)(database, connection)
    return _with_slowdowns(connection, rows) if database.revision == "0001" else rows


def _with_slowdowns(connection: sa.Connection, rows: Iterator[Row]) -> Iterator[Row]:
    """Adds slowdowns to rows of the first format, as its migration would."""
    t = schema.trials.c
    place = [t[name] for name in PLACE]
    query = sa.select(*place, sa.func.min(t.seconds)).group_by(*place)
    query = query.where(t.status == "ok", t.seconds > 0, t.is_fallback)
    fallbacks = {row[:-1]: duration(row[-1]) for row in connection.execute(query)}
    for table, row in rows:
        timed = table is schema.trials and row["status"] == "ok" and row["seconds"]
        fallback = fallbacks.get(tuple(row[name] for name in PLACE)) if timed else None
        yield table, {**row, "slowdown": row["seconds"] / fallback} if fallback else row


def _all_rows(database: Database, connection: sa.Connection) -> Iterator[Row]:
    for table in filter(database.has, schema.TABLES):
        order = [table.c[name] for name in _order(table)]
        if connection.dialect.name == "postgresql":  # by bytes, as SQLite does
            order = [c.collate("C") if isinstance(c.type, sa.Text) else c for c in order]  # type: ignore[misc]
        query = sa.select(*database.columns(table).values()).order_by(*order)
        yield from _read(connection, table, query)


def _best_rows(database: Database, connection: sa.Connection) -> Iterator[Row]:
    ids = best_ids(database, connection)
    for table in filter(database.has, schema.TABLES):
        query = sa.select(*database.columns(table).values())
        rows = [r for c in among(table, ids) for _, r in _read(connection, table, query.where(c))]
        bulky = {BLANKS[table.name][0]: None} if table.name in BLANKS else {}
        for row in sorted(rows, key=lambda row: [row[name] for name in _order(table)]):
            yield table, {**row, **bulky}


def _order(table: sa.Table) -> list[str]:
    """The columns that an export sorts a table by.

    A task's rows stay together, so that two people's changes seldom conflict in git.
    """
    place = PLACE if "task_id" in table.c and "id" in table.c else ()
    return [name for name in (*place, "created_at") if name in table.c] + [
        column.name for column in table.primary_key
    ]


def _read(connection: sa.Connection, table: sa.Table, query: Any) -> Iterator[Row]:
    """Yields a query's rows. A damaged time becomes None, as for every other reader."""
    names = table.c.keys()
    times = [c.name for c in table.c if isinstance(c.type, sa.Double) and c.nullable]
    with connection.execute(query.execution_options(yield_per=AT_ONCE)) as rows:
        for values in rows:
            row = {n: _text(value) for n, value in zip(names, values, strict=True)}
            yield table, row | {name: duration(row[name]) for name in times}


def _text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _counts(connection: sa.Connection) -> dict[str, int]:
    count = sa.select(sa.func.count())
    return {t.name: connection.scalar(count.select_from(t)) or 0 for t in schema.TABLES}


def _is_same(source: Address, output: Path) -> bool:
    return (
        isinstance(source, Path) and source.exists() and output.exists() and source.samefile(output)
    )
