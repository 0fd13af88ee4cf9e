"""Limits how far the nodes of a file expand while they are converted.

A few bytes can ask for a thousand unrolled steps or a constant of gigabytes, many times over.
"""

from collections import Counter
from collections.abc import Hashable

from tilewright.graph.builder import TooLarge
from tilewright.graph.model import Node
from tilewright.graph.tensor import MAX_NODES, MAX_WEIGHT_BYTES

MAX_OPERATIONS = 20 * MAX_NODES
MAX_COMPUTED_BYTES = 2 * MAX_WEIGHT_BYTES  # a weight is often cast or cut, and so made twice


class Expansion:
    """Counts the operations and the constants that the converters of one model have made."""

    def __init__(self) -> None:
        self._operations = self._bytes = 0
        self._conversions = Counter[Hashable]()

    def new_identity(self, outputs: Hashable) -> Hashable:
        """Tells this conversion of the node with these outputs from any other, as in a loop."""
        self._conversions[outputs] += 1
        return outputs, self._conversions[outputs]

    def add(self, node: Node) -> None:
        self._operations += 1
        if node.value is not None and node.value.flags.owndata:  # a view takes no memory
            self._bytes += node.value.nbytes
        self.check()

    def check(self, more_operations: int = 0) -> None:
        """Refuses a model that is over a limit, or would be with so many more operations."""
        if self._operations + more_operations > MAX_OPERATIONS:
            raise TooLarge(f"the model unrolls to over the limit of {MAX_OPERATIONS:,} operations")
        if self._bytes > MAX_COMPUTED_BYTES:
            raise TooLarge(
                f"the constants that the model computes are over the limit of "
                f"{MAX_COMPUTED_BYTES >> 20:,} MiB"
            )
