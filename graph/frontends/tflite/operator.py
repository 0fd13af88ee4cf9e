"""How one TFLite operator is declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.graph.frontends.common.diagnostics import keywords
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.quantisation import Quantisation, QuantisedTensor
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported

SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Operator:
    """The converters of one TFLite operator, for plain and for quantised tensors.

    `real(g, *operands, **options)` builds it for tensors that are not quantised.

    Its keyword-only parameters are the options that it understands. For quantised tensors, the
    first of these that applies is used:

    - If it `ignores_scales`, `real` works on the integers as the file stores them.
    - `from_quantised(g, *operands, **options)` gives an unquantised result, such as floats.
    - If it `moves` data, `real` works on the quantised values that `moves(g, operand, grid)` gives
      for each operand, where `grid` is the result's `Quantisation`.
    - `integer(g, grid, *operands, **options)` gives the quantised result less its zero point.
    - If it is `pointwise`, its 256 results are looked up.
    - Otherwise it goes by way of floats.
    """

    real: Callable[..., Node | Sequence[Node]]
    integer: Callable[..., Node] | None = None
    ignores_scales: bool = False
    from_quantised: Callable[..., Node | Sequence[Node]] | None = None
    moves: Callable[[OnnxOpBuilder, QuantisedTensor, Quantisation], Node] | None = None
    fill_operand: int | None = None  # if this one is absent, it pads with the zero point
    pointwise: bool = False
    quantises: bool = False  # its result is int8 or uint8, whatever its operand's type
    needs_scale: tuple[str, ...] = ()  # the types that LiteRT's kernel always takes as quantised
    cast: Callable[[OnnxOpBuilder, Node, str], Node] | None = (
        None  # to the type that the file declares
    )
    limits: str = ""  # for the manual
    settings_of: Callable[..., object] | None = None  # if not `real`

    @property
    def options(self) -> set[str]:
        return keywords(self.settings_of or self.real)


def copied(g: OnnxOpBuilder, x: QuantisedTensor, grid: Quantisation) -> Node:
    """An operand's quantised values as they are, for a kernel that ignores scales."""
    return x.codes


def same_quantisation(g: OnnxOpBuilder, x: QuantisedTensor, grid: Quantisation) -> Node:
    """An operand's quantised values, which must have the result's scale and zero point."""
    if not x.grid.matches(grid):
        raise Unsupported("an operand whose scale or zero point is not that of its result")
    return x.codes
