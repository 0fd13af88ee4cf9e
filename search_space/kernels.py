"""What goes around a kernel on either kind of target, and the kernels that have no knobs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.codegen import ir
from tilewright.codegen.ir import Index
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View
from tilewright.graph.task import Task
from tilewright.search_space.cpu import generic as on_cpu
from tilewright.search_space.cpu.tiling import sweep
from tilewright.search_space.cuda import generic as on_gpu
from tilewright.search_space.cuda.threads import each


def builder_for(target: Target) -> KernelBuilder:
    return KernelBuilder(
        ir.SHORT_INDEX if target.gpu or target.bare else ir.INDEX, target.isa.by_lane
    )


def argument_bytes(task: Task, extra: Sequence[int] = ()) -> list[int]:
    return [*(x.span * x.itemsize for x in (*task.inputs, task.result)), *extra]


def each_element(b: KernelBuilder, target: Target, count: int) -> Iterator[Index]:
    """A stage over a range."""
    if target.gpu:
        with each(b, (count,)) as (index,):
            yield index
    else:
        yield from (index for _, index, _ in sweep(b, rows=1, length=count, width=1))


def generic_kernel(task: Task, target: Target) -> ir.Kernel:
    b = builder_for(target)
    inputs = [View.of(b, position, operand) for position, operand in enumerate(task.operands)]
    if target.gpu:
        on_gpu.emit_generic(b, task, inputs, Output.of(b, task))
    else:
        on_cpu.emit_generic(b, task, inputs, Output.of(b, task), target.lanes)
    flag = [4] * task.can_fault
    return replace(b.finish(), argument_bytes=tuple(argument_bytes(task, flag)))
