"""Layers seen as batches of matrix products."""

import math
from dataclasses import dataclass

from tilewright.codegen.view import Output, View
from tilewright.graph.ops.rounding import Rounding
from tilewright.graph.task import Task
from tilewright.graph.tensor import Shape


@dataclass(frozen=True)
class Product:
    """The sizes of `batch` products of [rows, taps * depth] by [taps * depth, columns]."""

    batch: int
    rows: int
    columns: int
    depth: int
    taps: int = 1
    terms: int = 1  # numbers in each 32-bit element of the depth
    rounding: Rounding | None = None  # of float operands, whose stored words are then the depth
    widens: bool = False  # the weights are stored as bytes, and become int16 as they are loaded


def batch_shape(task: Task) -> Shape:
    """The leading axes up to the last in which the weights differ. The others count as rows."""
    weights = task.operands[1].shape[:-2]
    count = max((axis + 1 for axis, size in enumerate(weights) if size > 1), default=0)
    return task.result.shape[:count]


def dense_product(task: Task) -> Product:
    batch, columns = math.prod(batch_shape(task)), task.result.shape[-1]
    return Product(batch, task.result.size // batch // columns, columns, task.operands[0].shape[-1])


def as_matrices(task: Task, data: View, weights: View, output: Output) -> tuple[View, View, Output]:
    """Views the data, the weights and the output each as [batch, rows, columns]."""
    *leading, rows, _ = task.result.shape
    batch, depth = batch_shape(task), data.shape[-1]
    groups = (len(batch), len(leading) - len(batch) + 1, 1)
    spread = (*batch, *weights.shape[len(batch) :])
    return (
        data.broadcast((*leading, rows, depth)).grouped(*groups),
        weights.broadcast(spread).grouped(*groups),
        output.grouped(*groups),
    )
