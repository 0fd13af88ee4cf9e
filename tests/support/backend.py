"""Tilewright as an `onnx.backend`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.base import Backend, BackendRep

from support import in_process
from tilewright.errors import InputError

SHAPE_SIZED = 16  # elements; a larger input is data, and is never bound


class TilewrightRep(BackendRep):
    """It compiles when it runs, since ONNX's tests feed shapes and axes as inputs."""

    def __init__(self, model, flags):
        self._model, self._flags = model, flags

    def run(self, inputs, **_):
        given = zip(self._model.graph.input, inputs, strict=True)
        feeds = {spec.name: as_array(value) for spec, value in given}
        try:
            return self._run(self._model, feeds)
        except InputError as error:
            if "computed at run time" not in str(error):
                raise
        # The first input is the data, unless there is nothing but shapes.
        later = list(feeds)[1:] if len(feeds) > 1 else list(feeds)
        try:
            return self._bound(feeds, later)
        except InputError:
            return self._bound(feeds, list(feeds))

    def _bound(self, feeds, names):
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        small = [
            x for x in names if isinstance(feeds[x], np.ndarray) and feeds[x].size <= SHAPE_SIZED
        ]
        model.graph.initializer.extend(numpy_helper.from_array(feeds[x], x) for x in small)
        return self._run(model, {name: x for name, x in feeds.items() if name not in small})

    def _run(self, model, feeds):
        shapes = {name: x.shape for name, x in feeds.items() if getattr(x, "ndim", 0)}
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "model.onnx"))
            flags = {"input_shapes": shapes, **self._flags}
            return in_process.outputs(path, feeds, **flags)


class TilewrightBackend(Backend):
    @classmethod
    def prepare(cls, model, device="CPU", **flags):
        return TilewrightRep(model, flags)

    @classmethod
    def supports_device(cls, device):
        return device == "CPU"


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value
