"""Integer convolutions and dense layers, with several channels in each 32-bit word.

A lane holds four bytes where the CPU has instructions for those, and two int16 elsewhere.
An x86 CPU widens its weights to those as it loads them.
Taken as words, such a layer is a float one with fewer channels, and has the same loops.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.isa import X86
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View
from tilewright.graph.integer_layers import SIGN
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.cpu.conv_direct import Direct
from tilewright.search_space.cpu.copying import copy_tensor
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.cpu.gemm import Tile
from tilewright.search_space.cpu.gemm_template import GemmTemplate
from tilewright.search_space.cpu.padding import copy_padded
from tilewright.search_space.cpu.tiling import (
    best_tile,
    in_halves,
    product_cycles,
    too_many_registers,
)
from tilewright.search_space.matrices import Product, dense_product
from tilewright.search_space.template import Config, Knobs

SPEED = 2  # the speed-up over multiplying a lane at a time, for each term of a word
LINE_HEIGHTS = range(4, 17)
SHORT_SUM = 100  # the most words in a sum that counts as short
SLACK = 1.05  # the factor in modelled cycles that using a single address makes up for


class PackedInt8(GemmTemplate):
    """The base of the templates that multiply several integer channels in each 32-bit lane."""

    reads_shared = True

    @property
    def _fits(self) -> bool:
        data, weights = self.task.operands
        return weights.constant and {data.dtype, weights.dtype} <= {"int8", "uint8", "int16"}

    @cached_property
    def terms(self) -> int:
        dtypes = [operand.dtype for operand in self.task.operands]
        multiplies_bytes = self.target.extensions or self.target.bare
        return 4 if multiplies_bytes and dtypes == ["uint8", "int8"] else 2

    @property
    def weight_bits(self) -> int:
        """The bits in which each weight is stored."""
        can_widen = self.target.isa.architecture == X86 and self.task.operands[1].dtype == "int8"
        return 8 if self.terms == 4 or can_widen else 16

    @property
    def _signed(self) -> bool:
        """Whether 128 is subtracted from each input byte, since Arm's `sdot` needs signed data.

        The correction, 128 times each column's sum, follows the packed weights.
        """
        return self.terms == 4 and bool(self.target.dot_product)

    @cached_property
    def tile_target(self) -> Target:
        isa = self.target.isa
        # A register holds the signs to flip, or a half or a product of pairs before it is added.
        taken = self._signed or self.terms == 2
        return replace(self.target, isa=replace(isa, registers=isa.registers - taken))

    def _in_words(self, plain: Product) -> Product:
        depth, widens = ceil_div(plain.depth, self.terms), self.terms * self.weight_bits < 32
        return replace(plain, depth=depth, terms=self.terms, widens=widens)

    def estimated_efficiency(self) -> float:
        return SPEED * self.terms * super().estimated_efficiency()

    @property
    def packings(self) -> tuple[str, ...]:
        return ("panels",)

    def fallback(self) -> Config:
        """The fallback. Without VNNI it unrolls little, or LLVM reorders and spills the sums."""
        config = super().fallback()
        return {**config, "unroll": min(config["unroll"], 2)} if self.product.widens else config

    def _has_words(self, channels: int) -> bool:
        """Whether the data can be read in place as 32-bit words."""
        data = self.task.operands[0]
        whole = all(count % 4 == 0 for count in (channels, *data.strides[:-1]))
        return self.terms == 4 and whole and not data.layout

    def _packed(self, config: Config, weights: Array) -> Array:
        """Packs weights of shape [batch, taps, channels, columns] into panels of words."""
        batch, taps, channels, columns = weights.shape
        filled = np.pad(weights, [(0, 0), (0, 0), (0, -channels % self.terms), (0, 0)])
        terms = filled.reshape(batch, taps, -1, self.terms, columns).swapaxes(3, 4)
        bits = self.weight_bits
        words = np.ascontiguousarray(terms, f"int{bits}").view(f"int{self.terms * bits}")[..., 0]
        packed = self.blocking(config).pack(words).ravel()
        if self.target.isa.by_lane and self.terms == 2:  # NEON takes a half of the vector at a time
            packed = in_halves(packed, self.lanes)
        if self._signed:
            packed = np.append(packed, SIGN * weights.sum(axis=(1, 2), dtype=np.int32))
        return packed.view(weights.dtype)

    def _compensation(self, b: KernelBuilder, config: Config, weights: Value, shape: Shape) -> View:
        """A view of the correction for `_signed`: a number for each column of each matrix.

        It follows the panels in the packed weights.
        """
        matrices = math.prod(shape) // self.product.columns
        panels = self.blocking(config).packed(b, weights, (matrices,))
        return View.dense(b, panels.pointer + math.prod(panels.shape), shape)

    def _scratch(self, b: KernelBuilder, shape: Shape, groups: int = 1) -> tuple[View, View]:
        """Allocates scratch for a copy of the data, and returns views of it as elements and words.

        The unused end of a last word needs no clearing, since its weights are zero.
        """
        *outer, channels = shape
        words = View.scratch(b, "int32", (*outer, groups * self.product.depth))
        pointer = ir.reinterpret(words.pointer, "uint8" if self.terms == 4 else "int16")
        numbers = View.dense(b, pointer, (*outer, groups, self.product.depth * self.terms))
        used = numbers.sliced(
            (0,) * (len(outer) + 2), (1,) * (len(outer) + 2), (*outer, groups, channels // groups)
        )
        return used.grouped(*[1] * len(outer), 2), words


class IntegerConv(PackedInt8, Direct):
    """The CPU template for a direct convolution on packed integers."""

    name = "conv.int8"

    def applies(self) -> bool:
        return super().applies() and self._fits

    @cached_property
    def product(self) -> Product:
        return self._in_words(self.geometry.product)

    def estimated_efficiency(self) -> float:
        return (
            super().estimated_efficiency()
            * self.geometry.inputs
            / (self.terms * self.product.depth)
        )

    def _sources(self) -> tuple[str, ...]:
        return super()._sources() if self._has_words(self.geometry.inputs) else ("copy",)

    def fallback(self) -> Config:
        """The fallback, which reads a padded copy of the input if there is the choice.

        A copy of bytes is small, and a tap is so short that testing it for padding is costly.
        """
        return {**super().fallback(), "source": self._sources()[-1]}

    def pack_weights(self, config: Config, weights: Array) -> Array:
        p = self.product
        return self._packed(
            config, self.geometry.by_phase(weights).reshape(p.batch, p.taps, -1, p.columns)
        )

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        if self._signed:
            g = self.geometry
            # Each axis of the image is taken as two: the position, and the phase.
            shape = (1, *(n for phases in g.phases for n in (1, phases)), output.shape[-1])
            spread = (g.batch, *(n for s in g.sweeps for n in (s.positions, s.phases)), shape[-1])
            amounts = self._compensation(b, config, weights, shape).broadcast(spread)
            later = [2] * (len(g.op.window) - 1)
            axes = (1, 2 * len(g.sweeps) - sum(later), *later, 1)
            output = output.after_adding(amounts.grouped(*axes))
        super().emit_layer(b, config, data, weights, output)

    @cached_property
    def _within_lines(self) -> list[int]:
        """The tile heights that never cross into the next image row, and so need one address.

        Sums of bytes can be so short that computing each pixel's address is costly.
        """
        g = self.geometry
        heights = () if g.pointwise or self.task.extents else LINE_HEIGHTS
        return [height for height in heights if g.x.positions % height == 0]

    def knobs(self) -> Knobs:
        knobs = super().knobs()
        return {**knobs, "rows": tuple(sorted({*map(int, knobs["rows"]), *self._within_lines}))}

    def _usual_tile(self) -> tuple[int, int]:
        p, usual, target = self.product, super()._usual_tile(), self.tile_target
        heights = [rows for rows in self._within_lines if not too_many_registers(target, rows, 1)]
        if not heights or p.taps * p.depth > SHORT_SUM:
            return usual
        size = (p.rows, ceil_div(p.columns, self.lanes))
        lined = best_tile(target, *size, heights)
        as_fast = product_cycles(*size, *lined) <= SLACK * product_cycles(*size, *usual)
        return lined if as_fast else usual

    def _pixels(self, tile: Tile) -> list[list[Index]]:
        pixels = super()._pixels(tile)
        if tile.config["rows"] not in self._within_lines:
            return pixels
        *line, x = pixels[0]
        return [[*line, x + step] for step in range(len(pixels))]

    def _source(self, b: KernelBuilder, config: Config, image: View, output: Output) -> View:
        if config["source"] == "in_place":
            return image.as_words()
        g = self.geometry
        shape = (g.batch, *g.padded_size, image.shape[-1])
        frame, words = self._scratch(b, shape, g.groups)
        copy_padded(b, g, image, frame, output, self.lanes * self.terms, self.parallel(config))
        return words


class IntegerDense(PackedInt8, TiledDense):
    """The CPU template for a dense layer on packed integers."""

    name = "dense.int8"

    def applies(self) -> bool:
        return super().applies() and self._fits

    @cached_property
    def product(self) -> Product:
        return self._in_words(dense_product(self.task))

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return self._packed(config, weights.reshape(-1, 1, *weights.shape[-2:]))

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        if self._has_words(data.shape[-1]):
            words = data.as_words()
        else:
            copy, words = self._scratch(b, data.shape)
            rows = Output.converting(copy, data.dtype).bounded_like(
                output, range(len(copy.axes) - 1)
            )
            copy_tensor(b, data, rows, self.lanes * self.terms)
        if self._signed:
            shape = (*self.task.operands[1].shape[:-2], 1, self.product.columns)
            amounts = self._compensation(b, config, weights, shape)
            output = output.after_adding(amounts.broadcast(output.shape))
        super().emit_layer(b, config, words, weights, output)
