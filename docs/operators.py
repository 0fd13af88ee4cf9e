"""Prints operators.md, from the importer's own tables. `make operators` writes it."""

from collections import defaultdict

from tilewright.graph.onnx_import.catalogue import KINDS
from tilewright.graph.onnx_import.converter import Converter

HEAD = """\
# Operators

`make operators` generates this page from the code. [Models](models.md#operators) has the rules that
hold for all of them.

## ONNX

| kind | operators | limits |
|---|---|---|"""
CONTROL = "| Control | `If` | Its condition must be known when compiling |"


def limits(converter: Converter) -> str:
    choices = [
        f"`{attribute}`: {', '.join(map(str, values))}"
        for attribute, values in converter.only.items()
    ]
    since = f"From opset {converter.since}" if converter.since else ""
    return ". ".join(filter(None, [since, converter.limits, *choices]))


def page() -> str:
    lines = [HEAD]
    for kind, converters in KINDS.items():
        alike = defaultdict(list)
        for name, converter in sorted(converters.items()):
            alike[limits(converter)].append(f"`{name}`")
        for row, (text, names) in enumerate(sorted(alike.items())):
            lines.append(f"| {'' if row else kind} | {', '.join(names)} | {text} |")
    return "\n".join([*lines, CONTROL, ""])


if __name__ == "__main__":
    print(page(), end="")
