"""Seeded shapes and configurations of every template, against the NumPy reference.

They run in a measuring worker, so that poison and guard pages catch stray accesses too.
Set TILEWRIGHT_TEST_DRAWS for a longer hunt.
"""

import functools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from support.draws import DRAWS, draw_space, each_range_of_seeds, only_task
from support.spaces import CPU_TEMPLATES, FOR_VOLUMES, MACHINE, context_of
from tilewright.codegen.llvm.emit import assembly, object_file
from tilewright.codegen.targets.target import INSTRUCTION_SETS, make_target
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.graph.model import Graph
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.compressed import Compressed
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import TensorType
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space

COMPRESSED = [template for template in CPU_TEMPLATES if Compressed in template.operators]
ATTENTION = [template for template in CPU_TEMPLATES if Attention in template.operators]
PLAIN = [template for template in CPU_TEMPLATES if template not in COMPRESSED + ATTENTION]


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, ids=lambda isa: f"{isa.lanes}_lanes")
def bench(request):
    target = make_target(threads=3)
    isa = request.param
    if not isa.runs_on(target.machine):
        # The same tiles and vectors, which LLVM then splits into those that this CPU has.
        isa = replace(target.isa, lanes=isa.lanes, registers=isa.registers)
    target = replace(target, isa=isa)
    with LocalRunner(target, timeout=60) as runner:
        yield target, runner


@pytest.mark.parametrize("template", PLAIN, ids=lambda template: template.name)
@each_range_of_seeds
def test_drawn_schedules_match_the_reference(bench, template, seeds):
    check_draws(bench, template, seeds)


