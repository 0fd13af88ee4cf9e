"""Chooses the sizes at which a library is checked: some inside each range, and the ends."""

import itertools
from collections.abc import Iterator

from tilewright.compiler.dispatch import Dispatch, SizedCall

FILLING_CALLS = 4  # at most, that go on until a growing state is full


def calls_of_each_variant(dispatch: Dispatch) -> Iterator[list[SizedCall]]:
    """Yields the distinct calls of each variant of a stateless model, the typical one first."""
    for variant in range(len(dispatch.signatures)):
        choices = (dispatch.typical, dispatch.uneven, dispatch.lowest, dispatch.highest)
        calls = filter(None, (choose(variant, None) for choose in choices))
        yield list({str(call.lengths): call for call in calls}.values())


def calls_with_state(dispatch: Dispatch) -> list[list[SizedCall]]:
    """Series of calls that take a model with state through all variants and their ends.

    The variants follow each other from the widest, at typical sizes and then at their lowest.
    Each one's highest sizes need a reset state. The last of those goes on until the state is full.
    """
    variants, found = range(len(dispatch.signatures)), [list[SizedCall]()]
    for choose, variant in itertools.product((dispatch.typical, dispatch.lowest), variants[::-1]):
        if call := choose(variant, found[-1][-1].next_state if found[-1] else None):
            found[-1].append(call)
        elif call := choose(variant, None):
            found.append([call])
    found += [[call] for variant in variants if (call := dispatch.highest(variant, None))]
    for _ in range(FILLING_CALLS if found[-1] else 0):
        last = found[-1][-1]
        options = (dispatch.highest(variant, last.next_state) for variant in variants[::-1])
        if call := next(filter(None, options), None):
            found[-1].append(call)
        if call is None or call.next_state == call.state:
            break
    return list(filter(None, found))
