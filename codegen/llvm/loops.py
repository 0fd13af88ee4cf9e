"""A counted loop in LLVM IR, and the pointers that move with it.

LLVM's own strength reduction would take half of a build, and gives no faster kernels than the one
rule here. It skips a loop whose steps it cannot see, so each goes through `llvm.expect`, which
leaves no instruction behind.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

DECLARATION = "declare i64 @llvm.expect.i64(i64, i64)"
ROLLED = '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}'
MOST_CARRIED = 4  # pointers that are worth an addition each; any more share an index


class InductionPointer(NamedTuple):
    """An induction pointer: `origin + counter * step`, in elements of a type."""

    origin: str
    element: str
    step: int

    def at(self, name: str, counter: str) -> list[str]:
        return [
            f"{name}.offset = mul i64 {counter}, {self.step}",
            f"{name} = getelementptr {self.element}, ptr {self.origin}, i64 {name}.offset",
        ]


def counter_of(label: str) -> str:
    return f"%{label}.i"


def plain(n: str, start: str, stop: str, body: Sequence[str]) -> list[str]:
    """The lines of a loop with a 32-bit counter and no induction pointers.

    It refers to the metadata in ROLLED, which the module must include.
    """
    return [
        f"br label %{n}.enter",
        f"{n}.enter:",
        f"%{n}.any = icmp slt i32 {start}, {stop}",
        f"br i1 %{n}.any, label %{n}, label %{n}.exit",
        f"{n}:",
        f"%{n}.i = phi i32 [{start}, %{n}.enter], [%{n}.next, %{n}.latch]",
        *body,
        f"br label %{n}.latch",
        f"{n}.latch:",
        f"%{n}.next = add nsw i32 %{n}.i, 1",
        f"%{n}.more = icmp slt i32 %{n}.next, {stop}",
        f"br i1 %{n}.more, label %{n}, label %{n}.exit, !llvm.loop !0",
        f"{n}.exit:",
    ]


@dataclass(frozen=True)
class SteppedLoop:
    """A loop with a 64-bit counter that also computes its induction pointers."""

    label: str
    start: str
    stop: str
    walkers: Mapping[InductionPointer, str]  # with their names
    innermost: bool

    def around(self, body: Sequence[str]) -> list[str]:
        n, counter = self.label, counter_of(self.label)
        enter, top, latch = [], [self._phi("i64", counter, self.start)], []
        for walker, name in self.walkers.items():
            if self.innermost and len(self.walkers) <= MOST_CARRIED:
                enter += walker.at(f"{name}.first", self.start)
                top.append(self._phi("ptr", name, f"{name}.first"))
                latch += _advance(
                    name, f"getelementptr {walker.element}, ptr {name}, i64", walker.step
                )
            else:
                top += walker.at(name, counter)
        return [
            f"br label %{n}.enter",
            f"{n}.enter:",
            *enter,
            f"%{n}.any = icmp slt i64 {self.start}, {self.stop}",
            f"br i1 %{n}.any, label %{n}, label %{n}.exit",
            f"{n}:",
            *top,
            *body,
            f"br label %{n}.latch",
            f"{n}.latch:",
            *latch,
            *_advance(counter, f"add nsw i64 {counter},", 1),
            f"%{n}.more = icmp ne i64 {counter}.next, {self.stop}",
            f"br i1 %{n}.more, label %{n}, label %{n}.exit",
            f"{n}.exit:",
        ]

    def _phi(self, type_: str, name: str, first: str) -> str:
        n = self.label
        return f"{name} = phi {type_} [{first}, %{n}.enter], [{name}.next, %{n}.latch]"


def _advance(name: str, addition: str, step: int) -> list[str]:
    return [
        f"{name}.step = call i64 @llvm.expect.i64(i64 {step}, i64 {step})",
        f"{name}.next = {addition} {name}.step",
    ]
