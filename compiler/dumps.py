"""The text of `--dump-code`."""

from collections.abc import Sequence

from tilewright.codegen.ir.printer import to_text
from tilewright.codegen.llvm.emit import assembly, llvm_text
from tilewright.compiler.backend import Backend
from tilewright.graph.model import Node
from tilewright.search_space.schedule import Schedule

DUMP_SUFFIXES = {"ir": ".ir", "ll": ".ll", "asm": ".s"}


def dump(kind: str, steps: Sequence[tuple[Node, Schedule]], backend: Backend) -> str:
    """Each distinct kernel, under the name of the first layer that runs it."""
    first: dict[Schedule, Node] = {}
    for step, schedule in steps:
        first.setdefault(schedule, step)
    parts, isa = [], backend.target.isa
    for index, (schedule, step) in enumerate(first.items()):
        title, kernel = f"{index}: {type(step.op).__name__} {step.name!a}", schedule.kernel()
        if kind == "ll":
            parts.append(f"; {title}\n{llvm_text(kernel, isa)}\n")
        elif kind == "asm":
            parts.append(f"{backend.assembly_comment} {title}\n{assembly(kernel, isa)}")
        else:
            parts.append(f"# {title}\n{to_text(kernel)}")
    return "\n".join(parts)
