"""The errors that users see. Each message gives the cause, then the remedy."""

import difflib
from collections.abc import Iterable

from tilewright.formatting import without_passwords


class TilewrightError(Exception):
    """A job failed. The command line exits with 1."""

    def __init__(self, *parts: object) -> None:
        # A log's URL can end up in any message, if it is given in place of a file.
        super().__init__(*(without_passwords(p) if isinstance(p, str) else p for p in parts))


class InputError(TilewrightError, ValueError):
    """A file, flag or array is not what it should be. The command line exits with 2."""


class StateFull(InputError):
    """A model's state, such as a cache of keys, has no room for a call. The state is unchanged."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def explained(error: Exception) -> str:
    """The message for any error, including one that is not a `TilewrightError`."""
    if isinstance(error, TilewrightError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Free some, or use a smaller batch or input size."
    cause = without_passwords(str(error))
    if isinstance(error, OSError):
        return f"{cause}. Check the path, its permissions, and that the disk has room."
    return f"Tilewright failed with {type(error).__name__}: {cause}. Please report this."
