"""The CPU templates for layers and embedding tables with compressed weights.

Each is a float32 template with another source of weights. A matrix product decodes them a tile at a
time. The other layers have few weights, and decode all of them in a stage of their own.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.compressed import (
    Compressed,
    CompressedGather,
    Decompress,
    weight_matrices,
)
from tilewright.graph.ops.layers import Conv, Convolution, Dense
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, Op, Shape, ceil_div
from tilewright.search_space.cpu.code_operands import CodeWeights
from tilewright.search_space.cpu.compressed_gemm import DECODED_ROWS, DecodingBlocking
from tilewright.search_space.cpu.compressed_weights import CompressedWeights
from tilewright.search_space.cpu.conv_depthwise import Depthwise
from tilewright.search_space.cpu.conv_width import AlongWidth
from tilewright.search_space.cpu.dense_dot import Dot
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.cpu.gemm_template import WAYS, GemmTemplate
from tilewright.search_space.cpu.generic import check_indices
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    SMALL_SWEEP,
    Tiling,
    memory_cycles,
    registers_needed,
    sweep,
)
from tilewright.search_space.elements import picked
from tilewright.search_space.geometry import Geometry
from tilewright.search_space.layer_template import USUAL_SHARE, WEIGHTS, LayerTemplate
from tilewright.search_space.matrices import batch_shape
from tilewright.search_space.template import (
    Config,
    GenericTemplate,
    Knobs,
    Template,
    at_most,
)

STORE_CYCLES = 1.0  # to write a decoded vector into scratch
FEW_ROWS = 3 / 8  # for each vector register; with more, the fallback decodes into scratch
SOME_ROWS = 32  # with no more, writing the scratch is costly unless the first-level cache holds it
ROWS_PER_DECODING = 192  # that make the decoding of a block's weights negligible
STREAMS = (4, 3, 2)  # float32 panels that a single row tile reads side by side, the best first
STREAMING_ROWS = 4  # the most for which such a tile is faster without prefetching
LARGEST_SCRATCH = 8  # second-level caches, for the decoded weights of one block


class ReadsCompressed(Template):
    """The base of the templates that read `CompressedWeights`."""

    @property
    @abstractmethod
    def weights(self) -> CompressedWeights: ...

    @abstractmethod
    def as_matrices(self, position: int, array: Array) -> Array:
        """The values, the scales or the zero points, as the matrices that `weights` describes."""

    def packs(self, config: Config, position: int) -> bool:
        return position in self.weights.layouts

    def pack(self, config: Config, position: int, array: Array) -> Array:
        return self.weights.pack(position, self.as_matrices(position, array))

    def pack_cache_key(self, config: Config) -> Hashable:
        return ()

    def packing(self, config: Config) -> Hashable:
        return self.weights, self.op, type(self).as_matrices

    def packed_size(self, config: Config, position: int) -> int:
        return self.weights.layouts[position].size

    @property
    def extra_features(self) -> tuple[str, ...]:
        return self.weights.cpu_features


class CompressedLayerTemplate(ReadsCompressed, LayerTemplate):
    """The base of the templates for a `Compressed` layer."""

    operators: ClassVar[tuple[type[Op], ...]] = (Compressed,)
    op: Compressed
    reads_shared = True

    def applies(self) -> bool:
        return not self.op.format.data_group and super().applies()

    @cached_property
    def weights(self) -> CompressedWeights:
        stored, columns = self.task.operands[WEIGHTS], self.task.result.shape[-1]
        if isinstance(self.op.layer, Convolution):
            batch, columns = self.op.layer.groups, columns // self.op.layer.groups
        else:
            batch = math.prod(stored.shape[:-2])
        dtypes = tuple(enumerate(x.dtype for x in self.task.operands))[WEIGHTS:]
        shape = (batch, stored.size // batch // columns, columns)
        return CompressedWeights(self.op.format, shape, dtypes, self.lanes, self.target)

    def as_matrices(self, position: int, array: Array) -> Array:
        return weight_matrices(self.op.layer, array) if position == WEIGHTS else array

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        self.emit_layer(b, config, inputs[0], self._weights_to_read(b, config, inputs), output)

    def estimated_cycles(self) -> float:
        share = USUAL_SHARE * min(1, self.estimated_efficiency())
        computing = self.task.multiplies / self.lanes / 2 / share
        decoding = self._decoding_cycles(self.fallback())
        return memory_cycles(self.target, computing + decoding, self.weights.nbytes)

    def _weights_to_read(self, b: KernelBuilder, config: Config, inputs: Sequence[View]) -> Value:
        """What the float32 template gets as its packed weights."""
        return inputs[WEIGHTS].pointer

    def _decoding_cycles(self, config: Config) -> float:
        """The modelled cycles of decoding: by default, all the weights once, into scratch."""
        return self._vectors * (self.weights.decoding_cycles + STORE_CYCLES)

    @property
    def _vectors(self) -> int:
        batch, depth, columns = self.weights.shape
        return batch * depth * ceil_div(columns, self.lanes)


def locate_matrix(task: Task, b: KernelBuilder, batch: Index, tap: Index) -> tuple[Index, Index]:
    """The stored matrix of one of a dense layer's products, and its first row."""
    shape, stored = batch_shape(task), task.operands[WEIGHTS]
    matrices = View.dense(b, b.argument(WEIGHTS, stored.dtype), stored.shape[: len(shape)])
    return matrices.broadcast(shape).grouped(len(shape)).offset(0, batch), 0


