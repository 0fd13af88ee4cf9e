"""The axes on which an operator takes each result from the same coordinate of an operand."""

from collections.abc import Sequence

from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Concat, Copy, Gather, Pad, Reduce, Slice
from tilewright.graph.ops.control import Captured, Collect
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Convolution, Dense, Layer, Pool, WindowAxis
from tilewright.graph.ops.padded import Append, Mask, Regroup, Truncate
from tilewright.graph.ops.prologue import Prologue
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.ops.sort import ArgSort
from tilewright.graph.task import Task


def aligned_axes(task: Task, position: int) -> list[int]:
    """The axes along which each result reads one of a task's inputs only at its own coordinate."""
    shape, own = task.result.shape, task.inputs[position].shape
    mixed = _mixed_axes(task, position) if position < len(task.operands) else ()
    if mixed is None or len(own) != len(shape):
        return []
    return [axis for axis, size in enumerate(shape) if size == own[axis] and axis not in mixed]


def _mixed_axes(task: Task, position: int) -> Sequence[int] | None:
    """The axes along which an operator moves or combines an operand's elements, or None for all."""
    op, last = task.op, task.result.rank - 1
    op = op.unwrapped if isinstance(op, Layer) else op.then if isinstance(op, Prologue) else op
    match op, position:
        case (Elementwise() | Copy(), _) | (Truncate(), 0):
            return ()
        case Captured(), 0:
            return ()
        case Collect(axis), 0:
            return (axis,)
        case Reduce() | Rowwise(), _:
            return op.axes
        case (Concat(axis), _) | (Append(axis), 0 | 1) | (Mask(axis) | Gather(axis), 0):
            return (axis,)
        case ArgSort(axis), 0:
            return (axis,)
        case (Scatter(axes), 0) | (Scatter(axes, per_element=False), 2):
            return axes
        case Pad(before, after), _:
            return [axis for axis in range(last + 1) if before[axis] or after[axis]]
        case Slice(starts, steps), _:
            return [axis for axis in range(last + 1) if starts[axis] or steps[axis] != 1]
        case Dense() | Attention() | Regroup(), 0:
            return (last,)
        case Dense(), 1:
            return (last - 1,)
        case Attention(), 1 | 2:
            return (1, 2)
        case Attention(), _:
            return (2,)
        case Convolution() | Pool(), 0:
            sliding = [at for at, slide in enumerate(op.window, 1) if slide != WindowAxis()]
            return sliding if isinstance(op, Pool) else [*sliding, last]
    return None
