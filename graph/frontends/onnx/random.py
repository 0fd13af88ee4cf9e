"""ONNX's operators that draw random numbers."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.declared import dtype_name
from tilewright.graph.frontends.onnx.reductions import position_of
from tilewright.graph.model import Graph, Node, in_order
from tilewright.graph.ops.random import RANDOM_STATE, RandomState
from tilewright.graph.tensor import DTYPES, Shape, Unsupported, require

FLOAT, INT32 = 1, 6  # ONNX's numbers for these types
FRACTION_BITS = 23  # of a uniform number; with one more for its half step, a float32 holds it


def random_bits(g: Scope, shape: Shape, seed: object) -> Node:
    """64 random bits for each element. The node's own `seed` only selects other numbers.

    An element's counter is its flat index. That is made of coordinates and strides, so that in a
    padded tensor it is still the index in the true one.
    """
    require(min(shape, default=0) >= 0, "its shape is not valid")
    g.check_size(shape)
    state = g.apply(RandomState(RANDOM_STATE))
    context_seed, call = (g.sliced(state, {0: range(at, at + 1)}) for at in (0, 1))
    digest = hashlib.sha256(repr((g.identity, seed)).encode()).digest()
    node = g.constant(np.frombuffer(digest, "<u8", 1))
    key = g.math("threefry", node, g.math("threefry", call, context_seed))
    index = g.constant(0, "int64")
    for axis, size in enumerate(shape):
        coordinates = np.arange(size).reshape(-1, *[1] * (len(shape) - axis - 1))
        index = g.math("add", g.math("mul", index, size), g.constant(coordinates, "int64"))
    return g.math("threefry", g.cast(index, "uint64"), g.reshape(key, ()))


def varying_by_iteration(
    results: Sequence[Node | None], operands: Sequence[Node | None], indices: Sequence[Node]
) -> list[Node | None]:
    """A node's results, in which its random numbers also depend on the indices of some loops."""
    graph = Graph({}, {str(at): y for at, y in enumerate(results) if y})
    earlier = set(in_order(filter(None, operands)))

    def keyed(node: Node) -> Node:
        if isinstance(node.op, RandomState) and node not in earlier:
            g = Builder(node.name)
            node = g.apply(node.op)
            for index in indices:
                node = g.math("threefry", g.cast(index, "uint64"), node)
        return node

    outputs = graph.with_nodes(list(map(keyed, graph.nodes))).outputs
    return [outputs.get(str(at)) for at in range(len(results))]


def _fraction(g: Scope, bits: Node, word: int = 0) -> Node:
    """Uniform numbers strictly between 0 and 1, from the first or the second word of some bits."""
    own = g.math("and", g.math("shift_right", bits, 32 * word), (1 << FRACTION_BITS) - 1)
    steps = g.math("add", g.cast(g.cast(own, "int32"), "float32"), 0.5)
    return g.math("mul", steps, 2.0**-FRACTION_BITS)


def _result_type(dtype: str) -> str:
    require("float" in dtype, f"it gives floats, not {dtype}")
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} data")
    return dtype


def uniform(g: Scope, shape: Shape, dtype: str, low: float, high: float, seed: object) -> Node:
    require(low <= high, f"its low bound {low:g} is above its high bound {high:g}")
    fraction = _fraction(g, random_bits(g, shape, seed))
    # The two bounds are weighed, since the distance between them could overflow.
    rest = g.math("sub", 1, fraction)
    y = g.math("add", g.math("mul", rest, low), g.math("mul", fraction, high))
    types = ("float32", _result_type(dtype))
    last = min(float(np.nextafter(*np.array([high, low], own))) for own in types)
    return g.cast(g.clamped(y, low, last), dtype)  # rounding must not give high


def normal(g: Scope, shape: Shape, dtype: str, mean: float, scale: float, seed: object) -> Node:
    """Normal numbers, by the Box-Muller transform."""
    bits = random_bits(g, shape, seed)
    radius = g.math("sqrt", g.math("mul", g.math("log", _fraction(g, bits, 0)), -2))
    cosine = g.math("cos", g.math("mul", _fraction(g, bits, 1), math.pi))
    y = g.math("add", g.math("mul", g.math("mul", cosine, radius), scale), mean)
    return g.cast(y, _result_type(dtype))


def _like(x: Node, dtype: int | None) -> tuple[Shape, str]:
    return x.shape, x.dtype if dtype is None else dtype_name(dtype)


def random_uniform(
    g: Scope,
    *,
    shape: Shape,
    dtype: int = FLOAT,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Node:
    return uniform(g, shape, dtype_name(dtype), low, high, seed)


def random_uniform_like(
    g: Scope,
    x: Node,
    *,
    dtype: int | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Node:
    return uniform(g, *_like(x, dtype), low, high, seed)


def random_normal(
    g: Scope,
    *,
    shape: Shape,
    dtype: int = FLOAT,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Node:
    return normal(g, shape, dtype_name(dtype), mean, scale, seed)


def random_normal_like(
    g: Scope,
    x: Node,
    *,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Node:
    return normal(g, *_like(x, dtype), mean, scale, seed)


def bernoulli(g: Scope, x: Node, *, dtype: int | None = None, seed: float | None = None) -> Node:
    require("float" in x.dtype, f"it needs floats, not {x.dtype}")
    shape, name = _like(x, dtype)
    if name not in DTYPES:
        raise Unsupported(f"{name} data")
    fraction = _fraction(g, random_bits(g, shape, seed))
    return g.cast(g.math("less", fraction, g.cast(x, "float32")), name)


def multinomial(
    g: Scope, x: Node, *, dtype: int = INT32, sample_size: int = 1, seed: float | None = None
) -> Node:
    """Draws classes by their logits, as the largest of each plus Gumbel noise."""
    only_floats(x)
    require(x.rank == 2 and x.shape[1] > 0, f"it needs a matrix of classes, not {list(x.shape)}")
    require(sample_size > 0, "it draws no samples")
    require(dtype_name(dtype) in ("int32", "int64"), "it gives only int32 or int64")
    rows, classes = x.shape
    fraction = _fraction(g, random_bits(g, (rows, sample_size, classes), seed))
    noise = g.math("log", g.math("neg", g.math("log", fraction)))
    scores = g.math("sub", g.reshape(x, (rows, 1, classes)), noise)
    return g.cast(position_of("max", g, scores, axis=2, keepdims=0), dtype_name(dtype))


CONVERTERS = {
    "Bernoulli": Converter(bernoulli, takes_float16=True),
    "Multinomial": Converter(multinomial),
    "RandomNormal": Converter(random_normal, takes_float16=True),
    "RandomNormalLike": Converter(random_normal_like, takes_float16=True),
    "RandomUniform": Converter(random_uniform, takes_float16=True),
    "RandomUniformLike": Converter(random_uniform_like, takes_float16=True),
}
