"""Attention for a few queries, as in generating text. It reads the keys and values in place, once.

for each head of the keys and values, and each part of its keys, in parallel:
    for each block of those keys, and each tile of the queries that share them:
        scores = steps(the dot product of each query and each key)
        raise each row's maximum, and shrink what it has summed so far to match
        sums += exp(scores - maximum) @ values
merge the parts, and divide the sums by the total of their weights
"""

import itertools
from collections.abc import Sequence
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import extended, lane_sums
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, aligned
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.attention import FEWEST_PACKED_QUERIES, Attention
from tilewright.graph.strided import Strided
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.attention_head import AttentionHead, each_head
from tilewright.search_space.cpu.attention_plan import SOFTMAX_CYCLES, AttentionPlan, is_padded
from tilewright.search_space.cpu.attention_softmax import OnlineSoftmax, local_view
from tilewright.search_space.cpu.microkernel import LINE
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    SMALL_SWEEP,
    RegisterTile,
    Tiling,
    product_cycles,
    share,
    tile_count,
    tile_features,
    tile_heights,
    too_many_registers,
    widths,
)
from tilewright.search_space.template import Config, Knobs, Template, at_most, doublings, up_to

MOST_PADDED_QUERIES = 32  # for which it competes, if a call may have fewer
MOST_ROWS, MOST_VECTORS = 6, 8  # of a tile
KEY_BLOCKS = (16, 32, 64, 128, 256)
USUAL_KEYS = 64  # in a block
FEWEST_PART_KEYS = 32
SMALL_CACHE = 8192  # numbers in the keys and values, below which a second thread does not pay
LANE_SUM_CYCLES = 1.5  # to add up the lanes of one dot product


