"""Gives layers and embedding tables their weights in a narrow storage, or takes that back.

It comes after fusion, so all other rewrites see plain layers with float32 weights.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Constant, Gather
from tilewright.graph.ops.compressed import (
    BLOCK_COLUMNS,
    Compressed,
    CompressedGather,
    Decompress,
    WeightFormat,
    from_matrices,
    inner_depth,
    weight_matrices,
)
from tilewright.graph.ops.encoded import Encoded
from tilewright.graph.ops.layers import Convolution, Dense, Layer
from tilewright.graph.rewrites.shared_weights import SharedWeights, weights_of
from tilewright.graph.task import Operand
from tilewright.graph.tensor import Array, Op

LEAST_COMPRESSED = 1024  # weights; fewer would save less than the code that decodes them takes
LEAST_DECODED, DECODED_SHARE = 16_384, 0.02  # of a constant that has a kernel only to decode it
ROUNDED_BLOCK = 32  # weights of a column that share a scale, when they are rounded to int8 here
LARGEST_CODE = 127

Stored = tuple[WeightFormat, list[Node]]  # with the constants that are its operands


def kept_weights(graph: Graph) -> set[Node]:
    """The constants that `keep_compressed` looks for, which no earlier rewrite should replace."""
    found = filter(None, map(weights_of, graph.nodes))
    return {*filter(encoded_of, found), *SharedWeights(graph).read_repeatedly}


def encoded_of(weights: Node) -> Encoded | None:
    """The compact form of a constant, if it has one and is large enough to keep it."""
    assert isinstance(weights.op, Constant)
    return weights.op.encoded if weights.size >= LEAST_COMPRESSED else None


def may_round_data(graph: Graph) -> bool:
    """Whether the model lets some layer round its data to int8."""
    found = map(encoded_of, filter(None, map(weights_of, graph.nodes)))
    return any(encoded and encoded.data_group for encoded in found)


def keep_compressed(graph: Graph) -> Graph:
    """The graph with the weights that came compressed, or are shared, in a `WeightFormat`."""
    shared = SharedWeights(graph)

    @functools.cache  # every step of a recurrent layer has the same weights
    def stored(reader: Op, weights: Node, has_variants: bool = False) -> Stored | None:
        encoded = encoded_of(weights)
        if encoded:
            encoded = replace(encoded, data_group=_data_group(weights, shared))
        if encoded and _is_smaller(found := _stored(reader, weights.name, encoded)):
            return found
        is_shared = has_variants or weights in shared.needing_one_layout
        return (WeightFormat("float32"), [weights]) if is_shared else None

    @functools.cache
    def decompressed(weights: Node) -> Node:
        found = stored(Dense(), weights)
        assert found
        return Builder(weights.name).apply(Decompress(found[0]), *found[1])

    def rule(node: Node, sole: Callable[[Node], bool]) -> Node:
        weights = weights_of(node)
        if isinstance(node.op, Dense) and weights in shared.transposes:
            return _reading_transposed(node, decompressed(shared.transposes[weights]))
        if not (weights and (found := stored(node.op, weights, _is_marked(node)))):
            return node
        if isinstance(node.op, Layer):
            return _compressed_layer(node, found)
        format_, (values, *parameters) = found
        if format_.storage == "float32" and weights not in shared.tied:  # it is read in place
            return node
        op = CompressedGather(0, format_, weights in shared.tied)
        return _with_operands(node, op, [values, node.inputs[1], *parameters])

    return _decode_large_constants(graph.rewrite(rule))


def _data_group(weights: Node, shared: SharedWeights) -> int:
    """The `data_group` of compressed weights. It decides their layout, so a tied table has it too.

    It is 0 for a matrix whose transpose is decoded from it, which that layout does not allow.
    """
    layers = [own for table, own in shared.ties if table is weights] or [weights]
    if any(own in shared.transposes.values() for own in layers):
        return 0
    return min(encoded.data_group if encoded else 0 for encoded in map(encoded_of, layers))


def _is_marked(node: Node) -> bool:
    """Whether a node's weights are shared with other variants."""
    return any(operand.shared for operand in node.task.operands)


