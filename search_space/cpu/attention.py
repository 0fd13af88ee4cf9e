"""The template of fused attention: its knobs, fallback and modelled time."""

from collections.abc import Sequence
from functools import cached_property

from tilewright.codegen.ir.builder import KernelBuilder, aligned
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.attention import Attention
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.attention_kernel import emit_attention
from tilewright.search_space.cpu.attention_plan import SOFTMAX_CYCLES, AttentionPlan, is_padded
from tilewright.search_space.cpu.narrow_products import NarrowProducts
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    product_cycles,
    tile_features,
    tile_heights,
    too_many_registers,
)
from tilewright.search_space.template import Config, Knobs, Template, at_most, doublings, up_to

KEY_BLOCKS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
USUAL_KEYS = 288  # in a block. Up to half as many again are still taken as one.
# A block is skipped only if a mask hides all of it. Trials have random masks, and cannot show that.
MOST_MASKED_KEYS = 256
ROW_CYCLES = 25  # for the softmax of a row of a block, besides its vectors
PACKING_CYCLES = 0.7  # for a key's or a value's number
MOST_ROWS = 12  # of a tile


class FusedAttention(Template):
    """The CPU template that computes attention a block of keys at a time."""

    name = "attention.fused"
    operators = (Attention,)
    op: Attention

    def plan(self, config: Config) -> AttentionPlan:
        return AttentionPlan(self.task, config, self.target, joins_heads=is_padded(self.task))

    @cached_property
    def _sizes(self) -> AttentionPlan:
        return self.plan({})

    @cached_property
    def _narrow(self) -> list[NarrowProducts]:
        """The products of queries and keys and those of weights and values, if they are narrow."""
        roundings = (self._sizes.query_rounding, self._sizes.value_rounding)
        return [NarrowProducts(rounding, self.target) for rounding in roundings if rounding]

    @property
    def _tile_target(self) -> Target:
        return min(
            (x.tile_target for x in self._narrow),
            key=lambda t: t.isa.registers,
            default=self.target,
        )

    @property
    def extra_features(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for own in self._narrow for name in own.features))

    def knobs(self) -> Knobs:
        p = self._sizes
        most = min(
            p.keys,
            MOST_MASKED_KEYS if p.can_skip and p.keys > 1.5 * USUAL_KEYS else max(KEY_BLOCKS),
        )
        key_blocks = (*(n for n in KEY_BLOCKS if n < most), most)
        if p.value_rounding:  # a block has whole groups of the keys that share a scale
            group = p.value_rounding.channels
            key_blocks = (group,)
            if self.op.key_capacity:
                key_blocks = tuple(range(group, min(aligned(p.keys, group), USUAL_KEYS) + 1, group))
        return {
            "rows": tile_heights(p.rows, MOST_ROWS),
            "key_vectors": up_to(min(4, ceil_div(p.keys, self.lanes))),
            "value_vectors": up_to(min(4, ceil_div(p.width, self.lanes))),
            "key_block": key_blocks,
            "row_block": doublings(min(32, ceil_div(p.rows, 4))),
            "row_parts": doublings(min(ceil_div(p.rows, MOST_ROWS), 4 * self.target.threads)),
            "unroll": (1, 2, 4),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        vectors = max(config["key_vectors"], config["value_vectors"])
        return too_many_registers(self._tile_target, config["rows"], vectors)

    def fallback(self) -> Config:
        return self._fallback

    @cached_property
    def _fallback(self) -> Config:
        p, knobs, threads = self._sizes, self.knobs(), self.default_threads()
        keys = p.keys if p.keys <= 1.5 * USUAL_KEYS else USUAL_KEYS // (2 if p.can_skip else 1)
        config = {
            "key_block": at_most(knobs["key_block"], keys),
            "row_block": at_most(knobs["row_block"], 16),
            "unroll": self._narrow[0].usual_unroll if self._narrow else 4,
            "threads": threads,
        }
        tiles = (
            {"rows": rows, "key_vectors": across, "value_vectors": along}
            for rows in knobs["rows"]
            for across in knobs["key_vectors"]
            for along in knobs["value_vectors"]
        )
        configs = [
            {**config, **tile, "row_parts": parts}
            for tile in tiles
            if not self.rejects(tile)
            for parts in knobs["row_parts"]
        ]
        return min(configs, key=self._elapsed_cycles)

    def canonical(self, config: Config) -> Config:
        plan = self.plan(config)
        return {**config, "row_block": plan.block_tiles, "row_parts": plan.row_parts}

    def estimated_cycles(self) -> float:
        return self._cycles(self.fallback())

    def _cycles(self, config: Config) -> float:
        """The modelled cycles of the whole kernel, summed over the threads."""
        p = self.plan(config)
        steps = [2 * own.vector_cycles for own in self._narrow] or [p.size, p.keys]
        # A run-time count of rows or keys leaves half a tile empty, on average.
        rows = p.row_tiles.extent + config["rows"] // 2 * bool(self.task.extents)
        spare_keys = config["key_vectors"] * self.lanes / 2 * bool(self.op.key_capacity)

        def product(columns: int, vectors: int) -> float:
            # Among equals, the tile that loads least.
            loads: float = 1 + (1 / config["rows"] + 0.5 / vectors) / 8
            return loads * product_cycles(
                rows, ceil_div(columns, self.lanes), config["rows"], vectors
            )

        blocks = p.key_blocks.lengths
        scores = sum(count * product(keys, config["key_vectors"]) for keys, count in blocks)
        scores *= 1 + spare_keys / p.keys
        values = product(p.width, config["value_vectors"])
        row = p.keys / self.lanes * SOFTMAX_CYCLES + p.key_blocks.count * ROW_CYCLES
        row += sum(own.row_cycles() for own in self._narrow)
        packing = p.keys * (p.size + p.width) * PACKING_CYCLES * (1 + len(self._narrow))
        head = scores * steps[0] + values * steps[1] + rows * row + p.row_parts * packing
        return float(p.heads * head)

    def _elapsed_cycles(self, config: Config) -> float:
        """The modelled cycles of the thread that has most to do."""
        items = self._sizes.heads * self.plan(config).row_parts
        return self._cycles(config) * ceil_div(items, config["threads"]) / items

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        emit_attention(b, self.plan(config), inputs, output, self.parallel(config))

    def unrolled_size(self, config: Config) -> int:
        return int(
            config["unroll"] * config["rows"] * (config["key_vectors"] + config["value_vectors"])
        )

    def features(self, config: Config) -> dict[str, float]:
        p, machine = self.plan(config), self.target.machine
        block_bytes = p.key_blocks.size * (p.size + p.width) * FLOAT
        return {
            **tile_features(self.target, config["rows"], config["key_vectors"]),
            **self.balance(config, p.heads * p.row_parts),
            "modelled_peak": self.task.multiplies / self.lanes / 2 / self._cycles(config),
            "unrolled_fmas": self.unrolled_size(config),
            "panel_over_l1": block_bytes / machine.l1,
            "block_weights_over_l2": block_bytes / machine.l2,
            "rows_per_weight_pass": p.block_tiles * config["rows"],
        }
