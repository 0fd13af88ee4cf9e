"""What a worker reports about itself, so that it gets only candidates that it can measure."""

import hashlib
import importlib.util
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import llvmlite

from tilewright import version
from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.gpu import Gpu
from tilewright.codegen.targets.gpu_discovery import visible_gpus
from tilewright.codegen.targets.host import Machine, this_machine
from tilewright.codegen.targets.target import Target
from tilewright.errors import InputError

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the same in all containers of a machine
SOURCES = (".py", ".c", ".h", ".in")


@dataclass(frozen=True)
class Identity:
    """A worker's machine and hardware."""

    host: str  # which machine; it is never logged
    cpu: Machine
    cores: int
    gpus: tuple[Gpu, ...]  # those that it can tune for

    def fits(self, target: Target) -> bool:
        if target.gpu:
            return target.gpu in self.gpus
        return target.machine == self.cpu and target.threads <= self.cores


def identify() -> Identity:
    host, gpus = socket.gethostname(), list[Gpu]()
    with suppress(OSError):
        host = BOOT_ID.read_text().strip()
    with suppress(InputError):
        gpus = visible_gpus() if importlib.util.find_spec("pycuda") else []
    return Identity(host, this_machine(), usable_cores(), tuple(gpus))


def release() -> str:
    """The version, and a hash of the code: two checkouts of one version may differ in kernels."""
    root, digest = Path(version.__file__).parent, hashlib.sha256()
    # From each entry, since a search does not follow the links of a checkout.
    files = [file for entry in root.iterdir() for file in (entry, *entry.rglob("*"))]
    for file in sorted(file for file in files if file.suffix in SOURCES):
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return f"{version.VERSION} ({digest.hexdigest()[:8]}) with llvmlite {llvmlite.__version__}"