def locate_tap(b: KernelBuilder, g: Geometry, batch: Index, tap: Index) -> tuple[Index, Index]:
    """The group of one of a convolution's products, and the first row of its tap in the weights.

    The stored taps are in the kernel's order. A tap that a phase lacks gives the first.
    """
    py, px, group = ir.unravel(batch, g.y.phases, g.x.phases, g.groups)
    if isinstance(g.op, Conv):
        return group, tap * g.inputs
    places = zip((g.y, g.x), (py, px), ir.unravel(tap, g.y.most_taps, g.x.most_taps), strict=True)
    y, x = (
        b.look_up(
            [t for own in sweep.taps for t in (*own, *[0] * (sweep.most_taps - len(own)))],
            phase * sweep.most_taps + at,
        )
        for sweep, phase, at in places
    )
    return group, (y * g.op.window[-1].kernel + x) * g.inputs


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
            return (p.rows, 1) if p.rows <= WAYS and is_large else (rows, vectors)
        count, threads = ceil_div(p.columns, self.lanes), ceil_div(self.default_threads(), p.batch)
        widths = [n for n in STREAMS if n <= vectors] or [vectors]
        return rows, min(widths, key=lambda n: ceil_div(count, n * threads) * n)

    def _usual_prefetch(self, rows: int) -> str:
        """A tile of a few rows reads several panels at once, and the core prefetches for each."""
        is_short = rows == self.product.rows <= STREAMING_ROWS and not self._needs_decoding
        return "none" if is_short else super()._usual_prefetch(rows)


class DecodesFirst(CompressedLayerTemplate):
    """The base of the templates that decode all weights into scratch before they use any."""

    def _decoded_view(self, b: KernelBuilder) -> View:
        """Scratch in the float32 template's packing, as [batch, taps, depth, columns]."""
        batch, depth, columns = self.weights.shape
        return View.scratch(b, "float32", (batch, 1, depth, columns))

    def _locate(self, b: KernelBuilder, batch: Index, tap: Index) -> tuple[Index, Index]:
        return batch, 0

    def _weights_to_read(self, b: KernelBuilder, config: Config, inputs: Sequence[View]) -> Value:
        decoded = self._decoded_view(b)
        batches, taps, depth, columns = decoded.shape
        panels, step = Tiling(columns, self.lanes), self.weights.rows_per_step(DECODED_ROWS, depth)
        threads = 1 if math.prod(decoded.shape) < SMALL_SWEEP else self.parallel(config)
        with b.parallel(batches * panels.count, threads) as item, b.loop(taps) as tap:
            batch, panel = ir.unravel(item, batches, panels.count)
            matrix, first = self._locate(b, batch, tap)
            for column, width in panels.cases(b, panel):
                for start, count in b.spans(depth, step):
                    rows = self.weights.rows(b, matrix, first + start, step, column, width)
                    for offset in range(count):
                        place = (batch, tap, start + offset, column)
                        decoded.store(place, ir.pick(next(rows), 0, width))
        return decoded.pointer


