"""Measures what this machine can do at best: its arithmetic peak and its memory bandwidth."""

import ctypes
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.link.jit import LoadedKernel
from tilewright.codegen.llvm.emit import generate
from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.target import Target
from tilewright.graph.tensor import Array

CHAINS = 12  # independent sums: enough to fill the FMA units, and few enough for 16 registers
STEPS = 3_000_000
STREAMS = 4  # read side by side, which keeps more cache misses in flight than one does
STAGGER = 1296  # floats; streams that are a power of two apart compete for the same banks
LEAST_BYTES = 512 << 20  # in a shorter run, starting the threads shows
REPEATS = 5


@dataclass(frozen=True)
class Limits:
    """A machine's peak arithmetic rate and memory bandwidth."""

    flops_per_second: float
    bytes_per_second: float


def measure_limits(target: Target) -> Limits:
    lanes, threads = target.lanes, target.threads
    stream = max(8 * target.machine.l3, LEAST_BYTES) // 4 // threads // STREAMS
    floats = STREAMS * (stream // lanes * lanes + STAGGER)
    buffers = [np.ones(floats, np.float32) for _ in range(threads)]
    reading = _best_time(_reading(lanes, floats), target, buffers)
    return Limits(measure_peak(target), 4 * floats * threads / reading)


def measure_peak(target: Target) -> float:
    lanes, threads = target.lanes, min(target.threads, usable_cores())
    buffers = [np.ones(CHAINS * lanes, np.float32) for _ in range(threads)]
    return 2 * lanes * CHAINS * STEPS * threads / _best_time(_arithmetic(lanes), target, buffers)


def _arithmetic(lanes: int) -> ir.Kernel:
    b = KernelBuilder()
    data = b.argument(0, "float32")
    with b.parallel(1):
        sums = [b.variable(b.load(data + i * lanes, lanes)) for i in range(CHAINS)]
        with b.loop(STEPS):
            for total in sums:
                total.set(ir.fma(total.get(), 0.5, 0.5))
        for i, total in enumerate(sums):
            b.store(data + i * lanes, total.get())
    return b.finish()


def _reading(lanes: int, floats: int) -> ir.Kernel:
    b, length = KernelBuilder(), floats // STREAMS
    data = b.argument(0, "float32")
    with b.parallel(1):
        sums = [b.variable(ir.constant(0, ir.Type("float32", lanes))) for _ in range(STREAMS)]
        for at, _ in b.spans(length, lanes):
            for stream, total in enumerate(sums):
                total.set(total.get() + b.load(data + at + stream * length, lanes))
        for i, total in enumerate(sums):
            b.store(data + i * lanes, total.get())
    return b.finish()


def _best_time(kernel: ir.Kernel, target: Target, buffers: Sequence[Array]) -> float:
    """The best time of a kernel that runs on every buffer at once.

    Python's threads run it, one on each buffer, so that no C compiler is needed.
    """
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
    together = threading.Barrier(len(buffers))
    with closing(LoadedKernel(generate(kernel, target.isa), target)) as loaded:
        function = signature(loaded.stages[0].function)

        def run(buffer: Array) -> list[float]:
            times = []
            for _ in range(REPEATS):
                together.wait()
                start = time.perf_counter()
                function(ctypes.byref(ctypes.c_void_p(buffer.ctypes.data)), 0, 1, None, None)
                times.append(time.perf_counter() - start)
            return times

        with ThreadPoolExecutor(len(buffers)) as threads:
            return float(np.max(list(threads.map(run, buffers)), axis=0).min())
