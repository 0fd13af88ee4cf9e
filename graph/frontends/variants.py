"""Imports a model for ranges of sizes, as a few padded graphs from the narrowest to the widest.

The widest takes every size. The others let small inputs have kernels of their own, such as those
for one row, and bound the cost of any kernel that cannot skip its padding.
"""

import bisect
import itertools
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright.errors import InputError
from tilewright.graph.builder import Builder, TooLarge
from tilewright.graph.frontends.batch.change import graph_for
from tilewright.graph.frontends.formats import ModelFile
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.generalise import Trace, generalised
from tilewright.graph.frontends.ranges.interface import PaddedModel, RangedInputs
from tilewright.graph.frontends.ranges.size_table import SizeTable
from tilewright.graph.frontends.ranges.tensor import NeedsPadding, PaddedTensor, capacity_of
from tilewright.graph.frontends.state import state_capacities
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.layers import Convolution, Pool
from tilewright.graph.signature import Signature
from tilewright.graph.sizes import Lengths, Size, Symbol, symbols_of
from tilewright.graph.tensor import ShapeError, TensorType

ROW_LIMITS = (1, 8, 32, 256, 2048)  # of variants, where only the rows of dense layers vary
WINDOW_LEVELS = 5  # of variants, where convolutions vary. Each has twice the pixels of the last.
LINE_SHARES = (1 / 16, 1 / 4, 1)  # the same for 1-D convolutions, which skip nearly all padding
MOST_LISTED = 16  # combinations of sizes that each get a variant, if they cannot be padded


def variants_of(file: ModelFile, inputs: RangedInputs) -> list[PaddedModel]:
    """The variants that together take all the sizes of one set of input shapes."""
    try:
        inputs, widest = _widest(file, inputs)
    except TooLarge:
        raise
    except ShapeError:
        if listed := _listed(file, inputs):
            return listed
        raise
    narrower = []
    for highs in _narrower_ranges(inputs, widest):
        with suppress(ShapeError, InputError):  # such as an empty slice; the widest takes those
            narrowed = {s: replace(s, high=high) for s, high in highs.items()}
            narrower.append(_imported(file, inputs.with_symbols(narrowed)))
    return [*narrower, widest]


