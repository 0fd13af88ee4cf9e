"""Memory that stands in for weights while a kernel is timed."""

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.graph.tensor import Array

HEADROOM = 1.5  # so that slightly larger weights do not allocate it all again
FILLING = 2.0**-10


class RotatingWeights:
    """Stand-in weights, so that none need to be packed or copied.

    What weights hold makes no difference to the time. FILLING switches off Winograd's guard, which
    is the one part of a kernel whose time depends on the data.
    """

    def __init__(self) -> None:
        self._floats: Array = np.empty(0, np.float32)
        self._cursor = 0

    def start(self, count: int) -> int:
        """The address of at least `count` bytes, good until a larger count is asked for."""
        if self._floats.nbytes < count + 64:
            self._floats = np.empty(0, np.float32)
            self._floats = np.full(int(count * HEADROOM) // 4 + 32, FILLING, np.float32)
        return aligned(self._floats.ctypes.data)

    def next_address(self, count: int, cycle: int) -> int:
        """Goes round `cycle` bytes, so that a stretch has left the caches when it is used again."""
        offset = self._cursor if self._cursor + count <= cycle else 0
        self._cursor = offset + aligned(count)
        return self.start(max(count, cycle)) + offset
