"""The discrete Fourier transform, as matrix products.

A short transform is one product with the Fourier matrix. A long one is factored into short ones, by
Cooley and Tukey's method, and one whose length has no small factor becomes a convolution, by
Bluestein's. So the weights grow with the length, and the time little faster.

Complex numbers have an axis of their parts, real and imaginary. Real data has only the first. That
axis comes last in operands and results. Between the steps it comes before the samples, so that
vectors run along those.
"""

from dataclasses import dataclass, replace

import numpy as np

from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.frontends.onnx.layers import matmul
from tilewright.graph.model import Node
from tilewright.graph.tensor import Array, ceil_div

# The most weights of a transform that is one product: those of 512 real samples. Up to there, the
# passes over memory that factors need would cost what their shorter sums save.
LARGEST_MATRIX = 512 * 514
LARGEST_RADIX = 32
LONGEST_LAST_FACTOR = 64
LONGEST_UNFACTORED = 256  # a length without a radix; Bluestein's method is faster beyond it
SHORTEST_ROW = 16  # samples that a radix should leave, to fill a vector


@dataclass(frozen=True)
class Fourier:
    """A transform of `length` samples without any scaling, of which the first `bins` are wanted."""

    length: int
    bins: int
    sign: int = -1  # of the exponent; the inverse has 1
    parts: int = 2  # of the result; with 1 it has only the real one

    def is_short(self, samples: int, parts: int) -> bool:
        """Whether it is one product, for data of so many samples and parts."""
        return samples * parts * self.bins * self.parts <= LARGEST_MATRIX

    def matrix(self, samples: int, parts: int, factors: Array | None = None) -> Array:
        """The Fourier matrix [sample, part, bin, part], with a real factor for each sample."""
        turns = np.outer(np.arange(samples), np.arange(self.bins))
        entries = _roots(self.sign * turns, self.length)
        if factors is not None:
            entries *= factors[:, None]
        return _as_real(entries).transpose(2, 0, 3, 1)[:, :parts, :, : self.parts]

    def apply(self, g: Scope, x: Node, factors: Array | None = None) -> Node:
        """Transforms [..., samples, parts] into [..., bins, parts]. Missing samples are zeros.

        Each sample is first multiplied by its entry in `factors`.
        """
        *outer, samples, parts = x.shape
        if self.is_short(samples, parts):
            return _product(g, x, self.matrix(samples, parts, factors))
        g.check_constant((4, 2 * self.length), "float64")
        if factors is not None:
            x = g.math("mul", x, g.constant(factors[:, None], x.dtype))
        x = _swapped(g, x, len(outer))
        return self._factored(g, g.padded_to(x, x.rank - 1, self.length))

    def _factored(self, g: Scope, x: Node) -> Node:
        """Transforms [..., parts, length] into [..., bins, parts]."""
        *outer, parts, length = x.shape
        radix = _radix(length)
        if length <= (LONGEST_LAST_FACTOR if radix else LONGEST_UNFACTORED):
            return _product(g, x, self.matrix(length, parts).swapaxes(0, 1))
        if not radix:
            return self._by_convolution(g, x)
        # Sample a * rest + b goes into bin j + radix * k. Summing over a leaves, for each j, a
        # transform from b to k.
        rest = length // radix
        short = Fourier(radix, radix, self.sign).matrix(radix, parts).transpose(2, 3, 1, 0)
        columns = g.reshape(x, (*outer, parts * radix, rest))
        sums = matmul(g, g.constant(short.reshape(2 * radix, -1), x.dtype), columns)
        twiddles = _roots(self.sign * np.outer(np.arange(radix), np.arange(rest)), length)
        turned = _times(g, g.reshape(sums, (*outer, radix, 2, rest)), twiddles)
        inner = replace(self, length=rest, bins=ceil_div(self.bins, radix))
        y = _swapped(g, inner._factored(g, turned), len(outer))
        y = g.reshape(y, (*outer, inner.bins * radix, self.parts))
        return g.sliced(y, {len(outer): range(self.bins)})

    def _by_convolution(self, g: Scope, x: Node) -> Node:
        """Bluestein's method. As 2jk = j^2 + k^2 - (k - j)^2, the sum is a convolution."""
        axis, size = x.rank - 2, 1 << (self.length + self.bins - 2).bit_length()
        chirp = _roots(self.sign * np.arange(self.length) ** 2, 2 * self.length)
        kernel = np.zeros(size, complex)
        offsets = np.arange(1 - self.length, self.bins)
        kernel[offsets] = chirp[np.abs(offsets)].conj() / size
        chirped = g.padded_to(_times(g, x, chirp), axis + 1, size)
        spectrum = Fourier(size, size)._factored(g, chirped)
        filtered = _times(g, _swapped(g, spectrum, axis), np.fft.fft(kernel))
        convolved = _swapped(g, Fourier(size, self.bins, 1)._factored(g, filtered), axis)
        y = _times(g, convolved, chirp[: self.bins])
        return _swapped(g, g.sliced(y, {axis: range(self.parts)}), axis)


def _radix(length: int) -> int | None:
    """The factor that is split off a length first, if it has a small one."""
    most = min(LARGEST_RADIX, length // SHORTEST_ROW)
    return next((radix for radix in range(most, 1, -1) if length % radix == 0), None)


def _roots(powers: Array, order: int) -> Array:
    """Powers of a root of unity. Whole turns are dropped first, so that no angle loses digits."""
    return np.asarray(np.exp(2j * np.pi * (powers % order) / order).round(15))


def _as_real(z: Array) -> Array:
    """Multiplication by complex numbers, as [part of the other factor, part of the result, ...]."""
    return np.array([[z.real, z.imag], [-z.imag, z.real]])


def _times(g: Scope, x: Node, z: Array) -> Node:
    """Multiplies [..., parts, samples] by complex constants [..., samples]."""
    axis, by_part = x.rank - 2, np.moveaxis(_as_real(z), 1, -2)
    real, *imaginary = (
        g.math("mul", g.sliced(x, {axis: range(at, at + 1)}), g.constant(by_part[at], x.dtype))
        for at in range(x.shape[axis])
    )
    return g.math("add", real, *imaginary) if imaginary else real


def _product(g: Scope, x: Node, matrix: Array) -> Node:
    """Sums the last two axes of `x` against the first two of four."""
    outer, depth = x.shape[:-2], x.shape[-2] * x.shape[-1]
    weights = g.constant(matrix.reshape(depth, -1), x.dtype)
    y = matmul(g, g.reshape(x, (*outer, depth)), weights)
    return g.reshape(y, (*outer, *matrix.shape[2:]))


def _swapped(g: Scope, x: Node, axis: int) -> Node:
    """Exchanges an axis with the next."""
    return g.transpose(x, (*range(axis), axis + 1, axis, *range(axis + 2, x.rank)))
