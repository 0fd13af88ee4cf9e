"""Times a kernel with its weights out of the caches, as they are inside a large model."""

from dataclasses import dataclass

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.graph.tensor import Array
from tilewright.measure.timing.pages import allocate

HEADROOM = 1.5  # so that slightly larger weights do not allocate it all again
FILLING = 2.0**-10


@dataclass(frozen=True)
class CacheState:
    """The bytes of other layers' weights that cross the caches between two runs of a layer."""

    eviction_bytes: int = 0

    @staticmethod
    def parse(text: str) -> "CacheState":
        count = str(text).removeprefix("weights:")
        return CacheState(int(count) if count.isdecimal() else 0)

    def __str__(self) -> str:
        return f"weights:{self.eviction_bytes}" if self.eviction_bytes else "warm"


class RotatingWeights:
    """A buffer of dummy weights that timed runs cycle through, to keep the cache cold.

    No real weights need to be packed or copied, since their values do not affect the time. The one
    exception is Winograd's guard, which the value FILLING switches off.
    """

    def __init__(self) -> None:
        self._floats: Array = np.empty(0, np.float32)
        self._cursor = 0

    def start(self, count: int) -> int:
        """The address of at least `count` bytes, valid until a larger count is asked for."""
        if self._floats.nbytes < count:
            self._floats = np.empty(0, np.float32)
            self._floats = allocate(int(count * HEADROOM)).view(np.float32)
            self._floats.fill(FILLING)
        return int(self._floats.ctypes.data)

    def next_address(self, count: int, cycle: int) -> int:
        """The address of the next `count` bytes in a ring of `cycle` bytes.

        By the time a part of the ring is used again, it has left the caches.
        """
        offset = self._cursor if self._cursor + count <= cycle else 0
        self._cursor = offset + aligned(count)
        return self.start(max(count, cycle)) + offset
