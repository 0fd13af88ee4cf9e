"""What narrow products need of a CPU, and what they are modelled to cost on it."""

from dataclasses import dataclass, replace

from tilewright.codegen.targets.isa import X86
from tilewright.codegen.targets.target import Target
from tilewright.graph.ops.rounding import Rounding

# Costs are in the time that a vector unit needs for two FMAs, as in `product_cycles`.
STEP_CYCLES = 0.55  # for a word of a vector of sums, in one instruction
TWO_INSTRUCTIONS = 1.3  # the factor for a multiplication and an addition, which share some units
SCALING_CYCLES = 2.5  # to scale a vector of sums at the end of a group
VECTOR_CYCLES, SCALE_CYCLES = 2.5, 20  # to round a vector of data, and to find a group's scale
STRIDED_CYCLES = 2  # to gather one value of a row


@dataclass(frozen=True)
class NarrowProducts:
    """The products of one rounding on one target."""

    rounding: Rounding
    target: Target

    @property
    def features(self) -> tuple[str, ...]:
        """The features beyond the instruction set that multiply these words."""
        target, dtype = self.target, self.rounding.dtype
        return {"bfloat16": target.bf16, "int8": target.extensions, "int16": target.vnni}[dtype]

    @property
    def is_native(self) -> bool:
        """Whether the target has instructions for these products.

        Others are emulated. That is slow, but lets any CPU measure their error for another.
        """
        return self.rounding.dtype == "int16" or bool(self.features)

    @property
    def tile_target(self) -> Target:
        """The target, less the registers that a tile must leave free.

        One holds a product until it is added, or Arm's signs. With AVX-512, LLVM spills the sums of
        the very largest tiles.
        """
        isa = self.target.isa
        needs_one = not self.features or isa.architecture != X86
        taken = 2 if isa.lanes == 16 else 1 if needs_one else 0
        return replace(self.target, isa=replace(isa, registers=isa.registers - taken))

    @property
    def usual_unroll(self) -> int:
        """With longer runs of separate additions, LLVM reorders them and runs out of registers."""
        return 4 if self.features or self.target.isa.by_lane else 2

    @property
    def vector_cycles(self) -> float:
        """The modelled cycles for one vector of sums over the whole depth."""
        rounding = self.rounding
        factor = 1 if self.features else 2 if self.target.isa.by_lane else TWO_INSTRUCTIONS
        scaling = SCALING_CYCLES * bool(rounding.trailer)
        return rounding.groups * (rounding.words * STEP_CYCLES * factor + scaling)

    def row_cycles(self, strided: bool = False) -> float:
        """The modelled cycles to round one row of data."""
        rounding = self.rounding
        each = VECTOR_CYCLES / self.target.lanes + STRIDED_CYCLES * strided
        return rounding.depth * each + rounding.groups * SCALE_CYCLES * bool(rounding.trailer)

    @property
    def weight_cycles(self) -> float:
        """The modelled cycles to round one weight at run time."""
        return 3 * VECTOR_CYCLES / self.target.lanes
