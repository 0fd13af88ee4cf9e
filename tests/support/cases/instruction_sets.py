"""The instruction sets that this machine runs, and a check of a net on them."""

from support.nets import assert_same
from tilewright.codegen.targets.host import this_machine
from tilewright.codegen.targets.target import INSTRUCTION_SETS
from tilewright.graph.frontends.load import load_model

RUNNABLE = [isa.name for isa in INSTRUCTION_SETS if isa.runs_on(this_machine())]


def check(net, folder, **flags):
    net.check(folder, **flags)
    reference = load_model(folder / "net.onnx").graph.evaluate(net.feeds)
    assert_same(reference.values(), net.expected(flags.get("onnx_reference", False)))
