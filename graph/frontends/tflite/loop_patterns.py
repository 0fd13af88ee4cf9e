"""Recognises what TensorFlow's converter writes into the body of a loop over steps.

Such a body counts the steps, gathers a row of each input sequence, and replaces a row of each
output sequence. That last is a DYNAMIC_UPDATE_SLICE, or joins the rows before it, the new one and
those behind it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.graph.frontends.tflite.file import ABSENT, OperatorCall, Subgraph

UPDATE_ROW = "a CONCATENATION that replaces a row"  # stands in a subgraph like an operator's name


@dataclass(frozen=True)
class RowUpdate:
    """The tensors of a call that replaces one row along the first axis."""

    sequence: int
    row: int
    index: int


@dataclass(frozen=True)
class BodyPatterns:
    """Questions about the calls of a subgraph. Tensors are given by their positions in it."""

    body: Subgraph

    def with_row_updates(self) -> Subgraph:
        """The subgraph with one call for each join of run-time slices that replaces a row."""

        def rewritten(call: OperatorCall) -> OperatorCall:
            if call.operator != "CONCATENATION" or not (found := self._joined_update(call)):
                return call
            return OperatorCall(
                UPDATE_ROW, (found.sequence, found.row, found.index), call.outputs, {}
            )

        return replace(self.body, calls=tuple(map(rewritten, self.body.calls)))

    def increment(self, result: int, operand: int) -> int | None:
        """The constant integer that one tensor is above another, if an ADD shows that."""
        add = self.producer(self.unreshaped(result), "ADD")
        if add and len(add.inputs) == 2 and not add.options["fused_activation_function"]:
            for x, other in (add.inputs, add.inputs[::-1]):
                if self.unreshaped(x) == operand and len(step := self._integers(other)) == 1:
                    return step[0]
        return None

    def row_update(self, result: int) -> RowUpdate | None:
        """What a tensor is made of, if it is another with one new row."""
        if call := self.producer(result, UPDATE_ROW):
            return RowUpdate(*call.inputs)
        if call := self.producer(result, "DYNAMIC_UPDATE_SLICE"):
            sequence, row, start = call.inputs
            whole, part = (self.body.tensors[at].shape for at in (sequence, row))
            if part == (1, *whole[1:]) and (index := self._first_of(start, 0)) is not None:
                return RowUpdate(sequence, row, index)
        return None

    def gathered_row(self, result: int) -> tuple[int, int] | None:
        """The sequence and the index, if a tensor is gathered along the first axis."""
        call = self.producer(result, "GATHER")
        if not call or any(call.options.values()):
            return None
        sequence, index = call.inputs
        return sequence, index

    def producer(self, at: int, *operators: str) -> OperatorCall | None:
        call = self._producers.get(at)
        return call if call and call.operator in operators else None

    def unreshaped(self, at: int) -> int:
        while call := self.producer(at, "RESHAPE", "EXPAND_DIMS"):
            at = call.inputs[0]
        return at

    @cached_property
    def _producers(self) -> dict[int, OperatorCall]:
        """The call that makes each tensor, from tensors that are made before it."""
        found: dict[int, OperatorCall] = {}
        read = set(self.body.inputs)
        for call in self.body.calls:
            read.update(call.inputs)
            found |= {at: call for at in call.outputs if at not in read}
        return found

    def _joined_update(self, call: OperatorCall) -> RowUpdate | None:
        if len(call.inputs) != 3 or any(call.options.values()):
            return None
        before, after = (self.producer(at, "SLICE") for at in call.inputs[::2])
        if not (before and after and len(before.inputs) == len(after.inputs) == 3):
            return None
        (sequence, origin, size), (same, start, rest) = before.inputs, after.inputs
        index, following = self._first_of(size, -1), self._first_of(start, 0)
        if index is None or following is None or self.increment(following, index) != 1:
            return None
        is_whole = {*self._integers(origin)} == {0} and {*self._integers(rest)} == {-1}
        return RowUpdate(sequence, call.inputs[1], index) if sequence == same and is_whole else None

    def _first_of(self, numbers: int, others: int) -> int | None:
        """The tensor that a list starts with, if its other entries are the constant `others`."""
        call = self.producer(numbers, "CONCATENATION", "PACK")
        first, *rest = call.inputs if call else (numbers,)
        if any({*self._integers(at)} != {others} for at in rest):
            return None
        return self.unreshaped(first)

    def _integers(self, at: int) -> list[int]:
        """The numbers of a constant of plain integers, and none for any other tensor."""
        value = None if at == ABSENT or at in self.body.inputs else self.body.tensors[at].value
        is_plain = value is not None and value.dtype.name in ("int32", "int64")
        return value.ravel().tolist() if value is not None and is_plain else []
