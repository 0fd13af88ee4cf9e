"""How a CPU kernel fails a run, and the template that checks a condition."""

from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir import Condition, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import TargetKind
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.task import Task
from tilewright.search_space.cpu.copying import copy_tensor
from tilewright.search_space.template import Config, GenericTemplate


def fault_flag(b: KernelBuilder, task: Task) -> Value:
    """The argument that points at the flag, for a task that `can_fault`."""
    return b.argument(len(task.inputs) + 1, "int32")


def fail_unless(b: KernelBuilder, task: Task, condition: Condition, fault: Fault) -> None:
    """Sets the flag unless a condition holds. The first fault stays, as it may cause the others."""
    flag = fault_flag(b, task)
    for holds in b.branches(condition):
        if not holds:
            with b.when(b.load(flag) < 1):
                b.store(flag, ir.constant(fault.value, ir.Type(flag.dtype)))


class CpuChecked(GenericTemplate):
    """Checks a condition, and copies a tensor."""

    name, operators = "generic.checked", (Checked,)
    target_kinds = (TargetKind.CPU, TargetKind.MICROCONTROLLER)
    op: Checked

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        source, condition = inputs
        with b.parallel(1):
            fail_unless(b, self.task, condition.load([0] * len(condition.shape)), self.op.fault)
        copy_tensor(b, source, output, self.lanes)
