"""ONNX's convolutions, matrix products and pooling."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.frontends.onnx import arithmetic
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.pool_indices import positions_of_maxima
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import (
    MOST_WINDOW_AXES,
    Conv,
    ConvTranspose,
    Dense,
    Pool,
    Window,
    WindowAxis,
)
from tilewright.graph.tensor import Shape, Unsupported, require

AUTO_PAD = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
LOW_RANK = "1-D to 3-D"


def _window(x: Node, kernel: Shape, strides: Shape, dilations: Shape, pads: Shape) -> Window:
    count = len(kernel)
    require(x.rank == count + 2 > 2, f"a {count}-D kernel does not fit the input {list(x.shape)}")
    if count > MOST_WINDOW_AXES:
        raise Unsupported(f"a {count}-D kernel")
    strides, dilations = strides or (1,) * count, dilations or (1,) * count
    pads = pads or (0,) * 2 * count
    require(
        len(strides) == len(dilations) == count and len(pads) == 2 * count,
        f"its strides, dilations or pads are not those of a {count}-D kernel",
    )
    require(
        min(*kernel, *strides, *dilations) > 0 and min(pads) >= 0,
        "its kernel size, strides or dilations are below 1, or its pads below 0",
    )
    return tuple(map(WindowAxis, kernel, strides, dilations, pads[:count], pads[count:]))


def _split(slide: WindowAxis, total: int, auto_pad: str) -> WindowAxis:
    """Divides padding between the two sides. SAME_UPPER puts an odd element at the end."""
    total = max(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(slide, before=before, after=total - before)


def _check_auto_pad(window: Window, auto_pad: str) -> None:
    explicit = any(slide.before or slide.after for slide in window)
    require(auto_pad == "NOTSET" or not explicit, f"it has both pads and auto_pad={auto_pad}")


def _auto_padded(window: Window, x: Node, auto_pad: str) -> Window:
    _check_auto_pad(window, auto_pad)
    if not auto_pad.startswith("SAME"):
        return window
    sizes = zip(window, x.shape[2:], strict=True)
    return tuple(_split(slide, slide.same_padding(size), auto_pad) for slide, size in sizes)


def _kernel(w: Node, kernel_shape: Shape, group: int) -> Shape:
    require(group > 0, f"it has {group} groups")
    require(
        kernel_shape in ((), w.shape[2:]),
        f"its kernel_shape {list(kernel_shape)} contradicts its weights {list(w.shape)}",
    )
    return w.shape[2:]


def _biased(g: Scope, y: Node, bias: Node | None) -> Node:
    if bias:
        require(bias.shape == y.shape[-1:], f"its bias does not have {y.shape[-1]} values")
        y = g.math("add", y, bias)
    return g.channels_first(y)


def _shifted(g: Scope, x: Node, zero: Node | None, shape: Shape) -> Node:
    """An 8-bit operand less its zero point, which is one number or has the given shape."""
    require(x.dtype in ("int8", "uint8"), f"it needs 8-bit integers, not {x.dtype}")
    if zero is None or (zero.value is not None and not zero.value.any()):
        return x
    fits = zero.size in (1, math.prod(shape))
    require(fits, f"its zero points {list(zero.shape)} do not fit {list(x.shape)}")
    zero = g.reshape(zero, () if zero.size == 1 else shape)
    return g.math("sub", g.cast(x, "int16"), g.cast(zero, "int16"))


def _conv(integer: bool) -> Converter:
    def convert(
        g: Scope,
        x: Node,
        w: Node,
        third: Node | None = None,  # the bias, or the zero point of x
        w_zero: Node | None = None,
        *,
        auto_pad: str = "NOTSET",
        dilations: Shape = (),
        group: int = 1,
        kernel_shape: Shape = (),
        pads: Shape = (),
        strides: Shape = (),
    ) -> Node:
        window = _window(x, _kernel(w, kernel_shape, group), strides, dilations, pads)
        op = Conv(_auto_padded(window, x, auto_pad), group)
        if integer:
            x = _shifted(g, x, third, ())
            w = _shifted(g, w, w_zero, (w.shape[0], *(1,) * (w.rank - 1)))
        else:
            only_floats(x, w)
        return _biased(g, g.apply(op, g.channels_last(x), w), None if integer else third)

    return Converter(convert, AUTO_PAD, LOW_RANK)


def conv_transpose(
    g: Scope,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    output_padding: Shape = (),
    output_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Node:
    only_floats(x, w)
    window = _window(x, _kernel(w, kernel_shape, group), strides, dilations, pads)
    _check_auto_pad(window, auto_pad)
    count = len(window)
    extras = output_padding or (0,) * count
    require(len(extras) == count and min(extras) >= 0, "its output_padding does not fit its kernel")
    require(len(output_shape) in (0, count, count + 2), "its output_shape does not fit its kernel")
    slides = []
    for axis, (slide, size, extra) in enumerate(zip(window, x.shape[2:], extras, strict=True)):
        whole = (size - 1) * slide.stride + slide.reach
        if output_shape:
            wanted = output_shape[axis - count]
            before = _split(slide, whole + extra - wanted, auto_pad).before
            slides.append(replace(slide, before=before, after=whole - before - wanted))
            continue
        if auto_pad.startswith("SAME"):
            slide = _split(slide, whole + extra - size * slide.stride, auto_pad)
        slides.append(replace(slide, after=slide.after - extra))
    return _biased(g, g.apply(ConvTranspose(tuple(slides), group), g.channels_last(x), w), bias)


def matmul(g: Scope, a: Node, b: Node) -> Node:
    only_floats(a, b)
    return as_matrices(g, a, b, functools.partial(g.apply, Dense()))


def as_matrices(g: Scope, a: Node, b: Node, product: Callable[[Node, Node], Node]) -> Node:
    """Applies `product`, which needs equal ranks, with NumPy's rules for vectors and batches."""
    require(a.rank > 0 and b.rank > 0, "it cannot multiply scalars")
    rank = max(a.rank, b.rank, 2)
    matrix = g.reshape(b, (b.size, 1)) if b.rank == 1 else b
    y = product(g.with_rank(a, rank), g.with_rank(matrix, rank))
    *batch, rows, columns = y.shape
    return g.reshape(y, (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


def gemm(
    g: Scope,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    fits = b.rank == 2 and (a.rank == 2 or g.opset >= 29)
    require(fits, f"it needs matrices, not {list(a.shape)} and {list(b.shape)}")
    if transA and a.rank > 1:
        a = g.transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2))
    y = matmul(g, a, g.transpose(b, (1, 0)) if transB else b)
    if alpha != 1:
        y = g.math("mul", y, alpha)
    if c is None or beta == 0:
        return y
    total = g.math("add", y, c if beta == 1 else g.math("mul", c, beta))
    require(total.shape == y.shape, f"its bias {list(c.shape)} is larger than its result")
    return total


def _has_disputed_divisor(op: Pool, size: Shape) -> bool:
    """Whether a mean is of the kind for which ONNX's own test and ONNX Runtime disagree.

    The test counts the taps that `ceil_mode` puts beyond the padding, and ONNX Runtime does not.
    """
    axes = list(zip(op.window, size, strict=True))
    overhangs = any(s.positions(n, op.ceil_mode) > s.positions(n) for s, n in axes)
    is_dilated = any(slide.dilation > 1 for slide in op.window)
    return op.count_padding and overhangs and is_dilated and len(axes) == 3


def _pool(function: str) -> Converter:
    def convert(
        g: Scope,
        x: Node,
        *,
        kernel_shape: Shape,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Shape = (),
        pads: Shape = (),
        storage_order: int = 0,
        strides: Shape = (),
    ) -> list[Node]:
        if function == "mean" or x.dtype not in ("int8", "uint8"):
            only_floats(x)
        window = _auto_padded(_window(x, kernel_shape, strides, dilations, pads), x, auto_pad)
        op = Pool(function, window, bool(ceil_mode), bool(count_include_pad))
        if _has_disputed_divisor(op, x.shape[2:]):
            raise Unsupported(
                "3-D dilations, count_include_pad, and a ceil_mode that adds a window"
            )
        image = g.channels_last(x)
        results = [g.apply(op, image)]
        if g.outputs > 1:
            order = "F" if storage_order else "C"
            results.append(positions_of_maxima(g, image, results[0], window, order))
        return list(map(g.channels_first, results))

    return Converter(convert, AUTO_PAD, LOW_RANK)


def _norm(g: Scope, x: Node, p: int, summed: Callable[[Node], Node]) -> Node:
    """The p-th root of what `summed` makes of the p-th powers of the magnitudes."""
    only_floats(x)
    require(p > 0, f"its p is {p}")
    power = arithmetic.CONVERTERS["Pow"]
    total = summed(power(g, g.math("abs", x), g.number(p, x.dtype)))
    return power(g, total, g.number(1 / p, x.dtype))


def lp_pool(
    g: Scope,
    x: Node,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Shape = (),
    p: int = 2,
    pads: Shape = (),
    strides: Shape = (),
) -> Node:
    window = _auto_padded(_window(x, kernel_shape, strides, dilations, pads), x, auto_pad)
    op = Pool("sum", window, bool(ceil_mode))
    return g.channels_first(_norm(g, g.channels_last(x), p, functools.partial(g.apply, op)))


def global_lp_pool(g: Scope, x: Node, *, p: int = 2) -> Node:
    require(x.rank > 2, f"it needs an image, not {list(x.shape)}")
    return _norm(g, x, p, lambda powers: g.reduce("sum", powers, range(2, x.rank)))


CONVERTERS = {
    "AveragePool": _pool("mean"),
    "Conv": _conv(integer=False),
    "ConvInteger": _conv(integer=True),
    "ConvTranspose": Converter(conv_transpose, AUTO_PAD, LOW_RANK),
    "Gemm": Converter(gemm, limits="Floats"),
    "GlobalLpPool": Converter(global_lp_pool),
    "LpPool": Converter(lp_pool, AUTO_PAD, LOW_RANK),
    "MatMul": Converter(matmul, limits="Floats"),
    "MaxPool": _pool("max"),
}
