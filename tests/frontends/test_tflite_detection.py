"""TFLite's detection, sorting and scatter operators, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from support import arm
from support.lite import Lite
from support.nets import assert_same

SSD = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 5}
SSD |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3}
SSD |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}


def post_processed(dtype="float32", anchors=150, background=1, **options):
    """Quantised scores have many ties, and some that equal the threshold."""
    m, options = Lite(dtype), SSD | options
    centres_and_sides = m.rng.uniform(0.15, 0.9, (anchors, 4))
    scores = m.rng.random((1, anchors, options["num_classes"] + background))
    if dtype == "uint8":
        centres_and_sides, scores = centres_and_sides * 256, scores * 256
    grid = (1 / 256, 0) if dtype == "uint8" else None
    given = m.tensor(dtype, (anchors, 4), centres_and_sides.astype(dtype), grid)
    operands = m.input(1, anchors, 6), m.input(values=scores, grid=grid), given
    m.returning(*m.CUSTOM(*operands, dtype="float32", count=4))
    m.model.operatorCodes[0].customCode = "TFLite_Detection_PostProcess"
    m.graph.operators[0].customOptions = list(flexbuffers.Dumps(options))
    return m


def expected_detections(m, each=1, classes=5):
    """In its fast form, LiteRT does not write the entries that hold no detection."""
    *lists, count = m.expected()
    at = np.arange(lists[1].size)
    unused = (at // each >= count) | (at % each >= classes)
    for x in lists:
        x[0, unused] = 0
    return [*lists, count]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "uint8", "use_regular_nms": True, "detections_per_class": 3},
        {"dtype": "uint8", "max_detections": 100, "background": 0, "_output_quantized": True},
        {"max_classes_per_detection": 3, "max_detections": 60},
        {"max_classes_per_detection": 7, "anchors": 8},
        {"use_regular_nms": True, "max_detections": 200, "nms_score_threshold": 0.9},
        {"use_regular_nms": True, "dtype": "uint8", "max_detections": 300},
        {"nms_score_threshold": 2.0},
    ],
    ids=str,
)
@pytest.mark.quick_sample(2)
def test_detection_post_processing(options, tmp_path):
    m = post_processed(**options)
    expected = expected_detections(m, options.get("max_classes_per_detection", 1))
    assert_same(m.evaluated(tmp_path), expected)
    assert_same(m.compiled(tmp_path, link=False), expected)


def test_detection_post_processing_on_a_microcontroller(tmp_path, arm_board):
    m = post_processed("uint8", use_regular_nms=True)
    arm.check(m, tmp_path, "cortex-m4")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_classes": 0}, "below 1"),
        ({"background": 2}, "no scores for 5 classes"),
        ({"nms_iou_threshold": 1.5}, "not between 0 and 1"),
        ({"something_new": 3}, "something_new=3"),
    ],
)
def test_wrong_options_of_the_post_processing_are_refused(options, words, tmp_path):
    assert words in post_processed(**options).refusal(tmp_path)


def suppressed(version, most, iou, *sigma):
    m = Lite()
    # Some IoUs equal the threshold. No box is empty, since LiteRT would select that repeatedly.
    first = m.rng.integers(0, 3, (40, 2))
    corners = np.hstack([first, first + m.rng.choice([-2, 1, 2], first.shape)])
    operands = m.input(values=corners), m.input(40), most, m.input(values=iou), -0.5, *sigma
    add = getattr(m, f"NON_MAX_SUPPRESSION_V{version}")
    results = add(*operands, dtype="int32", count=version - 2)
    if sigma:
        results[1] = m.graph.operators[0].outputs[1] = m.tensor("float32")
    return m.returning(*results)


@pytest.mark.parametrize(("most", "iou"), [(50, 0.5), (4, 0.25), (9, 0.0)])
@pytest.mark.quick_sample(1)
def test_non_max_suppression(most, iou, tmp_path):
    suppressed(4, most, iou).check(tmp_path, levels=(3,))
    suppressed(5, most, iou, 0.0).agrees(tmp_path)


@pytest.mark.parametrize(("most", "iou", "sigma"), [(50, 0.6, 0.5), (5, 1.0, 0.001)])
@pytest.mark.quick_sample(1)
def test_soft_suppression_lowers_the_scores_of_overlapping_boxes(most, iou, sigma, tmp_path):
    suppressed(5, most, iou, sigma).check(tmp_path, levels=(3,))


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_top_k(dtype, tmp_path):
    m = Lite(dtype)
    x = m.input(2, 300)
    values, _ = m.TOPK_V2(x, 50, count=2, grid=x)
    m.graph.operators[0].outputs[1] = positions = m.tensor("int32")
    m.agrees(tmp_path, values, positions)


def test_scatters_and_segments(tmp_path):
    m = Lite()
    x, segments = m.input(6, 5), m.input(values=[3, 0, -1, 3, 0, 1], dtype="int32")
    places = m.input(values=[[1, 2], [0, 0], [1, 2]], dtype="int32")
    m.returning(m.SCATTER_ND(places, m.input(3, 4), [2, 3, 4], dtype="float32"))
    m.returning(m.SEGMENT_SUM(x, [0, 0, 1, 1, 1, 2]))
    for kind in ("SUM", "PROD", "MIN", "MAX"):
        m.returning(getattr(m, f"UNSORTED_SEGMENT_{kind}")(x, segments, 5))
    for got, want in zip(m.compiled(tmp_path, link=False), m.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
