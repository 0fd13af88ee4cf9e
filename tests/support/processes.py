"""Real processes, for what cannot be tested inside one."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_TESTS = Path(__file__).parents[1]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(map(str, [_TESTS, _TESTS.parent / "src"])),
}


def start_python(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    # A shell's background job ignores Ctrl-C, and would pass that on. A handler is not inherited.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            [sys.executable, *map(str, words)], env=ENVIRONMENT, text=True, **options
        )
    finally:
        signal.signal(signal.SIGINT, before)


def python(*words):
    """What a Python program prints. It must succeed."""
    process = start_python(*words)
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.02)


def status(pid):
    """The fields of /proc/PID/stat that follow the name, or None once the process is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields


def children(pid):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    return [child for child in pids if (fields := status(child)) and int(fields[1]) == pid]


def cpu_ticks(pid):
    fields = status(pid)
    return int(fields[11]) + int(fields[12]) if fields else 0
