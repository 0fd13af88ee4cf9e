"""ONNX's operators that arrange data without arithmetic."""

import math

import numpy as np

from tilewright.graph.builder import axes_of, axis_of
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.tensor import Shape, replaced, require

LONGEST_GATHERED = 1 << 14  # a longer axis, as of a signal, is padded without a table of its size


def reshape(g: Scope, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    wanted = g.integers(shape, "shape")
    sizes = [
        x.shape[axis] if size == 0 and not allowzero and axis < x.rank else size
        for axis, size in enumerate(wanted)
    ]
    rest = -math.prod(sizes)
    if sizes.count(-1) == 1 and rest > 0 and x.size % rest == 0:
        sizes[sizes.index(-1)] = x.size // rest
    return g.reshape(x, tuple(sizes))


def flatten(g: Scope, x: Node, *, axis: int = 1) -> Node:
    cut = x.rank if axis == x.rank else axis_of(x, axis)
    return g.reshape(x, (math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


def squeeze(g: Scope, x: Node, axes_input: Node | None = None, *, axes: Shape = ()) -> Node:
    named = g.integers(axes_input, "axes") if axes_input else axes
    gone = {axis_of(x, a) for a in named} or {a for a, size in enumerate(x.shape) if size == 1}
    return g.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


def unsqueeze(g: Scope, x: Node, axes_input: Node | None = None, *, axes: Shape = ()) -> Node:
    named = g.integers(axes_input, "axes") if axes_input else axes
    sizes = list(x.shape)
    for axis in sorted(axes_of(x, named, x.rank + len(named))):
        sizes.insert(axis, 1)
    return g.reshape(x, tuple(sizes))


def transpose(g: Scope, x: Node, *, perm: Shape = ()) -> Node:
    return g.transpose(x, perm or tuple(reversed(range(x.rank))))


def concat(g: Scope, *operands: Node | None, axis: int) -> Node:
    given = [x for x in operands if x]
    require(bool(given), "it has nothing to join")
    parts = [x for x in given if x.size] or given
    return g.concat(parts, axis_of(parts[0], axis))


def pad(
    g: Scope,
    x: Node,
    pads_input: Node | None = None,
    fill: Node | None = None,
    axes_input: Node | None = None,
    *,
    mode: str = "constant",
    pads: Shape = (),
    value: float = 0,
) -> Node:
    if pads_input:
        pads = g.integers(pads_input, "pads")
    if fill and fill.size:
        require((fill.size, fill.dtype) == (1, x.dtype), f"its value is not one {x.dtype}")
        value = g.known(fill, "value").item()
    elif value:
        value = g.known(g.number(value, x.dtype), "value").item()
    axes = g.integers(axes_input, "axes") if axes_input else range(x.rank)
    require(len(pads) == 2 * len(axes), f"its pads {list(pads)} do not fit {list(x.shape)}")
    before, after = [0] * x.rank, [0] * x.rank
    for position, axis in enumerate(axis_of(x, a) for a in axes):
        before[axis], after[axis] = pads[position], pads[position + len(axes)]
    if mode == "constant":
        return g.apply(Pad(tuple(before), tuple(after), value), x) if any(pads) else x
    for axis in range(x.rank):
        x = _bordered(g, x, axis, before[axis], after[axis], mode)
    return x


def _bordered(g: Scope, x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    """Pads one axis with its own elements, after any cropping."""
    g.check_size(replaced(x.shape, axis, x.shape[axis] + before + after))
    g.check_constant((x.shape[axis] + max(before, 0) + max(after, 0),), "int64")
    kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
    require(kept.size > 0, f"it crops all of {list(x.shape)} away")
    indices = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
    if not (before or after):
        return x
    if kept.size <= LONGEST_GATHERED:
        return g.gather(x, g.constant(indices), axis)
    head, _, tail = np.split(indices, [max(before, 0), max(before, 0) + kept.size])
    first, last = ([g.gather(x, g.constant(own), axis)] if own.size else [] for own in (head, tail))
    return g.concat([*first, g.sliced(x, {axis: range(kept[0], kept[-1] + 1)}), *last], axis)


def expand(g: Scope, x: Node, shape: Node) -> Node:
    return g.expand(x, g.integers(shape, "shape"))


def tile(g: Scope, x: Node, repeats_input: Node) -> Node:
    repeats = g.integers(repeats_input, "repeats")
    fits = len(repeats) == x.rank and min(repeats, default=0) >= 0
    require(fits, f"its repeats {list(repeats)} do not fit {list(x.shape)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = g.reshape(x, tuple(n for size in x.shape for n in (1, size)))
    y = g.expand(spaced, tuple(n for pair in pairs for n in pair))
    return g.reshape(y, tuple(map(math.prod, pairs)))


def depth_to_space(g: Scope, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    b = blocksize
    fits = x.rank == 4 and b > 0 and x.shape[1] % (b * b) == 0
    require(fits, f"the channels of {list(x.shape)} do not form blocks of {b}x{b}")
    (n, _, h, w), c = x.shape, x.shape[1] // (b * b)
    # It works channels-last, as the convolutions around it do.
    blocks = g.reshape(g.channels_last(x), (n, h, w, *((b, b, c) if mode == "DCR" else (c, b, b))))
    y = g.transpose(blocks, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return g.channels_first(g.reshape(y, (n, h * b, w * b, c)))


def space_to_depth(g: Scope, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    b = blocksize
    fits = x.rank == 4 and b > 0 and x.shape[2] % b == x.shape[3] % b == 0
    require(fits, f"the pixels of {list(x.shape)} do not form blocks of {b}x{b}")
    (n, c), h, w = x.shape[:2], x.shape[2] // b, x.shape[3] // b
    blocks = g.reshape(g.channels_last(x), (n, h, b, w, b, c))
    y = g.transpose(blocks, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return g.channels_first(g.reshape(y, (n, h, w, b * b * c)))


BLOCK_ORDERS = {"mode": ("DCR", "CRD")}
CONVERTERS = {
    "Concat": Converter(concat),
    "DepthToSpace": Converter(depth_to_space, BLOCK_ORDERS),
    "Expand": Converter(expand, size_operands=(1,)),
    "Flatten": Converter(flatten),
    "Identity": Converter(lambda g, x: x),
    "Pad": Converter(pad, {"mode": ("constant", "reflect", "edge", "wrap")}, "A constant value"),
    "Reshape": Converter(reshape, size_operands=(1,)),
    "SpaceToDepth": Converter(space_to_depth, BLOCK_ORDERS),
    "Squeeze": Converter(squeeze),
    "Tile": Converter(tile, size_operands=(1,)),
    "Transpose": Converter(transpose),
    "Unsqueeze": Converter(unsqueeze),
}
