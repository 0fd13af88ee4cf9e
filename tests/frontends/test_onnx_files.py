"""What an ONNX file declares, where its data may lie, and how far it may expand."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.nets import Net, assert_same, small_net
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model
from tilewright.graph.frontends.onnx import expansion

i64 = np.int64


def relu_declared_as(declaration, folder):
    n = Net()
    n.Relu(n.input(2, 4), output="y")
    n.graph.output.append(declaration)
    return load_model(n.save(folder / "net.onnx")).graph.outputs["y"]


@pytest.mark.parametrize(
    "declaration",
    [
        helper.make_tensor_value_info("y", TensorProto.FLOAT16, [2, 4]),
        helper.make_tensor_value_info("y", TensorProto.INT64, None),
        helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, [2, 4]),
    ],
    ids=["float16", "int64", "sequence"],
)
def test_an_output_of_another_type_than_declared_is_refused(declaration, tmp_path):
    with pytest.raises(InputError, match=r"declares the output 'y' as .* gives float32"):
        relu_declared_as(declaration, tmp_path)


def test_a_stale_output_shape_gives_way_as_in_onnx_runtime(tmp_path):
    stale = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 4])
    assert relu_declared_as(stale, tmp_path).shape == (2, 4)


def test_a_batch_of_size_zero_is_not_open(tmp_path):
    n = Net()
    path = n.returning(n.Relu(n.input(0, 4))).save(tmp_path / "net.onnx")
    with pytest.raises(InputError, match=r"'x0' is declared as \[0,4\].*--input-shapes"):
        load_model(path)
    assert load_model(path, "x0:[2,4]").graph.inputs["x0"].shape == (2, 4)


@pytest.fixture
def cached(tmp_path):
    """A model and its data as the Hugging Face cache keeps them: as links into one folder."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main/onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    small_net().save(snapshot / "m.onnx", save_as_external_data=True, location="m.data")
    for name, blob in (("m.onnx", "1a"), ("m.data", "2b")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "m.onnx"


def test_external_data_may_lie_where_a_linked_model_does(cached):
    n = small_net()
    assert_same(list(load_model(cached).graph.evaluate(n.feeds).values()), n.expected())


@pytest.mark.parametrize("link", ["snapshots/main/onnx/m.data", "blobs/2b"])
@pytest.mark.parametrize("target", ["private", "blobs-private", "snapshots/main/private"])
def test_the_data_of_a_linked_model_may_lie_nowhere_else(cached, link, target, tmp_path):
    (tmp_path / "blobs/2b").rename(tmp_path / target)
    (tmp_path / link).unlink(missing_ok=True)
    (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(cached)


def test_external_data_that_links_to_itself_is_refused(cached):
    (data := cached.with_name("m.data")).unlink()
    data.symlink_to("m.data")
    with pytest.raises(InputError, match="external data file"):
        load_model(cached)


def long_range(n):
    return n.Range(i64(0), i64(2**30), i64(1))


def wide_cast(n):
    ones = helper.make_tensor("one", TensorProto.UINT8, [1], [1])
    return n.Cast(n.ConstantOfShape(i64([2**30]), value=ones), to=TensorProto.INT64)


def computed_indices(n):
    return n.Gather(n.input(2), n.Mul(np.zeros((2**15, 1), i64), np.zeros((1, 2**15), i64)))


def many_corners(n):
    return n.GridSample(n.input(*[1] * 28), n.input(*[1] * 27, 26))


def wide_filter(n):
    x = n.Expand(n.input(1), i64([2**24]))
    return n.Resize(x, "", "", i64([1]), mode="linear", antialias=1)


@pytest.mark.parametrize(
    "build",
    [
        *(long_range, wide_cast, computed_indices, many_corners, wide_filter),
        lambda n: n.EyeLike(n.Expand(n.input(1), i64([2**15, 2**15]))),
        lambda n: n.Resize(n.input(2), "", "", i64([2**30])),
        lambda n: n.Pad(n.input(2), i64([2**29, 0]), mode="edge"),
        lambda n: n.Reshape(n.input(1), n.Expand(i64(1), i64([2**20]))),
    ],
)
def test_one_node_that_would_take_gigabytes_is_refused_before_it_does(build, tmp_path):
    n = Net(opset=20)
    with pytest.raises(InputError, match=r"at the \w+ node .* over the limit"):
        load_model(n.returning(build(n)).save(tmp_path / "net.onnx"))


def test_unrolled_operations_add_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "MAX_OPERATIONS", 10_000)
    n = Net()
    y = n.input(512)
    for _ in range(1000):
        y = n.Sum(*[y] * 20)
    with pytest.raises(InputError, match="limit of 10,000 operations"):
        load_model(n.returning(y).save(tmp_path / "net.onnx"))


def test_computed_constants_add_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "MAX_COMPUTED_BYTES", 4 << 20)
    n = Net()
    y = n.Sum(n.input(2**18), *(n.Expand(float(i), i64([2**18])) for i in range(5)))
    with pytest.raises(InputError, match="computes are over the limit of 4 MiB"):
        load_model(n.returning(y).save(tmp_path / "net.onnx"))