class DotAttention(Template):
    """The CPU template that computes attention for a few queries, without packing."""

    name = "attention.dot"
    operators = (Attention,)
    op: Attention

    def plan(self, config: Config) -> AttentionPlan:
        return AttentionPlan(self.task, config, self.target, joins_heads=True)

    @cached_property
    def _sizes(self) -> AttentionPlan:
        return self.plan({})

    def applies(self) -> bool:
        most = MOST_PADDED_QUERIES if is_padded(self.task) else FEWEST_PACKED_QUERIES - 1
        keys, values = (x.access or Strided.whole(x.shape) for x in self.task.operands[1:3])
        in_rows = keys.is_contiguous_along(1) and values.is_contiguous_along(2)
        return in_rows and self._sizes.queries <= most and not self.op.products

    def estimated_efficiency(self) -> float:
        """Above that of `attention.fused` where there are too few queries to repay its packing."""
        return 2 if self._sizes.queries <= FEWEST_PACKED_QUERIES else 0.5

    def knobs(self) -> Knobs:
        p = self._sizes
        return {
            "rows": tile_heights(p.rows, MOST_ROWS),
            "keys": doublings(min(self.lanes, MOST_VECTORS)),
            "value_vectors": up_to(min(MOST_VECTORS, ceil_div(p.width, self.lanes))),
            "key_block": tuple(n for n in KEY_BLOCKS if n < 2 * max(p.keys, KEY_BLOCKS[0])),
            "key_parts": doublings(
                min(2 * self.target.threads, ceil_div(p.keys, FEWEST_PART_KEYS))
            ),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        vectors = max(config["keys"], config["value_vectors"])
        return too_many_registers(self.target, config["rows"], vectors)

    def default_threads(self) -> int:
        """It goes by the size of the keys and values too, since it waits for them."""
        p = self._sizes
        read = p.heads * p.typical_keys * (p.size + p.width)
        return max(super().default_threads(), at_most(self.thread_counts(), read // SMALL_CACHE))

    def fallback(self) -> Config:
        p, knobs, threads = self._sizes, self.knobs(), self.default_threads()
        names = ("rows", "keys", "value_vectors")
        tiles = (
            dict(zip(names, values, strict=True))
            for values in itertools.product(*(knobs[name] for name in names))
        )

        def busiest_share(parts: int) -> float:
            """The heads that the busiest thread takes, and a little more for merging parts."""
            return ceil_div(p.heads * parts, threads) / parts * (1 + parts / 16)

        return {
            **min((tile for tile in tiles if not self.rejects(tile)), key=self._key_cycles),
            "key_block": at_most(knobs["key_block"], USUAL_KEYS),
            "key_parts": min(map(int, knobs["key_parts"]), key=busiest_share),
            "threads": threads,
        }

    def estimated_cycles(self) -> float:
        return self._cycles(self.fallback())

    def _cycles(self, config: Config) -> float:
        """The modelled cycles of the whole kernel, summed over the threads."""
        return self._sizes.heads * self._sizes.keys * self._key_cycles(config)

    def _key_cycles(self, config: Config) -> float:
        """The modelled cycles for one key of one head, if it is in the cache."""
        p, height, keys = self._sizes, config["rows"], config["keys"]
        rows, vectors = aligned(p.rows, height), ceil_div(p.width, self.lanes)
        dots = ceil_div(p.size, self.lanes) * product_cycles(rows, keys, height, keys) / keys
        sums = product_cycles(rows, vectors, height, config["value_vectors"])
        return float(dots + sums + rows * (LANE_SUM_CYCLES + SOFTMAX_CYCLES / self.lanes))

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        plan, parts, threads = self.plan(config), config["key_parts"], self.parallel(config)
        if parts == 1:
            for head, _ in each_head(b, plan, inputs, output, 1, threads):
                softmax = _InPlaceHead(head).attend_to(0, head.key_count)
                with b.loop(head.rows) as row:
                    softmax.finish(row, row)
            return
        # Whole cache lines, so that no two threads write to one.
        record = aligned(aligned(plan.width, self.lanes) + 2, LINE)
        records = View.scratch(b, "float32", (plan.heads, parts, plan.rows, record))
        for head, part in each_head(b, plan, inputs, output, parts, threads):
            vectors = share(tile_count(head.key_count, self.lanes), parts, part)
            first, end = (ir.smaller(x * self.lanes, head.key_count) for x in vectors)
            softmax = _InPlaceHead(head).attend_to(first, end)
            with b.loop(head.rows) as row:
                softmax.save(row, records.address(head.number, part, row, 0))
        is_small = self.task.result.size * parts < SMALL_SWEEP
        for head, _ in each_head(b, plan, inputs, output, 1, 1 if is_small else threads):
            softmax = OnlineSoftmax(head, slots=1)
            with b.loop(head.rows) as row:
                softmax.begin(0)
                with b.loop(parts) as part:
                    softmax.merge(0, records.address(head.number, part, row, 0))
                softmax.finish(row, 0)

    def features(self, config: Config) -> dict[str, float]:
        p = self.plan(config)
        block_bytes = p.key_blocks.size * (p.size + p.width) * FLOAT
        return {
            **tile_features(self.target, config["rows"], config["keys"]),
            **self.balance(config, p.heads * config["key_parts"]),
            "modelled_peak": self.task.multiplies / self.lanes / 2 / self._cycles(config),
            "panel_over_l1": block_bytes / self.target.machine.l1,
        }


class _InPlaceHead:
    """Emits the code for one head. Each row has the slot of its own number."""

    def __init__(self, head: AttentionHead) -> None:
        b, plan = head.b, head.plan
        self.b, self.plan, self.head, self.lanes = b, plan, head, plan.target.lanes
        self.height, slots = plan.row_tiles.size, plan.row_tiles.extent
        self.queries = local_view(b, slots, aligned(plan.size, self.lanes))
        self.softmax = OnlineSoftmax(head, slots)
        self.scores = self.softmax.scores

    def attend_to(self, first: Index, end: Index) -> OnlineSoftmax:
        """Returns the sums of all rows over a range of keys, which starts at a whole vector."""
        b, head, softmax, size = self.b, self.head, self.softmax, self.plan.key_blocks.size
        with b.loop(head.row_tiles * self.height) as row:
            for channel, lanes in b.spans(self.plan.size, self.lanes):
                query = head.query(row, channel, lanes)
                self.queries.store((row, channel), extended(query, self.lanes))
            softmax.begin(row)
        with b.loop(tile_count(end - first, size)) as block, b.loop(head.row_tiles) as tile:
            key, top = first + block * size, tile * self.height
            keys = ir.smaller(end - key, size)
            self._multiply_keys(top, key, keys)
            with b.loop(self.height) as r:
                self._apply_steps(r, top + r, key, keys)
                softmax.hide_padding(r, keys)
                softmax.raise_maximum(r, top + r, keys)
            with b.loop(self.height) as r:
                softmax.weigh(r, top + r, keys)
            self._add_values(top, key, keys)
        return softmax

    def _multiply_keys(self, top: Index, first: Index, keys: Index) -> None:
        """Stores a tile's products with some keys, of which the last repeats to fill a vector."""
        b, head, count = self.b, self.head, self.plan.config["keys"]
        with b.loop(tile_count(keys, self.lanes) * (self.lanes // count)) as step:
            own = [first + ir.smaller(step * count + at, keys - 1) for at in range(count)]
            with b.when(top < 1):  # the first tile fetches the values for all
                for key, column in itertools.product(own, range(0, self.plan.width, LINE)):
                    b.prefetch(head.values.address(head.batch, key, column))
            tile = RegisterTile(b, "float32", self.height, [self.lanes] * count)
            for channel, lanes in b.spans(self.plan.size, self.lanes):
                self._add_channels(tile, top, own, channel, lanes)
            products = lane_sums([total.get() for row in tile.sums for total in row])
            for r in range(self.height):
                self.scores.store((r, step * count), ir.vector(products[r * count :][:count]))

    def _add_channels(
        self, tile: RegisterTile, top: Index, keys: Sequence[Index], channel: Index, lanes: int
    ) -> None:
        """Adds one vector of channels to the dot products of a tile's queries and some keys."""
        tile.add_products(
            lambda r: self.queries.load((top + r, channel), self.lanes),
            lambda at: extended(self.head.key(keys[at], channel, lanes), self.lanes),
        )

    def _apply_steps(self, r: Index, row: Index, first: Index, keys: Index) -> None:
        """Turns a line of products into scores. It reads no operand beyond the keys' capacity."""
        if not self.plan.op.steps:
            return
        vectors = Tiling(self.plan.keys, self.lanes)
        with self.b.loop(tile_count(keys, self.lanes)) as vector:
            index = (r, vector * self.lanes)
            for key, lanes in vectors.cases(self.b, first // self.lanes + vector):
                scores = self.head.scores(self.scores.load(index, lanes), row, key)
                self.scores.store(index, extended(scores, self.lanes))

    def _add_values(self, top: Index, first: Index, keys: Index) -> None:
        """Adds some values, times their weights, to a tile's sums."""
        b, plan = self.b, self.plan
        for column, count in b.spans(plan.width, plan.config["value_vectors"] * self.lanes):
            vectors = widths(count, self.lanes)
            tile = RegisterTile(b, "float32", self.height, [self.lanes] * len(vectors))
            with b.loop(first, first + keys) as key:
                self._add_value(tile, key, key - first, column, vectors)
            for offset, products in tile.results(sum(tile.lanes)):
                self.softmax.add(top, column + offset, products)

    def _add_value(
        self, tile: RegisterTile, key: Index, position: Index, column: Index, vectors: Sequence[int]
    ) -> None:
        """Adds some vectors of one value, whose weights are at a position in the block."""

        def numbers(at: int) -> Value:
            own = self.head.value(key, column + at * self.lanes, vectors[at])
            return extended(own, self.lanes)

        tile.add_products(lambda r: self.scores.load((r, position)), numbers)
