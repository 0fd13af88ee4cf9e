"""Opens a log wherever it is, and migrates it where that is allowed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.address import Address, Server
from tilewright.db.jsonl import read_lines
from tilewright.db.postgres import PostgresServer
from tilewright.db.rows import add_rows
from tilewright.db.schema import ADDED_IN, REVISIONS, VERSION_TABLE
from tilewright.db.sqlite import SqliteFile, check_writable, is_export
from tilewright.errors import InputError

BULK_CACHE_BYTES = 256 << 20

Purpose = Literal["read", "write", "upgrade"]


class Database:
    """A connection to a log, with its format checked.

    An export is read into a scratch database, so that all queries work on it too.
    """

    def __init__(self, address: Address, purpose: Purpose = "read") -> None:
        self.address, self._store = address, _store(address, purpose)
        self._engine = self._store.engine(write=purpose != "read")
        try:
            if isinstance(self._store, SqliteFile) and self._store.scratch:
                self.found = self._load(self._store.path)
            else:
                self.found = self._check_version(purpose)
        except BaseException:
            self.close()
            raise
        self.revision = self.found if purpose == "read" else REVISIONS[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        with self._translating_errors(), self._engine.begin() as connection:
            self._store.begin(connection, write)
            yield connection

    @contextmanager
    def bulk_transaction(self) -> Iterator[sa.Connection]:
        """A transaction for writing very many rows.

        Ids are random, so SQLite gets a cache large enough to keep the indexes in memory.
        """
        with self.transaction(write=True) as connection:
            if isinstance(self._store, SqliteFile):
                connection.exec_driver_sql(f"PRAGMA cache_size = -{BULK_CACHE_BYTES >> 10}")
            yield connection

    def has(self, table: sa.Table) -> bool:
        return ADDED_IN.get(table.name, "") <= self.revision

    def columns(self, table: sa.Table) -> dict[str, sa.ColumnElement[Any]]:
        """A table's columns, by name.

        Reading never migrates, so those that are newer than the log read as null.
        """
        return {
            name: column if ADDED_IN.get(str(column), "") <= self.revision else sa.null()
            for name, column in table.c.items()
        }

    def shrink(self) -> None:
        """Frees the disk space of deleted rows. A server does so by itself."""
        if isinstance(self._store, SqliteFile):
            with self._translating_errors(), self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise self._store.translate_error(error) from None

    def _load(self, export: Path) -> str:
        with self.bulk_transaction() as connection:
            schema.metadata.create_all(connection)
            add_rows(connection, read_lines(export))
        return REVISIONS[-1]

    def _check_version(self, purpose: Purpose) -> str:
        """Checks the log's format, migrates it if `purpose` allows, and returns the one it had."""
        with self.transaction(write=purpose != "read") as connection:
            tables = sa.inspect(connection).get_table_names()
            if VERSION_TABLE not in tables and (tables or purpose != "write"):
                raise InputError(self._store.not_a_log_message)
            version = sa.table(VERSION_TABLE, sa.column("version_num"))
            revision = connection.scalar(sa.select(version)) if tables else None
            if tables and revision not in REVISIONS:
                raise InputError(
                    f"The log {self.address} has the format {revision!r}, from a newer "
                    f"Tilewright; this one reads up to {REVISIONS[-1]!r}. Upgrade Tilewright."
                )
            if purpose != "read" and revision != REVISIONS[-1]:
                if tables and purpose == "write" and isinstance(self.address, Server):
                    raise InputError(
                        f"The log {self.address} has the older format {revision!r}. Once all who "
                        "share it have this release, run `tilewright log upgrade` on it."
                    )
                migrate(connection)
            return str(revision or REVISIONS[-1])


def _store(address: Address, purpose: Purpose) -> SqliteFile | PostgresServer:
    if isinstance(address, Server):
        return PostgresServer(address)
    export = purpose != "write" and is_export(address)
    if purpose != "read":
        check_writable(address)
    return SqliteFile(address, scratch=export)


def migrate(connection: sa.Connection, revision: str = "head") -> None:
    from alembic import command, config  # slow to import, and seldom needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "tilewright.db:migrations")
    command.upgrade(settings, revision)
