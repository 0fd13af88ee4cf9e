"""Links a model into a static library for Cortex-M, and computes its memory footprint."""

import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import llvmlite.binding as llvm

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.archive import Member, archive, member_names
from tilewright.codegen.link.arena_state import CONTEXT_BYTES, ArenaState
from tilewright.codegen.link.library import weight_bytes
from tilewright.codegen.link.program import INDEX_ARGUMENT, Jump, Place, Program
from tilewright.codegen.llvm.cortex_m import attributes_of
from tilewright.codegen.llvm.emit import prepared
from tilewright.codegen.targets.isa import CortexM
from tilewright.errors import InputError
from tilewright.graph.tensor import TensorType

MOST_BYTES = 256 << 20  # of flash or of RAM; far more than any has, and safe for 32-bit indices
_UNKNOWN = "The status is not one of this library's."
_STATUS_TEXTS = (
    "Success.",
    "A pointer is NULL, or the options are not valid. Give their size, and an aligned arena.",
    _UNKNOWN,
    "The arena is too small. Give it the ARENA_BYTES of the header that came with the library.",
    "The context is already running. Give each task or interrupt its own.",
    "An index lies outside the tensor that it picks from. Check the values of the inputs.",
    *(_UNKNOWN,) * 6,
    "A loop did not end within its limit. Check the inputs, or compile with a higher --loop-limit.",
    _UNKNOWN,
    "The inputs lead to a branch that is meant for other shapes. Check their values.",
)


@dataclass(frozen=True)
class Footprint:
    """What a library for a microcontroller needs, in bytes."""

    flash: int  # for its code and its weights
    ram: int  # the sum of the arena, the buffers and the stack
    arena: int
    buffers: int  # the caller's inputs and outputs
    stack: int  # without that of the C library's functions
    state: int = 0  # the part of the arena that lasts from call to call, if the model has state


def static_library(program: Program, name: str) -> tuple[bytes, Footprint]:
    isa, granule, state = program.target.isa, program.target.granule, ArenaState.of(program)
    assert isinstance(isa, CortexM)
    program = state.program
    codes = [call.code for call in program.calls]
    shared = CONTEXT_BYTES + program.arena_bytes
    local = shared + aligned(max(code.shared_bytes for code in codes), granule)
    arena = local + aligned(max(code.local_bytes for code in codes), granule)
    buffers = sum(x.nbytes for x in (*program.inputs.values(), *program.outputs.values()))
    _require_room(isa, RAM=arena + buffers, flash=sum(x.nbytes for x in program.weights))

    kernels = dict(pair for code in codes for pair in code.objects)
    declarations = (f"declare hidden void @{symbol}(ptr, ptr, ptr)" for symbol in kernels)
    text = _template("model.ll.in").substitute(
        name=name,
        triple=isa.triple,
        attributes=attributes_of(isa),
        definitions="\n".join([*declarations, *_descriptions(program, name)]),
        calls="\n".join(f"  {line}" for line in _calls(program, name)),
        inputs=len(program.inputs),
        outputs=len(program.outputs),
        arguments=max(len(call.arguments) for call in program.calls),
        statuses=len(_STATUS_TEXTS),
        can_fault="true" if program.fault else "false",
        fault=CONTEXT_BYTES + program.fault.offset if program.fault else 0,
        granule=granule,
        shared=shared,
        local=local,
        arena_bytes=arena,
        **_state_parts(state, name),
    )
    with prepared(text, isa, kernels.items()) as (machine, module):
        # Emitting changes a module, so the frames are read from a copy of the same one.
        with module.clone() as copy:
            stack = _stack_bytes(machine.emit_assembly(copy), f"{name}_run")
        code = Member("model.o", _object(machine, module), re.findall(r"define \w+ @(\w+)", text))
    members = [code, _weights(program, name, isa)]
    flash = sum(_flash_bytes(member.content) for member in members)
    ram, kept = arena + buffers + stack, state.kept_bytes if state.state_bytes else 0
    return archive(members), Footprint(flash, ram, arena, buffers, stack, kept)


def is_static_library(content: bytes) -> bool:
    """Whether an archive is one that `static_library` made, with no member added."""
    return member_names(content) == ["model.o", "weights.o"] and b"_interface_version\0" in content


def _template(name: str) -> string.Template:
    folder = resources.files("tilewright.codegen.link")
    return string.Template(folder.joinpath(name).read_text("utf-8"))


def _state_parts(state: ArenaState, name: str) -> dict[str, str]:
    """The LLVM IR that clears the state, and that takes over the next one after a good run."""
    parts = dict.fromkeys(("reset", "first_reset", "commit"), "")
    if state.state_bytes:
        sizes = {"state": CONTEXT_BYTES, "state_bytes": state.state_bytes}
        parts["reset"] = _template("reset.ll.in").substitute(name=name, **sizes)
        parts["first_reset"] = f"  call i32 @{name}_reset(ptr %arena)"
    if state.spare_bytes:
        parts["commit"] = f"""\
  %succeeded = icmp eq i32 %status, 0
  %count = select i1 %succeeded, i32 {state.spare_bytes}, i32 0
  %state = getelementptr i8, ptr %context, i32 {CONTEXT_BYTES}
  %spare = getelementptr i8, ptr %state, i32 {state.state_bytes}
  call void @llvm.memcpy.p0.p0.i32(ptr align 4 %state, ptr align 4 %spare, i32 %count, i1 true)"""
    return parts


def _require_room(isa: CortexM, **needs: int) -> None:
    for what, count in needs.items():
        if count > MOST_BYTES:
            raise InputError(
                f"The model needs {count >> 20:,} MiB of {what}, and no {isa.core} has that much. "
                "Use a smaller model or input, or a target that runs Linux."
            )


