"""Keras's layers that arrange or resize data, and those that act only in training."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.graph.keras_import.converter import Kind, LayerScope
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, replaced

IDLE = [
    *("InputLayer", "Identity", "ActivityRegularization", "GaussianNoise"),
    *(f"{kind}Dropout" for kind in ("", "Alpha", "Gaussian")),
    *(f"SpatialDropout{rank}D" for rank in (1, 2, 3)),
]
AUGMENTATIONS = ("Brightness", "Contrast", "Flip", "Rotation", "Translation", "Zoom")


def _bordered(g: LayerScope, x: Node, sides: Any, sign: int) -> Node:
    """`sides` has a pair for each axis of the image."""
    pairs = np.broadcast_to(sides, (x.rank - 2, 2)) * sign
    before, after = ((0, *own, 0) for own in pairs.T.tolist())
    return g.onnx("Pad", x, before + after)


def resized(g: LayerScope, x: Node, size: Shape, interpolation: str) -> Node:
    g.check_size((x.shape[0], *size, x.shape[-1]))
    if interpolation == "bilinear":
        return g.bilinear(g.cast(x, "float32"), size, "half_pixel")
    if interpolation != "nearest":
        raise Unsupported(f"interpolation={interpolation}")
    for axis, (old, new) in enumerate(zip(x.shape[1:-1], size, strict=True), start=1):
        origins = (np.arange(new, dtype=np.float32) + 0.5) * (np.float32(old) / new)
        x = g.picked(x, axis, origins.astype(int).clip(0, old - 1).tolist())
    return x


def upsample(g: LayerScope, x: Node, *, size: int | Shape, interpolation: str = "nearest") -> Node:
    return resized(g, x, tuple(np.multiply(x.shape[1:-1], size).tolist()), interpolation)


def resizing(g: LayerScope, x: Node, *, height: int, width: int, interpolation: str) -> Node:
    return resized(g, x, (height, width), interpolation)


def reshape(g: LayerScope, x: Node, *, target_shape: Shape) -> Node:
    return g.onnx("Reshape", x, (x.shape[0], *target_shape))


def repeat(g: LayerScope, x: Node, *, n: int) -> Node:
    rows = g.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    return g.expand(rows, replaced(rows.shape, 1, n))


def flatten(g: LayerScope, x: Node) -> Node:
    return g.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


_BY_RANK: dict[str, Callable[..., Node]] = {
    "Cropping": lambda g, x, *, cropping: _bordered(g, x, cropping, -1),
    "UpSampling": upsample,
    "ZeroPadding": lambda g, x, *, padding: _bordered(g, x, padding, 1),
}
LAYERS = {
    **{name: Kind(lambda g, x: x, ignored=None, moves=True) for name in IDLE},
    **{f"Random{name}": Kind(lambda g, x: x, ignored=None) for name in AUGMENTATIONS},
    **{
        f"{name}{rank}D": Kind(convert, images=True, moves=True)
        for name, convert in _BY_RANK.items()
        for rank in (1, 2)
    },
    "Flatten": Kind(flatten, images=True, moves=True),
    "Permute": Kind(lambda g, x, *, dims: g.transpose(x, (0, *dims)), moves=True),
    "RepeatVector": Kind(repeat, moves=True),
    "Reshape": Kind(reshape, moves=True),
    "Resizing": Kind(resizing, ignored=("fill_mode",), images=True, limits="Nearest and bilinear"),
}
