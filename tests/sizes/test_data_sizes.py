"""Models whose sizes depend on the data give what ONNX Runtime gives, at any size from 0 on."""

import numpy as np
import pytest

from support import in_process
from support.cases.data_sizes import CASES
from support.nets import assert_same, onnxruntime_outputs
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.common.import_options import parse_options
from tilewright.graph.frontends.load import load_variants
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
