"""Every ONNX operator that can be imported, by kind."""

from tilewright.graph.frontends.onnx import (
    activations,
    arithmetic,
    attention,
    constants,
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
    "Indexing": indexing.CONVERTERS,
    "Masks": masks.CONVERTERS,
    "Resizing": resize.CONVERTERS | grid_sample.CONVERTERS,
    "Quantisation": quantisation.CONVERTERS | microsoft.CONVERTERS,
    "Random numbers": random.CONVERTERS,
    "Constants": constants.CONVERTERS,
}
CONVERTERS = {name: converter for kind in KINDS.values() for name, converter in kind.items()}
