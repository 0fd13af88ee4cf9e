"""The state of a loaded model."""

import os
from pathlib import Path

import numpy as np
import pytest

import tilewright
from support import processes
from support.nets import Net, assert_same
from support.token_models import Peer, compiled, decoder_peer, token_feeds
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_variants


def conversation(*parts):
    """The calls that read these lists of tokens in turn."""
    ends = np.cumsum([len(part) for part in parts])
    return [token_feeds(part, end) for part, end in zip(parts, ends, strict=True)]


def check_calls(model, peer, calls):
    for feeds in calls:
        assert_same(model.run(feeds).values(), peer.run(feeds))


def test_it_leaves_the_signature(decoder_library):
    model = tilewright.load(decoder_library)
    assert [x.name for x in (*model.inputs, *model.outputs)] == [*token_feeds([1]), "logits"]
    assert [(x.name, x.shape_text) for x in model.state] == [("past.key", "[1,0..9,6]")]
    with pytest.raises(tilewright.InputError, match=r"'past\.key' is state"):
        model.run(token_feeds([1]) | {"past.key": np.zeros((1, 0, 6), np.float32)})


def test_a_full_cache_is_told_from_a_wrong_size(decoder_library):
    model, peer = tilewright.load(decoder_library), decoder_peer()
    *first, last = conversation([1, 2, 3, 4], [5, 6, 7, 8], [9, 10])

    def error_of(feeds):
        with pytest.raises(tilewright.InputError) as caught:
            model.run(feeds)
        return f"{caught.type.__name__}: {caught.value}"

    assert error_of(token_feeds([1] * 11)).startswith("InputError: Axis 1 of the input 'input_ids'")
    check_calls(model, peer, first)
    assert error_of(token_feeds([1, 2, 3], 11)).startswith(
        "StateFull: The state is full: axis 1 of the state 'past.key' has the length 8, "
        "this call would make it 11, and the library takes 0 to 9."
    )
    assert error_of(token_feeds([1], 11)).startswith("InputError: Axis 1 of the input 'attention_")
    assert error_of(token_feeds([1], 4)).startswith("InputError: The sizes do not agree: the node")
    check_calls(model, peer, [last])
    assert "has the length 10, and the library" in error_of(token_feeds([1], 11))
    model.reset()
    check_calls(model, decoder_peer(), conversation([7], [8, 9]))


def test_each_context_is_a_conversation_and_outlives_the_others(decoder_library):
    first = tilewright.load(decoder_library)
    peers = decoder_peer(), decoder_peer()
    ours, theirs = conversation([1, 2], [3], [4]), conversation([5], [6, 7, 8], [9])
    check_calls(first, peers[0], ours[:1])
    second = first.new_context(threads=1)
    check_calls(second, peers[1], theirs[:2])
    check_calls(first, peers[0], ours[1:])
    first.close()
    check_calls(second, peers[1], theirs[2:])
    assert second.threads == 1
    for closed in (first.reset, first.new_context):
        with pytest.raises(tilewright.InputError, match="closed"):
            closed()


def test_a_call_during_another_is_refused_and_changes_nothing(decoder_library):
    model, peer, errors = tilewright.load(decoder_library), decoder_peer(), []
    first, second, third = conversation([1, 2], [3], [4])

    class Interrupting:
        """An input that calls the model while the model is reading it."""

        def __array__(self, dtype=None, copy=None):
            for call in (model.reset, lambda: model.run(second)):
                with pytest.raises(tilewright.TilewrightError, match="new_context") as caught:
                    call()
                errors.append(caught)
            return second["input_ids"]

    check_calls(model, peer, [first])
    assert_same(model.run(second | {"input_ids": Interrupting()}).values(), peer.run(second))
    check_calls(model, peer, [third])
    assert len(errors) == 2


def test_a_child_of_fork_has_its_own_copy(decoder_library):
    script = f"""
import os, numpy as np, tilewright
def step(token, total):
    feeds = {{"input_ids": np.int64([[token]]), "attention_mask": np.ones((1, total), np.int64)}}
    return model.run(feeds)["logits"].sum()
model = tilewright.load({str(decoder_library)!r})
step(1, 1)
if child := os.fork():
    os.waitpid(child, 0)
print(step(2, 2))
"""
    in_child, in_parent = map(float, processes.python("-W", "ignore", "-c", script).split())
    *_, (expected,) = map(decoder_peer().run, conversation([1], [2]))
    assert in_child == in_parent == pytest.approx(expected.sum(), abs=1e-4)


