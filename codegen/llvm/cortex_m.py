"""Kernel IR to LLVM IR for a microcontroller.

A kernel becomes `void f(void **arguments, void *shared, void *local)`, and runs all of its stages.
"""

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.llvm.intrinsics import expansions_of
from tilewright.codegen.llvm.writer import PLACEHOLDER, FunctionWriter, Module
from tilewright.codegen.targets.isa import CortexM


def lower_for_firmware(kernel: ir.Kernel, isa: CortexM) -> Module:
    globals_: dict[str, str] = {}
    function = _CortexMFunction(globals_, expansions_of(isa)).kernel(kernel)
    return Module.of(isa.triple, [*globals_.values(), function], attributes_of(isa))


def attributes_of(isa: CortexM) -> str:
    return "nounwind optsize" + ' "use-soft-float"="true"' * (isa.floats == "soft")


def features_of(isa: CortexM) -> str:
    """The LLVM feature string that corrects what LLVM assumes of the core.

    For example, many chips have an FPU without double precision.
    """
    return ("-fpregs" if isa.floats == "soft" else "-fp64") + ",-dsp" * (not isa.dsp)


class _CortexMFunction(FunctionWriter):
    table_alignment = 8

    def kernel(self, kernel: ir.Kernel) -> str:
        for stage in kernel.stages:
            if stage.items > 1:
                self._loop(stage.item, "0", str(stage.items), stage.body)
            else:
                for statement in stage.body:
                    self._statement(statement)
        return self._defined(f"hidden void {PLACEHOLDER}(ptr %arguments, ptr %shared, ptr %local)")

    def _leaf(self, value: ir.Value) -> str:
        return self._passed_in(value) or super()._leaf(value)

    def _address(self, address: ir.Value, moved: ir.Type, access: str) -> str:
        """The pointer operand, aligned to the smallest type that it was derived from.

        Bytes that are read as words may lie at any address, where a load of two words would fault.
        """
        start, sizes = address, [np.dtype(address.dtype).itemsize]
        while start.args:
            start = start.args[start.op == "select"]
            sizes.append(np.dtype(start.dtype).itemsize)
        return f"ptr {self._name(address)}, align {min(sizes)}"
