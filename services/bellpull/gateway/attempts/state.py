"""What the failover keeps between attempts, and the events that it reports."""

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry.context import Context

from bellpull.gateway.errors import ApiError
from bellpull.gateway.observability.sequence_stats import SequenceStats
from bellpull_schemas.messages import Logprob, Lookups, Record, Submit


class Submission(Struct, eq=False):
    """One prompt of a request, with a sequence for each choice."""

    submit: Submit  # with no attempts
    trace: Context
    is_open_ended: bool  # only the context limits its replies
    pixels: dict[bytes, bytes]  # of its tiles, by digest
    submitted: float = 0.0
    sequences: list["TrackedSequence"] = []  # the unfinished ones
    is_accepted: bool = False  # it can no longer be refused for a full queue
    is_unanswered: bool = False  # no allocator or engine has named it since it was last sent


class TrackedSequence(Struct, eq=False):
    submission: Submission
    index: int  # among all the sequences of its request
    choice: int  # sequences with one seed differ by this
    position: int  # of the next token that is wanted
    stats: SequenceStats | None = None  # None while no client waits for it
    generated: list[int] = []
    attempt: int = -1  # -1 while it waits to be sent
    queue: str | None = None  # the allocator's queue that has this attempt
    engine: str | None = None  # that runs this attempt
    fingerprint: str | None = None  # of the engine that made its last token
    had_slot: bool = False
    was_lost: bool = False  # with an engine, since its last token; a yield is no loss
    lost_engines: set[str] = set()  # since its last token
    is_stopped: bool = False  # its text is complete, and only its record is awaited
    recoveries: int = 0
    _yielded: Record | None = None  # the sum of its attempts that yielded after a token
    _lookups: Lookups | None = None

    def add_record(self, record: Record) -> Record:
        """Counts an attempt that has ended, and returns the sum of all attempts so far."""
        if record.lookups:
            self._lookups = record.lookups + (self._lookups or Lookups())
        if earlier := self._yielded:  # reading the prompt again counts as time spent on the reply
            record = replace(
                earlier,
                finish=record.finish,
                predicted_ms=earlier.predicted_ms + record.prompt_ms + record.predicted_ms,
                drafted=earlier.drafted + record.drafted,
                accepted=earlier.accepted + record.accepted,
            )
        if record.finish == "yielded" and self.generated:
            self._yielded = record
        return replace(record, lookups=self._lookups)


class Accepted(Struct):
    submission: Submission


class Tokens(Struct):
    """Each token of a sequence is reported once, in order."""

    submission: Submission
    sequence: TrackedSequence
    tokens: list[int]
    logprobs: list[Logprob]
    in_prompt: int  # so many of the first tokens are the prompt's, which is being scored
    ends: bool  # the last is the end-of-text token


class Finished(Struct):
    submission: Submission
    sequence: TrackedSequence
    record: Record


class Failed(Struct):
    """Whoever reads this must `abandon` the submission."""

    submission: Submission
    error: ApiError


Event = Accepted | Tokens | Finished | Failed
