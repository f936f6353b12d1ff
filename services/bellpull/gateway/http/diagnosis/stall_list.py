"""Filters the log's stalls, and sums them by cause."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bellpull.gateway.http.diagnosis.entries import Json, as_of_now, stall_entry
from bellpull.gateway.observability.advice import ADVICE
from bellpull_schemas.losses import Loss
from bellpull_schemas.request_log import RequestStall, RequestSummary

MOST_CHOICES = 200


class StallFilter(NamedTuple):
    """Each name is empty for any."""

    cause: str = ""  # of any part of a stall
    engine: str = ""
    model: str = ""
    key: str = ""
    since: float = 0.0  # a stall that lasted until then counts whole

    def takes(self, request: RequestSummary, seen: RequestStall) -> bool:
        stall = seen.stall
        return (
            self.key in ("", request.key)
            and self.model in ("", request.model)
            and self.engine in ("", seen.engine)
            and stall.started + stall.duration_ms / 1e3 >= self.since
            and (not self.cause or any(loss.cause == self.cause for loss in stall.losses))
        )


@dataclass
class _Sum:
    lost_ms: dict[str, float] = field(default_factory=dict)  # by request
    stalls: int = 0


def _lost_ms(losses: list[Loss]) -> defaultdict[str, float]:
    by_cause: defaultdict[str, float] = defaultdict(float)
    for loss in losses:
        by_cause[loss.cause] += loss.lost_ms
    return by_cause


def _by_cause(found: list[tuple[RequestSummary, RequestStall]]) -> list[Json]:
    """A request's sequences may stall side by side, and it counts with no more than it lost."""
    sums: defaultdict[str, _Sum] = defaultdict(_Sum)
    for request, seen in found:
        most_ms = _lost_ms(request.losses)
        for cause, lost_ms in _lost_ms(seen.stall.losses).items():
            total = sums[cause]
            total.stalls += 1
            so_far = total.lost_ms.get(request.id, 0.0)
            total.lost_ms[request.id] = min(so_far + lost_ms, most_ms[cause])
    lost = {cause: sum(total.lost_ms.values()) for cause, total in sums.items()}
    return [
        {
            "cause": cause,
            "lost_ms": round(lost[cause], 1),
            "stalls": total.stalls,
            "requests": len(total.lost_ms),
            "advice": ADVICE.get(cause, ""),
        }
        for cause, total in sorted(sums.items(), key=lambda item: -lost[item[0]])
    ]


def _choices(values: Iterable[str]) -> list[str]:
    return sorted(set(values) - {""})[:MOST_CHOICES]


def stall_list(
    requests: list[RequestSummary], wanted: StallFilter, limit: int, heard: Container[str]
) -> Json:
    """The sums and the count are of all that the filter takes, however few are listed."""
    requests = [as_of_now(request, request.gateway in heard) for request in requests]
    every = [(request, seen) for request in requests for seen in request.stalls]
    found = [pair for pair in every if wanted.takes(*pair)]
    newest = heapq.nlargest(limit, found, key=lambda pair: pair[1].stall.started)
    return {
        "stalls": [
            stall_entry(request, seen, request.gateway in heard) for request, seen in newest
        ],
        "count": len(found),
        "by_cause": _by_cause(found),
        "choices": {
            "cause": _choices(loss.cause for _, seen in every for loss in seen.stall.losses),
            "engine": _choices(seen.engine for _, seen in every),
            "model": _choices(request.model for request in requests),
            "key": _choices(request.key for request in requests),
        },
    }
