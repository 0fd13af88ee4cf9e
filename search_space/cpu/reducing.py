"""Kernels that combine many values into one: reductions and pooling."""

import math

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.layers import Pool
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.elements import as_terms, finished, pooled, reduced, reducer

CHAINS = 4  # vectors reduced side by side, since each addition waits for the one before


def emit_reduce(b: KernelBuilder, source: View, output: Output, lanes: int, op: Reduce) -> None:
    width = lanes * CHAINS
    combine, _ = reducer(op.function, source.dtype)
    source, output = as_terms(source, output, op)
    _, length, terms = source.shape

    def side_by_side(row: ir.Index, column: ir.Index, lanes: int) -> Value:
        kind = ir.Type(source.dtype, lanes)
        return reduced(b, op, kind, terms, lambda i: source.load((row, column, i), lanes, along=1))

    def one(row: ir.Index) -> Value:
        lanes = min(width, terms)
        kind, count = ir.Type(source.dtype, lanes), terms // lanes
        vector = reduced(b, op, kind, count, lambda i: source.load((row, 0, i * lanes), lanes))
        total = primitives.across_lanes(combine, vector)
        if rest := terms % lanes:
            last = primitives.across_lanes(combine, source.load((row, 0, terms - rest), rest))
            total = combine(total, last)
        return total

    for row, column, lanes in sweep(b, output.axis(0), output.axis(1), width, cost=terms):
        value = side_by_side(row, column, lanes) if length > 1 else one(row)
        output.store((row, column, 0), finished(op, value, terms), along=1)


def emit_pool(b: KernelBuilder, image: View, output: Output, lanes: int, op: Pool) -> None:
    *pixels, channels = output.shape
    cost = math.prod(slide.kernel for slide in op.window)
    rows = output.grouped(len(pixels), 1).axis(0)
    for pixel, channel, count in sweep(b, rows, channels, lanes * CHAINS, cost):
        index = (*ir.unravel(pixel, *pixels), channel)
        output.store(index, pooled(image, op, index, count))
