"""Prepares ONNX Runtime's transformer operators for the general method of taking ranges.

That method converts a node at sizes that vary independently. These operators need some of their
axes to be equally long, such as a mask and the keys, so those first get one size.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.graph.frontends.onnx.group_query_attention import CacheKind, converter_for
from tilewright.graph.frontends.onnx.ranged_rules import RangedCall
from tilewright.graph.frontends.ranges.tensor import PaddedTensor, axis_of_size
from tilewright.graph.sizes import Dim, Size, bounds

# The axes of each operand, by its position, with one word for each rank that it may have. B is the
# batch, S the queries, L the new keys, P the past ones, T all keys, and a dot is any other axis.
_MASK = "B BT BST"
_SKIP = {0: "S. BS.", 1: "S. BS."}
AXES: Mapping[str, Mapping[int, str]] = {
    "Attention": {0: "BS.", 4: ".B.P.", 3: _MASK, 5: "B.ST"},
    "QAttention": {0: "BS.", 8: ".B.P.", 5: _MASK},
    "MultiHeadAttention": {
        0: "BS.",
        **dict.fromkeys((1, 2), "BL. B.L."),
        **dict.fromkeys((6, 7), "B.P."),
        4: _MASK,
        5: "B.ST",
    },
    "GroupQueryAttention": {
        **dict.fromkeys((0, 1, 2), "BS."),
        **dict.fromkeys((3, 4), "B.P."),
        5: "B B.",
        9: "BS",
        10: "B.ST",
    },
    "RotaryEmbedding": {0: "BS. B.S.", 1: "BS"},
    "EmbedLayerNormalization": dict.fromkeys((0, 1, 7, 8), "BS"),
    "QEmbedLayerNormalization": dict.fromkeys((0, 1, 7), "BS"),
    "SkipLayerNormalization": _SKIP,
    "SkipSimplifiedLayerNormalization": _SKIP,
}
_PAST, _TOTAL = 3, 6  # among the operands of GroupQueryAttention


def prepared(call: RangedCall, op_type: str) -> RangedCall:
    """A call of one of ONNX Runtime's operators, with the axes that must be equal made one."""
    sizes: dict[str, Dim] = {}
    if op_type == "GroupQueryAttention" and call.has(_PAST) and call.operand(_PAST).node.size:
        kind, sizes["T"] = _cache(call)
        call = replace(call, converter=converter_for(kind))
    operands = list(call.operands)
    for at, words in AXES.get(op_type, {}).items():
        if call.has(at):
            x = call.operand(at)
            letters = next((word for word in words.split() if len(word) == x.node.rank), "")
            operands[at] = _aligned(call, x, letters, sizes)
    return replace(call, operands=operands)


def _aligned(
    call: RangedCall, x: PaddedTensor, letters: str, sizes: dict[str, Dim]
) -> PaddedTensor:
    """An operand with the sizes that its letters have so far. It adds those that are new."""
    for at, letter in enumerate(letters):
        if letter == "T" and letter not in sizes and "S" in sizes:
            sizes[letter] = sizes.get("P", 0) + sizes.get("L", sizes["S"])
        own, wanted = x.dims[at], sizes.setdefault(letter, x.dims[at])
        # A number may be broadcast, and a mask's list may have several entries for each sequence.
        if letter != "." and own != wanted and isinstance(own, Size) and own.symbol:
            x = call.b.rearranged(x, at, axis_of_size(wanted))
    return x


def _cache(call: RangedCall) -> tuple[CacheKind, Dim]:
    """The kind of a GroupQueryAttention's cache, and how many of its keys are attended to."""
    tokens, past = call.operand(0).dims[1], call.operand(_PAST).dims[2]
    values = call.b.sizes.values_of(call.operand(_TOTAL).node)
    total: Dim | None = None if values is None else values.flat[0]
    if isinstance(past, Size) or (total is not None and bounds(total)[1] > past):
        if total is not None:
            call.b.require_equal(total, past + tokens)
        return CacheKind.GROWING, past + tokens
    if total is None:
        return CacheKind.BUFFER_OF_UNKNOWN_USE, past
    call.b.require_at_most(tokens, total)
    return CacheKind.BUFFER, total
