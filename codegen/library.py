"""The files that a compiled model is linked from: its tables, weights, header and manifest."""

import ctypes
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilewright.codegen.builder import aligned
from tilewright.codegen.linker import Content, c_source
from tilewright.codegen.machine_code import MachineCode
from tilewright.codegen.target import Target
from tilewright.errors import InputError
from tilewright.graph.tensor import Array, TensorType
from tilewright.runtime.manifest import SECTION, KernelInfo, Manifest, TensorInfo

PAGE = 4096


@dataclass(frozen=True)
class Place:
    """Where a kernel's argument lies."""

    space: Literal["arena", "weights", "input", "output"]
    offset: int = 0  # in bytes
    index: int = 0  # of the caller's input or output


@dataclass(frozen=True)
class Call:
    code: MachineCode
    arguments: tuple[Place, ...]


@dataclass(frozen=True)
class Program:
    """A whole model, ready to link."""

    target: Target
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    calls: Sequence[Call]
    weights: Sequence[Array]  # one after another, each from an aligned offset
    arena_bytes: int
    fault: Place | None = None  # in the arena; a kernel sets it for an index out of range


def check_module_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(
            f"The module name {name!r} cannot start a C symbol. "
            "Use up to 64 letters, digits and underscores, with a letter first."
        )
    in_libc = any(hasattr(ctypes.CDLL("libc.so.6"), f"{name}_{f}") for f in ("create", "destroy"))
    if in_libc or name.lower().split("_")[0] == "tw":
        raise InputError(
            f"The runtime already has symbols that start with {name}_. Choose another name."
        )


def header(program: Program, name: str) -> str:
    summary = [
        f" * {role} {index}: {type_} {c_string(tensor)}"
        for role, tensors in (("input", program.inputs), ("output", program.outputs))
        for index, (tensor, type_) in enumerate(tensors.items())
    ]
    return _filled("model.h.in", name, summary="\n".join(summary))


def library_files(program: Program, name: str, kernels: Sequence[KernelInfo]) -> dict[str, Content]:
    objects = dict(pair for call in program.calls for pair in call.code.objects)
    return {
        "model.h": header(program, name).encode(),
        "model.c": _filled("model.c.in", name).encode(),
        "plan.h": "\n".join(_plan(program, name)).encode(),
        "data.s": _DATA.encode(),
        "manifest.json": _manifest(program, name, kernels),
        "weights.bin": _weight_bytes(program.weights),
        **{f"{symbol}.o": content for symbol, content in objects.items()},
    }


def c_string(text: str) -> str:
    """A C literal that is also safe inside a comment: all but plain characters are escaped."""
    plain = (string.ascii_letters + string.digits + " _-.,:/()[]").encode()
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'


_DATA = f"""
    .section {SECTION},"a"
    .incbin "manifest.json"
    .section .rodata
    .globl tw_weights
    .hidden tw_weights
    .balign {PAGE}
tw_weights:
    .incbin "weights.bin"
    .section .note.GNU-stack,"",@progbits
"""


def _filled(template: str, name: str, **fields: str) -> str:
    return string.Template(c_source(template)).substitute(name=name, NAME=name.upper(), **fields)


def _weight_bytes(weights: Sequence[Array]) -> Iterator[bytes | memoryview]:
    for array in weights:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield bytes(aligned(array.nbytes) - array.nbytes)
    yield bytes(1)  # an assembler warns about an empty file


def _manifest(program: Program, name: str, kernels: Sequence[KernelInfo]) -> bytes:
    def described(tensors: Mapping[str, TensorType]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(key, value.shape, value.dtype) for key, value in tensors.items())

    target = program.target
    inputs, outputs = described(program.inputs), described(program.outputs)
    return Manifest(
        name, target.isa.name, target.threads, inputs, outputs, tuple(kernels)
    ).to_json()


def _plan(program: Program, name: str) -> Iterator[str]:
    """The tables that model.c.in works from."""
    places = [place for call in program.calls for place in call.arguments]
    codes = [call.code for call in program.calls]
    isa = program.target.isa
    extras = sorted({feature for code in codes for feature in code.features})
    needed = (*isa.features, *extras)
    macros = {
        "TARGET": c_string(" with ".join([isa.name, *extras])),
        "CPU_FITS": " && ".join(f'__builtin_cpu_supports("{f}")' for f in needed),
        "THREADS": program.target.threads,
        "INPUTS": len(program.inputs),
        "OUTPUTS": len(program.outputs),
        "ARGUMENTS": len(places),
        "STAGES": sum(len(code.launches) for code in codes),
        "ARENA_BYTES": f"((size_t){aligned(program.arena_bytes)})",
        "CAN_FAULT": int(program.fault is not None),
        "FAULT": program.fault.offset if program.fault else 0,
        "SHARED_BYTES": f"((size_t){aligned(max(code.shared_bytes for code in codes))})",
        "LOCAL_BYTES": f"((size_t){aligned(max(code.local_bytes for code in codes))})",
    }
    yield from (f"#define TW_{key} {value}" for key, value in macros.items())

    yield f"static const {name}_tensor tw_tensors[] = {{"
    for tensor, type_ in [*program.inputs.items(), *program.outputs.items()]:
        shape = f"(const int64_t[]){{{', '.join(map(str, type_.shape or (0,)))}}}"
        yield f'{{{c_string(tensor)}, "{type_.dtype}", {type_.rank}, {shape}, {type_.nbytes}}},'
    yield "};"

    yield "static const tw_place tw_places[] = {"
    yield from (f"{{TW_{place.space.upper()}, {place.index}, {place.offset}}}," for place in places)
    yield "};"

    symbols = dict.fromkeys(launch.symbol for code in codes for launch in code.launches)
    yield from (f"extern tw_function {symbol};" for symbol in symbols)
    yield "static const tw_stage tw_stages[] = {"
    first = 0
    for call in program.calls:
        for launch in call.code.launches:
            yield f"{{{launch.symbol}, {launch.items}, {launch.threads}, {first}}},"
        first += len(call.arguments)
    yield "};\n"
