"""Finds and books slots for waiting sequences: free slots, or busy ones that must yield."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from bellpull.allocator.engines import EngineView, Replicas, with_room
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

LIKELY_GROWTH = 512  # tokens that a running sequence adds while another is paused

BusySlots = list[tuple[EngineView, int]]  # slots, each with its engine


class Assignment(NamedTuple):
    """Slots for a Submit's attempts, on one engine so that they share the prompt's pages."""

    waiting: Waiting
    engine: EngineStatus
    booked: list[tuple[Booking, str]]  # each with the rule that decided


class Placer:
    def __init__(self, policy: SlotPolicy, all_replicas: Collection[Replicas]) -> None:
        self.tick = 1
        self._policy = policy
        self._all_replicas = all_replicas
        self._now = asyncio.get_running_loop().time

    def _is_at_limit(self, waiting: Waiting) -> bool:
        most, owner = waiting.submit.most_slots, waiting.holder.owner
        return (
            most > 0
            and sum(replicas.shares.by_owner[owner] for replicas in self._all_replicas) >= most
        )

    def _usable(self, replicas: Replicas, waiting: Waiting) -> list[EngineView]:
        return replicas.usable(waiting.submit, self._now() - waiting.since)

    def free_slots(self, replicas: Replicas, queue: FairQueue, is_spare: bool) -> Assignment | None:
        if not (all_roomy := with_room(replicas.engines, is_spare)):
            return None
        ahead: defaultdict[EngineView, int] = defaultdict(int)
        for waiting in queue.for_a_free_slot(replicas.shares):
            if self._is_at_limit(waiting):
                continue
            usable = self._usable(replicas, waiting)
            roomy = all_roomy if usable is replicas.engines else with_room(usable, is_spare)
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
        """Whether the request lets others pass, to wait for a full engine that has its prefix.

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

    def _book_free(self, waiting: Waiting, engines: list[EngineView]) -> Assignment:
        submit = waiting.submit
        view, engine_rule = pick_engine(engines, submit.page_hashes, submit.fingerprint)
        assignment = Assignment(waiting, view.status, [])
        for _ in submit.attempts:
            if not with_room([view], submit.spare) or self._is_at_limit(waiting):
                break
            slot, slot_rule = pick_slot(view.slots, view.status.groups, self._policy)
            booking = view.book(slot, None if submit.spare else waiting.holder, self.tick)
            assignment.booked.append((booking, f"engine: {engine_rule}; slot: {slot_rule}"))
        return assignment

    def busy_slots(
        self, replicas: Replicas, queue: FairQueue, candidates: list[Waiting]
    ) -> Iterator[Assignment]:
        """Books slots whose sequences must yield. Place each assignment before taking the next."""
        # Similar candidates get the same answer, and each search is a pass over all the slots.
        refused: set[object] = set()
        for waiting in candidates:
            submit, (owner, request) = waiting.submit, waiting.holder
            likeness = (
                *(owner, replicas.shares.by_request[request], self._has_waited(waiting)),
                *(submit.room, submit.weights, submit.fingerprint, submit.max_tokens),
                *(submit.resumed, *submit.adapters),
            )
            if not submit.attempts or likeness in refused:
                continue
            usable = self._usable(replicas, waiting)
            is_full = self._is_at_limit(waiting) or not with_room(usable, is_spare=False)
            if is_full and (assignment := self._book_busy(replicas, queue, waiting, usable)):
                yield assignment
            else:
                refused.add(likeness)

    def _has_waited(self, waiting: Waiting) -> bool:
        return self._now() - waiting.since >= TURN_WAIT_S

    def _book_busy(
        self, replicas: Replicas, queue: FairQueue, waiting: Waiting, usable: list[EngineView]
    ) -> Assignment | None:
        assignment = None
        for _ in waiting.submit.attempts:
            victims, is_turn = self._victims(replicas, queue, waiting, usable)
            if not victims:
                break
            engines = list(dict.fromkeys(view for view, _ in victims))
            holders = longest_prefix(engines, waiting.submit.page_hashes)[1] or engines
            view, slot = max(
                (victim for victim in victims if victim[0] in holders),
                key=lambda victim: victim[0].slots[victim[1]].served,
            )
            view.turns -= is_turn
            usable, assignment = [view], assignment or Assignment(waiting, view.status, [])
            rule = "slot: its turn" if is_turn else "slot: from one over its share"
            assignment.booked.append((view.book(slot, waiting.holder, self.tick), rule))
        return assignment

    def _victims(
        self, replicas: Replicas, queue: FairQueue, waiting: Waiting, usable: list[EngineView]
    ) -> tuple[BusySlots, bool]:
        """The busy slots that `waiting` may take, and whether taking one uses up a turn."""
        holder, shares = waiting.holder, replicas.shares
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
            least_turns = 2  # an engine's last turn is kept for a short request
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
    # The paused tokens count double, to leave as much again for requests that begin meanwhile.
    return 2 * wanted + growth <= sum(view.free_tokens for view in engines)
