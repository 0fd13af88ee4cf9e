"""Convolutions, matrix products and pooling. Images are channels-last: [batch, *size, channels]."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tilewright.graph.tensor import (
    FLOATS,
    Array,
    Op,
    Shape,
    TensorType,
    broadcast,
    ceil_div,
    require,
)


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one axis of an image."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, size: int, ceil_mode: bool = False) -> int:
        room = size + self.before + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        # The extra window counts only if it starts before the trailing padding.
        return min(ceil_div(room, self.stride) + 1, ceil_div(size + self.before, self.stride))

    def same_padding(self, size: int) -> int:
        """The total padding of both sides that gives one output for each stride of the input."""
        return max(0, (ceil_div(size, self.stride) - 1) * self.stride + self.reach - size)

    def spread(self, size: int) -> int:
        """The output size of a transposed convolution."""
        return (size - 1) * self.stride + self.reach - self.before - self.after


Window = tuple[WindowAxis, ...]
MOST_WINDOW_AXES = 3
_PER_AXIS = ("stride", "dilation", "before", "after")  # the fields of a window in a key


def _taps(window: Window, counts: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Each kernel position, with the part of the padded image that it touches."""
    for tap in itertools.product(*(range(axis.kernel) for axis in window)):
        parts = [
            slice(t * axis.dilation, t * axis.dilation + (n - 1) * axis.stride + 1, axis.stride)
            for t, axis, n in zip(tap, window, counts, strict=True)
        ]
        yield tap, (slice(None), *parts)


def _padded(x: Array, window: Window, value: float = 0) -> Array:
    return np.pad(
        x, [(0, 0), *((s.before, s.after) for s in window), (0, 0)], constant_values=value
    )


def _mix_channels(x: Array, weights: Array) -> Array:
    """[..., groups * in] times [groups, in, out] gives [..., groups * out]."""
    groups, depth, _ = weights.shape
    rows = x.reshape(-1, groups, depth)
    mixed = rows * weights[:, 0] if depth == 1 else (rows.swapaxes(0, 1) @ weights).swapaxes(0, 1)
    return np.asarray(mixed.reshape(*x.shape[:-1], -1))


def _sum_dtype(data: str, weights: str) -> str:
    are_integers = data not in FLOATS and weights not in FLOATS
    require(are_integers or data == weights, f"it mixes {data} and {weights}")
    return "int32" if are_integers else data


class Layer(Op):
    """A convolution or a matrix product: an operator that is linear in its data and its weights.

    Its `attributes` leave defaults out, so that a new field changes no key.
    """

    @property
    def unwrapped(self) -> "Layer":
        """The convolution or the matrix product itself, whatever number format is wrapped on it."""
        return self

    def activated(self, data: Array) -> Array:
        """The data as the layer multiplies it."""
        return data if self.unwrapped is self else self.unwrapped.activated(data)

    @abstractmethod
    def exact(self, data: Array, weights: Array) -> Array:
        """The result for activated data in float64, which holds every sum of 8-bit products."""

    def evaluate(self, *operands: Array) -> Array:
        data, weights = operands
        with np.errstate(all="ignore"):
            result = self.exact(self.activated(data).astype(np.float64), weights.astype(np.float64))
            return result.astype(_sum_dtype(data.dtype.name, weights.dtype.name))


@dataclass(frozen=True)
class Convolution(Layer):
    """The base of ordinary and transposed convolutions."""

    window: Window
    groups: int = 1
    plain: bool = False  # each tap must be multiplied as it is: no transforms, and none skipped
    leak: float | None = None  # the slope of a LeakyReLU that the data passes through first

    def attributes(self) -> dict[str, object]:
        found: dict[str, object] = {} if self.groups == 1 else {"groups": self.groups}
        if self.plain:
            found["plain"] = True
        if self.leak is not None:
            found["leak"] = self.leak
        for field in _PER_AXIS:
            values = [getattr(axis, field) for axis in self.window]
            if set(values) != {getattr(WindowAxis(), field)}:
                found[field] = values
        return found

    @classmethod
    def from_attributes(cls, fields: Mapping[str, Any], operands: Sequence[TensorType]) -> Self:
        window = tuple(
            WindowAxis(kernel, **{x: int(fields[x][axis]) for x in _PER_AXIS if x in fields})
            for axis, kernel in enumerate(operands[1].shape[2:])
        )
        leak = float(fields["leak"]) if "leak" in fields else None
        return cls(window, int(fields.get("groups", 1)), "plain" in fields, leak)

    def activated(self, data: Array) -> Array:
        if self.leak is None:
            return data
        return np.where(data < 0, data * np.float32(self.leak), data)

    def _result(self, x: TensorType, w: TensorType, cin: int, cout: int, size: Shape) -> TensorType:
        require(w.shape[0] % self.groups == 0, f"its weights {w} do not form {self.groups} groups")
        require(
            x.shape[-1] == cin,
            f"its weights expect {cin} input channels, but it gets {x.shape[-1]}",
        )
        require(min(size) > 0, f"an input of size {list(x.shape[1:-1])} leaves it no output")
        return TensorType((x.shape[0], *size, cout), _sum_dtype(x.dtype, w.dtype))

    @abstractmethod
    def by_group(self, weights: Array) -> Array:
        """The weights as [*kernel, groups, in, out]."""


