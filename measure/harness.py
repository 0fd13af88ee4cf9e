"""Runs a kernel's object file on the same thread pool that a compiled library has."""

import ctypes
import io
from collections.abc import Sequence

import llvmlite.binding as llvm

from tilewright.codegen.linker import c_source, find_compiler, linked
from tilewright.codegen.machine_code import MachineCode, target_machine
from tilewright.codegen.target import Target
from tilewright.runtime.loader import load_copy


def link_harness() -> bytes:
    with linked(find_compiler(), {"bench.c": c_source("bench.c").encode()}) as library:
        return library.read_bytes()


class _Stage(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("items", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("first_argument", ctypes.c_int32),
    )


class LoadedKernel:
    """Its code is freed with it."""

    def __init__(self, code: MachineCode, target: Target) -> None:
        self._context = llvm.create_context()
        empty = llvm.parse_assembly("", self._context)
        self._engine = llvm.create_mcjit_compiler(empty, target_machine(target.isa))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        self._engine.finalize_object()
        stages = [
            _Stage(self._engine.get_function_address(launch.symbol), launch.items, launch.threads)
            for launch in code.launches
        ]
        self.stages = (_Stage * len(stages))(*stages)

    def close(self) -> None:
        self._engine.close()
        self._context.close()


class Harness:
    def __init__(self, library: bytes, threads: int) -> None:
        self._library = load_copy(io.BytesIO(library))
        pointer = ctypes.c_void_p
        self._library.tw_bench_create.restype = pointer
        self._pool = pointer(self._library.tw_bench_create(threads))
        self._run = self._library.tw_bench_run
        self._run.restype = ctypes.c_double
        self._run.argtypes = (pointer, pointer, ctypes.c_int, *[pointer] * 3, ctypes.c_size_t)

    def run(
        self, kernel: LoadedKernel, arguments: Sequence[int], shared: int, local: int, stride: int
    ) -> float:
        """Takes addresses, and returns the seconds that the kernel took."""
        table = (ctypes.c_void_p * len(arguments))(*arguments)
        stages = kernel.stages
        return float(self._run(self._pool, stages, len(stages), table, shared, local, stride))

    def rest(self) -> None:
        self._library.tw_bench_rest(self._pool)
