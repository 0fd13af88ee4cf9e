"""What generated code may assume of a processor."""

from dataclasses import dataclass
from typing import Literal

from tilewright.codegen.targets.host import Machine

X86, ARM = "x86_64", "aarch64"  # architectures, as `uname -m` spells them


@dataclass(frozen=True)
class InstructionSet:
    """The vector width, register count and features that generated code may use."""

    name: str
    lanes: int  # 32-bit values in a vector register
    registers: int
    features: tuple[str, ...]  # all that the code may use; a library checks for each at start
    triple: str = f"{X86}-unknown-linux-gnu"

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def by_lane(self) -> bool:
        """Whether a multiplication can take any one lane of a register for all of its lanes."""
        return self.architecture == ARM

    def runs_on(self, machine: Machine) -> bool:
        return set(self.features) <= set(machine.features)


@dataclass(frozen=True)
class CortexM(InstructionSet):
    """A microcontroller: 32 bits, no vectors and no operating system."""

    core: str = ""
    floats: Literal["hard", "softfp", "soft"] = "soft"  # as in a C compiler's -mfloat-abi

    @property
    def dsp(self) -> bool:
        """Whether it has the DSP extension, which multiplies two pairs of int16 at once."""
        return "dsp" in self.features

    def runs_on(self, machine: Machine) -> bool:
        return False


def _cortex(name: str, architecture: str, dsp: bool = False, fpu: bool = False) -> list[CortexM]:
    """A core's targets. With an FPU, one for each of the three conventions that firmware has."""
    variants: dict[str, Literal["hard", "softfp", "soft"]] = {"": "soft"}
    if fpu:
        variants = {"": "hard", "+softfp": "softfp", "+nofp": "soft"}
    return [
        CortexM(
            name + suffix,
            lanes=1,
            registers=32,  # the FPU's; Cortex-M fallbacks count integer registers themselves
            features=("dsp",) * dsp,
            triple=f"{architecture}-unknown-none-eabi{'hf' * (floats == 'hard')}",
            core=name.partition("+")[0],
            floats=floats,
        )
        for suffix, floats in variants.items()
    ]


AARCH64 = InstructionSet(ARM, 4, 32, ("neon",), f"{ARM}-unknown-linux-gnu")
MICROCONTROLLERS = (
    *_cortex("cortex-m0", "thumbv6m"),
    *_cortex("cortex-m0plus", "thumbv6m"),
    *_cortex("cortex-m3", "thumbv7m"),
    *_cortex("cortex-m4", "thumbv7em", dsp=True, fpu=True),
    *_cortex("cortex-m7", "thumbv7em", dsp=True, fpu=True),
    *_cortex("cortex-m33", "thumbv8m.main", dsp=True, fpu=True),
    *_cortex("cortex-m33+nodsp", "thumbv8m.main", fpu=True),
)
