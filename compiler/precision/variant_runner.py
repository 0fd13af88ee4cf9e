"""Runs one variant's compiled kernels in this process, each kernel in any of its formats."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.codegen.link.program import Place
from tilewright.compiler.assemble import Built
from tilewright.compiler.dispatch import SizedCall
from tilewright.compiler.memory import plan_memory
from tilewright.compiler.precision.launcher import Launcher, zeroed_memory
from tilewright.compiler.precision.options import Mix, Options
from tilewright.compiler.workload import Workload
from tilewright.graph.compare import relative_distance
from tilewright.graph.model import Graph, Node, unreshaped
from tilewright.graph.sizes import value_of
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array, Shape
from tilewright.runtime.dtypes import is_float
from tilewright.runtime.random_inputs import Tensors

KernelOf = Callable[[Task], Built]  # gives the very object code that will be linked


class VariantRunner:
    """Runs the call that it was last fed, in any mix of its own graph.

    Formats do not change where values lie, so all mixes share one memory plan, and a run can go on
    from any kernel. Results have no padding.
    """

    def __init__(
        self, workload: Workload, options: Options, kernel_of: KernelOf, launcher: Launcher
    ) -> None:
        graph = self._graph = workload.graph
        self._options, self._kernel_of, self._launcher = options, kernel_of, launcher
        self._plan = plan_memory(graph, launcher.target.granule)
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._watched = _floats_made_discrete(graph)
        self._memory = {
            "arena": [zeroed_memory(self._plan.arena_bytes)],
            "input": [zeroed_memory(x.operand.nbytes) for x in graph.inputs.values()],
            "output": [zeroed_memory(x.operand.nbytes) for x in graph.outputs.values()],
        }
        self._inputs = _arrays(graph.inputs, self._memory["input"])
        self._outputs = _arrays(graph.outputs, self._memory["output"])
        self._call: SizedCall | None = None
        self.fault = 0  # the status of the last run
        self._launches: dict[Node, Callable[[], None]] = {}

    @property
    def watches_inner_values(self) -> bool:
        return bool(self._watched)

    def feed(self, call: SizedCall, inputs: Tensors) -> None:
        """Sets up a call. Any state that is not among the inputs is zeros."""
        for name, shape in call.inputs.items():
            padded = self._inputs[name]
            if padded.shape != shape and is_float(padded.dtype.name):
                padded[...] = np.nan  # so that a format whose scale saw padding would be ruled out
            _corner(padded, shape)[...] = inputs.get(name, 0)
        for name, size in self._graph.sizes.items():
            self._inputs[name][...] = value_of(size, call.lengths)
        self._call = call

    def run(self, mix: Mix, first: int = 0, seen: Tensors | None = None) -> Tensors | None:
        """Runs from a step to the end. Returns the results, or None if the run fails."""
        results = dict(seen or {})
        fault = self._bytes_at(self._plan.fault)[:4] if self._plan.fault else np.zeros(0)
        fault[...] = 0
        self._run_steps(mix, first, len(self._plan.steps), results)
        self.fault = int.from_bytes(fault.tobytes(), sys.byteorder)
        if self.fault:
            return None
        assert self._call is not None
        shapes = self._call.signature.output_shapes(self._call.lengths, self._outputs)
        return results | {k: _corner(self._outputs[k], own).copy() for k, own in shapes.items()}

    def run_each(self, mixes: Sequence[Mix]) -> Iterator[tuple[int, Tensors | None]]:
        """Yields the index and the results of each mix that is not empty.

        The float32 kernels before a mix's first one run only once for all of them.
        """
        steps = {self._positions.get(step): at for at, step in enumerate(self._plan.steps)}
        live, done, seen = [*self._memory["arena"], *self._memory["output"]], 0, Tensors()
        firsts = {at: steps[self._outside_blocks(min(mix))] for at, mix in enumerate(mixes) if mix}
        for first, index in sorted((first, at) for at, first in firsts.items()):
            self._run_steps({}, done, first, seen)
            done, saved = first, [buffer.copy() for buffer in live]
            yield index, self.run(mixes[index], first, seen)
            for buffer, before in zip(live, saved, strict=True):
                buffer[...] = before

    def local_errors(self) -> dict[int, dict[str, float]]:
        """The error of each format in its own kernel's result, when all before it is float32."""
        errors: dict[int, dict[str, float]] = {}
        for step in self._following_jumps(0, len(self._plan.steps)):
            own = self._options.get(position := self._positions.get(step, -1))
            again = self._repeatable(step) if own else functools.partial(self._launch, step)
            again(step)
            if own:
                exact, worst = self._true_part(step), errors.setdefault(position, {})
                for name, node in own.items():
                    again(node)
                    error = relative_distance(self._true_part(step), exact)
                    worst[name] = max(error, worst.get(name, 0))
                again(step)
        return errors

    def _repeatable(self, step: Node) -> Callable[[Node], None]:
        """Runs a step as often as it is called. In a loop, its result may overwrite an operand."""
        if not self._graph.blocks_around(step):
            return functools.partial(self._launch, step)
        before = self._value(step).copy()

        def launch(node: Node) -> None:
            self._value(step)[...] = before
            self._launch(step, node)

        return launch

    def _outside_blocks(self, position: int) -> int:
        """The position of a node, or of the `Begin` of the outermost block that it lies in."""
        around = self._graph.blocks_around(self._graph.nodes[position])
        return around[-1].positions.start if around else position

    def _following_jumps(self, first: int, end: int) -> Iterator[Node]:
        """Yields the steps in the order that they run. The caller runs each before the next."""
        at = first
        while at < end:
            yield (step := self._plan.steps[at])
            jump = self._plan.jumps.get(step)
            at = jump.target if jump and jump.is_taken(at, self._value(step).item()) else at + 1

    def _run_steps(self, mix: Mix, first: int, end: int, seen: Tensors) -> None:
        for step in self._following_jumps(first, end):
            position = self._positions.get(step, -1)
            self._launch(step, self._options[position][mix[position]] if position in mix else step)
            for at, x in enumerate(self._watched.get(step, ())):
                seen[f"\0{position} {at}"] = self._true_part(x)  # no output has such a name

    def _launch(self, step: Node, node: Node) -> None:
        """Runs a step as `node`, which is the step itself or one of its formats."""
        if node not in self._launches:
            built = self._kernel_of(node.task)
            self._launches[node] = self._launcher.bound(built, self._arguments(step, node, built))
        self._launches[node]()

    def _arguments(self, step: Node, node: Node, built: Built) -> Iterator[Array]:
        schedule, constant = built.schedule, self._launcher.constant
        for position, x in enumerate(node.inputs):
            if x.value is not None and position in schedule.packed_constants:
                packed = functools.partial(schedule.packed, position, x.value)
                yield constant((x, schedule, position), packed)
            elif (value := unreshaped(x).value) is not None:
                yield constant(unreshaped(x), value.view)
            else:
                yield self._bytes_at(self._plan.places[x])
        yield self._bytes_at(self._plan.places[step])
        for position, table in schedule.packing_tables().items():
            yield constant((schedule, position), table.view)
        if self._plan.fault and step.task.can_fault:
            yield self._bytes_at(self._plan.fault)

    def _bytes_at(self, place: Place) -> Array:
        return self._memory[place.space][place.index][place.offset :]

    def _value(self, node: Node) -> Array:
        """A view of a node's value, where it lies now."""
        if node.value is not None:
            return node.value
        result, raw = node.task.result, self._bytes_at(self._plan.places[node])
        elements = raw[: result.span * result.itemsize].view(result.dtype)
        return as_strided(
            elements, result.stored_shape, [s * result.itemsize for s in result.strides]
        )

    def _true_part(self, node: Node) -> Array:
        """A copy of a node's elements, without those beyond its extents."""
        source = unreshaped(node)
        task, values = source.task, source.task.result.from_stored(self._value(source))
        counts = source.inputs[len(source.inputs) - len(task.extents) :]
        pairs = zip(task.extents, counts, strict=True)
        # Cutting a digit leaves those that vary faster where they are.
        for extent, count in sorted(pairs, key=lambda pair: -pair[0].stride):
            values = values.reshape(-1, extent.size, extent.stride)[:, : self._value(count).item()]
        return values.copy()


def _floats_made_discrete(graph: Graph) -> dict[Node, list[Node]]:
    """The computed floats that each node with an integer or boolean result reads, if it has any."""
    floats = {
        node: [x for x in node.inputs if x.dtype == "float32" and unreshaped(x).inputs]
        for node in graph.nodes
        if not is_float(node.dtype) and not graph.blocks_around(node)
    }
    return {node: own for node, own in floats.items() if own}


def _arrays(nodes: Mapping[str, Node], buffers: Sequence[Array]) -> Tensors:
    """Each node's buffer, as an array of its type."""
    return {
        name: buffer[: node.operand.nbytes].view(node.dtype).reshape(node.shape)
        for (name, node), buffer in zip(nodes.items(), buffers, strict=True)
    }


def _corner(padded: Array, shape: Shape) -> Array:
    """A view of a tensor's true part."""
    return as_strided(padded, shape, padded.strides)
