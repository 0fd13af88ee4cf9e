"""The CPUs that `--target` knows, by LLVM's names. A test holds their instructions to LLVM's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.codegen.targets.isa import ARM, MICROCONTROLLERS

V2, V3, V4 = "x86-64-v2", "x86-64-v3", "x86-64-v4"
DOT_PRODUCT = "dotprod"


@dataclass(frozen=True)
class Processor:
    """A CPU that `--target` can name, with its instruction set and typical caches."""

    name: str
    isa: str
    extensions: tuple[str, ...] = ()  # that integer kernels may use beyond that
    l1: int = 32 << 10  # the caches of a usual chip, since most cores come with several sizes
    l2: int = 512 << 10

    @property
    def generic(self) -> bool:
        """Whether the name stands for every CPU that has this instruction set."""
        return self.name.partition("+")[0] == self.isa.partition("+")[0]


# By instruction set and extension, and then by the KiB of L1 and of L2 that one core can count on.
_CORES = {
    (V2, None): {
        (32, 256): "nehalem corei7 westmere sandybridge corei7-avx ivybridge core-avx-i",
        (24, 512): "silvermont slm goldmont goldmont-plus",
        (32, 512): "tremont btver2",
    },
    (V3, None): {
        (32, 256): "haswell core-avx2 broadwell skylake",
        (32, 512): "znver1 znver2 znver3",
    },
    (V3, "avxvnni"): {
        (48, 1280): "alderlake",
        (48, 2048): "raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake wildcatlake",
        (32, 1024): "gracemont grandridge sierraforest clearwaterforest",
    },
    (V4, None): {(32, 1024): "skylake-avx512 skx", (32, 256): "cannonlake"},
    (V4, "avx512vnni"): {
        (32, 1024): "cascadelake cooperlake znver4",
        (48, 512): "icelake-client rocketlake",
        (48, 1024): "znver5",
        (48, 1280): "icelake-server tigerlake",
        (48, 2048): "sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids",
    },
    (ARM, None): {
        (32, 256): "cortex-a34 cortex-a35 cortex-a53 thunderx2t99",
        (32, 512): "cortex-a57 cortex-a72 cortex-a73 falkor kryo",
        (64, 1024): "carmel a64fx",
    },
    (ARM, DOT_PRODUCT): {
        (32, 128): "cortex-a55 cortex-a65 cortex-a320 cortex-a510 cortex-a520 neoverse-e1 c1-nano",
        (64, 256): "cortex-a75 cortex-a76ae cortex-a78ae",
        (64, 512): "cortex-a76 cortex-a77 cortex-a78 cortex-a78c cortex-a710 cortex-a715 "
        "cortex-a720 cortex-a725 c1-pro tsv110",
        (64, 1024): "neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-512tvb "
        "grace cobalt-100 cortex-x1 cortex-x1c cortex-x2 cortex-x3",
        (64, 2048): "neoverse-v3 neoverse-v3ae cortex-x4 cortex-x925 gb10 c1-premium c1-ultra "
        "ampere1 ampere1a ampere1b oryon-1",
        (128, 2048): "apple-m1 apple-m2 apple-m3 apple-m4 apple-m5",
    },
}


def _all() -> Iterator[Processor]:
    for isa in (V4, V3, V2, ARM, *(isa.name for isa in MICROCONTROLLERS)):
        yield Processor(isa, isa)
    yield Processor(f"{ARM}+{DOT_PRODUCT}", ARM, (DOT_PRODUCT,))
    for (isa, extension), by_caches in _CORES.items():
        for (l1, l2), names in by_caches.items():
            extensions = (extension,) if extension else ()
            yield from (Processor(n, isa, extensions, l1 << 10, l2 << 10) for n in names.split())


PROCESSORS: Mapping[str, Processor] = {processor.name: processor for processor in _all()}
