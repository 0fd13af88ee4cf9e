"""Fused attention with an online softmax. The scores exist only for one tile, in the cache.

for each head, and each part of its queries, in parallel:
    pack the keys and values
    for each block of rows:
        for each block of keys, and each tile of those rows:
            unless a mask hides all of these keys from all of these rows:
                scores = steps(queries @ keys)
                raise each row's maximum, and shrink what it has summed so far to match
                sums += exp(scores - maximum) @ values
        divide the sums by the total of their weights
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import across_lanes, apply_steps, maximum
from tilewright.codegen.elementwise.transcendental import VANISHING, exp_of_negative
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, aligned
from tilewright.codegen.view import Output, View
from tilewright.search_space.cpu.attention_plan import AttentionPlan
from tilewright.search_space.cpu.packed_matrix import PackedMatrix
from tilewright.search_space.cpu.rounded_operands import Rounder
from tilewright.search_space.cpu.tiling import share

LOWEST = float(np.finfo(np.float32).min)  # a maximum starts here, so that -inf less it is not NaN
CHAINS = 4  # vectors that a pass over the scores takes side by side
ROUNDED_BOUND = 1.1  # covers what rounding adds to the bound on a product


def emit_attention(
    b: KernelBuilder, plan: AttentionPlan, inputs: Sequence[View], output: Output, threads: int
) -> None:
    tiles, block_tiles = plan.row_tiles, plan.block_tiles
    with b.parallel(plan.batch * plan.row_parts, threads) as item:
        batch, part = ir.unravel(item, plan.batch, plan.row_parts)
        head = _Head(b, plan, inputs, batch)
        head.pack_keys_and_values()
        first_tile, end_tile = share(tiles.count, plan.row_parts, part)
        with b.loop((end_tile - first_tile + (block_tiles - 1)) // block_tiles) as row_block:
            first = first_tile + row_block * block_tiles
            end = ir.smaller(first + block_tiles, end_tile)
            top = tiles.start(first)
            with b.loop(top, tiles.start(end)) as row:
                head.begin_row(row, row - top)
            for block, key, keys in head.key_blocks():
                with b.loop(first, end) as tile:
                    for row, rows in tiles.cases(b, tile):
                        head.attend(row, row - top, rows, block, key, keys)
            with b.loop(top, tiles.start(end)) as row:
                head.finish_row(row, row - top, output)


class _Head:
    """Emits the code for one head. A row of the current block of rows has a `slot` in scratch."""

    def __init__(
        self, b: KernelBuilder, plan: AttentionPlan, inputs: Sequence[View], batch: Index
    ) -> None:
        self.b, self.plan, self.batch, self.lanes = b, plan, batch, plan.target.lanes
        self.queries, self.keys, self.values, *self.others = inputs
        self.skips = plan.can_skip and plan.key_blocks.count > 1

        def scratch(*shape: int, dtype: str = "float32") -> View:
            return View.dense(b, b.local(dtype, math.prod(shape)), shape)

        blocks, slots = plan.key_blocks, plan.block_tiles * plan.row_tiles.size
        keys, values = self._key_matrix(blocks.size), self._value_matrix(blocks.size)
        self.packed_keys = scratch(blocks.count, keys.size, dtype=keys.dtype)
        self.packed_values = scratch(blocks.count, values.size, dtype=values.dtype)
        self.packed_queries = scratch(slots, keys.steps, dtype=keys.dtype)
        self.scores = scratch(plan.row_tiles.size, aligned(blocks.size, self.lanes))
        self.weights = self.scores
        if values.rounding:
            self.weights = scratch(plan.row_tiles.size, values.steps, dtype=values.dtype)
        self.shrinkage = scratch(plan.row_tiles.size)
        # For each slot: the largest score so far, the total of the weights by lane, and the sums.
        self.maxima, self.totals = scratch(slots), scratch(slots, self.lanes)
        self.sums = scratch(slots, aligned(plan.width, self.lanes))
        # No product exceeds the sum of a query's magnitudes times the largest magnitude of a key.
        self.query_bounds, self.key_bounds = scratch(slots), scratch(blocks.count)

    def key_blocks(self) -> Iterator[tuple[Index, Index, int]]:
        """Opens a loop over the blocks of keys, and yields (block, first key, keys)."""
        with self.b.loop(self.plan.key_blocks.count) as block:
            for key, keys in self.plan.key_blocks.cases(self.b, block):
                yield block, key, keys

    def pack_keys_and_values(self) -> None:
        for block, key, keys in self.key_blocks():
            packed_keys, packed_values = (
                x.address(block, 0) for x in (self.packed_keys, self.packed_values)
            )
            self._key_matrix(keys).pack(self.keys, (self.batch, 0, key), packed_keys)
            self._value_matrix(keys).pack(self.values, (self.batch, key, 0), packed_values)
            if self.skips:
                self.key_bounds.store((block,), self._key_bound(key, keys))

    def begin_row(self, row: Index, slot: Index) -> None:
        b, plan = self.b, self.plan

        def query(channel: Index, lanes: int) -> Value:
            return self.queries.load((self.batch, row, channel), lanes) * plan.op.scale

        if plan.query_rounding:
            Rounder(b, plan.query_rounding, plan.target).row(
                query, self.packed_queries.address(slot, 0)
            )
        else:
            for channel, lanes in b.spans(plan.size, self.lanes):
                self.packed_queries.store((slot, channel), query(channel, lanes))
        if self.skips:
            bound = b.variable(self._vector(0))
            for channel, lanes in b.spans(plan.size, self.lanes):
                bound.set(bound.get() + self._filled(ir.unary("abs", query(channel, lanes)), 0))
            self.query_bounds.store((slot,), across_lanes(Value.__add__, bound.get()))
        self.maxima.store((slot,), ir.constant(LOWEST, ir.Type("float32")))
        self.totals.store((slot, 0), self._vector(0))
        for column, _ in b.spans(self.sums.shape[1], self.lanes):
            self.sums.store((slot, column), self._vector(0))

    def attend(
        self, row: Index, slot: Index, rows: int, block: Index, key: Index, keys: int
    ) -> None:
        """Adds one block of keys to the sums of one tile of rows."""
        b, unroll = self.b, self.plan.config["unroll"]
        with b.when(self._is_visible(row, slot, rows, block, key, keys) if self.skips else True):
            queries = [self.packed_queries.address(slot + r, 0) for r in range(rows)]
            packed = self.packed_keys.address(block, 0)
            for column, count, products in self._key_matrix(keys).multiply(queries, packed, unroll):
                for r, product in enumerate(products):
                    scores = self._scores(ir.pick(product, 0, count), row + r, key + column)
                    self.scores.store((r, column), self._filled(scores, -math.inf))
            with b.loop(rows) as each:
                self._raise_maximum(each, slot + each, keys)
            with b.loop(rows) as each:
                self._weigh(each, slot + each, keys)
            weights = [self.weights.address(r, 0) for r in range(rows)]
            packed = self.packed_values.address(block, 0)
            for column, _, products in self._value_matrix(keys).multiply(weights, packed, unroll):
                for r, product in enumerate(products):
                    before = self.sums.load((slot + r, column), self.lanes)
                    self.sums.store(
                        (slot + r, column), ir.fma(before, self.shrinkage.load((r,)), product)
                    )

    def finish_row(self, row: Index, slot: Index, output: Output) -> None:
        b, op = self.b, self.plan.op
        total = across_lanes(Value.__add__, self.totals.load((slot, 0), self.lanes))
        # The total is 0 if all scores were -inf, and NaN if one was NaN or +inf.
        is_kept: ir.Condition = True
        if op.zeroes_nan:
            is_kept = ir.compare("unequal", total, 0) if op.products else total > 0
        if op.has_row_mask:
            is_kept &= ir.binary("xor", self.others[-1].load((self.batch, row, 0)), True)
        for kept in b.branches(is_kept):
            for column, lanes in b.spans(self.plan.width, self.lanes):
                if kept:
                    result = self.sums.load((slot, column), lanes) * ir.binary("div", 1, total)
                else:
                    result = self._zero_times_values(0, self.plan.keys, column, lanes)
                output.store((self.batch, row, column), result)

    def _scores(self, products: Value, row: Index, key: Index) -> Value:
        read = self.others[: len(self.others) - self.plan.op.has_row_mask]
        others = [x.load((self.batch, row, key), products.lanes) for x in read]
        unused = [products] * self.plan.op.has_row_mask  # keeps the positions of the steps' values
        return (
            apply_steps(self.plan.op.steps, [products, *others, *unused])
            if self.plan.op.steps
            else products
        )

    def _raise_maximum(self, r: Index, slot: Index, keys: int) -> None:
        """Takes a row's scores into its maximum. A NaN is passed over, and shows in the total."""
        b, before = self.b, self.maxima.load((slot,))
        chains = [b.variable(ir.splat(before, self.lanes)) for _ in range(CHAINS)]
        for first, vectors in b.spans(math.ceil(keys / self.lanes), CHAINS):
            for at, chain in enumerate(chains[:vectors]):
                chain.set(
                    _higher(
                        self.scores.load((r, (first + at) * self.lanes), self.lanes), chain.get()
                    )
                )
        a, c, d, e = (chain.get() for chain in chains)
        after = across_lanes(_higher, _higher(_higher(a, c), _higher(d, e)))
        self.maxima.store((slot,), after)
        is_first = self.plan.key_blocks.count == 1
        self.shrinkage.store(
            (r,), ir.constant(0, after.type) if is_first else exp_of_negative(before - after)
        )

    def _weigh(self, r: Index, slot: Index, keys: int) -> None:
        """Turns a row's scores into weights, and adds those to its total."""
        b, top = self.b, self.maxima.load((slot,))
        total = b.variable(self.totals.load((slot, 0), self.lanes) * self.shrinkage.load((r,)))
        for column, lanes in b.spans(aligned(keys, self.lanes), CHAINS * self.lanes):
            weights = exp_of_negative(self.scores.load((r, column), lanes) - top)
            self.scores.store((r, column), weights)
            vectors = (ir.pick(weights, at, self.lanes) for at in range(0, lanes, self.lanes))
            total.set(total.get() + functools.reduce(Value.__add__, vectors))
        self.totals.store((slot, 0), total.get())
        if rounding := self._value_matrix(keys).rounding:
            Rounder(b, rounding, self.plan.target).row(
                lambda key, lanes: self.scores.load((r, key), lanes), self.weights.address(r, 0)
            )

    def _is_visible(
        self, row: Index, slot: Index, rows: int, block: Index, key: Index, keys: int
    ) -> Value:
        """Whether any weight of a tile can be other than zero. If not, skipping it changes nothing.

        The steps are monotonic, so each score lies between those of the largest and the smallest
        product that the operands allow. Most visible tiles show it in their first vector.
        """
        b = self.b

        def may_count(r: Index, column: Index, lanes: int) -> Value:
            """1 for each score that may have a weight, and 0 for the others."""
            bound = self.query_bounds.load((slot + r,)) * self.key_bounds.load((block,))
            least = self.maxima.load((slot + r,)) + VANISHING
            ends = (ir.splat(bound * sign, lanes) for sign in (ROUNDED_BOUND, -ROUNDED_BOUND))
            high, low = (self._scores(end, row + r, key + column) < least for end in ends)
            hidden = high & low & (bound < math.inf)
            return self._filled(ir.select(hidden, ir.constant(0, bound.type), 1), 0)

        found = b.variable(may_count(rows - 1, 0, min(keys, self.lanes)))
        with b.when(across_lanes(_higher, found.get()) < 1), b.loop(rows) as r:
            for column, lanes in b.spans(keys, self.lanes):
                found.set(_higher(found.get(), may_count(r, column, lanes)))
        return across_lanes(_higher, found.get()) > 0

    def _key_bound(self, key: Index, keys: int) -> Value:
        """The largest magnitude in some keys. It is not finite unless they and their values are."""
        b, largest = self.b, self.b.variable(self._vector(0))
        with b.loop(keys) as k:
            for channel, lanes in b.spans(self.plan.size, self.lanes):
                x = self.keys.load((self.batch, channel, key + k), lanes, along=1)
                largest.set(maximum(largest.get(), self._filled(ir.unary("abs", x), 0)))
        for column, lanes in b.spans(self.plan.width, self.lanes):
            largest.set(
                largest.get() + self._filled(self._zero_times_values(key, keys, column, lanes), 0)
            )
        return across_lanes(maximum, largest.get())

    def _zero_times_values(self, key: Index, keys: int, column: Index, lanes: int) -> Value:
        """The sum of some values with weights of zero: NaN if one of them is not finite."""
        total = self.b.variable(ir.constant(0, ir.Type("float32", lanes)))
        with self.b.loop(keys) as k:
            total.set(
                ir.fma(self.values.load((self.batch, key + k, column), lanes), 0, total.get())
            )
        return total.get()

    def _key_matrix(self, keys: int) -> PackedMatrix:
        plan = self.plan
        return PackedMatrix(
            self.b, plan.target, plan.size, keys, plan.config["key_vectors"], plan.query_rounding
        )

    def _value_matrix(self, keys: int) -> PackedMatrix:
        plan = self.plan
        rounding = plan.value_rounding and replace(plan.value_rounding, depth=keys)
        return PackedMatrix(
            self.b, plan.target, keys, plan.width, plan.config["value_vectors"], rounding
        )

    def _vector(self, number: float) -> Value:
        return ir.constant(number, ir.Type("float32", self.lanes))

    def _filled(self, x: Value, number: float) -> Value:
        """A whole vector that starts with x, and has a number in its other lanes."""
        if x.lanes == self.lanes:
            return x
        if x.lanes == 1:
            return ir.vector([x, *[ir.constant(number, x.type)] * (self.lanes - 1)])
        return ir.shuffle(
            x, ir.constant(number, x.type), (min(at, x.lanes) for at in range(self.lanes))
        )


def _higher(a: Value, b: Value) -> Value:
    """The larger value, or b if either is NaN."""
    return ir.select(a > b, a, b)
