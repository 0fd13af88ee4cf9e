"""How one ONNX operator is declared."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported


@dataclass(frozen=True)
class Scope(Builder):
    """A builder that knows the model's opset."""

    opset: int


@dataclass(frozen=True)
class Converter:
    """`convert(scope, *inputs, **attributes)` builds the node.

    Its keyword-only parameters are the attributes that it understands. Any other attribute is
    refused, so none can be dropped by mistake. `only` limits an attribute to some values.
    """

    convert: Callable[..., Node]
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)

    @property
    def attributes(self) -> set[str]:
        parameters = inspect.signature(self.convert).parameters.values()
        return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def only_floats(*operands: Node) -> None:
    for x in operands:
        if x.dtype != "float32":
            raise Unsupported(f"{x.dtype} data")
