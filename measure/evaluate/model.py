"""Runs a whole model inside a worker, to time kernels among the neighbours that they will have."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.jit import LaunchList, LoadedKernel
from tilewright.codegen.link.program import Call, Place, Program, stage_jumps
from tilewright.graph.sizes import value_of
from tilewright.graph.tensor import Array, TensorType
from tilewright.measure.evaluate.cpu import CpuEvaluator
from tilewright.measure.timing.pages import allocate
from tilewright.measure.timing.race import Contender, longest_race
from tilewright.runtime.dtypes import is_float
from tilewright.runtime.random_inputs import sample_array

FEWEST_ROUNDS, MOST_ROUNDS = 3, 200
USUAL = 0.25  # the quantile of a call's times, since a disturbance only ever adds to them


@dataclass(frozen=True)
class TimingProgram:
    """A program without its weights, whose values make no difference to the time."""

    calls: Sequence[Call]
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    arena_bytes: int
    weight_bytes: int
    tables: Mapping[int, Array]  # the other constants, by offset: they may decide addresses
    filled: Mapping[int, int] = field(default_factory=dict)  # inputs that hold one value throughout
    updated: Mapping[int, int] = field(default_factory=dict)  # for an output, the input it lies in

    @staticmethod
    def of(program: Program, lengths: Mapping[str, int] | None = None) -> "TimingProgram":
        """The program for timing. One whose sizes vary runs at these lengths of its symbols."""
        tables, offset = {}, 0
        for array in program.weights:
            # A stride of zero marks the stand-ins for weights that `without_weights` makes.
            if array.dtype != np.float32 and array.strides != (0,):
                tables[offset] = np.ascontiguousarray(array)
            offset += aligned(array.nbytes)
        inputs, outputs = list(program.inputs.values()), list(program.outputs.values())
        # The data is not real, so it must decide no jump: both branches run, and such loops once.
        calls = [
            replace(x, jump=x.jump if x.jump and x.jump.is_counted else None) for x in program.calls
        ]
        timing = TimingProgram(calls, inputs, outputs, program.arena_bytes, offset, tables)
        if program.signature is None:
            return timing
        # Ones are valid as indices, and as a mask they let no kernel skip what a real call needs.
        values = {name: 1 for name, x in program.inputs.items() if not is_float(x.dtype)}
        values |= {name: value_of(size, lengths or {}) for name, size in program.sizes.items()}
        input_at, output_at = list(program.inputs).index, list(program.outputs).index
        state = program.signature.state
        return replace(
            timing,
            filled={input_at(name): value for name, value in values.items()},
            updated={output_at(state[name]): input_at(name) for name in program.in_place},
        )


@dataclass(frozen=True)
class LoadedProgram:
    """A variant that is ready to run. The variants of a model all use the same memory."""

    run: Contender
    call_times: Callable[[], Array]  # from another run


def profile(variants: Sequence[LoadedProgram], seconds: float, most: float) -> list[Array]:
    """Each variant's usual time for each call, from rounds in which they take turns.

    Of `seconds`, it leaves enough for two races at the pace that the machine has now.
    """

    def warm_times(variant: LoadedProgram) -> Array:
        variant.run()  # brings its code and data into the caches
        return variant.call_times()

    end, needed = time.monotonic() + seconds, 0.0
    rounds: deque[list[Array]] = deque(maxlen=MOST_ROUNDS)
    while len(rounds) < FEWEST_ROUNDS or (len(rounds) < most and time.monotonic() + needed < end):
        start = time.monotonic()
        rounds.append(list(map(warm_times, variants)))
        spent = time.monotonic() - start
        needed = spent + 2 * longest_race(spent / (2 * len(variants)))
    return [np.quantile(own, USUAL, axis=0) for own in zip(*rounds, strict=True)]


class TimingBuffers:
    """The inputs and outputs that the versions of a model share, each made on first use.

    Versions with other graphs may hold other sizes, so an input's position alone does not tell it.
    """

    def __init__(self) -> None:
        self._arrays: dict[object, Array] = {}
        self._rng = np.random.default_rng(0)

    def at(self, place: Place, program: TimingProgram) -> Array:
        is_input, index = place.space == "input", place.index
        if not is_input and index in program.updated:
            is_input, index = True, program.updated[index]
        tensor = (program.inputs if is_input else program.outputs)[index]
        value = program.filled.get(index) if is_input else 0
        key = (is_input, index, tensor, value)
        if key not in self._arrays:
            if value is None:
                self._arrays[key] = sample_array(tensor.shape, tensor.dtype, self._rng)
            else:
                self._arrays[key] = np.full(tensor.shape, value, tensor.dtype)
        return self._arrays[key]


@contextmanager
def on_cpu(
    evaluator: CpuEvaluator, variants: Sequence[TimingProgram]
) -> Iterator[list[LoadedProgram]]:
    codes = {call.code.hash: call.code for variant in variants for call in variant.calls}
    arena = aligned(max(variant.arena_bytes for variant in variants))
    shared = aligned(max(code.shared_bytes for code in codes.values()))
    local = aligned(max(code.local_bytes for code in codes.values()))
    memory = allocate(arena + shared + evaluator.target.threads * local)
    base = memory.ctypes.data
    weights = evaluator.rotating_weights.start(max(variant.weight_bytes for variant in variants))
    buffers = TimingBuffers()

    def address(place: Place, variant: TimingProgram) -> int:
        if place.space in ("input", "output"):
            return int(buffers.at(place, variant).ctypes.data + place.offset)
        if place.space == "weights" and place.offset in variant.tables:
            return int(variant.tables[place.offset].ctypes.data)
        return place.offset + (base if place.space == "arena" else weights)

    def loaded_program(variant: TimingProgram) -> LoadedProgram:
        calls = [
            (loaded[c.code.hash], [address(p, variant) for p in c.arguments]) for c in variant.calls
        ]
        scratch = (base + arena, base + arena + shared, local)
        launches = LaunchList(calls, scratch, stage_jumps(variant.calls))
        starts = np.cumsum([0, *(len(call.code.launches) for call in variant.calls[:-1])])
        return LoadedProgram(
            lambda: evaluator.harness.run(launches),
            lambda: np.add.reduceat(evaluator.harness.profile(launches), starts),
        )

    with ExitStack() as stack:
        loaded = {
            key: stack.enter_context(closing(LoadedKernel(code, evaluator.target)))
            for key, code in codes.items()
        }
        stack.callback(evaluator.harness.rest)
        yield [loaded_program(variant) for variant in variants]
