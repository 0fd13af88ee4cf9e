"""Finds the tasks that the GPU target cannot compute."""

from tilewright.graph.ops.control import Begin
from tilewright.graph.ops.layers import Convolution, Pool
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.task import Task

FARTHEST = 1 << 20  # coordinates have 32 bits, and run a whole tile past the last output


def unsupported(task: Task) -> str | None:
    """The name of a feature that the task needs and no GPU kernel has, or None."""
    if isinstance(task.op, Scatter):
        return "a scatter with a reduction, or whose indices are computed at run time"
    if isinstance(task.op, Begin):
        return "a branch, or a loop that is too long to unroll or whose count is not fixed"
    window = task.op.window if isinstance(task.op, Convolution | Pool) else ()
    if isinstance(task.op, Convolution) and len(window) > 2:
        return "a 3-D convolution"
    sizes = [size for s in window for size in (s.reach, s.stride, s.dilation, s.before, s.after)]
    if any(abs(size) > FARTHEST for size in sizes):
        return f"a window, stride or padding of more than {FARTHEST:,}"
    return None
