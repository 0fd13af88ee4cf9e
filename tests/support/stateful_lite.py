"""TFLite models that keep something from call to call: in variables, or in an LSTM."""

import numpy as np
import pytest

from support.lite import VALID, Lite
from support.paths import REPOSITORY

TANH = 4


def published(name, count):
    """The path of somebody's int8 model, and noisy inputs whose spectrum drifts over the calls."""
    if not (path := REPOSITORY.parent / "shared/wanted" / name / "model.tflite").exists():
        pytest.skip("it needs ../shared")
    ((key, x),), rng = np.load(path.with_name("inputs.npz")).items(), np.random.default_rng(0)
    levels = np.repeat(rng.integers(-128, 60, (count // 5, x.shape[-1])), 5, axis=0)
    return path, [{key: (own + rng.integers(0, 68, x.shape)).astype(x.dtype)} for own in levels]


def streaming(dtype="float32", zero=5):
    """A convolution over the last five frames, of which each call brings two, and a counter."""
    m, grid = Lite(dtype), (0.05, zero)
    start = m.subgraph()
    start.assign("frames", start.constant(1, 3, 1, 8, grid=grid))
    start.assign("count", start.tensor("int32", [1], np.int32([7])))
    start.assign("step", start.tensor("int32", [1], np.int32([2])))
    m.CALL_ONCE(dtype=dtype, count=0, init_subgraph_index=start.index)
    x = m.input(1, 2, 1, 8, grid=grid)
    window = m.CONCATENATION(m.read("frames", grid=grid), x, axis=1, grid=grid)
    m.assign("frames", m.SLICE(window, [0, 2, 0, 0], [1, 3, 1, 8], grid=grid))
    m.assign("count", m.ADD(m.read("count", "int32"), m.read("step", "int32")))
    w = m.weights(6, 5, 1, 8, axis=0)
    y = m.CONV_2D(window, w, m.bias(6, x, w), padding=VALID, stride_h=1, stride_w=1)
    return m.returning(y, m.read("count", "int32"))


def lstm(kind, *features, batch=2, steps=5, units=8, cell_point=12, **options):
    """An LSTM of a `kind`: float, hybrid or integer.

    `features` are any of: coupled, peepholes, projection and norm.
    """
    integer = kind == "integer"
    m = Lite("int8" if integer else "float32")
    outputs = units - 3 * ("projection" in features and "peepholes" not in features)

    def matrix(*shape):
        return m.weights(*shape, dtype="float32" if kind == "float" else "int8")

    def whole(dtype, size, limit, scale):
        return m.tensor(dtype, [size], m.rng.integers(-limit, limit, size, dtype), (scale, 0))

    def bias(size):
        return whole("int32", size, 4000, 1e-4) if integer else m.constant(size)

    def peephole():
        return whole("int16", units, 30000, 2e-5) if integer else matrix(units)

    def norm():
        return whole("int16", units, 30000, 4e-5) if integer else m.constant(units)

    def by_gate(make, count=4, given=True):
        absent = int("coupled" in features) if given else count
        return [None] * absent + [make() for _ in range(count - absent)]

    grid = (1 / 120, 9) if integer else None
    states = [
        m.tensor(m.dtype, [batch, outputs], grid=grid, isVariable=True),
        m.tensor("int16", [batch, units], grid=(2**-cell_point, 0), isVariable=True)
        if integer
        else m.tensor("float32", [batch, units], isVariable=True),
    ]
    y = m.UNIDIRECTIONAL_SEQUENCE_LSTM(
        m.input(*((steps, batch) if options.get("time_major") else (batch, steps)), 6),
        *by_gate(lambda: matrix(units, 6)),
        *by_gate(lambda: matrix(units, outputs)),
        *by_gate(peephole, 3, "peepholes" in features),
        *by_gate(lambda: bias(units)),
        *([matrix(outputs, units), bias(outputs)] if "projection" in features else [None, None]),
        *states,
        *by_gate(norm, given="norm" in features),
        grid=grid,
        **{"fused_activation_function": TANH, **options},
    )
    if integer:
        totals = [m.tensor("int16", grid=(m.rng.uniform(2e-4, 6e-4), 0)) for _ in range(4)]
        hidden = m.tensor("int8", grid=(1 / 110, -6) if "projection" in features else grid)
        m.graph.operators[-1].intermediates = [*totals, hidden]
    return m.returning(y)
