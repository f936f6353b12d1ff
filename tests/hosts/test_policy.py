"""What a host does for a model that is wanted."""

import pytest

from bellpull.engine.host.policy import IDLE_S, TURN_S, Resident, decide
from bellpull.engine.host.source import Need

ROOMY, TIGHT = Need(None, None, 0, True), Need(None, None, 0, False)


def lacking(count):
    return Need(None, "it does not fit", count, False)


def idle(name, unused_s=IDLE_S):
    return Resident(name, 100, TURN_S, unused_s, has_work=False, is_unloading=False)


def busy(name, loaded_s=TURN_S, is_unloading=False):
    return Resident(name, 100, loaded_s, 99, has_work=True, is_unloading=is_unloading)


@pytest.mark.parametrize(
    ("need", "residents", "most", "waited_s", "expected"),
    [
        (ROOMY, [idle("a")], 0, 0, ("load", "")),
        (ROOMY, [idle("a")], 2, 0, ("load", "")),
        (ROOMY, [idle("a")], 1, 0, ("unload", "a")),
        (TIGHT, [], 0, 0, ("load", "")),
        (TIGHT, [idle("a", 5), idle("b", 9), busy("c")], 0, 0, ("unload", "b")),
        (lacking(1), [], 0, 0, ("refuse", "")),
        (lacking(201), [idle("a"), idle("b")], 0, 0, ("refuse", "")),
        (lacking(1), [idle("a", IDLE_S / 2)], 0, 0, ("wait", "")),
        (lacking(1), [busy("a")], 0, TURN_S - 1, ("wait", "")),
        (lacking(1), [busy("a")], 0, TURN_S, ("unload", "a")),
        (lacking(1), [busy("a", TURN_S - 1)], 0, TURN_S, ("wait", "")),
        (lacking(1), [busy("a"), busy("b", is_unloading=True)], 0, TURN_S, ("wait", "")),
    ],
)
def test_the_decision(need, residents, most, waited_s, expected):
    assert decide(need, residents, most, waited_s) == expected
