"""Matches a library's inputs and outputs to those of the model file, as an engine reads it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.comparison.engines import EngineInput, PeerEngine
from tilewright.graph.tensor import Array, Shape
from tilewright.runtime.manifest import TensorInfo
from tilewright.runtime.model import Model
from tilewright.runtime.random_inputs import Tensors

Names = Sequence[frozenset[str]]  # of each of an engine's inputs, or each of its outputs


class InterfaceMismatch(Exception):
    """The library's inputs or outputs are not the model's. The message is a clause."""


@dataclass(frozen=True)
class Binding:
    """Converts between a library's arrays by name and an engine's arrays by position."""

    inputs: tuple[TensorInfo, ...]  # in the engine's order
    outputs: dict[TensorInfo, int]  # with their positions among the engine's
    resized: tuple[str, ...]  # a clause for each input whose shape the file does not allow

    @property
    def shapes(self) -> list[Shape]:
        return [x.shape for x in self.inputs]

    def arguments(self, inputs: Tensors) -> list[Array]:
        return [inputs[x.name] for x in self.inputs]

    def results(self, arrays: Sequence[Array]) -> Tensors:
        """Copies of an engine's results, under the library's names."""
        results = {y.name: np.array(arrays[position]) for y, position in self.outputs.items()}
        for y in self.outputs:
            made = results[y.name]
            if (made.dtype.name, made.shape) != (y.dtype, y.shape):
                raise InterfaceMismatch(
                    f"the output {y.name!r} is {made.dtype.name} {list(made.shape)} in the model, "
                    f"and {y.dtype} {list(y.shape)} in the library"
                )
        return results


def bind(library: Model, engine: PeerEngine) -> Binding:
    sources = _positions(library.inputs, [x.names for x in engine.inputs], "inputs")
    inputs = tuple(sorted(sources, key=sources.__getitem__))
    outputs = _positions(library.outputs, engine.outputs, "outputs")
    resized = []
    for own, declared in zip(inputs, engine.inputs, strict=True):
        clause = (
            f"the input {own.name!r} is {_described(declared)} in the model, "
            f"and {own.dtype} {list(own.shape)} in the library"
        )
        if own.dtype != declared.dtype or len(declared.shape) not in (0, len(own.shape)):
            raise InterfaceMismatch(clause)
        if any(fixed not in (None, n) for fixed, n in zip(declared.shape, own.shape, strict=False)):
            resized.append(clause)
    return Binding(inputs, outputs, tuple(resized))


def _positions(tensors: Sequence[TensorInfo], names: Names, role: str) -> dict[TensorInfo, int]:
    """Where each of a library's inputs, or each of its outputs, is among an engine's."""
    found = {
        tensor: position
        for own_position, tensor in enumerate(tensors)
        if (position := _position(tensor.name, own_position, names)) is not None
    }
    # ONNX may list one output twice, and a library then has it once.
    key = names.__getitem__ if role == "outputs" else int
    if len(found) < len(tensors) or {*map(key, found.values())} != {*map(key, range(len(names)))}:
        theirs = ", ".join(repr(min(own, default="")) for own in names)
        ours = ", ".join(repr(tensor.name) for tensor in tensors)
        raise InterfaceMismatch(
            f"the {role} are {theirs or 'none'} in the model, and {ours or 'none'} in the library"
        )
    return found


def _position(name: str, own_position: int, names: Names) -> int | None:
    """The first position of a name, or else `own_position` if the name stands for a repeat.

    TFLite lets tensors share a name. A library keeps their order, and calls them x, x_1, x_2.
    """
    for position, own in enumerate(names):
        if name in own:
            return position
    stem = re.sub(r"_\d+$", "", name)
    repeats = [position for position, own in enumerate(names) if stem in own][1:]
    return own_position if own_position in repeats else None


def _described(x: EngineInput) -> str:
    return f"{x.dtype} [{', '.join('?' if size is None else str(size) for size in x.shape)}]"
