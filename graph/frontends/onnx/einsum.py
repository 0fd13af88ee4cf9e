"""ONNX's Einsum, as transposes, sums and matrix products."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Unsupported, require

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
UNNAMED = "9876543210"  # the labels of the axes that an ellipsis stands for, the last one last


@dataclass(frozen=True)
class _Term:
    x: Node
    labels: str  # one for each axis

    @property
    def sizes(self) -> Mapping[str, int]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def arranged(self, g: Scope, *groups: str) -> Node:
        """The tensor with one axis for each group of labels. Other labels are summed over."""
        kept = [self.labels.index(label) for group in groups for label in group]
        gone = [axis for axis in range(self.x.rank) if axis not in kept]
        y = g.transpose(g.reduce("sum", self.x, gone), (*kept, *gone))
        return g.reshape(y, tuple(math.prod(self.sizes[a] for a in group) for group in groups))


def einsum(g: Scope, *operands: Node, equation: str) -> Node:
    only_floats(*operands)
    parsed = _EQUATION.fullmatch(equation.replace(" ", ""))
    if not parsed or len(texts := parsed[1].split(",")) != len(operands):
        raise Unsupported(f"the equation {equation!r}")
    terms = [_labelled(x, text) for x, text in zip(operands, texts, strict=True)]
    named = "".join(term.labels for term in terms)
    once = "".join(sorted(a for a in named if a.isalpha() and named.count(a) == 1))
    wanted = ("..." + once) if parsed[2] is None else parsed[2]
    wanted = wanted.replace("...", "".join(a for a in UNNAMED if a in named))
    require(len(set(wanted) & set(named)) == len(wanted), f"its equation {equation!r} is not valid")
    total, *rest = terms
    for at, term in enumerate(rest, start=1):
        total = _product(g, total, term, wanted + "".join(later.labels for later in rest[at:]))
    return total.arranged(g, *wanted)


def _labelled(x: Node, text: str) -> _Term:
    count = max(x.rank - len(text.replace("...", "")), 0)
    labels = text.replace("...", UNNAMED[len(UNNAMED) - count :])
    require(len(labels) == x.rank, f"its term {text!r} does not fit {list(x.shape)}")
    if len(set(labels)) < len(labels):
        raise Unsupported("a diagonal")
    return _Term(x, labels)


def _product(g: Scope, a: _Term, b: _Term, needed: Sequence[str]) -> _Term:
    batch = "".join(x for x in a.labels if x in b.labels and x in needed)
    # Where one of them broadcasts, the other is summed by itself.
    depth = "".join(x for x in a.labels if x not in needed and a.sizes[x] == b.sizes.get(x))
    for label in set(a.labels) & set(b.labels):
        sizes = {a.sizes[label], b.sizes[label]} - {1}
        require(len(sizes) < 2, f"its operands {list(a.x.shape)} and {list(b.x.shape)} do not fit")
    rows, columns = ("".join(x for x in t.labels if x in needed and x not in batch) for t in (a, b))
    y = g.apply(Dense(), a.arranged(g, *batch, rows, depth), b.arranged(g, *batch, depth, columns))
    shape = (*y.shape[:-2], *(a.sizes[x] for x in rows), *(b.sizes[x] for x in columns))
    return _Term(g.reshape(y, shape), batch + rows + columns)


CONVERTERS = {"Einsum": Converter(einsum, limits="Floats. No diagonals")}
