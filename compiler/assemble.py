"""Puts kernels, packed weights and the memory plan together."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.builder import aligned
from tilewright.codegen.library import Call, Place, Program
from tilewright.codegen.machine_code import MachineCode, generate
from tilewright.codegen.target import Target
from tilewright.compiler.memory import plan_memory, storage
from tilewright.errors import InputError
from tilewright.graph.layers import Tunable
from tilewright.graph.model import Graph, Node
from tilewright.graph.task import Task
from tilewright.graph.tensor import MAX_WEIGHT_BYTES, Array, TensorType
from tilewright.search_space.cpu.light import light_kernel
from tilewright.search_space.schedule import Schedule


@dataclass(frozen=True)
class Built:
    schedule: Schedule
    code: MachineCode


def assemble(graph: Graph, target: Target, chosen: Mapping[Task, Built]) -> Program:
    plan, weights = plan_memory(graph), _Weights()
    codes = {task: built.code for task, built in chosen.items()}

    def place(node: Node) -> Place:
        home = storage(node)
        return plan.places[home] if home.value is None else weights.add(home.value, home)

    calls = []
    for step in plan.steps:
        if step.task not in codes:
            codes[step.task] = generate(light_kernel(step.task, target), target.isa)
        schedule = chosen[step.task].schedule if isinstance(step.op, Tunable) else None
        arguments = [
            weights.add(schedule.packed(x.value), (x, schedule))
            if schedule and position == 1 and x.value is not None
            else place(x)
            for position, x in enumerate(step.inputs)
        ]
        arguments.append(plan.places[step])
        if schedule:
            arguments += [weights.add(table, schedule) for table in schedule.extra_arguments()]
        calls.append(Call(codes[step.task], tuple(arguments)))
    inputs, outputs = _types(graph.inputs), _types(graph.outputs)
    return Program(target, inputs, outputs, calls, weights.arrays, plan.arena_bytes)


def kernels(graph: Graph, target: Target, chosen: Mapping[Task, Built]) -> dict[str, ir.Kernel]:
    """Each distinct kernel, under the name of the first layer that runs it."""
    first = {step.task: step for step in reversed(plan_memory(graph).steps)}
    return {
        f"{index}: {type(task.op).__name__} {step.name!a}": (
            chosen[task].schedule.kernel() if task in chosen else light_kernel(task, target)
        )
        for index, (task, step) in enumerate(reversed(first.items()))
    }


def _types(values: Mapping[str, Node]) -> dict[str, TensorType]:
    return {name: TensorType(node.shape, node.dtype) for name, node in values.items()}


class _Weights:
    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._places: dict[object, Place] = {}
        self._size = 0

    def add(self, array: Array, identity: object) -> Place:
        if identity not in self._places:
            self._places[identity] = Place("weights", self._size)
            self.arrays.append(array)
            self._size += aligned(array.nbytes)
        if self._size > MAX_WEIGHT_BYTES:
            raise InputError(
                f"Once packed, the weights are over the limit of {MAX_WEIGHT_BYTES >> 20:,} MiB. "
                "Split the model into smaller ones."
            )
        return self._places[identity]
