"""The CPU template that lists where a mask is true."""

import math
from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Index
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.nonzero import NonZero
from tilewright.search_space.template import Config, GenericTemplate

BLOCK = 32  # elements that are skipped together if all are false
WORD = 8  # of them, in an integer


class CpuNonZero(GenericTemplate):
    """Goes through a mask on one thread.

    It writes each element's column to the next free place, and moves on from there only if the
    element is true. So no branch depends on a single element.
    """

    name, operators = "generic.nonzero", (NonZero,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        shape = inputs[0].shape
        along = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
        mask = inputs[0].grouped(along, len(shape) - along)
        with b.parallel(1):
            found = b.variable(ir.constant(0))
            with b.loop(math.prod(shape[:along])) as row:
                first = found.get()
                for start, count in b.spans(shape[along], BLOCK):
                    with b.when(_may_have_any(mask, row, start, count)), b.loop(count) as step:
                        output.store((along, found.get()), ir.as_value(start + step))
                        found.set(found.get() + ir.cast(mask.load((row, start + step)), "int64"))
                others = dict(enumerate(ir.unravel(row, *shape[:along])))
                others |= dict.fromkeys(range(along + 1, len(shape)), 0)
                with b.loop(first, found.get()) as place:
                    for axis, coordinate in others.items():
                        output.store((axis, place), ir.as_value(coordinate))


def _may_have_any(mask: View, row: Index, start: Index, count: int) -> Condition:
    """False only if a whole block of a mask is false."""
    if count < BLOCK:
        return True
    words = ir.reinterpret(ir.cast(mask.load((row, start), BLOCK), "uint8"), "int64")
    merged = ir.pick(words, 0)
    for lane in range(1, BLOCK // WORD):
        merged = ir.binary("or", merged, ir.pick(words, lane))
    return ir.compare("unequal", merged, 0)
