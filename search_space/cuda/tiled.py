"""The tiled matrix product.

    for each tile of the result and part of the depth, a block:
        for each step of that part:
            all threads copy a tile of the data and one of the weights to shared memory
            each thread adds their product to its own small tile, in registers

The next tiles are prefetched into registers during the product. A second buffer for them saves the
barrier after it. With several parts, which give a small layer enough blocks, a second stage adds
them up in a fixed order and applies the epilogue.
"""

import functools
import math
import operator
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import View
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cuda.gemm_template import GpuGemmTemplate, store_run
from tilewright.search_space.cuda.guards import only_inside
from tilewright.search_space.cuda.layers import ConvLayer, DenseLayer, Matrices
from tilewright.search_space.cuda.operands import OperandLoader
from tilewright.search_space.cuda.resources import (
    FLOAT,
    L2_BYTES,
    LATENCY,
    LAUNCH,
    SPARE_REGISTERS,
    ResourceUsage,
)
from tilewright.search_space.cuda.staging import SmemTile
from tilewright.search_space.cuda.thread_tile import ThreadTile
from tilewright.search_space.cuda.threads import WIDEST, each, powers
from tilewright.search_space.template import Config, Knobs, filled

PARTS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32)
LEAST_DEPTH = 32  # of a part
MOST_PARTIAL_SUMS = 16 << 20


@dataclass(frozen=True)
class _Cut:
    """The division of a product into blocks and steps under one configuration."""

    row_tiles: int
    column_tiles: int
    steps: int  # of each part
    threads: int
    smem_tiles: tuple[SmemTile, SmemTile]