def _reading_transposed(layer: Node, matrix: Node) -> Node:
    """A dense layer whose weights are the transpose of a matrix that it gets at run time."""
    data, weights = layer.task.operands
    *batch, depth, columns = range(weights.rank)
    transposed = replace(weights, constant=False, shared=False, layout=(*batch, columns, depth))
    source = Builder(layer.name).reshape(matrix, transposed.stored_shape)
    task = replace(layer.task, operands=(data, transposed))
    return replace(layer, task=task, inputs=(layer.inputs[0], source, *layer.inputs[2:]))


def _decode_large_constants(graph: Graph) -> Graph:
    """Gives a compressed constant that is no layer's weights a kernel that decodes it in each run.

    That takes a pass over it, so it must be a notable share of all constants, as the position
    embeddings of a small model are.
    """
    total = sum(node.size for node in graph.nodes if node.value is not None)

    @functools.cache
    def decoded(x: Node) -> Node:
        is_large = x.size >= max(LEAST_DECODED, total * DECODED_SHARE)
        if not (is_large and x.dtype == "float32" and isinstance(x.op, Constant) and x.op.encoded):
            return x
        g, rows = Builder(x.name), x.size // x.shape[-1]
        table = encoded_of(g.reshape(x, (rows, x.shape[-1])))
        if not (table and _is_smaller(found := _stored(Gather(0), x.name, table))):
            return x
        format_, (values, *parameters) = found
        op, every_row = (
            CompressedGather(0, format_, tied=False),
            g.constant(np.arange(rows), "int32"),
        )
        return g.reshape(g.apply(op, values, every_row, *parameters), x.shape)

    def rule(node: Node, sole: Callable[[Node], bool]) -> Node:
        # Layers pack their constants, and a gather reads only a part of its table.
        kept = len(node.task.operands) if isinstance(node.op, Layer | Gather) else 0
        return node.reading((*node.inputs[:kept], *map(decoded, node.inputs[kept:])))

    return graph.rewrite(rule)


def with_stored_weights(node: Node, storage: str) -> Node | None:
    """A plain float32 layer as a compressed one, with its weights rounded to float16 or int8.

    Returns None unless it has constant weights, all of which are finite in that storage.
    """
    if _is_marked(node) and isinstance(node.op, Compressed) and node.op.format.bits == 32:
        node = with_decoded_weights(node)
    is_plain = isinstance(node.op, Layer) and node.op.unwrapped is node.op
    if not (is_plain and (weights := weights_of(node))) or weights.value is None:
        return None
    with np.errstate(all="ignore"):
        encoded = _ROUNDINGS[storage](node.op, weights.value)
    if not np.isfinite(encoded.decoded).all():
        return None
    return _compressed_layer(node, _stored(node.op, weights.name, encoded))


def with_decoded_weights(node: Node) -> Node:
    """A compressed layer as a plain one with float32 weights. Any other node is left as it is."""
    if not isinstance(node.op, Compressed):
        return node
    data, *stored = node.inputs[: len(node.task.operands)]
    weights = node.op.format.decode(node.op.layer, *(x.op.evaluate() for x in stored))
    return _with_operands(node, node.op.layer, [data, Builder(stored[0].name).constant(weights)])


def _to_float16(layer: Op, weights: Array) -> Encoded:
    return Encoded.of_floats(weights.astype(np.float16))


