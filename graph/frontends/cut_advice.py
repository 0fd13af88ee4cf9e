"""Finds the cuts that avoid what is refused in a model, and says how much of the work they keep.

Each cut is imported before it is offered, since a part may hold more that is refused: some limits
show only once the nodes before them can be converted.
"""

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.graph.frontends.common.dataflow import Dataflow, Part
from tilewright.graph.frontends.common.diagnostics import MALFORMED, Refused, varying_nodes
from tilewright.graph.frontends.common.import_options import ImportOptions
from tilewright.graph.frontends.common.input_shapes import MissingSizes
from tilewright.graph.model import Graph
from tilewright.graph.ops.layers import Layer

MOST_TRIES = 6  # of importing one cut and moving it
MOST_SPLITS = 16  # of the refused nodes into those before a part and those behind it


@dataclass(frozen=True)
class Imported:
    """The graph of a part, and the flags that it could not be imported with."""

    graph: Graph
    without: Sequence[str] = ()


Importer = Callable[[ImportOptions], Imported]


@dataclass(frozen=True)
class _Candidate:
    """The tensors to start at and to stop at, and what lies between them."""

    start_at: tuple[str, ...]
    stop_at: tuple[str, ...]  # none, if it keeps the outputs
    part: Part


def cut_advice(
    flow: Dataflow, options: ImportOptions, places: Collection[str], importer: Importer
) -> list[str]:
    """The lines to add to the refusal of the nodes, inputs or outputs with the names `places`.

    `flow` is that of the file as `options` have already cut it.
    """
    adviser = _Adviser(flow, options, importer)
    refused = adviser.nodes_at(places, flow.inputs)
    found = [x for from_start in (True, False) if (x := adviser.offer(refused, from_start))]
    useful = [lines for layers, lines in found if layers] or [lines for _, lines in found]
    if not useful:
        return []
    instead = " in place of the present cut" * options.cuts
    which = "one of these cuts" if len(useful) > 1 else "this cut"
    first = f"Or compile a part of it with {which}{instead}, and compute the rest in your own code:"
    return [first, *(line for lines in useful for line in lines)]