class Tiled(GpuGemmTemplate):
    """The base of the GPU templates that stage both operands through shared memory."""

    weights_along_depth = False

    def knobs(self) -> Knobs:
        p, widest = self.product, max(loader.widest for loader in self.loaders)
        return {
            "block_rows": powers(16, 128, p.rows),
            "block_columns": powers(16, 128, p.columns),
            "thread_rows": (1, 2, 4, 8),
            "thread_columns": (1, 2, 4, 8),
            "step": powers(8, 32, p.depth),
            "parts": tuple(n for n in PARTS if n == 1 or n * LEAST_DEPTH <= p.depth),
            "vector": powers(1, widest),
            "buffers": (1, 2),
            "unroll": powers(4, 32, max(8, p.depth)),
        }

    def fallback_knobs(self) -> Knobs:
        knobs = self.knobs()
        # With no loop around the product, ptxas may put it off, and keep its terms in registers.
        step = (16 if self.product.depth > 16 else 8,)
        tiles = {"thread_rows": (2, 4, 8), "thread_columns": (4, 8), "step": step, "unroll": step}
        return {**knobs, **tiles, "vector": knobs["vector"][-1:], "buffers": (2,)}

    def rejects(self, config: Config) -> str | None:
        cut, parts = self._cut(config, *self.loaders), config["parts"]
        if config["unroll"] > config["step"]:
            return "it unrolls more than a step"
        if min(smem.share for smem in cut.smem_tiles) < 1:
            return "it has more threads than a shared-memory tile has elements"
        if (parts - 1) * cut.steps * config["step"] >= self.product.depth:
            return "its last part is empty"
        if parts > 1 and self._partial_sums(config, cut) > MOST_PARTIAL_SUMS:
            return "its partial sums take too much memory"
        return super().rejects(config)

    def multiply(self, b: KernelBuilder, config: Config, matrices: Matrices) -> None:
        p, parts = self.product, config["parts"]
        cut = self._cut(config, matrices.data, matrices.weights)
        box = (parts, p.batch, cut.row_tiles, cut.column_tiles)
        height, width = config["block_rows"], config["block_columns"]
        if parts > 1:
            shape = (parts, p.batch, cut.row_tiles * height, cut.column_tiles * width)
            partial = View.scratch(b, self.sum_dtype, shape)

        with b.grid(math.prod(box), cut.threads) as (block, thread):
            part, batch, down, across = ir.unravel(block, *box)
            corner = (down * height, across * width)
            tile = ThreadTile(b, config, self.sum_dtype, thread)
            self._accumulate(b, config, cut, tile, (part, batch, *corner))
            for row, column, sums in tile.results(*corner):
                if parts > 1:
                    partial.store((part, batch, row, column), sums)
                else:
                    store_run(matrices, batch, row, column, sums)

        if parts > 1:
            with each(b, (p.batch, p.rows, p.columns), matrices.widest) as index:
                terms = [partial.load((part, *index), matrices.widest) for part in range(parts)]
                matrices.store(index[0], index[1], index[2], functools.reduce(operator.add, terms))

    def _accumulate(
        self, b: KernelBuilder, config: Config, cut: _Cut, tile: ThreadTile, at: tuple[Index, ...]
    ) -> None:
        part, batch, *corner = at
        buffers = min(config["buffers"], cut.steps)
        memory = [b.local(self.sum_dtype, buffers * smem.size) for smem in cut.smem_tiles]

        def fetch(step: Index) -> list[Value]:
            k = (part * cut.steps + step) * config["step"]
            loaders = zip(cut.smem_tiles, corner, strict=True)
            return [x for smem, first in loaders for x in smem.fetch(batch, first, k, tile.thread)]

        held = [b.variable(x) for x in fetch(0)]
        with b.loop(cut.steps) as step:
            buffer = [
                m + step % buffers * s.size for m, s in zip(memory, cut.smem_tiles, strict=True)
            ]
            fetched = (x.get() for x in held)
            for smem, own in zip(cut.smem_tiles, buffer, strict=True):
                smem.stash(b, own, tile.thread, fetched)
            b.barrier()
            if isinstance(step, Value):  # there is more than one
                with only_inside(b, step + 1, cut.steps) as following:
                    for x, value in zip(held, fetch(following), strict=True):
                        x.set(value)
            tile.add_product(cut.smem_tiles, buffer)
            if buffers == 1 < cut.steps:
                b.barrier()

    def resource_usage(self, config: Config) -> ResourceUsage:
        cut, step, parts = self._cut(config, *self.loaders), config["step"], config["parts"]
        tile, buffers = (config["thread_rows"], config["thread_columns"]), config["buffers"]
        loads = [smem.share // smem.lanes for smem in cut.smem_tiles]
        staged = sum(smem.share for smem in cut.smem_tiles)
        effort = sum(n * smem.loader.effort for n, smem in zip(loads, cut.smem_tiles, strict=True))
        traffic = 2 * FLOAT * self._partial_sums(config, cut) / self.gpu.multiprocessors
        return ResourceUsage(
            blocks=parts * self.product.batch * cut.row_tiles * cut.column_tiles,
            threads=cut.threads,
            registers=tile[0] * tile[1] + 2 * sum(tile) + staged + 4 * sum(loads) + SPARE_REGISTERS,
            memory=min(buffers, cut.steps) * sum(smem.size for smem in cut.smem_tiles) * FLOAT,
            steps=cut.steps,
            fmas=step * tile[0] * tile[1],
            instructions=step * sum(ceil_div(n, WIDEST) for n in tile) + staged + effort,
            transactions=step * sum(max(1, n / 2) for n in tile) + 2 * staged,
            far_bytes=staged * cut.threads * FLOAT,
            overlapped=True,
            afterwards=(LAUNCH + LATENCY + traffic / L2_BYTES) * (parts > 1),
        )

    def canonical(self, config: Config) -> Config:
        cut = self._cut(config, *self.loaders)
        lanes = max(smem.lanes for smem in cut.smem_tiles)
        return {**config, "vector": lanes, "buffers": min(config["buffers"], cut.steps)}

    def features(self, config: Config) -> dict[str, float]:
        p, rows, columns = self.product, config["block_rows"], config["block_columns"]
        return {
            **super().features(config),
            "tile_fill": filled(p.rows, rows) * filled(p.columns, columns),
            "depth_fill": filled(p.depth, config["parts"] * config["step"]),
            "sums": config["thread_rows"] * config["thread_columns"],
        }

    def _cut(self, config: Config, data: OperandLoader, weights: OperandLoader) -> _Cut:
        p, rows, columns = self.product, config["block_rows"], config["block_columns"]
        threads = rows // config["thread_rows"] * (columns // config["thread_columns"])
        rest = (config["step"], threads, config["vector"])
        smem_tiles = SmemTile(data, rows, *rest), SmemTile(weights, columns, *rest)
        steps = ceil_div(p.depth, config["parts"] * config["step"])
        return _Cut(
            ceil_div(p.rows, rows), ceil_div(p.columns, columns), steps, threads, smem_tiles
        )

    def _partial_sums(self, config: Config, cut: _Cut) -> int:
        tiles = config["parts"] * self.product.batch * cut.row_tiles * cut.column_tiles
        return int(tiles * config["block_rows"] * config["block_columns"])


class GpuTiledConv(Tiled):
    """The GPU template for a convolution as a tiled implicit GEMM."""

    name, kind = "cuda.conv.tiled", ConvLayer


class GpuTiledDense(Tiled):
    """The GPU template for a dense layer as a tiled GEMM."""

    name, kind = "cuda.dense.tiled", DenseLayer
