"""TFLite's WHILE and IF, in the forms that TensorFlow's converter writes, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright
from support import in_process
from support.lite import Lite, invoked
from support.lite_loops import (
    FIRST_TOTAL,
    STEPS,
    function,
    joined,
    like,
    number,
    recurrent,
    repeated,
    updated,
    with_variables,
)
from support.nets import assert_same
from support.paths import REPOSITORY
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.control import Collect
from tilewright.graph.ops.layers import Dense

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


def test_a_body_that_returns_its_arguments_in_another_order_swaps_them(tmp_path):
    m = Lite()
    firsts = [number(m, 0), m.input(4), m.input(4)]
    _, a, b = repeated(
        m,
        firsts,
        lambda s, i, *_: s.LESS(i, 3, dtype="bool"),
        lambda s, i, a, b: [s.ADD(i, 1), b, a],
    )
    path, (feeds,) = m.returning(a, b).save(tmp_path / "m.tflite"), m.stream(1)
    assert_same(in_process.outputs(path, feeds), list(feeds.values())[::-1])
