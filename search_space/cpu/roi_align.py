"""The CPU template that pools bilinear samples over boxes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import maximum
from tilewright.codegen.extents import load_count
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.detection import RoiAlign, most_samples_inside
from tilewright.graph.ops.faults import Fault
from tilewright.search_space.cpu.faults import fail_unless
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.template import Config, GenericTemplate

VECTORS = 8  # of channels, that share the arithmetic on a sample's position
ELEMENT_COST = 16  # in elementwise steps
_FLOAT = ir.Type("float32")


@dataclass(frozen=True)
class _Bin:
    """One bin of a box, along one axis of an image."""

    b: KernelBuilder
    origin: Value
    size: Value
    fixed_samples: int  # or 0, for one in each pixel
    length: Index  # of the image
    capacity: int  # the most that the length can be

    @property
    def samples(self) -> Value:
        if self.fixed_samples:
            return ir.constant(self.fixed_samples, _FLOAT)
        return ir.unary("ceil", self.size)

    @contextmanager
    def each_sample(self) -> Iterator[list[tuple[Index, Value]]]:
        """Loops over the samples in the image, and yields two pixels with their weights."""
        first, count = self._near_samples()
        with self.b.loop(count) as number:
            at = self.origin + (first + _float(number) + 0.5) * self.size / self.samples
            with self.b.when((at >= -1) & (at <= _float(self.length))):
                at = _clamped(at, _float(self.length - 1))
                low = ir.cast(at, "int64")
                share = at - _float(low)
                yield [(low, 1 - share), (ir.smaller(low + 1, self.length - 1), share)]

    def _near_samples(self) -> tuple[Value, Index]:
        """The first sample to visit, and how many. A huge box takes no longer than the image."""
        if self.fixed_samples:
            return ir.constant(0, _FLOAT), self.fixed_samples
        before = ir.unary("floor", (-1 - self.origin) / (self.size / self.samples)) - 1
        first = ir.select(before > 0, before, 0)
        count = _clamped(self.samples - first, most_samples_inside(self.capacity))
        return first, ir.cast(count, "int64")


class CpuRoiAlign(GenericTemplate):
    """Pools each bin for several vectors of channels at a time."""

    name, operators = "generic.roi_align", (RoiAlign,)
    op: RoiAlign

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        images, _, owners = inputs[:3]
        count, down, across, channels = output.shape
        cost = across * channels * ELEMENT_COST
        for row, _, _ in sweep(b, output.grouped(2, 1, 1).axis(0), 1, 1, cost):
            box, y = ir.unravel(row, count, down)
            owner = ir.cast(owners.load([box]), "int64")
            is_valid = ir.within(owner, images.shape[0])
            fail_unless(b, self.task, is_valid, Fault.BAD_INDEX)
            with b.loop(across) as x:
                bins = [self._bin(inputs, box, axis, at) for axis, at in enumerate((y, x))]
                for first, size in b.spans(channels, VECTORS * self.lanes):
                    parts = [
                        (first + at, min(self.lanes, size - at))
                        for at in range(0, size, self.lanes)
                    ]
                    pooled = self._pooled(images, ir.select(is_valid, owner, 0), bins, parts)
                    for (channel, _), value in zip(parts, pooled, strict=True):
                        output.store((box, y, x, channel), value)

    def _bin(self, inputs: Sequence[View], box: Index, axis: int, number: Index) -> _Bin:
        """A bin along the height, which is axis 0, or along the width."""
        op, (images, boxes, _, *sizes) = self.op, inputs
        b, capacity = images.builder, images.shape[1 + axis]
        start, end = (boxes.load((box, at - axis)) * op.scale - op.half_pixel / 2 for at in (1, 3))
        side = end - start if op.half_pixel else maximum(end - start, ir.constant(1, _FLOAT))
        size = side / op.bins[axis]
        length = ir.larger(load_count(b, sizes[axis].pointer, capacity), 1) if sizes else capacity
        return _Bin(b, start + _float(number) * size, size, op.samples, length, capacity)

    def _pooled(
        self, images: View, image: Index, bins: Sequence[_Bin], parts: Sequence[tuple[Index, int]]
    ) -> list[Value]:
        """A bin's result for each part, which is a first channel and a number of lanes."""
        b, (down, across), is_mean = images.builder, bins, self.op.pooling == "mean"
        start = 0 if is_mean else -math.inf
        totals = [b.variable(ir.constant(start, ir.Type("float32", lanes))) for _, lanes in parts]
        inside = b.variable(ir.constant(0, _FLOAT))
        with down.each_sample() as rows, across.each_sample() as columns:
            inside.set(inside.get() + 1)
            for (y, y_weight), (x, x_weight) in itertools.product(rows, columns):
                weight = y_weight * x_weight
                for total, (channel, lanes) in zip(totals, parts, strict=True):
                    pixel, old = images.load((image, y, x, channel), lanes), total.get()
                    total.set(
                        ir.fma(pixel, weight, old) if is_mean else maximum(old, pixel * weight)
                    )
        count = down.samples * across.samples
        if is_mean:
            return [total.get() / ir.select(count > 1, count, 1) for total in totals]
        are_all_inside = (inside.get() > 0) & (inside.get() >= count)
        floor = ir.select(are_all_inside, ir.constant(start, _FLOAT), 0)
        return [maximum(total.get(), floor) for total in totals]


def _float(index: Index) -> Value:
    return ir.constant(index, _FLOAT) if isinstance(index, int) else ir.cast(index, "float32")


def _clamped(x: Value, most: Value | int) -> Value:
    """A float between zero and a bound. NaN becomes zero."""
    return ir.select(x > 0, ir.select(x < most, x, most), 0)
