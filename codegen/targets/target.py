"""What code is generated for: an instruction set, a kind of machine and a thread count."""

import json
from dataclasses import dataclass
from enum import Enum

from tilewright.codegen.ir.builder import ALIGNMENT
from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.cpu_features import BF16, F16C
from tilewright.codegen.targets.gpu import (
    CAPABILITIES,
    PRESENT,
    USUAL_CAPABILITY,
    VECTOR_BYTES,
    Architecture,
    Gpu,
)
from tilewright.codegen.targets.gpu_discovery import visible_gpus
from tilewright.codegen.targets.host import ANY_MODEL, Machine, this_machine
from tilewright.codegen.targets.isa import AARCH64, MICROCONTROLLERS, X86, CortexM, InstructionSet
from tilewright.codegen.targets.parse import NAMED_GPUS, NATIVE, read_target
from tilewright.codegen.targets.processors import DOT_PRODUCT, PROCESSORS, V2, V3, V4, Processor
from tilewright.errors import InputError
from tilewright.runtime.manifest import EMULATED, is_for_gpu
from tilewright.runtime.model import check_threads

_V2 = ("ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_VNNI = {16: "avx512vnni", 8: "avxvnni"}  # by lanes
_ON_A_MESH = {"skylake-avx512", "cascadelake", "cooperlake", "icelake-server", "sapphirerapids"}
_ON_A_MESH |= {"skx", "emeraldrapids", "graniterapids"}
# Intel's cores have the instruction too, but it is no faster there than two FMAs.
_WITH_FAST_BF16 = {"znver4", "znver5"}
INSTRUCTION_SETS = (  # of x86-64, widest first
    InstructionSet(V4, 16, 32, _V4),
    InstructionSet(V3, 8, 16, _V3),
    InstructionSet(V2, 4, 16, _V2),
)
USUAL_L3 = 32 << 20


class TargetKind(Enum):
    """A family of targets that share templates and a backend."""

    CPU = "CPU"
    GPU = "GPU"
    MICROCONTROLLER = "microcontroller"


@dataclass(frozen=True)
class Target:
    """What kernels are generated and tuned for: instruction set, machine and thread count."""

    isa: InstructionSet
    machine: Machine
    threads: int
    winograd: bool = True  # False keeps to direct arithmetic
    portable: bool = False  # asked for by name, so the machine's other features are not used
    promised: tuple[str, ...] = ()  # the extensions that come with that name

    @property
    def name(self) -> str:
        return EMULATED if self.emulated else self.isa.name

    @property
    def kind(self) -> TargetKind:
        if self.gpu:
            return TargetKind.GPU
        return TargetKind.MICROCONTROLLER if self.bare else TargetKind.CPU

    @property
    def gpu(self) -> Gpu | None:
        return self.machine if isinstance(self.machine, Gpu) else None

    @property
    def bare(self) -> bool:
        return isinstance(self.isa, CortexM)

    @property
    def host_isa(self) -> InstructionSet | None:
        """The instruction set of the kernels that run on the CPU, or None for a real GPU."""
        return self.isa.host if isinstance(self.isa, Architecture) else self.isa

    @property
    def emulated(self) -> bool:
        return bool(self.gpu and self.host_isa)

    @property
    def alignment(self) -> int:
        """The alignment, in bytes, that kernels expect of a tensor."""
        return VECTOR_BYTES if self.gpu else 1

    @property
    def granule(self) -> int:
        """The multiple of bytes to which a tensor's allocation is rounded up."""
        return 8 if self.bare else ALIGNMENT

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def vnni(self) -> tuple[str, ...]:
        """The x86 VNNI feature for this vector width, if integer kernels may use it."""
        return self._allowed(_VNNI.get(self.lanes) if self.isa.architecture == X86 else None)

    @property
    def dot_product(self) -> tuple[str, ...]:
        """Arm's dot-product feature, if integer kernels may use it."""
        return self._allowed(DOT_PRODUCT if self.isa == AARCH64 else None)

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.vnni + self.dot_product

    @property
    def f16c(self) -> tuple[str, ...]:
        """The x86 feature that converts float16. It is a part of x86-64-v3."""
        return (F16C,) if self.isa.name in (V3, V4) else ()

    @property
    def bf16(self) -> tuple[str, ...]:
        """The x86 feature that multiplies bfloat16, if kernels may use it and it is fast."""
        reported = self.machine.unnamed_features
        fast = self.isa.name == V4 and self.vnni and self.machine.core in _WITH_FAST_BF16
        return (BF16,) if fast and (reported is None or BF16 in reported) else ()

    def _allowed(self, feature: str | None) -> tuple[str, ...]:
        offered = self.promised if self.portable else self.machine.features
        return (feature,) if feature and feature in offered else ()

    def runs_on(self, machine: Machine) -> bool:
        return self.isa.runs_on(machine) and {*self.extensions} <= {*machine.features}

    @property
    def cycles_per_vector(self) -> int:
        """The cycles that a vector unit needs for one full-width vector.

        Zen 4 has 256-bit units, which take a 512-bit vector in two halves.
        """
        return 2 if self.lanes > 8 and self.machine.core == "znver4" else 1

    @property
    def bytes_per_cycle(self) -> int:
        """The estimated memory bandwidth of one core.

        It is lower on Intel's server chips, where memory lies across a slow mesh.
        """
        return 3 if self.machine.core in _ON_A_MESH else 5


def make_target(
    name: str | None = None,
    threads: int | None = None,
    machine: Machine | None = None,
    winograd: bool = True,
) -> Target:
    """Builds a target from its name.

    The defaults are this machine, its widest instruction set, and all usable cores.
    """
    wanted = read_target(name)
    check_threads(threads := wanted.cores if threads is None else threads)
    if is_for_gpu(wanted.name) or (name is None and isinstance(machine, Gpu)):
        return _gpu_target(wanted.name if name else PRESENT, machine)
    if isinstance(machine, Gpu):
        raise InputError(f"{machine.name} is a GPU, so it has no {name} records. Drop --target.")
    if wanted.name == NATIVE:
        machine = machine or this_machine()
        return Target(_widest(machine), machine, threads or usable_cores(), winograd)
    processor = PROCESSORS[wanted.name]
    (isa,) = (i for i in (*INSTRUCTION_SETS, AARCH64, *MICROCONTROLLERS) if i.name == processor.isa)
    threads = 1 if isinstance(isa, CortexM) else threads or usable_cores()
    machine = machine or _machine_like(processor, isa)
    return Target(isa, machine, threads, winograd, portable=True, promised=processor.extensions)


def is_gpu_target(name: str | None) -> bool:
    return is_for_gpu(read_target(name).name)


def parse_machine(description: str) -> Machine:
    fields = json.loads(description)
    if "multiprocessors" not in fields:
        return Machine.parse(description)
    return Gpu(**{**fields, "features": tuple(fields["features"])})


def _gpu_target(name: str, machine: Machine | None) -> Target:
    """Builds the target for a GPU.

    It has one host thread, which drives the GPU. There are no Winograd kernels for a GPU, so that
    setting does not apply.
    """
    named = NAMED_GPUS.get(name)
    if machine is None:
        machine = visible_gpus()[0] if name == PRESENT else Gpu.typical(named or USUAL_CAPABILITY)
    if not isinstance(machine, Gpu):
        raise InputError(f"{machine.name} is a CPU, so it has no {name} records. Drop --target.")
    fitting = [capability for capability in CAPABILITIES if capability <= machine.capability]
    if not fitting:
        raise InputError(
            f"The {machine.model} is of {machine.core}, and the oldest GPUs that Tilewright "
            f"supports are of sm_{CAPABILITIES[0]}. Use a newer one, or leave out --target."
        )
    if named and named not in fitting:
        raise InputError(
            f"The {machine.model} is of {machine.core}, so it cannot run {name} code. "
            f"Use --target {PRESENT}."
        )
    host = _widest(this_machine()) if name == EMULATED else None
    return Target(Architecture.of(named or fitting[-1], host), machine, 1, portable=bool(named))


def _widest(machine: Machine) -> InstructionSet:
    return next(
        (i for i in (AARCH64, *INSTRUCTION_SETS) if i.runs_on(machine)), INSTRUCTION_SETS[-1]
    )


def _machine_like(processor: Processor, isa: InstructionSet) -> Machine:
    """This machine if the processor's name covers it, or else a typical one of that name."""
    here = this_machine()
    akin = processor.generic and _widest(here).architecture == isa.architecture
    if akin or here.core == processor.name:
        return here
    features = isa.features + processor.extensions
    return Machine(ANY_MODEL, processor.name, features, processor.l1, processor.l2, USUAL_L3)


def can_run(
    isa: InstructionSet, extensions: tuple[str, ...], machine: Machine | None = None
) -> bool:
    """Whether a machine, by default this one, has an instruction set and some further features."""
    machine = machine or this_machine()
    present = {*machine.features, *(machine.unnamed_features or ())}
    return isa.runs_on(machine) and {*extensions} <= present


def require_runnable(
    target: Target, what: str, remedy: str, extensions: tuple[str, ...] = ()
) -> None:
    if isa := target.host_isa:
        kind, machine = "CPU", this_machine()
    else:
        isa, kind, machine = target.isa, "GPU", visible_gpus(f"{what} needs a GPU. {remedy}")[0]
    if not can_run(isa, extensions, machine):
        code = " with ".join((f"{isa.name} code", *extensions))
        raise InputError(f"{what} has to run {code}, which this {kind} cannot. {remedy}")
