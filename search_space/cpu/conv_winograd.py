"""Winograd convolution: F(2,3), F(4,3) and their relatives, with far fewer multiplications.

Tiles of the image are transformed, multiplied by transformed weights, and transformed back. That
also serves the phases of a transposed convolution, and a strided one once its stride is folded
into the channels. The price is larger weights and a little more rounding, which
`winograd_guard` keeps small for every window.

In 3-D a tile still lies in one plane. The planes under its windows count as further channels.
In 1-D so do the segments of a long filter, and a dilated filter has interleaved tiles.
"""

import itertools
import math
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Convolution
from tilewright.graph.ops.rounded import Rounded
from tilewright.graph.ops.winograd import MOST_LINE_PRODUCTS, MOST_PRODUCTS
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.microkernel import PREFETCHES
from tilewright.search_space.cpu.narrow_products import NarrowProducts
from tilewright.search_space.cpu.padding import framed
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    MOST_ROWS,
    best_tile,
    memory_cycles,
    tile_features,
    too_many_registers,
)
from tilewright.search_space.cpu.winograd_guard import GuardTables
from tilewright.search_space.cpu.winograd_kernel import TransformedWeights, emit_winograd
from tilewright.search_space.cpu.winograd_plan import Plan, segment_taps
from tilewright.search_space.geometry import Geometry, Sweep
from tilewright.search_space.layer_template import LayerTemplate
from tilewright.search_space.template import (
    Config,
    Knobs,
    at_most,
    doublings,
    filled,
    up_to,
)

LEAST_CHANNELS = 8  # in and out; with fewer, the transforms cost more than they save
ONE_BLOCK = 50  # the most tiles that form a single block when the weights are large
CAUTION = 0.88  # an untuned layer takes on larger weights only for a clear gain


