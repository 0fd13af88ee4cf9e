"""A loaded model in Python."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright
from support import processes
from support.nets import Net, assert_same, small_net
from support.paths import FIXTURES
from tilewright.codegen.targets.cores import usable_cores

NET = small_net()
IMAGE = NET.feeds["image"]


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def test_results_are_fresh_and_in_the_models_order(tmp_path):
    n = Net()
    x = n.input(3)
    n.returning(n.Neg(x, output="z"), n.Abs(x, output="a")).compiled(tmp_path)
    loaded = tilewright.load(tmp_path / "net.so")
    first = loaded.run({x: np.float32([1, -2, 3])})
    loaded.run({x: np.zeros(3, np.float32)})
    assert [(k, v.tolist()) for k, v in first.items()] == [("z", [-1, 2, -3]), ("a", [1, 2, 3])]
    assert [(i.name, i.shape, i.dtype) for i in loaded.inputs] == [(x, (3,), "float32")]


def test_any_memory_layout_is_accepted(library):
    unaligned = np.frombuffer(b"\0" + IMAGE.tobytes(), np.float32, offset=1).reshape(IMAGE.shape)
    read_only = np.frombuffer(IMAGE.tobytes(), np.float32).reshape(IMAGE.shape)
    strided = np.repeat(IMAGE, 2, axis=3)[..., ::2]
    for array in (np.asfortranarray(IMAGE), strided, IMAGE.astype(">f4"), unaligned, read_only):
        assert_same(tilewright.load(library).run({"image": array}).values(), NET.expected())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'image' is missing"),
        ({"imge": IMAGE}, "Did you mean 'image'"),
        ({"image": IMAGE, "extra": IMAGE}, "no input 'extra'"),
        ({"image": IMAGE[0]}, r"\[3, 24, 24\].*\[1, 3, 24, 24\]"),
        ({"image": IMAGE.astype(np.float64)}, "is float64.*astype"),
        (IMAGE, "not a dict"),
    ],
)
def test_wrong_inputs_are_refused(inputs, message, library):
    with pytest.raises(tilewright.InputError, match=message):
        tilewright.load(library).run(inputs)


def test_a_library_for_eight_threads_is_right_on_any_number(model, tmp_path):
    library = tilewright.compile(model, tmp_path / "m.so", threads=8).library
    assert tilewright.load(library).threads == min(8, usable_cores())
    results = []
    for threads in (1, 2, 3, 8, 13):
        with tilewright.load(library, threads=threads) as loaded:
            assert loaded.threads == threads
            results += [loaded.run(NET.feeds)["logits"] for _ in range(50)]
    assert_same(results[:1], NET.expected())
    assert all(np.array_equal(result, results[0]) for result in results)


def test_calls_from_many_threads(library):
    loaded = tilewright.load(library)
    images = [IMAGE * np.float32(scale) for scale in range(1, 9)]
    expected = [loaded.run({"image": image})["logits"] for image in images]

    def agrees(index):
        results = [loaded.run({"image": images[index]})["logits"] for _ in range(200)]
        return all(np.array_equal(result, expected[index]) for result in results)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(agrees, range(8)))


def test_a_child_of_fork_gets_its_own_threads(library):
    script = f"""
import os, signal, threading, numpy as np, tilewright
model = tilewright.load({str(library)!r}, threads=2)
feeds = {{"image": np.ones((1, 3, 24, 24), np.float32)}}
expected = model.run(feeds)["logits"]
threading.Thread(target=lambda: [model.run(feeds) for _ in iter(int, 1)], daemon=True).start()
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(60)
        right = np.array_equal(model.run(feeds)["logits"], expected)
        threads = len(os.listdir("/proc/self/task"))
        model.close()
        os._exit(0 if right and threads == 2 else 1)
    print(os.waitpid(child, 0)[1])
"""
    assert processes.python("-W", "ignore", "-c", script).split() == ["0"] * 20


def test_threads_sleep_when_idle_and_end_on_close(library):
    before = thread_ids()
    loaded = tilewright.load(library, threads=3)
    loaded.run(NET.feeds)
    ours = thread_ids() - before
    assert len(ours) == 2
    processes.wait_until(
        lambda: all(processes.status(f"self/task/{t}")[0] == "S" for t in ours), 10
    )
    ticks = [processes.cpu_ticks(f"self/task/{t}") for t in ours]
    time.sleep(0.3)
    assert [processes.cpu_ticks(f"self/task/{t}") for t in ours] == ticks
    loaded.close()
    processes.wait_until(lambda: not ours & thread_ids(), 10)
    with pytest.raises(tilewright.InputError, match="closed"):
        loaded.run(NET.feeds)


def test_loading_again_gives_the_new_code_and_spares_the_old(tmp_path):
    path, loaded = tmp_path / "live.so", []
    for amount in (1.0, 2.0, 3.0):
        n = Net()
        n.returning(n.Add(n.input(1), amount, output="y")).compiled(tmp_path)
        shutil.copyfile(tmp_path / "net.so", path)  # in place, as `cp` does
        loaded.append(tilewright.load(path))
    path.unlink()
    assert [m.run({"x0": np.zeros(1, np.float32)})["y"][0] for m in loaded] == [1, 2, 3]


def test_load_imports_nothing_heavy(library):
    script = f"import sys, tilewright; tilewright.load({str(library)!r}); print(*sys.modules)"
    packages = {name.split(".")[0] for name in processes.python("-c", script).split()}
    heavy = {"llvmlite", "onnx", "sqlalchemy", "xgboost", "optuna", "rich", "typer", "scipy"}
    assert "numpy" in packages
    assert not packages & {*heavy, "pydantic"}


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("library-*.so")), ids=lambda path: path.name)
def test_a_released_library_still_runs(path):
    """Each was compiled from Relu(x @ [[1, -2], [3, -4]]), for x86-64-v2."""
    assert tilewright.load(path).run({"x": np.float32([[1, 10]])})["y"].tolist() == [[31, 0]]


def test_it_loads_in_a_python_that_was_built_for_old_systems(library, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    net = small_net()
    with tilewright.load(library) as loaded:
        assert_same(loaded.run(net.feeds).values(), net.expected())
