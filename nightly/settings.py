"""Reads a TOML file's tables by the type of each key, and says what is wrong with them."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tilewright.arguments import refuse_passwords
from tilewright.errors import InputError, suggestion
from tilewright.files import open_text, read_start

T = TypeVar("T")

_KINDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


def read_toml(path: Path) -> dict[str, Any]:
    read_start(path, "job file", "Give a TOML file with log, output, time and [[models]].")
    with open_text(path) as file:
        text = file.read()
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else text.rstrip().rpartition("\n")[2]
        raise InputError(f"{path} is not valid TOML: {error}. {_remedy(line, error)}") from None


def _remedy(line: str, error: Exception) -> str:
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return "Use straight quotes, not curly ones."
    if "\u00a0" in line:
        return "Type its spaces again: one is a no-break space, as web pages have."
    if "\\" in line:
        return "Write paths with forward slashes."
    if "overwrite" in str(error) or "twice" in str(error):
        return "Give each key once, and start each model with [[models]]."
    return 'Write key = value, with text in quotes, as in time = "2h".'


@dataclass(frozen=True)
class Settings:
    """One table. Its errors do not say where it is, which the caller adds."""

    values: dict[str, Any]

    def allow(self, keys: Collection[str], elsewhere: Collection[str], move: str) -> None:
        for key in self.values:
            refuse_passwords({"A key": key})
            if key in elsewhere and key not in keys:
                raise InputError(f"The key {key!r} is in the wrong place. Move it {move}.")
            if key not in keys:
                raise InputError(
                    f"There is no key {key!r}.{suggestion(key.lower(), keys)} "
                    f"The keys are {', '.join(keys)}."
                )

    def refuse_passwords(self, *exempt: str) -> None:
        """Refuses an address with a password under any key but the exempt ones."""
        refuse_passwords({key: value for key, value in self.values.items() if key not in exempt})

    def get(self, key: str, kind: type[T]) -> T | None:
        return _checked(key, self.values[key], kind) if key in self.values else None

    def require(self, key: str, example: str) -> str:
        if (text := self.get(key, str)) is None:
            raise InputError(f'The key {key!r} is missing. Add a line such as {key} = "{example}".')
        return text

    def each(self, key: str) -> list[Any]:
        """For a key that takes one value or a list. If it is missing, the one value is None."""
        if self.values.get(key) == []:
            raise InputError(f"{key} is an empty list. Fill it, or leave it out.")
        return self.values[key] if self.is_list(key) else [self.values.get(key)]

    def each_of(self, key: str, kind: type[T]) -> list[T | None]:
        return [None if value is None else _checked(key, value, kind) for value in self.each(key)]

    def is_list(self, key: str) -> bool:
        return isinstance(self.values.get(key), list)


def _checked(key: str, value: Any, kind: type[T]) -> T:
    if kind is float and type(value) is int:
        value = float(min(value, 10**300))
    if type(value) is not kind:
        # A table or a list is not quoted, since it may hold the parts of a login.
        kinds: dict[type, str] = {dict: "a table", list: "a list"}
        found = kinds.get(type(value), repr(value))
        raise InputError(f"{key} is {found}. Give {_KINDS[kind]}.")
    if kind is str and (not str(value).strip() or "\0" in str(value)):
        raise InputError(f"{key} is blank, or has a null character. Fill it in, or leave it out.")
    return value
