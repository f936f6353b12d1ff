"""The sequences of one prompt, as the gateway keeps them between attempts."""

from dataclasses import dataclass, field
from typing import Protocol

from opentelemetry.context import Context

from bellpull.gateway.errors import ApiError
from bellpull.gateway.fleet.wait import Wait
from bellpull.telemetry.stalls import StallDetector
from bellpull_schemas.messages import Logprob, Lookups, Record, Submit


class Listener(Protocol):
    def on_accepted(self) -> None:
        """The allocator or an engine has the job, so it will not be refused any more."""

    def on_tokens(
        self, track: "Track", tokens: list[int], logprobs: list[Logprob], ends: bool
    ) -> bool:
        """The tokens from `track.position` on, each exactly once. False cuts the sequence.

        `ends` says that the last of them is the end-of-text token.
        """

    def on_end(self, track: "Track", record: Record) -> None: ...

    def on_error(self, error: ApiError) -> None:
        """Ends all of the job's sequences."""


@dataclass(eq=False, slots=True)
class Job:
    submit: Submit  # with no attempts
    listener: Listener
    trace: Context
    submitted: float
    is_open_ended: bool = False  # only the context limits its replies
    pixels: dict[bytes, bytes] = field(default_factory=dict)  # of its tiles, by digest
    tracks: list["Track"] = field(default_factory=list)
    is_accepted: bool = False
    unanswered_since: int | None = None  # the tick of its oldest attempt that nobody has named


@dataclass(eq=False, slots=True)
class Track:
    job: Job
    choice: int
    position: int  # of the next token that is wanted
    stalls: StallDetector
    heard: float  # when its attempt was submitted, or last made progress
    generated: list[int] = field(default_factory=list)
    attempt: int = -1  # while it is still to be sent
    sent_tick: int | None = None  # until the attempt is first named
    line: str | None = None  # at an allocator, where this attempt waits
    engine: str | None = None  # that has this attempt
    fingerprint: str | None = None  # of the engine that made its last token
    wait: Wait | None = None
    silent_ticks: int = 0
    had_slot: bool = False
    was_lost: bool = False  # its last attempt was, and did not just yield
    recoveries: int = 0
    yielded: Record | None = None  # what its attempts that yielded after a token have cost
    lookups: Lookups | None = None  # of its attempts that have ended, with or without a token
    fruitless_engines: set[str] = field(default_factory=set)  # lost since its last token
    is_cut: bool = False

    def count_lookups(self, record: Record) -> None:
        if record.lookups:
            self.lookups = record.lookups + (self.lookups or Lookups())
