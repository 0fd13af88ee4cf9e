"""The rewrites that each optimisation level switches on."""

from functools import partial

from tilewright.graph.model import Graph
from tilewright.graph.rewrites.concatenation import concatenate_in_place
from tilewright.graph.rewrites.constants import fold_constant, fold_scale
from tilewright.graph.rewrites.fuse_dequantise import fuse_dequantise
from tilewright.graph.rewrites.fusion import fuse_epilogues
from tilewright.graph.rewrites.integer_requantise import requantise_in_integers
from tilewright.graph.rewrites.layout import absorb_transposes, drop_idle_transpose, sink_transpose
from tilewright.graph.rewrites.plain_sums import ExactLayers, require_plain_sums
from tilewright.graph.rewrites.rows import fuse_rows

MAX_LEVEL = 3


def optimise(graph: Graph, level: int = MAX_LEVEL, alignment: int = 1, bare: bool = False) -> Graph:
    """Every tensor will start at a multiple of `alignment` bytes.

    For `bare` metal, quantised layers are kept free of floats, and their results narrow.
    """
    if bare:
        graph = graph.rewrite(requantise_in_integers)
    if level >= 1:
        graph = graph.rewrite(fold_constant).rewrite(sink_transpose).rewrite(drop_idle_transpose)
    exact = ExactLayers(graph)
    if level >= 2:
        graph = graph.rewrite(partial(fold_scale, exact))
    graph = graph.rewrite(partial(require_plain_sums, exact))
    if level >= 3:
        graph = graph.rewrite(fuse_dequantise) if bare else graph
        graph = fuse_epilogues(fuse_rows(graph), bare).rewrite(absorb_transposes)
        graph = concatenate_in_place(graph, alignment)
    return graph
