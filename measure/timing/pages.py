"""Memory to time kernels in, with the pages that a library's memory has (codegen/c/pages.h)."""

import itertools
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.linker import HUGE_PAGE
from tilewright.graph.tensor import Array

LEAST_FOR_HUGE_PAGES = HUGE_PAGE // 4
MADV_HUGEPAGE = 14  # which a Python built for old systems lacks


def allocate(count: int) -> Array:
    """At least `count` bytes of zeros, which start a page. All but a few are in huge pages."""
    page = HUGE_PAGE if count >= LEAST_FOR_HUGE_PAGES else mmap.PAGESIZE
    size = aligned(count, page)
    try:
        mapping = mmap.mmap(-1, size + page, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes: {error.strerror}.") from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % page
    if page == HUGE_PAGE:
        with suppress(OSError):  # the system has none
            mapping.madvise(MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


class TimingArena:
    """Buffers that lie side by side, as in a library's arena. Its pages are used again."""

    def __init__(self) -> None:
        self._memory = allocate(0)

    def holding(self, contents: Sequence[Array | int]) -> list[int]:
        """The addresses of a copy of each array, or of so many zero bytes, until the next call."""
        sizes = [x if isinstance(x, int) else x.nbytes for x in contents]
        *offsets, total = itertools.accumulate(map(aligned, sizes), initial=0)
        if self._memory.size < total:
            self._memory = allocate(total)
        self._memory[:total] = 0  # what earlier kernels left may be denormal, and so slow
        for x, offset in zip(contents, offsets, strict=True):
            if not isinstance(x, int):
                self._memory[offset : offset + x.nbytes].view(x.dtype).reshape(x.shape)[...] = x
        return [self._memory.ctypes.data + offset for offset in offsets]
