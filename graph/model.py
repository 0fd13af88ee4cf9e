"""The graph: immutable nodes that point at their operands."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tilewright.graph.ops.basic import Constant, Input, Reshape
from tilewright.graph.ops.control import (
    STOPPED,
    Advance,
    Begin,
    Captured,
    Carried,
    Collect,
    End,
    Final,
)
from tilewright.graph.ops.padded import ComputedSize, SizeInput
from tilewright.graph.ops.random import RandomState
from tilewright.graph.sizes import Size, bounds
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


def viewed(node: Node) -> Node:
    """The value that a node is a view of, also across the edges of blocks."""
    while is_view(node):
        node = node.inputs[0]
    return node


def is_view(node: Node) -> bool:
    """Whether a node lies where its operand does. Only a reshape can lie among the constants."""
    if isinstance(node.op, Captured | Final):
        return unreshaped(node.inputs[0]).value is None
    return isinstance(node.op, Reshape)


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


def _with_whole_blocks(nodes: list[Node]) -> list[Node]:
    """A topological order in which each block's nodes stand together, from `Begin` to `End`."""
    ends = {node.inputs[0]: at for at, node in enumerate(nodes) if isinstance(node.op, End)}
    if not ends:
        return nodes
    around: dict[Node, set[Node]] = {}  # the `Begin` of each block that a value lies in
    members: dict[Node | None, list[Node]] = defaultdict(list)
    for node in nodes:
        operands = node.inputs[1:] if isinstance(node.op, Final) else node.inputs
        around[node] = {node}.intersection(ends).union(*(around[x] for x in operands))
        whole = [node]
        if isinstance(node.op, End):
            around[node].remove(node.inputs[0])
            whole = [*members.pop(node.inputs[0]), node]
        members[min(around[node], key=ends.__getitem__, default=None)] += whole
    return members[None]


@dataclass(frozen=True)
class Block:
    """A part of a graph that runs any number of times: a loop's body, or a branch."""

    begin: Node
    end: Node
    positions: range  # in the graph's nodes, from `begin` to `end`

    @property
    def nexts(self) -> dict[Node, Node]:
        """Each carried value, with the value that it takes for the next iteration."""
        assert isinstance(self.end.op, End)
        pairs = self.end.inputs[2 : 2 + 2 * self.end.op.carried]
        return dict(zip(pairs[::2], pairs[1::2], strict=True))

    @property
    def results(self) -> tuple[Node, ...]:
        """The values that are read after it, besides the carried ones."""
        return self.end.inputs[2 + 2 * len(self.nexts) :]

    @property
    def repeats(self) -> bool:
        """Whether it can run more than once."""
        count = self.begin.inputs[0].value
        return count is None or count.item() > 1

    @property
    def is_counted(self) -> bool:
        """Whether no condition and no data decide how often it runs."""
        count, conditions = self.begin.inputs[0], (self.begin.inputs[1], self.end.inputs[1])
        assert isinstance(self.end.op, End)
        if count.value is None:
            is_fixed = isinstance(unreshaped(count).op, SizeInput)
        else:
            is_fixed = count.value.item() <= self.end.op.limit
        return is_fixed and all(x.value is not None and x.value.item() for x in conditions)

    @property
    def iterations(self) -> int | None:
        """How often it runs, if that is known when compiling."""
        count = self.begin.inputs[0].value
        return max(int(count.item()), 0) if self.is_counted and count is not None else None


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
        """All nodes, in the order in which they first run."""
        return _with_whole_blocks(in_order(self.outputs.values()))

    @cached_property
    def blocks(self) -> dict[Node, Block]:
        """Each block by its `Begin`. An inner one comes before the one around it."""
        starts = {x: at for at, x in enumerate(self.nodes) if isinstance(x.op, Begin)}
        return {
            end.inputs[0]: Block(end.inputs[0], end, range(starts[end.inputs[0]], at + 1))
            for at, end in enumerate(self.nodes)
            if isinstance(end.op, End)
        }

    def blocks_around(self, node: Node) -> Sequence[Block]:
        """The blocks that a node lies in, from the innermost on."""
        return self._blocks_around.get(node, ())

    def runs(self, node: Node) -> int:
        """How often a node runs in one call, at the largest sizes.

        A block that has a condition, or a count from the data, counts once.
        """
        counts = (own.begin.inputs[0] for own in self.blocks_around(node) if own.is_counted)
        return math.prod(max(_largest_count(count), 1) for count in counts)

    @cached_property
    def _blocks_around(self) -> dict[Node, list[Block]]:
        around = defaultdict(list)
        for block in self.blocks.values():
            for at in block.positions:
                around[self.nodes[at]].append(block)
        return around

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
        """The distinct sizes that its nodes compute from the data, but for those inside blocks."""
        outside = (x for x in self.nodes if not self.blocks_around(x))
        return list({x.op.size: None for x in outside if isinstance(x.op, ComputedSize)})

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
        """Yields each node with its value in the NumPy reference, each time that it runs.

        Dead values are freed, those of a block after its last iteration.
        """
        given = (name for name in self.inputs if name != self.random_state)
        values = {self.inputs[name]: feeds[name] for name in given}
        remaining, at = self.uses.copy(), 0
        while at < len(self.nodes):
            block = self.blocks.get(self.nodes[at])
            positions = block.positions if block else range(at, at + 1)
            yield from self._trace(positions, values, adjust)
            for x in (x for position in positions for x in self.nodes[position].inputs):
                remaining[x] -= 1
                if not remaining[x]:
                    values.pop(x, None)
            at = positions.stop

    def _trace(
        self, positions: range, values: dict[Node, Array], adjust: Adjust | None
    ) -> Iterator[tuple[Node, Array]]:
        at = positions.start
        while at < positions.stop:
            node = self.nodes[at]
            if isinstance(node.op, Collect):
                node.op.write(values[node], *(values[x] for x in node.inputs[:2]))
            elif isinstance(node.op, RandomState):
                values[node] = np.zeros(node.shape, node.dtype)
            elif not isinstance(node.op, Input | Carried):
                values[node] = node.task.evaluate([values[x] for x in node.inputs])
            if block := self.blocks.get(node):
                yield from self._iterate(block, values, adjust)
            elif not isinstance(node.op, Collect):  # its `Final` shows it when it is complete
                if adjust:
                    values[node] = adjust(node, values[node])
                yield node, values[node]
            at = block.positions.stop if block else at + 1

    def _iterate(
        self, block: Block, values: dict[Node, Array], adjust: Adjust | None
    ) -> Iterator[tuple[Node, Array]]:
        assert isinstance(block.end.op, End)
        advance, operands = (
            Advance(block.end.op.limit),
            (block.begin.inputs[0], block.end.inputs[1]),
        )
        inside = {self.nodes[at] for at in block.positions}.intersection(block.results)
        values |= {x: np.zeros(x.shape, x.dtype) for x in inside}
        values |= {x: values[x.inputs[0]] for x in block.nexts}
        while values[block.begin].item() != STOPPED:
            yield from self._trace(block.positions[1:-1], values, adjust)
            index = advance.evaluate(*(values[x] for x in (*operands, block.begin)))
            values |= {x: values[y] for x, y in block.nexts.items()} | {block.begin: index}
        values[block.end] = values[block.begin]


def _largest_count(count: Node) -> int:
    op = unreshaped(count).op
    return bounds(op.size)[1] if isinstance(op, SizeInput) else int(op.evaluate().item())