def _calls(program: Program, name: str) -> Iterator[str]:
    def address(value: str, place: Place) -> Iterator[str]:
        start, offset = f"@{name}_weights", place.offset
        if place.space == "arena":
            start, offset = "%context", CONTEXT_BYTES + offset
        elif place.space != "weights":
            yield f"{value}.entry = getelementptr ptr, ptr %{place.space}s, i32 {place.index}"
            yield f"{(start := f'{value}.start')} = load ptr, ptr {value}.entry"
        yield f"{value} = getelementptr i8, ptr {start}, i32 {offset}"

    targets = {call.jump.target for call in program.calls if call.jump}
    for number, call in enumerate(program.calls):
        for position, place in enumerate(call.arguments):
            yield from address(value := f"%call{number}.{position}", place)
            yield f"{value}.slot = getelementptr ptr, ptr %arguments, i32 {position}"
            yield f"store ptr {value}, ptr {value}.slot"
        yield f"call void @{call.code.launches[0].symbol}(ptr %arguments, ptr %shared, ptr %local)"
        if call.jump or number + 1 in targets:
            yield from _going_on(number, call.jump)


def _going_on(number: int, jump: Jump | None) -> Iterator[str]:
    """Ends the basic block of a call, and starts that of the next."""
    own, following = f"%call{number}", f"%at{number + 1}"
    if jump:
        yield f"{own}.index = load i64, ptr {own}.{INDEX_ARGUMENT}, align 4"
        yield f"{own}.taken = icmp {'slt' if jump.target > number else 'sge'} i64 {own}.index, 0"
        yield f"br i1 {own}.taken, label %at{jump.target}, label {following}"
    else:
        yield f"br label {following}"
    yield f"{following[1:]}:"


def _descriptions(program: Program, name: str) -> Iterator[str]:
    """LLVM IR for the tables of tensors and status texts, which only optional functions read."""

    def constant(label: str, value: str, section: str) -> str:
        return f'@{label} = private constant {value}, section ".rodata.{name}_{section}"'

    def tensors(role: str, types: Mapping[str, TensorType]) -> Iterator[str]:
        rows = []
        for at, (tensor, type_) in enumerate(types.items()):
            own, shape = f"{role}{at}", ", ".join(f"i64 {size}" for size in type_.shape)
            yield constant(f"{own}.name", _text(tensor), "tensors")
            yield constant(f"{own}.dtype", _text(type_.dtype), "tensors")
            yield constant(f"{own}.shape", f"[{type_.rank} x i64] [{shape}]", "tensors")
            fields = f"ptr @{own}.name, ptr @{own}.dtype, i32 {type_.rank}, ptr @{own}.shape"
            rows.append(f"%tensor {{ {fields}, i32 {type_.nbytes} }}")
        yield constant(f"{role}.tensors", f"[{len(rows)} x %tensor] [{', '.join(rows)}]", "tensors")

    yield from tensors("input", program.inputs)
    yield from tensors("output", program.outputs)
    texts = (*_STATUS_TEXTS, _UNKNOWN)
    yield from (
        constant(f"status{texts.index(x)}", _text(x), "texts") for x in dict.fromkeys(texts)
    )
    pointers = ", ".join(f"ptr @status{texts.index(text)}" for text in texts)
    yield constant("status.texts", f"[{len(texts)} x ptr] [{pointers}]", "texts")


def _weights(program: Program, name: str, isa: CortexM) -> Member:
    """The object file of the weights.

    They have a section of their own, which a linker script can put in an external flash.
    """
    granule, symbol = program.target.granule, f"{name}_weights"
    content = _bytes(b"".join(weight_bytes(program.weights, granule)))
    definition = f'hidden constant {content}, section ".rodata.{symbol}", align {granule}'
    with prepared(f'target triple = "{isa.triple}"\n@{symbol} = {definition}', isa) as (m, module):
        return Member("weights.o", _object(m, module), [symbol])


def _object(machine: Any, module: Any) -> bytes:
    """Emits an object file, with its `.note.GNU-stack` section renamed.

    Bare-metal toolchains write no such note, and ld warns if only some objects have one.
    """
    before, note, after = bytes(machine.emit_object(module)).rpartition(b".note.GNU-stack\0")
    return before + note.replace(b".note", b".idle") + after  # the section is empty


def _text(text: str) -> str:
    return _bytes(text.encode() + b"\0")


def _bytes(content: bytes) -> str:
    escaped = content.hex("\\")
    return f'[{len(content)} x i8] c"\\{escaped}"'


def _flash_bytes(object_file: bytes) -> int:
    kept = (b".text", b".rodata", b".ARM.exidx")
    sections = llvm.ObjectFileRef.from_data(object_file).sections()
    return sum(aligned(s.size(), 4) for s in sections if (s.name() or b"").startswith(kept))


def _stack_bytes(assembly: str, entry: str) -> int:
    """The peak stack use: the entry's frame plus the largest other frame.

    That is enough because none of the other functions calls another.
    """
    frames = {}
    for symbol, body in re.findall(r"^(\w+):\s*\.fnstart(.*?)\.fnend", assembly, re.M | re.S):
        saved = re.findall(r"\.(v?)save\s+\{(.*)\}", body)
        frames[symbol] = sum((8 if wide else 4) * len(names.split(",")) for wide, names in saved)
        frames[symbol] += sum(map(int, re.findall(r"\.pad\s+#(\d+)", body)))
    return frames.pop(entry) + max(frames.values())
