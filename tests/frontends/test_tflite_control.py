"""TFLite's WHILE and IF, in the forms that TensorFlow's converter writes, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright
from support.lite import Lite, invoked
from support.nets import assert_same
from support.paths import REPOSITORY
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.control import Collect
from tilewright.graph.ops.layers import Dense

STEPS, BATCH, UNITS = 6, 2, 8
FIRST_TOTAL = np.float32([1, 2, 3])


def function(m, like, build):
    """Adds a subgraph on arguments like the tensors `like`. `build` gives its results."""
    inner = m.subgraph()
    for at in like:
        own = m.graph.tensors[at]
        inner.graph.inputs.append(inner.tensor(m.dtypes[at], own.shape, grid=m.grid(at)))
    inner.returning(*build(inner, *inner.graph.inputs))
    return inner.index


def like(m, operator, models, *operands, **options):
    """A call whose results have the types and shapes of other tensors."""
    getattr(m, operator)(*operands, count=0, **options)
    made = [m.tensor(m.dtypes[at], m.graph.tensors[at].shape, grid=m.grid(at)) for at in models]
    m.graph.operators[-1].outputs = made
    return made


def repeated(m, firsts, condition, body):
    indices = {"cond_subgraph_index": function(m, firsts, lambda *x: [condition(*x)])}
    indices["body_subgraph_index"] = function(m, firsts, body)
    return like(m, "WHILE", firsts, *firsts, **indices)


def number(m, value):
    return m.tensor("int32", [], np.int32(value))


def joined(s, rows, row, index):
    """The rows before an index, a new one, and those behind it."""
    size = s.CONCATENATION(s.RESHAPE(index, [1]), [-1, -1])
    start = s.CONCATENATION(s.RESHAPE(s.ADD(index, 1), [1]), [0, 0])
    before, after = (
        s.SLICE(rows, [0, 0, 0], size, grid=rows),
        s.SLICE(rows, start, [-1] * 3, grid=rows),
    )
    return s.CONCATENATION(before, row, after, grid=rows)


def updated(s, rows, row, index):
    s.graph.tensors[row].shape = [1, BATCH, UNITS]
    return s.DYNAMIC_UPDATE_SLICE(rows, row, s.PACK(index, 0, 0, values_count=3), grid=rows)


def recurrent(write=joined, dtype="float32", weights=None, first=0, count=None):
    """A simple RNN. With a `count`, that is an input which gives the end of the loop."""
    m, grid = Lite(dtype), (0.02, 3)
    end = number(m, STEPS) if count is None else m.input(values=count, dtype="int32")
    rows, h = m.constant(STEPS, BATCH, UNITS, grid=grid), m.input(BATCH, UNITS, grid=grid)

    def body(s, time, end, rows, h, x):
        given = s.FULLY_CONNECTED(
            s.GATHER(x, time, grid=x), s.weights(UNITS, 5, dtype=weights), None
        )
        total = s.FULLY_CONNECTED(h, s.weights(UNITS, UNITS, dtype=weights), None)
        h = s.ADD(given, total, fused_activation_function=2, grid=h)
        row = s.RESHAPE(h, [1, BATCH, UNITS], grid=h)
        return s.ADD(time, 1), end, write(s, rows, row, time), h, x

    firsts = [number(m, first), end, rows, h, m.input(STEPS, BATCH, 5)]
    time, _, rows, h, _ = repeated(m, firsts, lambda s, t, n, *_: s.LESS(t, n, dtype="bool"), body)
    return m.returning(rows, h, time)


FORMS = {
    "joined": {},
    "updated": {"write": updated},
    "int8": {"dtype": "int8"},
    "int8_weights": {"weights": "int8"},
    "from_the_second_row": {"first": 1},
    "never": {"first": STEPS},
    "run_time_count": {"count": 4},
    "run_time_count_updated": {"count": 4, "write": updated},
    "run_time_count_of_zero": {"count": 0},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.quick_sample(3)
def test_a_loop_over_steps(form, tmp_path):
    m = recurrent(**FORMS[form])
    m.agrees(tmp_path)
    m.check(tmp_path, levels=[3])


@pytest.mark.parametrize("write", [joined, updated])
def test_a_step_writes_one_row_and_multiplies_only_its_state(write, tmp_path):
    graph = load_model(recurrent(write).save(tmp_path / "m.tflite")).graph
    assert sum(isinstance(node.op, Collect) for node in graph.nodes) == 1
    assert sorted(graph.runs(x) for x in graph.nodes if isinstance(x.op, Dense)) == [1, STEPS]


def with_variables():
    """A branch that may add to one variable, and a loop on the data that counts in another."""
    m = Lite()
    start = m.subgraph()
    start.assign("total", start.tensor("float32", [3], FIRST_TOTAL))
    start.assign("count", number(start, 5))
    m.CALL_ONCE(dtype="float32", count=0, init_subgraph_index=start.index)
    x, total = m.input(3), m.variable("total")

    def then(s, total, x):
        s.ASSIGN_VARIABLE(total, s.ADD(x, s.READ_VARIABLE(total, dtype="float32")), count=0)
        return [s.MUL(s.read("total"), 2.0)]

    branches = {
        "then_subgraph_index": function(m, [total, x], then),
        "else_subgraph_index": function(m, [total, x], lambda s, _, x: [s.SUB(x, s.read("total"))]),
    }
    (y,) = like(m, "IF", [x], m.LESS(m.SUM(x, [0]), 0.0, dtype="bool"), total, x, **branches)

    def body(s, y):
        s.assign("count", s.ADD(s.read("count", "int32"), 1))
        return [s.ADD(s.ABS(y), s.ABS(y))]

    (y,) = repeated(m, [y], lambda s, y: s.LESS(s.SUM(y, [0]), 100.0, dtype="bool"), body)
    return m.returning(y, m.read("count", "int32"))


def test_variables_in_branches_and_loops_and_the_limit_of_a_loop(tmp_path):
    m = with_variables()
    path, calls = m.save(tmp_path / "m.tflite"), m.stream(8)
    assert len({feeds["t0"].sum() < 0 for feeds in calls}) == 2
    library = tilewright.compile(path, tmp_path / "m.so", loop_limit=50).library
    with tilewright.load(library) as model:
        with pytest.raises(tilewright.InputError, match="loop-limit"):  # which leaves the state
            model.run({"t0": -FIRST_TOTAL})  # it doubles zeros for ever
        for feeds, expected in zip(calls, invoked(m.content(), calls), strict=True):
            assert_same(list(model.run(feeds).values()), expected)


def test_a_composite_is_its_decomposition(tmp_path):
    m = Lite()
    x = m.input(2, 4)
    index = function(m, [x], lambda s, x: [s.MUL(x, s.LOGISTIC(x))])
    (y,) = like(m, "STABLEHLO_COMPOSITE", [x], x)
    call = m.graph.operators[-1]
    call.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    call.builtinOptions2 = schema.StableHLOCompositeOptionsT("test.swish", index, [0], 0, 0)
    m.agrees(tmp_path, y)


def test_what_is_unsupported_in_a_body_is_named(tmp_path):
    m = Lite()
    (y,) = repeated(
        m, [m.input(1)], lambda s, x: s.LESS(x, 9.0, dtype="bool"), lambda s, x: [s.SKIP_GRAM(x)]
    )
    assert "the operator SKIP_GRAM, at 't1'\n" in m.refusal(tmp_path, y)


def test_a_loop_cannot_change_a_shape(tmp_path):
    m = Lite()
    (y,) = repeated(
        m,
        [m.input(2)],
        lambda s, x: s.LESS(s.SUM(x, [0]), 9.0, dtype="bool"),
        lambda s, x: [s.CONCATENATION(x, x)],
    )
    assert "turns a carried value of float32[2] into float32[4]" in m.refusal(tmp_path, y)


def test_a_keras_lstm_through_the_converters_defaults(tmp_path):
    if not (folder := REPOSITORY.parent / "shared/wanted/keras3_lstm_tflite").exists():
        pytest.skip("it needs ../shared")
    outputs = load_model(folder / "model.tflite").graph.evaluate(np.load(folder / "inputs.npz"))
    assert_same(list(outputs.values()), list(np.load(folder / "expected.npz").values()))
