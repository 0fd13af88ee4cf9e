"""Puts kernels, packed weights and the memory plan together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.codegen.link.program import Call, Place, Program
from tilewright.codegen.llvm.emit import MachineCode
from tilewright.codegen.targets.target import Target
from tilewright.compiler.weight_layout import DistinctWeights, WeightLayout
from tilewright.compiler.workload import Workload
from tilewright.graph.model import Node, unreshaped
from tilewright.graph.rewrites.in_place import updates_in_place
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, TensorType
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space


@dataclass(frozen=True)
class Built:
    """A schedule with its machine code."""

    schedule: Schedule
    code: MachineCode


class Assembler:
    """Plans a workload's memory and builds its generic kernels, which no schedule changes."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self._graph, self._target = workload.graph, target
        self._signature = workload.model.signature
        self._plan = workload.backend.plan_memory(workload.graph)
        self.steps = self._plan.steps
        tasks = dict.fromkeys(step.task for step in self.steps if step.task not in workload.tasks)
        schedules = {task: Space(task, target, workload.registry).fallback for task in tasks}
        self._generic = {task: Built(own, own.build()) for task, own in schedules.items()}

    def program(self, chosen: Mapping[Task, Built], weights: WeightLayout | None = None) -> Program:
        """The program with these kernels. The variants of a library all add to one `weights`."""
        weights = weights or DistinctWeights(self._target.granule)
        return self._assemble(chosen, Schedule.packed, weights)

    def without_weights(self, chosen: Mapping[Task, Built]) -> Program:
        """A program for timing: its packed weights have their size, but take no memory."""

        def zeros(schedule: Schedule, position: int, stored: Array) -> Array:
            return np.broadcast_to(np.uint8(0), schedule.packed_bytes[position])

        return self._assemble(chosen, zeros, WeightLayout(self._target.granule))

    def schedules(self, chosen: Mapping[Task, Built]) -> list[tuple[Node, Schedule]]:
        """Each step, with the schedule of its kernel."""
        builds = {**self._generic, **chosen}
        return [(step, builds[step.task].schedule) for step in self.steps]

    def _assemble(
        self,
        chosen: Mapping[Task, Built],
        pack: Callable[[Schedule, int, Array], Array],
        weights: WeightLayout,
    ) -> Program:
        plan, calls = self._plan, []
        builds = {**self._generic, **chosen}

        def place(schedule: Schedule, position: int, x: Node) -> Place:
            if x.value is not None and position in schedule.packed_constants:
                packed = partial(pack, schedule, position, x.value)
                return weights.add((x, schedule, position), packed)
            value = unreshaped(x).value
            return plan.places[x] if value is None else weights.add(unreshaped(x), lambda: value)

        for step in self.steps:
            built = builds[step.task]
            schedule = built.schedule
            arguments = [place(schedule, position, x) for position, x in enumerate(step.inputs)]
            arguments.append(plan.places[step])
            for position, table in schedule.packing_tables().items():
                arguments.append(weights.add((schedule, position), table.view))
            if plan.fault and step.task.can_fault:
                arguments.append(plan.fault)
            calls.append(Call(built.code, tuple(arguments)))
        inputs, outputs = _types(self._graph.inputs), _types(self._graph.outputs)
        memory = weights.arrays, plan.arena_bytes, plan.fault
        sizes = self._signature, self._graph.sizes, self._state_in_place()
        return Program(self._target, inputs, outputs, calls, *memory, *sizes)

    def _state_in_place(self) -> frozenset[str]:
        """The state that one kernel updates where it lies, with no copy of the result after it."""
        graph, places = self._graph, self._plan.places
        output_places = {name: Place("output", index=at) for at, name in enumerate(graph.outputs)}
        return frozenset(
            state
            for state, output in (self._signature.state if self._signature else {}).items()
            if updates_in_place(graph, state, output)
            and places[graph.outputs[output]] == output_places[output]
        )


def _types(values: Mapping[str, Node]) -> dict[str, TensorType]:
    return {name: TensorType(node.shape, node.dtype) for name, node in values.items()}
