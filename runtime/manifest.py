"""The description that a library holds of itself. Reading it runs none of the library's code."""

import json
import os
import struct
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tilewright.errors import InputError

SECTION = ".tilewright"
FORMAT = 1
EMULATED = "cuda-emulated"  # the name of the target that emulates a GPU
REMEDY = "Give a library made by `tilewright compile`."


def is_for_gpu(target: str) -> bool:
    """Whether a target, as a library or a log names it, is a GPU."""
    return target.startswith("cuda")


def architecture_of(elf: bytes) -> str:
    """The CPU architecture in the header of an ELF file, as `uname -m` names it."""
    number = int.from_bytes(elf[18:20], "little") if elf.startswith(b"\x7fELF") else None
    return {62: "x86_64", 183: "aarch64", 40: "32-bit Arm", None: "another system"}.get(
        number, "another kind of CPU"
    )


@dataclass(frozen=True)
class TensorInfo:
    """One input or output of a compiled model."""

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class KernelInfo:
    """One call of a kernel, for the profile."""

    layer: str
    title: str
    stages: int
    flops: int  # of the direct algorithm
    bytes: int  # of its operands, packed weights and result
    schedule: str | None
    template: str | None


@dataclass(frozen=True)
class LayerFormat:
    """The number format of one kernel under an error budget."""

    layer: str
    title: str
    format: str
    wide: bool  # whether it multiplies in float32, though narrower products were on offer


@dataclass(frozen=True)
class Accuracy:
    """An error budget, and the error and the formats of a library that was compiled for it."""

    max_error: float
    error: float  # the worst of the samples
    samples: int
    source: str  # of the formats: "tuned", "logged times" or "estimated times"
    emulated: bool  # whether another CPU's kernels for the same formats gave the error
    layers: tuple[LayerFormat, ...]

    @staticmethod
    def parse(fields: Mapping[str, Any]) -> "Accuracy":
        return Accuracy(**{**fields, "layers": tuple(LayerFormat(**x) for x in fields["layers"])})


@dataclass(frozen=True)
class Manifest:
    """A library's symbol prefix, target, threads, inputs, outputs and kernels."""

    module: str
    target: str
    threads: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    kernels: tuple[KernelInfo, ...]
    accuracy: Accuracy | None = None

    def to_json(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({"format": FORMAT, **fields}).encode()


def read_manifest(file: BinaryIO, path: Path) -> Manifest:
    try:
        fields = json.loads(_section(file, SECTION))
        newer = fields["format"] > FORMAT
        if not newer:
            inputs, outputs = (
                tuple(TensorInfo(t["name"], tuple(t["shape"]), t["dtype"]) for t in fields[role])
                for role in ("inputs", "outputs")
            )
            kernels = tuple(KernelInfo(**kernel) for kernel in fields["kernels"])
            about = fields["module"], fields["target"], fields["threads"]
            accuracy = Accuracy.parse(fields["accuracy"]) if "accuracy" in fields else None
            return Manifest(*about, inputs, outputs, kernels, accuracy)
    except (ValueError, LookupError, TypeError, struct.error):
        raise InputError(f"{path} is truncated, or not a compiled model. {REMEDY}") from None
    raise InputError(f"{path} was compiled by a newer Tilewright. Upgrade, or compile it again.")


def _section(file: BinaryIO, name: str) -> bytes:
    """The content of one section of a little-endian ELF64 file.

    The table of sections comes last in the file, so a truncated file always raises.
    """
    file_size = file.seek(0, os.SEEK_END)

    def read(offset: int, count: int) -> bytes:
        if offset + count > file_size:
            raise ValueError("the file ends early")
        file.seek(offset)
        return file.read(count)

    magic, table, entry_size, count, names_index = struct.unpack("<6s34xQ10xHHH", read(0, 64))
    if magic != b"\x7fELF\x02\x01":
        raise ValueError("not an ELF64 file")
    sections = [struct.unpack("<I20xQQ24x", read(table + i * entry_size, 64)) for i in range(count)]
    names = read(*sections[names_index][1:])
    for name_offset, offset, size in sections:
        if names.startswith(name.encode() + b"\0", name_offset):
            return read(offset, size)
    raise LookupError(name)
