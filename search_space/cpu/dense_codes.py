"""The CPU template for a dense layer whose model lets it round its data to int8 for each block."""

import itertools
from functools import cached_property, partial

from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.graph.ops.rounding import BlockRounding
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.code_gemm import CodeBlocking
from tilewright.search_space.cpu.code_operands import BlockRounder, CodeWeights
from tilewright.search_space.cpu.compressed import CompressedLayerTemplate, locate_matrix
from tilewright.search_space.cpu.gemm_template import ADDRESSED_ROWS
from tilewright.search_space.cpu.rounded import RoundedDense
from tilewright.search_space.cpu.tiling import MOST_ROWS, Tiling, memory_cycles, tile_heights
from tilewright.search_space.template import Config, Knobs, doublings, up_to

TILE_COLUMNS = 16  # of the fallback's tile at most, unless two vectors have more
FEW_ROWS = 2  # whose tile is small enough to unroll on any CPU
USUAL_UNROLL = 4  # lines
LOAD_CYCLES = 0.15  # that a load adds to the arithmetic which it overlaps with
UNPACKING, SCALING = 3, 3  # operations: for a line of 4-bit codes, and for a vector of sums


class CodeDense(CompressedLayerTemplate, RoundedDense):
    """The CPU template that multiplies int8 data by the integer codes of compressed weights."""

    name = "dense.codes"

    def applies(self) -> bool:
        return self.op.format.data_group > 0

    @cached_property
    def weights(self) -> CodeWeights:
        usual = super().weights
        return CodeWeights(usual.format, usual.shape, usual.dtypes, usual.width, usual.target)

    @cached_property
    def rounding(self) -> BlockRounding:
        return self.weights.rounding

    def rounder(self, b: KernelBuilder) -> BlockRounder:
        return BlockRounder(b, self.rounding, self.target, self.weights)

    def blocking(self, config: Config) -> CodeBlocking:
        locate = partial(locate_matrix, self.task)
        return CodeBlocking(self.product, config, self.lanes, self.weights, locate)

    @property
    def extra_features(self) -> tuple[str, ...]:
        return self.target.extensions + self.weights.cpu_features

    def knobs(self) -> Knobs:
        return {
            **super().knobs(),
            "unroll": doublings(self.weights.group_lines),
            "packing": ("panels",),
            "prefetch": ("none", "next"),
        }

    def rejects(self, config: Config) -> str | None:
        fits = self._fits_in_registers(config["rows"], config["vectors"])
        return (
            None if fits else "its tile and the codes that it unpacks do not fit in the registers"
        )

    def _fits_in_registers(self, rows: int, vectors: int) -> bool:
        """Each vector has its codes in two forms. The data, a product and a mask take one each."""
        return (rows + 2) * vectors + 3 <= self.target.isa.registers

    def _usual_tile(self) -> tuple[int, int]:
        """A tall and narrow tile, which unpacks least, and which threads can share evenly."""
        p, widest = self.product, max(2, TILE_COLUMNS // self.lanes)
        if p.rows == 1 and not self.target.extensions:  # only a dot product has a latency to cover
            widest = 1
        widths = up_to(min(widest, ceil_div(p.columns, self.lanes)))
        heights = tile_heights(p.rows, ADDRESSED_ROWS if self.task.extents else MOST_ROWS)
        tiles = itertools.product(heights, widths)
        fitting = (tile for tile in tiles if self._fits_in_registers(*tile))
        return min(fitting, key=lambda tile: self._cycles(*tile))

    def fallback(self) -> Config:
        """The fallback. Without dot products, LLVM reorders and spills a large unrolled tile."""
        unrolls = self.target.extensions or self.product.rows <= FEW_ROWS
        unroll = min(self.weights.group_lines, USUAL_UNROLL) if unrolls else 1
        return {**super().fallback(), "unroll": unroll, "prefetch": "next"}

    def _cycles(self, rows: int, vectors: int) -> float:
        """The modelled cycles of all products, with tiles of some size."""
        p, weights, words = self.product, self.weights, self.rounding.words
        # Without dot products: a multiplication and an addition, and for 8 bits two more steps.
        each_word = 1 if self.target.extensions else 2 if weights.sum_dtype == "int16" else 4
        each_sum = words * each_word + SCALING
        each_vector = weights.group_lines * UNPACKING * (weights.rows_per_element - 1)
        units = 2 if self.lanes > 8 else 3

        def tile(height: int, width: int) -> float:
            loads = height * self.rounding.pitch + width * (weights.group_lines + 1 + height)
            return width * (height * each_sum + each_vector) / units + loads * LOAD_CYCLES

        each_group = sum(
            down * across * tile(height, width)
            for height, down in Tiling(p.rows, rows, even=True).lengths
            for width, across in Tiling(ceil_div(p.columns, self.lanes), vectors).lengths
        )
        return p.batch * self.rounding.groups * each_group

    def estimated_cycles(self) -> float:
        products = memory_cycles(
            self.target, self._cycles(*self._usual_tile()), self.weights.nbytes
        )
        return products + self._rounded_rows * self.narrow.row_cycles()

    def unrolled_size(self, config: Config) -> int:
        return super().unrolled_size(config) * self.weights.rows_per_element

    def features(self, config: Config) -> dict[str, float]:
        cycles = self._cycles(config["rows"], config["vectors"])
        least = self._cycles(*self._usual_tile())
        return {**super().features(config), "modelled_peak": least / cycles}