def _to_int8(layer: Op, weights: Array) -> Encoded:
    """Rounds each block of a column symmetrically, so that its largest magnitude is 127 steps."""
    matrices = weight_matrices(layer, weights)
    depth = matrices.shape[1]
    largest = np.maximum.reduceat(np.abs(matrices), np.arange(0, depth, ROUNDED_BLOCK), axis=1)
    by_block = np.maximum(largest / LARGEST_CODE, np.finfo(np.float32).tiny)
    scales = from_matrices(layer, by_block[:, np.arange(depth) // ROUNDED_BLOCK], weights.shape)
    return Encoded("int8", np.rint(weights / scales).astype(np.int8), scales)


_ROUNDINGS = {"float16": _to_float16, "int8": _to_int8}


def _stored(reader: Op, name: str, encoded: Encoded) -> Stored:
    """The format and the operands of encoded weights, with each block's parameters kept once."""
    g, given = Builder(name), (encoded.scales, encoded.zeros)
    parameters = [weight_matrices(reader, x) for x in given if x is not None]
    if not parameters:
        return WeightFormat(encoded.storage), [g.constant(encoded.values)]
    rows, period = _block_rows(parameters, inner_depth(reader, encoded.values))
    columns = _block_columns(parameters)
    format_ = WeightFormat(encoded.storage, (rows, columns), period, encoded.half_precision)
    depth, group = parameters[0].shape[1], encoded.data_group
    # Each group of the data has to meet a single block.
    if group and not isinstance(reader, Convolution) and (rows % group == 0 or rows >= depth):
        format_ = replace(format_, data_group=group)
    _, firsts = np.unique(format_.block_of(np.arange(depth)), return_index=True)
    kept = [x[:, firsts, ::columns] for x in parameters]
    narrow = map(_narrowest, kept, (["float16"], ["int8", "float16"]))
    return format_, [*map(g.constant, (encoded.values, *narrow))]


def _edges(parameters: Sequence[Array], axis: int) -> Array:
    """The positions along an axis at which one of some matrices changes."""
    lines = [np.moveaxis(x, axis, 0) for x in parameters]
    return np.concatenate([1 + np.flatnonzero((x[1:] != x[:-1]).any(axis=(1, 2))) for x in lines])


def _block_rows(parameters: Sequence[Array], inner: int) -> tuple[int, int]:
    """The rows and the period of the fewest blocks within which none of some matrices varies.

    Blocks may start anew after every `inner` rows.
    """
    edges, depth = _edges(parameters, 1), parameters[0].shape[1]
    throughout = int(np.gcd.reduce(edges)) or depth
    within = int(np.gcd.reduce(edges % inner))
    return (within, inner) if within > throughout and inner % within else (throughout, 0)


def _block_columns(parameters: Sequence[Array]) -> int:
    """The columns of the widest blocks within which none of some matrices varies."""
    columns = int(np.gcd.reduce(_edges(parameters, 2)))
    return (columns or parameters[0].shape[2]) if columns % BLOCK_COLUMNS == 0 else 1


def _narrowest(values: Array, dtypes: Sequence[str]) -> Array:
    """A copy of float32 values in the first of some types that holds them all exactly, if any."""
    with np.errstate(all="ignore"):
        copies = (values.astype(dtype) for dtype in dtypes)
        return next((copy for copy in copies if np.array_equal(copy, values)), values.copy())


def _is_smaller(stored: Stored) -> bool:
    """Whether weights take less than in float32, which they may not with very small blocks."""
    format_, (values, *parameters) = stored
    size = values.size * format_.bits // 8 + sum(x.operand.nbytes for x in parameters)
    return size < values.size * np.dtype(np.float32).itemsize


def _compressed_layer(node: Node, stored: Stored) -> Node:
    assert isinstance(node.op, Layer)
    format_, constants = stored
    return _with_operands(node, Compressed(node.op, format_), [node.inputs[0], *constants])


def _with_operands(node: Node, op: Layer | Gather, inputs: Sequence[Node]) -> Node:
    """A node with another operator and operands, and the same epilogue and layouts."""
    count = len(node.task.operands)
    known: dict[Node, Operand] = dict(zip(node.inputs, node.task.operands, strict=False))
    operands = [known.get(x, x.operand) for x in inputs]
    operands[1] = replace(operands[1], shared=_is_marked(node))
    task = replace(node.task, op=op, operands=tuple(operands))
    return replace(node, task=task, inputs=(*inputs, *node.inputs[count:]))
