"""The sizes at which variants are timed and checked satisfy their signatures and reach them."""

import itertools
from dataclasses import replace

import pytest

from tilewright.compiler.dispatch import Dispatch, variant_factors
from tilewright.graph.signature import Signature, SizeCondition
from tilewright.graph.sizes import Size, Symbol


def decoder(most_tokens, capacity):
    tokens = Size.of(Symbol("tokens", 1, most_tokens))
    past, seen = Size.of(Symbol("past", 0, capacity - 1)), Size.of(Symbol("seen", 1, capacity))
    return Signature(
        {"mask": (1, seen), "ids": (1, tokens), "past": (past, 8)},
        {"logits": (1, tokens), "present": (past + tokens, 8)},
        (SizeCondition(past + tokens, seen, True, "add"),),
        {"past": "present"},
    )


def chain(capacity, *limits):
    return Dispatch(tuple(decoder(limit, capacity) for limit in limits))


def test_a_call_goes_to_the_first_variant_that_fits():
    dispatch = chain(7, 1, 2, 5)
    for tokens, past, seen in itertools.product(range(7), range(9), range(9)):
        given, state = {"mask": (1, seen), "ids": (1, tokens)}, {"past": (past, 8)}
        fitting = (at for at, x in enumerate(dispatch.signatures) if x.lengths(given | state))
        call = dispatch.call(given, state)
        assert (call and call.variant) == next(fitting, None)


def test_typical_sizes_lie_above_the_narrower_variants_with_a_cache_partly_full():
    dispatch = chain(100_000, 1, 8, 32, 4096)
    calls = [dispatch.typical(variant, {}) for variant in range(4)]
    assert [call.given["ids"][1] for call in calls] == [1, 4, 17, 1024]
    for call in calls:
        assert call.state == {"past": (25_000, 8)}
        assert call.given["mask"][1] == call.next_state["past"][0]


def test_the_ends_of_a_range_depend_on_the_state():
    dispatch = chain(20, 1, 4, 16)
    assert dispatch.lowest(2, None).given == {"mask": (1, 5), "ids": (1, 5)}
    assert dispatch.highest(2, None).given == {"mask": (1, 16), "ids": (1, 16)}
    assert dispatch.highest(2, {"past": (13, 8)}).given == {"mask": (1, 20), "ids": (1, 7)}
    assert dispatch.highest(2, {"past": (17, 8)}) is None  # a narrower one takes what still fits
    assert dispatch.highest(0, {"past": (20, 8)}) is None  # it is full


def test_a_mask_covers_the_cache_even_where_no_condition_says_so():
    dispatch = Dispatch((replace(decoder(16, 20), conditions=()),))
    assert dispatch.lowest(0, {"past": (13, 8)}).given == {"mask": (1, 14), "ids": (1, 1)}
    assert dispatch.highest(0, {"past": (13, 8)}).given == {"mask": (1, 20), "ids": (1, 7)}
    assert dispatch.call({"mask": (1, 1), "ids": (1, 5)})  # a real call is for the library to judge


def test_the_same_share_of_any_variant_is_worth_the_same():
    seconds = [0.001, 0.01, 0.1]
    worth = [own * factor for own, factor in zip(seconds, variant_factors(seconds), strict=True)]
    assert worth == pytest.approx([0.01 / 3] * 3)
    assert variant_factors([0.5]) == [1]
