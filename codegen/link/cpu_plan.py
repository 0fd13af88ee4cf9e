"""The engine, which is the part of a library that runs its kernels, and the engine for a CPU."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.c_text import braced, macros, table
from tilewright.codegen.link.interface import Interface
from tilewright.codegen.link.linker import c_files
from tilewright.codegen.link.program import Call, Program, stage_jumps
from tilewright.codegen.llvm.emit import MachineCode

Row = tuple[object, ...]


@dataclass(frozen=True)
class Engine:
    """The C code that runs a library's kernels on one kind of target."""

    template: str  # in c/
    plan: Sequence[str]  # the lines of C that it works from
    files: Mapping[str, bytes]  # to link with it


def cpu_engine(interface: Interface) -> Engine:
    """The engine for all variants, which take turns in one arena and on one thread pool."""
    objects = {f"{name}.o": own for code in _codes(interface) for name, own in code.objects}
    files = c_files("cores.h", "pages.h", "pool.c", "pool.h") | objects
    return Engine("on_cpu.h.in", list(_plan(interface)), files)


def _plan(interface: Interface) -> Iterator[str]:
    programs = interface.programs
    places: list[Row] = []
    stages: list[Row] = []
    restores: list[Row] = []
    kernel_lists: list[Row] = []
    for program in programs:
        tables = (places, stages, restores)
        firsts = [len(rows) for rows in tables]
        for calls, rows in ((program.calls, stages), (program.restores, restores)):
            rows += _stages(calls, len(places))
            places += _places(calls, program, interface)
        spans = [braced((at, len(rows) - at)) for at, rows in zip(firsts, tables, strict=True)]
        flags = (1 + len(program.restores), program.fault.offset) if program.fault else (0, 0)
        kernel_lists.append((*spans, *flags))

    codes = _codes(interface)
    yield from macros(
        THREADS=programs[0].target.threads,
        ARGUMENTS=len(places),
        WEIGHT_BYTES=f"((size_t){sum(aligned(array.nbytes) for array in programs[0].weights)})",
        ARENA_BYTES=f"((size_t){aligned(max(program.arena_bytes for program in programs))})",
        SHARED_BYTES=f"((size_t){aligned(max(code.shared_bytes for code in codes))})",
        LOCAL_BYTES=f"((size_t){aligned(max(code.local_bytes for code in codes))})",
    )
    yield from table("tw_place tw_places", places)
    symbols = dict.fromkeys(launch.symbol for code in codes for launch in code.launches)
    yield from (f"extern tw_function {symbol};" for symbol in symbols)
    yield from table("tw_stage tw_stages", stages)
    yield from table("tw_stage tw_restores", restores)
    yield from table("tw_kernel_list tw_kernel_lists", kernel_lists)


def _codes(interface: Interface) -> list[MachineCode]:
    return [call.code for own in interface.programs for call in (*own.calls, *own.restores)]


def _places(calls: Sequence[Call], program: Program, interface: Interface) -> Iterator[Row]:
    """Each argument's place, with the inputs and outputs numbered as the C runtime passes them."""
    numbers = {
        "input": list(map(interface.kernel_inputs(program).index, program.inputs)),
        "output": list(map(interface.kernel_outputs.index, program.outputs)),
    }
    for place in (place for call in calls for place in call.arguments):
        index = numbers[place.space][place.index] if place.space in numbers else 0
        yield f"TW_{place.space.upper()}", index, place.offset


def _stages(calls: Sequence[Call], first_argument: int) -> Iterator[Row]:
    jumps = iter(stage_jumps(calls))
    for call in calls:
        for launch in call.code.launches:
            yield launch.symbol, launch.items, launch.threads, first_argument, next(jumps)
        first_argument += len(call.arguments)
