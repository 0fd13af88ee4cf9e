"""Every ONNX operator that can be imported, by kind."""

from tilewright.graph.frontends.onnx import (
    activations,
    arithmetic,
    attention,
    constants,
    detection,
    einsum,
    grid_sample,
    indexing,
    layers,
    masks,
    microsoft,
    normalisations,
    quantisation,
    random,
    recurrent,
    reductions,
    resize,
    scans,
    scatters,
    shapes,
    sorting,
)

KINDS = {
    "Layers": layers.CONVERTERS | einsum.CONVERTERS,
    "Attention": attention.CONVERTERS,
    "Recurrent layers": recurrent.CONVERTERS,
    "Arithmetic and logic": arithmetic.CONVERTERS,
    "Activations": activations.CONVERTERS,
    "Normalisations": normalisations.CONVERTERS,
    "Reductions": reductions.CONVERTERS | scans.CONVERTERS | sorting.CONVERTERS,
    "Layout": shapes.CONVERTERS,
    "Masks": masks.CONVERTERS,
    "Indexing": indexing.CONVERTERS | scatters.CONVERTERS,
    "Resizing": resize.CONVERTERS | grid_sample.CONVERTERS,
    "Detection": detection.CONVERTERS,
    "Quantisation": quantisation.CONVERTERS | microsoft.CONVERTERS,
    "Random numbers": random.CONVERTERS,
    "Constants": constants.CONVERTERS,
}
CONVERTERS = {name: converter for kind in KINDS.values() for name, converter in kind.items()}
