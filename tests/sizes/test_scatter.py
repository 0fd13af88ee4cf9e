"""Scatters whose indices arrive at run time, and the static caches that they write."""

import numpy as np
import pytest

import tilewright
from support.cases.ranges import count_to, ints, shape, size
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_variants
from tilewright.graph.rewrites.in_place import updates_in_place


def test_indices_of_any_depth_and_from_the_end(tmp_path):
    n = Net()
    x, whole = n.input(4, 3, 21), n.input(4, 3, dtype="int32")
    rows = n.input(values=[[-1], [1]], dtype="int64")
    places = n.input(values=[[[0, 2, 20], [3, 0, -2]]], dtype="int64")
    columns = n.input(values=[[2, 0], [-2, 2]], dtype="int32")
    n.returning(
        n.Relu(n.ScatterND(x, rows, n.input(2, 3, 21))),
        n.ScatterND(n.Transpose(n.Neg(n.input(21, 4, 3)), perm=[1, 2, 0]), places, n.input(1, 2)),
        n.ScatterElements(whole, columns, n.input(2, 2, dtype="int32"), axis=1),
        n.ScatterElements(whole, ints([3, 0, 1]), n.input(1, 3, dtype="int32")),
    ).check(tmp_path)


def test_the_last_of_two_updates_for_one_place_stays(tmp_path):
    n = Net()
    x, updates = n.Transpose(n.input(40, 3, 200), perm=[1, 0, 2]), n.input(4, 40, 200)
    n.returning(n.ScatterND(x, n.input(values=[[1], [0], [-2], [0]], dtype="int64"), updates))
    n.check(tmp_path, onnx_reference=True, threads=2)


def transposed(n, cache, places, new):
    """An `index_copy` or an `index_put` from PyTorch's present exporter."""
    cache, new = (n.Transpose(x, perm=[2, 0, 1, 3]) for x in (cache, new))
    written = n.ScatterND(cache, n.Unsqueeze(places, ints(-1)), new)
    return n.Transpose(written, perm=[1, 2, 0, 3], output="present")


def by_coordinates(n, cache, places, new):
    """An `index_put` from its earlier exporter."""
    box = shape(n, size(n, new, 0), 3, size(n, places, 0), 1)
    batch = n.Reshape(count_to(n, size(n, new, 0)), ints(-1, 1, 1, 1))
    columns = (batch, np.arange(3).reshape(3, 1, 1), n.Unsqueeze(places, ints(-1)))
    indices = n.Concat(*(n.Expand(column, box) for column in columns), axis=-1)
    return n.ScatterND(cache, indices, new, output="present")


def by_elements(n, cache, places, new):
    """An `index_copy` from its earlier exporter."""
    indices = n.Expand(n.Unsqueeze(places, ints(-1)), n.Shape(new))
    return n.ScatterElements(cache, indices, new, axis=2, output="present")


def static_cache(write, batch=1):
    n = Net(18)
    cache, places = n.input(batch, 3, 12, 8, name="past"), n.input("t", name="at", dtype="int64")
    present = write(n, cache, places, n.input(batch, 3, "t", 8, name="new"))
    return n.returning(n.Neg(present, output="seen"), present)


def call(places, batch=1):
    new = np.random.default_rng(len(places)).normal(size=(batch, 3, len(places), 8))
    return {"at": ints(*places), "new": new.astype(np.float32)}


@pytest.mark.parametrize("write", [transposed, by_coordinates, by_elements])
def test_a_static_cache_is_updated_in_place_or_not_at_all(write, tmp_path):
    path = (n := static_cache(write)).save(tmp_path / "net.onnx")
    flags = {"input_shapes": "at:[1..5]", "state": "past=present"}
    for variant in load_variants(path, **flags):
        assert updates_in_place(Workload.of(variant).graph, "past", "present")
    cache = np.zeros((1, 3, 12, 8), np.float32)
    with tilewright.load(tilewright.compile(path, tmp_path / "net.so", **flags).library) as model:
        for places in ([0, 1, 2, 3, 4], [5], [7, 6], [-1, 8, 9]):
            with pytest.raises(tilewright.TilewrightError, match="lies outside"):
                model.run(call([10, 12]))
            feeds = call(places)
            seen, cache = onnxruntime_outputs(
                n.proto().SerializeToString(), feeds | {"past": cache}
            )
            assert_same([model.run(feeds)["seen"]], [seen])


def test_an_index_on_an_axis_with_a_range_is_checked_against_its_true_size(tmp_path):
    n = Net()
    x, places = n.input("b", 4, name="x"), n.input("t", 1, name="at", dtype="int64")
    path = n.returning(n.ScatterND(x, places, n.input("t", 4, name="new"))).save(
        tmp_path / "n.onnx"
    )
    library = tilewright.compile(path, tmp_path / "n.so", input_shapes="x:[1..6,4] at:[1..3,1]")
    feeds = {"x": np.zeros((3, 4), "float32"), "new": np.ones((2, 4), "float32")}
    with tilewright.load(library.library) as model:
        (y,) = model.run(feeds | {"at": ints([-1], [0])}).values()
        assert y[:, 0].tolist() == [1, 0, 1]
        with pytest.raises(tilewright.TilewrightError, match="lies outside"):
            model.run(feeds | {"at": ints([3], [0])})


def test_a_gpu_refuses_it_by_name(tmp_path):
    path = static_cache(transposed).save(tmp_path / "net.onnx")
    with pytest.raises(tilewright.InputError, match="scatter"):
        tilewright.compile(path, tmp_path / "net.so", target="cuda:sm_90", input_shapes="at:[2]")
