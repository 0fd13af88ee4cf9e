"""The operands of a matrix product, as a thread loads them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.view import View
from tilewright.search_space.cuda.guards import inside, masked
from tilewright.search_space.cuda.threads import widest
from tilewright.search_space.geometry import Geometry


class OperandLoader(ABC):
    """Loads an operand as [batch, outer, depth], where outer is its rows or its columns."""

    @abstractmethod
    def load(self, batch: Index, outer: Index, k: Index, lanes: int) -> Value:
        """Loads `lanes` neighbouring elements, or zeros if they are out of bounds."""

    @property
    @abstractmethod
    def along_depth(self) -> bool:
        """Whether vector loads run along the depth, as opposed to the outer axis."""

    @property
    @abstractmethod
    def widest(self) -> int: ...

    @property
    def effort(self) -> int:
        """About how many instructions a load takes."""
        return 2


@dataclass(frozen=True)
class Matrix(OperandLoader):
    """The operand loader for a matrix that is stored in memory."""

    view: View

    def load(self, batch: Index, outer: Index, k: Index, lanes: int) -> Value:
        view, kind = self.view, ir.Type(self.view.dtype, lanes)
        present = inside(outer, view.shape[1])
        present &= inside(k, view.shape[2])
        return masked(
            view.builder, present, kind, lambda: view.load((batch, outer, k), lanes, self._axis)
        )

    @property
    def along_depth(self) -> bool:
        return self._axis == 2

    @cached_property
    def widest(self) -> int:
        return widest(self.view, along=self._axis) if self.view.stride(self._axis) == 1 else 1

    @cached_property
    def _axis(self) -> int:
        return 1 if self.view.shape[1] > 1 and self.view.stride(1) == 1 else 2


@dataclass(frozen=True)
class Im2col(OperandLoader):
    """The operand loader for a convolution's data.

    A row is a pixel of one output phase, and the depth is taps by channels.

    That makes an implicit GEMM: nothing is copied, and a transposed one has no inserted zeros.
    """

    geometry: Geometry
    image: View

    def load(self, batch: Index, outer: Index, k: Index, lanes: int) -> Value:
        g, p, image, b = self.geometry, self.geometry.product, self.image, self.image.builder
        py, px, group = ir.unravel(batch, g.y.phases, g.x.phases, g.groups)
        ty, tx, channel = ir.unravel(k, g.y.most_taps, g.x.most_taps, p.depth)
        present: Condition = inside(outer, p.rows)
        present &= inside(k, p.taps * p.depth)
        if g.y.pointwise and g.x.pointwise:
            address = image.grouped(3, 1).address(outer, group * p.depth + channel)
        else:
            n, y, x = ir.unravel(outer, g.batch, g.y.positions, g.x.positions)
            top = y * g.y.stride + b.look_up(g.y.starts, py)
            left = x * g.x.stride + b.look_up(g.x.starts, px)
            present &= inside(top + ty * g.y.step, g.y.size)
            present &= inside(left + tx * g.x.step, g.x.size)
            # A phase with fewer taps has zeros for weights, which an infinity would turn to NaN.
            if min(g.y.tap_counts) < g.y.most_taps:
                present &= inside(ty, b.look_up(g.y.tap_counts, py))
            if min(g.x.tap_counts) < g.x.most_taps:
                present &= inside(tx, b.look_up(g.x.tap_counts, px))
            # The corner is the same at every step, and the rest for all of a thread's rows.
            tap = image.offset(1, ty * g.y.step) + image.offset(2, tx * g.x.step)
            address = image.address(n, top, left, group * p.depth)
            address += tap + image.offset(3, channel)
        return masked(b, present, ir.Type(image.dtype, lanes), lambda: b.load(address, lanes))

    @cached_property
    def along_depth(self) -> bool:
        return self.geometry.inputs > 1 and self.image.stride(3) == 1

    @cached_property
    def widest(self) -> int:
        return math.gcd(widest(self.image), self.geometry.inputs) if self.along_depth else 1

    @cached_property
    def effort(self) -> int:
        return 3 if self.geometry.product.taps == 1 else 10
