"""An operator of three operands and its templates, written as someone outside the package would."""

from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.view import View
from tilewright.graph.tensor import Op, TensorType
from tilewright.search_space.template import Template


@dataclass(frozen=True)
class GatedProduct(Op):
    """`max(x @ gate, floor) * (x @ value)`, which is not linear in x."""

    floor: float = 0.0

    name = "test.gated_product"

    def infer(self, x, gate, value):
        return TensorType((x.shape[0], gate.shape[1]), "float32")

    def evaluate(self, x, gate, value):
        x = x.astype(np.float64)
        return (np.maximum(x @ gate, self.floor) * (x @ value)).astype(np.float32)

    def multiplies(self, x, gate, value):
        return 2 * x.shape[0] * gate.size


class Gated(Template):
    """Keeps both sums of a few vectors of columns in registers. Both matrices are packed."""

    name, operators = "test.gated", (GatedProduct,)

    def knobs(self):
        return {"vectors": (1, 2, 3), "threads": self.thread_counts()}

    def packs(self, config, position):
        return position > 0

    def pack(self, config, position, array):
        """As [panel, depth, column], with zeros after the last column."""
        width = config["vectors"] * self.lanes
        padded = np.pad(array, [(0, 0), (0, -array.shape[1] % width)])
        return padded.reshape(len(array), -1, width).transpose(1, 0, 2).copy()

    def emit(self, b, config, inputs, output):
        x, (rows, columns), width = inputs[0], output.shape, config["vectors"] * self.lanes
        shape = (-(-columns // width), x.shape[1], width)
        matrices = [View.dense(b, view.pointer, shape) for view in self.matrices(inputs)]
        with b.parallel(rows, self.parallel(config)) as row:
            for panel, first in enumerate(range(0, columns, width)):
                lanes = min(width, columns - first)
                sums = [b.variable(ir.constant(0, ir.Type("float32", lanes))) for _ in matrices]
                with b.loop(x.shape[1]) as i:
                    for total, matrix in zip(sums, matrices, strict=True):
                        weights = matrix.load((panel, i, 0), lanes)
                        total.set(ir.fma(x.load((row, i)), weights, total.get()))
                gate, value = (total.get() for total in sums)
                output.store((row, first), ir.larger(gate, self.op.floor) * value)

    def matrices(self, inputs):
        return inputs[1:]


class IgnoresTheThird(Gated):
    name = "test.ignores_the_third"

    def estimated_efficiency(self):
        return 0

    def matrices(self, inputs):
        return inputs[1], inputs[1]
