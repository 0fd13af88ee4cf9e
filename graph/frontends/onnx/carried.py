"""The values that the body of a Loop or a Scan hands from one iteration to the next.

An axis whose length changes is carried with room for its longest, and with its length as a count.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.onnx.structure import StructureCall, Tensors, is_container
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.operators import laid_out_like
from tilewright.graph.frontends.ranges.tensor import PaddedTensor
from tilewright.graph.model import Node
from tilewright.graph.ops.control import ENDLESS
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.sizes import Dim, bounds, depends_on_data
from tilewright.graph.tensor import Unsupported


class MustUnroll(Unsupported):
    """The iterations of a loop cannot all run the same kernels."""


@dataclass(frozen=True)
class AxisRoom:
    """The room on a carried axis. It is enough if no iteration adds more than `growth`."""

    length: int
    growth: int = 0


Rooms = Mapping[tuple[int, int], AxisRoom]  # by the position of a carried value, and its axis


@dataclass(frozen=True)
class CarriedValues:
    """The carried values of one block."""

    b: PaddedBuilder
    firsts: Tensors
    rooms: Rooms
    stored: Mapping[int, PaddedTensor]  # by position, without those that the body only passes on
    arguments: Tensors  # all of them, as the body reads them

    @staticmethod
    def of(
        call: StructureCall,
        block: BlockBuilder,
        firsts: Tensors,
        unchanged: Sequence[bool],
        rooms: Rooms,
    ) -> "CarriedValues":
        changed = {at: x for at, x in enumerate(firsts) if not unchanged[at]}
        if any(map(is_container, changed.values())):
            raise MustUnroll("a sequence or an optional that changes")
        changed, counts = _in_rooms(call.b, changed, rooms)
        stored = {at: PaddedTensor(block.carry(x.node), x.axes) for at, x in changed.items()}
        true = _cut(call.b, stored, rooms, list(map(block.carry, counts)))
        arguments = [
            true.get(at) or PaddedTensor(block.capture(x.node), x.axes)
            for at, x in enumerate(firsts)
        ]
        return CarriedValues(call.b, firsts, rooms, stored, arguments)

    def rooms_for(self, results: Tensors, iterations: int) -> Rooms:
        """The rooms that a body with these results needs, if it runs at most so often.

        The body must be converted again until they stay the same. An axis first gets the room
        for one iteration, which shows how it grows. If it grows faster in more room, only the
        user can bound it.
        """
        rooms, room_up_to = dict(self.rooms), self.b.sizes.room_up_to
        for at, axis, before, after in self._lengths(results):
            room, first = rooms.get((at, axis)), bounds(self.firsts[at].dims[axis])[1]
            longest, growth = bounds(after)[1], bounds(after - before)[1]
            if room is None:
                # A slice such as x[i:i+4] is taken to be whole, and a run checks that.
                if before not in (after, self.b.sizes.full_lengths.get(after)):
                    rooms[at, axis] = AxisRoom(room_up_to(self.b.g, max(first, longest)))
            elif longest > room.length and growth > room.growth:
                growth = ENDLESS if room.growth else growth
                most = first + growth * iterations
                rooms[at, axis] = AxisRoom(room_up_to(self.b.g, most), growth)
        return rooms

    def changes_with_data(self, results: Tensors) -> bool:
        """Whether the data decides the change of some length."""
        return any(depends_on_data(new - old) for *_, old, new in self._lengths(results))

    def nexts(self, results: Tensors) -> list[Node]:
        """What the block carries on, given the body's results."""
        for at, axis, before, after in self._lengths(results):
            # Sizes from the data may be equal although they have different symbols.
            if (at, axis) not in self.rooms and before != after and not depends_on_data(after):
                raise MustUnroll("a carried value whose shape changes")
        tensors, counts = _in_rooms(self.b, {at: results[at] for at in self.stored}, self.rooms)
        return [
            laid_out_like(self.b, y, self.stored[at]).node for at, y in tensors.items()
        ] + counts

    def lasts(self, finals: Sequence[Node]) -> list[PaddedTensor]:
        """The values after the block, whose own carried values start with `finals`."""
        pairs = zip(self.stored.items(), finals, strict=False)
        stored = {at: PaddedTensor(final, x.axes) for (at, x), final in pairs}
        true = _cut(self.b, stored, self.rooms, finals[len(stored) :])
        return [true.get(at, x) for at, x in enumerate(self.firsts)]

    def _lengths(self, results: Tensors) -> Iterator[tuple[int, int, Dim, Dim]]:
        """Yields the position and the axis of each length, and that before and after the body."""
        for at in self.stored:
            x, y = self.arguments[at], results[at]
            if x.node.rank != y.node.rank:
                raise MustUnroll("a carried value whose number of axes changes")
            for axis, lengths in enumerate(zip(x.dims, y.dims, strict=True)):
                yield at, axis, *lengths


def _in_rooms(
    b: PaddedBuilder, tensors: Mapping[int, PaddedTensor], rooms: Rooms
) -> tuple[dict[int, PaddedTensor], list[Node]]:
    """The tensors with their rooms as fixed lengths, and the true length in each room."""
    g, tensors, counts = b.g, dict(tensors), []
    for (at, axis), room in rooms.items():
        size = tensors[at].dims[axis]
        count = b.sizes.count(size)
        if bounds(size)[1] > room.length:
            fits = g.math("less_equal", count, room.length)
            count = g.apply(Checked(Fault.OVER_BOUND), g.math("min", count, room.length), fits)
        tensors[at] = b.with_room(tensors[at], axis, room.length)
        counts.append(count)
    return tensors, counts


def _cut(
    b: PaddedBuilder, tensors: Mapping[int, PaddedTensor], rooms: Rooms, counts: Sequence[Node]
) -> dict[int, PaddedTensor]:
    """The inverse of `_in_rooms`."""
    tensors = dict(tensors)
    for (at, axis), count in zip(rooms, counts, strict=False):
        tensors[at] = b.counted(tensors[at], axis, count)
    return tensors
