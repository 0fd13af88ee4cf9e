"""How one ONNX operator is declared."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.graph.builder import Builder, check_weight_bytes, is_known
from tilewright.graph.frontends.common.diagnostics import keywords
from tilewright.graph.frontends.onnx.expansion import Expansion
from tilewright.graph.model import Node, in_order
from tilewright.graph.tensor import FLOATS, Array, Op, Shape, Unsupported


@dataclass(frozen=True)
class Scope(Builder):
    """A builder that knows the model's opset, and how many outputs the node has.

    It refuses what is over a limit before it computes it.
    """

    opset: int
    outputs: int = 1
    # What stands in for a bound that a Clip leaves out. Only ONNX itself has a finite one.
    largest_float: float = field(default=math.inf, kw_only=True)
    expansion: Expansion = field(default_factory=Expansion, kw_only=True)
    decoded: dict[Hashable, Node] = field(default_factory=dict, kw_only=True)  # see `OnnxFile`
    updates_state: bool = field(default=False, kw_only=True)  # an operand is tied by --state
    grows_state: bool = field(default=False, kw_only=True)  # it is longer in the next call
    # Tells this conversion from every other in the model, and is the same at all sizes.
    identity: Hashable = field(default=None, kw_only=True)

    def apply(self, op: Op, *inputs: Node) -> Node:
        node = super().apply(op, *inputs)
        self.expansion.add(node)
        return node

    def check_constant(self, shape: Shape, dtype: str) -> None:
        """Refuses a constant that would be too large, before any memory is taken for it."""
        self.check_size(shape)
        check_weight_bytes(math.prod(shape) * np.dtype(dtype).itemsize)

    def known(self, node: Node, role: str) -> Array:
        if is_known(node):
            check_weight_bytes(max(x.task.result.nbytes for x in in_order([node])))
        return super().known(node, role)

    def cast(self, x: Node, dtype: str) -> Node:
        if x.value is not None:
            self.check_constant(x.shape, dtype)
        return super().cast(x, dtype)

    def coordinates(self, x: Node, axis: int, dtype: str = "int64") -> Node:
        self.check_constant((x.shape[axis],), "int64")
        return super().coordinates(x, axis, dtype)

    def integers(self, node: Node, role: str) -> Shape:
        # These are sizes, axes or bounds, and a list takes far more memory than an array.
        self.expansion.check(more_operations=node.size)
        return super().integers(node, role)


@dataclass(frozen=True)
class Converter:
    """The converter of one ONNX operator, and the limits of what it supports.

    `convert(scope, *inputs, **attributes)` builds the node's first output, or all of them.

    Its keyword-only parameters are the attributes that it understands. Any other attribute is
    refused, so none can be dropped by mistake. `only` limits an attribute to some values.
    """

    convert: Callable[..., Any]
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    limits: str = ""  # for the manual, beyond what `only` says
    since: int = 0  # the first opset, where users might expect an earlier one
    takes_float16: bool = False  # if not, it gets those and bfloat16 operands as float32
    passed_on: frozenset[str] = frozenset()  # attributes that it hands to another converter
    size_operands: tuple[int, ...] = ()  # the positions of those that may be sizes from the data
    # It has subgraphs or sequences. So it takes a `StructureCall`, and works on padded tensors.
    is_structural: bool = False

    @cached_property
    def attributes(self) -> set[str]:
        return {*keywords(self.convert), *self.passed_on}

    def __call__(self, g: Scope, *operands: Node | None, **attributes: object) -> Node:
        """Converts the operator, and returns its first output."""
        return self.results(g, operands, attributes)[0]

    def results(
        self, g: Scope, operands: Sequence[Node | None], attributes: Mapping[str, object]
    ) -> Sequence[Node]:
        made = self.convert(g, *operands, **attributes)
        return [made] if isinstance(made, Node) else made

    def wrapped(
        self, convert: Callable[..., Node | Sequence[Node]], **only: tuple[object, ...]
    ) -> "Converter":
        """A converter with another function, which takes this one's attributes and limits."""
        return replace(
            self, convert=convert, only={**self.only, **only}, passed_on=frozenset(self.attributes)
        )


def only_floats(*operands: Node) -> None:
    for x in operands:
        if x.dtype not in FLOATS:
            raise Unsupported(f"{x.dtype} data")


def only_float32(*operands: Node) -> None:
    for x in operands:
        if x.dtype != "float32":
            raise Unsupported(f"{x.dtype} data")
