"""Layers and embedding tables whose weights stay in a narrow storage until a kernel reads them.

Weights are seen as matrices [batch, depth, columns], with a column for each output. A scale and a
zero point serve one block of such a matrix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import ml_dtypes
import numpy as np

from tilewright.graph.ops.basic import Gather
from tilewright.graph.ops.encoded import STORAGE_BITS, Encoded
from tilewright.graph.ops.layers import PLAIN_LAYERS, Convolution, Dense, Layer
from tilewright.graph.ops.rounding import BlockRounding
from tilewright.graph.tensor import Array, Op, Shape, TensorType, ceil_div

# A block is one column wide, or else no vector of any target reaches over its edge.
BLOCK_COLUMNS = 16
LONGEST_DATA_GROUP = 32  # channels; with more, x86 could not sum products of 4-bit codes in int16

Rows = TypeVar("Rows", bound=Any)  # a number, an array of them, or an index in a kernel


def _by_column(reader: Op, weights: Array) -> Array:
    """A view of the weights as [batch, *depth, columns]. A table's rows are its columns."""
    if isinstance(reader, Convolution):
        return np.moveaxis(reader.by_group(weights), -3, 0)
    if isinstance(reader, Gather):
        return np.moveaxis(weights, 0, -1)[None]
    return weights.reshape(-1, *weights.shape[-2:])


def weight_matrices(reader: Op, weights: Array) -> Array:
    """The weights of a plain layer, or the table of a gather, as [batch, depth, columns]."""
    view = _by_column(reader, weights)
    return view.reshape(len(view), -1, view.shape[-1])


def inner_depth(reader: Op, weights: Array) -> int:
    """The length of the depth's last axis. In a convolution, that is the channels of one tap."""
    return int(_by_column(reader, weights).shape[-2])


def from_matrices(reader: Op, matrices: Array, shape: Shape) -> Array:
    """The inverse of `weight_matrices`."""
    weights = np.empty(shape, matrices.dtype)
    view = _by_column(reader, weights)
    view[...] = matrices.reshape(view.shape)
    return weights


