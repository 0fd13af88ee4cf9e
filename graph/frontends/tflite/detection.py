"""TFLite's operators for object detectors. Their results have fixed sizes, and end in zeros."""

import math

import numpy as np

from tilewright.graph.builder import is_known
from tilewright.graph.frontends.onnx.converter import only_float32
from tilewright.graph.frontends.onnx.detection import selected_boxes
from tilewright.graph.frontends.onnx.sorting import top_k
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.operator import Operator
from tilewright.graph.frontends.tflite.options import POST_PROCESS
from tilewright.graph.frontends.tflite.quantisation import QuantisedTensor, Value
from tilewright.graph.frontends.tflite.soft_suppression import soft_suppression
from tilewright.graph.model import Node
from tilewright.graph.tensor import require


def post_process(
    g: OnnxOpBuilder,
    *operands: Value,
    max_detections: int = 0,
    max_classes_per_detection: int = 0,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
    nms_score_threshold: float = 0,
    nms_iou_threshold: float = 0,
    num_classes: int = 0,
    y_scale: float = 0,
    x_scale: float = 0,
    h_scale: float = 0,
    w_scale: float = 0,
) -> list[Node]:
    """Decodes an SSD's boxes, and returns the best with their classes, scores and number."""
    offsets, scores, anchors = (
        x.decoded(g) if isinstance(x, QuantisedTensor) else x for x in operands
    )
    only_float32(offsets, scores, anchors)
    fits = offsets.rank == scores.rank == 3 and offsets.shape[2] >= 4
    fits = fits and offsets.shape[:2] == scores.shape[:2] == (1, anchors.shape[0])
    require(fits and anchors.shape[1:] == (4,), "it needs one image's boxes, scores and anchors")
    most, each, classes = int(max_detections), int(max_classes_per_detection), int(num_classes)
    require(scores.shape[2] - classes in (0, 1), f"it has no scores for {classes} classes")
    limits = (most, each, classes, detections_per_class if use_regular_nms else 1)
    require(min(limits) > 0, "one of its limits on the detections is below 1")
    boxes = _decoded(g, offsets, anchors, (y_scale, x_scale), (h_scale, w_scale))
    scores = g.indexed(scores, [0, ..., slice(-classes, None)])  # without the background
    # A score that equals the threshold passes it.
    least = np.nextafter(np.float32(nms_score_threshold), np.float32(-math.inf))
    thresholds = [g.constant(nms_iou_threshold, "float32"), g.constant(least)]
    if use_regular_nms:
        found = _by_class(g, boxes, scores, int(detections_per_class), most, thresholds)
    else:
        found = _by_best_class(g, boxes, scores, each, most, thresholds)
    places, kinds, values, count = found
    corners = g.reshape(g.gather(boxes, places, 1), (places.size, 1, 4))
    corners = g.expand(corners, (*kinds.shape, 4))
    width = 1 if use_regular_nms else each
    results = []
    for x in (corners, g.cast(kinds, "float32"), values):
        x = g.padded_to(_first_rows(g, x, count), 1, width)
        x = g.reshape(x, (1, x.shape[0] * width, *x.shape[2:]))
        results.append(g.padded_to(x, 1, most * each))
    return [*results, g.cast(count, "float32")]


def _decoded(
    g: OnnxOpBuilder,
    offsets: Node,
    anchors: Node,
    centre_scales: tuple[float, float],
    side_scales: tuple[float, float],
) -> Node:
    """The corners of boxes that are given relative to the centres and sides of anchors."""
    (shift, growth), (centre, sides) = (
        [g.indexed(x, [..., slice(at, at + 2)]) for at in (0, 2)] for x in (offsets, anchors)
    )
    shift = g.math("div", shift, g.constant(centre_scales, "float32"))
    growth = g.math("exp", g.math("div", growth, g.constant(side_scales, "float32")))
    centre = g.math("add", g.math("mul", shift, sides), centre)
    half = g.math("mul", g.math("mul", growth, 0.5), sides)
    return g.concat([g.math("sub", centre, half), g.math("add", centre, half)], 2)


