"""The innermost loop of every matrix product: a register tile against one panel of weights."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import ALIGNMENT, KernelBuilder
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.tiling import RegisterTile
from tilewright.search_space.template import Config

PREFETCHES = ("none", "ahead", "next")
LINE = 16  # floats in a cache line
LANES = 4  # lanes of a register that a multiply-by-lane instruction can pick from
AHEAD = 512  # floats between a load and its prefetch, when that is a fixed distance


@dataclass(frozen=True)
class Panel:
    """The weights for one tile's columns: `steps` lines, `stride` apart. The next panel follows.

    `turns` row tiles use it one after another, and this is the one numbered `turn`.
    """

    start: Value
    stride: int
    steps: int
    turn: Index = 0
    turns: int = 1
    # If the next panel's weights lie elsewhere: their address, and their size in floats.
    following: tuple[Value, int] | None = None
    spacing: int = 0  # between the vectors of a line, if they do not lie side by side
    # Other memory to prefetch meanwhile: where each stream starts, and its floats for each line.
    streams: Sequence[tuple[Value, int]] = ()

    def multiply(
        self,
        b: KernelBuilder,
        config: Config,
        sums: RegisterTile,
        rows: Sequence[Value],
        row_step: int = 1,
        lines: tuple[Index, int] | None = None,
        stored_at: Index | None = None,
    ) -> None:
        """Accumulates all lines of the panel into `sums`, or (first, count) of them.

        A row's values are `row_step` apart. If the panel has gaps, the first of those lines is
        `stored_at` lines from its start.
        """
        first, count = lines or (0, self.steps)
        weights = self.start + (first if stored_at is None else stored_at) * self.stride
        ahead, pace = self._prefetching(config["prefetch"])
        line = ALIGNMENT // np.dtype(self.start.dtype).itemsize
        apart = self.spacing and config["prefetch"] == "ahead"
        streams = [vector * self.spacing for vector in range(len(sums.lanes) if apart else 1)]
        for tile, begin, length in sums.runs(rows, weights, self.stride, count, self.spacing):
            data, own = [row + begin * row_step for row in rows], weights + begin * self.stride
            fetched = ahead + first * pace + begin * pace
            for start, unrolled in b.spans(length, config["unroll"]):
                for stream, offset in itertools.product(streams, range(0, unrolled * pace, line)):
                    b.prefetch(fetched + start * pace + (stream + offset))
                for address, floats in self.streams:
                    for offset in range(0, unrolled * floats, LINE):
                        b.prefetch(address + (begin + start) * floats + offset)
                steps = [start + step for step in range(unrolled)]
                if b.by_lane and row_step == 1:
                    for ks in (steps[at : at + LANES] for at in range(0, unrolled, LANES)):
                        together = [own + k * self.stride for k in ks]
                        tile.steps([row + ks[0] for row in data], together, self.spacing)
                else:
                    for k in steps:
                        scalars = [row + k * row_step for row in data]
                        tile.step(scalars, own + k * self.stride, self.spacing)

    def _prefetching(self, mode: str) -> tuple[Value, int]:
        """The first address to prefetch, and how far that advances with each line."""
        if mode != "next":
            return self.start + AHEAD, self.stride if mode == "ahead" else 0
        # Each turn fetches a share of the next panel, so that memory is busy all the time.
        own = self.steps * self.stride
        following, size = self.following or (self.start + own, own)
        pace = ceil_div(size, self.turns * self.steps)
        return following + self.turn * (pace * self.steps), pace
