"""What kind of computer this is, without saying which one."""

import hashlib
import json
import os
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.errors import InputError

# Only features that bear on kernels, so that a microcode update does not rename a machine.
FEATURES = (
    *("ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "bmi", "bmi2", "avxvnni"),
    *("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512vnni"),
)


@dataclass(frozen=True)
class Machine:
    model: str
    core: str  # LLVM's name for the design, since virtual machines often hide the model number
    features: tuple[str, ...]
    l1: int  # data cache sizes in bytes
    l2: int
    l3: int

    @property
    def description(self) -> str:
        return json.dumps(asdict(self), sort_keys=True, separators=(",", ":"))

    @property
    def name(self) -> str:
        return f"{self.core}-{hashlib.sha256(self.description.encode()).hexdigest()[:8]}"

    @staticmethod
    def parse(description: str) -> "Machine":
        fields = json.loads(description)
        caches = (int(fields[level]) for level in ("l1", "l2", "l3"))
        return Machine(fields["model"], fields["core"], tuple(fields["features"]), *caches)


def this_machine() -> Machine:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise InputError(
            f"Tilewright runs on x86-64 Linux, and this is {platform.machine()} "
            f"{platform.system()}. Use an x86-64 Linux machine or container."
        )
    present = llvm.get_host_cpu_features()
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    caches = _caches()
    return Machine(
        model=model[1].strip() if model else "unknown",
        core=llvm.get_host_cpu_name(),
        features=tuple(name for name in FEATURES if present.get(name)),
        # Some sandboxes hide the caches. These sizes are small enough for any recent core.
        l1=caches.get(1, 32 << 10),
        l2=caches.get(2, 512 << 10),
        l3=caches.get(3, 8 << 20),
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _caches() -> dict[int, int]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = ((cache / f).read_text().strip() for f in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes
