"""Which Keras wrote a file. Its versions compute some layers differently."""

import re
from dataclasses import dataclass

from tilewright.graph.frontends.keras.config import INPUT, KerasLayer

Version = tuple[int, ...]


@dataclass(frozen=True)
class Dialect:
    """What a file tells about the Keras that wrote it."""

    name: str  # the version as the file has it, such as "2.2.4-tf"
    version: Version
    backend: str  # only an `.h5` names it, so TensorFlow stands in for a `.keras`
    data_formats: frozenset[str]  # of all the model's layers
    bilinear_origins: str | None  # as ONNX's Resize names them; None if the file does not tell

    @property
    def is_tf_keras(self) -> bool:
        """Whether it is TensorFlow's copy, which was developed apart from Keras until 2.4."""
        return self.name.endswith("-tf")


def dialect_of(name: str, backend: str, model: KerasLayer) -> Dialect:
    if not (numbers := re.match(r"\d+(\.\d+){0,2}", name)):
        raise ValueError(name)
    version = tuple(map(int, numbers[0].split(".")))
    layers = list(model.descendants())
    data_formats = frozenset(str(layer.settings.get("data_format")) for layer in layers)
    origins: str | None = "half_pixel"
    if name == "2.2.4-tf":
        origins = _bilinear_origins_by_settings(layers)
    elif version < (2, 4) and not name.endswith("-tf"):
        origins = "asymmetric"
    return Dialect(name, version, backend, data_formats, origins)


def _bilinear_origins_by_settings(layers: list[KerasLayer]) -> str | None:
    """How UpSampling2D aligns pixels in TensorFlow 1.13 to 2.1, which all write one version.

    It aligns their corners up to 1.14, and their centres from 1.15. The input layers of 1.15 and
    2.1 have the setting `ragged`, and only the initializers of TensorFlow 1 have a `dtype`.
    """
    inputs = [layer for layer in layers if layer.kind == INPUT and layer.entry]
    initializers = [
        value["config"]
        for layer in layers
        for name, value in layer.settings.items()
        if name.endswith("_initializer") and isinstance(value, dict)
    ]
    if any("ragged" in layer.settings for layer in inputs):
        return "half_pixel"
    if any("dtype" not in initializer for initializer in initializers):
        return "half_pixel"
    return "asymmetric" if inputs and initializers else None
