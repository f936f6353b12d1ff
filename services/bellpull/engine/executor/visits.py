"""Joins what the hops made of a window into one result, on the engine's clock."""

from functools import reduce
from operator import add

from msgspec.structs import replace

from bellpull_schemas.stages import Visit
from bellpull_schemas.window import ExpertFetch, Link, StageTiming, WindowResult


def join(
    visits: list[Visit],
    clocks_ahead_s: list[float | None],  # None for a hop in the engine's own process
    submitted: float,
    returned: float,  # before `now`, if the engine was paused
    now: float,
) -> WindowResult:
    timings: list[StageTiming] = []
    links: list[Link] = []
    sent, was_remote = submitted, False
    for visit, ahead_s, due in zip(
        visits, clocks_ahead_s, _deadlines(visits, clocks_ahead_s, now), strict=True
    ):
        first, *others = visit.result.timings
        is_remote, shift_s = ahead_s is not None, 0.0
        if ahead_s is not None:
            # The offset is an estimate, but a window cannot arrive before it has left.
            shift_s = max(min(-ahead_s, due - visit.left), sent - first.rung)
        first = _shifted(first, shift_s)
        if is_remote or was_remote:
            first.rung = max(sent, visit.arrived + shift_s)
            links.append(Link(len(timings), sent, first.rung))
        timings += [first, *(_shifted(timing, shift_s) for timing in others)]
        sent, was_remote = visit.left + shift_s, is_remote
    if was_remote:
        links.append(Link(len(timings), sent, max(sent, returned)))
    results = [visit.result for visit in visits]
    counted = [result.lookups for result in results if result.lookups]  # a hop may have no experts
    return replace(
        results[-1],
        timings=timings,
        links=links,
        exported=[reduce(add, parts) for parts in zip(*(r.exported for r in results), strict=True)],
        lookups=[reduce(add, counts) for counts in zip(*counted, strict=True)],
        expert_demand=b"".join(result.expert_demand for result in results),
    )


def _deadlines(visits: list[Visit], clocks_ahead_s: list[float | None], due: float) -> list[float]:
    """By when each hop must have let the window go, given what the engine's own clock has seen."""
    deadlines = []
    for visit, ahead_s in zip(reversed(visits), reversed(clocks_ahead_s), strict=True):
        deadlines.append(due)
        rung = visit.result.timings[0].rung
        due = rung if ahead_s is None else due - (visit.left - rung)
    return deadlines[::-1]


def _shifted(t: StageTiming, by_s: float) -> StageTiming:
    fetches = tuple(
        ExpertFetch(f.experts, f.rung + by_s, f.answered + by_s, f.finished + by_s)
        for f in t.fetches
    )
    times = (t.rung + by_s, t.free + by_s, t.answered + by_s, t.received + by_s, t.finished + by_s)
    return StageTiming(*times, t.cpu, fetches)
