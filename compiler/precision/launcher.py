"""Loads and runs single kernels in this process."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.jit import Harness, LaunchList, LoadedKernel, link_harness
from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.graph.tensor import Array

SAMPLED_BYTES = 256  # of a constant, by which those that may be equal are found


class Launcher:
    """The kernels, constants, scratch and threads that the variants of a library share."""

    def __init__(self, target: Target, stack: ExitStack) -> None:
        self.target, self._stack = target, stack
        self._threads = min(target.threads, usable_cores())
        self._scratch = zeroed_memory(0)
        self._kernels: dict[str, LoadedKernel] = {}
        self._constants: dict[object, Array] = {}
        self._similar: dict[object, list[Array]] = defaultdict(list)

    def bound(self, built: Built, arguments: Iterable[Array]) -> Callable[[], None]:
        """A function that runs a kernel on these arguments, which must stay alive."""
        code = built.code
        if code.hash not in self._kernels:
            loaded = closing(LoadedKernel(code, self.target))
            self._kernels[code.hash] = self._stack.enter_context(loaded)
        addresses = [array.ctypes.data for array in arguments]
        launches = LaunchList([(self._kernels[code.hash], addresses)], (0, 0, 0))
        shared, local = aligned(code.shared_bytes), aligned(code.local_bytes)
        if self._scratch.nbytes < shared + self._threads * local:
            self._scratch = zeroed_memory(shared + self._threads * local)

        def run() -> None:
            start = self._scratch.ctypes.data  # a later kernel may have needed a larger one
            launches.scratch = (start, start + shared, local)
            self._harness.run(launches)

        return run

    def constant(self, identity: object, make: Callable[[], Array]) -> Array:
        """The aligned bytes of a constant. It is made once, and equal ones are stored once."""
        if identity not in self._constants:
            array = make()
            copy = zeroed_memory(array.nbytes)
            copy[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            similar = self._similar[
                copy.nbytes, copy[:: copy.nbytes // SAMPLED_BYTES | 1].tobytes()
            ]
            equal = next((other for other in similar if np.array_equal(other, copy)), None)
            if equal is None:
                similar.append(equal := copy)
            self._constants[identity] = equal
        return self._constants[identity]

    @functools.cached_property
    def _harness(self) -> Harness:
        harness = Harness(link_harness(), self._threads)
        self._stack.callback(harness.close)
        return harness


def zeroed_memory(size: int) -> Array:
    """At least `size` bytes, from an address at which any tensor may start."""
    raw = np.zeros(aligned(size) + 128, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: aligned(size) + 64]
