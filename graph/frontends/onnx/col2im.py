"""ONNX's Col2Im, which PyTorch exports for `fold`: each pixel sums the blocks that cover it."""

import math

import numpy as np

from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import ConvTranspose, WindowAxis
from tilewright.graph.ops.patches import pixels_read
from tilewright.graph.tensor import Shape, require


def col2im(
    g: Scope,
    x: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    dilations: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Node:
    size, block = g.integers(image_shape, "image shape"), g.integers(block_shape, "block shape")
    rank, taps = len(size), math.prod(block)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * 2 * rank
    fits = len(block) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, f"its block, strides, dilations or pads are not those of a {rank}-D image")
    require(
        min(*size, *block, *strides, *dilations) > 0 and min(pads) >= 0,
        "its sizes, strides or dilations are below 1, or its pads below 0",
    )
    window = tuple(map(WindowAxis, block, strides, dilations, pads[:rank], pads[rank:]))
    positions = tuple(map(WindowAxis.positions, window, size))
    count = math.prod(positions)
    fits = x.rank == 3 and x.shape[1] % taps == 0 and x.shape[2] == count and min(positions) > 0
    require(fits, f"{list(x.shape)} does not hold {count} blocks of {taps} pixels")

    g.check_constant((*size, taps), "int64")
    blocks = pixels_read(ConvTranspose(window), positions, size).reshape(-1, taps)
    table = (blocks + (count + 1) * np.arange(taps)).T
    batch, channels = x.shape[0], x.shape[1] // taps
    columns = g.reshape(g.padded(x, 2, 0, 1), (batch, channels, taps * (count + 1)))
    terms = g.gather(columns, g.constant(table, "int32"), 2)
    return g.reshape(g.reduce("sum", terms, [2]), (batch, channels, *size))


CONVERTERS = {"Col2Im": Converter(col2im)}
