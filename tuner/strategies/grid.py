"""Walks through the whole space in order."""

from collections.abc import Iterator
from functools import cached_property

from tilewright.tuner.strategies.base import Proposal, Strategy


class GridSearch(Strategy):
    """Proposes every schedule of the space, in order."""

    @cached_property
    def _walk(self) -> Iterator[Proposal]:
        return map(Proposal, self.space)

    def propose(self, count: int) -> Iterator[Proposal]:
        return self._walk