class CompressedDepthwise(DecodesFirst, Depthwise):
    """The CPU template for a depthwise convolution with compressed weights.

    Its vectors lie along the groups, so it stores one matrix with a column for each group.
    """

    name = "conv.depthwise_compressed"

    @cached_property
    def weights(self) -> CompressedWeights:
        by_group = super().weights
        return replace(by_group, shape=by_group.shape[::-1])

    def as_matrices(self, position: int, array: Array) -> Array:
        return super().as_matrices(position, array).T


class CompressedAlongWidth(DecodesFirst, AlongWidth):
    """The CPU template for a convolution with few output channels and compressed weights."""

    name = "conv.width_compressed"

    def _decoded_view(self, b: KernelBuilder) -> View:
        p = self.geometry.product
        return View.scratch(b, "float32", (p.batch, p.taps, p.depth, p.columns))

    def _locate(self, b: KernelBuilder, batch: Index, tap: Index) -> tuple[Index, Index]:
        return locate_tap(b, self.geometry, batch, tap)


class CompressedDot(DecodesFirst, Dot):
    """The CPU template for a dense layer with few outputs and compressed weights."""

    name = "dense.dot_compressed"

    def estimated_efficiency(self) -> float:
        """It stores each weight by itself first, which only many rows make up for."""
        rows = self.product.rows
        return super().estimated_efficiency() * rows / (rows + 2 * self.lanes)

    def _decoded_view(self, b: KernelBuilder) -> View:
        batch, depth, columns = self.weights.shape
        return View.scratch(b, "float32", (batch, 1, columns, depth)).transposed((0, 1, 3, 2))


class CpuCompressedGather(ReadsCompressed, GenericTemplate):
    """Checks the indices if any can be out of range, and decodes the rows that they pick."""

    name, operators = "generic.compressed_gather", (CompressedGather,)
    op: CompressedGather

    @cached_property
    def weights(self) -> CompressedWeights:
        values, _, *parameters = enumerate(x.dtype for x in self.task.operands)
        table = self.task.operands[0]
        shape: Shape = (1, table.size // table.shape[0], table.shape[0])
        # Panels that are one column wide keep each of the table's rows together.
        width = self.lanes if self.op.tied else 1
        kind = CodeWeights if self.op.format.data_group else CompressedWeights
        return kind(self.op.format, shape, (values, *parameters), width, self.target)

    def as_matrices(self, position: int, array: Array) -> Array:
        return weight_matrices(self.op, array) if position == 0 else array

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        indices, (_, length, size) = inputs[1], self.weights.shape
        check_indices(b, self.task, indices, size, output.axis(0))
        output = output.grouped(1, len(output.shape) - 1)
        step = self.weights.rows_per_step(self.lanes, length)
        for i, first, count in sweep(b, output.axis(0), length, step):
            index, inside = picked(indices, i, size)
            row = ir.select(inside, index, 0)
            output.store((i, first), self.weights.column(b, first, step, count, row))


class CpuDecompress(ReadsCompressed, GenericTemplate):
    """Decodes a dense layer's panels into a plain matrix."""

    name, operators = "generic.decompress", (Decompress,)
    op: Decompress

    @cached_property
    def weights(self) -> CompressedWeights:
        dtypes = tuple(enumerate(x.dtype for x in self.task.operands))
        shape = (1, *self.task.result.shape[-2:])
        return CompressedWeights(self.op.format, shape, dtypes, self.lanes, self.target)

    def as_matrices(self, position: int, array: Array) -> Array:
        return weight_matrices(Dense(), array) if position == 0 else array

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        _, depth, columns = self.weights.shape
        output = output.grouped(len(output.shape) - 1, 1)
        steps = Tiling(depth, self.weights.rows_per_step(DECODED_ROWS, depth))
        with b.parallel(steps.count, 1 if depth * columns < SMALL_SWEEP else 0) as item:
            for first, count in steps.cases(b, item):
                for column, width in b.spans(columns, self.lanes):
                    rows = self.weights.rows(b, 0, first, steps.size, column, width)
                    for offset in range(count):
                        output.store((first + offset, column), ir.pick(next(rows), 0, width))
