"""One description of ordinary and transposed convolutions, 1-D to 3-D.

Along each axis, the outputs fall into interleaved phases, and each phase is an ordinary
convolution with some of the kernel's taps. An ordinary convolution has one phase. So a transposed
one needs no inserted zeros, and both use the same templates.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index
from tilewright.graph.ops.layers import MOST_WINDOW_AXES, Conv, Convolution, Layer, WindowAxis
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.matrices import Product


@dataclass(frozen=True)
class Sweep:
    """The mapping from a convolution's outputs to its inputs, along one axis.

    Output `position * phases + phase` reads `starts[phase] + position * stride + tap * step`.
    """

    size: int  # of the input
    kernel: int
    outputs: int
    stride: int
    step: int
    starts: tuple[int, ...]
    taps: tuple[tuple[int, ...], ...]  # each phase's positions in the kernel

    @staticmethod
    def ordinary(slide: WindowAxis, size: int) -> "Sweep":
        taps = (tuple(range(slide.kernel)),)
        outputs, starts = slide.positions(size), (-slide.before,)
        return Sweep(size, slide.kernel, outputs, slide.stride, slide.dilation, starts, taps)

    @staticmethod
    def transposed(slide: WindowAxis, size: int) -> "Sweep":
        outputs = slide.spread(size)
        # With one input the stride is free. A large one gives each output its own single tap.
        stride = slide.stride if size > 1 else outputs + slide.before + slide.reach
        by_phase = defaultdict(list)
        for tap in reversed(range(slide.kernel)):
            by_phase[(tap * slide.dilation - slide.before) % stride].append(tap)
        taps = tuple(tuple(by_phase[phase]) for phase in range(min(stride, outputs)))
        starts = tuple(
            (phase + slide.before - own[0] * slide.dilation) // stride if own else 0
            for phase, own in enumerate(taps)
        )
        step = slide.dilation // math.gcd(stride, slide.dilation)
        return Sweep(size, slide.kernel, outputs, 1, step, starts, taps)

    @property
    def phases(self) -> int:
        return len(self.starts)

    @property
    def positions(self) -> int:
        """The number of outputs in the longest phase. Later phases may have one fewer."""
        return ceil_div(self.outputs, self.phases)

    @property
    def tap_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.taps))

    @property
    def most_taps(self) -> int:
        return max(1, *self.tap_counts)

    @property
    def before(self) -> int:
        return max(0, -min(self.starts))

    @property
    def padded_size(self) -> int:
        """The size of the input with all the padding that any phase reads."""
        ends = [s + (n - 1) * self.step for s, n in zip(self.starts, self.tap_counts, strict=True)]
        return self.before + max(self.size, max(ends) + (self.positions - 1) * self.stride + 1)

    @property
    def padded(self) -> bool:
        return self.padded_size > self.size

    @property
    def pointwise(self) -> bool:
        """Whether each output reads just the input at its own coordinate."""
        return (self.starts, self.tap_counts, self.stride, self.outputs) == (
            (0,),
            (1,),
            1,
            self.size,
        )

    @property
    def ragged(self) -> bool:
        return self.outputs % self.phases > 0

    def has_output(self, coordinate: Index) -> Condition:
        """Whether an output exists at a coordinate. A shorter phase lacks its last position."""
        return coordinate < self.outputs if self.ragged else True


@dataclass(frozen=True)
class Geometry:
    """The sizes of a convolution, and its phases along three axes.

    An image is a stack of planes along z. One of fewer axes has size 1 along the first ones, where
    every coordinate is the number 0 and so leaves no code.
    """

    op: Convolution
    batch: int
    inputs: int  # channels of one group
    outputs: int
    z: Sweep
    y: Sweep
    x: Sweep

    @staticmethod
    def of(task: Task) -> "Geometry":
        assert isinstance(task.op, Layer)
        op, (batch, *size, channels) = task.op.unwrapped, task.operands[0].shape
        assert isinstance(op, Convolution)
        sweep = Sweep.ordinary if isinstance(op, Conv) else Sweep.transposed
        absent = [Sweep.ordinary(WindowAxis(), 1)] * (MOST_WINDOW_AXES - len(size))
        inputs, outputs = channels // op.groups, task.result.shape[-1] // op.groups
        return Geometry(op, batch, inputs, outputs, *absent, *map(sweep, op.window, size))

    @property
    def sweeps(self) -> tuple[Sweep, Sweep, Sweep]:
        return self.z, self.y, self.x

    @property
    def phases(self) -> Shape:
        return tuple(sweep.phases for sweep in self.sweeps)

    @property
    def positions(self) -> Shape:
        return tuple(sweep.positions for sweep in self.sweeps)

    @property
    def most_taps(self) -> Shape:
        return tuple(sweep.most_taps for sweep in self.sweeps)

    @property
    def padded_size(self) -> Shape:
        return tuple(sweep.padded_size for sweep in self.sweeps)

    @property
    def padded(self) -> bool:
        return any(sweep.padded for sweep in self.sweeps)

    @property
    def pointwise(self) -> bool:
        return all(sweep.pointwise for sweep in self.sweeps)

    @property
    def is_line(self) -> bool:
        """Whether the convolution is 1-D."""
        return len(self.op.window) == 1

    @property
    def groups(self) -> int:
        return self.op.groups

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1

    @property
    def product(self) -> Product:
        batch, rows = math.prod(self.phases) * self.groups, self.batch * math.prod(self.positions)
        return Product(batch, rows, self.outputs, self.inputs, math.prod(self.most_taps))

    @property
    def image_axes(self) -> tuple[int, ...]:
        """The argument for `View.grouped` that gives [batch, z, y, x, channel], in any rank."""
        rank = len(self.op.window)
        return (1, *[0] * (MOST_WINDOW_AXES - rank), *[1] * rank, 1)

    @property
    def plane_axes(self) -> tuple[int, ...]:
        """The argument for `View.grouped` that gives [batch, y, x, channel], in 1-D and 2-D."""
        return (1, len(self.op.window) - 1, 1, 1)

    def output_at(self, position: Sequence[Index], phase: Sequence[Index]) -> list[Index]:
        """The coordinates of the output that has a position within a phase."""
        return [at * n + own for at, n, own in zip(position, self.phases, phase, strict=True)]

    def by_phase(self, weights: Array) -> Array:
        """The weights as [*phases, group, *taps, in, out], filled up with zeros."""
        kernel = self.op.by_group(weights)
        kernel = np.moveaxis(kernel[(None,) * (MOST_WINDOW_AXES - len(self.op.window))], -3, 0)
        if isinstance(self.op, Conv):
            return kernel[None, None, None]
        shape = (*self.phases, self.groups, *self.most_taps, self.inputs, self.outputs)
        result = np.zeros(shape, weights.dtype)
        for phase in itertools.product(*map(range, self.phases)):
            taps = [sweep.taps[own] for sweep, own in zip(self.sweeps, phase, strict=True)]
            planes, rows, columns = map(len, taps)
            result[phase][:, :planes, :rows, :columns] = kernel[np.ix_(range(self.groups), *taps)]
        return result


def all_of(conditions: Iterable[Condition]) -> Condition:
    """The conjunction of some conditions. That of none is True."""
    return functools.reduce(operator.and_, conditions, True)


def taps_inside(first: Index, taps: Index, step: int, size: int) -> tuple[Index, Index]:
    """The range of taps t for which `first + t * step` lies in an axis of `size`."""
    low = (ir.larger(0 - first, 0) + (step - 1)) // step
    high = (ir.larger(size - first, 0) + (step - 1)) // step
    return ir.smaller(low, taps), ir.smaller(high, taps)
