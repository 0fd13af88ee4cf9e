"""Lists the kernels of a graph in the order that they run, and finds which values share memory."""

from dataclasses import dataclass, field

from tilewright.graph.model import Block, Graph, Node, apply, is_view, viewed
from tilewright.graph.ops.basic import Concat, Reshape
from tilewright.graph.ops.control import Advance, Captured, Carried, End, Final
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.padded import Mask
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.rewrites.in_place import first_update

Home = tuple[Node, int]  # the value that owns the memory, and a byte offset into it


@dataclass(frozen=True)
class BlockSteps:
    """The first and the last step of a block. The first is its `Begin`."""

    block: Block
    last: Node


@dataclass
class Steps:
    """The nodes that need a kernel, with the copies that the graph only implies."""

    homes: dict[Node, Home]
    nodes: list[Node] = field(default_factory=list)
    blocks: list[BlockSteps] = field(default_factory=list)  # each before those around it

    @staticmethod
    def of(graph: Graph) -> "Steps":
        steps, ends = Steps(_homes(graph)), {own.end: own for own in graph.blocks.values()}
        for node in graph.nodes:
            if block := graph.blocks.get(node):
                for carried in block.nexts:
                    steps.copy(carried.inputs[0], into=carried)
            if _needs_kernel(node):
                steps.nodes.append(node)
            elif node in ends:
                steps._end(ends[node])
            elif isinstance(node.op, Captured | Final) and not is_view(node):
                steps.copy(node.inputs[0], into=node)
        return steps

    def owner(self, x: Node) -> Node:
        return self.homes[x][0]

    def copy(self, x: Node, into: Node | None = None) -> Node:
        """Adds a step that copies a value into the memory of another, or into memory of its own."""
        step = apply((into or x).name, Reshape(x.shape), x)
        self.nodes.append(step)
        self.homes[step] = self.homes[into] if into else (step, 0)
        return step

    def _end(self, block: Block) -> None:
        """Adds the steps that hand the carried values to the next iteration, and that start it."""
        changed = {x: y for x, y in block.nexts.items() if self.owner(y) is not x}

        def saved(x: Node) -> Node:  # from the copies below, as in a swap of two carried values
            return self.copy(x) if self.owner(x) in changed else x

        nexts = {x: saved(y) for x, y in changed.items()}
        condition = saved(block.end.inputs[1])
        for carried, following in nexts.items():
            if not self._share(block, carried, following):
                self.copy(following, into=carried)
        if block.repeats:
            assert isinstance(block.end.op, End)
            operands = (block.begin.inputs[0], condition, block.begin)
            self.nodes.append(apply(block.end.name, Advance(block.end.op.limit), *operands))
            self.homes[self.nodes[-1]] = self.homes[block.begin]
        self.blocks.append(BlockSteps(block, self.nodes[-1]))

    def _share(self, block: Block, carried: Node, following: Node) -> bool:
        """Lets a next value be written straight over the carried one, if that is safe."""
        owner, start = self.owner(following), self.nodes.index(block.begin)
        written = next((at for at, x in enumerate(self.nodes) if self.owner(x) is owner), 0)
        if written <= start or owner.task.result.nbytes != carried.task.result.nbytes:
            return False
        writer, *later = self.nodes[written:]
        is_nested = any(
            self.nodes.index(own.block.begin) <= written <= self.nodes.index(own.last)
            for own in self.blocks
        )
        is_read_later = any(self.owner(x) is carried for step in later for x in step.inputs)
        if is_nested or is_read_later or not self._may_overwrite(writer, carried):
            return False
        moved = [x for x in self.homes if self.owner(x) is owner]
        self.homes |= {x: (carried, self.homes[x][1]) for x in moved}
        return True

    def _may_overwrite(self, writer: Node, carried: Node) -> bool:
        """Whether a kernel is right if its result lies in a carried value, which it may read."""
        task = writer.task
        read = [at for at, x in enumerate(writer.inputs) if self.owner(x) is carried]
        if not read:
            return True
        in_step = isinstance(task.op, Elementwise) or (
            isinstance(task.op, Scatter) and read == [0] and not task.epilogue
        )
        return in_step and all(
            (x.size, x.nbytes) == (carried.size, carried.task.result.nbytes)
            and not (x.access or x.layout or x.within)
            for x in (task.result, *(task.inputs[at] for at in read))
        )


def _needs_kernel(node: Node) -> bool:
    if isinstance(node.op, Concat) and node.op.in_place:
        return not all(node.op.in_place)
    return bool(node.inputs) and not isinstance(node.op, Reshape | Captured | Carried | End | Final)


def _homes(graph: Graph) -> dict[Node, Home]:
    """The owner of each value's memory, and the offset into it.

    A reshape is another view of its operand, and a part of a concatenation may lie in the result.
    A mask may fill the padding of its operand where that lies.
    """
    homes = {node: (node, 0) for node in graph.nodes}
    for node in reversed(graph.nodes):
        homes[first_update(graph, node)] = homes[node]
        if isinstance(node.op, Concat):
            (owner, offset), result = homes[node], node.task.result
            step = result.strides[node.op.axis] * result.itemsize
            for x, in_place in zip(node.inputs, node.op.in_place, strict=False):
                if in_place:
                    homes[x] = owner, offset
                offset += x.shape[node.op.axis] * step
    for node in graph.nodes:
        if isinstance(node.op, Mask) and node.op.in_place:
            homes[node] = homes[viewed(node.inputs[0])]
    return {node: homes[viewed(node)] for node in graph.nodes}
