"""Describes a library for its manifest."""

from collections.abc import Mapping, Sequence

from tilewright.codegen.link.interface import Interface
from tilewright.codegen.link.program import Program
from tilewright.compiler.choose import ChosenKernel
from tilewright.compiler.dispatch import Dispatch
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Gather, Slice
from tilewright.graph.ops.padded import SizeInput
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Size
from tilewright.graph.task import Task
from tilewright.runtime.manifest import Accuracy, KernelInfo, Manifest, SizeInfo, StateTie


def manifest_of(
    interface: Interface, module: str, kernels: Sequence[KernelInfo], accuracy: Accuracy | None
) -> Manifest:
    target = interface.programs[0].target
    tensors = interface.inputs, interface.outputs
    sizes = _size_info(interface) if interface.has_signature else None
    return Manifest(module, target.name, target.threads, *tensors, tuple(kernels), accuracy, sizes)


def kernel_infos(
    steps: Sequence[Node], program: Program, choices: Mapping[Task, ChosenKernel]
) -> list[KernelInfo]:
    """What the profile needs to know of each kernel of one variant."""
    return [
        _kernel_info(step, len(call.code.launches), choices.get(step.task), list(program.sizes))
        for step, call in zip(steps, program.calls, strict=True)
    ]


def _size_info(interface: Interface) -> SizeInfo:
    dispatch, last = Dispatch(tuple(interface.signatures)), interface.signatures[-1]
    calls = (dispatch.highest(at, None) for at in reversed(range(len(interface.programs))))
    call = next(filter(None, calls), None)
    example = tuple(call.given[x.name] for x in interface.inputs) if call else None
    most_sizes = max(len(program.sizes) for program in interface.programs)
    return SizeInfo(interface.input_sets, interface.state, example, most_sizes, _ties(last))


def _ties(signature: Signature) -> tuple[StateTie, ...]:
    given = {
        dim: (name, axis)
        for name, dims in signature.inputs.items()
        for axis, dim in enumerate(dims)
        if name not in signature.state and isinstance(dim, Size)
    }
    return tuple(
        StateTie(
            name,
            output,
            [
                (axis, *given[dim])
                for axis, dim in enumerate(signature.inputs[name])
                if dim in given
            ],
        )
        for name, output in signature.state.items()
    )


def _kernel_info(
    step: Node, stages: int, choice: ChosenKernel | None, size_names: list[str]
) -> KernelInfo:
    task = step.task
    moved = [operand.nbytes for operand in task.inputs]
    flops, status, template = 0, None, None
    if choice:
        schedule = choice.built.schedule
        flops, status, template = 2 * task.multiplies, choice.status, schedule.template.name
        moved = [schedule.packed_bytes.get(at, size) for at, size in enumerate(moved)]
    if isinstance(task.op, Gather | Slice):  # they read no more than they give
        moved[0] = min(moved[0], task.result.size * task.operands[0].itemsize)
    last_inputs = step.inputs[len(step.inputs) - len(task.extents) :]
    bounds = [
        (size_names.index(x.op.input_name), extent.size)
        for x, extent in zip(last_inputs, task.extents, strict=True)
        if isinstance(x.op, SizeInput)
    ]
    reads_whole = bool(bounds) and not isinstance(task.op, Gather | Slice)
    fixed = sum(n for n, x in zip(moved, task.inputs, strict=True) if x.constant and reads_whole)
    total = sum(moved) + task.result.nbytes
    return KernelInfo(step.name, task.title, stages, flops, total, status, template, bounds, fixed)
