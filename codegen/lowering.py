"""Kernel IR to LLVM IR.

Each stage becomes `void f(void **arguments, i64 begin, i64 end, void *shared, void *local)`.
Equal expressions are computed once, outside every loop that they do not depend on. That leaves
LLVM nothing to do but generate code, which is why a candidate builds in milliseconds.
"""

import hashlib
import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.codegen import ir, loops
from tilewright.codegen.instructions import (
    CALLS,
    callee,
    in_memory,
    instruction,
    literal,
    spell,
)
from tilewright.codegen.target import InstructionSet

_PLACEHOLDER = "@kernel"  # stands for a module's symbol, which is a hash of its text

Named = tuple[str, int]  # a value's LLVM name, and the depth of the block that holds it


@dataclass(frozen=True)
class Module:
    """Equal code gets an equal symbol, in any library."""

    symbol: str
    text: str


def lower(kernel: ir.Kernel, isa: InstructionSet) -> list[Module]:
    """The module of the stages, and then one for each routine."""
    unit = _Unit(replace(isa, features=isa.features + kernel.features), [])
    functions = [_Function(unit).stage(stage, i) for i, stage in enumerate(kernel.stages)]
    plan = str([(stage.items, stage.threads) for stage in kernel.stages])
    return [unit.module(functions, plan), *dict.fromkeys(unit.routines)]


@dataclass(frozen=True)
class _Unit:
    """A module while it is written."""

    isa: InstructionSet
    routines: list[Module]
    globals_: dict[str, str] = field(default_factory=dict)

    def module(self, functions: list[str], plan: str = "") -> Module:
        isa = self.isa
        features = ",".join(f"+{feature}" for feature in isa.features)
        attributes = (
            f'attributes #0 = {{ nounwind "target-features"="{features}" "tune-cpu"="{isa.name}" '
            f'"min-legal-vector-width"="{isa.lanes * 32}" }}'
        )
        triple = f'target triple = "{isa.triple}"'
        text = "\n".join([triple, *self.globals_.values(), *functions, attributes])
        symbol = "tw_" + hashlib.sha256((text + plan).encode()).hexdigest()[:16]
        return Module(symbol, text.replace(_PLACEHOLDER, f"@{symbol}"))


@dataclass(frozen=True)
class _Block:
    lines: list[str] = field(default_factory=list)
    computed: dict[str, str] = field(default_factory=dict)  # names, by their instruction
    walkers: dict[loops.Walker, str] = field(default_factory=dict)  # of a loop's body, with names


