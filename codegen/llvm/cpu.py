"""Kernel IR to LLVM IR for a CPU.

Each stage becomes `void f(void **arguments, i64 begin, i64 end, void *shared, void *local)`.
"""

from dataclasses import dataclass, field, replace

from tilewright.codegen import ir
from tilewright.codegen.llvm import loops
from tilewright.codegen.llvm.instructions import (
    in_memory,
    llvm_type,
)
from tilewright.codegen.llvm.intrinsics import INT16_DOT, expansions_of
from tilewright.codegen.llvm.writer import PLACEHOLDER, FunctionWriter, Module, Named
from tilewright.codegen.targets.isa import ARM, InstructionSet


def lower(kernel: ir.Kernel, isa: InstructionSet) -> list[Module]:
    """Lowers a kernel to one module for its stages, followed by one for each routine."""
    unit = _Unit(replace(isa, features=isa.features + kernel.features), [])
    functions = [_CpuFunction(unit).stage(stage, i) for i, stage in enumerate(kernel.stages)]
    plan = str([(stage.items, stage.threads) for stage in kernel.stages])
    return [unit.module(functions, plan), *dict.fromkeys(unit.routines)]


def cpu_attributes(isa: InstructionSet) -> str:
    features = ",".join(f"+{feature}" for feature in isa.features)
    if isa.architecture == ARM:
        return f'nounwind "target-features"="{features}"'
    return (
        f'nounwind "target-features"="{features}" "tune-cpu"="{isa.name}" '
        f'"min-legal-vector-width"="{isa.lanes * 32}"'
    )


@dataclass(frozen=True)
class _Unit:
    """An LLVM module under construction."""

    isa: InstructionSet
    routines: list[Module]
    globals_: dict[str, str] = field(default_factory=dict)

    def module(self, functions: list[str], plan: str = "") -> Module:
        parts = [*self.globals_.values(), *functions]
        isa = self.isa
        if any(INT16_DOT in name for name in self.globals_):
            # Otherwise LLVM splits the instruction in two, which halves the speed of a full tile.
            isa = replace(isa, features=(*isa.features, "fast-dpwssd"))
        return Module.of(isa.triple, parts, cpu_attributes(isa), plan)


class _CpuFunction(FunctionWriter):
    def __init__(self, unit: _Unit) -> None:
        super().__init__(unit.globals_, expansions_of(unit.isa))
        self._unit, self._loops = unit, 0

    def stage(self, stage: ir.Stage, index: int) -> str:
        self._loop(stage.item, "%begin", "%end", stage.body)
        return self._defined(
            f"hidden void {PLACEHOLDER}_{index}"
            "(ptr %arguments, i64 %begin, i64 %end, ptr %shared, ptr %local)"
        )

    def routine(self, routine: ir.Routine) -> str:
        self._names = {x: (f"%parameter{i}", 0) for i, x in enumerate(routine.parameters)}
        for statement in routine.body:
            self._statement(statement)
        return self._defined(f"hidden void {PLACEHOLDER}({self._passed(routine.parameters)})")

    def _passed(self, values: tuple[ir.Value, ...]) -> str:
        own = [f"{llvm_type(value.type)} {self._name(value)}" for value in values]
        return ", ".join(["ptr %arguments", "ptr %shared", *own])

    def _call(self, routine: ir.Routine) -> None:
        unit = _Unit(self._unit.isa, self._unit.routines)
        module = unit.module([_CpuFunction(unit).routine(routine)])
        unit.routines.append(module)
        types = ", ".join(["ptr", "ptr", *(llvm_type(value.type) for value in routine.values)])
        self._globals[module.symbol] = f"declare hidden void @{module.symbol}({types})"
        self._emit(f"call void @{module.symbol}({self._passed(routine.values)})")

    def _loop(self, counter: ir.Value, start: str, stop: str, body: list[ir.Statement]) -> None:
        self._loops += 1
        number, label = self._loops, f"loop{self._loops}"
        self._globals["expect"] = loops.DECLARATION
        self._names[counter] = loops.counter_of(label), len(self._blocks)
        block = self._nested(body)
        loop = loops.SteppedLoop(label, start, stop, block.walkers, innermost=number == self._loops)
        self._emit(*loop.around(block.lines))

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Prefetch(address):
                self._globals["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
                # A read of data, into the second-level cache.
                self._emit(
                    f"call void @llvm.prefetch.p0(ptr {self._name(address)}, i32 0, i32 2, i32 1)"
                )
            case ir.Routine():
                self._call(statement)
            case _:
                super()._statement(statement)

    def _leaf(self, value: ir.Value) -> str:
        return self._passed_in(value) or super()._leaf(value)

    def _walker(self, pointer: ir.Value, index: ir.Value) -> Named | None:
        """Returns pointer + index as a loop's induction pointer, or None if it is not one."""
        step = 1
        while index.op == "mul" and index.args[1].op == "constant":
            index, step = index.args[0], step * index.args[1].detail
        if index.op != "counter":
            return None
        (origin, outer), depth = self._named(pointer), self._named(index)[1]
        if outer >= depth:
            return None
        walker = loops.InductionPointer(origin, llvm_type(in_memory(pointer.type)), step)
        return self._blocks[depth].walkers.setdefault(walker, f"%v{next(self._serial)}"), depth

    def _expression(self, value: ir.Value) -> Named:
        if value.op == "add" and value.type.pointer and (walker := self._walker(*value.args)):
            return walker
        return super()._expression(value)
