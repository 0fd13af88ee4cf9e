"""The number formats that an error budget can give to a kernel of the fused graph.

A format changes only a kernel's arithmetic. Its inputs and its result stay float32 and lie where
they did, so each kernel's format can be chosen apart from the others'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from tilewright.graph.model import Node
from tilewright.graph.ops import fast_math
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.compressed import Compressed
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Conv, Convolution, Layer
from tilewright.graph.ops.rounded import Products, Rounded
from tilewright.graph.ops.rounding import LONGEST_GROUP
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.ops.steps import Step
from tilewright.graph.ops.winograd import MOST_PRODUCTS, POINTS
from tilewright.graph.rewrites.compression import with_decoded_weights, with_stored_weights
from tilewright.graph.task import Task
from tilewright.graph.tensor import Op

FLOAT32 = "float32"
LEAST_DEPTH = 16  # with fewer channels, scaling a sum takes longer than computing it
MOST_USES = 16  # of each weight, in a layer that may wait for its weights to come from memory

AnyOp = TypeVar("AnyOp", bound=Op)


@dataclass(frozen=True)
class NumberFormat:
    """How a kernel rounds more than float32 does."""

    products: Products | None = None
    storage: str | None = None  # of weights that float32 products read
    fast_math: bool = True  # for any exp, sigmoid, tanh and erf in the kernel

    def applied_to(self, node: Node) -> Node | None:
        """The node in this format, or None if the format does not suit it or changes nothing."""
        changed: Node | None = node
        if self.products:
            changed = _with_products(node, self.products)
        elif self.storage:
            changed = with_stored_weights(node, self.storage) if _waits_on_memory(node) else None
        if changed and self.fast_math:
            changed = replace(changed, task=_with_fast_math(changed.task))
        return changed if changed and changed.task != node.task else None


# By the names that logs store, which therefore must never change.
FORMATS: Mapping[str, NumberFormat] = {
    "fast-math": NumberFormat(),
    "int16": NumberFormat(Products("int16")),
    "int16/128": NumberFormat(Products("int16", 128), fast_math=False),
    "int16/32": NumberFormat(Products("int16", 32), fast_math=False),
    "bfloat16": NumberFormat(Products("bfloat16")),
    "int8": NumberFormat(Products("int8")),
    "int8/128": NumberFormat(Products("int8", 128)),
    **{f"{name} weights": NumberFormat(storage=name) for name in ("float16", "int8")},
    **{f"int16 winograd-{n}": NumberFormat(Products("int16", tile=n)) for n in (2, 4)},
    **{f"float32 winograd-{n}": NumberFormat(Products(FLOAT32, tile=n)) for n in (2, 4, 6)},
}


@dataclass(frozen=True)
class Formatter:
    """Puts nodes into formats. Those with the same task and constants share the new constants.

    Every step of a recurrent layer is such a node.
    """

    _known: dict[object, tuple[Node, Node | None]] = field(default_factory=dict)

    def in_format(self, node: Node, name: str) -> Node | None:
        """A node in the named format, or None if that does not suit it or changes nothing."""
        key = (name, node.task, *(x if x.value is not None else None for x in node.inputs))
        if key not in self._known:
            self._known[key] = node, FORMATS[name].applied_to(node)
        first, changed = self._known[key]
        if changed is None:
            return None
        # The data comes first and the epilogue's operands last, whatever becomes of the weights.
        count = len(changed.task.operands)
        same = changed.inputs[:count] == first.inputs[: len(node.task.operands)]
        operands = node.inputs[:count] if same else (node.inputs[0], *changed.inputs[1:count])
        return Node(node.name, changed.task, (*operands, *node.inputs[len(node.task.operands) :]))


def format_of(task: Task) -> str:
    """A task's number format, for people: such as `int16/128`, or `float32 fast-math`."""
    is_fast = any(function in fast_math.FAST_MATH for function in task.functions)
    return (task.op.number_format or task.operands[0].dtype) + " fast-math" * is_fast


def _with_products(node: Node, products: Products) -> Node | None:
    if products.tile and any(operand.shared for operand in node.task.operands):
        return None  # how transformed weights are packed depends on the image's size
    if isinstance(node.op, Compressed):  # its weights must not grow
        bits = 8 if products.dtype == "int8" else 16
        if node.op.format.bits < (32 if products.tile else bits):
            return None
        node = with_decoded_weights(node)
    layer = node.op
    if isinstance(layer, Attention) and not products.tile:
        return replace(node, task=replace(node.task, op=replace(layer, products=products)))
    if not isinstance(layer, Layer) or node.task.is_integer:
        return None
    weights = node.inputs[1].value
    if weights is not None and not np.isfinite(weights).all():
        return None
    depth = node.task.operands[0].shape[-1]
    if isinstance(layer, Convolution):
        depth //= layer.groups
        if weights is None:
            return None
    if depth < LEAST_DEPTH or (products.tile and not suits_tile(layer, products)):
        return None
    if depth <= products.group:
        products = replace(products, group=LONGEST_GROUP)  # the same kernel, so the same task
    return replace(node, task=replace(node.task, op=Rounded(layer, products)))


def _waits_on_memory(node: Node) -> bool:
    return isinstance(node.op, Layer) and node.task.multiplies <= MOST_USES * node.inputs[1].size


def suits_tile(layer: Layer, products: Products) -> bool:
    """Whether a layer can be computed by Winograd with these products and their tile."""
    if not isinstance(layer, Conv) or layer.plain or len(layer.window) != 2:
        return False
    if any(axis.stride > 1 or axis.dilation > 1 or axis.kernel == 1 for axis in layer.window):
        return False
    points = products.tile + max(axis.kernel for axis in layer.window) - 1
    # The transforms multiply the error of rounding, so only float32 can have the largest tiles.
    if products.dtype == FLOAT32:
        return MOST_PRODUCTS < points <= max(POINTS)
    return points <= MOST_PRODUCTS


def _with_fast_math(task: Task) -> Task:
    op = _fast(task.op)
    if isinstance(op, Rowwise):
        op = Rowwise(tuple(Step(_fast(step.op), step.arguments) for step in op.steps))
    epilogue = tuple(Step(_fast(step.op), step.arguments) for step in task.epilogue)
    return replace(task, op=op, epilogue=epilogue)


def _fast(op: AnyOp) -> AnyOp:
    if not isinstance(op, Elementwise) or op.dtype != FLOAT32:
        return op
    if fast_math.PREFIX + op.function in fast_math.FAST_MATH:
        return replace(op, function=fast_math.PREFIX + op.function)
    return op