class _Function:
    def __init__(self, unit: _Unit) -> None:
        self._unit, self._globals = unit, unit.globals_
        self._blocks = [_Block()]
        self._names: dict[ir.Value, Named] = {}
        self._serial, self._loops = itertools.count(), 0

    def stage(self, stage: ir.Stage, index: int) -> str:
        self._loop(stage.item, "%begin", "%end", stage.body)
        return self._defined(
            f"_{index}(ptr %arguments, i64 %begin, i64 %end, ptr %shared, ptr %local)"
        )

    def routine(self, routine: ir.Routine) -> str:
        self._names = {x: (f"%parameter{i}", 0) for i, x in enumerate(routine.parameters)}
        for statement in routine.body:
            self._statement(statement)
        return self._defined(f"({self._passed(routine.parameters)})")

    def _defined(self, signature: str) -> str:
        head = f"define hidden void {_PLACEHOLDER}{signature} #0 {{"
        lines = (line if line[-1] == ":" else f"  {line}" for line in self._blocks[0].lines)
        return "\n".join([head, *lines, "  ret void", "}"])

    def _passed(self, values: tuple[ir.Value, ...]) -> str:
        own = [f"{spell(value.type)} {self._name(value)}" for value in values]
        return ", ".join(["ptr %arguments", "ptr %shared", *own])

    def _call(self, routine: ir.Routine) -> None:
        unit = _Unit(self._unit.isa, self._unit.routines)
        module = unit.module([_Function(unit).routine(routine)])
        unit.routines.append(module)
        types = ", ".join(["ptr", "ptr", *(spell(value.type) for value in routine.values)])
        self._globals[module.symbol] = f"declare hidden void @{module.symbol}({types})"
        self._emit(f"call void @{module.symbol}({self._passed(routine.values)})")

    def _emit(self, *lines: str) -> None:
        self._blocks[-1].lines.extend(lines)

    def _compute(self, text: str, depth: int, reuse: bool = True) -> str:
        """An outer block is still open for more lines, since an inner one joins it only later."""
        block = self._blocks[depth]
        if not reuse or text not in block.computed:
            block.computed[text] = f"%v{next(self._serial)}"
            block.lines.append(f"{block.computed[text]} = {text}")
        return block.computed[text]

    def _nested(self, body: list[ir.Statement]) -> _Block:
        self._blocks.append(_Block())
        for statement in body:
            self._statement(statement)
        return self._blocks.pop()

    def _loop(self, counter: ir.Value, start: str, stop: str, body: list[ir.Statement]) -> None:
        self._loops += 1
        number, label = self._loops, f"loop{self._loops}"
        self._globals["expect"] = loops.DECLARATION
        self._names[counter] = loops.counter_of(label), len(self._blocks)
        block = self._nested(body)
        loop = loops.Loop(label, start, stop, block.walkers, innermost=number == self._loops)
        self._emit(*loop.around(block.lines))

    def _branch(self, branch: ir.If) -> None:
        n, condition = f"if{next(self._serial)}", self._name(branch.condition)
        arms = {"then": self._nested(branch.then), "else": self._nested(branch.otherwise)}
        self._emit(f"br i1 {condition}, label %{n}.then, label %{n}.else")
        for label, arm in arms.items():
            self._emit(f"{n}.{label}:", *arm.lines, f"br label %{n}.end")
        self._emit(f"{n}.end:")

    def _statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Load(result, address):
                stored, depth = in_memory(result.type), len(self._blocks) - 1
                text = f"load {spell(stored)}, {self._address(address)}"
                name = self._compute(text, depth, reuse=False)
                if result.dtype == "bool":
                    name = self._compute(f"icmp ne {spell(stored)} {name}, zeroinitializer", depth)
                self._names[result] = name, depth
            case ir.Store(address, value):
                value = ir.cast(value, in_memory(value.type).dtype)
                self._emit(
                    f"store {spell(value.type)} {self._name(value)}, {self._address(address)}"
                )
            case ir.Prefetch(address):
                self._globals["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
                # A read of data, into the second-level cache.
                self._emit(
                    f"call void @llvm.prefetch.p0(ptr {self._name(address)}, i32 0, i32 2, i32 1)"
                )
            case ir.Loop(counter, start, stop, body):
                self._loop(counter, self._name(start), self._name(stop), body)
            case ir.If():
                self._branch(statement)
            case ir.Routine():
                self._call(statement)

    def _address(self, address: ir.Value) -> str:
        return f"ptr {self._name(address)}, align {np.dtype(address.dtype).itemsize}"

    def _name(self, value: ir.Value) -> str:
        return self._named(value)[0]

    def _named(self, value: ir.Value) -> Named:
        if value not in self._names:
            self._names[value] = self._expression(value) if value.args else (self._leaf(value), 0)
        return self._names[value]

    def _leaf(self, value: ir.Value) -> str:
        match value.op:
            case "constant":
                return literal(value.detail, value.type)
            case "argument":
                slot = self._compute(f"getelementptr ptr, ptr %arguments, i64 {value.detail}", 0)
                return self._compute(f"load ptr, ptr {slot}", 0)
            case "shared" | "local":
                return self._compute(f"getelementptr i8, ptr %{value.op}, i64 {value.detail}", 0)
            case "variable":
                name = f"%variable{next(self._serial)}"
                self._blocks[0].lines.insert(0, f"{name} = alloca {spell(in_memory(value.detail))}")
                return name
            case "table":
                return self._table(value)
        raise ValueError(f"a {value.op} is used outside the block that defines it")

    def _table(self, value: ir.Value) -> str:
        name, element = f"@table{len(self._globals)}", ir.Type(value.dtype)
        content = "zeroinitializer"
        if any(value.detail):
            content = (
                f"[{', '.join(f'{spell(element)} {literal(x, element)}' for x in value.detail)}]"
            )
        shape = f"[{len(value.detail)} x {spell(element)}]"
        self._globals[name] = f"{name} = private constant {shape} {content}, align 64"
        return name

    def _walker(self, pointer: ir.Value, index: ir.Value) -> Named | None:
        """Their sum, if that moves evenly with a loop."""
        step = 1
        while index.op == "mul" and index.args[1].op == "constant":
            index, step = index.args[0], step * index.args[1].detail
        if index.op != "counter":
            return None
        (origin, outer), depth = self._named(pointer), self._named(index)[1]
        if outer >= depth:
            return None
        walker = loops.Walker(origin, spell(in_memory(pointer.type)), step)
        return self._blocks[depth].walkers.setdefault(walker, f"%v{next(self._serial)}"), depth

    def _expression(self, value: ir.Value) -> Named:
        if value.op == "add" and value.type.pointer and (walker := self._walker(*value.args)):
            return walker
        named = [self._named(arg) for arg in value.args]
        names, depth = [name for name, _ in named], max(depth for _, depth in named)
        if value.op in ("splat", "vector"):
            return self._vector(value, names, depth), depth
        if value.op in CALLS:
            parameters = ", ".join(spell(arg.type) for arg in value.args)
            self._globals[callee(value)] = f"declare {callee(value)}({parameters})"
        return self._compute(instruction(value, names), depth), depth

    def _vector(self, value: ir.Value, scalars: list[str], depth: int) -> str:
        whole, part, result = spell(value.type), spell(value.args[0].type), "poison"
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {whole} {result}, {part} {scalar}, i32 {lane}"
            result = self._compute(text, depth)
        if value.op == "vector":
            return result
        lanes = f"<{value.lanes} x i32> zeroinitializer"
        return self._compute(f"shufflevector {whole} {result}, {whole} poison, {lanes}", depth)
