"""Keeps a value outside an output's window from reaching that output through Winograd's rounding.

Each output of a tile is rounded relative to the whole tile, and a NaN spreads over all of it. So
the input transform also sums the energy (the squares) of the values that it reads. An output is
kept if its window holds enough of the tile's energy, and is otherwise computed again, directly.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import across_lanes, lane_sums
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, Variable
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.winograd import Filtering
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.cpu.activation import activated
from tilewright.search_space.cpu.microkernel import LINE
from tilewright.search_space.cpu.tiling import Tiling, widths
from tilewright.search_space.cpu.winograd_plan import Plan
from tilewright.search_space.geometry import Geometry, Sweep, taps_inside

# The share of its tile's energy that a window must hold. It keeps the error of the largest tiles
# within 1e-4 of the window's scale. Twice as much would often reject real activations.
LEAST_SHARE = 2.0**-7
LEAST_ENERGY = 1e-30  # below this, squares that underflow could hide the true share
CHAINS = 4  # independent sums in a direct product, to cover the latency of an FMA


@dataclass(frozen=True)
class GuardTables:
    """The constants that the guard reads. They come first in the packed weights.

    - `enabled` is 1 in real weights. Kernels are timed with small stand-in weights, which switch
      the guard off, since their activations may overflow or vanish as no real model's do.
    - `gains` weighs each input channel's energy by its mean share in the filters' squared weights.
    - `direct` has the weights as they are, in panels of one vector.
    """

    enabled: Value
    gains: View  # [group, depth of one plane]
    direct: View  # [*phases, group, vector, *taps, input, lane]

    @staticmethod
    def shapes(g: Geometry, lanes: int) -> list[Shape]:
        panels = (*g.phases, g.groups, ceil_div(g.outputs, lanes))
        gains = (g.groups, g.y.stride * g.x.stride * g.inputs)
        return [(1,), gains, (*panels, *g.most_taps, g.inputs, lanes)]

    @staticmethod
    def size(g: Geometry, lanes: int) -> int:
        """The number of floats that all the tables take."""
        return sum(map(_in_whole_lines, GuardTables.shapes(g, lanes)))

    @staticmethod
    def pack(g: Geometry, lanes: int, weights: Array) -> Array:
        kernel = g.by_phase(weights)
        gains = np.tile(channel_gains(kernel), g.y.stride * g.x.stride)
        padded = np.pad(kernel, [(0, 0)] * (kernel.ndim - 1) + [(0, -g.outputs % lanes)])
        direct = np.moveaxis(padded.reshape(*kernel.shape[:-1], -1, lanes), -2, len(g.phases) + 1)
        tables = [np.ones(1), gains, direct]
        return np.concatenate([np.pad(t.ravel(), (0, -t.size % LINE)) for t in tables], dtype="f4")

    @staticmethod
    def at(b: KernelBuilder, pointer: Value, g: Geometry, lanes: int) -> "GuardTables":
        shapes = GuardTables.shapes(g, lanes)
        starts = itertools.accumulate(map(_in_whole_lines, shapes), initial=0)
        enabled, gains, direct = (
            View.dense(b, pointer + start, shape)
            for start, shape in zip(starts, shapes, strict=False)
        )
        return GuardTables(enabled.pointer, gains, direct)


def channel_gains(kernel: Array) -> Array:
    """The guard's gains [group, input], for weights as `Geometry.by_phase` gives them."""
    squares = np.square(kernel, dtype=np.float64).sum(axis=(0, 1, 2, 4, 5, 6))  # [group, in, out]
    totals = squares.sum(axis=1, keepdims=True)
    return np.asarray((squares / np.where(totals > 0, totals, 1)).mean(axis=2))


def _in_whole_lines(shape: Shape) -> int:
    return ceil_div(math.prod(shape), LINE) * LINE


class _Sum:
    """A running sum of vectors that cover `count` channels, of which the last may be narrower."""

    def __init__(self, b: KernelBuilder, count: int, lanes: int) -> None:
        self._parts: dict[int, Variable] = {
            width: b.variable(ir.constant(0, ir.Type("float32", width)))
            for width in dict.fromkeys(widths(count, lanes))
        }

    def add(self, x: Value, factor: ir.Operand) -> None:
        part = self._parts[x.lanes]
        part.set(ir.fma(x, factor, part.get()))

    def total(self) -> Value:
        totals = [across_lanes(Value.__add__, part.get()) for part in self._parts.values()]
        return functools.reduce(Value.__add__, totals)

    @staticmethod
    def totals(sums: Sequence["_Sum"]) -> list[Value]:
        """The totals of several sums over the same channels, which share their shuffles."""
        by_width = (
            lane_sums([own._parts[width].get() for own in sums]) for width in sums[0]._parts
        )
        return [functools.reduce(Value.__add__, parts) for parts in zip(*by_width, strict=True)]


def _squares(values: Sequence[Value]) -> Value:
    first, *rest = values
    return functools.reduce(lambda total, x: ir.fma(x, x, total), rest, first * first)


def _anchors(sweep: Sweep, f: Filtering, segments: int = 1) -> list[range]:
    """Disjoint ranges of a tile's pixels along one axis. Every window contains one of them."""
    # With a stride folded into the channels, a window may hold only a part of its last pixel.
    # The last of several segments may likewise be short.
    held = min(sweep.tap_counts) // sweep.stride - (segments - 1) * f.taps
    if held < 2:
        return [range(first, first + held) for first in range(f.outputs)]
    return [range(first + 1, first + min(held, 3)) for first in range(0, f.outputs, 2)]


