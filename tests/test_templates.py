"""Seeded shapes and configurations of every template, against the NumPy reference.

They run in a measuring worker, so that poison and guard pages catch stray accesses too.
Set TILEWRIGHT_TEST_DRAWS for a longer hunt.
"""

import functools
import os
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from support.spaces import MACHINE, situation_of
from tilewright.codegen.machine_code import assembly, object_file
from tilewright.codegen.target import INSTRUCTION_SETS, make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.builder import Builder
from tilewright.graph.layers import Conv, ConvTranspose, Dense, Slide
from tilewright.graph.load import LoadedModel
from tilewright.graph.model import Graph
from tilewright.graph.op_spec import model_of_op
from tilewright.graph.ops import Concat, Input
from tilewright.graph.tensor import ShapeError, TensorType, inverse, permuted
from tilewright.measure.bench import CacheState
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.pool import Pool
from tilewright.search_space.cpu import TEMPLATES
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.space import Space

DRAWS = int(os.environ.get("TILEWRIGHT_TEST_DRAWS", 20))
CHANNELS = (1, 1, 2, 3, 5, 8, 13, 16, 17, 32, 48, 67)


def only_task(model):
    (task,) = Workload.of(model).tasks
    return task


def draw_task(rng):
    g, outputs = Builder("drawn"), {}
    dtype = rng.choice(["float32"] * 5 + ["int8", "uint8", "uint8"])
    weight_dtype = "float32" if dtype == "float32" else rng.choice([dtype, "int8", "int8", "int16"])

    def tensor(shape, dtype=dtype, constant=False, order=None):
        if constant:
            return g.constant(np.ones(shape, dtype))
        if order is None and rng.random() < 0.2:  # a part of a concatenation, with gaps
            part = g.math("neg", g.apply(Input(TensorType(shape, dtype))))
            outputs[f"joined{len(outputs)}"] = g.apply(Concat(len(shape) - 1), part, part)
            return part
        order = order or tuple(range(len(shape)))
        return g.transpose(
            g.apply(Input(TensorType(permuted(shape, inverse(order)), dtype))), order
        )

    def some_order(rank):
        return tuple(rng.sample(range(rank), rank)) if rng.random() < 0.3 else None

    constant, kind = rng.random() < 0.7, rng.choice([Conv, Conv, ConvTranspose, Dense])
    cin, cout = rng.choice(CHANNELS), rng.choice(CHANNELS)
    if kind is Dense:
        batch = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
        a, b = ([rng.choice([1, size, size]) for size in batch] for _ in range(2))
        depth, rank = cin * rng.randint(1, 3), len(batch) + 2
        data = tensor((*a, rng.choice([1, rng.randint(2, 40)]), depth), order=some_order(rank))
        y = g.apply(
            Dense(), data, tensor((*b, depth, cout), weight_dtype, constant, some_order(rank))
        )
    else:
        rank, groups, least = rng.choice([1, 2, 2, 2]), rng.choice([1, 1, 1, 2, 3]), 0
        if rng.random() < 0.25:
            groups, cin, cout = cin + 1, 1, rng.choice([1, 1, 1, 2])
        if kind is ConvTranspose:
            least = -2
        window = tuple(
            Slide(
                *map(rng.choice, ((1, 2, 3, 3, 4, 5), (1, 1, 2, 3), (1, 1, 2))),
                rng.randint(0, 3),
                rng.randint(least, 3),
            )
            for _ in range(rank)
        )
        if rng.random() < 0.3:  # the layers that most networks are made of
            kernel = rng.choice([1, 3, 3])
            window = (
                Slide(kernel, 1, 1, rng.randint(0, kernel // 2), rng.randint(0, kernel - 1)),
            ) * rank
        size = [rng.choice([1, rng.randint(2, 9), rng.randint(5, 40)]) for _ in range(rank)]
        data = tensor((rng.choice([1, 1, 2]), *size, groups * cin), order=some_order(rank + 2))
        channels = (groups * cout, cin) if kind is Conv else (groups * cin, cout)
        weights = tensor((*channels, *(slide.kernel for slide in window)), weight_dtype, constant)
        y = g.apply(kind(window, groups), data, weights)
    for _ in range(rng.randint(0, 2)):
        y = g.math("add", y, tensor(tuple(rng.choice([1, n]) for n in y.shape), y.dtype))
    if rng.random() < 0.5:
        y = g.math("max", y, 0)
    if rng.random() < 0.3:
        y = g.channels_first(y)
    if rng.random() < 0.3:
        y = g.apply(Concat(rng.randrange(y.rank)), g.math("neg", y), y)
    return only_task(LoadedModel("drawn", "", Graph({}, {"y": y, **outputs})))


def draw_space(rng, target, template):
    while True:
        try:
            task = draw_task(rng)
        except ShapeError:
            continue
        if template(task, target).applies():
            return Space(task, target, [template])


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, ids=lambda isa: f"{isa.lanes}_lanes")
def bench(request):
    target = make_target(threads=3)
    isa = request.param
    if not isa.runs_on(target.machine):
        # The same tiles and vectors, which LLVM then splits into those that this CPU has.
        isa = replace(target.isa, lanes=isa.lanes, registers=isa.registers)
    target = replace(target, isa=isa)
    with Pool(target, timeout=60) as pool:
        yield target, pool


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_drawn_schedules_match_the_reference(bench, template):
    target, pool = bench
    if template.name.endswith("int8") and target.isa not in INSTRUCTION_SETS:
        pytest.skip("LLVM cannot split the integer instructions of wider vectors")
    for draw in range(DRAWS):
        rng = random.Random(f"{template.name} {target.lanes} {draw}")
        space = draw_space(rng, target, template)
        schedules = [space.fallback, space.sample(rng), space.sample(rng)]
        for schedule, built in zip(schedules, pool.build(schedules), strict=True):
            result = built if isinstance(built, Failure) else pool.measure(built, CacheState())
            assert isinstance(result, Timing), (result, space.task.key, schedule.config)


@pytest.mark.parametrize("matrices", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_arrive_at_run_time_are_copied_to_every_packing(bench, matrices, transposed):
    target, pool = bench
    g = Builder("attention")
    queries = g.apply(Input(TensorType((3, 9, 21), "float32")))
    keys = g.apply(
        Input(TensorType((matrices, *((83, 21) if transposed else (21, 83))), "float32"))
    )
    y = g.apply(Dense(), queries, g.transpose(keys, (0, 2, 1)) if transposed else keys)
    space = Space(
        only_task(LoadedModel("attention", "", Graph({}, {"y": y}))), target, [TiledDense]
    )
    rng = random.Random(0)
    schedules = {s.config["packing"]: s for s in (space.sample(rng) for _ in range(40))}
    assert {"panels", "plain"} <= set(schedules)
    for built in pool.build(list(schedules.values())):
        assert isinstance(pool.measure(built, CacheState()), Timing)
    assert not any(schedule.extra_arguments() for schedule in schedules.values())


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_every_fallback_is_a_point_of_its_own_space(template, isa):
    rng = random.Random(template.name)
    for _ in range(60):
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
        return Space(task, make_target(target, 2, replace(MACHINE, core=core))).fallback.packed_size

    assert weights("x86-64-v4", "znver4") > weights("x86-64-v4", "znver5")
    assert weights("x86-64-v3", "znver4") == weights("x86-64-v3", "znver5")
    assert weights("x86-64-v3", "icelake-server") < weights("x86-64-v3", "znver5")


def test_a_panel_of_weights_leaves_room_in_the_cache():
    task = only_task(model_of_op("conv2d h=7 w=7 cin=512 cout=512 kernel=3 pad=1"))
    fallback = Space(task, make_target("x86-64-v4", 2, MACHINE)).fallbacks["conv.direct"]
    panel = fallback.template.features(fallback.config)["panel_over_l1"] * MACHINE.l1
    assert panel <= MACHINE.l2 / 4


def winograd_neighbours():
    space = situation_of("conv2d h=12 w=12 cin=16 cout=40 kernel=3 pad=1 tail=bias").space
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
        own = schedule.packed(weights)
        assert np.array_equal(
            packed.setdefault(schedule.template.packing(schedule.config), own), own
        )
    assert 1 < len(packed) < len(winograd_neighbours())
