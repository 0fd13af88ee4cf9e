"""ONNX's operators for object detectors."""

from collections.abc import Sequence

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_float32
from tilewright.graph.model import Node
from tilewright.graph.ops.detection import NonMaxSuppression, RoiAlign
from tilewright.graph.ops.padded import COUNT, Truncate
from tilewright.graph.tensor import Unsupported, require

MOST_SAMPLES = 1024  # along a bin's side


def non_max_suppression(
    g: Scope,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    iou_threshold: Node | None = None,
    score_threshold: Node | None = None,
    *sizes: Node,
    center_point_box: int = 0,
) -> Node:
    """`sizes` are the true ones of the scores' axes, if those are padded."""
    most, iou_threshold = most or g.constant(0, "int64"), iou_threshold or g.number(0, "float32")
    thresholds = [iou_threshold, *filter(None, [score_threshold])]
    rows, count = selected_boxes(
        g, boxes, scores, most, thresholds, sizes, centred=bool(center_point_box)
    )
    return g.apply(Truncate(0), rows, count) if rows.size else rows


def selected_boxes(
    g: Builder,
    boxes: Node,
    scores: Node,
    most: Node,
    thresholds: Sequence[Node],
    sizes: Sequence[Node] = (),
    centred: bool = False,
    inclusive: bool = False,
) -> tuple[Node, Node]:
    """The padded rows that a `NonMaxSuppression` selects, and their number."""
    only_float32(boxes, scores, *thresholds)
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"its boxes {list(boxes.shape)} do not fit its scores {list(scores.shape)}")
    require(all(x.size == 1 for x in (most, *thresholds)), "each of its limits must be one number")
    require(most.dtype.startswith("int"), f"its maximum is {most.dtype}, not an integer")
    if is_known(thresholds[0]):
        overlap = g.known(thresholds[0], "threshold").item()
        require(0 <= overlap <= 1, f"its IoU threshold of {overlap:g} is not between 0 and 1")
    room = scores.shape[2]
    if is_known(most):
        room = min(max(g.integers(most, "maximum")[0], 0), room)
    if not (room and scores.size):
        return g.expand(g.constant(0, "int64"), (0, 3)), g.constant([0], COUNT.dtype)
    sizes = sizes or [g.constant([size], COUNT.dtype) for size in scores.shape]
    numbers = [g.reshape(x, (1,)) for x in (*sizes, g.cast(most, COUNT.dtype), *thresholds)]
    listed = g.apply(NonMaxSuppression(room, centred, inclusive), boxes, scores, *numbers)
    last = listed.shape[0] - 1
    count = g.sliced(listed, {0: range(last, last + 1), 1: range(1)})
    return g.sliced(listed, {0: range(last)}), g.reshape(count, COUNT.shape)


def roi_align(
    g: Scope,
    x: Node,
    boxes: Node,
    owners: Node,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
) -> Node:
    only_float32(x, boxes)
    require(x.rank == 4, f"it needs images, not {list(x.shape)}")
    bins = (output_height, output_width)
    require(min(bins) > 0 <= sampling_ratio, "its output size or sampling ratio is too small")
    if sampling_ratio > MOST_SAMPLES:
        raise Unsupported(f"a sampling_ratio above {MOST_SAMPLES}")
    origins = coordinate_transformation_mode or ("half_pixel" if g.opset >= 16 else "")
    function = "mean" if mode == "avg" else "max"
    op = RoiAlign(function, bins, sampling_ratio, spatial_scale, origins == "half_pixel")
    return g.channels_first(g.apply(op, g.channels_last(x), boxes, owners))


CONVERTERS = {
    "NonMaxSuppression": Converter(
        non_max_suppression, {"center_point_box": (0, 1)}, "Not on a GPU or Cortex-M"
    ),
    "RoiAlign": Converter(
        roi_align,
        {
            "mode": ("avg", "max"),
            "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
        },
        f"Float32. Not on a GPU or Cortex-M. `sampling_ratio` up to {MOST_SAMPLES}",
    ),
}
