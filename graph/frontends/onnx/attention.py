"""ONNX's Attention and RotaryEmbedding, which PyTorch's exporter writes from opset 23 on."""

import math

from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.normalisations import softmax
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Pad
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Unsupported, broadcast, replaced, require

SWAP = (0, 2, 1, 3)  # the heads and the tokens
FLOAT_TYPES = (1, 10, 11, 16)  # ONNX's numbers for them. The softmax is in the data's precision


def by_head(g: Scope, x: Node, heads: int) -> Node:
    """Arranges x as [batch, heads, tokens, size]."""
    only_floats(x)
    if x.rank == 4:
        return x
    fits = x.rank == 3 and heads > 0 and x.shape[2] % heads == 0
    require(fits, f"{list(x.shape)} does not form {heads} heads")
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), SWAP)


def with_rank_of(g: Scope, y: Node, x: Node) -> Node:
    """Undoes `by_head`."""
    batch, heads, tokens, size = y.shape
    return y if x.rank == 4 else g.reshape(g.transpose(y, SWAP), (batch, tokens, heads * size))


def head_product(g: Scope, a: Node, b: Node) -> Node:
    """The matrix product for each head. Neighbouring heads of `a` may share one of `b`."""
    batch, heads, tokens, size = a.shape
    fits = b.shape[0] == batch and heads % b.shape[1] == 0
    require(fits, f"the heads of {list(a.shape)} and {list(b.shape)} do not fit")
    y = g.apply(Dense(), g.reshape(a, (batch, b.shape[1], heads // b.shape[1] * tokens, size)), b)
    return g.reshape(y, (batch, heads, tokens, y.shape[3]))


def _bias(g: Scope, mask: Node, keys: int, dtype: str) -> Node:
    """What a mask adds to the scores. The keys beyond its end are hidden."""
    mask = g.with_rank(mask, max(mask.rank, 4))
    if mask.dtype == "bool":
        mask = g.math("where", mask, g.number(0, dtype), -math.inf)
    only_floats(mask)
    require(mask.rank == 4 and mask.shape[3] <= keys, f"its mask does not fit {keys} keys")
    if mask.shape[3] == 1 < keys:
        if g.opset < 24:
            return mask
        raise Unsupported("a mask for one key, which could be either padded or broadcast")
    after = (0, 0, 0, keys - mask.shape[3])
    return g.apply(Pad((0, 0, 0, 0), after, -math.inf), mask) if any(after) else mask


def attention(
    g: Scope,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Node]:
    q, (k, v) = (
        by_head(g, query, q_num_heads),
        (by_head(g, x, kv_num_heads) for x in (key, value)),
    )
    require(bool(past_key) == bool(past_value), "it has past keys or past values, but not both")
    require(not (past_key and lengths), "it has both past keys and their lengths")
    first = g.number(0, "int64")  # the first query's place among the keys
    if past_key and past_value:
        k, v = g.concat([past_key, k], 2), g.concat([past_value, v], 2)
        first = g.number(past_key.shape[2], "int64")

    require(k.shape[:3] == v.shape[:3], "it has not one value for each key")
    products = head_product(g, q, g.transpose(k, (0, 1, 3, 2)))
    scaled = capped = g.math("mul", products, q.shape[3] ** -0.5 if scale is None else scale)
    if softcap > 0:
        capped = g.math("mul", g.math("tanh", g.math("div", scaled, softcap)), softcap)

    places, seen = g.coordinates(scaled, 3), []
    if lengths:
        lengths = g.reshape(lengths, (q.shape[0], 1, 1, 1))
        first, seen = g.math("sub", lengths, q.shape[2]), [g.math("less", places, lengths)]
    ahead = g.math("sub", places, g.math("add", first, g.coordinates(scaled, 2)))
    if is_causal or right_window_size >= 0:
        seen.append(g.math("less_equal", ahead, 0 if is_causal else right_window_size))
    if left_window_size >= 0:
        seen.append(g.math("less_equal", -left_window_size, ahead))
    bias = _bias(g, mask, k.shape[2], q.dtype) if mask else g.number(0, q.dtype)
    for condition in seen:
        bias = g.math("where", condition, bias, -math.inf)
    require(broadcast(bias.shape, scaled.shape) == scaled.shape, "its mask is too large")

    scores = g.math("add", capped, bias) if bias.rank else capped
    filled = v
    if lengths:  # the rest of a cache may hold anything, even NaN
        scores = g.math("where", seen[0], scores, -math.inf)
        filled = g.math("where", g.math("less", g.coordinates(v, 2), lengths), v, 0)
    weights = softmax(g, scores, 3)
    if bias.rank:  # a query that sees no key gives zeros
        blind = g.math("equal", g.reduce("max", bias, [3]), -math.inf)
        weights = g.math("where", blind, 0, weights)
    y = with_rank_of(g, head_product(g, weights, filled), query)
    return [y, k, v, (scaled, capped, scores, weights)[qk_matmul_output_mode]]


def rotated(g: Scope, heads: Node, cos: Node, sin: Node, interleaved: int) -> Node:
    """Rotates pairs of each head's first channels. The tables are [batch, tokens, pairs]."""
    size, half = heads.shape[3], cos.shape[-1]
    fits = cos.rank == 3 and cos.shape == sin.shape and 2 * half <= size
    require(fits, f"its tables {list(cos.shape)} do not fit the heads {list(heads.shape)}")
    cos, sin = (g.reshape(table, (table.shape[0], 1, *table.shape[1:])) for table in (cos, sin))

    pairs = range(turned := 2 * half)
    sides = (pairs[::2], pairs[1::2]) if interleaved else (pairs[:half], pairs[half:])
    a, b = (g.sliced(heads, {3: side}) for side in sides)
    parts = [
        g.math("sub", g.math("mul", a, cos), g.math("mul", b, sin)),
        g.math("add", g.math("mul", a, sin), g.math("mul", b, cos)),
    ]
    if interleaved:
        joined = g.concat([g.reshape(part, (*part.shape, 1)) for part in parts], 4)
        parts = [g.reshape(joined, replaced(heads.shape, 3, turned))]
    if turned < size:
        parts.append(g.sliced(heads, {3: range(turned, size)}))
    y = g.concat(parts, 3)
    require(y.shape == heads.shape, f"its tables are larger than the heads {list(heads.shape)}")
    return y


def rotary_embedding(
    g: Scope,
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Node:
    heads = by_head(g, x, num_heads)
    if positions:
        cos, sin = (g.gather(table, positions, 0) for table in (cos, sin))
    fits = 2 * cos.shape[-1] == (rotary_embedding_dim or heads.shape[3])
    require(fits, f"its tables {list(cos.shape)} do not fit {list(x.shape)}")
    return with_rank_of(g, rotated(g, heads, cos, sin, interleaved), x)


CONVERTERS = {
    "Attention": Converter(
        attention,
        {"softmax_precision": FLOAT_TYPES, "qk_matmul_output_mode": (0, 1, 2, 3)},
        "A mask of booleans or floats",
    ),
    "RotaryEmbedding": Converter(rotary_embedding),
}
