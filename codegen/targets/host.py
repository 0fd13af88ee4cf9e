"""Describes the host's CPU by its kind, with nothing that identifies the individual computer."""

import ctypes
import hashlib
import json
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.codegen.targets.cpu_features import (
    ARM_FEATURES,
    HWCAP,
    UNNAMED_FEATURES,
    X86_FEATURES,
)
from tilewright.errors import InputError

AT_HWCAP = 16
ANY_MODEL = "any"  # the model of a typical machine that stands in for a real one


@dataclass(frozen=True)
class Machine:
    """A kind of CPU: its model, core design, features and cache sizes."""

    model: str
    core: str  # LLVM's name for the design, since virtual machines often hide the model number
    features: tuple[str, ...]
    l1: int  # data cache sizes in bytes
    l2: int
    l3: int
    # Not a part of its name or its description, so None for a machine that a log describes.
    unnamed_features: tuple[str, ...] | None = field(default=None, compare=False, kw_only=True)

    @property
    def description(self) -> str:
        fields = {name: x for name, x in asdict(self).items() if name != "unnamed_features"}
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))

    @property
    def name(self) -> str:
        return f"{self.core}-{hashlib.sha256(self.description.encode()).hexdigest()[:8]}"

    @staticmethod
    def parse(description: str) -> "Machine":
        fields = json.loads(description)
        caches = (int(fields[level]) for level in ("l1", "l2", "l3"))
        return Machine(fields["model"], fields["core"], tuple(fields["features"]), *caches)


def this_machine() -> Machine:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise InputError(
            f"Tilewright runs on x86-64 and AArch64 Linux, and this is {platform.machine()} "
            f"{platform.system()}. Use such a machine or container."
        )
    caches = _caches()
    return Machine(
        model=_model(),
        core=llvm.get_host_cpu_name(),
        features=_features(),
        # Some sandboxes hide the caches. These sizes are small enough for any recent core.
        l1=caches.get(1, 32 << 10),
        l2=caches.get(2, 512 << 10),
        l3=caches.get(3, 8 << 20),
        unnamed_features=_x86_features(UNNAMED_FEATURES),
    )


def require_hardware() -> None:
    """Raises InputError if this process runs under an emulator, where timings mean nothing."""
    if name := _emulator():
        raise InputError(
            f"This process runs under the emulator {name}, whose times say nothing about a CPU. "
            "Tune on real hardware, or make that a worker and pass --cluster."
        )


def _emulator() -> str | None:
    """The name of the emulator that this process appears to run under, or None."""
    with suppress(OSError):
        # An emulator of one process answers for the first link, and leaves the second to Linux.
        seen, real = (Path(f"/proc/{own}/exe").readlink() for own in ("self", "thread-self"))
        found = re.search(r"qemu[\w-]*|valgrind|rosetta|box64|fex", str(real).lower())
        if seen != real and found:
            return found[0]
    return next((name for name in ("QEMU TCG", "VirtualApple") if name in _model()), None)


def _model() -> str:
    """The CPU's model name.

    Arm reports no names, so there it is made of the implementer and part numbers of each kind of
    core.
    """
    text = Path("/proc/cpuinfo").read_text()
    if parts := re.findall(r"^CPU implementer\s*: (\S+).*?^CPU part\s*: (\S+)", text, re.M | re.S):
        return "Arm " + " + ".join(f"{maker}/{part}" for maker, part in sorted(set(parts)))
    model = re.search(r"^model name\s*: (.*)", text, re.MULTILINE)
    return model[1].strip() if model else "unknown"


def _features() -> tuple[str, ...]:
    if platform.machine() == "aarch64":
        bits = ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP))
        return tuple(name for name, own in ARM_FEATURES.items() if bits & own[HWCAP])
    return _x86_features(X86_FEATURES)


def _x86_features(names: Iterable[str]) -> tuple[str, ...]:
    present = llvm.get_host_cpu_features() if platform.machine() == "x86_64" else {}
    return tuple(name for name in names if present.get(name))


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
