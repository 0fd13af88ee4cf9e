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

FLOAT_SUMS, INTEGER_SUMS = 8, 4  # that stay in registers, beside their operands and addresses


def _sums(template: LayerTemplate) -> int:
    """Each sum has its own copy of the tail, and a function such as tanh is a long one."""
    isa = template.target.isa
    assert isinstance(isa, CortexM)
    if any(step.op.function in APPROXIMATED for step in template.task.epilogue):
        return 1
    if template.sum_dtype == "float32":  # without an FPU, each product is a call
        return 1 if isa.floats == "soft" else FLOAT_SUMS
    return INTEGER_SUMS // 2 if isa.architecture == "thumbv6m" else INTEGER_SUMS


def _dividing(count: int, most: int) -> int:
    """A tile that needs no second version for the edge."""
    return max(size for size in range(1, most + 1) if count % size == 0)


class _SmallGemm(GemmTemplate):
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
    def _reads_words(self, channels: int) -> bool:
        """A copy of the data, or weights of 16 bits, would cost more than words gain."""
        isa = self.target.isa
        return isinstance(isa, CortexM) and isa.dsp and self._has_words(channels)


class SmallDirect(_SmallGemm, Direct):
    pass


class SmallDense(_SmallGemm, TiledDense):
    pass


class SmallIntegerConv(_SmallInt8, IntegerConv):
    def applies(self) -> bool:
        return super().applies() and self._reads_words(self.geometry.inputs)


class SmallIntegerDense(_SmallInt8, IntegerDense):
    def applies(self) -> bool:
        return super().applies() and self._reads_words(self.task.operands[0].shape[-1])


class SmallDepthwise(Depthwise):
    target_kinds = (TargetKind.MICROCONTROLLER,)

    def estimated_efficiency(self) -> float:
        return 1 + super().estimated_efficiency()

    def fallback(self) -> Config:
        vectors = _dividing(self.geometry.groups, min(4, _sums(self)))
        return {**super().fallback(), "pixels": 1, "vectors": vectors, "channel_blocks": 1}


class SmallDot(Dot):
    target_kinds = (TargetKind.MICROCONTROLLER,)

    def fallback(self) -> Config:
        columns = _dividing(self.product.columns, min(4, _sums(self)))
        return {**super().fallback(), "rows": 1, "columns": columns}
