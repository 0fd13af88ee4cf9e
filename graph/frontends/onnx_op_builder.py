"""The graph builder and padding rules that the TFLite and Keras importers share.

Both formats come from TensorFlow, and follow its conventions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from tilewright.graph.frontends.onnx.catalogue import CONVERTERS
from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import MOST_WINDOW_AXES, Window, WindowAxis
from tilewright.graph.tensor import Shape, Unsupported, require


@dataclass(frozen=True)
class OnnxOpBuilder(Scope):
    """A builder that can call the ONNX converters, so that each operator is defined once."""

    opset: int = 21

    def onnx(self, name: str, *operands: Node | Shape | None, **attributes: object) -> Node:
        nodes = [self.constant(x, "int64") if isinstance(x, tuple) else x for x in operands]
        return CONVERTERS[name](self, *nodes, **attributes)

    def as_image(self, name: str, x: Node, **attributes: object) -> Node:
        """Applies an ONNX operator that is defined channels-first to channels-last data."""
        return self.channels_last(self.onnx(name, self.channels_first(x), **attributes))

    def picked(self, x: Node, axis: int, places: Sequence[int]) -> Node:
        return self.gather(x, self.constant(np.asarray(places), "int64"), axis)

    def stacked(self, parts: Sequence[Node], axis: int) -> Node:
        return self.onnx("Concat", *(self.onnx("Unsqueeze", x, (axis,)) for x in parts), axis=axis)

    def indexed(self, x: Node, entries: Sequence[int | slice | EllipsisType | None]) -> Node:
        """Builds `x[entries]`, with NumPy's rules for basic indexing."""
        given = [*entries, *[...] * (... not in entries)]
        at, named = given.index(...), sum(isinstance(entry, int | slice) for entry in given)
        require(named <= x.rank, f"it indexes {named} axes of {list(x.shape)}")
        given[at : at + 1] = [slice(None)] * (x.rank - named)
        sizes, ranges, shape = iter(x.shape), [], []
        for entry in given:
            if isinstance(entry, int):
                place = range(next(sizes))[entry]
                ranges.append(range(place, place + 1))
            elif isinstance(entry, slice):
                ranges.append(range(next(sizes))[entry])
                shape.append(len(ranges[-1]))
            else:
                shape.append(1)
        return self.reshape(self.sliced(x, dict(enumerate(ranges))), tuple(shape))

    def bilinear(self, x: Node, size: Shape, origins: str) -> Node:
        mode = {"mode": "linear", "coordinate_transformation_mode": origins}
        return self.onnx("Resize", x, None, None, size, axes=(1, 2), **mode)


def unpadded_window(x: Node, kernel: Shape, strides: Shape, dilations: Shape = ()) -> Window:
    """Checks a kernel, its strides and dilations, and returns their window without padding."""
    if len(kernel) > MOST_WINDOW_AXES:
        raise Unsupported(f"a {len(kernel)}-D kernel")
    fits = x.rank == len(kernel) + 2 > 2
    require(fits, f"a {len(kernel)}-D kernel does not fit the input {list(x.shape)}")
    dilations = dilations or (1,) * len(kernel)
    require(len(strides) == len(dilations) == len(kernel), "its strides do not fit its kernel")
    require(min(*kernel, *strides, *dilations) > 0, "its kernel, strides or dilations are below 1")
    return tuple(map(WindowAxis, kernel, strides, dilations))


def same(window: Window, size: Shape) -> Window:
    """The window with SAME padding. Of an odd total, the extra element goes at the end."""
    totals = [slide.same_padding(n) for slide, n in zip(window, size, strict=True)]
    return tuple(
        replace(s, before=n // 2, after=n - n // 2) for s, n in zip(window, totals, strict=True)
    )


def transposed_window(window: Window, size: Shape, wanted: Shape, padded: bool) -> Window:
    """The window of a transposed convolution from `size` to `wanted`.

    That convolution is the gradient of the one that takes `wanted` to `size`.
    """
    forward = same(window, wanted) if padded else window
    return tuple(
        replace(slide, before=other.before, after=slide.spread(n) - other.before - outputs)
        for slide, other, n, outputs in zip(window, forward, size, wanted, strict=True)
    )
