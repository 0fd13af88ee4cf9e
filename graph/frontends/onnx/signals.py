"""ONNX's operators on signals: Fourier transforms, and the mel filters behind them."""

import numpy as np

from tilewright.graph.builder import axis_of, is_known
from tilewright.graph.frontends.onnx import arithmetic
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.fourier import Fourier
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Conv, WindowAxis
from tilewright.graph.tensor import ceil_div, require


def _integer(g: Scope, node: Node, role: str, least: int | None = 1) -> int:
    require(node.size == 1, f"its {role} is not one number")
    (value,) = g.integers(node, role)
    require(least is None or value >= least, f"its {role} is {value}")
    return value


def _check_signal(x: Node, must_be_real: bool) -> None:
    only_floats(x)
    fits = x.rank > 1 and x.shape[-1] in (1, 2)
    require(fits, f"the last axis of {list(x.shape)} does not hold real or complex numbers")
    require(x.shape[-1] == 1 or not must_be_real, "a complex signal has no onesided spectrum")


def dft(
    g: Scope,
    x: Node,
    dft_length: Node | None = None,
    axis_input: Node | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    _check_signal(x, must_be_real=bool(onesided and not inverse))
    if axis_input:
        axis = _integer(g, axis_input, "axis", least=None)
    axis = axis_of(x, (1 if g.opset < 20 else -2) if axis is None else axis)
    require(axis < x.rank - 1, "its axis is the one of the real and imaginary parts")
    to_real = bool(inverse and onesided)
    length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    length = _integer(g, dft_length, "dft_length") if dft_length else length
    require(length > 0, f"{list(x.shape)} has too few samples along axis {axis}")
    half = length // 2 + 1
    samples = min(x.shape[axis], half if to_real else length)
    g.check_size((x.size // x.shape[axis], length))

    order = (*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1)
    x = g.transpose(g.sliced(x, {axis: range(samples)}), order)
    if not inverse:
        y = Fourier(length, half if onesided else length).apply(g, x)
    else:
        # In half a spectrum, a bin also stands for its mirror image, unless it is that itself.
        counts = 1 + to_real * (2 * np.arange(samples) % length > 0)
        y = Fourier(length, length, 1, 1 if to_real else 2).apply(g, x, counts / length)
    return g.transpose(y, tuple(map(order.index, range(x.rank))))


def framing(
    g: Scope, size: int, step: Node, window: Node | None, length: Node | None
) -> WindowAxis:
    """How the frames of an STFT move over a signal of `size` samples."""
    if length:
        size = _integer(g, length, "frame_length")
    elif window:
        size = window.size
    if window:
        require(
            window.shape == (size,), f"its window {list(window.shape)} is not of {size} samples"
        )
    return WindowAxis(size, _integer(g, step, "frame_step"))


def stft(
    g: Scope,
    x: Node,
    frame_step: Node,
    window: Node | None = None,
    frame_length: Node | None = None,
    *,
    onesided: int = 1,
) -> Node:
    if x.rank == 2:  # as PyTorch's first exporter writes it, and ONNX Runtime takes it
        x = g.reshape(x, (*x.shape, 1))
    require(x.rank == 3, f"it needs a batch of signals, not {list(x.shape)}")
    _check_signal(x, must_be_real=bool(onesided))
    batch, size, parts = x.shape
    slide = framing(g, size, frame_step, window, frame_length)
    length = slide.kernel
    require(0 < length <= size, f"its frames of {length} do not fit a signal of {size} samples")
    transform = Fourier(length, length // 2 + 1 if onesided else length)
    if window and not is_known(window):
        weighted = g.math("mul", _frames(g, x, slide), g.reshape(window, (length, 1)))
        return transform.apply(g, weighted)
    factors = g.known(window, "window") if window else None
    if not transform.is_short(length, parts):
        return transform.apply(g, _frames(g, x, slide), factors)
    # A convolution reads the frames in place. It is plain, since Winograd would round a quiet frame
    # relative to its loud neighbours.
    filters = transform.matrix(length, parts, factors).reshape(length, parts, -1).T
    y = g.apply(Conv((slide,), plain=True), x, g.constant(filters, x.dtype))
    return g.reshape(y, (batch, y.shape[1], transform.bins, 2))


def _frames(g: Scope, x: Node, slide: WindowAxis) -> Node:
    """The frames [batch, frame, sample, parts] of signals, gathered in blocks of one step."""
    batch, size, parts = x.shape
    count, step = slide.positions(size), min(slide.stride, size)
    blocks = ceil_div(slide.kernel, step)
    g.check_size((batch, count, blocks * step, parts))
    if missing := (count + blocks - 1) * step - size:
        x = g.padded(x, 1, 0, missing)
    rows = g.reshape(x, (batch, count + blocks - 1, step * parts))
    picked = g.gather(rows, g.constant(np.add.outer(range(count), range(blocks)), "int32"), 1)
    frames = g.reshape(picked, (batch, count, blocks * step, parts))
    return g.sliced(frames, {2: range(slide.kernel)})


def mel_weight_matrix(
    g: Scope,
    num_mel_bins: Node,
    dft_length: Node,
    sample_rate: Node,
    lower_edge_hertz: Node,
    upper_edge_hertz: Node,
    *,
    output_datatype: int = 1,
) -> Node:
    """Triangular filters [bin, band]. ONNX puts their corners on whole bins."""
    bands, length = _integer(g, num_mel_bins, "num_mel_bins"), _integer(g, dft_length, "dft_length")
    rate, bins = _integer(g, sample_rate, "sample_rate"), length // 2 + 1
    g.check_constant((bins, bands), "float64")
    edges = np.array([g.known(x, "edges").item() for x in (lower_edge_hertz, upper_edge_hertz)])
    fits = 0 <= edges[0] <= edges[1] < bins * rate / (length + 1)
    require(fits, f"its edges {edges.tolist()} do not rise from 0 to half its sample_rate")
    lowest, highest = np.log1p(edges / 700)
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right, at = corners[:-2], corners[1:-1], corners[2:], np.arange(bins)[:, None]
    width = np.maximum(np.where(at < peak, peak - left, right - peak), 1)
    weights = g.constant(np.maximum(1 - np.abs(at - peak) / width, 0))
    return arithmetic.cast(g, weights, to=output_datatype)


CONVERTERS = {
    "DFT": Converter(dft),
    "MelWeightMatrix": Converter(mel_weight_matrix),
    "STFT": Converter(stft),
}
