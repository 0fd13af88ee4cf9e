"""How one ONNX operator is declared."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.graph.builder import Builder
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

    @property
    def attributes(self) -> set[str]:
        parameters = inspect.signature(self.convert).parameters.values()
        return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def only_floats(*operands: Node) -> None:
    for x in operands:
        if x.dtype != "float32":
            raise Unsupported(f"{x.dtype} data")
