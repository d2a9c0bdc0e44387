"""The table of a capsule's states."""

import types
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsuled.capsules.lifecycle import (
    MUST_BE_STORED,
    OVER,
    TRANSITIONS,
    WITHOUT_FILES,
    Lifecycle,
    State,
    Transition,
    Trigger,
)

STATES, TRIGGERS = typing.get_args(State), typing.get_args(Trigger)


def reachable_from(start):
    found = {start}
    while more := {after for (before, _), after in TRANSITIONS.items() if before in found} - found:
        found |= more
    return found


def test_every_state_can_be_reached_and_leads_to_deletion():
    assert reachable_from("starting") == set(STATES)
    assert all("deleted" in reachable_from(state) for state in STATES)
    assert {trigger for _, trigger in TRANSITIONS} == set(TRIGGERS)


@pytest.mark.parametrize("states", [OVER, WITHOUT_FILES, OVER | {"ending"}])
def test_there_is_no_way_back_from_an_end_but_to_resume_on_files_that_are_kept(states):
    ways_out = {step for step, after in TRANSITIONS.items() if step[0] in states and after not in states}
    assert ways_out == ({("ended", "resume")} if "ended" in states else set())


def test_whatever_is_live_can_be_ended_on_a_full_disk():
    assert all((state, "end") in TRANSITIONS for state in set(STATES) - OVER - {"ending"})
    assert not MUST_BE_STORED & {"end", "hurry", "close", "discard", "thaw"}


@given(st.lists(st.tuples(st.sampled_from(TRIGGERS), st.booleans()), max_size=40))
def test_a_change_is_stored_and_then_announced_or_does_not_happen(steps):
    record, seen = types.SimpleNamespace(state="starting"), []

    def store(is_required):
        if is_full and is_required:
            raise OSError("full")
        seen.append(record.state)

    lifecycle = Lifecycle(record, store, seen.append)
    for trigger, is_full in steps:
        before = record.state
        seen.clear()
        if lifecycle.can(trigger) and not (is_full and trigger in MUST_BE_STORED):
            lifecycle.advance(trigger)
            assert seen == [record.state, Transition(trigger, before, record.state)]
        else:
            with pytest.raises(OSError if lifecycle.can(trigger) else KeyError):
                lifecycle.advance(trigger)
            assert (record.state, seen) == (before, [])
