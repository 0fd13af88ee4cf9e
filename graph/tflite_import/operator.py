"""How one TFLite operator is declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.graph.importing import keywords
from tilewright.graph.model import Node


@dataclass(frozen=True)
class Operator:
    """`real(g, *operands, **options)` builds it for tensors that are not quantised.

    Its keyword-only parameters are the options that it understands. For quantised operands:

    - `integer(g, grid, *operands, **options)` gives the result's steps from its zero point. With
      no grid, only the weights are quantised, and it gives floats.
    - If it `moves`, `real` works on the codes of those operands.
    - If it is `pointwise`, its 256 results are looked up.
    - Otherwise it goes by way of floats.
    """

    real: Callable[..., Node | Sequence[Node]]
    integer: Callable[..., Node] | None = None
    moves: bool = False
    fills: bool = False  # on codes, `real` takes the zero point after its operands
    pointwise: bool = False
    casts: bool = False  # its result has whichever type the file declares
    limits: str = ""  # for the manual
    settings_of: Callable[..., object] | None = None  # if not `real`

    @property
    def options(self) -> set[str]:
        return keywords(self.settings_of or self.real)
