"""Converts the calls of one subgraph, in the order of the file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import Diagnostics, well_formed
from tilewright.graph.frontends.onnx.expansion import Expansion
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite import spectra
from tilewright.graph.frontends.tflite.calls import convert_call, declared
from tilewright.graph.frontends.tflite.catalogue import OPERATORS
from tilewright.graph.frontends.tflite.file import (
    ABSENT,
    OperatorCall,
    Subgraph,
    Tensor,
    TfliteFile,
)
from tilewright.graph.frontends.tflite.loop_patterns import UPDATE_ROW
from tilewright.graph.frontends.tflite.quantisation import Quantisation, Value, from_stored
from tilewright.graph.model import Node
from tilewright.graph.tensor import DTYPES, Unsupported, require

PURE_OPERATORS = {*OPERATORS, UPDATE_ROW}


@dataclass(frozen=True)
class Handle:
    """The value of a tensor of the type `resource`: the name of a variable."""

    variable: str


@dataclass(frozen=True)
class StatefulOperator:
    """An operator that changes variables or runs subgraphs, and so is converted with the walk."""

    convert: Callable[["SubgraphWalk", OperatorCall], Sequence[Value | Handle]]
    limits: str = ""  # for the manual


class OperandRefused(Exception):
    """A value comes from something unsupported, which the diagnostics already have."""


@dataclass(frozen=True)
class ImportContext:
    """What the walks of all subgraphs share."""

    file: TfliteFile
    operators: Mapping[str, StatefulOperator]
    diagnostics: Diagnostics
    expansion: Expansion = field(default_factory=Expansion)


@dataclass(frozen=True)
class SubgraphWalk:
    """One run of a subgraph: the values of its tensors and of the model's variables so far."""

    context: ImportContext
    subgraph: Subgraph
    variables: dict[str, Value]
    values: dict[int, Value | Handle | None] = field(default_factory=dict)  # None if refused
    in_loop: bool = False

    def entered(
        self, subgraph: Subgraph, arguments: Sequence[Value | Handle], variables: dict[str, Value]
    ) -> "SubgraphWalk":
        """The walk of a subgraph that one of this one's calls runs."""
        counts = len(arguments), len(subgraph.inputs)
        require(counts[0] == counts[1], "it passes {} values to a subgraph of {}".format(*counts))
        inner = replace(self, subgraph=subgraph, variables=variables, values={})
        for at, x in zip(subgraph.inputs, arguments, strict=True):
            tensor = subgraph.tensors[at]
            g = self.builder(tensor.name)
            inner.values[at] = x if isinstance(x, Handle) else declared(g, x, tensor)
        return inner

    def run(self) -> None:
        for position, call in self.needed_calls():
            name = self.name_of(call, f"operator {position}")
            made: Sequence[Value | Handle | None] = [None] * len(call.outputs)
            if call.operator not in OPERATORS and call.operator not in self.context.operators:
                self.context.diagnostics.refuse(f"the operator {call.operator}", name)
            else:
                converting = self.context.diagnostics.converting(call.operator, name)
                with converting, well_formed(), suppress(OperandRefused):
                    made = self._converted(call)
            self.values.update(zip(call.outputs, made, strict=True))

    def name_of(self, call: OperatorCall, default: str = "") -> str:
        return self.subgraph.tensors[call.outputs[0]].name if call.outputs else default

    def builder(self, name: str) -> OnnxOpBuilder:
        return OnnxOpBuilder(name, expansion=self.context.expansion)

    def value(self, at: int) -> Value | Handle:
        if at not in self.values:
            tensor = self.subgraph.tensors[at]
            self.values[at] = taken_in(constant_of(tensor), tensor)
        if (value := self.values[at]) is None:
            raise OperandRefused
        return value

    def data(self, at: int) -> Value:
        """The value of a tensor that holds real numbers."""
        if isinstance(value := self.value(at), Handle):
            raise Unsupported("resource data")
        if self.subgraph.tensors[at].dtype == spectra.COMPLEX:
            raise Unsupported(f"{spectra.COMPLEX} data")
        return value

    def _converted(self, call: OperatorCall) -> Sequence[Value | Handle]:
        if stateful := self.context.operators.get(call.operator):
            made = stateful.convert(self, call)
            counts = len(made), len(call.outputs)
            require(counts[0] == counts[1], "it gives {} results, not {}".format(*counts))
            return made
        self._read_all(call.inputs)
        if spectra.is_on_spectra(call, tensors := self.subgraph.tensors):
            values = [self.value(at) for at in call.inputs if at != ABSENT]
            return [spectra.convert(self.builder(self.name_of(call)), call, values, tensors)]
        operands = [None if at == ABSENT else self.data(at) for at in call.inputs]
        results = [tensors[at] for at in call.outputs]
        return convert_call(call, operands, results, self.context.expansion)

    def _read_all(self, tensors: Iterable[int]) -> None:
        """Reads constants, so that an unsupported one is listed even behind a refused operand."""
        for at in tensors:
            with suppress(OperandRefused):
                if at != ABSENT:
                    self.value(at)

    def needed_calls(self) -> list[tuple[int, OperatorCall]]:
        """The calls that give the outputs from the values so far, with their positions.

        A call of a stateful or unknown operator may have other effects, so it is always kept.
        """
        calls, read = [], set(self.subgraph.outputs)
        given = self.values.keys() - self.subgraph.inputs
        for position, call in reversed(list(enumerate(self.subgraph.calls))):
            is_read = any(at in read and at not in given for at in call.outputs)
            if is_read or call.operator not in PURE_OPERATORS:
                calls.append((position, call))
                read.update(call.inputs)
        return calls[::-1]


def constant_of(tensor: Tensor) -> Node:
    """The value that a tensor has before any call, in the type that the file stores."""
    g = Builder(tensor.name)
    if tensor.unsupported or tensor.dtype not in DTYPES:
        raise Unsupported(tensor.unsupported or f"{tensor.dtype} data")
    if tensor.is_state:
        # LiteRT starts a variable at zero bytes, or at its zero point if that is signed.
        start = tensor.zero.item() if tensor.zero is not None and tensor.dtype == "int8" else 0
        return g.expand(g.number(start, tensor.dtype), tensor.shape)
    require(tensor.value is not None, f"it reads {tensor.name!r} before anything makes it")
    return g.constant(np.array(tensor.value))


def taken_in(x: Node, tensor: Tensor) -> Value:
    """A tensor's value, from a node of the type that the file stores."""
    return from_stored(Builder(tensor.name), x, Quantisation.of(tensor))
