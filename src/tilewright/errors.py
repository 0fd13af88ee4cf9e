"""The errors that users see. Each message gives the cause, then the remedy."""

import difflib
from collections.abc import Iterable


class TilewrightError(Exception):
    """A job failed. The command line exits with 1."""


class InputError(TilewrightError, ValueError):
    """A file, flag or array is not what it should be. The command line exits with 2."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
