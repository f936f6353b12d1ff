"""Finds slots for waiting sequences, free ones or other people's, and books them."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from bellpull.allocator.engines import EngineView, Fleet, with_room
from bellpull.allocator.policy import (
    MIN_HELD_TOKENS,
    SlotPolicy,
    longest_prefix,
    pick_engine,
    pick_slot,
    worth_waiting,
)
from bellpull.allocator.queue import FairQueue, Waiting
from bellpull.allocator.shares import TURN_WAIT_S, due_to_yield, is_short, over_their_share
from bellpull_schemas.messages import Booking, EngineStatus, Submit

LIKELY_GROWTH = 512  # tokens, of a running sequence while another is paused

Busy = list[tuple[EngineView, int]]  # slots, each with its engine


class Choice(NamedTuple):
    """Slots on one engine, where the attempts share their prompt."""

    waiting: Waiting
    engine: EngineStatus
    booked: list[tuple[Booking, str]]  # each with the rule that decided


class Placer:
    def __init__(self, policy: SlotPolicy, fleets: Collection[Fleet]) -> None:
        self.tick = 1
        self._policy = policy
        self._fleets = fleets
        self._now = asyncio.get_running_loop().time

    def _is_at_limit(self, waiting: Waiting) -> bool:
        most, owner = waiting.submit.most_slots, waiting.holder.owner
        return most > 0 and sum(fleet.shares.by_owner[owner] for fleet in self._fleets) >= most

    def _usable(self, fleet: Fleet, waiting: Waiting) -> list[EngineView]:
        return fleet.usable(waiting.submit, self._now() - waiting.since)

    def free_slots(self, fleet: Fleet, queue: FairQueue, is_spare: bool) -> Choice | None:
        if not (all_roomy := with_room(fleet.engines, is_spare)):
            return None
        ahead: defaultdict[EngineView, int] = defaultdict(int)
        for waiting in queue.for_a_free_slot(fleet.shares):
            if self._is_at_limit(waiting):
                continue
            usable = self._usable(fleet, waiting)
            roomy = all_roomy if usable is fleet.engines else with_room(usable, is_spare)
            if roomy and not self._holds_out(waiting, usable, roomy, ahead):
                return self._book_free(waiting, roomy)
        return None

    def _holds_out(
        self,
        waiting: Waiting,
        usable: list[EngineView],
        roomy: list[EngineView],
        ahead: defaultdict[EngineView, int],
    ) -> bool:
        """Whether it lets others pass, to wait for the full engine that has its prefix.

        The time already waited counts, so a wrong estimate costs no more than the prefix saves.
        """
        hashes = waiting.submit.page_hashes
        held, holders = longest_prefix(usable, hashes, MIN_HELD_TOKENS)
        if not holders or with_room(holders, waiting.submit.spare):
            return False
        holder = min(holders, key=lambda view: (ahead[view] + 1) * view.free_in_s)
        gain = held - longest_prefix(roomy, hashes)[0]
        wait_s = self._now() - waiting.since + (ahead[holder] + 1) * holder.free_in_s
        if not worth_waiting(gain, holder.prompt_token_s, wait_s):
            return False
        ahead[holder] += 1
        return True

    def _book_free(self, waiting: Waiting, engines: list[EngineView]) -> Choice:
        submit = waiting.submit
        view, engine_rule = pick_engine(engines, submit.page_hashes, submit.fingerprint)
        choice = Choice(waiting, view.status, [])
        for _ in submit.attempts:
            if not with_room([view], submit.spare) or self._is_at_limit(waiting):
                break
            slot, slot_rule = pick_slot(view.slots, view.status.groups, self._policy)
            booking = view.book(slot, None if submit.spare else waiting.holder, self.tick)
            choice.booked.append((booking, f"engine: {engine_rule}; slot: {slot_rule}"))
        return choice

    def busy_slots(
        self, fleet: Fleet, queue: FairQueue, candidates: list[Waiting]
    ) -> Iterator[Choice]:
        """Place each choice before asking for the next."""
        # Those that are alike get the same answer, and looking costs a pass over all the slots.
        refused: set[object] = set()
        for waiting in candidates:
            submit, (owner, request) = waiting.submit, waiting.holder
            likeness = (
                *(owner, fleet.shares.by_request[request], self._has_waited(waiting)),
                *(submit.room, submit.weights, submit.fingerprint, submit.max_tokens),
                submit.resumed,
            )
            if not submit.attempts or likeness in refused:
                continue
            usable = self._usable(fleet, waiting)
            is_full = self._is_at_limit(waiting) or not with_room(usable, is_spare=False)
            if is_full and (choice := self._book_busy(fleet, queue, waiting, usable)):
                yield choice
            else:
                refused.add(likeness)

    def _has_waited(self, waiting: Waiting) -> bool:
        return self._now() - waiting.since >= TURN_WAIT_S

    def _book_busy(
        self, fleet: Fleet, queue: FairQueue, waiting: Waiting, usable: list[EngineView]
    ) -> Choice | None:
        choice = None
        for _ in waiting.submit.attempts:
            victims, is_turn = self._victims(fleet, queue, waiting, usable)
            if not victims:
                break
            engines = list(dict.fromkeys(view for view, _ in victims))
            holders = longest_prefix(engines, waiting.submit.page_hashes)[1] or engines
            view, slot = max(
                (victim for victim in victims if victim[0] in holders),
                key=lambda victim: victim[0].slots[victim[1]].served,
            )
            view.turns -= is_turn
            usable, choice = [view], choice or Choice(waiting, view.status, [])
            rule = "slot: its turn" if is_turn else "slot: from one over its share"
            choice.booked.append((view.book(slot, waiting.holder, self.tick), rule))
        return choice

    def _victims(
        self, fleet: Fleet, queue: FairQueue, waiting: Waiting, usable: list[EngineView]
    ) -> tuple[Busy, bool]:
        """And whether taking one would use up a turn."""
        holder, shares = waiting.holder, fleet.shares
        # Two allocators overlap in a rollout, and would undo each other's choices without a pause.
        if waiting.submit.resumed and not self._has_waited(waiting):
            return [], False
        busy = [(view, slot) for view in usable for slot in view.evictable()]
        if self._is_at_limit(waiting):
            busy = [(view, n) for view, n in busy if view.slots[n].owner == holder.owner]
        slots = [view.slots[n] for view, n in busy]
        if found := over_their_share(slots, shares, holder):
            return [busy[index] for index in found], False
        if shares.by_request[holder.request] or not self._has_waited(waiting):
            return [], False
        least_turns = 1
        if not is_short(waiting.submit):
            least_turns = 2  # the last one is kept for a short request
            if not _keeps_pages(usable, queue, waiting.submit):
                return [], False
        found = due_to_yield(slots, shares, holder, waiting.submit)
        return [busy[index] for index in found if busy[index][0].turns >= least_turns], True


def _keeps_pages(engines: list[EngineView], queue: FairQueue, submit: Submit) -> bool:
    """Whether one more paused sequence is likely to find its pages cached when it comes back."""
    if not submit.resumed and queue.paused >= sum(len(view.slots) for view in engines):
        return False
    wanted = queue.paused_tokens + (0 if submit.resumed else len(submit.prompt))
    growth = sum(min(slot.left, LIKELY_GROWTH) for view in engines for slot in view.slots)
    # Twice, because requests that begin meanwhile write pages too.
    return 2 * wanted + growth <= sum(view.free_tokens for view in engines)
