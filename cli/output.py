"""Prints results on stdout, and all else on stderr.

Text from a file is never treated as markup or as a control code.
"""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilewright.formatting import printable

UNLIMITED = 1000  # columns; output that is piped is never wrapped


def say(text: str) -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(_printable_lines(text), file=sys.stderr, flush=True)


def say_lines(text: str) -> None:
    """Prints a message that may have several lines. `say` would show their breaks as escapes."""
    print(_printable_lines(text))


def lines_cell(text: str) -> Text:
    """A table's cell for a message that may have several lines."""
    return Text(_printable_lines(text))


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=_plain))


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table of rows. A heading that starts with ">" makes a right-aligned column of numbers."""
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        numeric = heading.startswith(">")
        result.add_column(
            heading.lstrip(">"),
            justify="right" if numeric else "left",
            no_wrap=numeric or heading == "task",
            overflow="fold",
        )
    for row in rows:
        result.add_row(*(x if isinstance(x, Text) else Text(printable(x)) for x in row))
    return result


def print_table(content: Table) -> None:
    if sys.stdout.isatty():
        Console().print(content)
        return
    console = Console(width=UNLIMITED)
    with console.capture() as captured:
        console.print(content)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
