"""The plan of fused attention: its sizes, and how a configuration divides them."""

from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen.targets.target import Target
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.rounding import Rounding
from tilewright.graph.task import Task
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.tiling import Tiling
from tilewright.search_space.template import Config


@dataclass(frozen=True)
class AttentionPlan:
    """`batch` heads, each of [queries, size] by [size, keys], and then by [keys, width]."""

    task: Task
    config: Config
    target: Target

    @cached_property
    def op(self) -> Attention:
        assert isinstance(self.task.op, Attention)
        return self.task.op

    @property
    def batch(self) -> int:
        return self.task.result.shape[0]

    @property
    def queries(self) -> int:
        return self.task.result.shape[1]

    @property
    def width(self) -> int:
        return self.task.result.shape[2]

    @property
    def size(self) -> int:
        return self.task.operands[1].shape[1]

    @property
    def keys(self) -> int:
        return self.task.operands[1].shape[2]

    @property
    def query_rounding(self) -> Rounding | None:
        return self.op.products.rounding(self.size) if self.op.products else None

    @property
    def value_rounding(self) -> Rounding | None:
        return self.op.value_products.rounding(self.keys) if self.op.value_products else None

    @cached_property
    def can_skip(self) -> bool:
        """Whether an operand of the scores differs between keys, and so may hide some."""
        accesses = [x.access for x in self.task.operands[3:]]
        return any(stride for own in accesses if own for _, stride in own.axes[2])

    @cached_property
    def row_tiles(self) -> Tiling:
        return Tiling(self.queries, self.config["rows"], even=True)

    @cached_property
    def key_blocks(self) -> Tiling:
        return Tiling(self.keys, self.config["key_block"])

    @property
    def row_parts(self) -> int:
        """The parallel parts of a head's queries. Each packs the keys and values for itself."""
        return int(min(self.config["row_parts"], self.row_tiles.count))

    @property
    def block_tiles(self) -> int:
        """The row tiles that take each block of keys in turn, while it is in the cache."""
        return int(min(self.config["row_block"], ceil_div(self.row_tiles.count, self.row_parts)))
