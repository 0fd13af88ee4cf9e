"""Matches a library's inputs and outputs to those of the model file, as an engine reads it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.comparison.engines import EngineInput, OpenSizes, PeerEngine, Run
from tilewright.graph.signature import LSTM_PREFIX, VARIABLE_PREFIX
from tilewright.graph.tensor import Array
from tilewright.runtime.manifest import StateTie, TensorInfo
from tilewright.runtime.model import Model
from tilewright.runtime.random_inputs import Tensors
from tilewright.runtime.samples import Calls

Names = Sequence[frozenset[str]]  # of each of an engine's inputs, or each of its outputs


class InterfaceMismatch(Exception):
    """The library's inputs or outputs are not the model's. The message is a clause."""


@dataclass(frozen=True)
class Binding:
    """Converts between a library's arrays by name and an engine's arrays by position.

    An engine has a library's state among its inputs and outputs, so this passes it on. Only
    the variables of a TFLite file are kept by the engine itself.
    """

    inputs: tuple[TensorInfo, ...]  # in the engine's order
    outputs: dict[str, int]  # with their positions among the engine's
    ties: Sequence[StateTie]
    resized: tuple[str, ...]  # a clause for each input whose shape the file does not allow
    engine_keeps_state: bool  # so that only a newly prepared engine is in its reset state

    @property
    def shapes(self) -> list[OpenSizes]:
        """The shapes of the inputs, in which an axis that has a range is open."""
        ends = (zip(x.min_shape, x.shape, strict=True) for x in self.inputs)
        return [tuple(high if low == high else None for low, high in own) for own in ends]

    def prepared(self, run: Run, calls: Calls) -> Callable[[], Iterator[Sequence[Array]]]:
        """A function that yields an engine's results for successive calls, from a reset state."""
        names = [x.name for x in self.inputs]
        slots = {names.index(tie.input): self.outputs[tie.output] for tie in self.ties}
        first = calls[0] | self._reset_state(calls[0])
        arguments = [[(first | inputs)[name] for name in names] for inputs in calls]

        def converse() -> Iterator[Sequence[Array]]:
            results = run(arguments[0])
            yield results
            for later in arguments[1:]:
                results = run(
                    [results[slots[at]] if at in slots else x for at, x in enumerate(later)]
                )
                yield results

        return converse

    def results(self, arrays: Sequence[Array], own: Tensors) -> Tensors:
        """Copies of an engine's results, under the names of the library's `own` for that call."""
        results = {name: np.array(arrays[self.outputs[name]]) for name in own}
        for name, y in own.items():
            made = results[name]
            if (made.dtype, made.shape) != (y.dtype, y.shape):
                raise InterfaceMismatch(
                    f"the output {name!r} is {made.dtype.name} {list(made.shape)} in the model, "
                    f"and {y.dtype.name} {list(y.shape)} in the library"
                )
        return results

    def _reset_state(self, inputs: Tensors) -> Tensors:
        state, infos = {}, {x.name: x for x in self.inputs}
        for tie in self.ties:
            shape = list(infos[tie.input].min_shape)
            for axis, name, other_axis in tie.follows:
                shape[axis] = inputs[name].shape[other_axis]
            state[tie.input] = np.zeros(shape, infos[tie.input].dtype)
        return state


def bind(library: Model, engine: PeerEngine) -> Binding:
    every_tie = library._manifest.sizes.ties if library._manifest.sizes else ()
    variables = {
        x.name
        for x in library.state
        if x.name.startswith((VARIABLE_PREFIX, LSTM_PREFIX))
        if not any(x.name in declared.names for declared in engine.inputs)
    }
    ties = [tie for tie in every_tie if tie.input not in variables]
    infos = {x.name: x for x in (*library.inputs, *library.state) if x.name not in variables}
    sources = _positions(list(infos), [x.names for x in engine.inputs], "inputs")
    inputs = tuple(infos[name] for name in sorted(sources, key=sources.__getitem__))
    names = [*(y.name for y in library.outputs), *(tie.output for tie in ties)]
    outputs = _positions(names, engine.outputs, "outputs")
    resized = []
    for own, declared in zip(inputs, engine.inputs, strict=True):
        clause = (
            f"the input {own.name!r} is {_described(declared)} in the model, "
            f"and {own.dtype} {own.shape_text.replace(',', ', ')} in the library"
        )
        if own.dtype != declared.dtype or len(declared.shape) not in (0, len(own.shape)):
            raise InterfaceMismatch(clause)
        ends = zip(declared.shape, own.min_shape, own.shape, strict=False)
        if any(fixed is not None and not low == fixed == high for fixed, low, high in ends):
            resized.append(clause)
    return Binding(inputs, outputs, ties, tuple(resized), bool(variables))


def _positions(tensors: Sequence[str], names: Names, role: str) -> dict[str, int]:
    """Where each of a library's inputs, or each of its outputs, is among an engine's."""
    found = {
        tensor: position
        for own_position, tensor in enumerate(tensors)
        if (position := _position(tensor, own_position, names)) is not None
    }
    # ONNX may list one output twice, and a library then has it once.
    key = names.__getitem__ if role == "outputs" else int
    if len(found) < len(tensors) or {*map(key, found.values())} != {*map(key, range(len(names)))}:
        theirs = ", ".join(repr(min(own, default="")) for own in names)
        ours = ", ".join(map(repr, tensors))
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
