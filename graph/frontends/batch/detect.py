"""Finds which of the sizes that `--input-shapes` changes are batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.errors import InputError
from tilewright.graph.builder import TooLarge
from tilewright.graph.frontends.batch.axis_roles import Role, axis_role
from tilewright.graph.frontends.formats import ModelFile
from tilewright.graph.model import Graph
from tilewright.graph.tensor import Shape, ShapeError, replaced
from tilewright.graph.unrolling import unrolled


@dataclass(frozen=True)
class BatchChange:
    """Inputs whose batch goes from one size to another."""

    old: int
    new: int
    axes: Mapping[str, int]  # the batch axis of each
    may_be_steps: bool  # the inputs have the shape of one sequence, and no layer says otherwise

    def undone(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        old = {name: replaced(shapes[name], axis, self.old) for name, axis in self.axes.items()}
        return {**shapes, **old}


def batch_changes(file: ModelFile, shapes: Mapping[str, Shape]) -> list[BatchChange]:
    """The changes of batch sizes that the file fixes."""
    return _Inputs(file, shapes).batch_changes()


class _Inputs:
    """A model's inputs, with their sizes in the file and as given."""

    def __init__(self, file: ModelFile, shapes: Mapping[str, Shape]) -> None:
        self._file, self._new = file, shapes
        self._old = {name: self._in_file(name) for name in shapes}
        self._roles: dict[tuple[str, int], Role | None] = {}

    def batch_changes(self) -> list[BatchChange]:
        found = {name: axis for name in self._new if (axis := self._batch_axis(name)) is not None}
        changes = []
        for old, new in dict.fromkeys(self._sizes(*pair) for pair in found.items()):
            if old > 1 and self._is_extent(old, new):
                continue
            axes = {}
            for name in self._new:
                axis = found.get(name)
                if axis is None or self._sizes(name, axis) != (old, new):
                    axis = self._matching_axis(name, old, new)
                if axis is not None:
                    axes[name] = axis
            may_be_steps = all(self._may_be_steps(name, axis, old) for name, axis in axes.items())
            changes.append(BatchChange(old, new, axes, may_be_steps))
        return changes

    def _in_file(self, name: str) -> Shape:
        """An input's shape in the file, with the given sizes for its open axes."""
        given = self._new[name]
        pairs = zip(self._file.input_shapes[name] or given, given, strict=True)
        return tuple(old if isinstance(old, int) and old > 0 else new for old, new in pairs)

    def _sizes(self, name: str, axis: int) -> tuple[int, int]:
        return self._old[name][axis], self._new[name][axis]

    def _changed_axes(self, name: str) -> list[int]:
        return [axis for axis, old in enumerate(self._old[name]) if old != self._new[name][axis]]

    def _batch_axis(self, name: str) -> int | None:
        """The changed axis that is an input's batch, by the layers or else by the shape."""
        changed, old = self._changed_axes(name), self._old[name]
        for axis in filter(None, changed):
            role = self._role(name, axis)
            time_major = role is None and axis == 1 and old[1] == 1 < old[0]
            if (role == "batch" or time_major) and self._role(name, 0) != "batch":
                return axis
        return 0 if 0 in changed and (old[0] == 1 or self._role(name, 0) != "extent") else None

    def _is_extent(self, old: int, new: int) -> bool:
        """Whether the layers show that the axes with this change are extents, and none a batch."""
        roles = {
            self._role(name, axis)
            for name in self._new
            for axis in self._changed_axes(name)
            if self._sizes(name, axis) == (old, new)
        }
        return roles - {None} == {"extent"}

    def _matching_axis(self, name: str, old: int, new: int) -> int | None:
        """The axis that follows the batch of another input, as that of a mask or a state does."""
        declared, shape = self._file.input_shapes[name], self._new[name]
        axes = [axis for axis in self._changed_axes(name) if self._sizes(name, axis) == (old, new)]
        if shape[:1] == (new,) and not (declared and isinstance(declared[0], int)):
            axes.append(0)
        return next((a for a in axes if a < 2 and self._role(name, a) != "extent"), None)

    def _may_be_steps(self, name: str, axis: int, old: int) -> bool:
        """Whether an input is [steps] or [steps, 1, features], as far as the layers show."""
        shape = replaced(self._new[name], axis, old)
        if axis or old == 1 or not (len(shape) == 1 or (len(shape) == 3 and shape[1] == 1)):
            return False
        # A layer that is applied to each step has both the steps and the samples in its batch.
        return self._role(name, 0) != "batch" or (len(shape) > 1 and self._role(name, 1) == "batch")

    def _role(self, name: str, axis: int) -> Role | None:
        """An axis's role, from a graph in which it is above 1 if possible: reshapes hide a 1."""
        if (name, axis) not in self._roles:
            old, new = self._sizes(name, axis)
            graph = self._old_graph if new == 1 < old else None
            graph = graph or self._new_graph or self._old_graph
            self._roles[name, axis] = axis_role(graph, name, axis) if graph else None
        return self._roles[name, axis]

    @cached_property
    def _old_graph(self) -> Graph | None:
        return self._graph(self._old)

    @cached_property
    def _new_graph(self) -> Graph | None:
        return self._graph(self._new)

    def _graph(self, shapes: Mapping[str, Shape]) -> Graph | None:
        try:
            return unrolled(self._file.graph(shapes))
        except TooLarge:
            raise
        except (ShapeError, InputError):
            return None
