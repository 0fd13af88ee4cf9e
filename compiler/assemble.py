"""Puts kernels, packed weights and the memory plan together."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.program import Call, Place, Program
from tilewright.codegen.llvm.emit import MachineCode
from tilewright.codegen.targets.target import Target
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.model import Node, unreshaped
from tilewright.graph.task import Task
from tilewright.graph.tensor import MAX_WEIGHT_BYTES, Array, TensorType
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space

SAMPLED = 256  # elements of a constant, by which those that may be equal are found


@dataclass(frozen=True)
class Built:
    """A schedule with its machine code."""

    schedule: Schedule
    code: MachineCode


class Assembler:
    """Plans a workload's memory and builds its generic kernels, which no schedule changes."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self._graph, self._target = workload.graph, target
        self._plan = workload.backend.plan_memory(workload.graph)
        self.steps = self._plan.steps
        tasks = dict.fromkeys(step.task for step in self.steps if step.task not in workload.tasks)
        schedules = {task: Space(task, target, workload.registry).fallback for task in tasks}
        self._generic = {task: Built(own, own.build()) for task, own in schedules.items()}

    def program(self, chosen: Mapping[Task, Built]) -> Program:
        return self._assemble(chosen, Schedule.packed, _DistinctWeights(self._target.granule))

    def without_weights(self, chosen: Mapping[Task, Built]) -> Program:
        """A program for timing: its packed weights have their size, but take no memory."""

        def zeros(schedule: Schedule, position: int, stored: Array) -> Array:
            return np.broadcast_to(np.uint8(0), schedule.packed_bytes[position])

        return self._assemble(chosen, zeros, _Weights(self._target.granule))

    def kernels(self, chosen: Mapping[Task, Built]) -> dict[str, ir.Kernel]:
        """Each distinct kernel, under the name of the first layer that runs it."""
        first: dict[Task, Node] = {}
        for step in self.steps:
            first.setdefault(step.task, step)
        builds = {**self._generic, **chosen}
        return {
            f"{index}: {type(task.op).__name__} {step.name!a}": builds[task].schedule.kernel()
            for index, (task, step) in enumerate(first.items())
        }

    def _assemble(
        self,
        chosen: Mapping[Task, Built],
        pack: Callable[[Schedule, int, Array], Array],
        weights: "_Weights",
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
        return Program(
            self._target, inputs, outputs, calls, weights.arrays, plan.arena_bytes, plan.fault
        )


def _types(values: Mapping[str, Node]) -> dict[str, TensorType]:
    return {name: TensorType(node.shape, node.dtype) for name, node in values.items()}


class _Weights:
    """Lays out the constants of a program, one after another."""

    def __init__(self, granule: int) -> None:
        self._granule = granule
        self.arrays: list[Array] = []
        self._places: dict[object, Place] = {}
        self._size = 0

    def add(self, identity: object, make: Callable[[], Array]) -> Place:
        """The place of a constant. It is made once, though each step of an RNN asks for it."""
        if identity not in self._places:
            self._places[identity] = self._place(make())
        if self._size > MAX_WEIGHT_BYTES:
            raise InputError(
                f"Once packed, the weights are over the limit of {MAX_WEIGHT_BYTES >> 20:,} MiB. "
                "Split the model into smaller ones."
            )
        return self._places[identity]

    def _place(self, array: Array) -> Place:
        place = Place("weights", self._size)
        self.arrays.append(array)
        self._size += aligned(array.nbytes, self._granule)
        return place


class _DistinctWeights(_Weights):
    """Lays out constants, and gives those with the same bytes one place."""

    def __init__(self, granule: int) -> None:
        super().__init__(granule)
        self._similar: dict[object, list[tuple[Array, Place]]] = defaultdict(list)

    def _place(self, array: Array) -> Place:
        # A packed array is often a view, which is slow to read whole. A sample tells most apart.
        sample = array.flat[np.arange(0, array.size, array.size // SAMPLED + 1)]
        similar = self._similar[array.nbytes, sample.tobytes()]
        for other, place in similar:
            if other.tobytes() == array.tobytes():
                return place
        similar.append((array, place := super()._place(array)))
        return place
