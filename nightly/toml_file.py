"""Reads the TOML of a job file, and says how to fix a syntax error."""

import re
import tomllib
from pathlib import Path
from typing import Any

from tilewright.errors import InputError
from tilewright.files import open_text, read_start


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
