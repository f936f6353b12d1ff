"""The executor for a model of which some stages are in other processes, reached over the bus.

A window goes from hop to hop without coming back in between. The bus may lose it, and a stage may
die with its part of the KV cache. Either is an *outage*: every window in flight is dropped, and
once all stages are there again, a new epoch begins with an empty cache.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from bellpull.bus.base import Bus, Headers, Ticker
from bellpull.engine.executor.base import Executor, WarmUp
from bellpull.engine.executor.clocks import Pauses
from bellpull.engine.executor.links import LinkProbe
from bellpull.engine.executor.roster import Post, Roster
from bellpull.engine.executor.segment import Segment
from bellpull.engine.executor.visits import join
from bellpull.engine.executor.watchdog import HANG_TICKS
from bellpull_schemas import subjects
from bellpull_schemas.messages import Failure, Message
from bellpull_schemas.stages import Handoff, StageMasks, StageOffer, Visit
from bellpull_schemas.window import NO_TOKEN, Masks, Window, WindowResult

# After a hung stage has had the time to say so itself.
STALLED_TICKS = HANG_TICKS + 4

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Flight:
    window: Window | None  # None for a probe of the links
    submitted: float
    visits: list[Visit] = field(default_factory=list)


class RemoteExecutor:
    """It subscribes at once. Give its `roster` the posts, and then `connect` it."""

    def __init__(self, bus: Bus, engine: str) -> None:
        self.roster = Roster(bus, engine, self._follow_roster)
        self.on_outage: Callable[[bool], None] = lambda has_begun: None
        self.has_work: Callable[[], bool] = lambda: False  # the engine, which may have no window
        self._bus = bus
        self._engine = engine
        self._clock = asyncio.get_running_loop().time
        self._on_results: Callable[[list[WindowResult]], None] = lambda results: None
        self._hops: list[Segment | Post] = []
        self._is_whole = asyncio.Event()
        self._epoch: int | None = None  # whose windows are in flight
        self._flights: dict[int, _Flight] = {}  # by serial, the oldest first
        self._next_serial = 0
        self._probe = LinkProbe()
        self._masks: dict[int, Masks] = {}  # each sequence's latest
        self._pauses = Pauses(self.now())
        self._progress: list[int] = []  # of each remote stage, at the last tick
        self._stalled_ticks = 0
        self._ticker = Ticker(self._tick)
        bus.subscribe(subjects.stage(engine), self._receive)

    async def connect(self, local: dict[int, tuple[Executor, WarmUp]]) -> WarmUp:
        """Takes the hops that are in this process, and waits until windows can run."""
        posts = {post.hop: post for post in self.roster.posts}
        count = len(local) + len(posts)
        self._hops = [
            posts.get(hop) or Segment(local[hop][0], hop == count - 1, self._route, self._fail)
            for hop in range(count)
        ]
        self._follow_roster()
        while not self._is_whole.is_set():
            await self._is_whole.wait()
        timed = {hop: post.status.warm_up for hop, post in posts.items() if post.status}
        timed |= {hop: warm_up for hop, (_, warm_up) in local.items()}
        return [
            (windows[0][0], [timing for _, timings in windows for timing in timings])
            for windows in zip(*(timed[hop] for hop in range(count)), strict=False)
        ]

    @property
    def offers(self) -> dict[int, StageOffer]:
        """Who the remote stages are, by their number."""
        return {post.stage: post.offer for post in self.roster.posts}

    @property
    def bytes_per_s(self) -> float:
        """Of the slowest link, when the epoch began."""
        return self._probe.bytes_per_s

    @property
    def waits_for(self) -> str:
        """What is missing, during an outage."""
        if self._is_whole.is_set():
            return ""
        vacant = [str(post) for post in self.roster.posts if not post.is_filled]
        return f"a stage to take {' and '.join(vacant)}" if vacant else "its stages to get ready"

    @property
    def lost_stage(self) -> str:
        """The id of one whose place is vacant, if any is."""
        return next((post.offer.stage for post in self.roster.posts if not post.is_filled), "")

    def is_memory_short(self) -> bool:
        return any(post.status and post.status.is_memory_short for post in self.roster.posts)

    def start(self, on_results: Callable[[list[WindowResult]], None]) -> None:
        self._on_results = on_results

    def submit(self, window: Window) -> None:
        for sequence in window.removed if self._masks else ():
            self._masks.pop(sequence, None)
        self._launch(window)

    def send_masks(self, masks: Masks) -> None:
        if self._epoch is None:
            return
        if isinstance(last := self._hops[-1], Segment):
            last.take_masks(masks)
        else:
            self._masks[masks.sequence] = masks
            message = StageMasks(self._engine, self._epoch, masks)
            self._bus.publish(subjects.stage(last.offer.stage), message)

    def now(self) -> float:
        return self._clock()

    def is_stuck(self) -> bool:
        """Only of this process's stages. A remote one that hangs is replaced."""
        return any([segment.executor.is_stuck() for segment in self._segments])  # noqa: C419

    def close(self) -> None:
        self._ticker.stop()
        self._epoch = None
        self.roster.close()
        for segment in self._segments:
            segment.executor.close()
        self._hops = []

    @property
    def _segments(self) -> list[Segment]:
        return [hop for hop in self._hops if isinstance(hop, Segment)]

    def _launch(self, window: Window | None, padding: bytes = b"") -> None:
        assert self._epoch is not None, "no window can run during an outage"
        serial, self._next_serial = self._next_serial, self._next_serial + 1
        self._flights[serial] = _Flight(window, self.now())
        self._route(Handoff(self._engine, self._epoch, serial, 0, window or Window(0), [], padding))

    def _receive(self, message: Message, headers: Headers) -> None:
        if isinstance(message, Handoff) and message.epoch == self._epoch:
            self._route(message, self._pauses.arrival(self.now()))

    def _route(self, handoff: Handoff, arrived: float | None = None) -> None:
        flight = self._flights.get(handoff.serial)
        if flight is None or len(flight.visits) + len(handoff.visits) != handoff.hop:
            return  # a duplicate
        flight.visits += handoff.visits
        handoff, arrived = replace(handoff, visits=[]), arrived or self.now()
        if handoff.hop == len(self._hops):
            if handoff.serial == next(iter(self._flights)):
                self._land(self._flights.pop(handoff.serial), arrived)
        elif isinstance(hop := self._hops[handoff.hop], Segment):
            hop.take(handoff, arrived)
        else:
            self._bus.publish(subjects.stage(hop.offer.stage), handoff)

    def _land(self, flight: _Flight, arrived: float) -> None:
        self._stalled_ticks = 0
        if flight.window is None:
            if self._probe.returned(self.now()):
                self._probe_links()
            return
        clocks = [hop.clock.ahead_s if isinstance(hop, Post) else None for hop in self._hops]
        result = join(flight.visits, clocks, flight.submitted, arrived, self.now())
        if self._masks and NO_TOKEN in result.tokens:
            self._resend_masks(flight.window, result)
        self._on_results([result])

    def _resend_masks(self, window: Window, result: WindowResult) -> None:
        """A mask that is late may have been lost, and nobody would make it again."""
        outputs = zip(window.outputs, result.tokens, strict=True)
        for sequence in {output.sequence for output, token in outputs if token == NO_TOKEN}:
            if masks := self._masks.get(sequence):
                self.send_masks(masks)

    def _fail(self, failure: Failure) -> None:
        self._on_results([WindowResult(0, error=failure)])

    def _follow_roster(self) -> None:
        if self._epoch is not None and self._epoch != self.roster.epoch:
            self._epoch, self._flights, self._masks = None, {}, {}
            for segment in self._segments:
                segment.start_over()
            if self._is_whole.is_set():
                self._is_whole.clear()
                self.on_outage(True)
        if self._epoch is None and self._hops and self.roster.is_ready:
            self._epoch, self._next_serial, self._probe = self.roster.epoch, 0, LinkProbe()
            self._probe_links()

    def _probe_links(self) -> None:
        if paddings := self._probe.next_round(self.now()):
            for padding in paddings:
                self._launch(None, padding)
        else:
            self._is_whole.set()
            self.on_outage(False)

    def _tick(self) -> None:
        self._pauses.tick(self.now())
        self.roster.tick(is_idle=not self._flights and not self.has_work())
        progress = [post.status.progress for post in self.roster.posts if post.status]
        is_moving = progress != self._progress or any(s.has_windows for s in self._segments)
        self._progress = progress
        self._stalled_ticks = self._stalled_ticks + 1 if self._flights and not is_moving else 0
        if self._stalled_ticks >= STALLED_TICKS:
            log.warning("a window was lost between the stages; they start over")
            self._stalled_ticks = 0
            self.roster.new_epoch()
