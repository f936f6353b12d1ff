"""Which engine and which slot: pure functions of what the engines have reported."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from bellpull_schemas.messages import Slot

# A shorter prefix, such as a common system prompt, would herd everybody onto one engine.
MIN_HELD_TOKENS = 512


class SlotPolicy(StrEnum):
    SPREAD = "spread"
    REPAIR = "repair"
    LRU = "lru"


class EngineChoice(NamedTuple):
    """An engine that could take the request."""

    held_tokens: int
    busy: int
    slots: int
    same_fingerprint: bool = True


class FreeSlot(NamedTuple):
    number: int
    empty: bool
    last_used: int
    busy_in_group: int
    below_busy: bool
    order: int  # every group's first slot, then every group's second


# A rule is a name and a sort key; the first rule that tells two candidates apart decides.
EngineRule = tuple[str, Callable[[EngineChoice], float]]
SlotRule = tuple[str, Callable[[FreeSlot], float]]

ENGINE_RULES: list[EngineRule] = [
    ("same fingerprint", lambda e: not e.same_fingerprint),
    ("held prefix", lambda e: -e.held_tokens if e.held_tokens >= MIN_HELD_TOKENS else 0),
    ("least loaded", lambda e: e.busy / e.slots),
    ("held prefix", lambda e: -e.held_tokens),
]
_LRU: list[SlotRule] = [
    ("empty slot", lambda s: not s.empty),
    ("least recently used", lambda s: s.last_used),
]
SLOT_RULES: dict[SlotPolicy, list[SlotRule]] = {
    SlotPolicy.LRU: _LRU,
    SlotPolicy.SPREAD: [("quietest group", lambda s: s.busy_in_group), *_LRU],
    SlotPolicy.REPAIR: [
        ("below a busy slot", lambda s: not s.below_busy),
        ("slot order", lambda s: s.order),
    ],
}


def _decide(
    candidates: Sequence[EngineChoice] | Sequence[FreeSlot],
    rules: Sequence[EngineRule] | Sequence[SlotRule],
) -> tuple[int, str]:
    """The winner's index, and the last rule that narrowed the field."""
    left = list(range(len(candidates)))
    decided_by = "only choice" if len(left) == 1 else "first of equals"
    for name, key in rules:
        if len(left) == 1:
            break
        keys = [key(candidates[index]) for index in left]  # type: ignore[arg-type]
        best = min(keys)
        if best != max(keys):
            left = [index for index, value in zip(left, keys, strict=True) if value == best]
            decided_by = name
    return left[0], decided_by


def pick_engine(engines: Sequence[EngineChoice]) -> tuple[int, str]:
    """Among engines that have a free slot."""
    return _decide(engines, ENGINE_RULES)


def worth_waiting(held_tokens: int, prompt_token_s: float, wait_s: float) -> bool:
    """For a full engine that holds `held_tokens` more of the prompt than any with a free slot."""
    return held_tokens >= MIN_HELD_TOKENS and wait_s < held_tokens * prompt_token_s


def free_slots(slots: Sequence[Slot], groups: int) -> list[FreeSlot]:
    size = len(slots) // groups
    free = []
    for group in range(groups):
        members = slots[group * size : (group + 1) * size]
        busy = [place for place, slot in enumerate(members) if slot.busy]
        free += [
            FreeSlot(
                number=group * size + place,
                empty=slot.uses == 0,
                last_used=slot.last_used,
                busy_in_group=len(busy),
                below_busy=bool(busy) and place < busy[-1],
                order=place * groups + group,
            )
            for place, slot in enumerate(members)
            if not slot.busy
        ]
    return free


def pick_slot(slots: Sequence[Slot], groups: int, policy: SlotPolicy) -> tuple[int, str]:
    """Pages are shared within an engine, so a held prefix favours none of its slots."""
    free = free_slots(slots, groups)
    index, rule = _decide(free, SLOT_RULES[policy if groups > 1 else SlotPolicy.LRU])
    return free[index].number, rule
