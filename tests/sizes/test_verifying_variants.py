"""`--verify` checks every variant, at the ends of its range and over successive calls."""

import numpy as np
import pytest

import tilewright
from support.nets import Net
from support.sized_models import (
    CACHED,
    SEQUENCES,
    write_caching_decoder,
    write_pooling_encoder,
    write_sized_samples,
)
from tilewright.compiler.samples import samples_for
from tilewright.compiler.verify import Verification
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.load import load_variants
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.ops.layers import Dense
from tilewright.runtime.model import Model


def test_the_references_reach_both_ends_of_every_variant(tmp_path):
    model = write_pooling_encoder(tmp_path / "m.onnx")
    references = Verification(load_variants(model, SEQUENCES), model).references()
    shapes = {run.inputs["x"].shape[:2] for (run,) in references}
    assert shapes >= {(1, 1), (1, 2), (1, 8), (1, 9), (1, 16), (2, 1), (3, 16)}


def test_the_references_pass_state_between_variants_until_it_is_full(tmp_path):
    model = write_caching_decoder(tmp_path / "m.onnx")
    first, *_, last = Verification(load_variants(model, **CACHED), model).references()
    assert [run.variant for run in first] == [1, 0, 1, 0]
    np.testing.assert_array_equal(first[1].feeds["past"], first[0].results["present"])
    assert [run.feeds["past"].shape[1] for run in last] == [0, 4, 8]
    assert last[-1].results["present"].shape[1] == 12


def test_what_rounding_may_do_to_a_call_includes_what_it_did_to_the_state(tmp_path):
    def doubling_keys(graph):
        def rule(node, _):
            is_keys = node.name == "keys" and isinstance(node.op, Dense)
            return Builder("twice").math("mul", node, 2.0) if is_keys else node

        return graph.rewrite(rule)

    model = write_caching_decoder(tmp_path / "m.onnx")
    last = Verification(load_variants(model, **CACHED), model).references()[0][-1]
    assert last.feeds["past"].size
    np.testing.assert_array_equal(
        last.altered(doubling_keys)["present"], 2 * last.results["present"]
    )


def test_padding_that_the_importer_lets_through_is_found(tmp_path, monkeypatch):
    model = write_pooling_encoder(tmp_path / "m.onnx")
    flags = {"input_shapes": "x:[1,1..6,64]", "verify": True}
    assert tilewright.compile(model, tmp_path / "m.so", **flags).verified
    monkeypatch.setattr(PaddedBuilder, "masked", lambda self, x, *_, **__: x)
    with pytest.raises(tilewright.TilewrightError, match=r"wrong.*'y' for x:\[1,[2-5],64\]"):
        tilewright.compile(model, tmp_path / "wrong.so", **flags)


def test_a_library_that_forgets_its_state_is_found(tmp_path, monkeypatch):
    model, run = write_caching_decoder(tmp_path / "m.onnx"), Model.run
    assert tilewright.compile(model, tmp_path / "m.so", verify=True, **CACHED).verified
    monkeypatch.setattr(Model, "run", lambda self, inputs: self.reset() or run(self, inputs))
    with pytest.raises(tilewright.TilewrightError, match="The library is wrong"):
        tilewright.compile(model, tmp_path / "wrong.so", verify=True, **CACHED)


def test_a_range_that_starts_at_zero_is_checked_there_too(tmp_path):
    n = Net()
    rows = n.MatMul(n.input("rows", 8, name="x"), n.weights(8, 4), output="y")
    total = n.Add(n.ReduceSum(rows, [0]), 1.0, output="total")
    model, shapes = n.returning(rows, total).save(tmp_path / "m.onnx"), "x:[0..5,8]"
    references = Verification(load_variants(model, shapes), model).references()
    (empty,) = (run for (run,) in references if not run.inputs["x"].size)
    assert empty.outputs["y"].shape == (0, 4) and empty.outputs["total"].tolist() == [[1] * 4]
    assert tilewright.compile(model, tmp_path / "m.so", input_shapes=shapes, verify=True).verified


def test_samples_are_resized_for_the_variants_that_none_reaches(tmp_path):
    model = write_pooling_encoder(tmp_path / "m.onnx")
    variants = load_variants(model, SEQUENCES)
    samples = samples_for(variants, write_sized_samples(tmp_path / "samples", 5))
    references = Verification(variants, model, samples).references()
    assert [run.inputs["x"].shape[:2] for (run,) in references] == [(1, 5), (1, 1), (1, 9), (2, 5)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": 5}, r"it has the shapes x:\[1,5,64\]"),
        ({f"{n}/x": 4 for n in range(4)}, r"its call 3 has the shapes x:\[1,4,64\], which, with"),
        ({"0/x": 1, "2/x": 1}, "It has no call 1"),
        ({"0/x": 1, "x": 1}, "'x' is in none"),
        ({"x": 1, "past": 1}, "'past' is state"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused_with_its_cause(arrays, message, tmp_path):
    variants = load_variants(write_caching_decoder(tmp_path / "m.onnx"), **CACHED)
    np.savez(tmp_path / "s.npz", **{k: np.ones((1, n, 64), "f") for k, n in arrays.items()})
    with pytest.raises(tilewright.InputError, match=rf"s\.npz does not fit m\.onnx.*{message}"):
        samples_for(variants, tmp_path / "s.npz")
