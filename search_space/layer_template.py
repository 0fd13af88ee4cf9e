"""The base of the templates for convolutions and dense layers."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Conv, Convolution, ConvTranspose, Dense, Layer
from tilewright.graph.tensor import Array, Op
from tilewright.search_space.cpu.activation import activated_copy
from tilewright.search_space.cpu.tiling import memory_cycles
from tilewright.search_space.geometry import Geometry
from tilewright.search_space.template import Config, Template

WEIGHTS = 1  # the position of that operand
USUAL_SHARE = 0.9  # of the arithmetic peak, that a float32 kernel with full vectors reaches


class LayerTemplate(Template):
    """A template whose two operands are data, read as it is stored, and weights, which it packs."""

    operators: ClassVar[tuple[type[Op], ...]] = (Conv, ConvTranspose, Dense)
    activates_data: ClassVar[bool] = False  # whether it applies a convolution's `leak` itself

    @abstractmethod
    def pack_weights(self, config: Config, weights: Array) -> Array:
        """The weights as the kernel reads them, under the rules of `pack`."""

    @abstractmethod
    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        """Writes the kernel. `weights` points to what `pack_weights` gave."""

    def packs_weights(self, config: Config) -> bool:
        """Whether the weights are packed. Only those that arrive at run time may not be."""
        return True

    def estimated_cycles(self) -> float:
        share = USUAL_SHARE * min(1, self.estimated_efficiency())
        weights = self.task.operands[WEIGHTS]
        computing = self.task.multiplies / self.lanes / 2 / share
        return memory_cycles(self.target, computing, weights.nbytes * weights.constant)

    def packs(self, config: Config, position: int) -> bool:
        return position == WEIGHTS and self.packs_weights(config)

    def pack(self, config: Config, position: int, array: Array) -> Array:
        return self.pack_weights(config, array)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        data, weights = inputs
        self.emit_layer(b, config, self.prepared(b, data, output), weights.pointer, output)

    def prepared(self, b: KernelBuilder, data: View, output: Output) -> View:
        """The data for `emit_layer`: an activated copy, if the task has a leak that it ignores."""
        op = self.unwrapped_op
        if self.activates_data or not isinstance(op, Convolution) or op.leak is None:
            return data
        return activated_copy(b, Geometry.of(self.task), data, output, self.lanes)

    @property
    def unwrapped_op(self) -> Layer:
        """The task's convolution or matrix product, without any number format."""
        assert isinstance(self.task.op, Layer)
        return self.task.op.unwrapped

    @property
    def sum_dtype(self) -> str:
        return self.task.op.infer(*self.task.operands).dtype

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The target's extensions for integer sums. Float kernels do without, and run on more."""
        return self.target.extensions if self.sum_dtype == "int32" else ()
