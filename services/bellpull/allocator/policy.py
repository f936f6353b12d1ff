"""Which engine and which slot: pure functions of what the engines have reported."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol, TypeVar

from bellpull_schemas.groups import slots_of
from bellpull_schemas.messages import Slot, Submit, weights_of
from bellpull_schemas.pages import PAGE_TOKENS

# A shorter prefix, such as a common system prompt, would herd everybody onto one engine.
MIN_HELD_TOKENS = 512


class SlotPolicy(StrEnum):
    SPREAD = "spread"
    REPAIR = "repair"
    LRU = "lru"


class EngineKind(NamedTuple):
    """What decides whether an engine may take a sequence at all."""

    fingerprint: str
    longest: int  # in tokens, for a prompt and its reply
    is_draining: bool
    adapters: frozenset[str] = frozenset()  # their digests


class EngineFacts(Protocol):
    load: float  # the share of its slots that are busy, spare sequences aside
    fingerprint: str
    pages: set[int]


T = TypeVar("T")
E = TypeVar("E", bound=EngineFacts)
# A name, and a filter for the candidates that the rule favours. If none passes, all stay.
Rule = tuple[str, Callable[[list[T]], list[T]]]


def _decide(candidates: list[T], rules: Sequence[Rule[T]]) -> tuple[T, str]:
    """The winner, and the last rule that narrowed the field."""
    decided_by = "only choice" if len(candidates) == 1 else "first of equals"
    for name, favour in rules:
        if len(candidates) == 1:
            break
        if 0 < len(favoured := favour(candidates)) < len(candidates):
            candidates, decided_by = favoured, name
    return candidates[0], decided_by


def _lowest(candidates: list[T], keys: Sequence[float]) -> list[T]:
    lowest = min(keys)
    return [candidate for candidate, key in zip(candidates, keys, strict=True) if key == lowest]


def longest_prefix(engines: list[E], hashes: list[int], least: int = 1) -> tuple[int, list[E]]:
    """The longest cached prefix in tokens, and the engines that have it; none under `least`."""
    first = (least - 1) // PAGE_TOKENS
    if first >= len(hashes) or not (engines := [e for e in engines if hashes[first] in e.pages]):
        return 0, []

    def nobody_has(page_hash: int) -> bool:
        return all(page_hash not in engine.pages for engine in engines)

    # Engines evict a chain from its end, so what they hold of it is a prefix.
    pages = bisect_left(hashes, True, first + 1, key=nobody_has)
    return pages * PAGE_TOKENS, [e for e in engines if hashes[pages - 1] in e.pages]


def usable_kinds(kinds: Iterable[EngineKind], submit: Submit, waited_s: float) -> list[EngineKind]:
    """The kinds of engine that would neither cut the reply short nor change it."""
    fitting = [
        kind
        for kind in kinds
        if kind.longest >= submit.room
        and submit.weights in ("", weights_of(kind.fingerprint))
        and all(use.digest in kind.adapters for use in submit.adapters)
    ]
    if submit.fingerprint_wait_s is None or waited_s < submit.fingerprint_wait_s:
        fitting = [kind for kind in fitting if kind.fingerprint == submit.fingerprint] or fitting
    if not (steady := [kind for kind in fitting if not kind.is_draining]):
        return fitting if submit.weights else []  # a draining engine finishes what no other can
    # A reply with no limit may begin on a smaller engine, if a larger one has its fingerprint.
    wanted = submit.room if submit.texts else len(submit.prompt) + submit.max_tokens
    whole = min(wanted, max(kind.longest for kind in steady))
    able = {kind.fingerprint for kind in steady if kind.longest >= whole}
    return [kind for kind in steady if kind.fingerprint in able]


def pick_engine(engines: list[E], hashes: list[int], fingerprint: str | None) -> tuple[E, str]:
    """Picks among engines that have room. Only a resumed sequence has a fingerprint."""
    rules: list[Rule[E]] = [
        ("same fingerprint", lambda left: [e for e in left if e.fingerprint == fingerprint]),
        ("held prefix", lambda left: longest_prefix(left, hashes, MIN_HELD_TOKENS)[1]),
        ("least loaded", lambda left: _lowest(left, [e.load for e in left])),
        ("held prefix", lambda left: longest_prefix(left, hashes)[1]),
    ]
    return _decide(engines, rules if fingerprint else rules[1:])


def worth_waiting(held_tokens: int, prompt_token_s: float, wait_s: float) -> bool:
    """Whether to wait for a full engine that has `held_tokens` more of the prompt cached."""
    return held_tokens >= MIN_HELD_TOKENS and wait_s < held_tokens * prompt_token_s


def pick_slot(slots: Sequence[Slot], groups: int, policy: SlotPolicy) -> tuple[int, str]:
    """Pages are shared within an engine, so a held prefix favours none of its slots."""
    spans = [slots_of(group, len(slots), groups) for group in range(groups)]
    group = [number for number, span in enumerate(spans) for _ in span]  # by slot
    busy = [slot.busy and not slot.spare for slot in slots]
    rules: list[Rule[int]] = [
        ("empty slot", lambda left: [n for n in left if slots[n].uses == 0]),
        ("least recently used", lambda left: _lowest(left, [slots[n].last_used for n in left])),
    ]
    if groups > 1 and policy is SlotPolicy.SPREAD:
        counts = [sum(busy[span.start : span.stop]) for span in spans]
        rules.insert(
            0, ("quietest group", lambda left: _lowest(left, [counts[group[n]] for n in left]))
        )
    elif groups > 1 and policy is SlotPolicy.REPAIR:
        rules = [
            (
                "below a busy slot",
                lambda left: [n for n in left if any(busy[n : spans[group[n]].stop])],
            ),
            # Every group's first slot, then every group's second.
            (
                "slot order",
                lambda left: _lowest(
                    left, [(n - spans[group[n]].start) * groups + group[n] for n in left]
                ),
            ),
        ]
    free = [n for n, slot in enumerate(slots) if not slot.busy]
    return _decide(free or [n for n, slot in enumerate(slots) if slot.spare], rules)
