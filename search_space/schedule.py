"""A schedule: a template with a value for each knob."""

import json
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.llvm.emit import Emitter, MachineCode, generate, object_file
from tilewright.codegen.view import Output, View
from tilewright.graph.tensor import Array
from tilewright.search_space.kernels import argument_bytes, builder_for, each_element
from tilewright.search_space.template import Config, Template


@dataclass(frozen=True, eq=False)
class Schedule:
    """Its kernel takes the task's inputs, then the result, then `extra_arguments`."""

    template: Template
    config: Config

    @cached_property
    def knobs_json(self) -> str:
        return json.dumps(dict(self.config), sort_keys=True, separators=(",", ":"))

    @cached_property
    def canonical_form(self) -> tuple[object, ...]:
        """Schedules of one task that agree in this are the same kernel, or as good as."""
        settings = self.template.canonical(self.config)
        return self.template.name, *(settings[knob] for knob in sorted(settings))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[str, str, str]:
        return self.template.task.id, self.template.name, self.knobs_json

    def kernel(self) -> ir.Kernel:
        task, tables = self.template.task, self.extra_arguments()
        b = builder_for(self.template.target)
        weights = b.argument(1, task.operands[1].dtype)
        for table in tables:
            weights = self._pack_at_run_time(b, weights, table.size)
        data = View.of(b, 0, task.operands[0])
        self.template.emit(b, self.config, data, weights, Output.of(b, task))
        kernel = replace(b.finish(), features=self.template.extra_features)
        if not self.template.target.gpu:  # only a GPU needs the sizes, and `packed_size` is slow
            return kernel
        sizes = argument_bytes(task, [table.nbytes for table in tables])
        sizes[1] = self.packed_size * task.operands[1].itemsize
        return replace(kernel, argument_bytes=tuple(sizes))

    def build(self, emit: Emitter = object_file) -> MachineCode:
        return generate(self.kernel(), self.template.target.isa, emit)

    def packed(self, weights: Array) -> Array:
        """What the kernel takes in place of the weights as the model stores them."""
        operand = self.template.task.operands[1]
        if not operand.constant:
            return weights
        return self.template.pack(self.config, operand.from_stored(weights))

    @cached_property
    def packed_size(self) -> int:
        """The elements of what `packed` gives."""
        operand = self.template.task.operands[1]
        return self.template.packed_size(self.config) if operand.constant else operand.size

    def extra_arguments(self) -> list[Array]:
        """Weights that arrive at run time are packed through a table, which is what `pack` makes
        of their positions, counted from 1. A zero in it is padding.
        """
        operand = self.template.task.operands[1]
        if operand.constant or not self.template.packs(self.config):
            return []
        positions = np.arange(1, operand.size + 1, dtype=np.int32).reshape(operand.stored_shape)
        return [self.template.pack(self.config, operand.from_stored(positions))]

    def _pack_at_run_time(self, b: KernelBuilder, weights: ir.Value, size: int) -> ir.Value:
        table = b.argument(len(self.template.task.inputs) + 1, "int32")
        packed = b.shared(weights.dtype, size)
        for index in each_element(b, self.template.target, size):
            position = ir.cast(b.load(table + index), "int64")
            value = b.load(weights + ir.larger(position - 1, 0))
            b.store(packed + index, ir.select(position > 0, value, 0))
        return packed
