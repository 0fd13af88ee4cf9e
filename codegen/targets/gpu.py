"""Kinds of GPU, and the limits that a kernel must keep to."""

from dataclasses import dataclass

from tilewright.codegen.targets.host import ANY_MODEL, Machine
from tilewright.codegen.targets.isa import InstructionSet

WARP = 32  # threads, and banks of a block's memory
MOST_THREADS = 1024  # of a block
MOST_REGISTERS = 255  # of a thread
REGISTER_FILE = 65536  # of a multiprocessor, and so of a block
BLOCK_MEMORY = 48 << 10  # bytes that a block may declare
VECTOR_BYTES = 16  # of the widest access, which must start at a multiple of its size

PRESENT, NAMED = "cuda", "cuda:sm_"  # a target, and the start of others

# By compute capability, one common card: its multiprocessors, the threads and the KiB of shared
# memory that each holds, and its MiB of L2. Only fallbacks that are made without a device use it.
_TYPICAL = {
    60: (56, 2048, 64, 4),
    61: (30, 2048, 96, 3),
    70: (80, 2048, 96, 6),
    75: (40, 1024, 64, 4),
    80: (108, 2048, 164, 40),
    86: (72, 1536, 100, 6),
    89: (58, 1536, 100, 48),
    90: (132, 2048, 228, 50),
    100: (148, 2048, 228, 126),
    120: (84, 1536, 100, 64),
}
CAPABILITIES = tuple(_TYPICAL)
USUAL_CAPABILITY = 90  # whose kernels are emulated, unless a log names a GPU
# Later GPUs get this one's PTX. Theirs has instructions on pairs of floats, and ptxas fuses those
# multiplications and additions though it is told to round each.
NEWEST_PTX = 90


@dataclass(frozen=True)
class Gpu(Machine):
    """A kind of GPU, described as a `Machine`.

    Its `core` is a name such as sm_90, and its `l1` is the shared memory of one multiprocessor.
    """

    multiprocessors: int
    resident_threads: int  # of one multiprocessor

    @property
    def capability(self) -> int:
        return int(self.core.removeprefix("sm_"))

    @staticmethod
    def of(model: str, capability: int, count: int, threads: int, shared: int, l2: int) -> "Gpu":
        return Gpu(model, f"sm_{capability}", (), shared, l2, 0, count, threads)

    @staticmethod
    def typical(capability: int) -> "Gpu":
        count, threads, shared, l2 = _TYPICAL[capability]
        return Gpu.of(ANY_MODEL, capability, count, threads, shared << 10, l2 << 20)


@dataclass(frozen=True)
class Architecture(InstructionSet):
    """A version of PTX. The driver compiles it for its own GPU, which may be a later one."""

    capability: int = USUAL_CAPABILITY
    host: InstructionSet | None = None  # that runs the kernels in its place, if they are emulated

    @staticmethod
    def of(capability: int, host: InstructionSet | None = None) -> "Architecture":
        name, lanes = f"{NAMED}{capability}", VECTOR_BYTES // 4
        return Architecture(
            name, lanes, MOST_REGISTERS, (), "nvptx64-nvidia-cuda", capability, host
        )

    def runs_on(self, machine: Machine) -> bool:
        return isinstance(machine, Gpu) and machine.capability >= self.capability
