"""The CPU templates that run a layer with compressed or shared weights as a blocked GEMM."""

import math
from abc import abstractmethod

from tilewright.codegen.ir import Index
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.compressed import CompressedLayerTemplate, locate_matrix
from tilewright.search_space.cpu.compressed_gemm import DecodingBlocking
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.cpu.gemm_template import WAYS, GemmTemplate
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    registers_needed,
)
from tilewright.search_space.template import (
    Config,
    Knobs,
    at_most,
)

FEW_ROWS = 3 / 8  # for each vector register; with more, the fallback decodes into scratch
SOME_ROWS = 32  # with no more, writing the scratch is costly unless the first-level cache holds it
ROWS_PER_DECODING = 192  # that make the decoding of a block's weights negligible
STREAMS = (4, 3, 2)  # float32 panels that a single row tile reads side by side, the best first
STREAMING_ROWS = 4  # the most for which such a tile is faster without prefetching
LARGEST_SCRATCH = 8  # second-level caches, for the decoded weights of one block


class CompressedGemm(CompressedLayerTemplate, GemmTemplate):
    """The base of the templates that run a `Compressed` layer as a blocked GEMM."""

    @abstractmethod
    def locate(self, b: KernelBuilder, batch: Index, tap: Index) -> tuple[Index, Index]:
        """The stored matrix for one of the products, and the first row of a tap in it."""

    def blocking(self, config: Config) -> DecodingBlocking:
        return DecodingBlocking(self.product, config, self.lanes, self.weights, self.locate)

    @property
    def _needs_decoding(self) -> bool:
        return self.op.format.storage != "float32"

    def knobs(self) -> Knobs:
        places = ("scratch", "registers") if self._needs_decoding else ("in_place",)
        return {**super().knobs(), "packing": ("panels",), "decode": places}

    def rejects(self, config: Config) -> str | None:
        if not self._needs_decoding:
            return super().rejects(config)
        blocking = self.blocking(config)
        if blocking.in_registers:
            fits = self._fits_in_registers(config["rows"], config["vectors"])
            return None if fits else "its tile and what it decodes do not fit in the registers"
        by_rows, prefetch = config["order"] == "rows", config["prefetch"]
        if prefetch == "ahead" or (prefetch == "next" and by_rows):
            return "weights in scratch need no prefetch, but for the next panel's"
        size = math.prod(blocking.scratch_shape) * FLOAT
        if by_rows and size > LARGEST_SCRATCH * self.target.machine.l2:
            return "its block's decoded weights are too large"
        return super().rejects(config)

    def _fits_in_registers(self, rows: int, vectors: int) -> bool:
        needed = rows * vectors + vectors * (1 + self.weights.registers) + 2
        least = registers_needed(self.target, rows, vectors)
        return max(needed, least) <= self.target.isa.registers

    def fallback(self) -> Config:
        p, knobs, config = self.product, self.knobs(), dict(super().fallback())
        if not self._needs_decoding:
            return {**config, "decode": "in_place"}
        if p.rows <= FEW_ROWS * self.target.isa.registers:
            return {**config, **self._for_few_rows()}
        if p.rows <= SOME_ROWS and config["order"] == "columns":
            panel = p.taps * p.depth * config["vectors"] * self.lanes * FLOAT
            whole_steps = [n for n in map(int, knobs["depth_parts"]) if p.depth // n % 8 == 0]
            fitting = (n for n in whole_steps if panel <= n * self.target.machine.l1 // 2)
            config["depth_parts"] = next(fitting, config["depth_parts"])
        if config["order"] == "rows":
            tiles = ceil_div(ROWS_PER_DECODING, config["rows"])
            config["row_block"] = at_most(knobs["row_block"], tiles)
        if config["prefetch"] == "ahead":
            config["prefetch"] = "none"
        return {**config, "decode": "scratch"}

    def _for_few_rows(self) -> Config:
        """The knobs that decode each weight in registers, and only once."""
        knobs, rows = self.knobs(), self.product.rows
        fitting = [n for n in knobs["vectors"] if self._fits_in_registers(rows, int(n))]
        return {
            "decode": "registers",
            "rows": rows,
            "vectors": at_most(fitting, 4),
            "row_block": max(knobs["row_block"]),
            "column_block": 1,
            "depth_parts": 1,
            "order": "columns",
            "unroll": 8,
            "prefetch": "next",
        }

    def _decoding_cycles(self, config: Config) -> float:
        blocking = self.blocking(config)
        if config["decode"] != "scratch":
            return blocking.row_tiles.count * self._vectors * self.weights.decoding_cycles
        return blocking.blocks[0] * super()._decoding_cycles(config)

    def unrolled_size(self, config: Config) -> int:
        if config["decode"] != "registers":
            return super().unrolled_size(config)
        return super().unrolled_size({**config, "rows": config["rows"] + 2})

    def features(self, config: Config) -> dict[str, float]:
        found, decoding = super().features(config), self._decoding_cycles(config)
        multiplying = self.task.multiplies / self.lanes / 2
        peak = multiplying / (multiplying / found["modelled_peak"] + decoding)
        return {**found, "modelled_peak": peak, "transform_share": decoding * peak / multiplying}


class CompressedDense(CompressedGemm, TiledDense):
    """The CPU template for a dense layer with compressed weights."""

    name = "dense.compressed"

    def locate(self, b: KernelBuilder, batch: Index, tap: Index) -> tuple[Index, Index]:
        return locate_matrix(self.task, b, batch, tap)

    def _usual_tile(self) -> tuple[int, int]:
        """A few rows wait for memory, so one tile takes them all and reads each weight once.

        It gets the width that the threads share most evenly.
        """
        (rows, vectors), p = super()._usual_tile(), self.product
        if self._needs_decoding:
            return rows, vectors
        if rows < p.rows:
            is_large = self.weights.nbytes >= self.target.machine.l2
            # With padding a run may have far fewer rows, and then too few sums in a single vector.
            is_single = p.rows <= WAYS and is_large and not self.task.extents
            return (p.rows, 1) if is_single else (rows, vectors)
        count, threads = ceil_div(p.columns, self.lanes), ceil_div(self.default_threads(), p.batch)
        widths = [n for n in STREAMS if n <= vectors] or [vectors]
        return rows, min(widths, key=lambda n: ceil_div(count, n * threads) * n)

    def _usual_prefetch(self, rows: int) -> str:
        """A tile of a few rows reads several panels at once, and the core prefetches for each."""
        is_short = rows == self.product.rows <= STREAMING_ROWS and not self._needs_decoding
        return "none" if is_short else super()._usual_prefetch(rows)
