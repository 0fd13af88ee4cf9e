"""Finds the weights that several kernels read, and of which each would pack its own copy.

The kernels are those of one graph, or those of one layer in all variants of a model.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Constant, Gather
from tilewright.graph.ops.layers import Conv, Convolution, Dense, Layer
from tilewright.graph.tensor import Array

LEAST_SHARED = 16_384  # weights; copies of fewer are not worth a kernel's free choice of layout
LEAST_COLUMNS = 16  # of an integer layer; with fewer, padding them would take more room than a copy


def weights_of(node: Node) -> Node | None:
    """The float32 constant that a node reads as a layer's weights, or as an embedding table."""
    if isinstance(node.op, Layer):
        found = node.inputs[1]
    elif isinstance(node.op, Gather) and node.op.axis == 0:
        found = node.inputs[0]
    else:
        return None
    return found if found.value is not None and found.dtype == "float32" else None


def is_worth_sharing(node: Node) -> bool:
    """Whether a node is a layer with many constant weights, which schedules pack in different ways.

    A depthwise convolution's schedules all pack alike.
    """
    layer = node.op
    if not isinstance(layer, Layer) or node.inputs[1].value is None:
        return False
    groups = layer.groups if isinstance(layer, Convolution) else 1
    columns = node.task.result.shape[-1] // groups
    is_narrow = columns < LEAST_COLUMNS if node.task.is_integer else columns == 1 < groups
    return node.inputs[1].size >= LEAST_SHARED and not is_narrow


def share_with_variants(
    invariant: Container[str], node: Node, sole: Callable[[Node], bool]
) -> Node:
    """Marks a layer's weights as shared, so that they pack to the same bytes in every variant.

    The `invariant` layers have one task in all variants, so one schedule packs them alike anyway.
    Winograd is faster with weights that it has packed itself, so those that it may run stay free.
    """
    has_taps = isinstance(node.op, Convolution) and math.prod(node.inputs[1].shape[2:]) > 1
    if not is_worth_sharing(node) or (has_taps and node.name in invariant):
        return node
    data, weights = node.task.operands
    return replace(node, task=replace(node.task, operands=(data, replace(weights, shared=True))))


@dataclass(frozen=True)
class SharedWeights:
    """Tells which constants of a graph are the weights of several layers, or of a table too."""

    graph: Graph

    @cached_property
    def read_repeatedly(self) -> set[Node]:
        """The weights that several nodes read."""
        by_layers = {node.inputs[1] for layers in self._layers for node in layers}
        return self.tied | by_layers | {*self.transposes, *self.transposes.values()}

    @cached_property
    def needing_one_layout(self) -> set[Node]:
        """The weights that are read by several kernels, whose schedules may pack them otherwise."""
        differing = [layers for layers in self._layers if len(set(map(_kernel_of, layers))) > 1]
        by_layers = {node.inputs[1] for layers in differing for node in layers}
        return self.tied | by_layers | {*self.transposes.values()}

    @cached_property
    def tied(self) -> set[Node]:
        """The embedding tables and the weights of dense layers that are each other's transpose."""
        return {constant for pair in self.ties for constant in pair}

    @cached_property
    def ties(self) -> list[tuple[Node, Node]]:
        """Each embedding table with the weights of a dense layer that are its transpose.

        They are compared by value, since exporters often write the transpose as a second tensor.
        """
        tables = {x: value for node, x, value in self._readers if isinstance(node.op, Gather)}
        matrices = {x: value for node, x, value in self._readers if isinstance(node.op, Dense)}
        return [
            (table, weights)
            for table, rows in tables.items()
            for weights, matrix in matrices.items()
            if _is_transpose(rows, matrix)
        ]

    @cached_property
    def transposes(self) -> dict[Node, Node]:
        """The weights of dense layers that need not be stored, each with its transpose that is.

        A layer takes longer to read such a transpose. So the stored weights are those that are tied
        to a table, or else those of the layer with the least work to make up for that time.
        """
        dense = [found for found in self._readers if isinstance(found[0].op, Dense)]
        tied = self.tied - {x for node, x, _ in self._readers if isinstance(node.op, Gather)}
        dense.sort(key=lambda found: (found[1] not in tied, found[0].task.multiplies))
        stored: dict[bytes, list[Node]] = defaultdict(list)  # by their first column
        transposes = {}
        for x, value in {x: value for _, x, value in dense}.items():
            if value.size > math.prod(value.shape[-2:]):
                continue
            matrix = value.reshape(value.shape[-2:])
            if own := [y for y in stored[matrix[0].tobytes()] if _is_derived_transpose(x, y)]:
                transposes[x] = own[0]
            else:
                stored[matrix[:, 0].tobytes()].append(x)
        return transposes

    def has_view(self, matrix: Array) -> bool:
        """Whether a layer or a gather reads this very matrix, or its transpose, as its weights."""
        views = (_memory_of(matrix), _memory_of(matrix.swapaxes(-1, -2)))
        return any(_memory_of(value) in views for _, _, value in self._readers)

    @cached_property
    def _layers(self) -> list[list[Node]]:
        """The groups of layers that have the same weights."""
        readers = defaultdict(list)
        for node, _, value in self._readers:
            if isinstance(node.op, Layer):
                readers[_memory_of(value)].append(node)
        return [layers for layers in readers.values() if len(layers) > 1]

    @cached_property
    def _readers(self) -> list[tuple[Node, Node, Array]]:
        """Each node that has many weights, with their constant and its value."""
        found = ((node, weights_of(node)) for node in self.graph.nodes)
        return [
            (node, x, x.value)
            for node, x in found
            if x and x.value is not None and x.size >= LEAST_SHARED
        ]


def _kernel_of(layer: Node) -> Hashable:
    """A key that is equal for layers that are left to pack shared weights as they like.

    Layers with one task have one schedule. Winograd is faster with weights that it has packed, so
    those that it may run are left alone in more cases: if they have the same fallback, or if only
    its float32 kernel can run them.
    """
    if not isinstance(layer.op, Convolution) or math.prod(layer.inputs[1].shape[2:]) == 1:
        return layer.task
    return layer.task.without_epilogue if isinstance(layer.op, Conv) else None


def _memory_of(array: Array) -> Hashable:
    """A key that is equal for equal views of one array. Each layer may have a view of its own."""
    view = array.squeeze()
    return view.ctypes.data, view.shape, view.strides


def _is_derived_transpose(x: Node, y: Node) -> bool:
    """Whether two matrices are one tensor of the file, in its two orientations.

    Compressed ones are compared by value, since a file may decode a tensor once for each reader.
    """
    assert isinstance(x.op, Constant) and isinstance(y.op, Constant)
    a, b = (own.reshape(own.shape[-2:]) for own in (x.op.value, y.op.value))
    if not (x.op.encoded and y.op.encoded):
        return _memory_of(a) == _memory_of(b.T)
    return _is_transpose(a, b) and not np.array_equal(a, b)


def _is_transpose(table: Array, weights: Array) -> bool:
    if table.shape[::-1] != weights.shape[-2:] or table.size != weights.size:
        return False
    columns = weights.reshape(weights.shape[-2:]).T
    if _memory_of(table) == _memory_of(columns):
        return True
    return np.array_equal(table[-1], columns[-1]) and np.array_equal(table, columns)