class Winograd(LayerTemplate):
    """The CPU template for Winograd convolution with constant float weights."""

    name = "conv.winograd"
    activates_data = True

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.task)

    def plan(self, config: Config) -> Plan:
        return Plan(self.geometry, config, self.target)

    @property
    def tile_target(self) -> Target:
        """The target, with its register count reduced to what a tile may use."""
        return self.target

    def tile_sizes(self, sweep: Sweep) -> tuple[int, ...]:
        taps = segment_taps(self.geometry, sweep)
        is_long = self.geometry.is_line and taps > 3  # a shorter filter gains too little from more
        most = MOST_LINE_PRODUCTS if is_long else MOST_PRODUCTS
        return up_to(min(ceil_div(sweep.positions, sweep.step), most - taps + 1) if taps > 1 else 1)

    def applies(self) -> bool:
        op, weights = self.unwrapped_op, self.task.operands[1]
        if not (self.target.winograd and isinstance(op, Convolution)) or op.plain:
            return False
        g = self.geometry
        sizes = [max(self.tile_sizes(sweep), default=0) for sweep in (g.y, g.x)]
        wide = min(g.inputs * g.y.stride * g.x.stride, g.outputs) >= LEAST_CHANNELS
        interleaves = g.is_line and g.x.stride == g.x.phases == 1
        fits = (
            g.y.step == 1 and (g.x.step == 1 or interleaves) and min(sizes) >= 1 and max(sizes) >= 2
        )
        return weights.constant and self.sum_dtype == "float32" and wide and fits

    def estimated_efficiency(self) -> float:
        direct = self.task.multiplies / self.lanes / 2
        direct = memory_cycles(self.target, direct, self.task.operands[1].nbytes)
        return CAUTION * direct / self.plan(self.fallback()).cycles

    def estimated_cycles(self) -> float:
        return self.plan(self.fallback()).cycles / CAUTION

    def knobs(self) -> Knobs:
        g, vectors = self.geometry, ceil_div(self.geometry.outputs, self.lanes)
        return {
            "tile_height": self.tile_sizes(g.y),
            "tile_width": self.tile_sizes(g.x),
            "rows": up_to(MOST_ROWS),
            "vectors": up_to(min(vectors, 8)),
            "row_block": (1, 2, 3, 4, 6, 8, 12, 16),
            "column_block": doublings(vectors),
            "column_parts": doublings(min(vectors, 2 * self.target.threads)),
            "unroll": (1, 2, 4, 8),
            "prefetch": PREFETCHES,
            "source": ("copy",) if self.task.operands[0].layout else ("in_place", "copy"),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        if config["tile_height"] == config["tile_width"] == 1:
            return "a tile of one output saves nothing"
        return too_many_registers(self.tile_target, config["rows"], config["vectors"])

    def fallback(self) -> Config:
        return self._fallback

    @cached_property
    def _fallback(self) -> Config:
        sizes = itertools.product(
            self.tile_sizes(self.geometry.y), self.tile_sizes(self.geometry.x)
        )
        configs = [self._config_for(*size) for size in sizes if size != (1, 1)]
        return min(configs, key=lambda config: self.plan(config).cycles)

    def _config_for(self, height: int, width: int) -> Config:
        g, knobs, threads = self.geometry, self.knobs(), self.default_threads()
        sized = self.plan({"tile_height": height, "tile_width": width})
        tiles = math.prod(sized.grid)
        rows, vectors = best_tile(self.tile_target, tiles, ceil_div(g.outputs, self.lanes))
        # Every block reads all the weights. If those come from beyond the second-level cache, it
        # needs more tiles to be worth that. With few tiles, the threads share out the columns, and
        # large weights pass through just once.
        weight_bytes = sized.points * sized.steps * g.outputs * FLOAT
        block = 12 if weight_bytes < 1.25 * self.target.machine.l2 else 24
        few = tiles < 24 * threads
        if weight_bytes > 2 * self.target.machine.l2 and tiles <= ONE_BLOCK:
            few, block = True, 2 * tiles
        if g.is_line and self.task.extents and weight_bytes > self.target.machine.l2:
            few, block = True, ONE_BLOCK  # the true length may be a small part of the padded one
        parts = ceil_div(threads, math.prod(sized.batch)) if few else 1
        return {
            **sized.config,
            "rows": rows,
            "vectors": vectors,
            "row_block": at_most(knobs["row_block"], ceil_div(block, rows)),
            "column_block": at_most(knobs["column_block"], 64 // (vectors * self.lanes)),
            "column_parts": at_most(knobs["column_parts"], parts),
            "unroll": 4,
            "prefetch": "next",
            "source": knobs["source"][-1 if g.inputs < LEAST_CHANNELS else 0],
            "threads": threads,
        }

    def canonical(self, config: Config) -> Config:
        plan = self.plan(config)
        blocks = {"row_block": plan.turns, "column_block": plan.chunk}
        return {
            **config,
            **blocks,
            "rows": plan.rows.lengths[0][0],
            "column_parts": plan.column_parts,
        }

    def pack_weights(self, config: Config, weights: Array) -> Array:
        tables = GuardTables.pack(self.geometry, self.lanes, weights)
        return np.concatenate([tables, self.plan(config).pack(weights).ravel()])

    def pack_cache_key(self, config: Config) -> Hashable:
        return config["tile_height"], config["tile_width"], self.plan(config).packed_shape

    def packed_size(self, config: Config, position: int) -> int:
        tables = GuardTables.size(self.geometry, self.lanes)
        return tables + math.prod(self.plan(config).packed_shape)

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        g, plan, threads = self.geometry, self.plan(config), self.parallel(config)
        image, output = data.grouped(*g.image_axes), output.grouped(*g.image_axes)
        if plan.framed:
            height, width = (
                max(
                    s.padded_size,
                    s.before
                    + max(s.starts)
                    + (n * f.outputs + (segments * f.taps - 1) * s.step) * s.stride,
                )
                for s, f, n, segments in zip(
                    (g.y, g.x), (plan.y, plan.x), plan.grid[2:], (1, plan.segments), strict=True
                )
            )
            size = (g.z.padded_size, height, width)
            image = framed(b, g, image, output, size, self.lanes, threads)
        emit_winograd(b, plan, image, self.transformed(b, plan, weights), output, threads)

    def transformed(self, b: KernelBuilder, plan: Plan, weights: Value) -> TransformedWeights:
        return TransformedWeights(b, plan, weights)

    def unrolled_size(self, config: Config) -> int:
        return int(config["unroll"] * self.plan(config).rows.lengths[0][0] * config["vectors"])

    def features(self, config: Config) -> dict[str, float]:
        g, plan, machine = self.geometry, self.plan(config), self.target.machine
        rows, vectors = plan.rows.lengths[0][0], config["vectors"]
        scratch = math.prod(plan.spread_shape) + math.prod(plan.products_shape)
        inside = filled(g.y.positions, plan.y.outputs) * filled(g.x.positions, plan.x.outputs)
        passes = plan.row_blocks if 2 * plan.weight_bytes > machine.l2 else 1
        return {
            **tile_features(self.target, rows, vectors),
            **self.balance(config, math.prod(plan.items)),
            "modelled_peak": self.task.multiplies / self.lanes / 2 / plan.cycles,
            "tile_fill": inside * filled(g.outputs, plan.columns.size),
            "points": plan.points,
            "transform_share": plan.transform_cycles / plan.cycles,
            "weight_bytes_per_cycle": plan.weight_bytes / plan.product_cycles,
            "far_weights_per_fma": plan.weight_bytes * passes / plan.product_cycles / 2,
            "steps": plan.steps,
            "unrolled_fmas": self.unrolled_size(config),
            "panel_over_l1": plan.steps * plan.columns.size * FLOAT / machine.l1,
            "block_data_over_l2": scratch * FLOAT / machine.l2,
            "block_weights_over_l2": plan.weight_bytes / plan.column_parts / machine.l2,
            "rows_per_weight_pass": plan.rows.extent / plan.row_blocks,
            "columns_per_data_pass": plan.chunk * plan.columns.size,
        }


class RoundedWinograd(Winograd):
    """Winograd convolution under an error budget: with narrow products, or with larger tiles.

    The tile's size decides the error, so it belongs to the task and is not searched for.
    """

    name = "conv.winograd_rounded"
    operators = (Rounded,)
    op: Rounded

    def applies(self) -> bool:
        return self.op.products.tile > 0 and super().applies()

    def tile_sizes(self, sweep: Sweep) -> tuple[int, ...]:
        return (self.op.products.tile,)

    @cached_property
    def _narrow(self) -> NarrowProducts | None:
        rounding = self.op.products.rounding(self.geometry.inputs)
        return NarrowProducts(rounding, self.target) if rounding else None

    def plan(self, config: Config) -> Plan:
        return Plan(
            self.geometry, config, self.target, self._narrow.rounding if self._narrow else None
        )

    def fallback(self) -> Config:
        usual = super().fallback()
        return {**usual, "unroll": self._narrow.usual_unroll} if self._narrow else usual

    @property
    def tile_target(self) -> Target:
        return self._narrow.tile_target if self._narrow else self.target

    @property
    def extra_features(self) -> tuple[str, ...]:
        return self._narrow.features if self._narrow else ()
