"""Models whose sizes depend on the data give what ONNX Runtime gives, at any size from 0 on."""

import numpy as np
import onnx
import pytest

from support import in_process
from support.cases import ranges
from support.cases.data_sizes import CASES, INT64
from support.nets import assert_same, onnxruntime_outputs
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.common.import_options import parse_options
from tilewright.graph.frontends.load import load_model, load_variants
from tilewright.graph.sizes import value_of


def padded_feeds(graph, feeds, lengths):
    """Inputs whose padding is NaN, and the sizes that the kernels take."""
    padded = {name: np.array([value_of(size, lengths)]) for name, size in graph.sizes.items()}
    for name, x in feeds.items():
        padded[name] = np.full(graph.inputs[name].shape, np.nan if x.dtype.kind == "f" else 0)
        padded[name][tuple(map(slice, x.shape))] = x
    return padded


def check_under_guard_pages(name, folder, level):
    case = CASES[name]()
    path, options = case.net.save(folder / "net.onnx"), parse_options(size_bound=case.size_bound)
    variant = load_variants(path, case.input_shapes, options=options)[-1]
    workload = Workload.of(variant, level)
    with in_process.loaded(workload) as call:
        for feeds in case.inputs():
            lengths = variant.signature.lengths({name: x.shape for name, x in feeds.items()})
            padded = call(padded_feeds(workload.graph, feeds, lengths), guarded=True)
            got = in_process.true_parts(workload, lengths, padded)
            assert_same(got, onnxruntime_outputs(path, feeds))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_sample(5)
def test_the_kernels_are_right_at_every_count_under_guard_pages(name, tmp_path):
    check_under_guard_pages(name, tmp_path, level=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers_on_picked_rows", "joined_lists", "slices"])
def test_so_they_are_without_any_rewrite(name, tmp_path):
    check_under_guard_pages(name, tmp_path, level=0)


def with_counts_for_ranges(case):
    """A model of fixed shapes that first cuts each open axis to the length in a further input."""
    model, cuts = case.net.proto(), []
    graph, make = model.graph, onnx.helper
    for x in graph.input:
        axes = {at: own for at, own in enumerate(case.axes[x.name]) if own in case.ranges}
        if not axes:
            continue
        for at, name in axes.items():
            x.type.tensor_type.shape.dim[at].dim_value = case.ranges[name][-1]
        names = [f"{role} {x.name}" for role in ("whole", "starts", "ends", "axes")]
        cuts += [
            make.make_node("Constant", [], [names[1]], value_ints=[0] * len(axes)),
            make.make_node("Concat", list(axes.values()), [names[2]], axis=0),
            make.make_node("Constant", [], [names[3]], value_ints=list(axes)),
            make.make_node("Slice", names, [x.name]),
        ]
        x.name = names[0]
    graph.input.extend(make.make_tensor_value_info(k, INT64, [1]) for k in case.ranges)
    nodes = [*cuts, *graph.node]
    graph.CopyFrom(make.make_graph(nodes, "cut", graph.input, graph.output, graph.initializer))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ranges.CASES.keys()))
def test_what_takes_a_range_takes_a_count_of_the_data(name, tmp_path):
    case = ranges.CASES[name]()
    onnx.save(with_counts_for_ranges(case), path := tmp_path / "net.onnx")
    workload, content = Workload.of(load_model(path)), case.net.proto().SerializeToString()
    with in_process.loaded(workload) as call:
        for feeds in list(case.all_inputs())[::3]:
            pairs = (zip(case.axes[k], x.shape, strict=True) for k, x in feeds.items())
            given = {axis: [n] for own in pairs for axis, n in own if axis in case.ranges}
            renamed = {
                f"whole {k}" if k not in workload.graph.inputs else k: x for k, x in feeds.items()
            }
            padded = call(padded_feeds(workload.graph, renamed, {}) | given)
            got = in_process.true_parts(workload, {}, padded)
            assert_same(got, onnxruntime_outputs(content, feeds))
