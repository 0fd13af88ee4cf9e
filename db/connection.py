"""Opens a log: tells it from other files, migrates it for writing, and words SQLite's errors."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from tilewright.db.schema import REVISIONS, VERSION_TABLE
from tilewright.errors import InputError, TilewrightError
from tilewright.files import check_destination, read_start

BUSY_SECONDS = 60
REMEDY = "Give a log that `tilewright tune` wrote."


class Database:
    """SQLite's rollback journal is kept, and not WAL: the log is then one file that can be copied,
    committed, or read from a read-only folder.
    """

    def __init__(self, path: Path, *, write: bool) -> None:
        self.path = path
        if write:
            check_destination(path)
            if path.exists() and not os.access(path, os.W_OK):
                raise InputError(f"The log {path} is read-only. Tune into a copy of it.")
        if not write or (path.exists() and path.stat().st_size):
            _check_kind(path)
        # Even a reader asks to write, so that it can undo a commit that was killed half way.
        # SQLite falls back to reading if it may not.
        address = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'rw'}"

        def connect() -> sqlite3.Connection:
            link = sqlite3.connect(address, BUSY_SECONDS, isolation_level=None, uri=True)
            link.text_factory = lambda data: data.decode(errors="replace")
            return link

        self._engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.StaticPool)
        try:
            self.revision = self._check_version(write)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                # A writer takes its lock at once: one that upgrades later cannot wait for it.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._worded(error) from None

    def close(self) -> None:
        self._engine.dispose()

    def _check_version(self, write: bool) -> str:
        with self.transaction(write=write) as connection:
            tables = sa.inspect(connection).get_table_names()
            if VERSION_TABLE not in tables and (tables or not write):
                raise InputError(f"{self.path} is a SQLite file, but not a tuning log. {REMEDY}")
            version = sa.table(VERSION_TABLE, sa.column("version_num"))
            revision = connection.scalar(sa.select(version)) if tables else None
            if tables and revision not in REVISIONS:
                raise InputError(
                    f"The log {self.path} has the format {revision!r}, from a newer Tilewright; "
                    f"this one reads up to {REVISIONS[-1]!r}. Upgrade Tilewright."
                )
            if write and revision != REVISIONS[-1]:
                _migrate(connection)
            return REVISIONS[-1] if write else str(revision)

    def _worded(self, error: sa.exc.DBAPIError) -> TilewrightError:
        code = getattr(error.orig, "sqlite_errorname", "")
        if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            return InputError(
                f"The log {self.path} is damaged: {error.orig}. Restore it from a copy, or "
                "rescue its records with the .recover command of sqlite3."
            )
        remedy = "Check its permissions, and that its disk has room."
        if code.startswith("SQLITE_BUSY"):
            remedy = "Close the program that is holding it, and run the command again."
        return TilewrightError(f"Cannot use the log {self.path}: {error.orig}. {remedy}")


def _check_kind(path: Path) -> None:
    start = read_start(path, "tuning log", REMEDY)
    if start.startswith(b"SQLite format 3\0"):
        return
    text = start.replace(b"\0", b"")  # in case it was saved as UTF-16
    if b'{"input":' in text.replace(b" ", b"") or b'{"i":' in text.replace(b" ", b""):
        raise InputError(
            f"{path} is an AutoTVM JSON log, whose schedules only TVM can use. "
            "Make a Tilewright log under another name with `tilewright tune`."
        )
    raise InputError(f"{path} is not a tuning log. {REMEDY}")


def _migrate(connection: sa.Connection) -> None:
    from alembic import command, config  # slow to import, and seldom needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "tilewright.db:migrations")
    command.upgrade(settings, "head")