@dataclass(frozen=True)
class WeightFormat:
    """How weights are stored.

    Their operands are the values in the weights' own shape, and for integers the scales and any
    zero points, each as [batch, blocks along the depth, blocks along the columns].
    """

    storage: str
    block: Shape = ()  # (depth, columns); the last block of each axis may be smaller
    # The rows after which blocks start anew, as they do with each tap if they do not divide the
    # channels. It is 0 if they run through the whole depth.
    period: int = 0
    half_precision: bool = False  # as in `Encoded`
    # If not 0, the layer rounds its data to int8 in groups of so many channels, each within one
    # block, and multiplies the integers.
    data_group: int = 0

    def attributes(self) -> dict[str, object]:
        """The fields for a task's key. The rare ones are left out unless they are set."""
        rare = {name: getattr(self, name) for name in ("period", "half_precision", "data_group")}
        return {"storage": self.storage, "block": self.block} | {n: x for n, x in rare.items() if x}

    def block_of(self, row: Rows) -> Rows:
        """The position along the depth of the block that holds a row."""
        rows, period = self.block[0], self.period
        found: Rows = (
            row // period * ceil_div(period, rows) + row % period // rows if period else row // rows
        )
        return found

    @property
    def bits(self) -> int:
        return STORAGE_BITS[self.storage]

    def data_rounding(self, depth: int) -> BlockRounding | None:
        return BlockRounding("int8", depth, self.data_group) if self.data_group else None

    def decode(self, reader: Op, values: Array, *parameters: Array) -> Array:
        """The weights in float32."""

        def spread(parameter: Array) -> Array:
            _, depth, columns = weight_matrices(reader, values).shape
            rows = parameter[:, self.block_of(np.arange(depth))]
            matrices = rows[:, :, np.arange(columns) // self.block[1]]
            return from_matrices(reader, matrices.astype(np.float32), values.shape)

        scales, zeros, *_ = (*map(spread, parameters), None, None)
        return Encoded(self.storage, values, scales, zeros, self.half_precision).decoded

    def test_values(self, sample: Array) -> Array:
        """Values of this storage, from a random sample of the type that holds them.

        None is zero, since the check takes an input that changes no sum to be outside its window.
        """
        if self.storage == "bfloat16":
            return (sample - 127.5).astype(ml_dtypes.bfloat16).view(np.uint16)
        values = sample >> 4 if self.storage == "int4" else sample
        return np.where(values == 0, 1, values)


@dataclass(frozen=True)
class Compressed(Layer):
    """A float32 layer whose operands are its data, and then those of its `WeightFormat`.

    All of its kernels read one layout, so weights that several layers share are stored once. That
    alone is the use of the storage float32.
    """

    layer: Layer
    format: WeightFormat

    @property
    def unwrapped(self) -> Layer:
        return self.layer

    @property
    def number_format(self) -> str:
        storage, group = self.format.storage, self.format.data_group
        weights = f"{'shared' if storage == 'float32' else storage} weights"
        return f"int8/{group} on {weights}" if group else weights

    def attributes(self) -> dict[str, object]:
        return {**self.layer.attributes(), "layer": self.layer.name, **self.format.attributes()}

    @classmethod
    def from_attributes(cls, fields: Mapping[str, Any], operands: Sequence[TensorType]) -> Self:
        layer = PLAIN_LAYERS[fields["layer"]].from_attributes(fields, operands)
        if fields["storage"] not in STORAGE_BITS:
            raise ValueError("the storage is unknown")
        block, period = tuple(map(int, fields.get("block", ()))), int(fields.get("period", 0))
        is_half, group = "half_precision" in fields, int(fields.get("data_group", 0))
        return cls(layer, WeightFormat(fields["storage"], block, period, is_half, group))

    def infer(self, *operands: TensorType) -> TensorType:
        return self.layer.infer(operands[0], replace(operands[1], dtype="float32"))

    def multiplies(self, *operands: TensorType) -> int:
        return self.layer.multiplies(operands[0], replace(operands[1], dtype="float32"))

    def exact(self, data: Array, weights: Array) -> Array:
        rounding = self.format.data_rounding(data.shape[-1])
        rounded = rounding.values(rounding.of_data(data)) if rounding else data
        return self.layer.exact(rounded, weights)

    def evaluate(self, *operands: Array) -> Array:
        data, *stored = operands
        return super().evaluate(data, self.format.decode(self.layer, *stored))

    def test_input(self, position: int, sample: Array) -> Array:
        return self.format.test_values(sample) if position == 1 else sample


@dataclass(frozen=True)
class CompressedGather(Gather):
    """Picks rows of a table, in float32.

    Its operands are those of its `WeightFormat`, with the indices in second place.
    """

    name = "compressed_gather"

    format: WeightFormat
    tied: bool  # a dense layer multiplies by the table's transpose, and decides its layout

    def attributes(self) -> dict[str, object]:
        own = {"axis": self.axis, "format": self.format.attributes(), "tied": self.tied}
        return {"attributes": own}

    def infer(self, *operands: TensorType) -> TensorType:
        return super().infer(replace(operands[0], dtype="float32"), operands[1])

    def evaluate(self, *operands: Array) -> Array:
        values, indices, *parameters = operands
        return super().evaluate(self.format.decode(self, values, *parameters), indices)

    def test_input(self, position: int, sample: Array) -> Array:
        return self.format.test_values(sample) if position == 0 else sample


@dataclass(frozen=True)
class Decompress(Op):
    """The weights of a `Compressed` dense layer as a float32 matrix, for a reader of its transpose.

    Its operands are those of its `WeightFormat`.
    """

    name = "decompress"

    format: WeightFormat

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, "float32")

    def evaluate(self, *operands: Array) -> Array:
        return self.format.decode(Dense(), *operands)

    def test_input(self, position: int, sample: Array) -> Array:
        return self.format.test_values(sample) if position == 0 else sample
