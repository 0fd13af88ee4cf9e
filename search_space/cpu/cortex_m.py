"""The templates for a microcontroller: the CPU's own, with fallbacks that make little code.

Nothing is unrolled, prefetched or copied if that can be helped, and weights are not padded.
"""

from tilewright.codegen.targets.isa import CortexM
from tilewright.codegen.targets.target import TargetKind
from tilewright.graph.ops.elementwise import APPROXIMATED
from tilewright.search_space.cpu.conv_depthwise import Depthwise
from tilewright.search_space.cpu.conv_direct import Direct
from tilewright.search_space.cpu.dense_dot import Dot
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.cpu.gemm_template import GemmTemplate
from tilewright.search_space.cpu.int8 import IntegerConv, IntegerDense, PackedInt8
from tilewright.search_space.cpu.tiling import tile_heights
from tilewright.search_space.layer_template import LayerTemplate
from tilewright.search_space.template import Config, at_most

FLOAT_SUMS, INTEGER_SUMS = 8, 4  # accumulators that fit in registers beside operands and addresses
FEW_ROWS = 32


def _sums(template: LayerTemplate) -> int:
    """The most accumulators that a fallback's register tile should have.

    Each has its own copy of the epilogue, and a function such as tanh makes that long.
    """
    isa = template.target.isa
    assert isinstance(isa, CortexM)
    if any(step.op.function in APPROXIMATED for step in template.task.epilogue):
        return 1
    if template.sum_dtype == "float32":  # without an FPU, each product is a call
        return 1 if isa.floats == "soft" else FLOAT_SUMS
    return INTEGER_SUMS // 2 if isa.architecture == "thumbv6m" else INTEGER_SUMS


def _dividing(count: int, most: int) -> int:
    """The largest divisor of `count` up to `most`: a tile size that needs no edge code."""
    return max(size for size in range(1, most + 1) if count % size == 0)


class _SmallGemm(GemmTemplate):
    """The base of the microcontroller's GEMM templates, with a fallback that makes little code."""

    target_kinds = (TargetKind.MICROCONTROLLER,)

    def fallback(self) -> Config:
        p, sums, knobs = self.product, _sums(self), self.knobs()
        rows = at_most(tile_heights(p.rows), min(2, sums // 2))
        source = {"source": knobs["source"][0]} if "source" in knobs else {}
        return {
            **super().fallback(),
            **source,
            "rows": rows,
            "vectors": _dividing(p.columns, min(4, sums // rows)),
            "row_block": 1,
            "column_block": max(knobs["column_block"]),
            "depth_parts": 1,
            "order": "rows",
            "split": "rows",
            "unroll": 1,
            "prefetch": "none",
        }


class _SmallInt8(_SmallGemm, PackedInt8):
    """The base of the microcontroller's templates on packed integers."""

    def _reads_words(self, channels: int) -> bool:
        """Whether the core has DSP instructions and can read the data in place as 32-bit words.

        A copy of the data, or weights of 16 bits, would cost more than packed words gain.
        """
        isa = self.target.isa
        return isinstance(isa, CortexM) and isa.dsp and self._has_words(channels)


class SmallDirect(_SmallGemm, Direct):
    """The microcontroller template for a direct convolution."""


class SmallDense(_SmallGemm, TiledDense):
    """The microcontroller template for a tiled dense layer."""


class SmallIntegerConv(_SmallInt8, IntegerConv):
    """The microcontroller template for an int8 convolution with DSP instructions."""

    def applies(self) -> bool:
        return super().applies() and self._reads_words(self.geometry.inputs)


class SmallIntegerDense(_SmallInt8, IntegerDense):
    """The microcontroller template for an int8 dense layer with DSP instructions."""

    def applies(self) -> bool:
        return super().applies() and self._reads_words(self.task.operands[0].shape[-1])


class SmallDepthwise(Depthwise):
    """The microcontroller template for a depthwise convolution."""

    target_kinds = (TargetKind.MICROCONTROLLER,)

    def estimated_efficiency(self) -> float:
        return 1 + super().estimated_efficiency()

    def fallback(self) -> Config:
        vectors = _dividing(self.geometry.groups, min(4, _sums(self)))
        tile = {"rows": 1, "pixels": 1, "vectors": vectors}
        return {**super().fallback(), **tile, "unroll": "row", "channel_blocks": 1}


class SmallDot(Dot):
    """The microcontroller template for a dense layer as dot products."""

    target_kinds = (TargetKind.MICROCONTROLLER,)

    def estimated_efficiency(self) -> float:
        """With few rows it goes first, since it needs no scratch for a copy of the weights."""
        return 2 if self.product.rows <= FEW_ROWS else 0

    def fallback(self) -> Config:
        columns = _dividing(self.product.columns, min(4, _sums(self)))
        return {**super().fallback(), "rows": 1, "columns": columns}
