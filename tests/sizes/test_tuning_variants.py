"""`tune` covers every variant of a library, and `compile` finds what it chose."""

import json
from collections import Counter

import numpy as np
import pytest

import tilewright
from support.fake import usual_seconds
from support.sized_models import CACHED, SEQUENCES, write_caching_decoder, write_pooling_encoder
from tilewright.codegen.link.program import Place
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.choose import choose_all
from tilewright.compiler.workload import Workload
from tilewright.db.log import TuningLog
from tilewright.graph.frontends.load import load_variants
from tilewright.graph.sizes import value_of
from tilewright.measure.evaluate.model import TimingBuffers, TimingProgram
from tilewright.measure.requests import ProfileModels
from tilewright.search_space.space import Space


def test_compile_finds_the_records_of_every_variant_and_says_why_if_not(tmp_path, machine, cli):
    model, log = write_caching_decoder(tmp_path / "m.onnx"), tmp_path / "log.db"
    result = tilewright.tune(model, log, trials=12, tuner="random", **CACHED)
    names = ["m.onnx [1,1,64]", "m.onnx [1,1..4,64]"]
    assert len([r for r in machine.requests if isinstance(r, ProfileModels)]) == len(names)
    assert {raced.name for raced in result.models} <= set(names)
    assert all(f"Model: {name} (" in cli("log", "show", log).out for name in names)

    compiled = tilewright.compile(model, tmp_path / "m.so", tuning_log=log, strict=True, **CACHED)
    assert {task.id for task in compiled.tasks} == {task.id for task in result.tasks}
    other = CACHED | {"input_shapes": "x:[1,1..40,64] past:[1,0..99,64]"}
    with pytest.raises(tilewright.TilewrightError, match="same --input-shapes and --state"):
        tilewright.compile(model, tmp_path / "m.so", tuning_log=log, strict=True, **other)


def test_a_fast_variant_gets_as_many_trials_as_a_slow_one(tmp_path, machine):
    def seconds(schedule):
        is_single = schedule.template.task.result.size == 64
        return usual_seconds(schedule) * (1 if is_single else 1000)

    machine.seconds, machine.generates_code = seconds, False
    model = write_pooling_encoder(tmp_path / "m.onnx")
    shapes = ["x:[1,1,64]", "x:[4,16,64]"]
    result = tilewright.tune(
        model, tmp_path / "log.db", trials=48, input_shapes=shapes, tuner="random"
    )
    (single, batch) = Workload.of_variants(load_variants(model, shapes), make_target())
    trials = Counter({task.id: task.trials for task in result.tasks})
    counts = [sum(trials[task.id] for task in own.tasks) for own in (single, batch)]
    assert sum(counts) == 48 and min(counts) >= 16


def test_a_variant_that_is_too_slow_to_race_takes_no_narrow_win(tmp_path, machine, caplog):
    def seconds(schedule):
        task = schedule.template.task
        is_fallback = schedule == Space(task, schedule.template.target).fallback
        return (1 if task.extents else 1e-4) * (1 if is_fallback else 0.9)

    machine.seconds = machine.seconds_in_model = seconds
    model, log = write_pooling_encoder(tmp_path / "m.onnx"), tmp_path / "log.db"
    shapes = "x:[1,1..4,64]"
    result = tilewright.tune(model, log, time="60s", trials=24, tuner="random", input_shapes=shapes)
    assert all(task.best_seconds < task.fallback_seconds for task in result.tasks)
    assert "too little time to race m.onnx [1,1..4,64] whole" in caplog.text
    target = make_target()
    with TuningLog(log) as opened:
        for variant in Workload.of_variants(load_variants(model, shapes), target):
            for task, choice in choose_all(opened, variant, target).items():
                is_fallback = choice.built.schedule == Space(task, target).fallback
                assert (choice.status, is_fallback) == ("tuned", bool(variant.lengths))


def test_a_variant_is_raced_at_typical_sizes_with_its_cache_in_place(tmp_path):
    target = make_target()
    variants = load_variants(write_caching_decoder(tmp_path / "m.onnx"), **CACHED)
    workload = Workload.of_variants(variants, target)[-1]
    assert workload.lengths == {"tokens": 3, "length": 3}
    chosen = {task: own.built for task, own in choose_all(None, workload, target).items()}
    program = Assembler(workload, target).without_weights(chosen)
    timing, buffers = TimingProgram.of(program, workload.lengths), TimingBuffers()
    inputs = {k: buffers.at(Place("input", 0, at), timing) for at, k in enumerate(program.inputs)}
    assert program.sizes
    for name, size in program.sizes.items():
        np.testing.assert_array_equal(inputs[name], [value_of(size, workload.lengths)])
    present = Place("output", 0, list(program.outputs).index("present"))
    assert buffers.at(present, timing) is inputs["past"]


def test_tasks_lists_the_variants_that_run_each_task(tmp_path, cli):
    model = write_pooling_encoder(tmp_path / "m.onnx")
    listed = json.loads(cli("tasks", model, "--input-shapes", SEQUENCES, "--json").out)["tasks"]
    variants = Workload.of_variants(load_variants(model, SEQUENCES), make_target())
    assert {name for task in listed for name in task["variants"]} == {w.name for w in variants}
    assert len({w.model_id for w in variants}) == len(variants) > 2
