"""State and recurrent layers on Cortex-M, over streams of calls in QEMU."""

import re

import numpy as np
import pytest

import tilewright
from support import arm
from support.lite import invoked
from support.lite_loops import recurrent, with_variables
from support.nets import Net, assert_same
from support.stateful_lite import lstm, published, streaming

M4 = "cortex-m4"
BAD_INDEX = 5

pytestmark = pytest.mark.usefixtures("arm_board")


def check_stream(path, calls, folder, target=M4, **flags):
    """Checks the calls, and the same ones again after a reset. Returns the memory it takes."""
    expected = invoked(path.read_bytes(), calls)
    memory = tilewright.compile(path, folder / "model.a", target=target, **flags).memory
    ran = arm.as_stream(folder, [*calls, None, *calls], expected[0], target)
    for (status, outputs), wanted in zip(ran, expected * 2, strict=True):
        assert status == 0
        assert_same(outputs, wanted)
    return memory


@pytest.mark.parametrize(("dtype", "target"), [("float32", M4), ("int8", "cortex-m0")])
def test_variables_are_kept_in_the_arena(dtype, target, tmp_path):
    m = streaming(dtype)
    memory = check_stream(m.save(tmp_path / "m.tflite"), m.stream(5), tmp_path, target)
    assert 24 * np.dtype(dtype).itemsize < memory.state < memory.arena
    assert f"#define MODEL_STATE_BYTES {memory.state}\n" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize("features", [(), ("coupled", "peepholes", "projection", "norm")])
def test_an_integer_lstm_uses_no_floats(features, tmp_path):
    m = lstm("integer", *features)
    check_stream(m.save(tmp_path / "m.tflite"), m.stream(3), tmp_path, state="lstm")
    code = arm.run("arm-none-eabi-objdump", "-dr", tmp_path / "model.a").decode()
    assert not re.findall(r"\bv\w+\.f32|__aeabi_[fd]\w+", code)


@pytest.mark.parametrize("count", [None, 4])
def test_a_loop_over_steps(count, tmp_path):
    arm.check(recurrent(dtype="int8", count=count), tmp_path, M4)


def test_variables_in_a_branch_and_a_loop(tmp_path):
    m = with_variables()
    check_stream(m.save(tmp_path / "m.tflite"), m.stream(8), tmp_path)


def test_a_call_that_fails_leaves_the_state(tmp_path):
    n = Net()
    total = n.Add(n.input(3, name="sum"), n.input(3, name="x"), output="next")
    picked = n.Gather(total, n.input(1, dtype="int32", name="at"))
    path = n.returning(total, picked).save(tmp_path / "m.onnx")
    tilewright.compile(path, tmp_path / "model.a", target=M4, state="sum=next")
    calls = [{"x": np.float32([1, 2, 3]), "at": np.int32([at])} for at in (2, 3, 2)]
    statuses, outputs = zip(*arm.as_stream(tmp_path, calls, [np.float32([0])]), strict=True)
    assert statuses == (0, BAD_INDEX, 0)
    assert [y.item() for (y,) in outputs[::2]] == [3, 6]


def test_a_scatter_into_the_state_is_taken_back_if_the_call_fails(tmp_path):
    n = Net()
    at, read = n.input(1, 1, dtype="int64", name="at"), n.input(1, dtype="int64", name="read")
    cache = n.ScatterND(n.input(3, name="cache"), at, n.input(1, name="x"), output="next")
    path = n.returning(cache, n.Gather(cache, read)).save(tmp_path / "m.onnx")
    tilewright.compile(path, tmp_path / "model.a", target=M4, state="cache=next")
    calls = [
        {"at": np.int64([[at]]), "read": np.int64([read]), "x": np.float32([x])}
        for at, read, x in [(1, 1, 7), (1, 3, 8), (3, 1, 9), (0, 1, 4)]
    ]
    statuses, outputs = zip(*arm.as_stream(tmp_path, calls, [np.float32([0])]), strict=True)
    assert statuses == (0, BAD_INDEX, BAD_INDEX, 0)
    assert [y.item() for (y,) in outputs[::3]] == [7, 7]


def test_a_scatter_of_single_elements_that_adds(tmp_path):
    n = Net()
    at = n.input(values=[[0, -1, 0], [2, 1, 1]], dtype="int64")
    y = n.ScatterElements(n.input(2, 4), at, n.input(2, 3), axis=1, reduction="add")
    arm.check(n.returning(y), tmp_path, M4)


def test_two_states_can_change_places(tmp_path):
    n = Net()
    a, b, x = (n.input(2, name=name) for name in "abx")
    n.returning(n.Add(b, x, output="a+"), n.Neg(a, output="b+"), n.Mul(a, x))
    flags = {"target": M4, "state": ["a=a+", "b=b+"]}
    tilewright.compile(n.save(tmp_path / "m.onnx"), tmp_path / "model.a", **flags)
    calls = [{"x": np.float32([value, 0])} for value in (1, 2, 3, 4, 5)]
    ran = arm.as_stream(tmp_path, calls, [np.float32([0, 0])])
    assert [y[0] for _, (y,) in ran] == [0, 2, 6, 8, 10]


@pytest.mark.parametrize(
    ("name", "state", "flash", "ram"),
    [
        ("tflite_streaming_wake_word", None, 42_000, 6_000),
        ("tflite_lstm_int8", "lstm", 24_000, 9_000),
    ],
)
def test_other_peoples_models_fit_and_are_exact(name, state, flash, ram, tmp_path):
    path, calls = published(name, count=100 if state is None else 10)
    memory = check_stream(path, calls, tmp_path, state=state)
    assert memory.flash < flash
    assert memory.ram < ram
