"""What dense layers of small and odd sizes fall back to, and the dot products among them."""

import re
from dataclasses import replace

import pytest

from support.spaces import MACHINE
from tilewright.codegen.link.jit import link_harness
from tilewright.codegen.llvm.emit import assembly
from tilewright.codegen.targets.target import INSTRUCTION_SETS, make_target
from tilewright.compiler.assemble import Built
from tilewright.graph.ops.layers import Dense
from tilewright.graph.task import Operand, Task
from tilewright.measure.evaluate.cpu import CpuEvaluator
from tilewright.search_space.space import Space

each_isa = pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)


def product(weights, batch, rows, depth, columns):
    """A task whose weights are `constant`, or arrive `in order` or `transposed`."""
    layout = (0, 2, 1) if weights == "transposed" else ()
    operands = (
        Operand((batch, rows, depth), "float32"),
        Operand((batch, depth, columns), "float32", weights == "constant", layout),
    )
    return Task(Dense(), operands, Operand((batch, rows, columns), "float32"))


def fallback(isa, *sizes):
    return Space(product(*sizes), make_target(isa.name, 2, MACHINE)).fallback


@each_isa
@pytest.mark.parametrize(
    ("sizes", "template"),
    [
        (("transposed", 12, 32, 32, 32), "dense.tiled"),
        (("transposed", 12, 16, 20, 49), "dense.tiled"),
        (("transposed", 8, 1, 64, 2048), "dense.dot"),
        (("transposed", 12, 4, 128, 77), "dense.dot"),
        (("in order", 8, 1, 2048, 64), "dense.tiled"),
        (("constant", 1, 1, 2048, 6), "dense.dot"),
        (("constant", 1, 1, 4096, 8), "dense.dot"),
        (("constant", 1, 70, 7, 1001), "dense.tiled"),
    ],
)
def test_dot_products_are_for_few_results_of_each_weight_or_datum(sizes, template, isa):
    assert fallback(isa, *sizes).template.name == template


@each_isa
def test_run_time_weights_are_copied_if_many_rows_would_evict_them(isa):
    def packing(rows, columns):
        return fallback(isa, "in order", 1, rows, 512, columns).config["packing"]

    assert (packing(70, 1024), packing(8, 1024), packing(70, 1000)) == ("panels", "plain", "plain")


@each_isa
def test_every_thread_reads_a_share_of_large_weights_under_one_row(isa):
    (stage,) = fallback(isa, "constant", 1, 1, 8192, 8 * isa.lanes).kernel().stages
    assert stage.items >= 2


@each_isa
def test_dot_products_keep_their_sums_in_registers(isa):
    schedule = fallback(isa, "transposed", 2, 6, 1024, 64)
    assert schedule.template.name == "dense.dot"
    text = assembly(schedule.kernel(), isa)
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t(?!j).*\n)*)\tj\w+\t\1$", text, re.M)
    assert loops
    assert not any(re.search(r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+", body) for _, body in loops)


@pytest.fixture(scope="module")
def evaluator():
    evaluator = CpuEvaluator(link_harness(), make_target(threads=1))
    yield evaluator
    evaluator.harness.close()


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(3, 1, 5), (2, 4, 3), (5, 17, 7), (1, 47, 9)]
)
def test_dot_products_add_up_any_number_of_lanes(rows, depth, columns, lanes, evaluator):
    target = replace(evaluator.target, isa=replace(evaluator.target.isa, lanes=lanes))
    schedule = Space(product("transposed", 2, rows, depth, columns), target).fallbacks["dense.dot"]
    assert evaluator.check(Built(schedule, schedule.build())) is None
