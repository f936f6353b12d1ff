"""Finds remote stages for an engine, keeps them, and replaces those that are lost."""

import asyncio
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from bellpull.bus.base import Bus, Headers
from bellpull.bus.silence import Silence
from bellpull.engine.executor.clocks import ClockOffset
from bellpull_schemas import subjects
from bellpull_schemas.messages import Message
from bellpull_schemas.stages import (
    Assignment,
    Layers,
    OfferRefusal,
    Release,
    StageOffer,
    StageStatus,
)

OFFER_TICKS = 4
# Longer than for an engine, since losing a stage costs the whole KV cache.
SILENCE_TICKS = 8
MOST_BACK_OFF_TICKS = 6

Objection = Callable[[StageOffer], str | None]  # why a stage will not do, and what to change

log = logging.getLogger(__name__)


def named(offer: StageOffer) -> str:
    return f"{offer.stage} on {offer.host}"


@dataclass(eq=False)
class Post:
    """A place for a remote stage in the model's pipeline."""

    stage: int
    hop: int
    layers: Layers
    objection: Objection
    offer: StageOffer  # of the stage that has the post, or had it last
    is_filled: bool = True
    status: StageStatus | None = None  # in this epoch
    clock: ClockOffset = field(default_factory=ClockOffset)

    @property
    def is_ready(self) -> bool:
        return self.status is not None and self.status.state == "ready"

    def __str__(self) -> str:
        return f"layers {self.layers.first} to {self.layers.end - 1}"


class Roster:
    def __init__(self, bus: Bus, engine: str, on_change: Callable[[], None]) -> None:
        self.posts: list[Post] = []
        self.epoch = 0
        self._bus = bus
        self._engine = engine
        self._on_change = on_change  # after a new epoch has begun, or a stage has become ready
        self._now = asyncio.get_running_loop().time
        self._offers: dict[str, StageOffer] = {}
        self._offering = Silence[str](OFFER_TICKS)
        self._answering = Silence[Post](SILENCE_TICKS)
        self._refused: dict[str, str] = {}  # the reason that each stage was last given
        self._was_ready = False
        self._back_off_ticks = 0
        bus.subscribe(subjects.STAGES, self._receive)
        bus.subscribe(subjects.stage(engine), self._receive)

    @property
    def is_ready(self) -> bool:
        return bool(self.posts) and all(post.is_ready for post in self.posts)

    def offers(self, objection: Objection) -> list[StageOffer]:
        """The free stages that will do. The others are told why not, once."""
        usable = []
        for stage, offer in sorted(self._offers.items()):
            if (reason := objection(offer)) is None:
                usable.append(offer)
            elif self._refused.get(stage) != reason:
                self._refused[stage] = reason
                log.warning("not using %s: %s", named(offer), reason)
                self._bus.publish(subjects.stage(stage), OfferRefusal(self._engine, reason))
        return usable

    def assign(self, posts: list[Post]) -> None:
        self.posts = posts
        for post in posts:
            self._fill(post, post.offer)
        self.new_epoch()

    def new_epoch(self) -> None:
        """Every stage forgets its windows and sequences, and keeps its weights."""
        self.epoch += 1
        for post in self.posts:
            post.status = None
        self._send_assignments()
        self._on_change()

    def tick(self, is_idle: bool) -> None:
        for stage in self._offering.tick():
            self._offers.pop(stage, None)
            self._refused.pop(stage, None)
        for post in self._answering.tick():
            self._lose(post, "it does not answer")
        for post in self.posts:
            if post.status and post.status.is_draining and (is_idle or self._match([post])):
                self._lose(post, "it is shutting down")
        self._back_off_ticks = max(0, self._back_off_ticks - 1)
        vacant = [post for post in self.posts if not post.is_filled and not self._back_off_ticks]
        if chosen := self._match(vacant):
            for post, offer in chosen.items():
                log.info("%s takes %s", named(offer), post)
                self._fill(post, offer)
            self.new_epoch()
        else:
            self._send_assignments()

    def close(self) -> None:
        for post in self.posts:
            self._vacate(post)
        self.posts = []

    def _match(self, posts: list[Post]) -> dict[Post, StageOffer]:
        """A stage for each, or for none: a part would only keep stages from other engines."""
        objections = [post.objection for post in posts]
        free = self.offers(lambda o: _objection_of_all(objections, o)) if posts else []
        fitting = {post: [o for o in free if not post.objection(o)] for post in posts}
        chosen: dict[Post, StageOffer] = {}
        for post in sorted(posts, key=lambda post: len(fitting[post])):
            if not (left := [offer for offer in fitting[post] if offer not in chosen.values()]):
                return {}
            chosen[post] = _best_for(post, left)
        return chosen

    def _fill(self, post: Post, offer: StageOffer) -> None:
        self._offers.pop(offer.stage, None)
        post.offer, post.is_filled, post.clock = offer, True, ClockOffset()
        self._answering.heard(post, extra_ticks=SILENCE_TICKS)  # the first answer is a round trip

    def _vacate(self, post: Post) -> None:
        if post.is_filled:
            post.is_filled, post.status = False, None
            self._answering.forget(post)
            self._bus.publish(subjects.stage(post.offer.stage), Release(self._engine, self.epoch))

    def _lose(self, post: Post, reason: str) -> None:
        if not post.is_filled:
            return
        log.warning("lost %s, which had %s: %s", named(post.offer), post, reason)
        self._vacate(post)
        # Two engines that start together must not each hold on to what the other one lacks.
        if not self._was_ready:
            self._back_off_ticks = random.randint(1, MOST_BACK_OFF_TICKS)
            for other in self.posts:
                self._vacate(other)
        self.new_epoch()

    def _send_assignments(self) -> None:
        by_hop = {post.hop: post.offer.stage for post in self.posts if post.is_filled}
        for post in self.posts:
            if post.is_filled:
                way = (post.hop, by_hop.get(post.hop + 1, self._engine))
                assignment = Assignment(self._engine, self.epoch, *way, post.layers, self._now())
                self._bus.publish(subjects.stage(post.offer.stage), assignment)

    def _receive(self, message: Message, headers: Headers) -> None:
        if not isinstance(message, StageOffer | StageStatus):
            return
        post = next((p for p in self.posts if p.is_filled and p.offer.stage == message.stage), None)
        if isinstance(message, StageStatus):
            if post:
                self._take_status(post, message)
        elif post is None:
            self._offers[message.stage] = message
            self._offering.heard(message.stage)

    def _take_status(self, post: Post, status: StageStatus) -> None:
        self._answering.heard(post)
        if status.state in ("taken", "failed"):
            if status.epoch == self.epoch:
                self._lose(post, status.error or "another engine has it")
            return
        post.clock.add(status.asked, status.answered, self._now())
        if status.epoch != self.epoch or (post.status and status.asked < post.status.asked):
            return
        was_ready, post.status = post.is_ready, status
        if was_ready and not post.is_ready:
            self.new_epoch()  # it had let go of its layers, while this engine was cut off
        elif post.is_ready and not was_ready:
            self._was_ready |= self.is_ready
            self._on_change()


def _objection_of_all(objections: list[Objection], offer: StageOffer) -> str | None:
    reasons = [objection(offer) for objection in objections]
    return reasons[0] if all(reasons) else None


def _best_for(post: Post, offers: list[StageOffer]) -> StageOffer:
    """The same numerics keep the text, and layers that are still loaded save the wait."""
    numerics = post.offer.hardware.numerics
    return min(
        offers,
        key=lambda o: (
            o.hardware.numerics != numerics,
            o.loaded != post.layers,
            o.hardware.sample_s,
        ),
    )
