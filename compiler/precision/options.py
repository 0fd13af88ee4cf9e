"""The number formats that a model's kernels can take on a target, and their modelled times."""

import functools
import math
from collections.abc import Mapping, Sequence

from tilewright.codegen.targets.target import Target, TargetKind
from tilewright.compiler.workload import Workload
from tilewright.graph.model import Graph, Node, in_order
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Gather
from tilewright.graph.ops.fast_math import FAST_MATH, PREFIX
from tilewright.graph.ops.layers import Layer
from tilewright.graph.ops.padded import ComputedSize
from tilewright.graph.ops.rounded import Products, Rounded
from tilewright.graph.rewrites.number_formats import FLOAT32, FORMATS, Formatter
from tilewright.graph.task import Task
from tilewright.search_space.cpu.narrow_products import NarrowProducts
from tilewright.search_space.registry import Registry

Options = Mapping[int, Mapping[str, Node]]  # by position in the graph, and by format, float32 first
Mix = Mapping[int, str]  # the format of each kernel that is not in float32, by position
Seconds = Mapping[Task, float]

USUAL_CLOCK = 3e9  # cycles in a second
STAGE_CYCLES = 3000  # to start one more parallel stage, and wait for it
FUNCTION_CYCLES, FAST_FUNCTION_CYCLES = 9, 5  # for a vector
MOST_SLOWDOWN = 1.1  # over float32, by the estimate, of a format that is worth timing


def find_options(
    workload: Workload, target: Target, wanted: Mapping[int, Sequence[str]] | None = None
) -> tuple[Options, Seconds]:
    """The kernels that have a choice of format, and the modelled seconds of every task.

    With the formats that are `wanted` at each position, it offers only those, but even slow ones.
    """
    estimate = functools.cache(functools.partial(_estimate, target, workload.registry))
    offered = [name for name, x in FORMATS.items() if _is_offered(x.products, target)]
    formatter = Formatter()
    nodes = {at: node for at, node in enumerate(workload.graph.nodes) if node.inputs}
    options, exact = {}, behind_indices(workload.graph)
    for position, node in nodes.items():
        # Samples may never enter a block with a condition, so its errors cannot be measured.
        if node in exact or not all(own.is_counted for own in workload.graph.blocks_around(node)):
            continue
        own = {FLOAT32: node}
        for name in offered if wanted is None else wanted.get(position, ()):
            if name == FLOAT32 or (changed := formatter.in_format(node, name)) is None:
                continue
            if wanted is None:
                is_new = all(changed.task != other.task for other in own.values())
                limit = MOST_SLOWDOWN * estimate(node.task) if is_new else 0
            else:
                limit = math.inf
            if estimate(changed.task) < limit:
                own[name] = changed
        if len(own) > 1:
            options[position] = own
    formatted = (node for own in options.values() for node in own.values())
    return options, {node.task: estimate(node.task) for node in (*nodes.values(), *formatted)}


def behind_indices(graph: Graph) -> set[Node]:
    """The values that a gather's indices are computed from, as with a TopK or a codebook.

    However little they are rounded, some input then picks another row, and its error is huge. A few
    samples would rarely show that, so these stay in float32. So do those that decide a condition
    or a size.
    """
    indices = [node.inputs[1] for node in graph.nodes if _gathers_at_run_time(node)]
    indices += [node for node in graph.nodes if isinstance(node.op, ComputedSize)]
    return set(
        in_order([*indices, *(own.end for own in graph.blocks.values() if not own.is_counted)])
    )


def _gathers_at_run_time(node: Node) -> bool:
    return isinstance(node.op, Gather) and node.inputs[1].value is None


def _estimate(target: Target, registry: Registry, task: Task) -> float:
    """The modelled seconds of a task's fallback. They are infinite if no template applies."""
    vectors = cycles = task.result.size / target.lanes
    if isinstance(task.op, Layer | Attention):
        templates = [kind(task, target) for kind in registry.templates_for(task.op, target.kind)]
        if not (applying := [template for template in templates if template.applies()]):
            return math.inf
        cycles = max(applying, key=lambda t: t.estimated_efficiency()).estimated_cycles()
    if isinstance(task.op, Rounded) and not task.op.products.tile:
        cycles += STAGE_CYCLES
    for function in task.functions:
        if function in FAST_MATH or PREFIX + function in FAST_MATH:
            cycles += vectors * (FAST_FUNCTION_CYCLES if function in FAST_MATH else FUNCTION_CYCLES)
    return cycles / target.threads / USUAL_CLOCK


def _is_offered(products: Products | None, target: Target) -> bool:
    if target.kind != TargetKind.CPU:
        return False
    rounding = products.rounding(depth=1) if products else None
    return rounding is None or NarrowProducts(rounding, target).is_native
