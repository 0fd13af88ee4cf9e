"""The tables from which sizes.c chooses a call's variant and computes its sizes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.link.c_text import array, braced, c_string, table
from tilewright.codegen.link.interface import Interface
from tilewright.codegen.link.program import Program
from tilewright.graph.signature import DATA_SIZES, Signature
from tilewright.graph.sizes import Dim, Dims, Size, Symbol, bounds, depends_on_data, written
from tilewright.graph.tensor import TensorType
from tilewright.runtime.manifest import describe_sets


def size_plan(interface: Interface) -> Iterator[str]:
    """The lines of plan.h that define `tw_all_variants`. sizes.h explains the types."""
    pairs = zip(interface.programs, interface.signatures, strict=True)
    variants = [_VariantSizes(interface, program, signature) for program, signature in pairs]
    yield from table("tw_tensor tw_all_tensors", _tensor_rows(variants[0]))
    for number, variant in enumerate(variants):
        yield from variant.functions(number)
    rows = (own.row(number) for number, own in enumerate(variants))
    yield from table("tw_variant tw_variants", rows)
    fields = (
        *("tw_all_tensors", len(interface.inputs), len(interface.state), len(interface.outputs)),
        *("tw_variants", len(variants)),
        max(own.count for own in variants),
        max(own.staging_bytes for own in variants),
        c_string(describe_sets(interface.input_sets)),
    )
    yield f"static const tw_dispatch tw_all_variants = {braced(fields)};"


@dataclass(frozen=True)
class _Padded:
    """An input or an output of one variant, with its true shape."""

    name: str
    type: TensorType
    dims: Dims


@dataclass(frozen=True)
class _VariantSizes:
    """The sizes of one variant, in the order of the C runtime's list of them."""

    interface: Interface
    program: Program
    signature: Signature

    @cached_property
    def inputs(self) -> list[_Padded]:
        """The caller's inputs, and then the state."""
        names = (x.name for x in (*self.interface.inputs, *self.interface.state))
        return [_Padded(x, self.program.inputs[x], self.signature.inputs[x]) for x in names]

    @cached_property
    def outputs(self) -> list[_Padded]:
        """The caller's outputs, and then the next state."""
        names = (name for name in self.interface.kernel_outputs if name != DATA_SIZES)
        return [_Padded(x, self.program.outputs[x], self.signature.outputs[x]) for x in names]

    @cached_property
    def known(self) -> list[Dim]:
        """The sizes that a call starts from: the axes of the inputs and of the state."""
        return _axes(self.inputs)

    @cached_property
    def computed(self) -> list[Dim]:
        sides = (dim for own in self.signature.conditions for dim in (own.first, own.second))
        held = (*self.program.sizes.values(), *self.program.computed_sizes)
        return [*_axes(self.outputs), *sides, *held]

    @property
    def count(self) -> int:
        """The length of the list, which ends with the elements of `DATA_SIZES`."""
        measured = self.program.outputs.get(DATA_SIZES)
        return len(self.known) + len(self.computed) + (measured.size if measured else 0)

    @property
    def staging_bytes(self) -> int:
        interface = self.interface
        given = (*self.inputs[: len(interface.inputs)], *self.outputs[: len(interface.outputs)])
        return sum(aligned(x.type.nbytes) for x in given if x.dims != x.type.shape)

    def functions(self, number: int) -> Iterator[str]:
        """The C functions that compute the sizes: one for before a run, and one for after it."""
        rooms = dict(enumerate((n for x in self.outputs for n in x.type.shape), len(self.known)))
        before, after = [], []
        for at, dim in enumerate(self.computed, len(self.known)):
            text = written(dim, self._symbol_text, "tw_")
            if depends_on_data(dim):
                largest = min(bounds(dim)[1], rooms.get(at, bounds(dim)[1]))
                after.append(f"    sizes[{at}] = tw_clamp({text}, {largest});")
                text = str(largest)
            before.append(f"    sizes[{at}] = {text};")
        yield from (f"static void tw_compute_{number}(int64_t *sizes) {{", *before, "}")
        yield from (f"static void tw_finish_{number}(int64_t *sizes) {{", *after, "}")

    def _symbol_text(self, symbol: Symbol) -> str:
        """A symbol in C: the first axis that has it, or its element of `DATA_SIZES`."""
        if symbol in (measured := self.signature.data_symbols):
            return f"sizes[{len(self.known) + len(self.computed) + measured.index(symbol)}]"
        return f"sizes[{self.known.index(Size.of(symbol))}]"

    def row(self, number: int) -> Sequence[object]:
        """The fields of its `tw_variant`."""
        axes = []
        for at, dim in enumerate(self.known):
            same_as = self.known.index(dim) if isinstance(dim, Size) else at
            axes.append(braced((*bounds(dim), same_as)))
        padded = (n for tensor in (*self.inputs, *self.outputs) for n in tensor.type.shape)
        conditions = [
            braced((c_string(str(own)), int(own.is_equality))) for own in self.signature.conditions
        ]
        in_place = (int(name in self.program.in_place) for name in self.interface.state_outputs)
        return (
            *(array("tw_axis", axes), array("int64_t", padded)),
            *(f"tw_compute_{number}", f"tw_finish_{number}"),
            *(array("tw_condition", conditions), len(conditions), len(self.program.sizes)),
            *(len(self.program.computed_sizes), array("char", in_place)),
        )


def _axes(tensors: Iterable[_Padded]) -> list[Dim]:
    return [dim for tensor in tensors for dim in tensor.dims]


def _tensor_rows(variant: _VariantSizes) -> Iterator[Sequence[object]]:
    tensors = [*variant.inputs, *variant.outputs]
    *firsts, total = itertools.accumulate((x.type.rank for x in tensors), initial=0)
    for tensor, first in zip(tensors, firsts, strict=True):
        is_output = tensor in variant.outputs
        by_data = is_output and variant.interface.has_data_shape(tensor.name)
        yield c_string(tensor.name), tensor.type.rank, first, tensor.type.itemsize, int(by_data)
    yield "NULL", 0, total, 0, 0
