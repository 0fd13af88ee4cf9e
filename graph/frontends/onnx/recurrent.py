"""ONNX's RNN, GRU and LSTM, each direction as a loop over time."""

import functools
from collections.abc import Sequence

import numpy as np

from tilewright.graph.frontends.onnx.activations import CONVERTERS as FUNCTIONS
from tilewright.graph.frontends.onnx.cells import GRU, LSTM, RNN, Cell, Gates, Product, over_time
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.layers import matmul
from tilewright.graph.frontends.onnx.quantisation import dynamic_matmul
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported, require

DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # backwards?
ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "HardSigmoid", "LeakyRelu", "Softsign", "Softplus", "Elu")


def _parts(g: Scope, x: Node, direction: int, count: int) -> list[Node]:
    """One direction's weights, cut into `count` parts, with the units as their last axis."""
    units = x.shape[1] // count
    own = g.gather(x, g.constant(direction, "int64"), 0)
    cut = [g.sliced(own, {0: range(i * units, (i + 1) * units)}) for i in range(count)]
    return [g.transpose(part, tuple(reversed(range(part.rank)))) for part in cut]


def _sized(g: Scope, x: Node | None, *shape: int, dtype: str = "float32") -> Node:
    """Checks an operand's shape, and returns it. One that is left out becomes zeros."""
    if x is None:
        g.check_size(shape)
        return g.constant(np.zeros(shape, dtype))
    require(x.shape == shape, f"it has an operand of {list(x.shape)} in place of {list(shape)}")
    return x


def _checked(g: Scope, lengths: Node, steps: int) -> Node:
    """The lengths, looked up in a table of the valid ones so that any other makes the run fail."""
    valid = g.constant(np.arange(steps + 1), lengths.dtype)
    return g.gather(valid, g.invalid_if_negative(lengths, valid.size), 0)


def _layer(cell: Cell, products: Sequence[tuple[Product, Product]] = ()) -> Converter:
    """The converter of a layer. `products` replace those of floats, with a pair for each way."""

    def convert(
        g: Scope,
        x: Node,
        w: Node,
        r: Node,
        bias: Node | None = None,
        lengths: Node | None = None,
        h: Node | None = None,
        c: Node | None = None,
        peepholes: Node | None = None,
        *,
        activations: tuple[bytes, ...] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Node]:
        only_floats(x, *() if products else (w, r))
        require(x.rank == w.rank == r.rank == 3, "its input and its weights need three axes")
        require(clip is None or clip > 0, f"its clip is {clip}")
        swapped = functools.partial(g.transpose, order=(1, 0, 2) if layout else (0, 1, 2))
        x, ways, units = swapped(x), len(DIRECTIONS[direction]), hidden_size or r.shape[2]
        (steps, batch, features), width = x.shape, cell.gates * units
        w, r = _sized(g, w, ways, width, features), _sized(g, r, ways, width, units)
        bias = _sized(g, bias, ways, 2 * width, dtype=x.dtype)
        peepholes = peepholes and _sized(g, peepholes, ways, 3 * units)
        firsts = [
            _sized(g, s and swapped(s), ways, batch, units, dtype=x.dtype)
            for s in (h, c)[: cell.states]
        ]
        lengths = lengths and _checked(g, g.reshape(_sized(g, lengths, batch), (batch, 1)), steps)
        names = _activations(activations, cell.activations, ways)
        functions = [functools.partial(FUNCTIONS[name], g) for name in names]

        results = []
        for way, backwards in enumerate(DIRECTIONS[direction]):
            input_bias, recurrent_bias = _parts(g, bias, way, 2)
            gates = Gates(
                g,
                _parts(g, w, way, 1)[0],
                input_bias,
                _parts(g, r, way, 1)[0],
                recurrent_bias,
                functions[way * len(cell.activations) :],
                reset_last=bool(linear_before_reset),
                peepholes=_parts(g, peepholes, way, 3) if peepholes else [],
                clip=clip,
                products=products[way] if products else (matmul, matmul),
            )
            states = [g.gather(first, g.constant(way, "int64"), 0) for first in firsts]
            y, *lasts = over_time(cell, gates, x, states, backwards, lengths)
            y = g.reshape(y, (steps, 1, batch, units))
            results.append([y, *(g.with_rank(last, 3) for last in lasts)])
        ys, *ends = zip(*results, strict=True)
        every = g.transpose(g.concat(ys, 1), (2, 0, 1, 3) if layout else (0, 1, 2, 3))
        return [every, *(swapped(g.concat(end, 0)) for end in ends)]

    only = {"direction": tuple(DIRECTIONS), "input_forget": (0,), "layout": (0, 1)}
    return Converter(convert, only, "Activations with default settings")


def _activations(given: tuple[bytes, ...], usual: tuple[str, ...], ways: int) -> list[str]:
    known = {name.lower(): name for name in ACTIVATIONS}
    names = [name.decode(errors="replace") for name in given] or list(usual * ways)
    require(len(names) >= len(usual) * ways, "it names too few activations")
    for name in names:
        if name.lower() not in known:
            raise Unsupported(f"the activation {name}")
    return [known[name.lower()] for name in names]


def quantised_lstm(
    g: Scope, x: Node, w: Node, r: Node, *others: Node, **attributes: object
) -> Sequence[Node]:
    """ONNX Runtime's LSTM with 8-bit weights, which are transposed and have their scales last.

    It quantises the inputs of all steps together, and the hidden state anew in each step.
    """
    *usual, w_scale, w_zero, r_scale, r_zero = others
    require(len(usual) == 5, "it lacks the scales or the zero points of its weights")
    if lengths := usual[1]:  # the steps that no sequence reaches have no part in the scale
        longest = g.reduce("max", lengths, [0])
        x = g.math("where", g.math("less", g.coordinates(x, 0, lengths.dtype), longest), x, 0)

    def product(way: int, *grid: Node) -> Product:
        scale, zero = (g.gather(own, g.constant(way, "int64"), 0) for own in grid)
        return lambda scope, data, codes: dynamic_matmul(scope, data, codes, scale, zero)

    ways = range(w.shape[0])
    products = [(product(way, w_scale, w_zero), product(way, r_scale, r_zero)) for way in ways]
    weights = [g.transpose(own, (0, 2, 1)) for own in (w, r)]
    return _layer(LSTM, products).results(g, [x, *weights, *usual], attributes)


CONVERTERS = {"GRU": _layer(GRU), "LSTM": _layer(LSTM), "RNN": _layer(RNN)}
