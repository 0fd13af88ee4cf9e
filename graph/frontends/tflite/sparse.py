"""Expands a tensor that a TFLite file stores without its zeros.

The file walks the axes in some order, and then the axes within a block. At each of these levels it
either has all coordinates, or lists those that are present, as the rows of a CSR matrix do.
"""

from typing import Any

import numpy as np
import tflite

from tilewright.graph.tensor import Array, Shape

_INDEX_TABLES = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def densified(sparsity: Any, values: Array, shape: Shape) -> Array:
    """The whole tensor, from its stored values. Raises ValueError if they do not fit it."""
    order = sparsity.TraversalOrderAsNumpy().tolist()
    blocked = [] if sparsity.BlockMapIsNone() else sparsity.BlockMapAsNumpy().tolist()
    levels = [sparsity.DimMetadata(at) for at in range(sparsity.DimMetadataLength())]
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(levels) != len(order):
        raise ValueError
    coordinates = dict(zip(order, _coordinates(levels, int(np.prod(shape))), strict=True))
    for inner, axis in enumerate(blocked, start=len(shape)):
        block = levels[order.index(inner)].DenseSize()
        coordinates[axis] = coordinates[axis] * block + coordinates[inner]
    places = np.ravel_multi_index([coordinates[axis] for axis in range(len(shape))], shape)
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[places] = values[: len(places)].reshape(places.shape)
    return dense


def _coordinates(levels: list[Any], most: int) -> list[Array]:
    """For each level, the coordinate of every stored value. There are at most `most` values."""
    found: list[Array] = []
    parents = 1
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            if not 0 <= parents * level.DenseSize() <= most:
                raise ValueError
            children = np.full(parents, level.DenseSize())
            own = np.tile(np.arange(level.DenseSize()), parents)
        else:
            ends = _indices(level.ArraySegmentsType(), level.ArraySegments())[: parents + 1]
            children = np.diff(ends).reshape(parents)
            own = _indices(level.ArrayIndicesType(), level.ArrayIndices())[ends[0] : ends[-1]]
            if children.sum() != len(own):
                raise ValueError
        found = [*(np.repeat(earlier, children) for earlier in found), own]
        parents = len(own)
    return found


def _indices(kind: int, table: Any) -> Array:
    vector = _INDEX_TABLES[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray([] if vector.ValuesIsNone() else vector.ValuesAsNumpy(), np.int64)
