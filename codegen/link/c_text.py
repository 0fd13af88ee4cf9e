"""Writes values as C source."""

import string
from collections.abc import Iterable


def c_string(text: str) -> str:
    """A C literal that is also safe inside a comment: all but plain characters are escaped."""
    plain = (string.ascii_letters + string.digits + " _-.,:/()[]").encode()
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'


def macros(**values: object) -> list[str]:
    return [f"#define TW_{key} {value}" for key, value in values.items()]


def braced(values: Iterable[object]) -> str:
    """An initialiser. C has no empty one, so that of no values holds a zero."""
    return f"{{{', '.join(map(str, values)) or 0}}}"


def array(element_type: str, values: Iterable[object]) -> str:
    """A constant array, as an expression."""
    return f"(const {element_type}[]){braced(values)}"


def table(declaration: str, rows: Iterable[Iterable[object]]) -> list[str]:
    """The lines that define a constant array of structs."""
    lines = [f"{braced(row)}," for row in rows]
    return [f"static const {declaration}[] = {{", *(lines or ["{0}"]), "};"]
