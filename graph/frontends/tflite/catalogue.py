"""Every TFLite operator that can be imported, by kind."""

from tilewright.graph.frontends.tflite import (
    arithmetic,
    layers,
    pointwise,
    random,
    reductions,
    resize,
    shapes,
)

KINDS = {
    "Layers": layers.OPERATORS,
    "Arithmetic and logic": arithmetic.OPERATORS,
    "Functions of one value": pointwise.OPERATORS,
    "Reductions and normalisations": reductions.OPERATORS,
    "Layout and indexing": shapes.OPERATORS,
    "Resizing": resize.OPERATORS,
    "Random numbers": random.OPERATORS,
}
OPERATORS = {name: operator for kind in KINDS.values() for name, operator in kind.items()}