@pytest.mark.parametrize("template", COMPRESSED, ids=lambda template: template.name)
@pytest.mark.quick_sample(2)
def test_drawn_schedules_on_compressed_weights_match_the_reference(bench, template):
    """They take few seeds, since their loops are those of the float32 templates."""
    check_draws(bench, template, range(DRAWS // 10))


@pytest.mark.parametrize("seed", range(DRAWS // 10))
@pytest.mark.parametrize("template", FOR_VOLUMES, ids=lambda template: template.name)
@pytest.mark.quick_sample(7)
def test_drawn_3d_convolutions_match_the_reference(bench, template, seed):
    check_draws(bench, template, [seed], volume=True)


@pytest.mark.parametrize("seed", range(DRAWS // 4))
@pytest.mark.parametrize("padded", [False, True], ids=["fixed", "padded"])
@pytest.mark.parametrize("template", ATTENTION, ids=lambda template: template.name)
@pytest.mark.quick_sample(6)
def test_drawn_attention_matches_the_reference(bench, template, padded, seed):
    """It takes few seeds, since its kernels are large."""
    check_draws(bench, template, [seed], padded)


def check_draws(bench, template, seeds, padded=False, volume=False):
    target, runner = bench
    for draw in seeds:
        rng = random.Random(f"{template.name} {target.lanes} {draw}")
        space = draw_space(rng, target, template, padded, volume)
        assert space.restore(template.name, dict(space.fallback.config)) == space.fallback
        schedules = [space.fallback, space.sample(rng), space.sample(rng)]
        for schedule, built in zip(schedules, runner.build(schedules), strict=True):
            result = (
                built
                if isinstance(built, Failure)
                else runner.call(TimeKernel(built, CacheState()))
            )
            assert isinstance(result, Timing), (result, space.task.key, schedule.config)


@pytest.mark.parametrize("matrices", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_arrive_at_run_time_are_copied_to_every_packing(bench, matrices, transposed):
    target, runner = bench
    g = Builder("attention")
    queries = g.apply(Input(TensorType((3, 9, 21), "float32")))
    keys = g.apply(
        Input(TensorType((matrices, *((83, 21) if transposed else (21, 83))), "float32"))
    )
    y = g.apply(Dense(), queries, g.transpose(keys, (0, 2, 1)) if transposed else keys)
    space = Space(
        only_task(LoadedModel("attention", "", Graph({}, {"y": y}))),
        target,
        BUILT_IN.replacing_tunable(TiledDense),
    )
    rng = random.Random(0)
    schedules = {s.config["packing"]: s for s in (space.sample(rng) for _ in range(40))}
    assert {"panels", "plain"} <= set(schedules)
    for built in runner.build(list(schedules.values())):
        assert isinstance(runner.call(TimeKernel(built, CacheState())), Timing)
    assert not any(schedule.packing_tables() for schedule in schedules.values())


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("template", PLAIN, ids=lambda template: template.name)
@each_range_of_seeds
def test_every_fallback_is_a_point_of_its_own_space(template, isa, seeds):
    rng = random.Random(f"{template.name} {seeds.start}")
    for _ in range(3 * len(seeds)):
        space = draw_space(rng, make_target(isa.name, rng.choice([1, 2, 3, 64])), template)
        assert space.restore(template.name, dict(space.fallback.config)) == space.fallback


LAYERS = {
    "conv2d h=28 w=28 cin=64 cout=64 kernel=1 stride=2": "conv.direct",
    "conv2d h=29 w=29 cin=96 cout=96 kernel=3 pad=1": "conv.winograd",
    "conv2d h=56 w=56 cin=96 cout=96 groups=96 kernel=3 pad=1": "conv.depthwise",
    "conv2d_transpose h=8 w=8 cin=256 cout=128 kernel=2 stride=2": "conv.direct",
    "conv2d_transpose h=64 w=64 cin=64 cout=1 kernel=4 stride=2 pad=1": "conv.width",
    "dense m=97 k=769 n=1009": "dense.tiled",
    "dense m=4096 k=512 n=1": "dense.dot",
}
MULTIPLY = {16: r"vfmadd\w+ps.*%zmm", 8: r"vfmadd\w+ps.*%ymm", 4: r"\tmulps.*%xmm"}


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("layer", LAYERS)
def test_fallbacks_are_threaded_and_use_the_whole_vector(layer, isa):
    fallback = Space(only_task(model_of_op(layer)), make_target(isa.name, 4)).fallback
    assert fallback.template.name == LAYERS[layer]
    kernel = fallback.kernel()
    assert kernel.stages[-1].threads == 0
    assert kernel.stages[-1].items >= 3
    text = assembly(kernel, isa)
    assert re.search(MULTIPLY[isa.lanes], text)
    assert ("zmm" in text, "ymm" in text and isa.lanes < 8) == (isa.lanes == 16, False)
    assert all(callee.startswith("tw_") for callee in re.findall(r"call\w*\s+(\S+)", text))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(None, "vpdpbusd"), ("x86-64-v4", "vpmaddwd.*zmm"), ("x86-64-v2", "\tpmaddwd")],
)
def test_bytes_are_multiplied_with_vnni_only_for_a_machine_that_has_it(target, instruction):
    g = Builder("bytes")
    x = g.apply(Input(TensorType((40, 64), "uint8")))
    y = g.apply(Dense(), x, g.constant(np.ones((64, 64), np.int8)))
    features = (*MACHINE.features, *INSTRUCTION_SETS[0].features, "avx512vnni")
    target = make_target(target, 1, replace(MACHINE, features=features))
    task = only_task(LoadedModel("bytes", "", Graph({}, {"y": y})))
    text = assembly(Space(task, target).fallback.kernel(), target.isa)
    assert re.search(instruction, text)
    assert "pmaddubsw" not in text  # which saturates


def test_a_core_that_halves_its_vectors_trades_more_weights_for_fewer_multiplications():
    task = only_task(model_of_op("conv2d h=7 w=7 cin=512 cout=512 kernel=3 pad=1"))

    def weights(target, core):
        return Space(
            task, make_target(target, 2, replace(MACHINE, core=core))
        ).fallback.packed_bytes[1]

    assert weights("x86-64-v4", "znver4") > weights("x86-64-v4", "znver5")
    assert weights("x86-64-v3", "znver4") == weights("x86-64-v3", "znver5")
    assert weights("x86-64-v3", "icelake-server") < weights("x86-64-v3", "znver5")


def test_a_smaller_cache_cuts_a_deep_sum_into_more_parts():
    task = only_task(model_of_op("conv2d h=7 w=7 cin=512 cout=512 kernel=3 pad=1"))

    def parts(l2):
        space = Space(task, make_target("x86-64-v4", 2, replace(MACHINE, l2=l2)))
        return space.fallbacks["conv.direct"].config["depth_parts"]

    assert parts(256 << 10) > parts(1 << 20) > parts(16 << 20) == 1


def winograd_neighbours():
    space = context_of("conv2d h=12 w=12 cin=16 cout=40 kernel=3 pad=1 tail=bias").space
    usual = space.fallbacks["conv.winograd"]
    return [usual, *space.steps(usual)]


def test_winograd_candidates_share_their_transforms():
    remembering = functools.cache(object_file)
    codes = [schedule.build(remembering) for schedule in winograd_neighbours()]
    assert remembering.cache_info().hits >= len(codes)
    assert codes == [schedule.build() for schedule in winograd_neighbours()]


def test_equal_packings_give_equal_weights():
    weights, packed = np.random.default_rng(0).random((40, 16, 3, 3), np.float32), {}
    for schedule in winograd_neighbours():
        own = schedule.packed(1, weights)
        assert np.array_equal(
            packed.setdefault(schedule.template.pack_cache_key(schedule.config), own), own
        )
    assert 1 < len(packed) < len(winograd_neighbours())
