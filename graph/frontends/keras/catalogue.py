"""Every Keras layer that can be imported, by kind."""

from tilewright.graph.frontends.keras import (
    activations,
    applications,
    layers,
    merges,
    normalisations,
    operations,
    sequences,
    shapes,
)

KINDS = {
    "Layers": layers.LAYERS,
    "Sequences": sequences.LAYERS,
    "Merging": merges.LAYERS,
    "Activations": activations.LAYERS,
    "Normalisations": normalisations.LAYERS,
    "Layout, and training aids": shapes.LAYERS,
    "Of `keras.applications`": applications.LAYERS,
    "Operations between layers": operations.LAYERS,
}
LAYERS = {name: layer for kind in KINDS.values() for name, layer in kind.items()}
