"""Finds dense layers that read the same input. They can run apart, or merged into a wider one.

Merged, narrow layers fill their vectors, and the input is read once. But each layer's part of the
result is then copied out, so only a race can tell which is faster.
"""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node
from tilewright.graph.ops.basic import Constant, Reshape
from tilewright.graph.ops.layers import Dense
from tilewright.graph.rewrites.regions import Region
from tilewright.graph.tensor import MAX_ELEMENTS


def shared_input_regions(graph: Graph) -> Iterator[Region]:
    """A region for each group of float dense layers that have constant weights and one input."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Dense) and node.dtype == "float32":
            data, weights = node.inputs
            if isinstance(weights.op, Constant):
                # Weights of different storages could only be merged in float32.
                storage = weights.op.encoded and weights.op.encoded.storage
                groups[_source(data), data.shape, weights.shape[:-1], storage].append(node)
    joined = functools.cache(_joined)  # every step of a recurrent layer has the same weights
    for (source, shape, *_), layers in groups.items():
        if len(layers) > 1 and sum(layer.size for layer in layers) <= MAX_ELEMENTS:
            widths = ", ".join(str(layer.shape[-1]) for layer in layers)
            yield Region(
                key=json.dumps(["shared_input", *(layer.task.id for layer in layers)]),
                title=f"dense {'x'.join(map(str, shape))} -> {widths}",
                inputs=(source,),
                results=tuple(layers),
                alternatives=("apart", "merged"),
                rebuilds={"merged": functools.partial(_merged, layers, joined)},
            )


def _source(data: Node) -> Node:
    """The value that a layer reads. An importer may give each layer its own reshape of it."""
    return data.inputs[0] if isinstance(data.op, Reshape) else data


def _joined(*weights: Node) -> Node:
    """One constant with the columns of all the weights."""
    g = Builder(weights[0].name)
    return g.folded(g.concat(weights, weights[0].rank - 1))


def _merged(
    layers: Sequence[Node], joined: Callable[..., Node], inputs: Sequence[Node]
) -> list[Node]:
    """The layers' results, as slices of one product."""
    g = Builder(" + ".join(dict.fromkeys(layer.name for layer in layers)))
    data = g.reshape(inputs[0], layers[0].inputs[0].shape)
    whole = g.apply(Dense(), data, joined(*(layer.inputs[1] for layer in layers)))
    edges = itertools.accumulate((layer.shape[-1] for layer in layers), initial=0)
    return [
        Builder(layer.name).sliced(whole, {whole.rank - 1: range(*columns)})
        for layer, columns in zip(layers, itertools.pairwise(edges), strict=True)
    ]
