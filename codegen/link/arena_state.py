"""Moves the state of a microcontroller's program from its inputs and outputs into its arena.

The arena then has the state first, then the spares, and then all that it had before. A next state
is written to a spare, and copied after a run that succeeds, unless it can go straight to its place.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.program import Call, Place, Program

CONTEXT_BYTES = 8  # at the start of the caller's arena, before the places of a program
Tensor = tuple[str, int]  # the space and the index of an input or an output


@dataclass(frozen=True)
class ArenaState:
    """A program whose inputs and outputs are only the caller's, and the sizes of its state."""

    program: Program
    state_bytes: int = 0
    spare_bytes: int = 0  # they hold the next value of as many bytes at the start of the state

    @staticmethod
    def of(program: Program) -> "ArenaState":
        ties = program.signature.state if program.signature else {}
        if not ties:
            return ArenaState(program)
        sizes = {
            name: aligned(program.inputs[name].nbytes, program.target.granule) for name in ties
        }
        spared = [name for name in ties if not _can_overwrite(program, name, ties[name])]
        state_bytes, spare_bytes = sum(sizes.values()), sum(sizes[name] for name in spared)
        inputs = {name: x for name, x in program.inputs.items() if name not in ties}
        outputs = {name: y for name, y in program.outputs.items() if name not in ties.values()}

        starts: dict[Tensor, Place] = {("arena", 0): Place("arena", state_bytes + spare_bytes)}
        starts |= {_input(program, x): Place("input", index=at) for at, x in enumerate(inputs)}
        starts |= {_output(program, y): Place("output", index=at) for at, y in enumerate(outputs)}
        offset = 0
        for name in dict.fromkeys([*spared, *ties]):
            starts[_input(program, name)] = Place("arena", offset)
            following = offset + state_bytes * (name in spared)
            starts[_output(program, ties[name])] = Place("arena", following)
            offset += sizes[name]

        moved = replace(
            program,
            inputs=inputs,
            outputs=outputs,
            calls=[
                replace(call, arguments=tuple(_moved(x, starts) for x in call.arguments))
                for call in program.calls
            ],
            arena_bytes=state_bytes + spare_bytes + program.arena_bytes,
            fault=program.fault and _moved(program.fault, starts),
            signature=None,
        )
        return ArenaState(moved, state_bytes, spare_bytes)

    @property
    def kept_bytes(self) -> int:
        """The start of the caller's arena that must last from one call to the next."""
        return CONTEXT_BYTES + self.state_bytes


def _input(program: Program, name: str) -> Tensor:
    return "input", list(program.inputs).index(name)


def _output(program: Program, name: str) -> Tensor:
    return "output", list(program.outputs).index(name)


def _moved(place: Place, starts: Mapping[Tensor, Place]) -> Place:
    if place.space == "weights":
        return place
    start = starts[place.space, place.index]
    return replace(start, offset=start.offset + place.offset)


def _can_overwrite(program: Program, state: str, output: str) -> bool:
    """Whether nothing needs a state once its next value is begun: no kernel, and no failure."""
    if program.fault:
        return False
    calls, old, new = program.calls, _input(program, state), _output(program, output)
    first = next((at for at, call in enumerate(calls) if _touches(call, new)), len(calls))
    repeated = min((call.jump.target for call in calls[first:] if call.jump), default=first)
    return not any(_touches(call, old) for call in calls[min(first, repeated) :])


def _touches(call: Call, tensor: Tensor) -> bool:
    return any((place.space, place.index) == tensor for place in call.arguments)
