"""Prints operators.md, from the importer's own tables. `make operators` writes it."""

from collections import defaultdict

from onnx import defs

from tilewright.graph.frontends.keras import activations
from tilewright.graph.frontends.keras import catalogue as keras
from tilewright.graph.frontends.onnx import catalogue as onnx
from tilewright.graph.frontends.onnx.converter import Converter
from tilewright.graph.frontends.onnx.definitions import has_body
from tilewright.graph.frontends.tflite import catalogue as tflite
from tilewright.graph.frontends.tflite.importer import STATEFUL_OPERATORS

HEAD = """\
# Operators

`make operators` generates this page from the code. [The guide](../guide/operators.md) has the
rules that hold for all of them."""


def onnx_limits(converter: Converter) -> str:
    choices = [
        f"`{attribute}`: {', '.join(map(str, values))}"
        for attribute, values in converter.only.items()
    ]
    since = f"From opset {converter.since}" if converter.since else ""
    return ". ".join(filter(None, [since, converter.limits, *choices]))


def defined_by_onnx() -> dict[str, Converter]:
    """Stand-ins for the converters of the operators that are imported through a function body."""
    listed = {name for kind in onnx.KINDS.values() for name in kind}
    schemas = filter(has_body, defs.get_all_schemas())
    names = {f"{schema.domain}.{schema.name}".removeprefix(".") for schema in schemas}
    limits = "Those of the operators in its function"
    return dict.fromkeys(names - listed, Converter(lambda: (), limits=limits))


def table(title, kinds, limits=lambda converter: converter.limits) -> list[str]:
    lines = ["", f"## {title}", "", "| kind | operators | limits |", "|---|---|---|"]
    for kind, converters in kinds.items():
        alike = defaultdict(list)
        for name, converter in sorted(converters.items()):
            alike[limits(converter)].append(f"`{name}`")
        for row, (text, names) in enumerate(sorted(alike.items())):
            lines.append(f"| {'' if row else kind} | {', '.join(names)} | {text} |")
    return lines


def page() -> str:
    functions = ", ".join(f"`{name}`" for name in activations.FUNCTIONS)
    lite_kinds = {**tflite.KINDS, "Variables and control flow": STATEFUL_OPERATORS}
    onnx_kinds = {**onnx.KINDS, "Defined by ONNX as functions": defined_by_onnx()}
    lines = [HEAD, *table("ONNX", onnx_kinds, onnx_limits), *table("TFLite", lite_kinds)]
    lines += [*table("Keras", keras.KINDS), f"| Activation functions | {functions} |  |"]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(page(), end="")
