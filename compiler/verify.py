"""Checks a finished library against the NumPy reference of the graph as it was imported."""

from pathlib import Path

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.graph.compare import mismatch
from tilewright.graph.model import Graph
from tilewright.runtime.model import Model
from tilewright.runtime.samples import sample_array


def verify_library(library: Path, graph: Graph) -> None:
    rng = np.random.default_rng(0)
    with Model(library) as model:
        for _ in range(2):
            feeds = {info.name: sample_array(info.shape, info.dtype, rng) for info in model.inputs}
            results = model.run(feeds)
            for name, expected in graph.evaluate(feeds).items():
                if problem := mismatch(results[name], expected):
                    raise TilewrightError(
                        f"The library is wrong, so it was not written. In the output {name!r}, "
                        f"{problem}. Try without the log or with a lower -O, and report this."
                    )
