"""A float layer that rounds more than float32 does, which only an error budget allows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.graph.ops.layers import PLAIN_LAYERS, Convolution, Layer
from tilewright.graph.ops.rounding import LONGEST_GROUP, Rounding
from tilewright.graph.ops.winograd import Filtering
from tilewright.graph.tensor import Array, TensorType, ceil_div


@dataclass(frozen=True)
class Products:
    """How a layer multiplies. All that decides its error is here, and none of it is a knob."""

    dtype: str  # of both factors: "int16", "int8", "bfloat16" or "float32"
    group: int = LONGEST_GROUP  # the most channels that share a scale
    tile: int = 0  # the outputs along each side of a Winograd tile, or 0 for direct sums

    def __str__(self) -> str:
        group = f"/{self.group}" if self.group != LONGEST_GROUP else ""
        return self.dtype + group + (f" winograd-{self.tile}" if self.tile else "")

    def rounding(self, depth: int) -> Rounding | None:
        return None if self.dtype == "float32" else Rounding(self.dtype, depth, self.group)


@dataclass(frozen=True)
class Rounded(Layer):
    """A layer with float32 operands and results, whose factors are rounded before each product.

    Its reference rounds them in the same way, so its kernels are checked as tightly as any.
    """

    layer: Layer
    products: Products

    @property
    def unwrapped(self) -> Layer:
        return self.layer

    @property
    def number_format(self) -> str:
        return str(self.products)

    @property
    def tolerance_factor(self) -> float:
        """More than 1 for Winograd with narrow products.

        The last bit of a transformed value can tip its rounding, which the way back magnifies.
        """
        return 10 if self.products.tile and self.products.dtype != "float32" else 1

    def infer(self, *operands: TensorType) -> TensorType:
        return self.layer.infer(*operands)

    def multiplies(self, *operands: TensorType) -> int:
        return self.layer.multiplies(*operands)

    def attributes(self) -> dict[str, object]:
        own = {"layer": self.layer.name, "products": asdict(self.products)}
        return self.layer.attributes() | own

    @classmethod
    def from_attributes(cls, fields: Mapping[str, Any], operands: Sequence[TensorType]) -> Self:
        layer = PLAIN_LAYERS[fields["layer"]].from_attributes(fields, operands)
        return cls(layer, Products(**fields["products"]))

    def exact(self, data: Array, weights: Array) -> Array:
        layer = self.layer
        if not isinstance(layer, Convolution):
            return layer.exact(self._rows(data), self._columns(weights))
        if self.products.tile:
            # Like the kernel's guard, this keeps a NaN out of the other outputs of its tile.
            tiled = self._by_winograd(layer, data, weights)
            finite = np.isfinite(tiled)
            return tiled if finite.all() else np.where(finite, tiled, layer.exact(data, weights))
        pixels = self._rows(data.reshape(*data.shape[:-1], layer.groups, -1))
        rounded = weights.copy(order="C")  # so that `by_group` gives a view to assign to
        layer.by_group(rounded)[...] = self._columns(layer.by_group(weights))
        return layer.exact(pixels.reshape(data.shape), rounded)

    def _rows(self, data: Array) -> Array:
        """Data [..., depth] as it is after rounding."""
        rounding = self.products.rounding(data.shape[-1])
        return rounding.values(rounding.of_data(data)) if rounding else data

    def _columns(self, weights: Array) -> Array:
        """Weights [..., depth, columns] as they are after rounding."""
        if not (rounding := self.products.rounding(weights.shape[-2])):
            return weights
        return rounding.values(rounding.of_weights(weights.swapaxes(-1, -2))).swapaxes(-1, -2)

    def _by_winograd(self, layer: Convolution, data: Array, weights: Array) -> Array:
        """A 2-D convolution of stride 1, with its factors rounded after their transforms."""
        tile, (batch, *size, _) = self.products.tile, data.shape
        y, x = (Filtering(tile, axis.kernel) for axis in layer.window)
        outputs = [axis.positions(n) for axis, n in zip(layer.window, size, strict=True)]
        padding = [
            (axis.before, axis.after + -n % tile)
            for axis, n in zip(layer.window, outputs, strict=True)
        ]
        padded = np.pad(data, [(0, 0), *padding, (0, 0)])
        tiles = sliding_window_view(padded, (y.products, x.products), (1, 2))[:, ::tile, ::tile]

        def transformed(down: Array, across: Array, values: Array) -> Array:
            """Applies two matrices to the first two axes."""
            return np.asarray(np.einsum("ai,bj,ij...->ab...", down, across, values, optimize=True))

        tiles = tiles.reshape(
            -1, layer.groups, layer.by_group(weights).shape[-2], *tiles.shape[-2:]
        )
        spread = transformed(y.input_matrix(), x.input_matrix(), tiles.transpose(3, 4, 1, 0, 2))
        kernel = transformed(y.kernel_matrix(), x.kernel_matrix(), layer.by_group(weights))
        products = self._rows(spread) @ self._columns(kernel)  # [y, x, group, tile, output]
        result = transformed(y.output_matrix(), x.output_matrix(), products.swapaxes(2, 3))
        grid = [ceil_div(n, tile) for n in outputs]
        image = result.reshape(tile, tile, batch, *grid, -1).transpose(2, 3, 0, 4, 1, 5)
        return image.reshape(batch, *(n * tile for n in grid), -1)[:, : outputs[0], : outputs[1]]
