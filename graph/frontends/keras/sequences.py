"""Keras's recurrent layers and attention, and the wrappers that go with them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.graph.frontends.keras.activations import activated
from tilewright.graph.frontends.keras.config import leaves
from tilewright.graph.frontends.keras.converter import Kind, LayerScope, Settings, counted
from tilewright.graph.frontends.keras.dialect import Version
from tilewright.graph.frontends.keras.merges import average, concatenate, merged
from tilewright.graph.frontends.onnx.cells import GRU, LSTM, RNN, Cell, Gates, over_time
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

MASKED = -1e9  # what Keras adds to a score that must not count
MERGES: dict[str, Any] = {"concat": concatenate, "ave": average}
MERGES |= {"sum": functools.partial(merged, "add"), "mul": functools.partial(merged, "mul")}


def _backwards(g: LayerScope, x: Node) -> Node:
    return g.sliced(x, {1: range(x.shape[1])[::-1]})


def _sequence_and_states(given: Any, more: Sequence[Any], initial_state: Any) -> list[Node]:
    """The tensors of a recurrent layer's call, whose third positional argument is a mask."""
    if any(leaves(list(more[1:]))):
        raise Unsupported("a mask")
    return list(filter(None, leaves([given, *more, initial_state])))


def _recurrent(cell: Cell, order: Shape) -> Kind:
    """Declares a recurrent layer. `order` has the position in Keras of each gate of the cell."""

    def convert(
        g: LayerScope,
        given: Any,
        *more: Any,
        units: int,
        activation: Any,
        recurrent_activation: Any = None,
        initial_state: Any = None,
        go_backwards: bool = False,
        reset_after: bool = False,
        return_sequences: bool = False,
        return_state: bool = False,
    ) -> list[Node]:
        x, *states = _sequence_and_states(given, more, initial_state)
        require(x.rank == 3, f"it needs sequences, not {list(x.shape)}")
        x = g.transpose(_backwards(g, x) if go_backwards else x, (1, 0, 2))
        kernel, recurrent, *bias = g.weights
        widths = {w.shape[-1] for w in g.weights}
        require(widths == {len(order) * units}, f"its weights are not for {units} units")
        rows = np.zeros((2, kernel.shape[1]), np.float32)  # for the input, and for the state
        for own in bias:
            rows[: own.rank] = own.value
        names = [*[recurrent_activation] * (cell.gates > 1), activation, activation]
        functions = [functools.partial(activated, g, setting=name) for name in names]
        input_bias, recurrent_bias = map(g.constant, rows)
        gates = Gates(
            g, kernel, input_bias, recurrent, recurrent_bias, functions, order, reset_after
        )
        states = states or [g.constant(np.zeros((x.shape[1], units), np.float32))] * cell.states
        every, *lasts = over_time(cell, gates, x, states)
        every = g.transpose(every, (1, 0, 2))
        return [every if return_sequences else lasts[0], *lasts * return_state]

    return Kind(
        convert,
        counted(2, "use_bias"),
        parts=("cell/",),
        ignored=(
            *("unroll", "implementation", "unit_forget_bias", "zero_output_for_mask", "use_bias"),
            *("dropout", "recurrent_dropout", "seed"),
        ),
        limits="Not stateful",
    )


def bidirectional(
    g: LayerScope, given: Any, *more: Any, merge_mode: str | None, initial_state: Any = None
) -> list[Node]:
    x, *states = _sequence_and_states(given, more, initial_state)
    halves = states[: len(states) // 2], states[len(states) // 2 :]
    (y, *lasts), (z, *others) = (
        map(g.as_computed, call(x, own)) for call, own in zip(g.inner, halves, strict=True)
    )
    pair = [y, _backwards(g, z) if z.rank == 3 else z]
    return [*([MERGES[merge_mode](g, pair)] if merge_mode else pair), *lasts, *others]


def _inner_decides_dtype(version: Version, settings: Settings) -> bool:
    """Whether `TimeDistributed` gives the type of what it wraps, and not that of its policy."""
    return version < (3,) or settings["layer"]["class_name"] in ("Sequential", "Functional")


def time_distributed(g: LayerScope, x: Node, *, layer: Any) -> Node:
    batch, steps, *rest = x.shape
    (y,) = g.inner[0](g.reshape(x, (batch * steps, *rest)))
    dtype = y.dtype if _inner_decides_dtype(g.dialect.version, {"layer": layer}) else "float32"
    return g.as_declared(g.reshape(g.as_computed(y), (batch, steps, *y.shape[1:])), dtype)


def attention(
    g: LayerScope,
    query: Node,
    *others: Node,
    value: Node | None = None,
    key: Node | None = None,
    attention_axes: Sequence[int] | None = None,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Node]:
    value, *keys = filter(None, [*others[:1], value, *others[1:], key])
    if query.rank != 3 or any(others[2:]) or len(keys) > 1 or attention_axes not in (None, [1]):
        raise Unsupported("a mask, or other than one axis of time")
    each = len(g.weights) // 4

    def projected(which: int, x: Node) -> Node:
        kernel, *biases = g.weights[which * each : (which + 1) * each]
        y = g.onnx("MatMul", x, g.onnx("Flatten", kernel, axis=2 if which == 3 else 1))
        for bias in biases:
            y = g.math("add", y, g.reshape(bias, y.shape[-1:]))
        return y

    def heads(which: int, x: Node, order: Shape) -> Node:
        shape = (*x.shape[:2], *g.weights[which * each].shape[1:])
        return g.transpose(g.reshape(projected(which, x), shape), order)

    q, k = heads(0, query, (0, 2, 1, 3)), heads(1, [*keys, value][0], (0, 2, 3, 1))
    scores = g.math("mul", g.onnx("MatMul", q, k), 1 / math.sqrt(q.shape[3]))
    if use_causal_mask:
        later = np.triu(np.full(scores.shape[2:], MASKED, np.float32), 1)
        scores = g.math("add", scores, g.constant(later))
    shares = g.onnx("Softmax", scores)
    mixed = g.transpose(g.onnx("MatMul", shares, heads(2, value, (0, 2, 1, 3))), (0, 2, 1, 3))
    y = projected(3, g.onnx("Reshape", mixed, (0, 0, -1)))
    y = g.reshape(y, (*y.shape[:2], *g.weights[3 * each].shape[2:]))
    return [y, *[shares] * return_attention_scores]


LAYERS = {
    "Bidirectional": Kind(bidirectional, ignored=("layer", "backward_layer")),
    "GRU": _recurrent(GRU, (0, 1, 2)),
    "LSTM": _recurrent(LSTM, (0, 3, 1, 2)),
    "MultiHeadAttention": Kind(
        attention,
        lambda settings: 4 * counted(1, "use_bias")(settings),
        parts=tuple(f"{name}_dense/" for name in ("query", "key", "value", "output")),
        ignored=(
            *("num_heads", "key_dim", "value_dim", "flash_attention", "softmax_robust_masking"),
            *("use_bias", "dropout", "seed"),
            *(f"{name}_shape" for name in ("query", "key", "value", "output")),
        ),
        always_saved=("num_heads", "key_dim"),
        limits="Over one axis. No mask but the causal one",
    ),
    "SimpleRNN": _recurrent(RNN, (0,)),
    "TimeDistributed": Kind(time_distributed, any_type=True, own_dtype=_inner_decides_dtype),
}
