"""The CPU templates for convolutions with compressed weights and many channels."""

from collections.abc import Hashable

import numpy as np

from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.graph.ops.encoded import Encoded
from tilewright.graph.ops.layers import Conv
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.compressed import (
    CompressedLayerTemplate,
    locate_tap,
)
from tilewright.search_space.cpu.compressed_dense import CompressedGemm
from tilewright.search_space.cpu.compressed_winograd import (
    DecodedWeights,
    DecodingPlan,
    guard_offset,
)
from tilewright.search_space.cpu.conv_direct import Direct
from tilewright.search_space.cpu.conv_winograd import CAUTION, LEAST_CHANNELS, Winograd
from tilewright.search_space.cpu.tiling import FLOAT, memory_cycles
from tilewright.search_space.cpu.winograd_guard import channel_gains
from tilewright.search_space.cpu.winograd_plan import Plan
from tilewright.search_space.geometry import Geometry
from tilewright.search_space.layer_template import WEIGHTS
from tilewright.search_space.template import Config, Knobs, at_most

BLOCK_TILES = 64  # that share one transform of the weights, in the fallback


class WithGuardTables(CompressedLayerTemplate):
    """The base of the templates whose packed values may end in the tables of Winograd's guard.

    A direct kernel has them too, so that layers that share weights store them once with either.
    """

    geometry: Geometry

    @property
    def has_guard_tables(self) -> bool:
        """Whether Winograd could run these weights.

        The gains must follow from the values alone, as they do if each filter has a single scale.
        """
        g, weights = self.geometry, self.weights
        ordinary = isinstance(g.op, Conv) and g.y.stride == g.x.stride == 1
        wide = g.product.taps > 1 and min(g.inputs, g.outputs) >= LEAST_CHANNELS
        one_scale = len(weights.parameters) == 1 and weights.format.block[0] >= weights.shape[1]
        return ordinary and wide and (one_scale or not weights.parameters)

    def pack(self, config: Config, position: int, array: Array) -> Array:
        packed, g = super().pack(config, position, array), self.geometry
        if position != WEIGHTS or not self.has_guard_tables:
            return packed
        with np.errstate(all="ignore"):
            gains = channel_gains(g.by_phase(Encoded(self.op.format.storage, array).decoded))
        tables = np.append(1, gains).astype(np.float32).view(packed.dtype)
        gap = np.zeros(guard_offset(self.weights) // packed.itemsize - packed.size, packed.dtype)
        return np.concatenate([packed, gap, tables])

    def packing(self, config: Config) -> Hashable:
        return super().packing(config), self.has_guard_tables

    def packed_size(self, config: Config, position: int) -> int:
        if position != WEIGHTS or not self.has_guard_tables:
            return super().packed_size(config, position)
        tables = (1 + self.geometry.groups * self.geometry.inputs) * FLOAT
        return (guard_offset(self.weights) + tables) // self.weights.values.itemsize


class CompressedConv(WithGuardTables, CompressedGemm, Direct):
    """The CPU template for a direct convolution with compressed weights."""

    name = "conv.compressed"

    def locate(self, b: KernelBuilder, batch: Index, tap: Index) -> tuple[Index, Index]:
        return locate_tap(b, self.geometry, batch, tap)


class CompressedWinograd(WithGuardTables, Winograd):
    """The CPU template for Winograd convolution that transforms compressed weights as it runs."""

    name = "conv.winograd_compressed"

    def applies(self) -> bool:
        return super().applies() and self.has_guard_tables

    def plan(self, config: Config) -> DecodingPlan:
        return DecodingPlan(self.geometry, config, self.target, weights=self.weights)

    def transformed(self, b: KernelBuilder, plan: Plan, weights: Value) -> DecodedWeights:
        return DecodedWeights(b, self.plan(plan.config), weights)

    def estimated_efficiency(self) -> float:
        direct = self.task.multiplies / self.lanes / 2
        return memory_cycles(self.target, direct, self.weights.nbytes) / self.estimated_cycles()

    def estimated_cycles(self) -> float:
        return self.plan(self.fallback()).cycles / CAUTION

    def knobs(self) -> Knobs:
        return {**super().knobs(), "prefetch": ("none", "next")}

    def _config_for(self, height: int, width: int) -> Config:
        """The fallback for a size of tile. Each block transforms the weights, so they are few."""
        config, knobs = super()._config_for(height, width), self.knobs()
        plan, threads = self.plan(config), config["threads"]
        few = plan.rows.extent <= BLOCK_TILES
        parts = ceil_div(threads, self.geometry.groups) if few else 1
        return {
            **config,
            "row_block": at_most(knobs["row_block"], ceil_div(BLOCK_TILES, config["rows"])),
            "column_parts": at_most(knobs["column_parts"], parts),
        }
