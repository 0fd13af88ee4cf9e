"""Turns what callers of the Python interface pass into plain values, or says what is wrong."""

import operator
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from tilewright.errors import InputError


def words(given: str | Sequence[str]) -> list[str]:
    """A list, from a list or from text with commas."""
    parts = given.split(",") if isinstance(given, str) else given
    return [str(part).strip() for part in parts if str(part).strip()]


def whole(value: Any, name: str) -> int:
    """NumPy's integers count too."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} is {value!r}. Give a whole number.")
    return operator.index(value)


def whole_or_none(value: Any, name: str) -> int | None:
    return None if value is None else whole(value, name)


def file_name(value: Any, name: str) -> Path:
    if not isinstance(value, str | PathLike):
        raise InputError(f"{name} is a {type(value).__name__}. Give the path of a file.")
    return Path(value)
