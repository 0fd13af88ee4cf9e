"""Compiled with ranges, a model gives at every size what it gives when compiled for that size."""

import functools

import pytest

import tilewright
from support import in_process
from support.cases.ranges import CASES, fitting, true_outputs
from support.nets import assert_same, onnxruntime_outputs
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_variants


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_sample(5)
def test_every_variant_is_right_at_all_of_its_sizes_under_guard_pages(name, tmp_path):
    case = CASES[name]()
    variants = load_variants(case.net.save(tmp_path / "net.onnx"), case.input_shapes)
    content = case.net.proto().SerializeToString()
    calls = [(feeds, onnxruntime_outputs(content, feeds)) for feeds in case.all_inputs()]
    for variant in variants:
        workload = Workload.of(variant)
        with in_process.loaded(workload) as call:
            run = functools.partial(call, guarded=True)
            for feeds, expected in calls:
                if any(variant is own for own in fitting(variants, feeds)):
                    assert_same(true_outputs(variant, feeds, workload.graph, run), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranges"),
    [
        ("encoder", {"b": range(1, 3), "t": range(1, 10)}),
        ("decoder", {"t": range(1, 5), "p": range(3)}),
    ],
)
def test_a_library_with_ranges_equals_the_fixed_one_at_every_size(name, ranges, tmp_path):
    case = CASES[name]()
    case.ranges.update(ranges)
    path = case.net.save(tmp_path / "net.onnx")
    library = tilewright.compile(path, tmp_path / "net.so", input_shapes=case.input_shapes).library
    with tilewright.load(library) as model:
        for feeds in case.all_inputs():
            shapes = {name: x.shape for name, x in feeds.items()}
            fixed = in_process.outputs(path, feeds, input_shapes=shapes)
            assert_same(list(model.run(feeds).values()), fixed)
