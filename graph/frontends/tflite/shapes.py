"""TFLite's operators that arrange data without arithmetic."""

import math
from collections.abc import Callable
from types import EllipsisType

import numpy as np

from tilewright.graph.builder import axis_of, check_weight_bytes, is_known
from tilewright.graph.frontends.onnx.indexing import split
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.arithmetic import via_onnx
from tilewright.graph.frontends.tflite.dynamic_slices import elements, update_slice, window_at
from tilewright.graph.frontends.tflite.operator import Operator, copied, same_quantisation
from tilewright.graph.frontends.tflite.quantisation import Quantisation, QuantisedTensor, stored
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, replaced, require

REFLECT = 0  # the schema's number for the mirror that leaves the edge out


def _axis(g: OnnxOpBuilder, axis: Node) -> int:
    (found,) = g.integers(axis, "axis")
    return found


def reshape(g: OnnxOpBuilder, x: Node, shape: Node | None = None, *, new_shape: Shape = ()) -> Node:
    """TFLite's RESHAPE, with the shape as an operand or an option.

    Early converters wrote the shape as an option, and that of a scalar as [0].
    """
    older = () if new_shape == (0,) else new_shape
    # LiteRT prefers the option to any operand but a list of int32.
    listed = shape and shape.rank == 1 and (shape.dtype == "int32" or not new_shape)
    return g.onnx("Reshape", x, shape if listed else older, allowzero=1)


def _pairs(g: OnnxOpBuilder, x: Node, amounts: Node, first: int = 0) -> list[tuple[int, int]]:
    """The padding before and after every axis, from a table that starts at the axis `first`."""
    flat = (0, 0) * first + g.integers(amounts, "padding")
    require(min(flat, default=0) >= 0, "its padding is negative")
    flat += (0,) * (2 * x.rank - len(flat)) * bool(first)
    return list(zip(flat[::2], flat[1::2], strict=True))


def _padded(g: OnnxOpBuilder, x: Node, pairs: list[tuple[int, int]], fill: Node | None) -> Node:
    before, after = zip(*pairs, strict=True)
    return g.onnx("Pad", x, before + after, fill)


def pad(g: OnnxOpBuilder, x: Node, amounts: Node, fill: Node | None = None) -> Node:
    return _padded(g, x, _pairs(g, x, amounts), fill)


def mirror_pad(g: OnnxOpBuilder, x: Node, amounts: Node, *, mode: int) -> Node:
    for axis, pair in zip(range(x.rank), _pairs(g, x, amounts), strict=True):
        require(max(pair) <= x.shape[axis], "its padding is wider than what it mirrors")
        places = np.pad(
            np.arange(x.shape[axis]), pair, "reflect" if mode == REFLECT else "symmetric"
        )
        x = g.picked(x, axis, places.tolist()) if any(pair) else x
    return x


def slice_(g: OnnxOpBuilder, x: Node, begin: Node, size: Node) -> Node:
    if not is_known(begin):
        return window_at(g, x, begin, g.integers(size, "size"))
    bounds = zip(g.integers(begin, "start"), g.integers(size, "size"), x.shape, strict=True)
    ranges = [range(at, whole if count == -1 else at + count) for at, count, whole in bounds]
    inside = all(0 <= r.start <= r.stop <= n for r, n in zip(ranges, x.shape, strict=True))
    require(inside, f"it reaches outside {list(x.shape)}")
    return g.sliced(x, dict(enumerate(ranges)))


