"""The knobs, fallback and features that all templates on the blocked product share."""

import math
from abc import abstractmethod

from tilewright.codegen.targets.target import Target
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.gemm import CROSS_CORE_COST, Blocking
from tilewright.search_space.cpu.microkernel import PREFETCHES
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    MOST_ROWS,
    best_tile,
    product_cycles,
    tile_features,
    tile_heights,
    too_many_registers,
)
from tilewright.search_space.layer_template import WEIGHTS, LayerTemplate
from tilewright.search_space.matrices import Product
from tilewright.search_space.template import (
    Config,
    Knobs,
    at_most,
    doublings,
    filled,
    up_to,
)

ADDRESSED_ROWS = 9  # the most rows whose separate addresses all stay in registers
LEAST_DEPTH = 16  # of a part; with less, spilling the sums takes longer than computing them
PAGE = 4096  # bytes after which the sets of the first-level cache repeat
WAYS = 8  # cache lines in one such set, and so rows that never evict each other
PREFETCHING_ROWS = 4  # the fewest for which a single row tile gains by prefetching


class GemmTemplate(LayerTemplate):
    """The base of the CPU templates that run a layer as a blocked GEMM."""

    @property
    @abstractmethod
    def product(self) -> Product: ...

    @property
    def tile_target(self) -> Target:
        """The target, with its register count reduced to what a tile may use."""
        return self.target

    @property
    def packings(self) -> tuple[str, ...]:
        """The values of the knob `packing` for weights that no other variant reads."""
        return ("panels", "plain")

    def blocking(self, config: Config) -> Blocking:
        return Blocking(self.product, config, self.lanes)

    def estimated_efficiency(self) -> float:
        return filled(self.product.columns, self.lanes)

    def knobs(self) -> Knobs:
        p = self.product
        vectors = ceil_div(p.columns, self.lanes)
        parts = [n for n in up_to(min(48, p.depth // LEAST_DEPTH)) if p.depth % n == 0]
        return {
            "rows": tile_heights(p.rows),
            "vectors": up_to(min(vectors, 8)),
            "row_block": doublings(min(ceil_div(p.rows, 4), 256)),
            "column_block": doublings(vectors),
            "depth_parts": tuple(parts) or (1,),
            "order": ("rows", "columns"),
            "split": ("rows", "columns"),
            "unroll": (1, 2, 3, 4, 8),
            "packing": ("vectors",) if self.task.operands[WEIGHTS].shared else self.packings,
            "prefetch": PREFETCHES,
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        if config["packing"] == "plain" and config["prefetch"] != "none":
            return "only panels can be prefetched"
        return too_many_registers(self.tile_target, config["rows"], config["vectors"])

    def fallback(self) -> Config:
        p, knobs, l2 = self.product, self.knobs(), self.target.machine.l2
        rows, vectors = self._usual_tile()
        weights, activations = p.taps * p.depth * p.columns, p.rows * (p.depth + p.columns)
        # Split by rows, every thread reads all the weights, but keeps its pixels between layers.
        enough_rows = p.rows >= 2 * rows * self.default_threads()
        by_rows = p.rows > p.columns or (enough_rows and weights < CROSS_CORE_COST * activations)
        # Weights that fit in the cache stay there while the rows go by. Larger ones pass through
        # once, a panel at a time, against as many rows as the cache can hold.
        resident = weights * FLOAT <= l2 // 4 and by_rows
        row_block = 8 if resident else l2 // (rows * p.depth * FLOAT)
        return {
            "rows": rows,
            "vectors": vectors,
            "row_block": at_most(knobs["row_block"], row_block),
            "column_block": max(knobs["column_block"]) if resident else 1,
            "depth_parts": self._usual_parts(vectors),
            "order": "rows" if resident else "columns",
            "split": "rows" if by_rows else "columns",
            "unroll": 3 if p.depth % 4 and p.depth % 3 == 0 else 4,
            "packing": knobs["packing"][0],
            "prefetch": "none" if resident else self._usual_prefetch(rows),
            "threads": self.default_threads(),
        }

    def _usual_prefetch(self, rows: int) -> str:
        """The fallback's `prefetch` for weights that come from memory, under tiles of `rows`.

        A tile of a few rows has so few instructions for each weight that the core looks far enough
        ahead by itself.
        """
        if rows < self.product.rows:
            return "next"
        return "ahead" if rows >= PREFETCHING_ROWS else "none"

    def _usual_parts(self, vectors: int) -> int:
        """The fallback's `depth_parts`: enough that a panel fits well in the second-level cache.

        A panel shares that cache with the rows, and with the next panel.
        """
        p, choices, l2 = self.product, self.knobs()["depth_parts"], self.target.machine.l2
        panel = p.taps * p.depth * vectors * self.lanes * FLOAT
        if panel <= l2 // 4 or p.rows <= MOST_ROWS:
            return 1
        return int(next((n for n in choices if panel <= int(n) * l2 // 8), choices[-1]))

    def _usual_tile(self) -> tuple[int, int]:
        """The fallback's register tile, as (rows, vectors).

        A core that starts one FMA in a cycle can load an operand for each. There a narrow tile is
        as fast, and so small that its epilogue overlaps with the sums of the next.
        """
        p = self.product
        if self.target.cycles_per_vector > 1 and p.taps == p.terms == 1 and p.rows >= WAYS:
            return at_most(tile_heights(p.rows), WAYS), 1
        is_addressed = p.taps > 1 or self.task.extents
        heights = tile_heights(p.rows, ADDRESSED_ROWS if is_addressed else MOST_ROWS)
        return best_tile(self.tile_target, p.rows, ceil_div(p.columns, self.lanes), heights)

    def canonical(self, config: Config) -> Config:
        row_block, column_block = self.blocking(config).block_tiles
        return {**config, "row_block": row_block, "column_block": column_block}

    def unrolled_size(self, config: Config) -> int:
        unrolled = min(config["unroll"], self.blocking(config).depth)
        return int(unrolled * config["rows"] * config["vectors"])

    def features(self, config: Config) -> dict[str, float]:
        p, blocking, machine = self.product, self.blocking(config), self.target.machine
        rows, vectors = config["rows"], config["vectors"]
        row_tiles, column_tiles = blocking.block_tiles
        cycles = product_cycles(p.rows, ceil_div(p.columns, self.lanes), rows, vectors)
        steps, width = p.taps * blocking.depth, vectors * self.lanes
        block_data = row_tiles * rows * p.depth * FLOAT
        block_weights = column_tiles * width * p.taps * p.depth * FLOAT
        return {
            **tile_features(self.target, rows, vectors),
            **self.balance(config, blocking.items),
            **self._traffic(blocking, block_data, block_weights),
            "modelled_peak": p.rows * p.columns / self.lanes / 2 / cycles,
            "tile_fill": filled(p.rows, rows) * filled(p.columns, width),
            "taps": p.taps,
            "steps": steps,
            "steps_per_tap": blocking.depth,
            "unrolled_fmas": self.unrolled_size(config),
            "panel_over_l1": steps * width * FLOAT / machine.l1,
            "tile_data_over_l1": steps * rows * FLOAT / machine.l1,
            "block_data_over_l2": block_data / machine.l2,
            "block_weights_over_l2": block_weights / machine.l2,
            # Strides that are large powers of two make lines compete for a few cache sets.
            "rows_in_one_set": rows * math.gcd(p.depth * FLOAT, PAGE) / PAGE,
            "weight_stride": blocking.panel_width / width,
            "rows_per_weight_pass": row_tiles * rows,
            "columns_per_data_pass": column_tiles * width,
            "rows_over_columns": p.rows / p.columns,
        }

    def _traffic(self, blocking: Blocking, block_data: int, block_weights: int) -> dict[str, float]:
        """The bytes that come from beyond the second-level cache, for each vector FMA."""
        p, room, by_rows = self.product, self.target.machine.l2, blocking.config["order"] == "rows"
        data, weights = p.rows * p.depth * FLOAT, p.taps * p.depth * p.columns * FLOAT
        weight_passes, data_passes = blocking.blocks
        if by_rows and block_weights > room:
            weight_passes = blocking.row_tiles.count
        if not by_rows and block_data > room:
            data_passes = blocking.column_tiles.count
        fmas = p.rows * weights / FLOAT / self.lanes
        return {
            "far_weights_per_fma": weights * (weight_passes if 2 * weights > room else 1) / fmas,
            "far_data_per_fma": data * (data_passes if 2 * data > room else 1) / fmas,
        }
