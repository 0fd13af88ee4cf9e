"""Run-time sizes and state from C, with buffers of just the true size between guard pages."""

import itertools

import numpy as np
import pytest

from support import arm, token_models
from support.c_programs import run
from support.guarded_calls import PLAIN_RUN, SOURCE, answers
from support.nets import Net, assert_same
from support.token_models import WORDS, Peer, compiled, decoder_peer, token_feeds

BAD_INDEX, BAD_SIZE, STATE_FULL = 5, 10, 11


def every_encoder_size():
    rng = np.random.default_rng(0)
    shapes = rng.permutation(list(itertools.product(range(1, 4), range(1, 8))))
    return [token_feeds(rng.integers(WORDS, size=shape)) for shape in shapes]


def test_every_size_in_range_and_none_outside(encoder_library):
    calls, peer = every_encoder_size(), Peer(token_models.encoder())
    outside = [token_feeds(np.zeros(shape)) for shape in ((4, 1), (1, 8), (0, 3), (1, 300))]
    ranges, results = answers(encoder_library, outside + calls)
    assert ranges == ["1..3 1..7 1..3 1..7"]
    assert [status for status, _ in results[:4]] == [BAD_SIZE] * 4
    assert results[1][1].startswith("Axis 1 of the input 'input_ids' has the length 8, and must")
    for feeds, outputs in zip(calls, results[4:], strict=True):
        assert_same(outputs, peer.run(feeds))


def test_a_run_without_shapes_is_refused_where_they_vary(encoder_library):
    _, [(status, problem)] = answers(encoder_library, [token_feeds([1])], PLAIN_RUN)
    assert status == BAD_SIZE and "'input_ids' can have several shapes" in problem


def check_conversation(library, command=None):
    good = [token_feeds([1, 2, 3, 4]), token_feeds([5], 5), token_feeds([6, 7, 8], 8)]
    good.append(token_feeds([9, 10], 10))
    calls = [
        *good[:2],
        token_feeds([6, WORDS], 7),
        token_feeds([6], 9),
        good[2],
        token_feeds([1, 2, 3], 11),
        good[3],
        token_feeds([1], 11),
        None,
        good[0],
    ]
    _, results = answers(library, calls, command=command)
    statuses = [x[0] for x in results if isinstance(x, tuple)]
    assert statuses == [BAD_INDEX, BAD_SIZE, STATE_FULL, STATE_FULL]
    expected = [*map(decoder_peer().run, good), decoder_peer().run(good[0])]
    for outputs, wanted in zip([x for x in results if isinstance(x, list)], expected, strict=True):
        assert_same(outputs, wanted)


def test_a_call_that_fails_leaves_the_state(decoder_library):
    check_conversation(decoder_library)


@pytest.mark.usefixtures("arm_linux")
def test_the_same_on_arm(tmp_path):
    flags = {"target": "aarch64", "cross_compiler": arm.LINUX[1]}
    shapes, state = token_models.DECODER_SHAPES, token_models.DECODER_STATE
    library = compiled(token_models.decoder(), tmp_path, shapes, state, **flags)
    linking = ["-I.", "-L.", "-l:model.so", "-Wl,-rpath,$ORIGIN", "-o", "program"]
    run(arm.LINUX[1], SOURCE, *linking, folder=tmp_path)
    check_conversation(library, [arm.LINUX[0], "-L", arm.SYSTEM, tmp_path / "program"])


def test_a_library_of_one_size_takes_both_kinds_of_call(tmp_path):
    n = Net()
    library = compiled(n.returning(n.Neg(n.input(2, 3))), tmp_path)
    wrong = {"x0": np.zeros((3, 2), np.float32)}
    ranges, (shaped, refused) = answers(library, [n.feeds, wrong])
    _, (plain,) = answers(library, [n.feeds], PLAIN_RUN)
    assert (ranges, refused[0]) == (["2..2 3..3"], BAD_SIZE)
    assert_same([*shaped, *plain], n.expected() * 2)


def test_empty_tensors_need_no_buffer_and_names_stay_text(tmp_path):
    name, axis = '*/ "%s%n\\\n??/ ${name} é', "a]; */ exit(1); %s"
    n = Net()
    x = n.input(2, axis, 3, name=name)
    n.returning(n.Concat(x, x, axis=1), n.Neg(x))
    library = compiled(n, tmp_path, [{name: [2, "0..4", 3]}])
    calls = [{name: n.rng.random((2, length, 3), np.float32)} for length in (0, 1, 4, 3, 5)]
    _, (*results, (_, problem)) = answers(library, calls)
    for feeds, outputs in zip(calls, results, strict=False):
        assert_same(outputs, [np.tile(feeds[name], (1, 2, 1)), -feeds[name]])
    assert f"the input '{name}' has the length 5, and must have 0 to 4" in problem
