"""Operators on float16 compute in float32, and pass their results on unrounded.

So do those on bfloat16. No value that is computed has that type: float32 takes its place.
"""

from collections.abc import Sequence

import onnx

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.model import Node


class Float16Casts:
    """Casts float16 operands to float32, and tracks the unrounded value of each result.

    A result gets a cast to float16, which only the model's outputs and `takes_float16` converters
    read.
    """

    def __init__(self) -> None:
        self._unrounded: dict[Node, Node] = {}

    def widened(self, g: Builder, operands: Sequence[Node | None]) -> list[Node | None]:
        for x in filter(None, operands):
            if x.dtype in ("float16", "bfloat16") and x not in self._unrounded:
                self._unrounded[x] = g.cast(x, "float32")
        return [x and self._unrounded.get(x, x) for x in operands]

    def narrowed(
        self, g: Scope, op_type: str, operands: Sequence[Node | None], results: Sequence[Node]
    ) -> list[Node]:
        """Casts to float16 each result that the schema gives the type of a float16 input."""
        halves = [at for at, x in enumerate(operands) if x and x.dtype == "float16"]
        if not halves:
            return list(results)
        schema = onnx.defs.get_schema(op_type, g.opset)
        types = {_type(schema.inputs, at) for at in halves}
        return [
            self._rounded(g, x) if _type(schema.outputs, at) in types else x
            for at, x in enumerate(results)
        ]

    def like_operands(self, g: Builder, operands: Sequence[Node | None], result: Node) -> Node:
        """Casts a float result to float16 if an operand has that type. It needs no schema."""
        halves = any(x and x.dtype == "float16" for x in operands)
        return self._rounded(g, result) if halves and result.dtype == "float32" else result

    def _rounded(self, g: Builder, x: Node) -> Node:
        half = g.cast(x, "float16")
        self._unrounded[half] = x
        return half


def _type(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], position: int) -> str:
    return str(parameters[min(position, len(parameters) - 1)].type_str)  # the last may repeat
