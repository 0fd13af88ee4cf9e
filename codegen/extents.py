"""The indices of an axis that are no padding, for loops that skip the rest."""

import math
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.ir import Index


@dataclass(frozen=True)
class ValidIndices:
    """An axis as digits, slowest first, each with its padded size and its true one.

    The rows of a batch of sequences are two digits. Without padding, `at` is the identity.
    """

    digits: tuple[tuple[int, Index], ...]

    @property
    def is_static(self) -> bool:
        return all(isinstance(count, int) for _, count in self.digits)

    @property
    def count(self) -> Index:
        """How many indices are valid. It may be 0 at run time."""
        total: Index = 1
        for _, count in self.digits:
            total = count * total
        return total

    def at(self, position: Index) -> Index:
        """The valid index with this position among the valid ones, which must be below `count`."""
        sizes = [size for size, _ in self.digits]
        padded = [at for at, (_, count) in enumerate(self.digits) if not isinstance(count, int)]
        if not any(padded):  # only the slowest digit can be short, so there are no gaps
            return position
        index: Index = 0
        for at in range(len(sizes) - 1, 0, -1):
            count = self.digits[at][1]
            rest = position // count if isinstance(count, int) else _quotient(position, count)
            index, position = index + (position - rest * count) * math.prod(sizes[at + 1 :]), rest
        return index + position * math.prod(sizes[1:])


def _quotient(dividend: Index, divisor: ir.Value) -> ir.Value:
    """Divides in 32 bits, which is faster. Code motion may run it where the divisor is 0."""
    a, b = (ir.cast(ir.as_value(x), "uint32") for x in (dividend, ir.larger(divisor, 1)))
    return ir.cast(ir.binary("quotient", a, b), divisor.dtype)
