"""How one ONNX operator is declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.graph.builder import Builder
from tilewright.graph.importing import keywords
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported


@dataclass(frozen=True)
class Scope(Builder):
    """A builder that knows the model's opset, and how many outputs the node has."""

    opset: int
    outputs: int = 1


@dataclass(frozen=True)
class Converter:
    """`convert(scope, *inputs, **attributes)` builds the node's first output, or all of them.

    Its keyword-only parameters are the attributes that it understands. Any other attribute is
    refused, so none can be dropped by mistake. `only` limits an attribute to some values.
    """

    convert: Callable[..., Node | Sequence[Node]]
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    limits: str = ""  # for the manual, beyond what `only` says
    since: int = 0  # the first opset, where users might expect an earlier one
    takes_float16: bool = False  # if not, it gets those operands as float32
    passed_on: frozenset[str] = frozenset()  # attributes that it hands to another converter

    @property
    def attributes(self) -> set[str]:
        return {*keywords(self.convert), *self.passed_on}

    def __call__(self, g: Scope, *operands: Node | None, **attributes: object) -> Node:
        """The first output."""
        made = self.convert(g, *operands, **attributes)
        return made if isinstance(made, Node) else made[0]

    def wrapped(self, convert: Callable[..., Node], **only: tuple[object, ...]) -> "Converter":
        """An operator that takes this one's attributes, with the same limits."""
        return replace(
            self, convert=convert, only={**self.only, **only}, passed_on=frozenset(self.attributes)
        )


def only_floats(*operands: Node) -> None:
    for x in operands:
        if x.dtype != "float32":
            raise Unsupported(f"{x.dtype} data")
