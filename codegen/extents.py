"""The indices of an axis that are no padding, for loops that skip the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.graph.tensor import ceil_div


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
        if all(isinstance(count, int) for _, count in self.digits[1:]):  # there are no gaps
            return position
        index: Index = 0
        for at in range(len(sizes) - 1, 0, -1):
            rest = quotient(position, self.digits[at][1], math.prod(sizes[: at + 1]))
            digit = position - self.digits[at][1] * rest
            index, position = index + digit * math.prod(sizes[at + 1 :]), rest
        return index + position * math.prod(sizes[1:])

    def position_of(self, index: Index) -> Index:
        """The position of a valid index among the valid ones: the inverse of `at`."""
        position: Index = 0
        digits = ir.unravel(index, *(size for size, _ in self.digits))
        for digit, (_, count) in zip(digits, self.digits, strict=True):
            position = position * count + digit
        return position


@dataclass(frozen=True)
class Digit:
    """A digit of an index. If it is padded, `count` emits the code for its true size."""

    size: int
    count: Callable[[], Index] | None = None


@dataclass(frozen=True)
class PaddedAxis:
    """An axis as digits, slowest first. Unlike `ValidIndices`, it can exist outside a stage."""

    digits: tuple[Digit, ...]

    @staticmethod
    def of(*parts: "int | Digit | PaddedAxis") -> "PaddedAxis":
        """Neighbouring axes merged into one. A number is an axis without padding."""
        digits: list[Digit] = []
        for part in parts:
            own = Digit(part) if isinstance(part, int) else part
            for digit in own.digits if isinstance(own, PaddedAxis) else (own,):
                if not digit.count and digits and not digits[-1].count:
                    digits[-1] = Digit(digits[-1].size * digit.size)
                elif digit.count or digit.size != 1:
                    digits.append(digit)
        return PaddedAxis(tuple(digits))

    @property
    def size(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    @property
    def is_padded(self) -> bool:
        return any(digit.count for digit in self.digits)

    @property
    def has_gaps(self) -> bool:
        """Whether padding can lie between valid indices."""
        return any(digit.count for digit in self.digits[1:])

    def valid(self) -> ValidIndices:
        """Emits the loads of its bounds, and returns its indices that are no padding."""
        return ValidIndices(tuple((x.size, x.count() if x.count else x.size) for x in self.digits))

    def end(self) -> Index:
        """Emits the code for an index from which on all are padding."""
        if not (self.digits and (count := self.digits[0].count)):
            return self.size
        return count() * (self.size // self.digits[0].size)

    def tiles(self, size: int) -> "PaddedAxis":
        """The axis of its tiles of `size` indices, of which those from `end` on are padding."""
        most = ceil_div(self.size, size)
        if not (self.digits and self.digits[0].count):
            return PaddedAxis.of(most)
        return PaddedAxis.of(Digit(most, lambda: (self.end() + (size - 1)) // size))


def load_count(b: KernelBuilder, pointer: Value, most: Index) -> Index:
    """Loads a run-time size and clamps it, so that no value can lead outside a buffer."""
    return ir.smaller(ir.larger(b.load(pointer), 0), most)


def quotient(dividend: Index, divisor: Index, most: int) -> Index:
    """Divides two indices of at most `most`. Code motion may run it where the divisor is 0.

    It multiplies by a reciprocal where that is exact, so a loop needs only one slow division.
    """
    if isinstance(divisor, int):
        return dividend // divisor
    divisor, shift = ir.larger(divisor, 1), 2 * most.bit_length()
    if shift + most.bit_length() > 62:
        return ir.binary("quotient", dividend, divisor)
    reciprocal = ir.binary("quotient", divisor + ((1 << shift) - 1), divisor)
    return ir.binary("shift_right", reciprocal * dividend, shift)
