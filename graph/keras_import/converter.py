"""How one kind of Keras layer is declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.graph.importing import keywords
from tilewright.graph.model import Node
from tilewright.graph.spelling import Speller

Settings = Mapping[str, Any]
Results = Node | Sequence[Node]


@dataclass(frozen=True)
class LayerScope(Speller):
    """A builder that holds what belongs to one layer."""

    version: int = 3  # of the Keras that wrote the file
    weights: Sequence[Node] = ()
    inner: Sequence[Callable[..., list[Node]]] = ()  # calls the layers that it wraps


def counted(always: int, *switches: str) -> Callable[[Settings], int]:
    """So many weights, and one more for each of these settings that is on."""
    return lambda settings: always + sum(bool(settings.get(name, True)) for name in switches)


NO_WEIGHTS = counted(0)


@dataclass(frozen=True)
class Kind:
    """`convert(scope, *arguments, **settings)` builds the layer's result, or a list of them.

    Its keyword-only parameters are the settings and the arguments of a call that it understands.
    Any other that is switched on is refused, unless it is `ignored` or concerns only training.
    """

    convert: Callable[..., Results]
    trained: Callable[[Settings], int] = NO_WEIGHTS  # how many trainable weights it has
    fixed: Callable[[Settings], int] = NO_WEIGHTS  # and how many more, which come after those
    parts: tuple[str, ...] = ("",)  # where a `.keras` file keeps them
    ignored: tuple[str, ...] | None = ()  # None stands for all
    images: bool = False  # it is written channels-last, whatever its data_format
    activated: bool = False  # its activation comes after it
    moves: bool = False  # it takes any type. The others get floats
    limits: str = ""  # for the manual

    @property
    def settings(self) -> set[str]:
        return keywords(self.convert)
