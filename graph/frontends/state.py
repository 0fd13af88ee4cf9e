"""Reads `--state`, which ties outputs to the inputs of the next call."""

import re
from collections.abc import Collection, Mapping, Sequence

from tilewright.errors import InputError, suggestion
from tilewright.graph.frontends.common.input_shapes import StateTies, show
from tilewright.graph.frontends.ranges.interface import PaddedModel
from tilewright.graph.signature import LSTM_PREFIX, VARIABLE_PREFIX
from tilewright.graph.sizes import Size, depends_on_data
from tilewright.graph.tensor import Shape

EXAMPLE = '--state "past.*=present.*"'
LSTM_STATE = "lstm"  # in place of a pair, it keeps the state of TFLite's LSTM operator


def parse_state(given: StateTies) -> list[tuple[str, str]]:
    """The pairs of an input's pattern and an output's."""
    if isinstance(given, Mapping):
        pairs: list[Sequence[object]] = list(given.items())
    elif isinstance(given, str | Sequence | None):
        texts = [text for text in _entries(given) if text != LSTM_STATE]
        pairs = [text.split("=") if isinstance(text, str) else [text] for text in texts]
    else:
        pairs = [[given]]
    for pair in pairs:
        if len(pair) != 2 or not all(isinstance(name, str) and name.strip() for name in pair):
            raise InputError(
                f"Cannot read {'='.join(map(str, pair))!r} as state. Write one input and one "
                f"output, as in {EXAMPLE}, and repeat the flag for more."
            )
        if str(pair[0]).count("*") != str(pair[1]).count("*"):
            raise InputError(
                f"The state {pair[0]}={pair[1]} needs as many * on both sides, as in {EXAMPLE}."
            )
    return [(str(first).strip(), str(second).strip()) for first, second in pairs]


def keeps_lstm_state(given: StateTies) -> bool:
    return not isinstance(given, Mapping) and LSTM_STATE in _entries(given)


def _entries(given: str | Sequence[str] | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or []


def tied_outputs(pairs: Sequence[tuple[str, str]], inputs: Collection[str]) -> dict[str, str]:
    """The output that each of the matching inputs is tied to, in the order of the inputs."""
    tied: dict[str, str] = {}
    for name in inputs:
        for pattern, output in pairs:
            if not (found := re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), name)):
                continue
            pieces = zip(output.split("*"), (*found.groups(), ""), strict=True)
            output = "".join(text + matched for text, matched in pieces)
            if tied.setdefault(name, output) != output:
                raise InputError(
                    f"--state ties the input {name!r} to both {tied[name]!r} and {output!r}. "
                    "Keep one."
                )
    return tied


def check_patterns(pairs: Sequence[tuple[str, str]], inputs: Collection[str]) -> None:
    for pattern, output in pairs:
        if not tied_outputs([(pattern, output)], inputs):
            raise InputError(
                f"No input matches {pattern!r}.{suggestion(pattern, inputs)} In --state the input "
                f"comes first, as in {EXAMPLE}."
            )


def state_capacities(model: PaddedModel) -> dict[str, Shape]:
    """The padded shape of each state, which holds both its input and its output.

    Raises InputError if an output cannot be the next value of its input.
    """
    graph, signature, capacities = model.graph, model.signature, {}
    outputs = list(signature.state.values())
    for name, output in signature.state.items():
        if output not in graph.outputs:
            raise InputError(
                f"--state ties the input {name!r} to {output!r}, which is no output."
                f"{suggestion(output, graph.outputs)} Check the names."
            )
        if outputs.count(output) > 1:
            raise InputError(f"--state ties several inputs to the output {output!r}. Keep one.")
        x, y = graph.inputs[name], graph.outputs[output]
        before, after = signature.inputs[name], signature.outputs[output]
        if depends_on_data(*after):
            raise InputError(
                f"The shape of the output {output!r} depends on the data, so it cannot be state. "
                f"Leave it out of --state, and pass it to the input {name!r} yourself."
            )
        pairs = zip(before, after, strict=False)
        fits = all(isinstance(old, Size) or old == new for old, new in pairs)
        if name.startswith((VARIABLE_PREFIX, LSTM_PREFIX)) and not fits:
            raise InputError(
                f"The model keeps {name!r} from call to call as {show(before)}, and these input "
                f"shapes make it {show(after)}. Keep the file's sizes, or export it with others."
            )
        if (x.dtype, x.rank) != (y.dtype, y.rank) or not fits:
            raise InputError(
                f"The output {output!r} is {y.dtype}{show(after)}, so it cannot be the next value "
                f"of the input {name!r}, which is {x.dtype}{show(before)}. If the state grows, "
                'give that axis a range in --input-shapes, such as "0..511".'
            )
        capacities[name] = tuple(map(max, x.shape, y.shape))
    return capacities
