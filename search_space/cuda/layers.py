"""Dense layers and convolutions as matrix products whose elements a thread can load and store."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Convolution, Dense, Layer
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, Shape
from tilewright.search_space.cuda.guards import inside
from tilewright.search_space.cuda.operands import Im2col, Matrix, OperandLoader
from tilewright.search_space.cuda.threads import widest
from tilewright.search_space.geometry import Geometry
from tilewright.search_space.matrices import Product, as_matrices, dense_product


@dataclass(frozen=True)
class Matrices:
    """The two operand loaders of a matrix product, and the function that stores its results."""

    data: OperandLoader
    weights: OperandLoader
    # Takes batch, row, column and value; skips what is out of bounds.
    store: Callable[[Index, Index, Index, Value], None]
    widest: int  # the most lanes that `store` takes


@dataclass(frozen=True)
class GemmLayer(ABC):
    """A layer seen as a batch of matrix products."""

    task: Task

    op: ClassVar[type[Layer]]

    @property
    @abstractmethod
    def product(self) -> Product: ...

    @property
    @abstractmethod
    def weight_shape(self) -> Shape:
        """The shape of the weights as matrices: [..., depth, columns]."""

    @abstractmethod
    def arranged(self, weights: Array) -> Array:
        """The weights rearranged into `weight_shape`."""

    @abstractmethod
    def matrices(self, data: View, weights: View, output: Output) -> Matrices: ...


class DenseLayer(GemmLayer):
    """A dense layer as a batch of matrix products."""

    op = Dense

    @cached_property
    def product(self) -> Product:
        return dense_product(self.task)

    @property
    def weight_shape(self) -> Shape:
        return self.task.operands[1].shape

    def arranged(self, weights: Array) -> Array:
        return weights

    def matrices(self, data: View, weights: View, output: Output) -> Matrices:
        data, weights, output = as_matrices(self.task, data, weights, output)

        def store(batch: Index, row: Index, column: Index, value: Value) -> None:
            with data.builder.when(inside(row, output.shape[1]) & inside(column, output.shape[2])):
                output.store((batch, row, column), value)

        loaders = Matrix(data), Matrix(weights.transposed((0, 2, 1)))
        return Matrices(*loaders, store, widest(*output.views))


class ConvLayer(GemmLayer):
    """A convolution as an implicit GEMM, with one product for each phase and group."""

    op = Convolution

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.task)

    @cached_property
    def product(self) -> Product:
        return self.geometry.product

    @property
    def weight_shape(self) -> Shape:
        return self.product.batch, self.product.taps * self.product.depth, self.product.columns

    def arranged(self, weights: Array) -> Array:
        return self.geometry.by_phase(weights).reshape(self.weight_shape)

    def matrices(self, data: View, weights: View, output: Output) -> Matrices:
        g, p, b = self.geometry, self.product, data.builder
        output = output.grouped(*g.plane_axes)

        def store(batch: Index, row: Index, column: Index, value: Value) -> None:
            py, px, group = ir.unravel(batch, g.y.phases, g.x.phases, g.groups)
            present, channel = inside(row, p.rows) & inside(column, p.columns), group * p.columns
            if g.y.phases == g.x.phases == 1:
                with b.when(present):
                    output.grouped(3, 1).store((row, channel + column), value)
                return
            n, y, x = ir.unravel(row, g.batch, g.y.positions, g.x.positions)
            y, x = y * g.y.phases + py, x * g.x.phases + px
            present &= inside(y, g.y.outputs)  # a later phase may have one output fewer
            present &= inside(x, g.x.outputs)
            with b.when(present):
                output.store((n, y, x, channel + column), value)

        patches = Im2col(g, data.grouped(*g.plane_axes))
        lanes = math.gcd(widest(*output.views), p.columns)
        return Matrices(patches, Matrix(weights.transposed((0, 2, 1))), store, lanes)
