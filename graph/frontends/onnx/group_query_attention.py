"""ONNX Runtime's GroupQueryAttention, which writes new keys and values into a cache and attends.

Each sequence of a batch has its own length, and its new tokens go where its old ones end. The
`present` cache is as long as the larger of `past` and `total_sequence_length`. So one operator
serves both a cache that grows with each call and a buffer of a fixed length.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from tilewright.graph.builder import is_known
from tilewright.graph.frontends.onnx.attention import SWAP, by_head, head_product, with_rank_of
from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.microsoft_attention import columns, rotated_at, scaled_products
from tilewright.graph.frontends.onnx.microsoft_fused import plus
from tilewright.graph.frontends.onnx.normalisations import softmax
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Slice
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.ops.padded import Truncate
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.tensor import Unsupported, replaced, require


class CacheKind(Enum):
    """How the length of `present` follows from that of `past`."""

    GROWING = auto()  # it is longer by the new tokens
    BUFFER = auto()  # it is as long, and how much is in use is known when compiling
    BUFFER_OF_UNKNOWN_USE = auto()
    UNDECIDED = auto()  # a value that arrives at run time says whether it grows

    @property
    def may_grow(self) -> bool:
        return self in (CacheKind.GROWING, CacheKind.UNDECIDED)

    @staticmethod
    def of(g: Scope, total: Node, past_length: int) -> "CacheKind":
        if not past_length or g.grows_state:
            return CacheKind.GROWING
        if is_known(total):
            (length,) = g.integers(total, "total_sequence_length")
            return CacheKind.BUFFER if length <= past_length else CacheKind.GROWING
        return CacheKind.BUFFER_OF_UNKNOWN_USE if g.updates_state else CacheKind.UNDECIDED


@dataclass(frozen=True)
class _Lengths:
    """The lengths of a call, checked. All are int64, and those of the sequences are [batch, 1]."""

    total: Node  # of the longest sequence
    ends: Node  # of each sequence, with its new tokens
    is_prompt: Node  # whether there are no old tokens. Only then may the new ones be padded
    places: Node  # of the new tokens, as [batch, tokens]

    @staticmethod
    def of(g: Scope, last_places: Node, total: Node, q: Node, least: int, most: int) -> "_Lengths":
        batch, _, tokens, _ = q.shape
        require(last_places.size == batch, f"its seqlens_k are not those of {batch} sequences")
        ends = g.math("add", g.cast(g.reshape(last_places, (batch, 1)), "int64"), 1)
        total = g.cast(g.reshape(total, (1, 1)), "int64")
        if is_known(total):
            length = g.known(total, "total_sequence_length").item()
            require(
                length <= most, f"its total_sequence_length is {length}, and it has {most} keys"
            )
            require(least == 1 or length == least, f"it has {least} keys, and not {length}")
        else:
            fits = g.math("equal", g.clamped(total, least, most), total)
            total = g.apply(Checked(Fault.SHAPE_MISMATCH), total, fits)
        is_prompt = g.math("equal", total, tokens)
        starts = g.math("where", is_prompt, 0, g.math("sub", ends, tokens))
        valid = g.math("and", g.math("less", 0, ends), g.math("less_equal", ends, total))
        valid = g.reduce("min", g.math("and", valid, g.math("less_equal", 0, starts)), [0])
        total = g.apply(Checked(Fault.BAD_INDEX), total, valid)
        # Whatever reads these two also depends on the checks, and so runs after them.
        starts, ends = (g.math("min", x, total) for x in (starts, ends))
        places = g.math("add", starts, g.constant([range(tokens)], "int64"))
        return _Lengths(total, ends, is_prompt, places)


def _for_each_key(g: Scope, x: Node) -> Node:
    """Reshapes [batch, tokens] to broadcast against scores, or against a cache."""
    return g.reshape(x, (x.shape[0], 1, x.shape[1], 1))


def _written(g: Scope, kind: CacheKind, past: Node | None, new: Node, places: Node) -> Node:
    """The cache with the new keys or values at their places."""
    if past is None or not past.size:
        return new
    batch, heads, tokens, size = new.shape
    fits = past.rank == 4 and replaced(past.shape, 2, tokens) == new.shape
    require(fits, f"its cache {list(past.shape)} does not fit {list(new.shape)}")
    cache = g.concat([past, new], 2) if kind.may_grow else past
    sequences = g.expand(g.coordinates(places, 0), places.shape)
    pairs = g.concat([g.reshape(x, (batch, tokens, 1)) for x in (sequences, places)], 2)
    updates = g.reshape(g.merged_transpose(new, SWAP), (batch * tokens, heads, 1, size))
    cache = g.apply(Scatter((0, 2)), cache, g.reshape(pairs, (batch * tokens, 2)), updates)
    if g.updates_state:  # as when ONNX Runtime is given one buffer for both, the rest stays
        return cache
    last = _for_each_key(g, g.reduce("max", places, [1]))
    return g.math("where", g.math("less_equal", g.coordinates(cache, 2), last), cache, 0)


def _used_part(g: Scope, cache: Node, total: Node) -> Node:
    # Even a slice of the whole is made, so that the steps are the same at every size of a range.
    shape = replaced(cache.shape, 2, g.integers(total, "total_sequence_length")[0])
    return g.apply(Slice((0,) * 4, (1,) * 4, shape), cache)


def _mask(g: Scope, scores: Node, lengths: _Lengths, causal: int, window: int) -> Node:
    """What is added to the scores to hide keys. A padded query sees what the last true one does."""
    last = g.math("sub", lengths.ends, 1)
    last = _for_each_key(g, g.math("min", lengths.places, last) if causal else last)
    keys = g.coordinates(scores, 3)
    shown = g.math("less_equal", keys, last)
    if window > 0:
        shown = g.math("and", shown, g.math("less", g.math("sub", last, window), keys))
    return g.math("where", shown, g.number(0, "float32"), -math.inf)


def _softmax_with_sink(g: Scope, scores: Node, sink: Node) -> Node:
    """A softmax with one more score in each head, whose weight goes to no value."""
    sink = g.reshape(sink, (1, sink.size, 1, 1))
    top = g.math("max", g.reduce("max", scores, [3]), sink)
    powers, lost = (g.math("exp", g.math("sub", x, top)) for x in (scores, sink))
    return g.math("div", powers, g.math("add", g.reduce("sum", powers, [3]), lost))


def _convert(
    kind: CacheKind | None,
    g: Scope,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_places: Node,
    total: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sink: Node | None = None,
    *others: Node | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> list[Node]:
    if any(others):
        raise Unsupported("a quantised cache, norms of the queries and keys, or query_seqlens")
    require(query.rank == 3, "its queries are not [batch, tokens, channels]")
    require(bool(past_key) == bool(past_value), "it has past keys or past values, but not both")
    heads = (num_heads, kv_num_heads, kv_num_heads)
    widths = [count * (query.shape[2] // sum(heads)) for count in heads]
    parts = [query, key, value] if key and value else columns(g, query, widths)
    q, k, v = (by_head(g, x, count) for x, count in zip(parts, heads, strict=True))
    if k.shape[2] != q.shape[2]:
        raise Unsupported("another number of new keys than of queries")

    past_length = past_key.shape[2] if past_key else 0
    kind = kind or CacheKind.of(g, total, past_length)
    most = past_length + q.shape[2] * (kind.may_grow)
    lengths = _Lengths.of(g, last_places, total, q, most if kind is CacheKind.GROWING else 1, most)
    if do_rotary:
        require(bool(cos and sin), "it has do_rotary, and no tables")
        assert cos and sin
        places = lengths.places
        if positions:  # of a prompt, only the first one counts
            first = g.sliced(positions, {0: range(1), 1: range(1)})
            places = g.math("where", lengths.is_prompt, g.math("add", places, first), positions)
        q, k = (rotated_at(g, x, places, cos, sin, rotary_interleaved) for x in (q, k))
    pairs = ((past_key, k), (past_value, v))
    k, v = presents = [_written(g, kind, past, new, lengths.places) for past, new in pairs]
    if kind is CacheKind.BUFFER:
        k, v = (_used_part(g, x, total) for x in presents)
    elif kind is CacheKind.UNDECIDED and g.outputs > 1:
        count = g.reshape(g.clamped(lengths.total, past_length, most), (1,))
        presents = [g.apply(Truncate(2), x, count) for x in presents]

    scores = scaled_products(g, q, k, scale)
    if softcap > 0:
        scores = g.math("mul", g.math("tanh", g.math("div", scores, softcap)), softcap)
    if bias and bias.shape[-1] < k.shape[2]:  # it covers only the keys that are in use
        bias = g.padded(bias, 3, 0, k.shape[2] - bias.shape[-1])
    scores = plus(g, plus(g, scores, bias), _mask(g, scores, lengths, causal, local_window_size))
    if sink or smooth_softmax == 1:
        weights = _softmax_with_sink(g, scores, sink or g.number(0, "float32"))
    else:
        weights = softmax(g, scores, 3)
    return [with_rank_of(g, head_product(g, weights, v), query), *presents]


def converter_for(kind: CacheKind | None) -> Converter:
    """The converter for one kind of cache, or for the kind that a node's fixed shapes show."""
    only: dict[str, tuple[object, ...]] = {
        **dict.fromkeys(("causal", "do_rotary", "rotary_interleaved"), (0, 1)),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
        **dict.fromkeys(("qk_output", "sliding_window_cache"), (0,)),
    }
    return Converter(partial(_convert, kind), only, "No norms inside, and no query_seqlens")


CONVERTERS = {"GroupQueryAttention": converter_for(None)}