def strided_slice(
    g: OnnxOpBuilder,
    x: Node,
    *bounds: Node,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Node:
    """TFLite's STRIDED_SLICE: Python's indexing, with one bit of each mask for each index."""

    def entry(at: int, start: int, stop: int, step: int) -> int | slice | EllipsisType | None:
        first, last = (
            None if mask >> at & 1 else n for mask, n in ((begin_mask, start), (end_mask, stop))
        )
        if ellipsis_mask >> at & 1:
            return ...
        if new_axis_mask >> at & 1:
            return None
        if not shrink_axis_mask >> at & 1:
            return slice(first, last, step)
        require(step > 0, "it takes a single index with a stride below 1")
        return first or 0

    if not (ellipsis_mask or new_axis_mask or all(map(is_known, bounds))):
        x, bounds = _with_run_time_indices(g, x, bounds, shrink_axis_mask & ~begin_mask)
    triples = list(zip(*(g.integers(own, "bounds") for own in bounds), strict=True))
    require(ellipsis_mask.bit_count() <= 1, "it has more than one ellipsis")
    surplus = (ellipsis_mask | new_axis_mask) >> len(triples)
    require(not surplus, "its masks have more entries than its bounds")
    return g.indexed(x, [entry(at, *triple) for at, triple in enumerate(triples)])


def _with_run_time_indices(
    g: OnnxOpBuilder, x: Node, bounds: tuple[Node, ...], single_mask: int
) -> tuple[Node, tuple[Node, ...]]:
    """Gathers along the axes that have a single index. Returns x, and the bounds that are left."""
    starts, stops, steps = (elements(g, own) for own in bounds)
    for axis, start in enumerate(starts):
        if single_mask >> axis & 1:
            x = g.gather(x, start, axis)
            starts[axis] = stops[axis] = g.constant([0], start.dtype)
    return x, tuple(g.concat(own, 0) for own in (starts, stops, steps))


def split_unevenly(g: OnnxOpBuilder, x: Node, sizes: Node, axis: Node) -> list[Node]:
    given, along = g.integers(sizes, "sizes"), axis_of(x, _axis(g, axis))
    rest = x.shape[along] - sum(given) - 1
    return split(g, x, axis=along, split=tuple(rest if size == -1 else size for size in given))


def unpack(g: OnnxOpBuilder, x: Node, *, axis: int = 0) -> list[Node]:
    return [g.reshape(y, replaced(x.shape, axis_of(x, axis))) for y in split(g, x, axis=axis)]


def reverse(g: OnnxOpBuilder, x: Node, axes: Node) -> Node:
    turned = [axis_of(x, axis) for axis in g.integers(axes, "axes")]
    return g.sliced(x, {axis: range(x.shape[axis])[::-1] for axis in turned})


def _blocks(g: OnnxOpBuilder, x: Node, blocks: Node) -> tuple[int, int]:
    sizes = g.integers(blocks, "block shape")
    if x.rank != len(sizes) + 2 or len(sizes) > 2:
        raise Unsupported("other than one or two axes between the batch and the channels")
    height, width = (*sizes, 1)[:2]
    return height, width


def space_to_batch(
    g: OnnxOpBuilder, x: Node, blocks: Node, amounts: Node, fill: Node | None = None
) -> Node:
    a, b = _blocks(g, x, blocks)
    x = _padded(g, x, _pairs(g, x, amounts, first=1), fill)
    n, height, width, channels = x.shape[0], x.shape[1], math.prod(x.shape[2:-1]), x.shape[-1]
    y = g.transpose(g.reshape(x, (n, height // a, a, width // b, b, channels)), (2, 4, 0, 1, 3, 5))
    return g.reshape(y, (a * b * n, *(height // a, width // b)[: x.rank - 2], channels))


def batch_to_space(g: OnnxOpBuilder, x: Node, blocks: Node, crops: Node) -> Node:
    a, b = _blocks(g, x, blocks)
    n, height, width = x.shape[0] // (a * b), x.shape[1], math.prod(x.shape[2:-1])
    y = g.transpose(g.reshape(x, (a, b, n, height, width, x.shape[-1])), (2, 3, 0, 4, 1, 5))
    y = g.reshape(y, (n, *(height * a, width * b)[: x.rank - 2], x.shape[-1]))
    return _padded(g, y, [(-before, -after) for before, after in _pairs(g, y, crops, 1)], None)


def _requantised_part(g: OnnxOpBuilder, x: QuantisedTensor, grid: Quantisation) -> Node:
    """The quantised values of an operand of CONCATENATION, on the result's scale.

    Only the unsigned kernel requantises. The signed one needs equal scales and zero points.
    """
    if grid.signed or x.grid.matches(grid):
        return same_quantisation(g, x, grid)
    factor = x.grid.scale * (1 / grid.scale)
    scaled = g.math("mul", g.cast(x.codes, "float32"), float(factor))
    return grid.round_to_quantised(g, g.math("sub", scaled, float(x.grid.zero * factor)))


def _decoded_embeddings(g: OnnxOpBuilder, indices: Node, table: QuantisedTensor) -> Node:
    """EMBEDDING_LOOKUP from a quantised table, with a float result.

    LiteRT reads the table as signed and without a zero point, whatever the file says.
    """
    codes = g.cast(g.cast(stored(g, table), "int8"), "float32")
    return g.gather(g.math("mul", codes, g.constant(table.grid.scales)), indices, 0)


def range_(g: OnnxOpBuilder, start: Node, limit: Node, delta: Node) -> Node:
    """TFLite's RANGE, as a constant.

    LiteRT adds `delta` to each float to get the next, so the roundings add up.
    """
    if start.dtype != "float32":
        return g.onnx("Range", start, limit, delta)
    first, last, step = (g.known(x, "bounds").reshape(()) for x in (start, limit, delta))
    count = math.ceil((last - first) / step)
    require(count >= 0, "its step leads away from its limit")
    check_weight_bytes(count * step.nbytes)
    terms = np.full(count, step)
    terms[:1] = first
    return g.constant(np.add.accumulate(terms))


def concatenation(g: OnnxOpBuilder, *parts: Node, axis: int) -> Node:
    return g.onnx("Concat", *parts, axis=axis)


# These copy quantised values, even where the scales of the operand and the result differ.
COPYING: dict[str, Callable[..., Node | list[Node]]] = {
    "BROADCAST_TO": via_onnx("Expand"),
    "DENSIFY": lambda g, x: x,  # sparse tensors are expanded as the file is read
    "DEPTH_TO_SPACE": lambda g, x, *, block_size: g.as_image(
        "DepthToSpace", x, blocksize=block_size
    ),
    "DYNAMIC_UPDATE_SLICE": update_slice,
    "GATHER": lambda g, x, indices, *, axis=0: g.onnx("Gather", x, indices, axis=axis),
    "GATHER_ND": via_onnx("GatherND"),
    "RESHAPE": reshape,
    "REVERSE_V2": reverse,
    "SLICE": slice_,
    "SPACE_TO_DEPTH": lambda g, x, *, block_size: g.as_image(
        "SpaceToDepth", x, blocksize=block_size
    ),
    "SPLIT": lambda g, axis, x: split(g, x, axis=_axis(g, axis)),
    "SPLIT_V": split_unevenly,
    "SQUEEZE": lambda g, x, *, squeeze_dims=(): g.onnx("Squeeze", x, axes=squeeze_dims),
    "STRIDED_SLICE": strided_slice,
    "TILE": via_onnx("Tile"),
    "TRANSPOSE": lambda g, x, order: g.transpose(
        x, tuple(axis_of(x, a) for a in g.integers(order, "order"))
    ),
}
# LiteRT refuses these where the scales differ.
SAME_QUANTISATION: dict[str, Callable[..., Node | list[Node]]] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "EXPAND_DIMS": via_onnx("Unsqueeze"),
    "FILL": lambda g, shape, x: g.onnx("Expand", x, shape),
    "MIRROR_PAD": mirror_pad,
    "PACK": lambda g, *parts, axis=0: g.stacked(parts, axis),
    "UNPACK": unpack,
}
OPERATORS = {
    **{name: Operator(real, moves=copied) for name, real in COPYING.items()},
    **{name: Operator(real, moves=same_quantisation) for name, real in SAME_QUANTISATION.items()},
    "CONCATENATION": Operator(concatenation, moves=_requantised_part),
    "EMBEDDING_LOOKUP": Operator(
        lambda g, indices, x: g.gather(x, indices, 0),
        from_quantised=_decoded_embeddings,
        moves=copied,
    ),
    "PAD": Operator(pad, moves=copied, fill_operand=2),
    "PADV2": Operator(pad, moves=copied, fill_operand=2),
    "RANGE": Operator(range_),
    "SHAPE": Operator(via_onnx("Shape"), ignores_scales=True, cast=OnnxOpBuilder.cast),
    "SPACE_TO_BATCH_ND": Operator(space_to_batch, moves=same_quantisation, fill_operand=3),
    "ZEROS_LIKE": Operator(lambda g, x: g.expand(g.number(0, x.dtype), x.shape)),
}
