"""The CPU template for non-maximum suppression."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.codegen import ir
from tilewright.codegen.extents import load_count
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, aligned
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.detection import NonMaxSuppression
from tilewright.search_space.cpu.ranking import Ranking, each_passing
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.sort_keys import sort_key
from tilewright.search_space.template import Config, GenericTemplate

SCORE_COST = 4  # in elementwise steps


class _Box(NamedTuple):
    """A box, or one in each lane, by its lower and upper bound on either axis."""

    top: Value
    left: Value
    bottom: Value
    right: Value
    area: Value

    def iou(self, other: "_Box") -> Value:
        """The intersection over the union. It is zero if the boxes have no area in common."""
        height = ir.smaller(self.bottom, other.bottom) - ir.larger(self.top, other.top)
        width = ir.smaller(self.right, other.right) - ir.larger(self.left, other.left)
        common = ir.as_value(ir.larger(height, 0) * ir.larger(width, 0))
        return ir.select(common > 0, common / (self.area + other.area - common), 0)


class CpuSuppression(GenericTemplate):
    """Sorts each class's boxes that pass the threshold, and tests each against those selected.

    The selected boxes lie in vectors. A second stage lists the selections of all classes.
    """

    name, operators = "generic.suppression", (NonMaxSuppression,)
    target_kinds = (TargetKind.CPU, TargetKind.MICROCONTROLLER)
    op: NonMaxSuppression

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        images, classes, count = inputs[1].shape
        chosen = View.scratch(b, "int32", (images * classes, self.op.most))
        counts = View.scratch(b, "int32", (images * classes,))
        for row, _, _ in sweep(b, images * classes, 1, 1, cost=count * SCORE_COST):
            selected = self._select(b, inputs, row, chosen)
            counts.store([row], ir.cast(selected, "int32"))
        with b.parallel(1):
            total = b.variable(b.as_index(0))
            with b.loop(images * classes) as row:
                first, own = total.get(), b.as_index(counts.load([row]))
                total.set(first + own)
                with b.loop(own) as rank:
                    place = (*ir.unravel(row, images, classes), chosen.load((row, rank)))
                    _store_row(output, first + rank, place)
            _store_row(output, output.shape[0] - 1, [total.get()] * 3)

    def _select(self, b: KernelBuilder, inputs: Sequence[View], row: Index, chosen: View) -> Value:
        """Stores the boxes that one class of one image selects, and returns their number."""
        boxes, scores, *numbers = inputs
        bounds = zip(numbers, (*scores.shape, self.op.most), strict=False)
        images, classes, count, most = (b.as_index(load_count(b, x.pointer, n)) for x, n in bounds)
        overlap, *least = (b.load(x.pointer) for x in numbers[4:])
        image, kind = ir.unravel(row, *scores.shape[:2])
        count = ir.select((image < images) & (kind < classes), count, 0)
        ranking = self._ranked(scores.grouped(2, 1), row, count, *least)

        shape = (len(_Box._fields), aligned(self.op.most, self.lanes))
        kept = View.dense(b, b.local("float32", shape[0] * shape[1]), shape)
        rank, selected = b.variable(b.as_index(0)), b.variable(b.as_index(0))
        with b.loop_while(lambda: (rank.get() < ranking.count.get()) & (selected.get() < most)):
            position, before = ranking.position(rank.get()), selected.get()
            rank.set(rank.get() + 1)
            box = self._box([boxes.load((image, position, at)) for at in range(4)])
            with b.when(self._is_clear(box, kept, before, overlap)):
                self._keep(box, kept, before)
                chosen.store((row, before), ir.cast(position, "int32"))
                selected.set(before + 1)
        return selected.get()

    def _ranked(self, scores: View, row: Index, count: Value, *least: Value) -> Ranking:
        """The boxes whose score exceeds any threshold, the best first."""
        ranking = Ranking(scores.builder, "int32", scores.shape[1], self.lanes)
        passing = each_passing(scores, row, count, lambda x: not least or x > least[0], self.lanes)
        with passing as (position, score):
            ranking.append(sort_key(score, descending=True), position)
        ranking.sort()
        return ranking

    def _box(self, numbers: Sequence[Value]) -> _Box:
        pairs = list(zip(numbers[:2], numbers[2:], strict=True))
        if self.op.centred:
            low = [centre - side * 0.5 for centre, side in pairs]
            high = [centre + side * 0.5 for centre, side in pairs]
        else:  # a NaN stays in one bound, and so in the area
            low = [ir.select(a < b, a, b) for a, b in pairs]
            high = [ir.select(a < b, b, a) for a, b in pairs]
        return _Box(low[0], low[1], high[0], high[1], (high[0] - low[0]) * (high[1] - low[1]))

    def _is_clear(self, box: _Box, kept: View, count: Value, overlap: Value) -> Value:
        """Whether a box overlaps none of the first `count` that are kept by too much."""
        b = kept.builder
        first, is_clear = b.variable(b.as_index(0)), b.variable(ir.constant(1, ir.Type("bool")))
        with b.loop_while(lambda: is_clear.get() & (first.get() < count)):
            at = first.get()
            iou = box.iou(_Box(*(kept.load((i, at), self.lanes) for i in range(len(box)))))
            is_near = iou >= overlap if self.op.inclusive else iou > overlap
            is_clear.set(ir.compare("equal", ir.any_lane(is_near), 0))
            first.set(at + self.lanes)
        return is_clear.get()

    def _keep(self, box: _Box, kept: View, count: Value) -> None:
        """Adds a box. The first of a vector fills it, so the spare lanes hold a true box too."""
        for starts_vector in kept.builder.branches(count % self.lanes < 1):
            for at, value in enumerate(box):
                kept.store((at, count), ir.splat(value, self.lanes) if starts_vector else value)


def _store_row(output: Output, row: Index, numbers: Sequence[Index]) -> None:
    for column, number in enumerate(numbers):
        output.store((row, column), ir.cast(ir.as_value(number), "int64"))
