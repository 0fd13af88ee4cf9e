"""ONNX Runtime's Attention, QAttention, MultiHeadAttention and RotaryEmbedding.

They become two products with a softmax between them, which `rewrites/attention.py` fuses.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.graph.frontends.onnx.attention import by_head, head_product, rotated, with_rank_of
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.layers import matmul
from tilewright.graph.frontends.onnx.microsoft_fused import plus, table_rows
from tilewright.graph.frontends.onnx.normalisations import softmax
from tilewright.graph.frontends.onnx.quantisation import scaled_matmul
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

MASKED = -10000.0  # the default of what a mask adds to a hidden key's score
FUTURE = float(np.finfo(np.float32).min)  # what is added for a key that follows its query


def scaled_products(g: Scope, q: Node, k: Node, scale: float) -> Node:
    """The products of the queries and keys of each head. A scale of 0 stands for the usual one."""
    products = head_product(g, q, g.transpose(k, (0, 1, 3, 2)))
    return g.math("mul", products, scale or q.shape[3] ** -0.5)


def columns(g: Scope, x: Node, widths: Sequence[int]) -> list[Node]:
    """Cuts the last axis of x into parts of these widths."""
    require(sum(widths) == x.shape[-1], f"{list(x.shape)} does not have {sum(widths)} columns")
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [g.sliced(x, {x.rank - 1: range(*own)}) for own in edges]


def _shown_keys(g: Scope, mask: Node, scores: Node) -> Node:
    """Which keys a mask shows, in a shape that broadcasts to the scores."""
    batch, _, queries, keys = scores.shape
    if mask.rank == 4:
        raise Unsupported("a mask of four axes")
    if mask.shape in ((batch, keys), (batch, queries, keys)):
        return g.math("less", 0, g.reshape(mask, (batch, 1, mask.size // (batch * keys), keys)))
    # A list has the end of each sequence, and then either its start or what only a GPU reads.
    fits = mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,))
    require(fits, f"its mask {list(mask.shape)} does not fit the scores {list(scores.shape)}")

    def listed(first: int) -> Node:
        return g.reshape(g.sliced(mask, {0: range(first, first + batch)}), (batch, 1, 1, 1))

    places = g.coordinates(scores, 3, mask.dtype)
    shown = g.math("less", places, listed(0))
    if mask.size == 2 * batch:
        return g.math("and", shown, g.math("less_equal", listed(batch), places))
    return shown


@dataclass(frozen=True)
class _Scoring:
    """How a node turns queries and keys into scores."""

    mask: Node | None
    bias: Node | None
    scale: float
    masked: float
    unidirectional: int

    def scores(self, g: Scope, q: Node, k: Node) -> Node:
        scores = scaled_products(g, q, k, self.scale)
        zero, added = g.number(0, "float32"), None
        # A mask with one column would add the same to each score of a row.
        if self.mask and not (self.mask.shape[1:] == (1,) and k.shape[2] > 1):
            added = g.math("where", _shown_keys(g, self.mask, scores), zero, self.masked)
        if self.unidirectional:
            own_place = g.math("add", g.coordinates(scores, 2), k.shape[2] - q.shape[2])
            is_past = g.math("less_equal", g.coordinates(scores, 3), own_place)
            added = g.math("where", is_past, added or zero, FUTURE)
        return plus(g, plus(g, scores, self.bias), added)


def _weighted(g: Scope, scores: Node, v: Node, query: Node) -> Node:
    """The values weighted by the softmax of the scores, with the heads joined as in `query`."""
    return with_rank_of(g, head_product(g, softmax(g, scores, 3), v), query)


def _self_attention(
    g: Scope, projected: Node, widths: Shape, heads: int, past: Node | None, scoring: _Scoring
) -> list[Node]:
    """Attention on joined queries, keys and values. Returns its result, and the next `past`."""
    require(projected.rank == 3, "its input is not [batch, tokens, channels]")
    widths = widths or (projected.shape[2] // 3,) * 3
    q, k, v = (by_head(g, x, heads) for x in columns(g, projected, widths))
    presents = []
    if past or (g.outputs > 1 and k.shape == v.shape):
        present = g.concat([g.with_rank(k, 5), g.with_rank(v, 5)], 0)
        if past:
            present = g.concat([past, present], 3)
            halves = (g.sliced(present, {0: range(at, at + 1)}) for at in range(2))
            k, v = (g.reshape(half, present.shape[1:]) for half in halves)
        presents = [present]
    return [_weighted(g, scoring.scores(g, q, k), v, projected), *presents]


def attention(
    g: Scope,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,  # it counts only in a shared buffer, which is refused
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Shape = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Node]:
    scoring = _Scoring(mask, attention_bias, scale, mask_filter_value, unidirectional)
    projected = plus(g, matmul(g, x, weights), bias)
    return _self_attention(g, projected, qkv_hidden_sizes, num_heads, past, scoring)


def quantised_attention(
    g: Scope,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Node]:
    scoring = _Scoring(mask, None, scale, mask_filter_value, unidirectional)
    projected = scaled_matmul(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(g, projected, (), num_heads, past, scoring)


def multi_head_attention(
    g: Scope,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *beam_search: Node | None,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Node]:
    if not (key and value):
        raise Unsupported("packed keys and values")
    if any(beam_search):
        raise Unsupported("past_sequence_length or cache_indirection")
    require(query.rank == 3 and key.rank == value.rank, "its operands have the wrong ranks")
    require(bool(past_key) == bool(past_value), "it has past keys or past values, but not both")
    operands = [query, key, value]
    if bias:
        widths = [x.shape[-1] * (num_heads if x.rank == 4 else 1) for x in operands]
        # Keys and values that are arranged by head are from an earlier call, and have their bias.
        pairs = zip(operands, columns(g, bias, widths), strict=True)
        operands = [x if x.rank == 4 else plus(g, x, own) for x, own in pairs]
    q, k, v = (by_head(g, x, num_heads) for x in operands)
    if unidirectional and k.shape[2] != q.shape[2]:
        raise Unsupported("unidirectional=1 and another number of new keys than of queries")
    if past_key and past_value:
        k, v = g.concat([past_key, k], 2), g.concat([past_value, v], 2)
    scoring = _Scoring(mask, attention_bias, scale, mask_filter_value, unidirectional)
    scores = scoring.scores(g, q, k)
    return [_weighted(g, scores, v, query), k, v, scores]


def rotated_at(
    g: Scope, heads: Node, positions: Node, cos: Node, sin: Node, interleaved: int
) -> Node:
    """Rotates the heads of each token by the angles of its position, which is [batch, tokens]."""
    return rotated(
        g, heads, table_rows(g, cos, positions), table_rows(g, sin, positions), interleaved
    )


def rotary_embedding(
    g: Scope,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    if scale != 1:
        raise Unsupported(f"scale={scale:g}")
    turned = 2 * cos.shape[-1]
    if rotary_embedding_dim not in (0, turned):
        raise Unsupported("tables that are wider than half of rotary_embedding_dim")
    heads = by_head(g, x, num_heads if rotary_embedding_dim else x.shape[-1] // turned)
    if positions.rank < 2:  # the position of the first token
        tokens = g.constant([range(heads.shape[2])], positions.dtype)
        positions = g.math("add", g.reshape(positions, ()), tokens)
    return with_rank_of(g, rotated_at(g, heads, positions, cos, sin, interleaved), x)


_AS_ON_A_CPU = {"do_rotary": (0,), "past_present_share_buffer": (0,), "unidirectional": (0, 1)}
CONVERTERS = {
    "Attention": Converter(attention, _AS_ON_A_CPU, "A mask of up to three axes"),
    "MultiHeadAttention": Converter(
        multi_head_attention, {"unidirectional": (0, 1)}, "No packed operands, no shared buffer"
    ),
    "QAttention": Converter(quantised_attention, _AS_ON_A_CPU, "A mask of up to three axes"),
    "RotaryEmbedding": Converter(rotary_embedding, {"is_packed_batching": (0,)}, "A scale of 1"),
}
