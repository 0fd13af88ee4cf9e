"""The bases of the CPU templates with compressed weights, and those that decode them all first.

Each is a float32 template with another source of weights. A matrix product decodes them a tile at a
time. The layers here have few weights, and decode all of them in a stage of their own.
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
    weight_matrices,
)
from tilewright.graph.ops.layers import Conv, Convolution
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, Op, ceil_div
from tilewright.search_space.cpu.compressed_gemm import DECODED_ROWS
from tilewright.search_space.cpu.compressed_weights import CompressedWeights
from tilewright.search_space.cpu.conv_depthwise import Depthwise
from tilewright.search_space.cpu.conv_width import AlongWidth
from tilewright.search_space.cpu.dense_dot import Dot
from tilewright.search_space.cpu.tiling import (
    SMALL_SWEEP,
    Tiling,
    memory_cycles,
)
from tilewright.search_space.geometry import Geometry
from tilewright.search_space.layer_template import USUAL_SHARE, WEIGHTS, LayerTemplate
from tilewright.search_space.matrices import batch_shape
from tilewright.search_space.template import (
    Config,
    Template,
)

STORE_CYCLES = 1.0  # to write a decoded vector into scratch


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
        data = self.prepared(b, inputs[0], output)
        self.emit_layer(b, config, data, self._weights_to_read(b, config, inputs), output)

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
    *phase, group = ir.unravel(batch, *g.phases, g.groups)
    if isinstance(g.op, Conv):
        return group, tap * g.inputs
    stored: Index = 0
    for sweep, own, at in zip(g.sweeps, phase, ir.unravel(tap, *g.most_taps), strict=True):
        table = [t for taps in sweep.taps for t in (*taps, *[0] * (sweep.most_taps - len(taps)))]
        stored = stored * sweep.kernel + b.look_up(table, own * sweep.most_taps + at)
    return group, stored * g.inputs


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
