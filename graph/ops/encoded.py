"""The compact form in which a file has a float32 constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilewright.graph.tensor import Array

# The bits of one weight in each storage. Their names are in tasks' keys, and must never change.
STORAGE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}
BEYOND_HALF = 13  # the bits of a float32's fraction that a float16 lacks


@dataclass(frozen=True, eq=False)
class Encoded:
    """A tensor in a narrow storage. Integers stand for `(values - zeros) * scales`.

    All arrays have the tensor's shape, so whatever moves its elements can move theirs alike.
    """

    storage: str
    values: Array  # a bfloat16 as its bits in a uint16, and an int4 in an int8
    scales: Array | None = None
    zeros: Array | None = None
    half_precision: bool = False  # the products are rounded, as if they had the type float16
    # The model lets a product with it round its data to int8, with a scale for so many channels.
    data_group: int = 0

    @staticmethod
    def of_floats(array: Array) -> "Encoded":
        """Encodes an array of float32, float16 or bfloat16 as it is."""
        storage = array.dtype.name
        return Encoded(storage, array.view(np.uint16) if storage == "bfloat16" else array)

    @staticmethod
    def of_integers(codes: Array, zeros: Array, scales: Array) -> "Encoded":
        """Encodes `(codes - zeros) * scales` in the fewest bits. The codes are int8 or uint8.

        Codes and zero points are shifted alike, to make the codes signed. Where that can also
        make all zero points 0, it does.
        """
        low, high, first = int(codes.min()), int(codes.max()), float(zeros.flat[0])
        storage = "int4" if high - low < 16 else "int8"
        half = 2 ** (STORAGE_BITS[storage] - 1)
        centred = first.is_integer() and high - half < first <= low + half
        shift = int(first) if centred and (zeros == first).all() else low + half
        shifted = zeros.astype(np.float32) - shift
        return Encoded(
            storage,
            np.subtract(codes, shift, dtype=np.int16).astype(np.int8),
            np.broadcast_to(scales, codes.shape),
            np.broadcast_to(shifted, codes.shape) if shifted.any() else None,
        )

    @property
    def decoded(self) -> Array:
        if self.storage == "bfloat16":
            return np.asarray(self.values.view(ml_dtypes.bfloat16), np.float32)
        floats = self.values.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            floats = floats if self.zeros is None else floats - self.zeros
            floats = floats if self.scales is None else floats * self.scales
        return _to_half_precision(floats) if self.half_precision else floats


def _to_half_precision(x: Array) -> Array:
    """Rounds float32 to the precision of float16, ties to even, but not to its range."""
    bits = x.view(np.int32)
    odd = (bits >> BEYOND_HALF) & 1
    rounded: Array = (bits + odd + (2 ** (BEYOND_HALF - 1) - 1)) & -(2**BEYOND_HALF)
    return rounded.view(np.float32)


def moved(move: Callable[..., Array], parts: Sequence[Encoded]) -> Encoded | None:
    """Applies a function that only moves elements. Returns None if the parts' storages differ."""
    if len({(part.storage, part.half_precision) for part in parts}) > 1:
        return None

    def of_all(arrays: list[Array | None]) -> Array | None:
        if all(array is None for array in arrays):
            return None
        zeros = [np.broadcast_to(np.float32(0), part.values.shape) for part in parts]
        return move(*(z if x is None else x for x, z in zip(arrays, zeros, strict=True)))

    return Encoded(
        parts[0].storage,
        move(*(part.values for part in parts)),
        of_all([part.scales for part in parts]),
        of_all([part.zeros for part in parts]),
        parts[0].half_precision,
        min(part.data_group for part in parts),
    )
