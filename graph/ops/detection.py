"""The operators of object detectors: non-maximum suppression, and pooling over boxes."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from tilewright.graph.ops.sort import stable_order
from tilewright.graph.tensor import Array, Op, Shape, TensorType, require


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Selects boxes by falling score, and passes over those that overlap a selected one too much.

    It works on each class of each image by itself. Of equal scores, the earlier box comes first.
    The result has a row of (image, class, box) for each selection, then padding, and a last row
    whose elements all hold the number of selections.

    Its operands are the boxes [images, boxes, 4], the scores [images, classes, boxes], the true
    size of each of those three axes, the most selections for a class, the threshold on the
    intersection over union (IoU), and optionally a threshold that a score must exceed.
    """

    most: int  # selections for a class that the result has room for
    centred: bool = False  # a box is a centre and two sides, and not two opposite corners
    inclusive: bool = False  # an IoU that equals the threshold is too much

    def infer(self, *operands: TensorType) -> TensorType:
        images, classes, _ = operands[1].shape
        return TensorType((images * classes * self.most + 1, 3), "int64")

    def evaluate(self, *operands: Array) -> Array:
        boxes, scores, *numbers = operands
        images, classes, count, most, overlap, *least = (x.ravel()[0] for x in numbers)
        result, rows = np.zeros((len(scores) * scores.shape[1] * self.most + 1, 3), np.int64), []
        for image, kind in itertools.product(range(images), range(classes)):
            own = scores[image, kind, :count]
            order = stable_order(own, descending=True)
            order = order[own[order] > least[0]] if least else order
            with np.errstate(all="ignore"):
                chosen = self._selected(boxes[image], order, min(most, self.most), overlap)
            rows += [(image, kind, box) for box in chosen]
        result[: len(rows)], result[-1] = np.reshape(rows, (-1, 3)), len(rows)
        return result

    def _selected(self, boxes: Array, left: Array, most: int, overlap: float) -> list[int]:
        first, second = boxes[:, :2], boxes[:, 2:]
        if self.centred:
            low, high = first - second / 2, first + second / 2
        else:
            low, high = np.minimum(first, second), np.maximum(first, second)
        areas, chosen = (high - low).prod(axis=1), list[int]()
        while len(left) and len(chosen) < most:
            best, left = left[0], left[1:]
            chosen.append(best)
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            common = np.maximum(sides, 0).prod(axis=1)
            iou = np.where(common > 0, common / (areas[best] + areas[left] - common), 0)
            left = left[~(iou >= overlap if self.inclusive else iou > overlap)]
        return chosen


@dataclass(frozen=True)
class RoiAlign(Op):
    """Divides boxes into bins, and pools bilinear samples of a channels-last image in each bin.

    A sample more than a pixel outside the image is zero. As in ONNX, "max" takes the largest of the
    four weighted pixels of any sample, and not the largest of their sums.

    Its operands are the images, the boxes [boxes, 4] as (left, top, right, bottom), the number of
    each box's image, and if the images are padded, their true height and width.
    """

    pooling: str  # "mean" or "max"
    bins: Shape  # down and across
    samples: int  # along each side of a bin; with 0, one for each pixel that it spans
    scale: float  # from a box's coordinates to pixels
    half_pixel: bool  # pixels have their centres at halves, and a box can be under a pixel wide

    def infer(self, *operands: TensorType) -> TensorType:
        images, boxes, owners = operands[:3]
        fits = images.rank == 4 and owners.rank == 1 and boxes.shape == (owners.size, 4)
        require(fits, f"its boxes {list(boxes.shape)} and their indices do not fit its images")
        require(owners.dtype.startswith("int"), f"its indices are {owners.dtype}, not integers")
        return TensorType((owners.size, *self.bins, images.shape[-1]), images.dtype)

    def evaluate(self, *operands: Array) -> Array:
        images, boxes, owners, *sizes = operands
        require(bool(((owners >= 0) & (owners < len(images))).all()), "an index is out of range")
        lengths = [size.item() for size in sizes] or images.shape[1:3]
        result = np.zeros((len(boxes), *self.bins, images.shape[-1]), images.dtype)
        with np.errstate(all="ignore"):
            corners = boxes * np.float32(self.scale) - np.float32(self.half_pixel / 2)
            for box, owner, pooled in zip(corners, owners, result, strict=True):
                down, across = map(self._taps, box[1::-1], box[:1:-1], self.bins, lengths)
                for y, x in np.ndindex(*self.bins):
                    pooled[y, x] = self._pooled(images[owner], down[y], across[x])
        return result

    def _taps(self, start: Array, end: Array, bins: int, length: int) -> list["_Taps"]:
        """The taps of each bin along one axis of a box."""
        side = end - start if self.half_pixel else np.maximum(end - start, 1)
        size, taps = side / np.float32(bins), []
        count = np.float32(self.samples) if self.samples else np.ceil(size)
        for origin in start + np.arange(bins, dtype=np.float32) * size:
            numbers = np.arange(self.samples, dtype=np.float32)
            if not self.samples:  # a box may be so large that only those near the image can be had
                near = np.fmax(np.floor((-1 - origin) / (size / count)) - 1, 0)
                numbers = near + np.arange(most_samples_inside(length), dtype=np.float32)
            at = origin + (numbers[numbers < count] + np.float32(0.5)) * size / count
            at = np.clip(at[(at >= -1) & (at <= length)], 0, length - 1)
            low = at.astype(np.int64)
            pixels = np.concatenate([low, np.minimum(low + 1, length - 1)])
            taps.append(_Taps(pixels, np.concatenate([1 - (at - low), at - low]), float(count)))
        return taps

    def _pooled(self, image: Array, down: "_Taps", across: "_Taps") -> Array:
        weights = np.outer(down.weights, across.weights)[..., None]
        terms, count = (
            image[np.ix_(down.pixels, across.pixels)] * weights,
            down.count * across.count,
        )
        if self.pooling == "mean":
            return np.asarray(terms.sum(axis=(0, 1)) / np.fmax(count, 1))
        are_all_inside = 0 < weights.size == 4 * count
        return np.asarray(terms.max(axis=(0, 1), initial=-math.inf if are_all_inside else 0))


@dataclass(frozen=True)
class _Taps:
    """Two pixels and their weights for each of a bin's samples that lie in the image."""

    pixels: Array
    weights: Array
    count: float  # of all the samples


def most_samples_inside(length: int) -> int:
    """A bound on the adaptive samples along an image's side, which are over half a pixel apart."""
    return 2 * length + 8
