"""How one kind of Keras layer is declared."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.graph.frontends.common.diagnostics import keywords
from tilewright.graph.frontends.keras.dialect import Dialect, Version
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.model import Node

Settings = Mapping[str, Any]
Results = Node | Sequence[Node]


@dataclass(frozen=True, kw_only=True)
class LayerScope(OnnxOpBuilder):
    """A builder that holds what belongs to one layer.

    All floats are computed in float32. A result that has another float type in Keras gets a cast
    to it, which later layers skip, so that it is rounded only where the model gives it out.
    """

    dialect: Dialect
    uncast: dict[Node, Node]  # the float32 value behind each such cast, for all layers
    weights: Sequence[Node] = ()
    inner: Sequence[Callable[..., list[Node]]] = ()  # calls the layers that it wraps

    def as_declared(self, x: Node, dtype: str) -> Node:
        """Casts a float32 result to the float type it has in Keras. Others are unchanged."""
        if x.dtype != "float32" or dtype not in ("float16", "float64"):
            return x
        self.uncast[declared := self.cast(x, dtype)] = x
        return declared

    def as_computed(self, x: Node) -> Node:
        """An operand in the type that it is computed in, which undoes `as_declared`."""
        return self.uncast.get(x) or (self.cast(x, "float32") if x.dtype == "float16" else x)


def counted(least: int, *switches: str) -> Callable[[Settings], int]:
    """Returns a function that counts a layer's weights from its settings.

    The count is `least`, plus one for each of the `switches` that is on or absent.
    """
    return lambda settings: least + sum(bool(settings.get(name, True)) for name in switches)


NO_WEIGHTS = counted(0)


def always(*_: object) -> bool:
    return True


def never(*_: object) -> bool:
    return False


@dataclass(frozen=True)
class Kind:
    """The converter of one kind of Keras layer, and the rules for its settings and weights.

    `convert(scope, *arguments, **settings)` builds the layer's result, or a list of them.

    Its keyword-only parameters are the settings and the arguments of a call that it understands.
    Any other is refused, unless it is `ignored` or is a feature of Keras that is switched off.
    """

    convert: Callable[..., Results]
    trained: Callable[[Settings], int] = NO_WEIGHTS  # how many trainable weights it has
    fixed: Callable[[Settings], int] = NO_WEIGHTS  # and how many more, which come after those
    parts: tuple[str, ...] = ("",)  # where a `.keras` file keeps them
    ignored: tuple[str, ...] | None = ()  # None stands for all
    always_saved: tuple[str, ...] = ()  # settings that Keras writes, though `convert` needs none
    images: bool = False  # it is written channels-last, whatever its data_format
    activated: bool = False  # its activation comes after it
    any_type: bool = False  # it takes integers and booleans as they are. The others get floats
    casts: Callable[[Version], bool] = never  # it casts even integers to its policy's type
    # Whether `convert` decides the float type of the result, in place of the policy.
    own_dtype: Callable[[Version, Settings], bool] = never
    limits: str = ""  # for the manual

    @property
    def settings(self) -> set[str]:
        return keywords(self.convert)

    @property
    def required(self) -> set[str]:
        """The settings that every Keras saves for this layer."""
        parameters = inspect.signature(self.convert).parameters
        needed = {
            name for name in self.settings if parameters[name].default is inspect.Parameter.empty
        }
        return {*needed, *self.always_saved}