@dataclass(frozen=True)
class Conv(Convolution):
    """An ordinary convolution. Weights are [out, in / groups, *kernel]."""

    name = "conv2d"  # in any rank

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        return self._result(x, w, w.shape[1] * self.groups, w.shape[0], self._size(x.shape))

    def _size(self, shape: Shape) -> Shape:
        return tuple(map(WindowAxis.positions, self.window, shape[1:-1]))

    def multiplies(self, *operands: TensorType) -> int:
        data, weights = operands
        return self.infer(data, weights).size * (weights.size // weights.shape[0])

    def by_group(self, weights: Array) -> Array:
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        return grouped.transpose(*range(3, grouped.ndim), 0, 2, 1)

    def exact(self, data: Array, weights: Array) -> Array:
        size, padded = self._size(data.shape), _padded(data, self.window)
        result, kernel = np.zeros((len(data), *size, len(weights))), self.by_group(weights)
        for tap, part in _taps(self.window, size):
            result += _mix_channels(padded[part], np.ascontiguousarray(kernel[tap]))
        return result


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    """A transposed convolution.

    Weights are [in, out / groups, *kernel]. Padding crops the output, or adds if negative.
    """

    name = "conv2d_transpose"

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        size = tuple(map(WindowAxis.spread, self.window, x.shape[1:-1]))
        return self._result(x, w, w.shape[0], w.shape[1] * self.groups, size)

    def multiplies(self, *operands: TensorType) -> int:
        data, weights = operands
        return data.size * (weights.size // weights.shape[0])

    def by_group(self, weights: Array) -> Array:
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        return grouped.transpose(*range(3, grouped.ndim), 0, 1, 2)

    def exact(self, data: Array, weights: Array) -> Array:
        size, kernel = data.shape[1:-1], self.by_group(weights)
        sides = [(s.before, s.spread(n), s) for s, n in zip(self.window, size, strict=True)]
        whole = [before + kept + max(s.after, 0) for before, kept, s in sides]
        result = np.zeros((len(data), *whole, weights.shape[1] * self.groups))
        for tap, part in _taps(self.window, size):
            result[part] += _mix_channels(data, np.ascontiguousarray(kernel[tap]))
        return result[:, *(slice(before, before + kept) for before, kept, _ in sides)]


@dataclass(frozen=True)
class Dense(Layer):
    """A matrix product of [..., m, k] and [..., k, n], of equal rank, leading axes broadcast."""

    name = "dense"

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        require(
            a.shape[-1] == b.shape[-2],
            f"its weights expect {b.shape[-2]} features, but it gets {a.shape[-1]}",
        )
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), _sum_dtype(a.dtype, b.dtype))

    def attributes(self) -> dict[str, object]:
        return {}

    def multiplies(self, *operands: TensorType) -> int:
        data, weights = operands
        return self.infer(data, weights).size * data.shape[-1]

    def exact(self, data: Array, weights: Array) -> Array:
        return np.asarray(data @ weights)


PLAIN_LAYERS: Mapping[str, type[Layer]] = {x.name: x for x in (Conv, ConvTranspose, Dense)}


@dataclass(frozen=True)
class Pool(Op):
    """The maximum, the mean or the sum of each window."""

    function: str  # "max", "mean" or "sum"
    window: Window
    ceil_mode: bool = False
    count_padding: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        size = self._size(x.shape)
        require(min(size) > 0, f"an input of size {list(x.shape[1:-1])} leaves it no output")
        require(
            all(max(s.before, s.after) < s.reach for s in self.window),
            "its padding is as wide as its window",
        )
        for s, extent, count in zip(self.window, x.shape[1:-1], size, strict=True):
            starts = range(-s.before, min(0, count * s.stride - s.before), s.stride)
            require(
                s.dilation <= extent or all(start % s.dilation < extent for start in starts),
                "one of its dilated windows covers nothing but padding",
            )
        return replace(x, shape=(x.shape[0], *size, x.shape[-1]))

    def _size(self, shape: Shape) -> Shape:
        sizes = zip(self.window, shape[1:-1], strict=True)
        return tuple(axis.positions(size, self.ceil_mode) for axis, size in sizes)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        overhang = tuple(WindowAxis(after=axis.stride) for axis in self.window)  # for ceil_mode

        def gather(image: Array, inner: float, outer: float) -> list[Array]:
            padded = _padded(_padded(image, self.window, inner), overhang, outer)
            return [padded[part] for _, part in _taps(self.window, self._size(x.shape))]

        if self.function == "max":
            least = lowest(x.dtype.name)
            return np.asarray(np.maximum.reduce(gather(x, least, least)))
        totals = np.asarray(sum(gather(x.astype(np.float64), 0, 0)))
        if self.function == "mean":
            totals /= sum(gather(np.ones_like(x[..., :1]), self.count_padding, 0))
        return totals.astype(x.dtype)


def lowest(dtype: str) -> float:
    """The value that a maximum starts from."""
    return -np.inf if dtype in FLOATS else int(np.iinfo(dtype).min)


def highest(dtype: str) -> float:
    return np.inf if dtype in FLOATS else int(np.iinfo(dtype).max)