class TileEnergy:
    """Sums the energy of a tile, and that of a few small boxes in it, the anchors.

    Every window contains an anchor. So if each anchor has enough energy, no window needs a check.
    In 3-D the tile and its anchors reach through all the planes that its windows have.
    """

    def __init__(self, b: KernelBuilder, plan: Plan, channels: int) -> None:
        g, self._is_line = plan.geometry, plan.geometry.is_line
        boxes = itertools.product(_anchors(g.x, plan.x, plan.segments), _anchors(g.y, plan.y))
        self._anchors = [list(itertools.product(*box)) for box in boxes]
        pixels = itertools.product(range(plan.x.products), range(plan.y.products))
        self._rest = [pixel for pixel in pixels if not any(pixel in own for own in self._anchors)]
        self._sums = [_Sum(b, channels, plan.target.lanes) for _ in (*self._anchors, self._rest)]

    def add(self, columns: Sequence[Sequence[Value]], gains: Value) -> None:
        """Accumulates the energy of one vector of channels from each pixel of the tile."""
        for total, pixels in zip(self._sums, (*self._anchors, self._rest), strict=True):
            if pixels:
                total.add(_squares([columns[x][y] for x, y in pixels]), gains)

    def results(self) -> tuple[Value, Value]:
        """The energy that a window must exceed, and that of the weakest anchor.

        The first is NaN or infinite if any value of the tile is, and then nothing exceeds it.
        """
        *anchors, rest = _Sum.totals(self._sums) if self._is_line else map(_Sum.total, self._sums)
        needed = ir.fma(functools.reduce(Value.__add__, anchors, rest), LEAST_SHARE, LEAST_ENERGY)
        return needed, functools.reduce(lambda a, b: ir.select(a < b, a, b), anchors)


@contextmanager
def unless(b: KernelBuilder, condition: Value) -> Iterator[None]:
    """Opens a block that runs when a comparison is false, as any comparison with NaN is."""
    with b.when(ir.binary("xor", condition, True)):
        yield


@dataclass(frozen=True)
class DirectOutput:
    """Emits one output pixel of one phase and group, as a direct sum over its window."""

    b: KernelBuilder
    plan: Plan
    tables: GuardTables
    image: View
    phase_and_group: tuple[Index, ...]  # the phase along z, y and x, and the group
    position: tuple[Index, ...]  # image, z, y, x, counted within the phase

    def replace_if_weak(self, output: Output, needed: Value, vectors: tuple[Index, Index]) -> None:
        """Recomputes and stores a range of channel vectors, if the window lacks `needed` energy."""
        b, g, lanes = self.b, self.plan.geometry, self.plan.target.lanes
        (*phase, group), (n, *position) = self.phase_and_group, self.position
        z, y, x = g.output_at(position, phase)
        in_plane = ir.compare("less", y, g.y.outputs) & ir.compare("less", x, g.x.outputs)
        with b.when(g.z.has_output(z) & in_plane):
            energy, magnitude = self._measure_window()
            with unless(b, energy > needed), b.loop(*vectors) as vector:
                # Empty windows are the usual case here: the holes of a mask, or a black border.
                total = self._multiply(vector, skip=ir.compare("equal", magnitude, 0))
                for channel, count in Tiling(g.outputs, lanes).cases(b, vector):
                    place = (n, z, y, x, group * g.outputs + channel)
                    output.store(place, ir.pick(total, 0, count))

    def _measure_window(self) -> tuple[Value, Value]:
        """The window's energy, and the sum of its magnitudes, which cannot underflow to zero."""
        b, inputs, lanes = self.b, self.plan.geometry.inputs, self.plan.target.lanes
        energy, magnitude = _Sum(b, inputs, lanes), _Sum(b, inputs, lanes)
        with self._each_tap() as (_, pixel):
            for channel, count in b.spans(inputs, lanes):
                x = activated(self.plan.geometry, b.load(pixel + channel, count))
                energy.add(
                    x * x, self.tables.gains.load((self.phase_and_group[-1], channel), count)
                )
                magnitude.add(ir.unary("abs", x), 1)
        return energy.total(), magnitude.total()

    def _multiply(self, vector: Index, skip: Value) -> Value:
        b, lanes = self.b, self.plan.target.lanes
        sums = [b.variable(ir.constant(0, ir.Type("float32", lanes))) for _ in range(CHAINS)]
        with unless(b, skip), self._each_tap() as (tap, pixel):
            for first, count in b.spans(self.plan.geometry.inputs, CHAINS):
                for offset, total in enumerate(sums[:count]):
                    channel = first + offset
                    line = self.tables.direct.load(
                        (*self.phase_and_group, vector, *tap, channel, 0), lanes
                    )
                    x = activated(self.plan.geometry, b.load(pixel + channel))
                    total.set(ir.fma(x, line, total.get()))
        return functools.reduce(Value.__add__, [total.get() for total in sums])

    @contextmanager
    def _each_tap(self) -> Iterator[tuple[Sequence[Index], Value]]:
        """Loops over the taps that lie in the image. Yields each, with its pixel's address."""
        b, g = self.b, self.plan.geometry
        (*phase, group), (n, *position) = self.phase_and_group, self.position
        corner = [
            b.look_up(sweep.starts, own) + at * sweep.stride
            for sweep, own, at in zip(g.sweeps, phase, position, strict=True)
        ]
        planes, down, across = (
            taps_inside(first, b.look_up(sweep.tap_counts, own), sweep.step, sweep.size)
            for sweep, own, first in zip(g.sweeps, phase, corner, strict=True)
        )
        front, top, left = (
            first + sweep.before * self.plan.framed
            for sweep, first in zip(g.sweeps, corner, strict=True)
        )
        with b.loop(*planes) as tz, b.loop(*down) as ty, b.loop(*across) as tx:
            pixel = (n, front + tz * g.z.step, top + ty, left + tx * g.x.step, group * g.inputs)
            yield (tz, ty, tx), self.image.address(*pixel)
