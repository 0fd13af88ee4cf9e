"""Keras's layers that arrange or resize data, and those that act only in training."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.graph.frontends.keras.converter import Kind, LayerScope, Settings
from tilewright.graph.frontends.keras.dialect import Version
from tilewright.graph.model import Node
from tilewright.graph.tensor import Array, Shape, Unsupported, replaced

# The settings of the layers that do nothing outside training. Every Keras saves the first of each.
RANDOM = ("seed", "rng_type")
DROPOUT = ("rate", "noise_shape", *RANDOM)
TRAINING_ONLY = {
    "Identity": (),
    "ActivityRegularization": ("l1", "l2"),
    "GaussianNoise": ("stddev", *RANDOM),
    **{f"{kind}Dropout": DROPOUT for kind in ("", "Alpha", "Gaussian")},
    **{f"SpatialDropout{rank}D": (*DROPOUT, "data_format") for rank in (1, 2, 3)},
}
FILLING = ("fill_mode", "fill_value", "interpolation")
AUGMENTATIONS = {
    "RandomBrightness": ("factor", "value_range"),
    "RandomContrast": ("factor", "value_range"),
    "RandomFlip": ("mode",),
    "RandomRotation": ("factor", "value_range", *FILLING),
    "RandomTranslation": ("height_factor", "width_factor", *FILLING),
    "RandomZoom": ("height_factor", "width_factor", *FILLING),
}


def _casts_images(version: Version) -> bool:
    """Whether the preprocessing layers turn integer images into floats."""
    return version >= (2, 8)


def _bordered(g: LayerScope, x: Node, sides: Any, sign: int) -> Node:
    """Pads an image (sign 1) or crops it (sign -1). `sides` has a pair for each of its axes."""
    pairs = np.broadcast_to(sides, (x.rank - 2, 2)) * sign
    before, after = ((0, *own, 0) for own in pairs.T.tolist())
    return g.onnx("Pad", x, before + after)


def _resized(
    g: LayerScope,
    x: Node,
    size: Shape,
    interpolation: str,
    nearest: Callable[[int, int], Array],
    bilinear_origins: str,
) -> Node:
    """Resizes an image by bilinear or nearest interpolation.

    `nearest(old, new)` gives the source index of each new position along an axis.
    """
    g.check_size((x.shape[0], *size, x.shape[-1]))
    if interpolation == "bilinear":
        y = g.bilinear(g.cast(x, "float32"), size, bilinear_origins)
        if x.dtype == "float32" or g.dialect.version < (3,):
            return y
        # Keras 3 gives an image its type back. Before 3.6, it did not round first.
        return g.cast(g.math("round", y) if g.dialect.version >= (3, 6) else y, x.dtype)
    if interpolation != "nearest":
        raise Unsupported(f"interpolation={interpolation}")
    for axis, (old, new) in enumerate(zip(x.shape[1:-1], size, strict=True), start=1):
        x = g.picked(x, axis, nearest(old, new).tolist())
    return x


def _repeated(old: int, new: int) -> Array:
    return np.arange(new) * old // new


def _nearest_centres(old: int, new: int) -> Array:
    """The source index of each new pixel, by their centres.

    It computes in float32, so that ties fall as they do in TensorFlow.
    """
    origins = (np.arange(new, dtype=np.float32) + 0.5) * (np.float32(old) / new)
    return origins.astype(int).clip(0, old - 1)


def upsample(g: LayerScope, x: Node, *, size: int | Shape, interpolation: str = "nearest") -> Node:
    origins = g.dialect.bilinear_origins
    if interpolation == "bilinear" and origins is None:
        raise Unsupported(
            "interpolation=bilinear, which changed between the TensorFlow releases that write "
            f"version {g.dialect.name} (save it with TensorFlow 2.2 or later)"
        )
    sizes = tuple(np.multiply(x.shape[1:-1], size).tolist())
    return _resized(g, x, sizes, interpolation, _repeated, origins or "half_pixel")


def _interpolates_to_float32(version: Version, settings: Settings) -> bool:
    """Whether upsampling gives float32 under any policy."""
    return version < (3,) and settings.get("interpolation") == "bilinear"


def resizing(g: LayerScope, x: Node, *, height: int, width: int, interpolation: str) -> Node:
    if x.rank != 4:
        raise Unsupported("an input that is no batch of images")
    if interpolation == "bilinear" and x.dtype != "float32" and _casts_images(g.dialect.version):
        # At most sizes, rounding errors would decide which integer a pixel becomes.
        raise Unsupported(f"interpolation=bilinear and the type {x.dtype} (use float32)")
    return _resized(g, x, (height, width), interpolation, _nearest_centres, "half_pixel")


def reshape(g: LayerScope, x: Node, *, target_shape: Shape) -> Node:
    return g.onnx("Reshape", x, (x.shape[0], *target_shape))


def repeat(g: LayerScope, x: Node, *, n: int) -> Node:
    rows = g.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    return g.expand(rows, replaced(rows.shape, 1, n))


def flatten(g: LayerScope, x: Node) -> Node:
    return g.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def _training_only(settings: tuple[str, ...]) -> Kind:
    return Kind(lambda g, x: x, ignored=settings, always_saved=settings[:1], any_type=True)


def _augmentation(settings: tuple[str, ...]) -> Kind:
    kind = _training_only((*settings, *RANDOM, "data_format", "bounding_box_format"))
    return replace(kind, casts=_casts_images)


def _on_images(convert: Callable[..., Node]) -> Kind:
    return Kind(convert, images=True, any_type=True)


_BY_RANK = {
    "Cropping": _on_images(lambda g, x, *, cropping: _bordered(g, x, cropping, -1)),
    "ZeroPadding": _on_images(lambda g, x, *, padding: _bordered(g, x, padding, 1)),
}
LAYERS = {
    "InputLayer": Kind(lambda g, x: x, ignored=None, any_type=True),
    **{name: _training_only(settings) for name, settings in TRAINING_ONLY.items()},
    **{name: _augmentation(settings) for name, settings in AUGMENTATIONS.items()},
    **{f"{name}{rank}D": kind for name, kind in _BY_RANK.items() for rank in (1, 2, 3)},
    **dict.fromkeys(
        ("UpSampling1D", "UpSampling2D"),
        replace(_on_images(upsample), own_dtype=_interpolates_to_float32),
    ),
    "UpSampling3D": _on_images(lambda g, x, *, size: upsample(g, x, size=size)),
    "Flatten": _on_images(flatten),
    "Permute": Kind(lambda g, x, *, dims: g.transpose(x, (0, *dims)), any_type=True),
    "RepeatVector": Kind(repeat, any_type=True),
    "Reshape": Kind(reshape, any_type=True),
    "Resizing": Kind(
        resizing,
        ignored=("fill_mode", "fill_value", "bounding_box_format"),
        images=True,
        any_type=True,
        casts=_casts_images,
        limits="Nearest and bilinear",
    ),
}
