"""Prefetches the next block of a long 1-D image while Winograd multiplies the present one.

With few channels the transforms would wait for memory, which is idle during the products.
"""

import math
from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.view import View
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.tiling import FLOAT
from tilewright.search_space.cpu.winograd_plan import Plan

Spans = Sequence[tuple[Value, int]]  # each with its start, and a number of floats


def next_block(plan: Plan, image: View, result: View, tiles: PaddedAxis, first: Index) -> Spans:
    """What the block after the one that starts at the valid tile `first` reads and writes."""
    g = plan.geometry
    is_plain = g.is_line and math.prod(plan.batch) == g.x.stride == plan.column_parts == 1
    if not is_plain or g.x.size * g.inputs * FLOAT < plan.target.machine.l2:
        return []
    n, _, _, tile = ir.unravel(tiles.valid().at(first), *plan.grid)
    pixels = plan.turns * plan.rows.size * plan.x.outputs
    ahead = tile * plan.x.outputs + (pixels + plan.x.outputs * (g.x.step - 1))
    reach = (g.x.most_taps - 1) * g.x.step - g.x.before
    return [
        (view.address(n, 0, 0, x, 0), pixels * view.shape[-1])
        for view, x in ((image, ahead + reach), (result, ahead))
        if view.dtype == "float32" and view.stride(3) == view.shape[-1]
    ]


def shares_of(plan: Plan, spans: Spans, product: tuple[Index, Index, Index, Index]) -> Spans:
    """The `streams` of one product's panel, given its chunk, point, column tile and row tile."""
    chunk, point, column, row = product
    turn = ((chunk * plan.points + point) * plan.chunk + column) * plan.turns + row
    lines = plan.chunks * plan.points * plan.chunk * plan.turns * plan.steps
    paces = ((start, ceil_div(size, lines)) for start, size in spans)
    return [(start + turn * (pace * plan.steps), pace) for start, pace in paces]
