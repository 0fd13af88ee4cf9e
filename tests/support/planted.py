"""Templates with planted faults. Workers import this module, as they do any template's."""

from tilewright.codegen import ir
from tilewright.codegen.view import moved
from tilewright.search_space.cpu.conv_winograd import Winograd
from tilewright.search_space.cpu.dense_tiled import TiledDense

FAULTS = {
    "none": None,
    "one_wrong_value": "wrong_result",
    "slightly_off": "wrong_result",
    "skips_an_output": "wrong_result",
    "reads_its_scratch": "wrong_result",
    "forgets_the_tail": "wrong_result",
    "reads_past_the_end": "crash",
    "reads_before_the_start": "crash",
    "writes_past_the_end": "crash",
    "writes_to_its_input": "crash",
    "hangs": "run_timeout",
    "raises": "build_error",
    "never_builds": "build_timeout",
}
DELAYS = {"hangs": 2**62, "dawdles": 20_000, "dawdles_longer": 200_000}


class Planted(TiledDense):
    """The real fallback, followed by a stage that spoils it."""

    name = "test.planted"
    faults = ("none", "one_wrong_value", "reads_past_the_end", "hangs")

    def knobs(self):
        return {"fault": self.faults}

    def rejects(self, config):
        return None

    def fallback(self):
        return {"fault": self.faults[0]}

    def canonical(self, config):
        return config

    def features(self, config):
        return {}

    def unrolled_size(self, config):
        return 0

    def delay(self, config):
        """The turns of a loop that only takes time."""
        return DELAYS.get(config["fault"], 0)

    def failure_kind(self, config):
        return FAULTS.get(config.get("fault"))

    def _real(self):
        return TiledDense(self.task, self.target).fallback()

    def packs_weights(self, config):
        return True

    def pack_weights(self, config, weights):
        return super().pack_weights(self._real(), weights)

    def emit_layer(self, b, config, data, weights, output):
        fault = config["fault"]
        if fault == "raises":
            raise ValueError("planted in the template")
        while fault == "never_builds":
            pass
        super().emit_layer(b, self._real(), data, weights, _Spoilt(b, output, fault))
        first, result = data.pointer, output.result.pointer
        with b.parallel(1):
            scratch = b.shared("float32", 1)
            if fault == "reads_its_scratch":
                b.store(result, b.load(result) + b.load(scratch) * 0.0)
            elif fault == "reads_past_the_end":
                b.store(scratch, b.load(first + self.task.operands[0].size))
            elif fault == "reads_before_the_start":
                b.store(scratch, b.load(first + -1))
            elif fault == "writes_past_the_end":
                b.store(result + self.task.result.size, b.load(first))
            elif fault == "writes_to_its_input":
                b.store(first, b.load(result))
            elif fault in DELAYS:
                with b.loop(DELAYS[fault]):
                    b.store(scratch, ir.unary("sqrt", b.load(scratch)))


class _Spoilt:
    """An output that mistreats some of what is stored in it."""

    def __init__(self, b, output, fault):
        self.b, self.output, self.fault = b, output, fault
        self.result, self.axes = output.result, output.axes

    def grouped(self, *counts):
        return _Spoilt(self.b, self.output.grouped(*counts), self.fault)

    def store_rows(self, index, rows, across):
        for row, value in enumerate(rows):
            self.store(moved(index, across, row), value)

    def store(self, index, value):
        corner = ir.compare("equal", index[1], 0) & ir.compare("equal", index[2], 0)
        if self.fault == "one_wrong_value":
            lanes = [ir.pick(value, lane) for lane in range(value.lanes)]
            value = ir.vector([ir.select(corner, lanes[0] - 0.05, lanes[0]), *lanes[1:]])
        if self.fault == "slightly_off":
            value = value * 1.001
        if self.fault == "forgets_the_tail":
            self.output.result.store(
                index, value + self.output.operands[0].load(index, value.lanes)
            )
            return
        for skip in self.b.branches(corner if self.fault == "skips_an_output" else False):
            if not skip:
                self.output.store(index, value)


class Unguarded(Winograd):
    """Winograd with its guard switched off."""

    name = "test.unguarded"

    def pack_weights(self, config, weights):
        packed = super().pack_weights(config, weights)
        packed[0] = 0
        return packed


class Broken(Planted):
    faults = ("one_wrong_value", "slightly_off")


class SlowFallback(Planted):
    faults = ("dawdles", "dawdles_longer", "none")


class FastFallback(Planted):
    faults = ("none", "dawdles", "dawdles_longer")


class Hanging(Planted):
    faults = ("none", "hangs")


class Slope(Planted):
    """Each step of its knob saves a fifth of the time, and the fallback is the slowest."""

    def knobs(self):
        return {"delay": tuple(range(12))}

    def fallback(self):
        return {"delay": 11}

    def delay(self, config):
        return round(4000 * 1.25 ** config["delay"])

    def emit_layer(self, b, config, data, weights, output):
        super().emit_layer(b, {"fault": "none"}, data, weights, output)
        with b.parallel(1), b.loop(self.delay(config)):
            scratch = b.shared("float32", 1)
            b.store(scratch, ir.unary("sqrt", b.load(scratch)))


class Needle(Slope):
    """One value is fast, and nothing about the others points to it."""

    def delay(self, config):
        return 20_000 + config["delay"] if config["delay"] else 2
