"""Kernel IR to an object file. The same bytes are timed by `tune` and linked by `compile`."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import llvmlite.binding as llvm

from tilewright.codegen import ir
from tilewright.codegen.lowering import PLACEHOLDER, lower
from tilewright.codegen.target import InstructionSet


@dataclass(frozen=True)
class Launch:
    """One stage of a kernel, as the thread pool runs it."""

    symbol: str
    items: int
    threads: int


@dataclass(frozen=True)
class MachineCode:
    object_file: bytes
    launches: tuple[Launch, ...]
    shared_bytes: int
    local_bytes: int

    @cached_property
    def hash(self) -> str:
        plan = [(launch.items, launch.threads) for launch in self.launches]
        return hashlib.sha256(self.object_file + str(plan).encode()).hexdigest()[:32]


def target_machine(isa: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        opt=2, reloc="pic", codemodel="small"
    )


def llvm_text(kernel: ir.Kernel, isa: InstructionSet) -> tuple[str, str]:
    """The kernel's symbol and LLVM IR. Equal kernels get equal symbols, in any library."""
    text = lower(kernel, isa)
    plan = str([(stage.items, stage.threads) for stage in kernel.stages])
    symbol = "tw_" + hashlib.sha256((text + plan).encode()).hexdigest()[:16]
    return symbol, text.replace(PLACEHOLDER, f"@{symbol}")


def generate(kernel: ir.Kernel, isa: InstructionSet) -> MachineCode:
    symbol, text = llvm_text(kernel, isa)
    launches = tuple(
        Launch(f"{symbol}_{index}", stage.items, stage.threads)
        for index, stage in enumerate(kernel.stages)
    )
    object_file = _emit(text, isa, "emit_object")
    return MachineCode(object_file, launches, kernel.shared_bytes, kernel.local_bytes)


def assembly(kernel: ir.Kernel, isa: InstructionSet) -> str:
    return str(_emit(llvm_text(kernel, isa)[1], isa, "emit_assembly"))


def _emit(text: str, isa: InstructionSet, method: str) -> Any:
    # A context of its own for each kernel: nothing carries over, and its memory is given back.
    with (
        llvm.create_context() as context,
        target_machine(isa) as machine,
        llvm.parse_assembly(text, context) as module,
    ):
        module.data_layout = str(machine.target_data)
        module.verify()
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()  # variables become registers
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
        return getattr(machine, method)(module)