@dataclass(frozen=True)
class _Adviser:
    flow: Dataflow
    options: ImportOptions
    importer: Importer

    def nodes_at(self, places: Collection[str], inputs: Collection[str]) -> set[int]:
        """The nodes that a refusal stands for. That of an input stands for all that read it."""
        refused_inputs, others = set(places).intersection(inputs), set(places).difference(inputs)
        return {
            at
            for at, node in enumerate(self.flow.nodes)
            if others.intersection((*node.names, *node.makes))
            or refused_inputs.intersection(node.reads)
        }

    def offer(self, refused: set[int], from_start: bool) -> tuple[int, list[str]] | None:
        """The layers and the description of the best cut that keeps, or drops, the start."""
        for _ in range(MOST_TRIES):
            cuts = self._cuts(sorted(refused), from_start)
            if not (cut := max(cuts, key=self._size, default=None)):
                return None
            try:
                imported = self.importer(self._options_for(cut))
            except MissingSizes as error:
                if error.name not in cut.start_at:
                    return None
                return self._layers(cut.part.nodes), self._described(cut, refused, None)
            except Refused as error:
                if (more := self.nodes_at(error.places, cut.part.inputs)) <= refused:
                    return None
                refused = refused | more
            except MALFORMED:  # an InputError, or damage that the first refusal had hidden
                return None
            else:
                return self._layers(cut.part.nodes), self._described(cut, refused, imported)
        return None

    def _cuts(self, refused: Sequence[int], from_start: bool) -> Iterator[_Candidate]:
        """The cuts that start behind the first few refused nodes, and stop before the others."""
        step = len(refused) // MOST_SPLITS + 1
        counts = [0] if from_start else sorted({1, *range(len(refused), 0, -step)})
        for count in counts if refused else ():
            cut = self._between(refused[:count], refused[count:])
            if cut and (from_start or cut.start_at):
                yield cut

    def _between(self, early: Sequence[int], late: Sequence[int]) -> _Candidate | None:
        flow = self.flow
        # Whoever computes the early nodes has run the layers before them, so no part repeats those.
        before = flow.part((), made).nodes if (made := self._made_by(early)) else frozenset()
        done = {*early, *(before & self._behind_layers)}
        given = self._made_by(done)
        blocked = flow.downstream(late, given) | done
        stop_at: tuple[str, ...] = ()
        if not set(self._made_by(blocked)).isdisjoint(flow.outputs):
            needed = flow.part(given, ()).nodes
            read = (name for at in sorted(blocked & needed) for name in flow.nodes[at].reads)
            if not (stop_at := self._computed((*read, *flow.outputs), blocked)):
                return None
        return self._cut(given, stop_at)

    def _cut(self, given: Sequence[str], stop_at: tuple[str, ...]) -> _Candidate:
        part = self.flow.part(given, stop_at)
        return _Candidate(tuple(name for name in part.inputs if name in given), stop_at, part)

    def _made_by(self, nodes: Collection[int]) -> list[str]:
        made = (name for at in sorted(nodes) for name in self.flow.nodes[at].makes)
        return [name for name in made if name not in self.flow.variables]

    def _computed(self, names: Sequence[str], left_out: Collection[int]) -> tuple[str, ...]:
        """Those of some tensors that the other nodes compute from data, not just from shapes."""
        computed = set(self._made_by(self._on_data.difference(left_out)))
        return tuple(name for name in dict.fromkeys(names) if name in computed)

    @cached_property
    def _on_data(self) -> set[int]:
        """The nodes whose results depend on the values of the inputs."""
        flow = self.flow
        on_shapes = {at for at, node in enumerate(flow.nodes) if node.reads_only_shapes}
        first = (at for name in flow.inputs for at in flow.readers.get(name, ()))
        return flow.downstream(first, set(self._made_by(on_shapes))) - on_shapes

    @cached_property
    def _behind_layers(self) -> set[int]:
        layers = (at for at in self._on_data if self.flow.nodes[at].layers)
        return self.flow.downstream(layers) & self._on_data

    def _layers(self, nodes: Collection[int]) -> int:
        return sum(self.flow.nodes[at].layers for at in nodes)

    def _size(self, cut: _Candidate) -> tuple[int, int]:
        return self._layers(cut.part.nodes), len(cut.part.nodes)

    def _options_for(self, cut: _Candidate) -> ImportOptions:
        old = self.options
        start_at = tuple(x for x in cut.part.inputs if x in (*old.start_at, *cut.start_at))
        return replace(old, start_at=start_at, stop_at=cut.stop_at or old.stop_at)

    def _described(
        self, cut: _Candidate, refused: set[int], imported: Imported | None
    ) -> list[str]:
        options = self._options_for(cut)
        flags = [
            f"{flag} {shlex.quote(','.join(map(str, names)))}"
            for flag, names in (("--start-at", options.start_at), ("--stop-at", options.stop_at))
            if names
        ]
        where = "before" if not cut.start_at else "between" if cut.stop_at else "after"
        lines = [
            f"  {' '.join(flags)}",
            f"    {self._work(cut, refused, imported)} lie {where} these.",
        ]
        if imported is None:
            unsized = [name for name in cut.start_at if name in self._made_by(refused)]
            shapes = shlex.quote(" ".join(f"{name}:[...]" for name in unsized or cut.start_at))
            lines.append(f"    The file does not give the sizes, so add --input-shapes {shapes}.")
        elif imported.without:
            lines.append(f"    Leave out {' and '.join(imported.without)}.")
        return lines

    def _work(self, cut: _Candidate, refused: set[int], imported: Imported | None) -> str:
        """How much of the model a part is, by the best measure that can be had."""
        whole = self.flow.part((), ()).nodes
        layers, all_layers = self._layers(cut.part.nodes), self._layers(whole)
        if not all_layers:
            return f"{len(cut.part.nodes):,} of the model's {len(whole):,} nodes"
        if layers == all_layers:
            return "100% of the multiply-adds in convolutions and matrix products"
        if imported and not self._layers(refused):
            with suppress(*MALFORMED):
                if total := _multiply_adds(self._all_but(refused)):
                    share = _multiply_adds(imported.graph) / total
                    percent = min(round(100 * share), 99)
                    return f"{percent}% of the multiply-adds in convolutions and matrix products"
        return f"By count, {layers:,} of the {all_layers:,} convolutions and matrix products"

    def _all_but(self, refused: set[int]) -> Graph:
        """The model without the refused nodes, whose operands and results become its own ends."""
        read = [name for at in sorted(refused) for name in self.flow.nodes[at].reads]
        stop_at = self._computed((*read, *self.flow.outputs), refused)
        return self.importer(self._options_for(self._cut(self._made_by(refused), stop_at))).graph


def _multiply_adds(graph: Graph) -> int:
    layers = (node for node in varying_nodes(graph) if isinstance(node.op, Layer))
    return sum(node.task.multiplies * graph.runs(node) for node in layers)
