"""One description of ordinary and transposed convolutions, 1-D and 2-D.

Along each axis, the outputs fall into interleaved phases, and each phase is an ordinary
convolution with some of the kernel's taps. An ordinary convolution has one phase. So a transposed
one needs no inserted zeros, and both use the same templates.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index
from tilewright.graph.ops.layers import Conv, Convolution, Layer, WindowAxis
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.matrices import Product


@dataclass(frozen=True)
class Sweep:
    """The mapping from a convolution's outputs to its inputs, along one axis.

    Output `position * phases + phase` reads `starts[phase] + position * stride + tap * step`.
    """

    size: int  # of the input
    outputs: int
    stride: int
    step: int
    starts: tuple[int, ...]
    taps: tuple[tuple[int, ...], ...]  # each phase's positions in the kernel

    @staticmethod
    def ordinary(slide: WindowAxis, size: int) -> "Sweep":
        taps = (tuple(range(slide.kernel)),)
        return Sweep(
            size, slide.positions(size), slide.stride, slide.dilation, (-slide.before,), taps
        )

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
        return Sweep(size, outputs, 1, step, starts, taps)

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
    """The sizes of a convolution, and its phases along both axes."""

    op: Convolution
    batch: int
    inputs: int  # channels of one group
    outputs: int
    y: Sweep
    x: Sweep

    @staticmethod
    def of(task: Task) -> "Geometry":
        assert isinstance(task.op, Layer)
        op, (batch, *size, channels) = task.op.unwrapped, task.operands[0].shape
        assert isinstance(op, Convolution)
        sweep = Sweep.ordinary if isinstance(op, Conv) else Sweep.transposed
        y, x = [Sweep.ordinary(WindowAxis(), 1), *map(sweep, op.window, size)][-2:]
        return Geometry(op, batch, channels // op.groups, task.result.shape[-1] // op.groups, y, x)

    @property
    def groups(self) -> int:
        return self.op.groups

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1

    @property
    def product(self) -> Product:
        y, x = self.y, self.x
        batch, rows = y.phases * x.phases * self.groups, self.batch * y.positions * x.positions
        return Product(batch, rows, self.outputs, self.inputs, y.most_taps * x.most_taps)

    @property
    def image_axes(self) -> tuple[int, ...]:
        """The argument for `View.grouped` that gives [batch, y, x, channel], also in 1-D."""
        return (1, len(self.op.window) - 1, 1, 1)

    def by_phase(self, weights: Array) -> Array:
        """The weights as [phase y, phase x, group, tap y, tap x, in, out], filled up with zeros."""
        kernel = self.op.by_group(weights)
        kernel = kernel.reshape(-1, *kernel.shape[-4:])
        if isinstance(self.op, Conv):
            return kernel.transpose(2, 0, 1, 3, 4)[None, None]
        shape = (self.groups, self.y.most_taps, self.x.most_taps, self.inputs, self.outputs)
        result = np.zeros((self.y.phases, self.x.phases, *shape), weights.dtype)
        for py, rows in enumerate(self.y.taps):
            for px, columns in enumerate(self.x.taps):
                own = kernel[np.ix_(rows, columns)].transpose(2, 0, 1, 3, 4)
                result[py, px, :, : len(rows), : len(columns)] = own
        return result


def taps_inside(first: Index, taps: Index, step: int, size: int) -> tuple[Index, Index]:
    """The range of taps t for which `first + t * step` lies in an axis of `size`."""
    low = (ir.larger(0 - first, 0) + (step - 1)) // step
    high = (ir.larger(size - first, 0) + (step - 1)) // step
    return ir.smaller(low, taps), ir.smaller(high, taps)
