"""ONNX's operators that write elements by their position."""

import math
from dataclasses import replace

import numpy as np

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.scatter import REDUCTIONS, Scatter
from tilewright.graph.tensor import INTEGERS, Array, Shape, replaced, require

LIMIT = "On a GPU, only constant indices without a reduction"
CHOICES = {"reduction": ("none", *REDUCTIONS, "mean")}
WORD = 1 << 32


def scatter_nd(g: Scope, x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    depth = indices.shape[-1] if indices.rank else 0
    fits = 0 < depth <= x.rank and updates.shape == (*indices.shape[:-1], *x.shape[depth:])
    fits = fits and indices.dtype.startswith("int")
    require(fits, f"its indices or updates do not fit {list(x.shape)}")
    if not updates.size:
        return x
    listed = g.reshape(indices, (indices.size // depth, depth))
    if is_known(listed) and reduction == "none":
        return _scattered_by_table(g, x, g.known(listed, "indices"), updates)
    op = Scatter(tuple(range(depth)))
    updates = g.reshape(updates, op.updates_shape(x.shape, listed.shape[0]))
    return _scattered(g, op, reduction, x, listed, updates)


def scatter_elements(
    g: Scope, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    axis = axis_of(x, axis)
    fits = indices.rank == x.rank and indices.shape == updates.shape
    fits = fits and all(at == axis or n <= x.shape[at] for at, n in enumerate(indices.shape))
    require(fits, f"its indices or updates do not fit {list(x.shape)}")
    require(indices.dtype.startswith("int"), f"its indices are {indices.dtype}, not integers")
    if not updates.size:
        return x
    if is_known(indices) and reduction == "none":
        g.check_constant((indices.size, x.rank), "int64")
        places = np.indices(indices.shape)
        places[axis] = g.known(indices, "indices")
        return _scattered_by_table(g, x, places.reshape(x.rank, -1).T, updates)
    return _scattered(g, Scatter((axis,), per_element=True), reduction, x, indices, updates)


def _scattered_by_table(g: Scope, x: Node, places: Array, updates: Node) -> Node:
    """A scatter with constant indices, which PyTorch exports for an assignment to a slice.

    It becomes a gather that picks each row from the old ones or the updates.
    """
    outer, inner = x.shape[: places.shape[1]], x.shape[places.shape[1] :]
    _check_inside(places, outer, x)
    g.check_constant(outer, "int64")
    table = np.arange(math.prod(outer)).reshape(outer)
    table[tuple(places.T)] = table.size + np.arange(len(places))
    parts = [g.reshape(x, (table.size, *inner)), g.reshape(updates, (len(places), *inner))]
    return g.gather(g.concat(parts, 0), g.constant(table), 0)


def _check_inside(places: Array, sizes: Shape, x: Node) -> None:
    inside = (np.negative(sizes) <= places) & (places < sizes)
    require(bool(inside.all()), f"an index lies outside {list(x.shape)}")


def _scattered(
    g: Scope, op: Scatter, reduction: str, x: Node, indices: Node, updates: Node
) -> Node:
    if is_known(indices):
        _check_inside(g.known(indices, "indices"), tuple(x.shape[at] for at in op.axes), x)
    if reduction == "none":
        return g.apply(op, x, indices, updates)
    if reduction == "mean":
        return _mean(g, replace(op, reduction="add"), x, indices, updates)
    if x.dtype == updates.dtype == "bool":  # the sum is "or", and the product is "and"
        op = replace(op, reduction="max" if reduction in ("add", "max") else "min")
        return g.cast(g.apply(op, g.cast(x, "uint8"), indices, g.cast(updates, "uint8")), "bool")
    return g.apply(replace(op, reduction=reduction), x, indices, updates)


def _mean(g: Scope, add: Scatter, x: Node, indices: Node, updates: Node) -> Node:
    """The mean of each element and its updates. That of integers is rounded down."""
    require(x.dtype == updates.dtype != "bool", "it needs numbers of one type")

    def total(old: Node, new: Node) -> Node:
        return g.apply(add, old, indices, new)

    count = total(*(g.expand(g.constant(1, "int32"), own.shape) for own in (x, updates)))
    if x.dtype not in INTEGERS:
        return g.math("div", total(x, updates), g.cast(count, x.dtype))
    # The upper and lower 32 bits are added apart, so that no sum can overflow.
    count, wide = g.cast(count, "int64"), "uint64" if x.dtype == "uint64" else "int64"
    terms = [g.cast(own, wide) for own in (x, updates)]
    upper = total(*(g.cast(g.math("shift_right", own, 32), "int64") for own in terms))
    lower = total(*(g.cast(g.math("and", own, WORD - 1), "int64") for own in terms))
    # The quotient is lowered by one, so that what is left to divide is never negative.
    whole = g.math("sub", g.math("div", upper, count), 1)
    left = g.math("mul", g.math("sub", upper, g.math("mul", whole, count)), WORD)
    rest = g.math("div", g.math("add", left, lower), count)
    return g.cast(g.math("add", g.math("mul", whole, WORD), rest), x.dtype)


def tensor_scatter(
    g: Scope,
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Node:
    """Writes a run of steps into each sample of a cache, from that sample's own start on."""
    axis = axis_of(cache, axis)
    fits = axis > 0 and replaced(update.shape, axis) == replaced(cache.shape, axis)
    fits = fits and update.rank == cache.rank and update.shape[axis] <= cache.shape[axis]
    require(fits, f"its update {list(update.shape)} does not fit {list(cache.shape)}")
    batch, steps, length = cache.shape[0], update.shape[axis], cache.shape[axis]
    starts = starts or g.expand(g.constant(0, "int64"), (batch,))
    require(starts.shape == (batch,), "it needs one start for each sample")
    if not update.size:
        return cache
    at = g.expand(g.reshape(starts, (batch, 1, 1)), (batch, steps, 1))
    at = g.math("add", at, g.coordinates(at, 1))
    if mode == "circular":  # a negative remainder counts from the end
        at = g.math("sub", at, g.math("mul", g.math("div", at, length), length))
    else:
        at = g.invalid_if_negative(at, length)
    places = g.concat([g.expand(g.coordinates(at, 0), at.shape), at], 2)
    # Each step of each sample is one update.
    op, others = Scatter((0, axis)), [own for own in range(1, cache.rank) if own != axis]
    listed = g.transpose(update, (0, axis, *others))
    listed = g.reshape(listed, op.updates_shape(cache.shape, batch * steps))
    return g.apply(op, cache, g.reshape(places, (batch * steps, 2)), listed)


CONVERTERS = {
    "Scatter": Converter(scatter_elements, limits=LIMIT),
    "ScatterElements": Converter(scatter_elements, CHOICES, LIMIT),
    "ScatterND": Converter(scatter_nd, CHOICES, LIMIT),
    "TensorScatter": Converter(tensor_scatter, {"mode": ("linear", "circular")}, "Not on a GPU"),
}
