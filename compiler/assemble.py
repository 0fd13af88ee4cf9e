"""Puts kernels, packed weights and the memory plan together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.program import Call, Place, Program
from tilewright.codegen.llvm.emit import MachineCode, generate
from tilewright.codegen.targets.target import Target
from tilewright.compiler.memory import plan_memory, unreshaped
from tilewright.errors import InputError
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.layers import Tunable
from tilewright.graph.task import Task
from tilewright.graph.tensor import MAX_WEIGHT_BYTES, Array, TensorType
from tilewright.search_space.kernels import generic_kernel
from tilewright.search_space.schedule import Schedule


@dataclass(frozen=True)
class Built:
    schedule: Schedule
    code: MachineCode


class Assembler:
    """Plans a graph's memory and builds its light kernels, which no choice of schedule changes."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target, self._plan = (
            graph,
            target,
            plan_memory(graph, target.granule, tight=target.bare),
        )
        self.steps = self._plan.steps
        generic = dict.fromkeys(s.task for s in self.steps if not isinstance(s.op, Tunable))
        self._generic = {
            task: generate(generic_kernel(task, target), target.isa) for task in generic
        }

    def program(self, chosen: Mapping[Task, Built]) -> Program:
        return self._assemble(chosen, Schedule.packed)

    def without_weights(self, chosen: Mapping[Task, Built]) -> Program:
        """For timing only: packed weights have their size, but are zeros that take no memory."""

        def zeros(schedule: Schedule, weights: Array) -> Array:
            return np.broadcast_to(np.zeros((), weights.dtype), schedule.packed_size)

        return self._assemble(chosen, zeros)

    def kernels(self, chosen: Mapping[Task, Built]) -> dict[str, ir.Kernel]:
        """Each distinct kernel, under the name of the first layer that runs it."""
        first: dict[Task, Node] = {}
        for step in self.steps:
            first.setdefault(step.task, step)
        return {
            f"{index}: {type(task.op).__name__} {step.name!a}": (
                chosen[task].schedule.kernel()
                if task in chosen
                else generic_kernel(task, self._target)
            )
            for index, (task, step) in enumerate(first.items())
        }

    def _assemble(
        self, chosen: Mapping[Task, Built], pack: Callable[[Schedule, Array], Array]
    ) -> Program:
        plan, weights, calls = self._plan, _Weights(self._target.granule), []

        def place(x: Node, packing: Schedule | None = None) -> Place:
            if packing and x.value is not None:
                return weights.add((x, packing), partial(pack, packing, x.value))
            value = unreshaped(x).value
            return plan.places[x] if value is None else weights.add(unreshaped(x), lambda: value)

        for step in self.steps:
            built = chosen.get(step.task)
            schedule = built.schedule if built else None
            arguments = [place(x, schedule if i == 1 else None) for i, x in enumerate(step.inputs)]
            arguments.append(plan.places[step])
            if plan.fault and step.task.can_fault:
                arguments.append(plan.fault)
            if schedule:
                tables = schedule.extra_arguments()
                arguments += [weights.add(schedule, table.view) for table in tables]
            calls.append(Call(built.code if built else self._generic[step.task], tuple(arguments)))
        inputs, outputs = _types(self._graph.inputs), _types(self._graph.outputs)
        return Program(
            self._target, inputs, outputs, calls, weights.arrays, plan.arena_bytes, plan.fault
        )


def _types(values: Mapping[str, Node]) -> dict[str, TensorType]:
    return {name: TensorType(node.shape, node.dtype) for name, node in values.items()}


class _Weights:
    def __init__(self, granule: int) -> None:
        self._granule = granule
        self.arrays: list[Array] = []
        self._places: dict[object, Place] = {}
        self._size = 0

    def add(self, identity: object, make: Callable[[], Array]) -> Place:
        """Each is made once, though every step of a recurrent layer asks for it."""
        if identity not in self._places:
            array = make()
            self._places[identity] = Place("weights", self._size)
            self.arrays.append(array)
            self._size += aligned(array.nbytes, self._granule)
        if self._size > MAX_WEIGHT_BYTES:
            raise InputError(
                f"Once packed, the weights are over the limit of {MAX_WEIGHT_BYTES >> 20:,} MiB. "
                "Split the model into smaller ones."
            )
        return self._places[identity]
