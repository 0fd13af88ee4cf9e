"""What the converter of an operator with subgraphs or sequences works with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx

from tilewright.graph.builder import is_known
from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.common.diagnostics import Diagnostics
from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.tensor import PaddedTensor
from tilewright.graph.model import Node, apply
from tilewright.graph.tensor import Array, Op, ShapeError, TensorType

Tensors = Sequence[PaddedTensor]


@dataclass(frozen=True, eq=False)
class Container(Op):
    """A sequence, or an optional without a value. It exists only while a model is imported.

    An optional with a value is just that value.
    """

    items: Tensors | None
    # In place of the items: all of them along a first axis, whose size may be a run-time one.
    rows: PaddedTensor | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((), "optional" if self.items is None else "sequence")

    def evaluate(self, *operands: Array) -> Array:
        raise ShapeError("it takes a sequence or an optional for a tensor")


def is_container(x: PaddedTensor) -> bool:
    return isinstance(x.node.op, Container)


class SubgraphFailed(Exception):
    """A subgraph cannot be imported. It has no problems if it only reads what has some."""

    def __init__(self, *problems: Diagnostics) -> None:
        self.problems = problems


@dataclass(frozen=True)
class StructureCall:
    """A node with subgraphs or sequences. Its operands and results are always padded tensors."""

    g: Scope
    b: PaddedBuilder
    loop_limit: int
    follows_sizes: bool  # if not, a size that depends on the data needs another import
    # Converts a subgraph on some arguments, in a block or else in line. It raises SubgraphFailed.
    run: Callable[[onnx.GraphProto, Tensors, BlockBuilder | None], list[PaddedTensor]]

    def container(self, items: Tensors | None) -> PaddedTensor:
        return PaddedTensor.fixed(apply(self.g.name, Container(items)))

    def sequence_of_rows(self, rows: PaddedTensor) -> PaddedTensor:
        return PaddedTensor.fixed(apply(self.g.name, Container((), rows)))

    @contextmanager
    def block(self, count: Node | int, condition: Node | None = None) -> Iterator[BlockBuilder]:
        """Opens a block, which keeps the sizes and the checks that arise in it."""
        around = self.b.sizes.blocks
        if around and condition and not is_known(condition):
            condition = around[-1].bind(condition)  # one of sizes alone would not nest the blocks
        block = BlockBuilder(self.g, count, condition)
        with self.b.sizes.inside(block):
            yield block
