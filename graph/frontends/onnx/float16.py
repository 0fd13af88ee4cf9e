"""Operators on float16 and bfloat16 compute in float32, and pass their results on unrounded."""

from collections.abc import Sequence

import ml_dtypes
import onnx

from tilewright.graph.builder import TO_BFLOAT16, Builder
from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.model import Node
from tilewright.graph.tensor import FLOATS, HALVES


class Float16Casts:
    """Casts operands of 16 bits to float32, and tracks the unrounded value of each result.

    A result gets a cast back, which only the model's outputs and `takes_float16` converters read.
    """

    def __init__(self) -> None:
        self._unrounded: dict[Node, Node] = {}

    def widened(self, g: Builder, operands: Sequence[Node | None]) -> list[Node | None]:
        for x in filter(None, operands):
            if x.dtype in HALVES and x not in self._unrounded:
                self._unrounded[x] = g.cast(x, "float32")
        return [x and self._unrounded.get(x, x) for x in operands]

    def narrowed(
        self, g: Scope, op_type: str, operands: Sequence[Node | None], results: Sequence[Node]
    ) -> list[Node]:
        """Casts back each result that the schema gives the type of an input of 16 bits."""
        halves = {at: x.dtype for at, x in enumerate(operands) if x and x.dtype in HALVES}
        if not halves:
            return list(results)
        schema = onnx.defs.get_schema(op_type, g.opset)
        types = {_type(schema.inputs, at): dtype for at, dtype in halves.items()}
        return [
            self._rounded(g, x, dtype) if (dtype := types.get(_type(schema.outputs, at))) else x
            for at, x in enumerate(results)
        ]

    def like_operands(self, g: Builder, operands: Sequence[Node | None], result: Node) -> Node:
        """Casts a float result to the type of 16 bits that an operand has. It needs no schema."""
        dtype = next((x.dtype for x in operands if x and x.dtype in HALVES), None)
        return self._rounded(g, result, dtype) if dtype and result.dtype == "float32" else result

    def _rounded(self, g: Builder, x: Node, dtype: str) -> Node:
        # Unlike after `cast`, a later cast from this bfloat16 finds the unrounded value.
        half = g.apply(TO_BFLOAT16, x) if dtype == "bfloat16" else g.cast(x, dtype)
        self._unrounded[half] = x
        return half


def largest_float(operands: Sequence[Node | None]) -> float:
    """The largest finite number of the narrowest float type among some operands."""
    dtypes = [x.dtype for x in operands if x and x.dtype in (*HALVES, *FLOATS)]
    return min(float(ml_dtypes.finfo(dtype).max) for dtype in dtypes or ["float32"])


def _type(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], position: int) -> str:
    return str(parameters[min(position, len(parameters) - 1)].type_str)  # the last may repeat
