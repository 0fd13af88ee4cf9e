"""The engine, which is the part of a library that runs its kernels, and the engine for a CPU."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.linker import c_files
from tilewright.codegen.link.program import Program


@dataclass(frozen=True)
class Engine:
    """The C code that runs a library's kernels on one kind of target."""

    template: str  # in c/
    plan: Sequence[str]  # the lines of C that it works from
    files: Mapping[str, bytes]  # to link with it


def macros(**values: object) -> list[str]:
    return [f"#define TW_{key} {value}" for key, value in values.items()]


def table(declaration: str, rows: Iterable[Iterable[object]]) -> list[str]:
    lines = (f"{{{', '.join(map(str, row))}}}," for row in rows)
    return [f"static const {declaration}[] = {{", *lines, "};"]


def cpu_engine(program: Program) -> Engine:
    objects = {f"{name}.o": code for call in program.calls for name, code in call.code.objects}
    files = c_files("cores.h", "pages.h", "pool.c", "pool.h") | objects
    return Engine("on_cpu.h.in", list(_plan(program)), files)


def _plan(program: Program) -> Iterator[str]:
    places = [place for call in program.calls for place in call.arguments]
    codes = [call.code for call in program.calls]
    yield from macros(
        THREADS=program.target.threads,
        ARGUMENTS=len(places),
        STAGES=sum(len(code.launches) for code in codes),
        WEIGHT_BYTES=f"((size_t){sum(aligned(array.nbytes) for array in program.weights)})",
        ARENA_BYTES=f"((size_t){aligned(program.arena_bytes)})",
        SHARED_BYTES=f"((size_t){aligned(max(code.shared_bytes for code in codes))})",
        LOCAL_BYTES=f"((size_t){aligned(max(code.local_bytes for code in codes))})",
    )
    rows = ((f"TW_{place.space.upper()}", place.index, place.offset) for place in places)
    yield from table("tw_place tw_places", rows)

    symbols = dict.fromkeys(launch.symbol for code in codes for launch in code.launches)
    yield from (f"extern tw_function {symbol};" for symbol in symbols)
    stages, first = [], 0
    for call in program.calls:
        stages += [(own.symbol, own.items, own.threads, first) for own in call.code.launches]
        first += len(call.arguments)
    yield from table("tw_stage tw_stages", stages)