def test_state_of_a_fixed_size_starts_as_zeros_whatever_computes_it(tmp_path):
    n = Net()
    x, ids = n.input("batch", 3, name="x"), n.input(1, name="ids", dtype="int64")
    total, last, before, shown = (n.input("batch", 3, name=name) for name in "abcd")
    flag = n.input(3, name="e")
    new_total = n.Add(total, x, output="a.next")
    y = n.Add(n.Mul(new_total, before), n.Add(n.Sub(last, shown), flag))
    n.returning(
        y := n.Add(y, n.Gather(n.weights(4, 3), ids)),
        new_total,  # later kernels read it
        n.Identity(x, output="b.next"),
        n.Identity(last, output="c.next"),  # another state, as it was
        n.Identity(y, output="d.next"),  # the caller gets it too
        n.Identity(np.float32([1, 2, 3]), output="e.next"),
    )
    ties = {name: f"{name}.next" for name in "abcde"}
    model = tilewright.load(compiled(n, tmp_path, "x:[1..3,3]", ties))
    for batch in (2, 3, 1):
        zeros = dict.fromkeys("abcd", np.zeros((batch, 3), np.float32))
        peer = Peer(n, ties, zeros | {"e": np.zeros(3, np.float32)})
        for step in range(3):
            feeds = {"x": n.rng.random((batch, 3), np.float32), "ids": np.int64([step])}
            with pytest.raises(tilewright.InputError, match="An index"):
                model.run(feeds | {"ids": np.int64([4])})
            check_calls(model, peer, [feeds])
        with pytest.raises(
            tilewright.InputError, match=r"Axis 0 of the state 'a'.*reset the model"
        ):
            model.run(feeds | {"x": np.zeros((batch % 3 + 1, 3), np.float32)})
        model.reset()


@pytest.mark.parametrize(("count", "length"), [("3", 3), ("1..3", 2)])
def test_a_late_fault_takes_back_scatters_in_place(count, length, tmp_path):
    n = Net()
    new = n.input(2, "count", 5, name="new")
    places = [n.input("count", 1, name=name, dtype="int64") for name in "ij"]
    rows = n.Transpose(new, perm=[1, 0, 2])
    first = n.ScatterND(n.input(6, 2, 5, name="a"), places[0], rows, output="a.next")
    second = n.ScatterND(n.input(4, 2, 5, name="b"), places[1], n.Neg(rows), output="b.next")
    both = n.Concat(first, second, axis=0)
    n.returning(n.Gather(both, n.input(10, name="read", dtype="int64")), first, second)
    ties, shapes = {"a": "a.next", "b": "b.next"}, f"new:[2,{count},5]"
    model = tilewright.load(compiled(n, tmp_path, shapes, ties))
    workload = Workload.of(load_variants(tmp_path / "model.onnx", shapes, ties)[-1])
    program = Assembler(workload, workload.backend.target).program({})
    assert (program.in_place, len(program.restores)) == ({"a", "b"}, 2)

    def feeds(i, j, last_read=9):
        indices = {name: np.int64(x)[:length, None] for name, x in (("i", i), ("j", j))}
        read = np.int64([*range(9), last_read])
        return {"new": n.rng.random((2, length, 5), np.float32), **indices, "read": read}

    peer = Peer(n, ties, {name: np.zeros_like(n.feeds[name]) for name in ties})
    check_calls(model, peer, [feeds([1, 2, 3], [1, 2, 3])])
    for wrong in (([1, -5, 4], [2, 1, 0], 10), ([2, 4, 5], [1, 4, 2]), ([1, 6, 2], [1, 2, 3])):
        with pytest.raises(tilewright.InputError, match="An index"):
            model.run(feeds(*wrong))
        check_calls(model, peer, [feeds([0, 5, 3], [0, 3, 2])])


def test_a_cache_is_updated_in_place_and_costs_only_what_it_holds(tmp_path):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    n, row_bytes = Net(), 1 << 18
    past, x = n.input(4, "past", 1 << 14, name="past"), n.input(4, 1, 1 << 14, name="x")
    present = n.Concat(past, x, axis=1, output="present")
    n.returning(n.Shape(present), present)
    model = tilewright.load(compiled(n, tmp_path, "past:[4,0..999,16384]", "past=present"))
    before = resident_bytes()
    with model.new_context() as other:
        for _ in range(40):
            (shape,) = other.run({"x": n.feeds["x"]}).values()
        other.reset()
        assert 39 * row_bytes < resident_bytes() - before < 60 * row_bytes
    assert shape.tolist() == [4, 40, 1 << 14]
