"""Finds a model's format from its content, whatever the file is called."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tilewright.errors import InputError
from tilewright.files import read_start
from tilewright.graph.frontends.common.diagnostics import check_file_bytes
from tilewright.graph.frontends.common.import_options import DEFAULT_OPTIONS, ImportOptions
from tilewright.graph.frontends.common.input_shapes import OpenShape
from tilewright.graph.frontends.onnx.file import read_onnx
from tilewright.graph.frontends.onnx.importer import import_onnx, import_padded_onnx
from tilewright.graph.frontends.ranges.interface import PaddedModel, RangedInputs
from tilewright.graph.model import Graph
from tilewright.graph.tensor import Shape

HDF5, ZIP, TFLITE = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04", b"TFL3"
SAVED_MODEL = "saved_model.pb"


@dataclass(frozen=True)
class ModelFile:
    """A model file of any format that has been read, and can be imported for given shapes."""

    path: Path
    content_hash: str
    input_shapes: Mapping[str, OpenShape | None]
    graph: Callable[[Mapping[str, Shape]], Graph]  # for inputs of these shapes
    # For ranges on open axes, if the format's importer can follow its arithmetic on sizes.
    padded_graph: Callable[[RangedInputs], PaddedModel] | None = None
    options: ImportOptions = DEFAULT_OPTIONS
    # The inputs that stand for the file's own variables, each with the output that it is tied to.
    state: Mapping[str, str] = field(default_factory=dict)


def read_model(path: Path, options: ImportOptions = DEFAULT_OPTIONS) -> ModelFile:
    """Reads an ONNX, TFLite or Keras file.

    The libraries for TFLite and Keras are slow to import, so they are imported only for such a
    file.
    """
    if path.name == SAVED_MODEL or os.access(path / SAVED_MODEL, os.F_OK):
        raise InputError(
            f"{path} is a TensorFlow SavedModel, which Tilewright does not read. "
            "Save the model as a .keras file, or convert it to TFLite or ONNX."
        )
    start = read_start(path, "model", "Give the path of an ONNX, TFLite or Keras file.")
    check_file_bytes(path, path.stat().st_size)
    if start[4:8] == TFLITE:
        from tilewright.graph.frontends.tflite.file import read_tflite
        from tilewright.graph.frontends.tflite.importer import TfliteImporter

        lite = replace(read_tflite(path), options=options)
        importer = TfliteImporter(lite)
        return ModelFile(
            path,
            lite.content_hash,
            {**lite.input_shapes, **importer.state.shapes},
            importer.graph,
            options=options,
            state=importer.state.ties,
        )
    if start.startswith((HDF5, ZIP)):
        from tilewright.graph.frontends.keras.file import read_keras
        from tilewright.graph.frontends.keras.importer import import_keras

        keras = read_keras(path, zipped=start.startswith(ZIP))
        return ModelFile(
            path,
            keras.content_hash,
            keras.input_shapes,
            partial(import_keras, keras),
            options=options,
        )
    onnx = replace(read_onnx(path), options=options)
    importers = partial(import_onnx, onnx), partial(import_padded_onnx, onnx)
    return ModelFile(path, onnx.content_hash, onnx.input_shapes, *importers, options)
