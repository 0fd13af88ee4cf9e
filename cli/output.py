"""Results go to stdout, all else to stderr. Text from a file is never markup or a control code."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

UNLIMITED = 1000  # columns; output that is piped is never wrapped


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: str) -> None:
    print(printable(text))


def warn(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=_plain))


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with ">" makes a column of numbers."""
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
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def print_table(content: Table) -> None:
    if sys.stdout.isatty():
        Console().print(content)
        return
    console = Console(width=UNLIMITED)
    with console.capture() as captured:
        console.print(content)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    number = value * scale
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f} {unit}"


def gain(best: float | None, fallback: float | None) -> str:
    return f"{fallback / best:.2f}x" if best and fallback else "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def by_kind(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())
