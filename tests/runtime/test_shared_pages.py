"""Processes that load one library share its pages."""

import fcntl
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tilewright
from support import processes
from support.nets import Net
from tilewright.runtime import loader

WEIGHT_KIB = 4096
SERVE = """
import sys, numpy as np, tilewright
model = tilewright.load(sys.argv[1])
for line in sys.stdin:
    print(model.run({"x0": np.ones((1, 1024), np.float32)})["y"].max(), flush=True)
"""


@pytest.fixture(scope="module")
def two_libraries(tmp_path_factory):
    """Two of the same size, which give 1024 and 2048 for ones."""
    folder = tmp_path_factory.mktemp("libraries")
    for weight in (1, 2):
        n = Net()
        n.returning(n.MatMul(n.input(1, 1024), np.full((1024, 1024), weight, "f4"), output="y"))
        tilewright.compile(n.save(folder / "m.onnx"), folder / f"{weight}.so")
    return folder / "1.so", folder / "2.so"


@pytest.fixture
def path(two_libraries, tmp_path):
    return shutil.copy(two_libraries[0], tmp_path / "served.so")


@pytest.fixture
def serve(path):
    """A function that starts a process which loads the library."""

    def start():
        server = processes.start_python("-c", SERVE, path, stdin=subprocess.PIPE)
        return stack.enter_context(server)

    with ExitStack() as stack:
        yield start


def answer(server):
    print(file=server.stdin, flush=True)
    return float(server.stdout.readline())


def library_kib(server, field):
    """The sum of one field of smaps over the mappings of the library."""
    total, inside = 0, False
    for line in Path(f"/proc/{server.pid}/smaps").read_text().splitlines():
        name, value, *_ = line.split()
        inside = inside if name.endswith(":") else "memfd:tilewright" in line
        total += int(value) if inside and name == f"{field}:" else 0
    return total


def test_workers_share_one_copy_that_outlives_the_first_and_any_change(path, serve, two_libraries):
    first, second = serve(), serve()  # at the same time
    assert [answer(first), answer(second)] == [1024, 1024]
    first.communicate()
    third = serve()
    assert answer(third) == 1024
    for server in (second, third):
        assert library_kib(server, "Rss") >= WEIGHT_KIB
        assert library_kib(server, "Pss") < 0.6 * WEIGHT_KIB

    shutil.copyfile(two_libraries[1], path)  # in place, as `cp` does
    later = serve()
    assert [answer(second), answer(later)] == [1024, 2048]
    assert library_kib(later, "Pss") >= WEIGHT_KIB


def test_closing_frees_the_copy(path):
    before = set(Path("/proc/self/fd").iterdir())
    tilewright.load(path).close()
    assert set(Path("/proc/self/fd").iterdir()) <= before
    with path.open("rb") as file:
        assert loader._announced_paths(file) == []


def test_a_copy_that_could_still_change_is_not_taken(path):
    with path.open("rb") as file, os.fdopen(os.memfd_create(loader.COPY_NAME), "wb") as unsealed:
        shutil.copyfileobj(file, unsealed)
        unsealed.flush()
        loader._announce(file, unsealed)
        with path.open("rb") as again:
            assert len(loader._announced_paths(again)) == 1
            assert loader._existing_copy(again) is None


def test_another_programs_locks_do_not_stop_a_load(path, monkeypatch):
    monkeypatch.setattr(loader, "MOST_WAIT_SECONDS", 0.01)
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        fcntl.lockf(file, fcntl.LOCK_EX)
        with tilewright.load(path) as model:
            assert model.run({"x0": np.ones((1, 1024), np.float32)})["y"].max() == 1024
