"""A GPU template with faults planted in it."""

from tilewright.codegen import ir
from tilewright.search_space.cuda.threads import each
from tilewright.search_space.cuda.tiled import GpuTiledDense


class FaultyOnGpu(GpuTiledDense):
    def knobs(self):
        own = {knob: (value,) for knob, value in self._sound.fallback().items()}
        return {**own, "fault": ("none", "wild_read", "wrong", "slow")}

    @property
    def _sound(self):
        return GpuTiledDense(self.task, self.target)

    def fallback(self):
        return {**self._sound.fallback(), "fault": "none"}

    def estimated_efficiency(self):
        return 1

    def emit_layer(self, b, config, data, weights, output):
        super().emit_layer(b, config, data, weights, output)
        result = output.result.pointer
        if config["fault"] != "none":
            with each(b, (1,)):
                value = b.load(result + 2**40 * (config["fault"] == "wild_read"))
                b.store(result, value + ir.constant(config["fault"] == "wrong", value.type))
