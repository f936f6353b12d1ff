import random
from types import SimpleNamespace

import pytest

from bellpull.allocator.policy import SlotPolicy, pick_engine, pick_slot
from bellpull_schemas.messages import Slot

SHAPES = [(4, 2), (6, 3), (8, 2), (8, 4)]


def traffic(count, groups, policy):
    """2,000 arrivals and their departures; yields the slots as each arrival found them."""
    rng, slots, arrivals = random.Random(count * groups), [Slot() for _ in range(count)], 0
    clock = 0
    while arrivals < 2000:
        busy = [slot for slot in slots if slot.busy]
        if len(busy) < count and (not busy or rng.random() < 0.5):
            pick, _ = pick_slot(slots, groups, policy)
            assert not slots[pick].busy
            yield slots, pick
            slots[pick].busy, slots[pick].uses = True, slots[pick].uses + 1
            arrivals += 1
        else:
            clock += 1
            leaver = rng.choice(busy)
            leaver.busy, leaver.last_used = False, clock


@pytest.mark.parametrize(("count", "groups"), SHAPES)
def test_repair_never_leaves_a_free_slot_below_its_pick(count, groups):
    size = count // groups
    for slots, pick in traffic(count, groups, SlotPolicy.REPAIR):
        assert all(slot.busy for slot in slots[pick - pick % size : pick])


@pytest.mark.parametrize(("count", "groups"), SHAPES)
def test_spread_never_picks_a_busier_group_than_it_had_to(count, groups):
    size = count // groups
    for slots, pick in traffic(count, groups, SlotPolicy.SPREAD):
        busy = [sum(slot.busy for slot in slots[g * size : (g + 1) * size]) for g in range(groups)]
        assert busy[pick // size] == min(busy)


@pytest.mark.parametrize("policy", SlotPolicy)
def test_one_group_takes_an_empty_slot_then_the_least_recently_used(policy):
    for slots, pick in traffic(6, 1, policy):
        free = [n for n, slot in enumerate(slots) if not slot.busy]
        empty = [n for n in free if slots[n].uses == 0]
        assert pick == (empty[0] if empty else min(free, key=lambda n: slots[n].last_used))


def test_repair_fills_first_slots_first_and_holes_before_those():
    slots, order = [Slot() for _ in range(4)], []
    for _ in range(4):
        order.append(pick_slot(slots, 2, SlotPolicy.REPAIR)[0])
        slots[order[-1]].busy = True
    assert order == [0, 2, 1, 3]
    hole = [Slot(), Slot(), Slot(), Slot(busy=True)]
    assert pick_slot(hole, 2, SlotPolicy.REPAIR) == (2, "below a busy slot")


def test_spread_breaks_ties_by_an_empty_slot_then_the_least_recently_used():
    slots = [Slot(False, 1, 5), Slot(False, 1, 3), Slot(False, 1, 4), Slot()]
    assert pick_slot(slots, 2, SlotPolicy.SPREAD) == (3, "empty slot")
    slots[3] = Slot(False, 1, 9)
    assert pick_slot(slots, 2, SlotPolicy.SPREAD) == (1, "least recently used")


PROMPT = list(range(300))  # as page hashes


def engine(held_tokens, load, fingerprint="a"):
    return SimpleNamespace(
        pages=set(PROMPT[: held_tokens // 16]), load=load, fingerprint=fingerprint
    )


@pytest.mark.parametrize(
    ("first", "second", "rule"),
    [
        (engine(496, 0.75), engine(0, 0.25), "least loaded"),
        (engine(0, 0.25), engine(512, 0.75), "held prefix"),
        (engine(1024, 0.25), engine(1040, 0.75), "held prefix"),
        (engine(4800, 0.75), engine(4800, 0.25), "least loaded"),
        (engine(16, 0.25), engine(32, 0.25), "held prefix"),
    ],
)
def test_a_prefix_picks_the_engine_from_512_tokens_and_below_that_breaks_ties(first, second, rule):
    assert pick_engine([first, second], PROMPT, None) == (second, rule)


def test_a_resumed_sequence_prefers_the_same_arithmetic():
    engines = [engine(4096, 0, "b"), engine(0, 0.75)]
    assert pick_engine(engines, PROMPT, "a") == (engines[1], "same fingerprint")
    assert pick_engine(engines, PROMPT, "c") == (engines[0], "held prefix")
