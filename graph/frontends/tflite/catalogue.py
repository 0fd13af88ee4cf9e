"""Every TFLite operator that can be imported, by kind."""

from tilewright.graph.frontends.tflite import (
    arithmetic,
    detection,
    layers,
    pointwise,
    random,
    reductions,
    resize,
    scatters,
    shapes,
    spectra,
)

KINDS = {
    "Layers": layers.OPERATORS,
    "Arithmetic and logic": arithmetic.OPERATORS,
    "Functions of one value": pointwise.OPERATORS,
    "Reductions and normalisations": reductions.OPERATORS,
    "Layout and indexing": shapes.OPERATORS | scatters.OPERATORS,
    "Resizing": resize.OPERATORS,
    "Signals": spectra.OPERATORS,
    "Detection": detection.OPERATORS,
    "Random numbers": random.OPERATORS,
}
OPERATORS = {name: operator for kind in KINDS.values() for name, operator in kind.items()}
