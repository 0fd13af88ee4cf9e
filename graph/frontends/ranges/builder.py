"""Moves the true elements of padded tensors, and keeps their padding out of any result."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.frontends.ranges.size_table import SizeTable
from tilewright.graph.frontends.ranges.tensor import (
    Axes,
    Axis,
    PaddedDigit,
    PaddedTensor,
    RangeRefused,
    axis_of_digits,
    axis_of_size,
    capacity_of,
    is_padded,
    size_of,
)
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Gather
from tilewright.graph.ops.padded import Append, Mask, Regroup, Truncate
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.signature import SizeCondition
from tilewright.graph.sizes import (
    DataSymbol,
    Dim,
    Dims,
    Size,
    depends_on_data,
    exact_quotient,
    product,
    symbols_of,
)
from tilewright.graph.tensor import Shape, ceil_div, replaced, require


@dataclass(frozen=True)
class PaddedBuilder:
    """Makes the nodes of one layer of a model from padded tensors."""

    g: Builder
    sizes: SizeTable

    def refusal(self, dims: Iterable[Dim], cause: str) -> RangeRefused:
        return RangeRefused.of(symbols_of(*dims), cause)

    def require_equal(self, a: Dim, b: Dim) -> None:
        self.sizes.require(SizeCondition(a, b, True, self.g.name))

    def require_at_most(self, a: Dim, b: Dim) -> None:
        self.sizes.require(SizeCondition(a, b, False, self.g.name))

    def number(self, size: Dim, dtype: str = "int64") -> Node:
        """A size as a scalar."""
        return self.sizes.node_of(self.g, np.array(size, object), dtype)

    def masked(self, x: PaddedTensor, position: int, value: float) -> PaddedTensor:
        """A tensor with a value in all the padding along one axis."""
        axis, g = x.axes[position], self.g
        if not is_padded(axis):
            return x
        node = g.reshape(x.node, replaced(x.node.shape, position, *(d.capacity for d in axis)))
        for at, digit in enumerate(axis, start=position):
            if digit.is_padded:
                node = g.apply(Mask(at, value), node, self.sizes.count(digit.size))
        return PaddedTensor(g.reshape(node, x.node.shape), x.axes)

    def truncated(self, x: PaddedTensor, position: int, size: Dim) -> PaddedTensor:
        """The first `size` elements along an axis, whatever was true or padding before."""
        x, wanted = self.without_gaps(x, position), PaddedDigit.of(size)
        g, room = self.g, x.node.shape[position]
        if wanted.capacity > room:
            node = g.folded(g.padded(x.node, position, 0, wanted.capacity - room))
        else:
            node = g.sliced(x.node, {position: range(wanted.capacity)})
        if isinstance(wanted.size, Size):
            node = g.apply(Truncate(position), node, self.sizes.count(size)) if node.size else node
        return PaddedTensor(node, x.axes_with(position, axis_of_digits(wanted)))

    def with_room(self, x: PaddedTensor, position: int, room: int) -> PaddedTensor:
        """A tensor whose axis has a fixed length, and starts with as many true elements as fit."""
        x, g = self.without_gaps(x, position), self.g
        if not x.node.size:
            node = g.constant(np.zeros(replaced(x.node.shape, position, room), x.node.dtype))
        elif room > x.node.shape[position]:
            node = g.padded(x.node, position, 0, room - x.node.shape[position])
        else:
            node = g.sliced(x.node, {position: range(room)})
        return PaddedTensor(node, x.axes_with(position, axis_of_size(room)))

    def counted(self, x: PaddedTensor, position: int, count: Node) -> PaddedTensor:
        """As many elements along an axis as a node says, which is between none and all."""
        size = self.sizes.measured(self.g, count, most=x.node.shape[position])
        return self.truncated(x, position, size)

    def rearranged(self, x: PaddedTensor, position: int, axis: Axis) -> PaddedTensor:
        """A tensor with other digits on one axis, which must have the same true size."""
        old, g, capacity = x.axes[position], self.g, capacity_of(axis)
        if old == axis:
            return x
        self.require_equal(size_of(old), size_of(axis))
        has_gaps = max(len(old), len(axis)) > 1
        if has_gaps and old and axis and position == x.node.rank - 1:
            # A gather would move one element at a time here, and compute an index for each.
            op = Regroup(*(tuple(digit.capacity for digit in own) for own in (old, axis)))
            node = g.apply(op, x.node, *(self.sizes.count(d.size) for d in (*old, *axis)))
        elif has_gaps:
            node = self._picked(x.node, position, self._stored_index(old, self._true_indices(axis)))
        elif capacity > capacity_of(old):
            node = g.folded(g.padded(x.node, position, 0, capacity - capacity_of(old)))
        else:
            node = g.sliced(x.node, {position: range(capacity)})
        return PaddedTensor(node, x.axes_with(position, axis))

    def stretched(self, x: PaddedTensor, position: int, axis: Axis) -> PaddedTensor:
        """The same, except that a size of 1 is broadcast in a run whose data gives that size."""
        g, old, size = self.g, x.axes[position], x.dims[position]
        if size == size_of(axis) or not depends_on_data(size):
            return self.rearranged(x, position, axis)
        is_one, is_equal = (
            g.math("equal", *map(self.number, (size, n))) for n in (1, size_of(axis))
        )
        self.sizes.check(g, g.math("or", is_one, is_equal))
        index = g.math("where", is_one, 0, self._stored_index(old, self._true_indices(axis)))
        return PaddedTensor(self._picked(x.node, position, index), x.axes_with(position, axis))

    def without_gaps(self, x: PaddedTensor, position: int) -> PaddedTensor:
        """A tensor whose true elements along one axis all come before its padding."""
        axis = x.axes[position]
        return x if len(axis) < 2 else self.rearranged(x, position, axis_of_size(size_of(axis)))

    def aligned(
        self, tensors: Sequence[PaddedTensor], positions: Sequence[int], broadcasts: bool
    ) -> list[PaddedTensor]:
        """Tensors that have the same digits on one axis of each: those of the largest tensor."""
        pairs = list(zip(tensors, positions, strict=True))
        members = [(x, at) for x, at in pairs if x.axes[at] or not broadcasts]
        if not any(is_padded(x.axes[at]) for x, at in members):
            return list(tensors)
        largest, position = max(members, key=lambda member: _precedence(*member))
        axis, fitted = largest.axes[position], self.stretched if broadcasts else self.rearranged
        return [fitted(x, at, axis) if (x, at) in members else x for x, at in pairs]

    def broadcast(
        self, tensors: Sequence[PaddedTensor], skipped: int = 0
    ) -> tuple[list[PaddedTensor], Axes]:
        """Tensors that broadcast as their true parts do, and the axes that they broadcast to.

        The last `skipped` axes take no part.
        """
        result: list[Axis] = []
        found = list(tensors)
        for back in range(max(x.node.rank for x in tensors), skipped, -1):
            having = [i for i, x in enumerate(found) if x.node.rank >= back]
            positions = [found[i].node.rank - back for i in having]
            alike = self.aligned([found[i] for i in having], positions, broadcasts=True)
            for i, x in zip(having, alike, strict=True):
                found[i] = x
            result.append(next((x.axes[-back] for x in alike if x.axes[-back]), ()))
        return found, tuple(result)

    def with_axes(self, x: PaddedTensor, axes: Axes) -> PaddedTensor:
        """The same elements under axes that only group the digits differently."""
        return PaddedTensor(self.g.reshape(x.node, tuple(map(capacity_of, axes))), axes)

    def reshape(self, x: PaddedTensor, dims: Dims) -> PaddedTensor:
        """Reshapes a tensor. That moves no data, unless an axis would end inside a padded digit."""
        flat = axis_of_digits(*itertools.chain(*x.axes))
        self.require_equal(size_of(flat), product(dims))
        if (axes := _regrouped(flat, dims)) is None:
            axes = tuple(map(axis_of_size, dims))
            x = self.with_axes(x, (flat,))
            x = self.rearranged(x, 0, axis_of_digits(*itertools.chain(*axes)))
        return self.with_axes(x, axes)

    def transpose(self, x: PaddedTensor, order: Shape) -> PaddedTensor:
        return PaddedTensor(self.g.transpose(x.node, order), tuple(x.axes[at] for at in order))

    def expand(self, x: PaddedTensor, dims: Dims) -> PaddedTensor:
        """Broadcasts a tensor against a shape."""
        rank = max(x.node.rank, len(dims))
        x = self.with_axes(x, ((),) * (rank - x.node.rank) + x.axes)
        axes = []
        for at, size in enumerate((1,) * (rank - len(dims)) + dims):
            self.require_at_most(0, size)
            if size not in (1, x.dims[at]) and depends_on_data(x.dims[at]):
                x = self.stretched(x, at, axis_of_size(size))
            elif x.axes[at] and size != 1:
                self.require_equal(x.dims[at], size)
            axes.append(x.axes[at] or axis_of_size(size))
        return PaddedTensor(self.g.expand(x.node, tuple(map(capacity_of, axes))), tuple(axes))

    def sliced(
        self, x: PaddedTensor, position: int, start: Dim | Node, step: int, length: Dim
    ) -> PaddedTensor:
        """Evenly spaced elements along one axis. All of them must lie among its true ones."""
        if (start, step, length) == (0, 1, x.dims[position]):
            return x
        if (start, step) == (0, 1) and depends_on_data(length) and not x.is_padded:
            return self.truncated(x, position, length)
        x, g, digit = self.without_gaps(x, position), self.g, PaddedDigit.of(length)
        if isinstance(start, int) and step > 0:
            if digit.is_padded:
                room = max(ceil_div(x.node.shape[position] - start, step), 1)
                digit = PaddedDigit(length, min(digit.capacity, room))
            node = g.sliced(x.node, {position: range(start, start + digit.capacity * step, step)})
        else:
            offsets = g.constant(step * np.arange(digit.capacity), "int64")
            if depends_on_data(length):
                offsets = self.truncated(PaddedTensor.fixed(offsets), 0, length).node
            first = start if isinstance(start, Node) else self.number(start)
            node = self._picked(x.node, position, g.math("add", first, offsets))
        return PaddedTensor(node, x.axes_with(position, axis_of_digits(digit)))

    def padded_or_cropped(
        self, x: PaddedTensor, position: int, before: Dim, after: Dim, fill: Node
    ) -> PaddedTensor:
        """Pads one axis by amounts that may be negative at some sizes, and then crop it."""
        x, g = self.without_gaps(x, position), self.g
        self.require_at_most(0, length := x.dims[position] + before + after)
        axis = axis_of_size(length)
        places = g.constant(np.arange(capacity_of(axis)), "int64")
        index = g.math("sub", places, self.number(before))
        is_before_end = g.math("less", index, self.number(x.dims[position]))
        inside = g.math("and", g.math("less_equal", 0, index), is_before_end)
        # It must pick no padding, since whatever is computed from padding may be skipped.
        index = g.math("where", inside, index, 0)
        inside = g.reshape(inside, replaced((1,) * x.node.rank, position, inside.size))
        # Padding is never picked, since whatever is computed from it may be skipped.
        index = g.math("min", index, self.number(x.dims[position] - 1))
        node = g.math("where", inside, self._picked(x.node, position, index), fill)
        return PaddedTensor(node, x.axes_with(position, axis))

    def concat(self, parts: Sequence[PaddedTensor], position: int) -> PaddedTensor:
        parts = [x for x in parts if x.node.size] or parts
        ranks = {x.node.rank for x in parts}
        require(len(ranks) == len({x.node.dtype for x in parts}) == 1, "its parts do not fit")
        for at in range(ranks.pop()):
            if at != position:
                parts = self.aligned(parts, [at] * len(parts), broadcasts=False)
        if not any(is_padded(x.axes[position]) for x in parts):
            node = self.g.concat([x.node for x in parts], position)
            axis = axis_of_size(node.shape[position])
            return PaddedTensor(node, parts[0].axes_with(position, axis))
        whole, *others = (self.without_gaps(x, position) for x in parts)
        for part in others:
            shapes = {replaced(x.node.shape, position) for x in (whole, part)}
            require(len(shapes) == 1, "its parts do not fit")
            counts = [x.dims[position] for x in (whole, part)]
            digit = PaddedDigit.of(self.sizes.shortened(self.g, counts[0] + counts[1]))
            if digit.is_padded:  # a cache keeps its capacity, so that it can grow in place
                digit = PaddedDigit(digit.size, max(digit.capacity, whole.node.shape[position]))
            operands = (whole.node, part.node, *map(self.sizes.count, counts))
            node = self.g.apply(Append(position, digit.capacity), *operands)
            whole = PaddedTensor(node, whole.axes_with(position, axis_of_digits(digit)))
        return whole

    def gather(self, x: PaddedTensor, indices: PaddedTensor, position: int) -> PaddedTensor:
        """Picks along one axis by a list of indices. Only the true ones must be in range."""
        g, axis, index = self.g, x.axes[position], indices.node
        Gather(position).infer(x.node.operand, index.operand)
        known = g.known(index, "indices") if is_known(index) else None
        if is_padded(axis) and known is not None and not indices.is_padded:
            self.require_at_most(max(int(known.max()) + 1, -int(known.min())), size_of(axis))
            needs_index = len(axis) > 1 or known.min() < 0
        else:
            needs_index = is_padded(axis)
        if needs_index:
            index, known = self.checked_index(axis, g.cast(index, "int64")), None
        capacity = x.node.shape[position]
        if known is None or not ((-capacity <= known) & (known < capacity)).all():
            index = self.masked(PaddedTensor(index, indices.axes), 0, 0).node
        return PaddedTensor(g.gather(x.node, index, position), x.axes_with(position, *indices.axes))

    def scatter(
        self, op: Scatter, x: PaddedTensor, indices: PaddedTensor, updates: PaddedTensor
    ) -> PaddedTensor:
        """Writes the true ones of a list of updates."""
        g = self.g
        for at in range(x.node.rank):
            if at not in op.axes:
                updates = self.rearranged(updates, at, x.axes[at])
        updates, indices = self.aligned([updates, indices], (op.axes[0], 0), broadcasts=False)
        places, flags = indices.node, []
        if any(is_padded(x.axes[at]) for at in op.axes):
            given = g.cast(places, "int64")
            columns = [g.sliced(given, {1: range(at, at + 1)}) for at in range(len(op.axes))]
            axes = [x.axes[at] for at in op.axes]
            places = g.concat(list(map(self.checked_index, axes, columns)), 1)
        if is_padded(listed := indices.axes[0]):
            ones = PaddedTensor(g.constant(np.ones(capacity_of(listed), bool)), (listed,))
            flags.append(self.masked(ones, 0, 0).node)
        return PaddedTensor(g.apply(op, x.node, places, updates.node, *flags), x.axes)

    def checked_index(self, axis: Axis, index: Node) -> Node:
        """Where a true index is stored. One out of range lies past the capacity, and so fails."""
        g, size = self.g, self.number(size_of(axis))
        index = g.math("where", g.math("less", index, 0), g.math("add", index, size), index)
        inside = g.math("and", g.math("less_equal", 0, index), g.math("less", index, size))
        return g.math("where", inside, self._stored_index(axis, index), capacity_of(axis))

    def _true_indices(self, axis: Axis) -> Node:
        """The index of the true element at each position along an axis."""
        g, capacities = self.g, [digit.capacity for digit in axis]
        coordinates = np.indices(capacities).reshape(-1, capacity_of(axis))
        index = g.constant(0, "int64")
        for digit, own in zip(axis, coordinates, strict=True):
            outer = g.math("mul", index, self.number(digit.size))
            index = g.math("add", outer, g.constant(own, "int64"))
        return index

    def _stored_index(self, axis: Axis, index: Node) -> Node:
        """The position along an axis of the true element with this index."""
        if len(axis) < 2:
            return index
        g, size = self.g, self.number(axis[-1].size)
        outer = g.math("div", index, size)
        start = g.math("mul", self._stored_index(axis[:-1], outer), axis[-1].capacity)
        return g.math("add", start, g.math("sub", index, g.math("mul", outer, size)))

    def _picked(self, x: Node, position: int, index: Node) -> Node:
        """Gathers by computed indices, of which only those for padding can be out of range."""
        return self.g.gather(x, self.g.clamped(index, 0, x.shape[position] - 1), position)


def _precedence(x: PaddedTensor, position: int) -> tuple[float, ...]:
    """Orders the tensors that are aligned on an axis. The others take the digits of the highest.

    A size that is known before the run comes first, and then the one that is least likely to be 1.
    """
    counts = [own.bound for own in symbols_of(x.dims[position]) if isinstance(own, DataSymbol)]
    return max(counts, default=math.inf), x.node.size


def _regrouped(digits: Axis, dims: Dims) -> Axes | None:
    """The digits as axes of these sizes, or None if one would end inside a padded digit."""
    left, axes = list(digits), []
    for wanted in dims:
        taken = []
        while wanted != 1 and left:
            digit = left.pop(0)
            if (rest := exact_quotient(wanted, digit.size)) is None:
                inner = exact_quotient(digit.size, wanted)
                if not isinstance(inner, int) or inner < 1 or digit.capacity % inner:
                    return None
                left.insert(0, PaddedDigit(inner, inner))
                digit, rest = PaddedDigit(wanted, digit.capacity // inner), 1
            taken.append(digit)
            wanted = rest
        if wanted != 1:
            return None
        axes.append(axis_of_digits(*taken))
    return None if left else tuple(axes)
