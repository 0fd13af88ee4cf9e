"""Runs a model's compiled kernels on samples in this process, each kernel in any of its formats."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.jit import Harness, LaunchList, LoadedKernel, link_harness
from tilewright.codegen.link.program import Place
from tilewright.codegen.targets.cores import usable_cores
from tilewright.codegen.targets.target import Target
from tilewright.compiler.assemble import Built
from tilewright.compiler.memory import plan_memory
from tilewright.compiler.precision.options import Mix, Options
from tilewright.errors import InputError
from tilewright.graph.compare import relative_distance, relative_error
from tilewright.graph.model import Graph, Node, unreshaped
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.runtime.random_inputs import Tensors
from tilewright.runtime.samples import Sample


class MixRunner:
    """Measures how far a mix of formats moves a model's results from those in float32.

    The kernels are the very object code that `kernel_of` gives for linking. Formats do not change
    where values lie, so all mixes share one memory plan, and a run can go on from any kernel.
    """

    def __init__(
        self,
        graph: Graph,
        options: Options,
        target: Target,
        kernel_of: Callable[[Task], Built],
        stack: ExitStack,
    ) -> None:
        self._graph, self._options, self._target = graph, options, target
        self._kernel_of, self._stack = functools.cache(kernel_of), stack
        self._plan = plan_memory(graph, target.granule)
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._watched = _floats_made_discrete(graph)
        self._threads = min(target.threads, usable_cores())
        self._memory = {
            "arena": [_memory(self._plan.arena_bytes)],
            "input": [_memory(x.operand.nbytes) for x in graph.inputs.values()],
            "output": [_memory(x.operand.nbytes) for x in graph.outputs.values()],
        }
        self._scratch = _memory(0)
        self._kernels: dict[str, LoadedKernel] = {}
        self._constants: dict[object, Array] = {}
        self._launches: dict[Node, LaunchList] = {}
        self._expected: dict[Sample, Tensors] = {}

    @property
    def watches_inner_values(self) -> bool:
        return bool(self._watched)

    def error(self, mix: Mix, sample: Sample, outputs_only: bool = False) -> float:
        """The error of a mix on a sample.

        A value such as a class index shows no error until it flips. So unless `outputs_only`, the
        floats that it is computed from count as outputs too.
        """
        expected = self.expected(sample)
        self._feed(sample)
        if outputs_only:
            expected = {name: expected[name] for name in self._graph.outputs}
        return self._error_of(self._run(mix), expected)

    def expected(self, sample: Sample) -> Tensors:
        """The results in float32. Raises InputError for a sample on which they judge nothing."""
        if sample not in self._expected:
            self._feed(sample)
            if (results := self._run({})) is None:
                raise InputError(
                    f"The sample {sample.path} leads the model to an index out of range. "
                    "Mend it or remove it."
                )
            for name in self._graph.outputs:
                if np.isnan(results[name]).all():
                    raise InputError(
                        f"On the sample {sample.path}, the output {name!r} is NaN throughout, even "
                        "in float32. Mend that sample or remove it."
                    )
            self._expected[sample] = results
        return self._expected[sample]

    def local_errors(self, sample: Sample) -> dict[int, dict[str, float]]:
        """The error of each format in its own kernel's result, when all before it is float32."""
        errors: dict[int, dict[str, float]] = {}
        self._feed(sample)
        for step in self._plan.steps:
            self._launch(step, step)
            if own := self._options.get(position := self._positions.get(step, -1)):
                exact, errors[position] = self._value(step).copy(), {}
                for name, node in own.items():
                    self._launch(step, node)
                    errors[position][name] = relative_distance(self._value(step), exact)
                self._value(step)[...] = exact
        return errors

    def errors_of_each(self, mixes: Sequence[Mix], sample: Sample) -> Iterator[float]:
        """Yields the error of each of some mixes, which come in the order of their first kernels.

        The float32 kernels before a mix's first one run only once for all of them.
        """
        expected, done, seen = self.expected(sample), 0, Tensors()
        steps = {self._positions.get(step): at for at, step in enumerate(self._plan.steps)}
        live = [*self._memory["arena"], *self._memory["output"]]
        self._feed(sample)
        for mix in mixes:
            first = steps[min(mix)]
            self._run_steps({}, done, first, seen)
            done, saved = first, [buffer.copy() for buffer in live]
            yield self._error_of(self._run(mix, first, seen), expected)
            for buffer, before in zip(live, saved, strict=True):
                buffer[...] = before

    @functools.cached_property
    def _harness(self) -> Harness:
        harness = Harness(link_harness(), self._threads)
        self._stack.callback(harness.close)
        return harness

    @staticmethod
    def _error_of(results: Tensors | None, expected: Tensors) -> float:
        return np.inf if results is None else relative_error(results, expected)

    def _feed(self, sample: Sample) -> None:
        for (name, node), buffer in zip(
            self._graph.inputs.items(), self._memory["input"], strict=True
        ):
            buffer[: node.operand.nbytes] = np.frombuffer(sample.inputs[name].tobytes(), np.uint8)
        if self._plan.fault:
            self._bytes_at(self._plan.fault)[:4] = 0

    def _run(self, mix: Mix, first: int = 0, seen: Tensors | None = None) -> Tensors | None:
        """Runs from a step to the end. Returns the results, or None for an index out of range."""
        results = dict(seen or {})
        self._run_steps(mix, first, len(self._plan.steps), results)
        if self._plan.fault and self._bytes_at(self._plan.fault)[:4].any():
            return None
        for (name, node), buffer in zip(
            self._graph.outputs.items(), self._memory["output"], strict=True
        ):
            results[name] = buffer[: node.operand.nbytes].view(node.dtype).copy()
        return results

    def _run_steps(self, mix: Mix, first: int, end: int, seen: Tensors) -> None:
        for step in self._plan.steps[first:end]:
            position = self._positions.get(step, -1)
            self._launch(step, self._options[position][mix[position]] if position in mix else step)
            for at, x in enumerate(self._watched.get(step, ())):
                seen[f"\0{position} {at}"] = self._value(x).copy()  # no output has such a name

    def _launch(self, step: Node, node: Node) -> None:
        """Runs a step as `node`, which is the step itself or one of its formats."""
        built = self._kernel_of(node.task)
        if node not in self._launches:
            if built.code.hash not in self._kernels:
                loaded = closing(LoadedKernel(built.code, self._target))
                self._kernels[built.code.hash] = self._stack.enter_context(loaded)
            addresses = [array.ctypes.data for array in self._arguments(step, node, built)]
            self._launches[node] = LaunchList(
                [(self._kernels[built.code.hash], addresses)], (0, 0, 0)
            )
        shared, local = aligned(built.code.shared_bytes), aligned(built.code.local_bytes)
        if self._scratch.nbytes < shared + self._threads * local:
            self._scratch = _memory(shared + self._threads * local)
        launches, start = self._launches[node], self._scratch.ctypes.data
        launches.scratch = (start, start + shared, local)
        self._harness.run(launches)

    def _arguments(self, step: Node, node: Node, built: Built) -> Iterator[Array]:
        schedule = built.schedule
        for position, x in enumerate(node.inputs):
            if x.value is not None and position in schedule.packed_constants:
                packed = functools.partial(schedule.packed, position, x.value)
                yield self._constant((x, schedule, position), packed)
            elif (value := unreshaped(x).value) is not None:
                yield self._constant(unreshaped(x), value.view)
            else:
                yield self._bytes_at(self._plan.places[x])
        yield self._bytes_at(self._plan.places[step])
        for position, table in schedule.packing_tables().items():
            yield self._constant((schedule, position), table.view)
        if self._plan.fault and step.task.can_fault:
            yield self._bytes_at(self._plan.fault)

    def _constant(self, identity: object, make: Callable[[], Array]) -> Array:
        if identity not in self._constants:
            array = make()
            self._constants[identity] = copy = _memory(array.nbytes)
            copy[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return self._constants[identity]

    def _bytes_at(self, place: Place) -> Array:
        return self._memory[place.space][place.index][place.offset :]

    def _value(self, node: Node) -> Array:
        """A view of a node's value, where it lies now."""
        result, raw = node.task.result, self._bytes_at(self._plan.places[node])
        elements = raw[: result.span * result.itemsize].view(result.dtype)
        return as_strided(
            elements, result.stored_shape, [s * result.itemsize for s in result.strides]
        )


@contextmanager
def open_runner(
    graph: Graph, options: Options, target: Target, kernel_of: Callable[[Task], Built]
) -> Iterator[MixRunner]:
    with ExitStack() as stack:
        yield MixRunner(graph, options, target, kernel_of, stack)


def _floats_made_discrete(graph: Graph) -> dict[Node, list[Node]]:
    """The computed floats that each node with an integer or boolean result reads, if it has any."""
    floats = {
        node: [x for x in node.inputs if x.dtype == "float32" and unreshaped(x).inputs]
        for node in graph.nodes
        if not node.dtype.startswith("float")
    }
    return {node: own for node, own in floats.items() if own}


def _memory(size: int) -> Array:
    raw = np.zeros(aligned(size) + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :]
