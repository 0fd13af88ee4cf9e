"""How many threads this process can keep running. c/cores.h follows the same rules in a library."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The cores that the process may run on, or its CPU quota if that is less."""
    return within_cpu_quota(len(os.sched_getaffinity(0)))


def within_cpu_quota(cores: int, root: Path = Path("/")) -> int:
    """Lowers a count of cores to the quota, rounded down: any more threads would be throttled."""
    for files in _quota_files(root):
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if 0 < quota < cores * period:
                cores = max(1, quota // period)
    return cores


def _quota_files(root: Path) -> Iterator[list[Path]]:
    """The files with the quota and the period, for each control group that holds this process.

    A container may see its own group at the mount point, under a path that does not exist there.
    The walk up from that path ends at the mount point too.
    """
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            group = PurePosixPath(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:  # cgroup v2
                    yield [root / "sys/fs/cgroup" / level / "cpu.max"]
                elif "cpu" in controllers.split(","):
                    folder = root / "sys/fs/cgroup/cpu" / level
                    yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]
