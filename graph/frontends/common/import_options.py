"""What the user says about a model beyond its shapes: where to cut it, and what bounds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

DEFAULT_LOOP_LIMIT = 100_000


@dataclass(frozen=True)
class ImportOptions:
    """The options that change which graph a file is imported as."""

    start_at: tuple[str, ...] = ()  # tensors that become inputs
    stop_at: tuple[str, ...] = ()  # tensors that become the outputs
    # The most that a size which depends on the data may be, by a pattern for its node's name.
    size_bounds: Mapping[str, int] = field(default_factory=dict)
    loop_limit: int = DEFAULT_LOOP_LIMIT  # of the iterations of a loop that has no fixed count
