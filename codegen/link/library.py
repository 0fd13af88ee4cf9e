"""The files that a compiled model is linked from: its tables, weights, header and manifest."""

import ctypes
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.cpu_plan import cpu_engine, macros, table
from tilewright.codegen.link.gpu_plan import gpu_engine
from tilewright.codegen.link.header import ModuleName, aliases, c_string, declarations, filled
from tilewright.codegen.link.linker import Content, c_files
from tilewright.codegen.link.program import Program
from tilewright.codegen.targets.cpu_features import needed_bits
from tilewright.errors import InputError
from tilewright.graph.tensor import Array, TensorType
from tilewright.runtime.manifest import SECTION, Accuracy, KernelInfo, Manifest, TensorInfo

PAGE = 4096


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


def library_files(
    program: Program,
    module: ModuleName,
    kernels: Sequence[KernelInfo],
    accuracy: Accuracy | None = None,
) -> dict[str, Content]:
    name = module.name
    engine = gpu_engine(program) if program.target.gpu else cpu_engine(program)
    return {
        "model.h": declarations(program, name).encode(),
        "model.c": (filled("model.c.in", name) + aliases(program, module)).encode(),
        "engine.h": filled(engine.template, name).encode(),
        "plan.h": "\n".join([*_common_plan(program, name), *engine.plan, ""]).encode(),
        "data.s": _DATA.encode(),
        "manifest.json": _manifest(program, name, kernels, accuracy),
        "weights.bin": weight_bytes(program.weights, program.target.granule),
        **c_files("cpu.h"),
        **engine.files,
    }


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


def weight_bytes(weights: Sequence[Array], granule: int) -> Iterator[bytes | memoryview]:
    for array in weights:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield bytes(aligned(array.nbytes, granule) - array.nbytes)
    yield bytes(1)  # an assembler warns about an empty file


def _manifest(
    program: Program, name: str, kernels: Sequence[KernelInfo], accuracy: Accuracy | None
) -> bytes:
    def described(tensors: Mapping[str, TensorType]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(key, value.shape, value.dtype) for key, value in tensors.items())

    target = program.target
    inputs, outputs = described(program.inputs), described(program.outputs)
    return Manifest(
        name, target.name, target.threads, inputs, outputs, tuple(kernels), accuracy
    ).to_json()


def _common_plan(program: Program, name: str) -> Iterator[str]:
    """The lines of plan.h that model.c.in and every engine need."""
    target, host = program.target, program.target.host_isa
    extras = sorted({feature for call in program.calls for feature in call.code.features})
    needed = (*(host.features if host else ()), *extras)
    yield from macros(
        TARGET=c_string(" with ".join([(host or target.isa).name, *extras])),
        MEMORY=c_string("memory" if host else "memory on the GPU"),
        CPU_BITS=", ".join(map(hex, needed_bits(needed))),
        INPUTS=len(program.inputs),
        OUTPUTS=len(program.outputs),
        CAN_FAULT=int(program.fault is not None),
        FAULT=program.fault.offset if program.fault else 0,
    )
    rows = []
    for tensor, type_ in [*program.inputs.items(), *program.outputs.items()]:
        shape = f"(const int64_t[]){{{', '.join(map(str, type_.shape or (0,)))}}}"
        rows.append((c_string(tensor), f'"{type_.dtype}"', type_.rank, shape, type_.nbytes))
    yield from table(f"{name}_tensor tw_tensors", rows)
