"""The knobs, fallback and features that all templates on the blocked product share."""

from abc import abstractmethod

from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.product import Blocking, Product
from tilewright.search_space.cpu.tiling import (
    Tiling,
    step_cycles,
    tile_features,
    too_many_registers,
)
from tilewright.search_space.template import (
    Config,
    Knobs,
    Template,
    at_most,
    doublings,
    filled,
    up_to,
)

MOST_ROWS = 14  # each row needs an address register
LEAST_DEPTH = 16  # of a part; any less, and parking the sums takes longer than making them
FLOAT = 4


class ProductTemplate(Template):
    @property
    @abstractmethod
    def product(self) -> Product: ...

    def blocking(self, config: Config) -> Blocking:
        return Blocking(self.product, config, self.lanes)

    def rating(self) -> float:
        return filled(self.product.columns, self.lanes)

    def knobs(self) -> Knobs:
        p = self.product
        vectors = ceil_div(p.columns, self.lanes)
        # Tiles are evened out, so of the sizes that give the same number only the least counts.
        rows = {Tiling(p.rows, size, even=True).lengths[0][0] for size in up_to(MOST_ROWS)}
        parts = [n for n in up_to(min(48, p.depth // LEAST_DEPTH)) if p.depth % n == 0]
        return {
            "rows": tuple(sorted(rows)),
            "vectors": up_to(min(vectors, 8)),
            "row_block": doublings(min(ceil_div(p.rows, 4), 256)),
            "column_block": doublings(vectors),
            "depth_parts": tuple(parts) or (1,),
            "order": ("rows", "columns"),
            "split": ("rows", "columns"),
            "unroll": (1, 2, 3, 4, 8),
            "packing": ("panels", "plain"),
            "prefetch": ("none", "ahead", "next"),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        if config["packing"] == "plain" and config["prefetch"] != "none":
            return "only panels can be prefetched"
        return too_many_registers(self.target, config["rows"], config["vectors"])

    def cycles(self, rows: int, vectors: int) -> float:
        """A model of one step of the depth, over all tiles."""
        p = self.product
        return sum(
            down * across * step_cycles(height, width)
            for height, down in Tiling(p.rows, rows, even=True).lengths
            for width, across in Tiling(ceil_div(p.columns, self.lanes), vectors).lengths
        )

    def fallback(self) -> Config:
        p, knobs, l2 = self.product, self.knobs(), self.target.machine.l2
        tiles = [(int(r), int(v)) for r in knobs["rows"] for v in knobs["vectors"]]
        rows, vectors = min(
            (tile for tile in tiles if not too_many_registers(self.target, *tile)),
            key=lambda tile: self.cycles(*tile) * (1 + (1 / tile[0] + 0.5 / tile[1]) / 8),
        )
        weight_bytes = p.taps * p.depth * p.columns * FLOAT
        # Weights that fit in the cache stay there while the rows go by. Larger ones pass through
        # once, a panel at a time, against as many rows as the cache can hold.
        resident = weight_bytes <= l2 // 4 and p.rows > p.columns
        row_block = 8 if resident else l2 // (rows * p.depth * FLOAT)
        return {
            "rows": rows,
            "vectors": vectors,
            "row_block": at_most(knobs["row_block"], row_block),
            "column_block": max(knobs["column_block"]) if resident else 1,
            "depth_parts": 1,
            "order": "rows" if resident else "columns",
            "split": "rows" if p.rows > p.columns else "columns",
            "unroll": 4,
            "packing": "panels",
            "prefetch": "none" if resident else "next",
            "threads": self.default_threads(),
        }

    def features(self, config: Config) -> dict[str, float]:
        p, blocking, machine = self.product, self.blocking(config), self.target.machine
        rows, vectors = config["rows"], config["vectors"]
        row_tiles, column_tiles = blocking.block_tiles
        steps, width = p.taps * blocking.depth, vectors * self.lanes
        return {
            **tile_features(self.target, rows, vectors),
            **self.balance(config, blocking.items),
            "modelled_peak": p.rows * p.columns / self.lanes / 2 / self.cycles(rows, vectors),
            "steps": steps,
            "steps_per_tap": blocking.depth,
            "panel_over_l1": steps * width * FLOAT / machine.l1,
            "tile_data_over_l1": steps * rows * FLOAT / machine.l1,
            "block_data_over_l2": row_tiles * rows * p.depth * FLOAT / machine.l2,
            "block_weights_over_l2": column_tiles * width * p.taps * p.depth * FLOAT / machine.l2,
            "rows_per_weight_pass": row_tiles * rows,
            "columns_per_data_pass": column_tiles * width,
            "rows_over_columns": p.rows / p.columns,
        }