# For each detection: its box's position, its classes and their scores. Then their number.
Detections = tuple[Node, Node, Node, Node]


def _by_best_class(
    g: OnnxOpBuilder, boxes: Node, scores: Node, each: int, most: int, thresholds: list[Node]
) -> Detections:
    """The fast form: one suppression by each box's best score, and then its `each` best classes."""
    best = g.reshape(g.reduce("max", scores, [1]), (1, 1, scores.shape[0]))
    rows, count = selected_boxes(g, boxes, best, g.constant(most, "int64"), thresholds)
    places = g.indexed(_first_rows(g, rows, count), [..., 2])
    values, kinds = top_k(g, g.gather(scores, places, 0), k=min(each, scores.shape[1]))
    return places, kinds, values, count


def _by_class(
    g: OnnxOpBuilder, boxes: Node, scores: Node, each: int, most: int, thresholds: list[Node]
) -> Detections:
    """The regular form: a suppression that leaves `each` of a class, and then the best of all."""
    by_class = g.with_rank(g.transpose(scores, (1, 0)), 3)
    limit = g.constant(min(each, most), "int64")
    rows, count = selected_boxes(g, boxes, by_class, limit, thresholds)
    rows = _first_rows(g, rows, count)
    values = _first_rows(g, g.onnx("GatherND", by_class, rows), count, -math.inf)
    values, order = top_k(g, values, k=min(most, values.size))
    rows = g.gather(rows, order, 0)
    kinds, values = g.indexed(rows, [..., slice(1, 2)]), g.indexed(values, [..., None])
    return g.indexed(rows, [..., 2]), kinds, values, g.math("min", count, most)


def non_max_suppression(
    g: OnnxOpBuilder,
    boxes: Node,
    scores: Node,
    most: Node,
    iou_threshold: Node,
    score_threshold: Node,
    sigma: Node | None = None,
) -> list[Node]:
    """Version 4, or with a `sigma` version 5, which also gives the scores."""
    fits = scores.rank == 1 and boxes.shape == (scores.size, 4)
    require(fits, "it needs one list of boxes, with their scores")
    (room,), thresholds = g.integers(most, "max_output_size"), [iou_threshold, score_threshold]
    require(room > 0, f"its max_output_size is {room}")
    if sigma and not (is_known(sigma) and g.known(sigma, "sigma").item() == 0):
        steps = min(room, scores.size)
        places, values, count = soft_suppression(g, boxes, scores, steps, [*thresholds, sigma])
    else:
        listed = g.with_rank(boxes, 3), g.with_rank(scores, 3)
        rows, count = selected_boxes(g, *listed, most, thresholds, inclusive=True)
        places = g.indexed(_first_rows(g, rows, count), [..., 2])
        values = g.gather(scores, places, 0)
    lists = [g.cast(places, "int32"), values] if sigma else [g.cast(places, "int32")]
    lists = [g.padded_to(_first_rows(g, x, count), 0, room) for x in lists]
    return [*lists, g.cast(g.reshape(count, ()), "int32")]


def _first_rows(g: OnnxOpBuilder, x: Node, count: Node, rest: float = 0) -> Node:
    """A tensor with a number in place of all but its first `count` rows."""
    return g.math("where", g.math("less", g.coordinates(x, 0), count), x, rest)


OPERATORS = {
    "NON_MAX_SUPPRESSION_V4": Operator(non_max_suppression, limits="Floats. Not on a GPU"),
    "NON_MAX_SUPPRESSION_V5": Operator(non_max_suppression, limits="Floats. Not on a GPU"),
    POST_PROCESS: Operator(post_process, from_quantised=post_process, limits="Not on a GPU"),
}