def range_with_later_start(file: ModelFile, inputs: RangedInputs) -> Symbol | None:
    """An axis of refused inputs with the least start that works, if its range starts too low.

    That start follows from all the windows and strides of a stack, and a refusal shows only one.
    """

    def works(symbol: Symbol, start: int) -> bool:
        try:
            _widest(file, inputs.with_symbols({symbol: replace(symbol, low=start)}))
        except (ShapeError, InputError):
            return False
        return True

    for symbol in inputs.symbols:
        # Nearer to the end, so few sizes are left that a model may take them by chance.
        starts = range(symbol.low + 1, (symbol.low + 3 * symbol.high) // 4 + 1)
        if symbol in inputs.state_symbols or not starts or not works(symbol, starts[-1]):
            continue
        # The start is usually small, and an import that fails ends early. So go up from there.
        failed, step = 0, 1
        while step < len(starts) and not works(symbol, starts[step - 1]):
            failed, step = step, 2 * step
        last = min(step, len(starts)) - 1
        at = bisect.bisect_left(starts, True, failed, last, key=partial(works, symbol))
        return replace(symbol, low=starts[at])
    return None


def _widest(file: ModelFile, inputs: RangedInputs) -> tuple[RangedInputs, PaddedModel]:
    """The variant for the whole ranges, and the inputs with what importing it has shown."""
    model = _imported(file, inputs)
    for condition in model.signature.conditions:
        pair = [x.symbol for x in (condition.first, condition.second) if isinstance(x, Size)]
        if condition.is_equality and len(pair) == 2 and pair[0] and pair[1]:
            # Axes that must be equal are one axis, whatever the file calls them.
            a, b = pair[0], pair[1]
            both = replace(a, low=max(a.low, b.low), high=min(a.high, b.high))
            if both.low > both.high:
                raise ShapeError(f"{condition}, and their ranges have no size in common")
            return _widest(file, inputs.with_symbols({a: both, b: both}))
    capacities = state_capacities(model)
    if not inputs.state_symbols or capacities == inputs.capacities:
        return inputs, model
    inputs = replace(inputs, capacities=capacities)
    return inputs, _imported(file, inputs)


def _imported(file: ModelFile, inputs: RangedInputs) -> PaddedModel:
    try:
        return _imported_by_shapes(file, inputs)
    except NeedsPadding as needed:
        assert file.padded_graph
        _check_batch_is_kept(file, inputs, str(needed))
        return file.padded_graph(inputs)


def _check_batch_is_kept(file: ModelFile, inputs: RangedInputs, node: str) -> None:
    """Refuses a change to an axis that may be a fixed batch, whose samples cannot be followed."""
    for name, dims in inputs.dims.items():
        for axis, (old, new) in enumerate(zip(file.input_shapes[name] or (), dims, strict=False)):
            is_fixed = isinstance(old, int) and old > 0
            if is_fixed and old != new and (axis == 0 or axis == old == 1):
                raise ShapeError(
                    f"axis {axis} of {name!r} is {old} in the file and may be a batch, which "
                    f"cannot change since the size of {node!r} depends on the data"
                )


def _imported_by_shapes(file: ModelFile, inputs: RangedInputs) -> PaddedModel:
    """A variant by the method that its input shapes call for, which may raise NeedsPadding."""
    if not inputs.symbols:
        graph = graph_for(file, inputs.shapes_at({}))
        outputs = {name: y.shape for name, y in graph.outputs.items()}
        return PaddedModel(graph, Signature(inputs.dims, outputs, state=inputs.state))
    if file.padded_graph and not _changes_fixed_axes(file, inputs):
        return file.padded_graph(inputs)
    return _generalised(file, inputs)


def _changes_fixed_axes(file: ModelFile, inputs: RangedInputs) -> bool:
    """Whether a size differs from one that the file fixes, so that its samples need a check."""
    return any(
        isinstance(declared, int) and declared != dim
        for name, dims in inputs.dims.items()
        for declared, dim in zip(file.input_shapes[name] or (), dims, strict=False)
    )


def _generalised(file: ModelFile, inputs: RangedInputs) -> PaddedModel:
    """A padded graph from the whole model's graphs at a few sizes."""
    largest = {symbol.name: symbol.high for symbol in inputs.symbols}
    first = graph_for(file, inputs.shapes_at(largest))

    def trace_at(lengths: Lengths) -> Trace:
        graph: Graph = first if lengths == largest else graph_for(file, inputs.shapes_at(lengths))
        return Trace(list(graph.inputs.values()), list(graph.outputs.values()))

    tensors = {}
    for name, x in first.inputs.items():
        shape = tuple(map(capacity_of, inputs.axes(name)))
        node = Builder(name).apply(Input(TensorType(shape, x.dtype)))
        tensors[name] = PaddedTensor(node, inputs.axes(name))
    b = PaddedBuilder(Builder(""), SizeTable())
    results = generalised(b, trace_at, list(tensors.values()), pads_by_size=True)
    nodes = {name: x.node for name, x in tensors.items()}
    return inputs.model(b.sizes, nodes, dict(zip(first.outputs, results, strict=True)))


def _listed(file: ModelFile, inputs: RangedInputs) -> list[PaddedModel]:
    """A fixed variant for each size, if there are few and the model takes them all."""
    symbols = inputs.symbols
    lengths = [range(symbol.low, symbol.high + 1) for symbol in symbols]
    if inputs.state_symbols or not 1 < math.prod(map(len, lengths)) <= MOST_LISTED:
        return []
    sets = (
        {s: Symbol(s.name, n, n) for s, n in zip(symbols, row, strict=True)}
        for row in itertools.product(*lengths)
    )
    try:
        return [_widest(file, inputs.with_symbols(fixed))[1] for fixed in sets]
    except ShapeError:
        return []


def _narrower_ranges(inputs: RangedInputs, widest: PaddedModel) -> list[dict[Symbol, int]]:
    """The upper bounds of the narrower variants, for the symbols that the time depends on."""
    free = [s for s in inputs.symbols if s not in inputs.state_symbols]
    symbols = [s for s in free if s in widest.layer_symbols] or free
    batches = symbols_of(*(dims[0] for dims in inputs.dims.values() if dims))
    inner = [s for s in symbols if s not in batches] or symbols
    outer = [s for s in symbols if s not in inner]
    has_windows = bool(widest.window_symbols.intersection(inner))
    windows = [x.op.window for x in widest.graph.nodes if isinstance(x.op, Convolution | Pool)]
    has_images = has_windows and max(map(len, windows), default=0) > 1
    if has_windows:
        of_images = [2 ** (-level / len(inner)) for level in reversed(range(WINDOW_LEVELS))]
        shares = of_images if has_images else LINE_SHARES
        levels = [{s: max(math.ceil(s.high * share), s.low) for s in inner} for share in shares]
    else:
        levels = [
            {s: limit if 2 * limit <= s.high else s.high for s in inner}
            for limit in (*ROW_LIMITS, max((s.high for s in inner), default=0))
            if all(s.low <= limit for s in inner)
        ]
    # One sample is the usual call. Larger batches get levels too where images vary, since the
    # mask before their windows fills the whole padded axis.
    single = [{**level, **dict.fromkeys(outer, 1)} for level in levels]
    if any(s.low != 1 for s in outer):
        single = []
    found = [*single, *(levels if has_images or not single else [])]
    narrowed = ({s: high for s, high in own.items() if high < s.high} for own in found)
    # An axis that is empty or has one element would be taken for a broadcast one.
    usable = (own for own in narrowed if own and all(s.low or n > 1 for s, n in own.items()))
    return list({frozenset(own.items()): own for own in usable}.values())
