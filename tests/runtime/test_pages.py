"""Where a library's weights and working memory lie, and the memory that workers time kernels in."""

import ctypes
import platform
import re
from pathlib import Path

import numpy as np
import pytest

import tilewright
from support.nets import Net, assert_same
from tilewright.codegen.link.linker import HUGE_PAGE, c_files, find_compiler, linked
from tilewright.measure.timing.pages import LEAST_FOR_HUGE_PAGES, TimingArena, allocate
from tilewright.runtime.loader import load_copy


def mappings():
    """The start, size and remaining description of each of this process's mappings."""
    text = Path("/proc/self/smaps").read_text()
    found = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) (.*?VmFlags:.*?)$", text, re.M | re.S)
    return {(int(start, 16), int(end, 16) - int(start, 16), rest) for start, end, rest in found}


def advised(address):
    """The start and size of the mapping around an address, if it has asked for huge pages."""
    ((start, size, rest),) = (m for m in mappings() if m[0] <= address < m[0] + m[1])
    return (start, size) if " hg" in rest.rpartition("VmFlags:")[2] else None


needs_huge_pages = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)


@pytest.fixture(scope="module")
def allocate_in_c():
    source = """#define _GNU_SOURCE
        #include "pages.h"
        __attribute__((visibility("default")))
        char *allocate(size_t bytes) { return tw_allocate(bytes).start; }"""
    files = c_files("pages.h") | {"a.c": source.encode()}
    with linked(find_compiler(), files) as library, library.open("rb") as file:
        function = load_copy(file).allocate
    function.argtypes, function.restype = [ctypes.c_size_t], ctypes.c_void_p
    return function


@needs_huge_pages
@pytest.mark.parametrize(
    ("count", "pages"),
    [(1, 0), (LEAST_FOR_HUGE_PAGES - 1, 0), (LEAST_FOR_HUGE_PAGES, 1), (HUGE_PAGE + 1, 2)],
)
def test_libraries_and_workers_take_the_same_pages(count, pages, allocate_in_c):
    in_worker = allocate(count)
    for address in (allocate_in_c(count), in_worker.ctypes.data):
        assert advised(address) == ((address, pages * HUGE_PAGE) if pages else None)
        assert address % (HUGE_PAGE if pages else 64) == 0


def test_too_much_memory_is_refused(allocate_in_c):
    assert allocate_in_c(1 << 60) is None
    with pytest.raises(MemoryError):
        allocate(1 << 60)


@needs_huge_pages
@pytest.mark.skipif(
    [int(n) for n in platform.libc_ver()[1].split(".")[:2]] < [2, 35], reason="an old loader"
)
def test_large_weights_stay_in_the_file_and_line_up_with_huge_pages(tmp_path):
    n = Net()
    n.returning(n.MatMul(n.input(1, 1024), n.weights(1024, 1536)))
    library = tilewright.compile(n.save(tmp_path / "m.onnx"), tmp_path / "m.so").library
    assert library.stat().st_size < 1.02 * 1024 * 1536 * 4
    before = {start for start, *_ in mappings()}
    with tilewright.load(library) as model:
        assert_same(list(model.run(n.feeds).values()), n.expected())
        new = [m for m in mappings() if m[0] not in before and "memfd:tilewright" in m[2]]
        ((start, size, rest),) = (m for m in new if advised(m[0]))
    assert size == 2 * HUGE_PAGE
    assert start % HUGE_PAGE == int(rest.split()[1], 16) % HUGE_PAGE == 0  # its offset in the file


def test_the_timing_arena_holds_copies_side_by_side():
    values = np.arange(6, dtype=np.int32).reshape(2, 3).T
    arena = TimingArena()
    scratch, copy, last = arena.holding([100, values, HUGE_PAGE])
    assert (copy - scratch, last - copy) == (128, 64)
    assert ctypes.string_at(copy, values.nbytes) == values.tobytes()
    assert arena.holding([1]) == [scratch]
