"""Which node of a file reads which tensor, in any format, and the part that a cut leaves."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tilewright.errors import InputError, suggestion
from tilewright.graph.frontends.common.import_options import ImportOptions


@dataclass(frozen=True)
class FileNode:
    """A node as its file has it, whether or not it can be converted."""

    names: frozenset[str]  # by which a refusal may call it, or a node inside it
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    layers: int = 0  # the convolutions, matrix products and their like that it is or holds
    reads_only_shapes: bool = False


@dataclass(frozen=True)
class Part:
    """What is left of a model after a cut."""

    nodes: frozenset[int]  # by position
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Dataflow:
    """The nodes of a file, joined by the names of tensors."""

    nodes: Sequence[FileNode]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    variables: frozenset[str] = frozenset()  # nodes read and make them too, but none can be cut

    @cached_property
    def makers(self) -> dict[str, list[int]]:
        return _positions_by_name(node.makes for node in self.nodes)

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        return _positions_by_name(node.reads for node in self.nodes)

    def part(self, start_at: Sequence[str], stop_at: Sequence[str]) -> Part:
        """What computes `stop_at`, or else the outputs, if the tensors `start_at` are given."""
        outputs, given = tuple(stop_at or self.outputs), {*self.inputs, *start_at}
        nodes: set[int] = set()
        needed, waiting = set(outputs), list(outputs)
        while waiting:
            if (name := waiting.pop()) not in given:
                for at in set(self.makers.get(name, ())) - nodes:
                    nodes.add(at)
                    waiting += set(self.nodes[at].reads) - needed
                    needed.update(self.nodes[at].reads)
        inputs = (name for name in dict.fromkeys((*self.inputs, *start_at)) if name in needed)
        return Part(frozenset(nodes), tuple(inputs), outputs)

    def downstream(self, first: Iterable[int], barriers: Collection[str] = ()) -> set[int]:
        """Some nodes, and all that depend on them other than through the tensors `barriers`."""
        found = set(first)
        waiting = list(found)
        while waiting:
            for name in self.nodes[waiting.pop()].makes:
                new = set() if name in barriers else set(self.readers.get(name, ())) - found
                found |= new
                waiting += new
        return found

    def chosen_part(self, path: Path, options: ImportOptions) -> Part:
        """The part that the user asks for. Raises InputError for a name that does not suit."""
        known = [x for x in (*self.inputs, *self.makers) if x not in self.variables]
        for flag, names in (("--start-at", options.start_at), ("--stop-at", options.stop_at)):
            for name in names:
                if name not in known:
                    hint = self._hint(name, known)
                    raise InputError(f"{path} computes no tensor {name!r} for {flag}.{hint}")
        part = self.part(options.start_at, options.stop_at)
        for name in options.start_at:
            if name not in part.inputs:
                raise InputError(
                    f"{path}: no output of the cut model depends on {name!r}. "
                    "Leave it out of --start-at, or stop at a tensor that follows it."
                )
        return part

    def _hint(self, name: str, known: Sequence[str]) -> str:
        for node in self.nodes:
            if name in node.names and (made := [x for x in node.makes if x in known]):
                return f" That is the name of a node, or of one inside it. Cut at {made[0]!r}."
        texts = (x for x in known if isinstance(x, str))  # a damaged name is bytes
        return suggestion(name, texts) or " A viewer such as Netron shows the names."


def _positions_by_name(names: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for at, own in enumerate(names):
        for name in own:
            positions[name].append(at)
    return dict(positions)
