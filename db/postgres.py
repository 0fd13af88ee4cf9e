"""A log on a PostgreSQL server."""

from dataclasses import dataclass

import sqlalchemy as sa

from tilewright.db.address import EXAMPLE, Server
from tilewright.errors import InputError, TilewrightError

WRITERS_LOCK = 0x74696C65  # any number that other programs in the database do not use
DISK_FULL, NOT_ALLOWED, NO_SCHEMA = "53100", "42501", "3F000"  # SQLSTATE
# For libpq, unless the URL has others. A server that has vanished is noticed within minutes.
PATIENCE = {"connect_timeout": "10", "keepalives_idle": "60", "keepalives_interval": "10"}


@dataclass(frozen=True)
class PostgresServer:
    """The PostgreSQL side of `Database`: its engine, locking and error messages."""

    server: Server

    @property
    def not_a_log_message(self) -> str:
        return (
            f"{self.server} holds no tuning log that this user can see. Check its grants. A new "
            "log needs an empty database, or an empty schema in the URL's search_path."
        )

    def engine(self, write: bool) -> sa.Engine:
        url = self.server.url
        if url.drivername == "postgresql":  # SQLAlchemy's default depends on its version
            url = url.set(drivername="postgresql+psycopg")
        if url.get_driver_name().startswith("psycopg"):
            url = url.set(query={**PATIENCE, **url.query})
        try:
            engine = sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
        except (ImportError, sa.exc.NoSuchModuleError):
            engine = None
        except sa.exc.ArgumentError:
            raise InputError(
                f"The log {self.server} has a host or port that cannot be read. "
                f"Write it as {EXAMPLE}."
            ) from None
        if engine is None or engine.dialect.is_async:
            raise InputError(
                f"The log {self.server} needs the driver {url.get_driver_name()}, which is missing "
                "or asynchronous. Run `pip install '.[postgres]'` in Tilewright's folder, and "
                "start the URL with postgresql://."
            )
        return engine

    def begin(self, connection: sa.Connection, write: bool) -> None:
        """Starts a transaction. As in SQLite, writers take turns, and a reader sees a snapshot."""
        if write:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})")
        else:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def translate_error(self, error: sa.exc.DBAPIError) -> TilewrightError:
        cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
        remedy = {
            DISK_FULL: "Make room on the server. What the log held before is intact.",
            NO_SCHEMA: "Create the schema that the URL names, and grant this user its use.",
            NOT_ALLOWED: "Grant this user the right, or connect as another.",
        }.get(
            getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", ""),
            "Check the URL, the password, and that the server is running.",
        )
        return TilewrightError(
            f"Cannot use the log {self.server}: {' '.join(cause.split())}. {remedy}"
        )
