"""The layers, activations and normalisations that ONNX Runtime's optimisers fuse.

Each is converted as the plain operators that it replaced, so the rewrites see the same graph.
"""

from collections.abc import Callable
from functools import partial

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx import activations, layers
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.normalisations import STASH, inverse_rms, layer_norm, scaled
from tilewright.graph.frontends.onnx.quantisation import dequantize
from tilewright.graph.model import Node
from tilewright.graph.tensor import require

EPSILON = 1e-12  # the default of these normalisations, unlike that of ONNX's own
# The activations that a layer can take in, with the names of their parameters in order.
ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def plus(g: Scope, x: Node, other: Node | None) -> Node:
    """Adds an optional operand, which may be broadcast to x but not the other way round."""
    if other is None:
        return x
    y = g.math("add", x, other)
    require(y.shape == x.shape, f"its operand {list(other.shape)} does not fit {list(x.shape)}")
    return y


def _gelu(approximate: str) -> Converter:
    def convert(g: Scope, x: Node, bias: Node | None = None) -> Node:
        only_floats(x)
        return activations.gelu(g, plus(g, x, bias), approximate=approximate)

    return Converter(convert)


def quick_gelu(g: Scope, x: Node, *, alpha: float = 1.702) -> Node:
    return activations.swish(g, x, alpha=alpha)


def fused_conv(
    g: Scope,
    x: Node,
    w: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attributes: object,
) -> Node:
    y = plus(g, layers.CONVERTERS["Conv"](g, x, w, bias, **attributes), residual)
    if not activation:
        return y
    settings = dict(zip(ACTIVATIONS[activation], activation_params, strict=True))
    return activations.CONVERTERS[activation](g, y, **settings)


def fused_gemm(
    g: Scope,
    *operands: Node | None,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: object,
) -> Node:
    y = layers.CONVERTERS["Gemm"](g, *operands, **attributes)
    if not activation:
        return y
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    settings = {name: given[name] for name in ACTIVATIONS[activation] if given[name] is not None}
    return activations.CONVERTERS[activation](g, y, **settings)


def fused_matmul(
    g: Scope,
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, swapped: int, rows_first: int) -> Node:
        if x.rank < 2:
            return x
        axes = [*range(1, x.rank - 1), 0, x.rank - 1] if rows_first else list(range(x.rank))
        *batch, rows, columns = axes
        return g.transpose(x, (*batch, columns, rows) if swapped else tuple(axes))

    y = layers.matmul(g, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else g.math("mul", y, alpha)


def simplified_layer_norm(
    g: Scope, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    factor = inverse_rms(g, x, range(axis_of(x, axis), x.rank), epsilon)
    return [scaled(g, g.math("mul", x, factor), scale, None), factor]


def skip_layer_norm(
    g: Scope,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Node]:
    # The bias is that of the dense layer which made x, so it is added first.
    total = plus(g, plus(g, x, bias), skip)
    return [*layer_norm(g, total, scale, shift, epsilon=epsilon), total]


def skip_simplified_layer_norm(
    g: Scope,
    x: Node,
    skip: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Node]:
    total = plus(g, plus(g, x, bias), skip)
    y, factor = simplified_layer_norm(g, total, scale, epsilon=epsilon)
    return [y, g.expand(g.number(0, "float32"), factor.shape), factor, total]


def table_rows(g: Scope, table: Node, ids: Node) -> Node:
    """Looks up the rows of a table. Unlike in a Gather, a negative id makes the run fail."""
    require(table.rank == 2, f"its table {list(table.shape)} is no matrix")
    if ids.value is None or (ids.value < 0).any():
        ids = g.invalid_if_negative(ids, table.shape[0])
    return g.gather(table, ids, 0)


Embedding = Callable[[Node], Node]  # from ids to their vectors


def _embedding_sum(
    g: Scope,
    ids: Node,
    segment_ids: Node | None,
    position_ids: Node | None,
    words: Embedding,
    positions: Embedding,
    segments: Embedding | None,
) -> Node:
    require(ids.rank == 2, f"its ids {list(ids.shape)} are not [batch, tokens]")
    require(bool(segment_ids) == bool(segments), "it has segment ids or their table, but not both")
    total = plus(g, words(ids), positions(position_ids or g.coordinates(ids, 1)))
    return plus(g, total, segments(segment_ids)) if segments and segment_ids else total


def _mask_index(g: Scope, ids: Node, mask: Node | None) -> Node:
    """The number of ones in each row of a mask, which attention takes as a sequence's length."""
    if mask is None:
        return g.constant([0] * ids.shape[0], "int32")
    require(mask.shape == ids.shape, f"its mask {list(mask.shape)} does not fit its ids")
    ones = g.cast(g.math("equal", mask, 1), "int32")
    return g.reshape(g.reduce("sum", ones, [1]), ids.shape[:1])


def embed_layer_norm(
    g: Scope,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    positions: Node,
    segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,  # it only guides shape inference
) -> list[Node]:
    def embedding(table: Node) -> Embedding:
        return partial(table_rows, g, table)

    tables = embedding(words), embedding(positions), embedding(segments) if segments else None
    total = _embedding_sum(g, ids, segment_ids, position_ids, *tables)
    return [
        layer_norm(g, total, scale, shift, epsilon=epsilon)[0],
        _mask_index(g, ids, mask),
        total,
    ]


def quantised_embed_layer_norm(
    g: Scope, ids: Node, segment_ids: Node | None, *operands: Node, epsilon: float = EPSILON
) -> list[Node]:
    """After the ids come five quantised weights, the mask, five scales and five zero points."""
    weights = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    words, positions, segments, scale, shift = weights

    def embedding(codes: Node, *grid: Node) -> Embedding:
        return lambda own: dequantize(g, table_rows(g, codes, own), *grid)

    tables = embedding(*words), embedding(*positions), embedding(*segments) if segments[0] else None
    total = _embedding_sum(g, ids, segment_ids, None, *tables)
    y = layer_norm(g, total, dequantize(g, *scale), dequantize(g, *shift), epsilon=epsilon)[0]
    return [y, _mask_index(g, ids, operands[5])]


_ANY_ACTIVATION = tuple(ACTIVATIONS)
CONVERTERS = {
    "BiasGelu": _gelu("none"),
    "EmbedLayerNormalization": Converter(embed_layer_norm),
    "FastGelu": _gelu("tanh"),
    "FusedConv": layers.CONVERTERS["Conv"].wrapped(fused_conv, activation=_ANY_ACTIVATION),
    "FusedGemm": layers.CONVERTERS["Gemm"].wrapped(fused_gemm, activation=_ANY_ACTIVATION),
    "FusedMatMul": Converter(fused_matmul),
    "Gelu": _gelu("none"),
    "QEmbedLayerNormalization": Converter(quantised_embed_layer_norm),
    "QuickGelu": Converter(quick_gelu),
    "SkipLayerNormalization": Converter(skip_layer_norm),
    "SkipSimplifiedLayerNormalization": Converter(skip_simplified_layer_norm),
    "TransposeMatMul": Converter(fused_matmul),
}
IN_DEFAULT_DOMAIN = {"SimplifiedLayerNormalization": Converter(simplified_layer_norm, STASH)}
