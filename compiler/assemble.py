"""Puts kernels, packed weights and the memory plan together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.codegen.link.program import Call, Place, Program
from tilewright.codegen.llvm.emit import MachineCode
from tilewright.codegen.targets.target import Target
from tilewright.compiler.weight_layout import DistinctWeights, WeightLayout, memory_of
from tilewright.compiler.workload import Workload
from tilewright.graph.model import Node, unreshaped
from tilewright.graph.ops.padded import ComputedSize
from tilewright.graph.rewrites.in_place import updates_in_place
from tilewright.graph.sizes import Lengths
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
        graph, signature = workload.graph, workload.model.signature
        self._graph, self._signature, self._target = graph, signature, target
        self._lengths = workload.lengths
        ties = signature.state.items() if signature else ()
        self._updated = {
            state: output for state, output in ties if updates_in_place(graph, state, output)
        }
        updates = {unreshaped(graph.outputs[output]) for output in self._updated.values()}
        self._plan = workload.backend.plan_memory(graph, updates)
        self.steps = self._plan.steps
        self.runs = np.array(list(map(graph.runs, self.steps)))  # how often each runs in a call
        nodes = (*self.steps, *self._plan.restores)
        tasks = dict.fromkeys(node.task for node in nodes if node.task not in workload.tasks)
        schedules = {task: Space(task, target, workload.registry).fallback for task in tasks}
        self._generic = {task: Built(own, own.build()) for task, own in schedules.items()}

    def program(self, chosen: Mapping[Task, Built], weights: WeightLayout | None = None) -> Program:
        """The program with these kernels. The variants of a library all add to one `weights`."""
        weights = weights or DistinctWeights(self._target.granule)
        return self._assemble(chosen, Schedule.packed, weights)

    def without_weights(self, chosen: Mapping[Task, Built]) -> Program:
        """A program for timing: its packed weights have their size, but take no memory.

        Its data means nothing, so each count of the data has the workload's length in its place.
        """

        def zeros(schedule: Schedule, position: int, stored: Array) -> Array:
            return np.broadcast_to(np.uint8(0), schedule.packed_bytes[position])

        return self._assemble(chosen, zeros, WeightLayout(self._target.granule), self._lengths)

    def schedules(self, chosen: Mapping[Task, Built]) -> list[tuple[Node, Schedule]]:
        """Each step, with the schedule of its kernel."""
        builds = {**self._generic, **chosen}
        return [(step, builds[step.task].schedule) for step in self.steps]

    def _assemble(
        self,
        chosen: Mapping[Task, Built],
        pack: Callable[[Schedule, int, Array], Array],
        weights: WeightLayout,
        counts: Lengths | None = None,
    ) -> Program:
        plan, builds = self._plan, {**self._generic, **chosen}

        def place(schedule: Schedule, position: int, x: Node) -> Place:
            if x.value is not None and position in schedule.packed_constants:
                packed = partial(pack, schedule, position, x.value)
                operand, how = schedule.template.task.operands[position], schedule.packing
                return weights.add((memory_of(x.value), operand, position, how), packed)
            value = unreshaped(x).value
            return plan.places[x] if value is None else weights.add(unreshaped(x), lambda: value)

        def call(step: Node, fault: Place | None) -> Call:
            built = builds[step.task]
            schedule = built.schedule
            arguments = [place(schedule, position, x) for position, x in enumerate(step.inputs)]
            symbol = step.op.size.symbol if isinstance(step.op, ComputedSize) else None
            if counts and symbol:
                arguments[0] = weights.add(
                    symbol, lambda: np.array([counts[symbol.name]], np.int64)
                )
            arguments.append(plan.places[step])
            for position, table in schedule.packing_tables().items():
                arguments.append(weights.add((schedule, position), table.view))
            if fault and step.task.can_fault:
                arguments.append(fault)
            return Call(built.code, tuple(arguments), plan.jumps.get(step))

        return Program(
            target=self._target,
            inputs=_types(self._graph.inputs),
            outputs=_types(self._graph.outputs),
            calls=[call(step, plan.fault) for step in self.steps],
            weights=weights.arrays,
            arena_bytes=plan.arena_bytes,
            fault=plan.fault,
            signature=self._signature,
            sizes=self._graph.sizes,
            random_state=self._graph.random_state,
            computed_sizes=self._graph.computed_sizes,
            in_place=self._state_in_place(),
            restores=[call(step, flag) for step, flag in plan.restores.items()],
        )

    def _state_in_place(self) -> frozenset[str]:
        """The state that a kernel updates where it lies, unless the plan copies its result."""
        outputs, places = self._graph.outputs, self._plan.places
        own_place = {name: Place("output", index=at) for at, name in enumerate(outputs)}
        return frozenset(
            state
            for state, name in self._updated.items()
            if places[outputs[name]] == own_place[name]
        )


def _types(values: Mapping[str, Node]) -> dict[str, TensorType]:
    return {name: TensorType(node.shape, node.dtype) for name, node in values.items()}
