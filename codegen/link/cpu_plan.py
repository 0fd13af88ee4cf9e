"""The engine, which is the part of a library that runs its kernels, and the engine for a CPU."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.c_text import macros, table
from tilewright.codegen.link.interface import Interface
from tilewright.codegen.link.linker import c_files
from tilewright.codegen.link.program import Program

Row = tuple[object, ...]


@dataclass(frozen=True)
class Engine:
    """The C code that runs a library's kernels on one kind of target."""

    template: str  # in c/
    plan: Sequence[str]  # the lines of C that it works from
    files: Mapping[str, bytes]  # to link with it


def cpu_engine(interface: Interface) -> Engine:
    """The engine for all variants, which take turns in one arena and on one thread pool."""
    calls = [call for program in interface.programs for call in program.calls]
    objects = {f"{name}.o": code for call in calls for name, code in call.code.objects}
    files = c_files("cores.h", "pages.h", "pool.c", "pool.h") | objects
    return Engine("on_cpu.h.in", list(_plan(interface)), files)


def _plan(interface: Interface) -> Iterator[str]:
    programs = interface.programs
    places: list[Row] = []
    stages: list[Row] = []
    kernel_lists: list[Row] = []
    for program in programs:
        own_places = list(_places(program, interface))
        own_stages = list(_stages(program, len(places)))
        fault = (1, program.fault.offset) if program.fault else (0, 0)
        kernel_lists.append((len(places), len(own_places), len(stages), len(own_stages), *fault))
        places += own_places
        stages += own_stages

    codes = [call.code for program in programs for call in program.calls]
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
    yield from table("tw_kernel_list tw_kernel_lists", kernel_lists)


def _places(program: Program, interface: Interface) -> Iterator[Row]:
    """Each argument's place, with the inputs and outputs numbered as the C runtime passes them."""
    numbers = {
        "input": list(map(interface.kernel_inputs(program).index, program.inputs)),
        "output": list(map(interface.kernel_outputs.index, program.outputs)),
    }
    for place in (place for call in program.calls for place in call.arguments):
        index = numbers[place.space][place.index] if place.space in numbers else 0
        yield f"TW_{place.space.upper()}", index, place.offset


def _stages(program: Program, first_argument: int) -> Iterator[Row]:
    for call in program.calls:
        for launch in call.code.launches:
            yield launch.symbol, launch.items, launch.threads, first_argument
        first_argument += len(call.arguments)
