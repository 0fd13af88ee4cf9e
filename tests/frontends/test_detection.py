"""Non-maximum suppression and RoiAlign, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright
from support.cases.ranges import ints
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.graph.frontends.load import load_model

HUGE = ints(2**63 - 1)


def floats(*values):
    return np.array(values, np.float32)


def crowded(n, images, classes, count):
    """Boxes on a grid, so some are empty or flipped, and IoUs and scores meet the thresholds."""
    boxes = n.rng.integers(0, 12, (images, count, 4)).astype(np.float32)
    boxes[0, 1, 2], boxes[0, 2, 0] = np.nan, np.inf
    return boxes, n.rng.integers(-8, 9, (images, classes, count)).astype(np.float32) / 8


def check_calls(n, folder, calls, **flags):
    """Compiles a model once, and compares each call with ONNX Runtime."""
    path = n.save(folder / "net.onnx")
    with tilewright.load(tilewright.compile(path, folder / "net.so", **flags).library) as model:
        for feeds in calls:
            assert_same(list(model.run(feeds).values()), onnxruntime_outputs(str(path), feeds))


@pytest.mark.parametrize(
    ("shape", "limits", "centred"),
    [
        ((2, 3, 300), (HUGE, floats(0.5), floats(-0.25)), 0),
        ((1, 2, 70), (ints(7), floats(0.25)), 1),
        ((1, 1, 9), (ints(20),), 0),
        ((1, 1, 200), (HUGE, floats(1), floats(0)), 1),
        ((1, 2, 50), (ints(5), floats(0.5), floats(1)), 0),
    ],
)
@pytest.mark.quick_sample(2)
def test_suppression_selects_what_onnx_runtime_does(shape, limits, centred, tmp_path):
    n = Net()
    operands = [n.input(values=x) for x in crowded(n, *shape)]
    n.returning(n.NonMaxSuppression(*operands, *limits, center_point_box=centred))
    n.check(tmp_path)


def test_a_detector_passes_verification(tmp_path):
    path = detector_tail(Net()).save(tmp_path / "net.onnx")
    assert tilewright.compile(path, tmp_path / "net.so", verify=True).library.exists()


def test_suppression_of_constants_is_folded_by_the_reference(tmp_path):
    n = Net()
    chosen = n.NonMaxSuppression(*crowded(n, 2, 2, 90), ints(30), floats(0.5), floats(0.25))
    n.returning(n.Add(chosen, n.input(values=[1], dtype="int64"))).check(tmp_path, levels=(3,))


def test_suppression_with_limits_and_sizes_that_arrive_at_run_time(tmp_path):
    n = Net()
    operands = n.input("b", "n", 4, name="boxes"), n.input("b", "c", "n", name="scores")
    limits = (
        n.input(1, name="most", dtype="int64"),
        n.input(1, name="iou"),
        n.input(1, name="least"),
    )
    n.returning(n.NonMaxSuppression(*operands, *limits))
    calls = []
    for shape, most, least in [((2, 3, 80), 99, -2), ((1, 2, 33), 4, 0), ((2, 1, 5), -1, 0)]:
        boxes, scores = crowded(n, *shape)
        scores[0, 0, 3] = np.nan
        calls.append({"boxes": boxes, "scores": scores, "most": ints(most)})
        calls[-1] |= {"iou": floats(0.4), "least": floats(least)}
    check_calls(n, tmp_path, calls, input_shapes="scores:[1..2,1..3,3..80]")


@pytest.mark.parametrize(
    ("limits", "words"),
    [((HUGE, floats(1.5)), "not between 0 and 1"), ((ints(1, 2),), "must be one number")],
)
def test_wrong_limits_are_refused(limits, words, tmp_path):
    n = Net()
    n.returning(n.NonMaxSuppression(n.input(1, 5, 4), n.input(1, 1, 5), *limits))
    with pytest.raises(tilewright.InputError, match=words):
        load_model(n.save(tmp_path / "net.onnx"))


def detector_tail(n):
    """A score filter, the best 40, suppression with an offset for each class, and RoiAlign."""
    boxes, scores = n.input(150, 4, name="boxes"), n.input(150, 3, name="scores")
    best = n.ReduceMax(scores, axes=[1], keepdims=0)
    passed = n.Squeeze(n.NonZero(n.Greater(best, 0.5)), ints(0))
    k = n.ReduceMin(n.Concat(ints(40), n.Shape(passed), axis=0))
    best, order = n.TopK(n.Gather(best, passed), k, count=2)
    places = n.Gather(passed, order)
    boxes, kinds = n.Gather(boxes, places), n.ArgMax(n.Gather(scores, places), axis=1)
    apart = n.Unsqueeze(n.Add(boxes, n.Mul(n.Cast(kinds, to=1), 100.0)), ints(0))
    chosen = n.NonMaxSuppression(apart, n.Unsqueeze(best, ints(0, 1)), HUGE, floats(0.3))
    owners, kept = (n.Gather(chosen, np.int64(column), axis=1) for column in (0, 2))
    image, boxes = n.input(1, 5, 12, 12, name="image"), n.Gather(boxes, kept)
    pooled = n.RoiAlign(image, boxes, owners, output_height=2, output_width=2)
    return n.returning(boxes, n.Gather(best, kept), pooled)


def test_the_tail_of_a_detector_with_many_few_and_no_boxes(tmp_path):
    n, calls = detector_tail(Net()), []
    for shift in (0, -2, -9):
        corners = np.sort(n.rng.uniform(0, 12, (150, 2, 2)), axis=1).reshape(150, 4)
        calls.append(n.feeds | {"boxes": floats(*corners), "scores": n.feeds["scores"] + shift})
    check_calls(n, tmp_path, calls)


def pooled_boxes(n, channels=3, **settings):
    corners = [[1, 2, 9, 7], [-9, -5, 30, 4], [3, 3, 3.2, 3.1], [40, 40, 50, 50], [0, 0, 22, 18]]
    operands = n.input(2, channels, 9, 11), n.input(values=corners)
    owners = n.input(values=[1, 0, 0, 1, 1], dtype="int64")
    return n.RoiAlign(*operands, owners, output_height=3, output_width=2, **settings)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("opset", "settings"),
    [
        (16, {"channels": 147, "spatial_scale": 0.5}),
        (16, {"sampling_ratio": 2}),
        (16, {"coordinate_transformation_mode": "output_half_pixel", "sampling_ratio": 3}),
        (11, {}),
    ],
)
@pytest.mark.quick_sample(3)
def test_roi_align(opset, settings, mode, tmp_path):
    n = Net(opset)
    n.returning(pooled_boxes(n, mode=mode, **settings)).check(tmp_path, levels=(3,))
    graph = load_model(tmp_path / "net.onnx").graph
    assert_same(list(graph.evaluate(n.feeds).values()), n.expected())


def test_roi_align_on_images_of_any_size_and_with_wild_boxes(tmp_path):
    n = Net(16)
    operands = n.input("b", 4, "h", "w", name="x"), n.input("r", 4, name="boxes")
    n.returning(n.RoiAlign(*operands, n.input("r", name="of", dtype="int64"), output_width=2))
    feeds = {"x": n.weights(2, 4, 5, 6), "boxes": floats([1, 1, 7, 8], [0, 2, 3, 4])}
    feeds["of"] = ints(1, 0)
    check_calls(n, tmp_path, [feeds], input_shapes="x:[2..3,4,4..8,4..8] boxes:[2..4,4]")
    with tilewright.load(tmp_path / "net.so") as model:
        wild = floats([-1e15, -1e15, 1e15, 1e15], [np.nan, 0, np.inf, 3])
        assert np.abs(*model.run(feeds | {"boxes": wild}).values()).max() < 1e-20
        for owner in (2, -1):
            with pytest.raises(tilewright.TilewrightError, match="lies outside"):
                model.run(feeds | {"of": ints(0, owner)})


@pytest.mark.parametrize(("target", "library"), [("cuda:sm_90", "a.so"), ("cortex-m4", "a.a")])
def test_other_targets_refuse_roi_align_by_name(target, library, tmp_path):
    n = Net(16)
    path = n.returning(pooled_boxes(n, output="culprit")).save(tmp_path / "net.onnx")
    with pytest.raises(tilewright.InputError, match="roialign in 'culprit'"):
        tilewright.compile(path, tmp_path / library, target=target)
