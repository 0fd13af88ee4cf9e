"""The address of a log: a file, or a server whose password must never be shown.

No error here quotes a malformed address, since it is unclear which part of one is the password.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from tilewright.arguments import file_name
from tilewright.errors import InputError
from tilewright.files import missing_part
from tilewright.formatting import holds_password, is_url

EXAMPLE = "postgresql://user@host:5432/database"
FILE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".jsonl")
# The values of all other settings in a URL are hidden, since one may be a misspelt `password`.
SHOWN_SETTINGS = ("host", "hostaddr", "port", "dbname", "user", "options", "sslmode", "service")
MAX_PORT = 65535


@dataclass(frozen=True)
class Server:
    """The address of a log on a PostgreSQL server. Printing it hides the password."""

    url: sa.URL

    def __repr__(self) -> str:
        place = self.url.set(query={}).render_as_string()
        settings = "&".join(
            f"{key}={value if key in SHOWN_SETTINGS else '***'}"
            for key, values in self.url.normalized_query.items()
            for value in values
        )
        return f"{place}?{settings}" if settings else place


Address = Path | Server


def log_address(given: object, name: str = "The log", folder: Path = Path()) -> Address:
    """Reads a path or a SQLAlchemy URL. A relative path starts at `folder`."""
    if isinstance(given, str) and is_url(given.strip()):
        given = _parsed(given.strip())
    if not isinstance(given, sa.URL):
        return _log_file(given, name, folder)
    kind, _, driver = given.drivername.partition("+")
    if kind == "sqlite":
        if given.host or given.database in (None, "", ":memory:"):
            raise InputError(f"{name} is a URL that names no file. Write sqlite:///tuning.db.")
        return _log_file(given.database, name, folder)
    if kind not in ("postgres", "postgresql"):
        raise InputError(
            f"A log cannot be kept in {kind!r}. Give a file, or a PostgreSQL URL such as {EXAMPLE}."
        )
    if _has_misplaced_part(given):
        raise _unreadable_url()
    return Server(given.set(drivername=f"postgresql+{driver}" if driver else "postgresql"))


def file_of(address: Address | None) -> Path | None:
    return address if isinstance(address, Path) else None


def _log_file(given: object, name: str, folder: Path) -> Path:
    path = file_name(given, name)
    if path.parts and path.parts[0].startswith("postgres") and path.parts[0].endswith(":"):
        raise InputError(f"{name} is a URL that has lost a slash. Give text such as {EXAMPLE}.")
    if "://" in str(given) or _is_mistyped_address(path, folder):
        raise InputError(
            f"{name} is neither a path nor a SQLAlchemy URL. Write a server's address as "
            f"{EXAMPLE}, or give a file a plain name such as tuning.db."
        )
    return folder / path


def _is_mistyped_address(path: Path, folder: Path) -> bool:
    """Whether a path is more likely a server's address, which must not become a file's name."""
    missing = "" if os.path.lexists(folder / path) else missing_part(folder / path)
    if path.suffix in FILE_SUFFIXES:
        return holds_password(missing)
    return holds_password(str(path)) or bool(re.search("[:;=@]", missing))


def _parsed(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None  # raised below, so that this error, which quotes the URL, is not chained
    # A bare @ in a password would pass the rest of it off as the host.
    bare = re.search(r"://[^:/]*:.*@.*@|://[^:/]*@[^:/]*@|[?&]\w+=.*@", text)
    if url is None or bare:
        raise _unreadable_url()
    return url


def _has_misplaced_part(url: sa.URL) -> bool:
    """Whether a wrong separator has put the password in a part of the URL that messages show."""
    query = url.normalized_query
    shown = [url.database or "", *(value for key in SHOWN_SETTINGS for value in query.get(key, ()))]
    return bool(
        re.search(r"[:;,=&]", url.username or "")
        or (url.password is None and re.search(r"\s", url.username or ""))
        or re.search(r"[@;=&\s]", url.host or "")
        or re.search(r"[;=&]" if url.username else r"[;=&@]", url.database or "")
        or (url.port or 0) > MAX_PORT
        or any(map(holds_password, shown))
        or not all(re.fullmatch(r"\w+", key) for key in query)
    )


def _unreadable_url() -> InputError:
    return InputError(
        f"Cannot read the log's URL. Write it as {EXAMPLE}, with any password after the user and "
        "a colon, and any @ in it as %40."
    )
