"""Keras's normalisations and scalings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.keras.converter import Kind, LayerScope, always, counted
from tilewright.graph.model import Node
from tilewright.graph.tensor import Array, Shape, Unsupported, require

Axes = int | Shape | None
LEAST_DEVIATION = 1e-7
SWITCHES = ("scale", "center")


def _axes(x: Node, axis: Axes) -> list[int]:
    return sorted({axis_of(x, a) for a in ([axis] if isinstance(axis, int) else axis or ())})


def _along(g: LayerScope, x: Node, axis: Axes, weights: Sequence[Node]) -> list[Node]:
    """Reshapes weights for the given axes so that they broadcast against x."""
    shape = tuple(size if a in _axes(x, axis) else 1 for a, size in enumerate(x.shape))
    for w in weights:
        fits = w.size == math.prod(shape)
        require(fits, f"its weights expect {w.size} channels, but it gets {math.prod(shape)}")
    return [g.reshape(w, shape) for w in weights]


def _affine(g: LayerScope, x: Node, axis: Axes, scale: bool, center: bool) -> tuple[Node, Node]:
    own = iter(_along(g, x, axis, g.weights))
    return next(own) if scale else g.number(1, x.dtype), next(own) if center else g.number(
        0, x.dtype
    )


def batch_norm(
    g: LayerScope, x: Node, *, axis: Axes, epsilon: float, scale: bool = True, center: bool = True
) -> Node:
    gamma, beta = _affine(g, x, axis, scale, center)
    mean, variance = _along(g, x, axis, g.weights[-2:])
    factor = g.math("div", gamma, g.math("sqrt", g.math("add", variance, epsilon)))
    shift = g.math("sub", beta, g.math("mul", mean, factor))
    return g.math("add", g.math("mul", x, factor), shift)


def _standardised(g: LayerScope, x: Node, axes: list[int], epsilon: float) -> Node:
    if not axes:  # each value is its own mean
        return g.math("div", g.math("sub", x, x), math.sqrt(epsilon))
    order = (*(a for a in range(x.rank) if a not in axes), *axes)
    rows, one = g.transpose(x, order), g.number(1, x.dtype)
    y = g.onnx("LayerNormalization", rows, one, axis=-len(axes), epsilon=epsilon)
    return g.transpose(y, tuple(map(order.index, range(x.rank))))


def layer_norm(
    g: LayerScope, x: Node, *, axis: Axes, epsilon: float, scale: bool, center: bool
) -> Node:
    if x.dtype != "float32":  # Keras would cut its results down to that type
        raise Unsupported(f"an input of {x.dtype} (cast to float32 first)")
    gamma, beta = _affine(g, x, axis, scale, center)
    return g.math("add", g.math("mul", _standardised(g, x, _axes(x, axis), epsilon), gamma), beta)


def group_norm(
    g: LayerScope, x: Node, *, groups: int, axis: int, epsilon: float, scale: bool, center: bool
) -> Node:
    gamma, beta = _affine(g, x, axis, scale, center)
    channels = x.shape[axis := axis_of(x, axis)]
    groups = channels if groups == -1 else groups
    parted = g.reshape(x, (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))
    y = _standardised(g, parted, [a for a in range(1, parted.rank) if a != axis], epsilon)
    return g.math("add", g.math("mul", g.reshape(y, x.shape), gamma), beta)


def unit_length(g: LayerScope, x: Node, axes: Sequence[int], least_square: float) -> Node:
    """Divides x by its Euclidean length along the axes.

    The squared length counts as at least `least_square`.
    """
    squares = g.reduce("sum", g.math("mul", x, x), axes)
    return g.math("div", x, g.math("sqrt", g.math("max", squares, least_square)))


def unit_norm(g: LayerScope, x: Node, *, axis: Axes) -> Node:
    # From Keras 3.6 on, the floor of 1e-12 is under the length, and no longer under its square.
    least_square = 1e-12 if g.dialect.version < (3, 6) else 1e-24
    return unit_length(g, x, range(x.rank) if axis is None else _axes(x, axis), least_square)


def normalisation(
    g: LayerScope,
    x: Node,
    *,
    axis: Axes,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
) -> Node:
    """Keras's `Normalization`. Its statistics are settings, or else weights from `adapt`."""
    given = (
        g.weights[:2] if mean is None else [g.constant(own, "float32") for own in (mean, variance)]
    )
    centre, spread = (own if own.size == 1 else _along(g, x, axis, [own])[0] for own in given)
    deviation = g.math("sqrt", spread)
    if g.dialect.version >= (2, 4):
        deviation = g.math("max", deviation, LEAST_DEVIATION)
    if invert:
        return g.math("add", g.math("mul", x, deviation), centre)
    return g.math("div", g.math("sub", x, centre), deviation)


def rescaling(g: LayerScope, x: Node, *, scale: Any, offset: Any = 0) -> Node:
    factors, shifts = (np.asarray(own).astype(x.dtype) for own in (scale, offset))
    if _scales_first_channels(g, x, factors):
        factors = _for_first_channels(factors)  # Keras leaves the offset on the last axis
    y = g.math("add", g.math("mul", x, g.constant(factors)), g.constant(shifts))
    if y.shape != x.shape:
        raise Unsupported("factors for another axis than the last")
    return y


def _for_first_channels(factors: Array) -> Array:
    return factors.reshape(factors.shape + (1,) * (3 - factors.ndim))


def _scales_first_channels(g: LayerScope, x: Node, factors: Array) -> bool:
    """Whether `Rescaling` ran with `image_data_format()` set to channels_first.

    Keras 3 reads that global setting and does not save it, so the shapes and the other layers'
    `data_format` have to tell.
    """

    def fits(shape: Shape) -> bool:
        return all(n in (1, size) for n, size in zip(shape[::-1], x.shape[::-1], strict=False))

    if g.dialect.version < (3,) or x.rank < 4 or factors.ndim > 2:
        return False
    if fits(factors.shape) and np.unique(factors).size == 1:
        return False  # either axis gives the same result
    if not fits(_for_first_channels(factors).shape):
        return False
    if g.dialect.data_formats & {"channels_first", "channels_last"} == {"channels_last"}:
        return False
    if fits(factors.shape):
        raise Unsupported(
            "factors that fit both the first and the last axis of an image, where the file does "
            "not say which holds the channels (shape them [channels, 1, 1] or [1, 1, channels])"
        )
    return True


# Renormalisation has weights of its own, so that it is refused.
IN_TRAINING = ("momentum", "synchronized", "renorm_momentum", "virtual_batch_size", "fused")
LAYERS = {
    "BatchNormalization": Kind(
        batch_norm, counted(0, *SWITCHES), counted(2), ignored=IN_TRAINING, casts=always
    ),
    "GroupNormalization": Kind(group_norm, counted(0, *SWITCHES), casts=always),
    "LayerNormalization": Kind(
        layer_norm, counted(0, *SWITCHES), any_type=True, casts=lambda version: version < (3, 11)
    ),
    "Normalization": Kind(
        normalisation, fixed=lambda settings: 3 * (settings.get("mean") is None), casts=always
    ),
    "Rescaling": Kind(rescaling, any_type=True, casts=always),
    "UnitNormalization": Kind(unit_norm, casts=always),
}
