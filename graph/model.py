"""The graph: immutable nodes that point at their operands."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tilewright.graph.ops.basic import Constant, Input, Reshape
from tilewright.graph.ops.padded import ComputedSize, SizeInput
from tilewright.graph.ops.random import RandomState
from tilewright.graph.sizes import Size
from tilewright.graph.task import Operand, Task
from tilewright.graph.tensor import Array, Op, Shape


@dataclass(frozen=True, eq=False)
class Node:
    """One value, and the task that computes it from `inputs`."""

    name: str
    task: Task
    inputs: tuple["Node", ...] = field(default=(), repr=False)
    # The first axes, where the model's layer defines them and the task does not show it:
    # N for the batch, T for time and C for channels.
    layout: str = field(default="", repr=False)

    @property
    def op(self) -> Op:
        return self.task.op

    @property
    def shape(self) -> Shape:
        return self.task.result.stored_shape

    @property
    def dtype(self) -> str:
        return self.task.result.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.task.result.size

    @property
    def operand(self) -> Operand:
        """This value as an operand of the tasks that read it."""
        constant = isinstance(self.op, Constant)
        return Operand(self.shape, self.dtype, constant, within=self.task.result.within)

    @property
    def value(self) -> Array | None:
        return self.op.value if isinstance(self.op, Constant) else None

    def reading(self, inputs: tuple["Node", ...]) -> "Node":
        """The same task on other inputs of the same types."""
        if inputs == self.inputs:
            return self
        kinds = [(node.value is not None, node.task.result.within) for node in inputs]
        if kinds == [(operand.constant, operand.within) for operand in self.task.inputs]:
            return Node(self.name, self.task, inputs, self.layout)  # usual, and much faster
        seen = tuple(
            replace(operand, constant=constant, within=within)
            for operand, (constant, within) in zip(self.task.inputs, kinds, strict=True)
        )
        count = len(self.task.operands)
        extras = seen[count : count + len(self.task.epilogue_operands)]
        task = replace(self.task, operands=seen[:count], epilogue_operands=extras)
        return Node(self.name, task, inputs, self.layout)


def apply(name: str, op: Op, *inputs: Node) -> Node:
    operands = tuple(node.operand for node in inputs)
    result = op.infer(*operands)
    return Node(name, Task(op, operands, Operand(result.shape, result.dtype)), inputs)


def unreshaped(node: Node) -> Node:
    """The value that a node is a view of: itself, unless it is a reshape."""
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


def in_order(results: Iterable[Node]) -> list[Node]:
    """All nodes that `results` depend on, in topological order.

    It does not recurse, since models can be deep.
    """
    done: dict[Node, None] = {}
    stack = list(results)[::-1]
    while stack:
        waiting = [node for node in stack[-1].inputs if node not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


# A rule gets a node whose inputs are already rewritten, and a test for "has no other reader".
Rule = Callable[[Node, Callable[[Node], bool]], Node]
# Gives the value that a node's readers get in place of the one that was computed.
Adjust = Callable[[Node, Array], Array]


@dataclass(frozen=True)
class Graph:
    """A model as named input and output nodes."""

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.outputs.values())

    @property
    def sizes(self) -> dict[str, Size]:
        """The inputs that hold run-time sizes, by name, each with its size."""
        return {name: x.op.size for name, x in self.inputs.items() if isinstance(x.op, SizeInput)}

    @property
    def random_state(self) -> str | None:
        """The name of the input that holds the state of the generator of random numbers, if any."""
        return next((k for k, x in self.inputs.items() if isinstance(x.op, RandomState)), None)

    @property
    def computed_sizes(self) -> list[Size]:
        """The distinct sizes that its nodes compute from the data."""
        return list({x.op.size: None for x in self.nodes if isinstance(x.op, ComputedSize)})

    @cached_property
    def uses(self) -> Counter[Node]:
        """How often each value is read. Being an output counts as a read."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.outputs.values()])

    @cached_property
    def _readers(self) -> dict[Node, list[int]]:
        """The readers of each value, as positions in `nodes`."""
        readers = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for x in node.inputs:
                readers[x].append(position)
        return readers

    def next_reader(self, group: Sequence[Node]) -> Node | None:
        """The first node outside a group that reads from it."""
        positions = sorted(at for member in group for at in self._readers[member])
        return next((self.nodes[at] for at in positions if self.nodes[at] not in group), None)

    def shows_only_last(self, group: Sequence[Node]) -> bool:
        """Whether only the last node of a group is read from outside it.

        A kernel stores one value, so only such a group can be fused.
        """
        inside = Counter(x for member in group for x in member.inputs)
        return all(inside[member] == self.uses[member] for member in group[:-1])

    def rewrite(self, rule: Rule) -> "Graph":
        new: dict[Node, Node] = {}
        uses: Counter[Node] = Counter()
        for node in self.nodes:
            updated = node.reading(tuple(new[x] for x in node.inputs))
            new[node] = rule(updated, lambda x: uses[x] <= 1) if node.inputs else node
            uses[new[node]] += self.uses[node]
        return Graph(self.inputs, {name: new[node] for name, node in self.outputs.items()})

    def with_nodes(self, replacements: Sequence[Node]) -> "Graph":
        """The graph with another node for each of `nodes`, which still reads the present ones."""
        new: dict[Node, Node] = {}
        for node, own in zip(self.nodes, replacements, strict=True):
            inputs = tuple(new.get(x, x) for x in own.inputs)
            new[node] = own if inputs == own.inputs else replace(own, inputs=inputs)
        return Graph(self.inputs, {name: new[node] for name, node in self.outputs.items()})

    def evaluate(
        self, feeds: Mapping[str, Array], adjust: Adjust | None = None
    ) -> dict[str, Array]:
        """Runs the NumPy reference."""
        wanted = set(self.outputs.values())
        values = {node: value for node, value in self.trace(feeds, adjust) if node in wanted}
        return {name: values[node] for name, node in self.outputs.items()}

    def trace(
        self, feeds: Mapping[str, Array], adjust: Adjust | None = None
    ) -> Iterator[tuple[Node, Array]]:
        """Yields each node with its value in the NumPy reference. Dead values are freed."""
        given = (name for name in self.inputs if name != self.random_state)
        values = {self.inputs[name]: feeds[name] for name in given}
        remaining = self.uses.copy()
        for node in self.nodes:
            if isinstance(node.op, RandomState):
                values[node] = np.zeros(node.shape, node.dtype)
            elif not isinstance(node.op, Input):
                values[node] = node.task.evaluate([values[x] for x in node.inputs])
            if adjust:
                values[node] = adjust(node, values[node])
            yield node, values[node]
            for x in node.inputs:
                remaining[x] -= 1
                if not remaining[x]:
                    del values[x]
