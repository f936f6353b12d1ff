"""The messages that place and run sequences, and the base of all bus messages.

Within one codec version, fields are only added, and only with defaults.
"""

import struct
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from bellpull_schemas.losses import Account
from bellpull_schemas.sampling import Count, Sampling

TICK_S = 0.25  # the beat of all heartbeats, and the unit in which silence is counted

Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]  # safe as part of a subject
# "yielded" is not the end of the sequence: it gave its slot up, or has outgrown this engine.
Finish = Literal["stop", "length", "cancelled", "yielded", "error"]
Task = Literal["generate", "embed", "rerank"]  # what a model is for


class Message(Struct, tag=True, omit_defaults=True):
    """A whole bus message, tagged with the name of its class."""


def weights_of(fingerprint: str) -> str:
    """The weights' digest, with which a fingerprint begins. The rest names the arithmetic."""
    return fingerprint.partition("-")[0]


class Tile(Struct):
    """An image or a part of one. It stands for consecutive tokens of the prompt, row by row."""

    position: Count  # of its first token
    digest: bytes  # of its shape and its pixels, which an engine asks for when it encodes them
    height: Count  # in tokens
    width: Count

    @property
    def end(self) -> int:
        return self.position + self.height * self.width


class TileRequest(Message):
    """Asks a gateway for the pixels of a tile in this attempt's prompt."""

    engine: Id
    attempt: int
    digest: bytes


class TilePixels(Message):
    """The answer to a TileRequest."""

    digest: bytes
    pixels: bytes  # RGB, row by row


class Text(Struct, array_like=True, gc=False):
    """A run of a prompt's tokens that gets a vector of its own."""

    tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    second: Count = 0  # in a pair of texts, the position at which the second begins


class AdapterUse(Struct, array_like=True, frozen=True, order=True):
    """A LoRA adapter that a sequence runs with."""

    digest: str
    scale: Annotated[float, Meta(ge=-1e3, le=1e3)] = 1.0


class Attempt(Struct):
    """One try at a sequence. A gateway numbers all its attempts upwards from one counter."""

    id: int
    choice: Count
    generated: list[Count]
    position: Count  # the first position to report; inside the prompt when that is being scored


class Submit(Message):
    """Sequences of one prompt that need slots."""

    gateway: Id
    request: Id
    model: str
    token_ids: str  # see EngineStatus
    tenant: str  # requests share cached pages only within a tenant
    prompt: list[Count]
    page_hashes: list[int]
    max_tokens: Count
    sampling: Sampling
    attempts: list[Attempt]
    admitted: bool = False  # the request was accepted before, so a full queue cannot refuse it
    spare: bool = False  # no client waits for the sequences, so they yield to all others
    images: list[Tile] = []
    resumed: bool = False  # the sequences have had a slot before
    prompt_index: Count = 0  # among the request's prompts
    owner: str = ""  # who gets a fair share: the tenant, or without keys the client's address
    most_slots: Count = 0  # that its owner may hold; 0 for no limit
    room: Count = 0  # the shortest context that an engine may have
    weights: str = ""  # a digest; if given, only an engine with these weights will do
    fingerprint: str | None = None  # of the engine on which the sequences began
    fingerprint_wait_s: float | None = None  # until another fingerprint will do; None is never
    adapters: list[AdapterUse] = []  # sorted
    texts: list[Text] = []  # if given, nothing is sampled, and the record has their vectors


class QueueNews(Message):
    """Changes to the attempts of one gateway that wait at an allocator.

    Each change has the next serial, and the last serial is repeated every tick. So a gateway
    notices any loss, and waiting attempts need never be listed again.
    """

    queue_id: Id  # a new one each time that the gateway begins to have attempts waiting
    serial: int
    queued: list[int] = []
    placed: list[int] = []


class Rejected(Message):
    """The queue is full."""

    attempts: list[int]
    limit: int
    unit: Literal["requests", "sequences"] = "requests"


class Booking(Struct, array_like=True):
    """A slot, and how often the allocator believes it has been used."""

    slot: Count
    uses: int
    evicts: bool = False  # the sequence that has the slot must yield


class Placement(Message):
    """The allocator's choice: one booking for each of the attempts."""

    submit: Submit
    bookings: list[Booking]


class Refusal(Message):
    """A placement that was stale, handed back."""

    engine: Id
    placement: Placement


_ALTERNATIVE = struct.Struct("<If")


class Logprob(Struct, array_like=True, gc=False):
    """A token's log-probability, and the likeliest tokens at its position."""

    value: float
    # Packed, because a gateway may hold millions: a uint32 token and a float32, little-endian.
    alternatives: bytes = b""

    @classmethod
    def of(cls, value: float, top: Iterable[tuple[int, float]]) -> "Logprob":
        return cls(value, b"".join(_ALTERNATIVE.pack(*pair) for pair in top))

    @property
    def count(self) -> int:
        return 1 + len(self.alternatives) // _ALTERNATIVE.size

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(_ALTERNATIVE.iter_unpack(self.alternatives))


class Lookups(Struct, array_like=True):
    """Lookups in the expert cache. Each is one (row, layer, chosen expert)."""

    hits: int = 0
    misses: int = 0
    loaded_bytes: int = 0

    def __add__(self, other: "Lookups") -> "Lookups":
        return Lookups(
            self.hits + other.hits,
            self.misses + other.misses,
            self.loaded_bytes + other.loaded_bytes,
        )


FailureCode = Literal[
    "invalid_sequence",  # a Submit that no gateway should have sent
    "grammar_failed",
    "image_failed",
    "window_failed",  # in the core: a malformed window, a device, or a read of the weights
]


class Failure(Struct):
    """Programs decide by the code. The message is for people."""

    code: FailureCode
    message: str


class Record(Struct):
    """How an attempt ended, and what it cost."""

    finish: Finish
    cached_tokens: int = 0
    prompt_ms: float = 0.0
    predicted_ms: float = 0.0
    error: Failure | None = None  # when `finish` is "error"
    lookups: Lookups | None = None  # for a model with experts
    drafted: int = 0  # tokens that were guessed ahead
    accepted: int = 0  # drafted tokens that were right
    vectors: bytes = b""  # float32, for each of the Submit's texts


class Update(Struct, omit_defaults=True):
    """An attempt's tokens from `position` on. With none, it says that the attempt is alive."""

    attempt: int
    position: Count
    tokens: list[Count] = []
    logprobs: list[Logprob] = []
    record: Record | None = None  # if it says "stop", the last token here is the end of text
    account: Account | None = None  # at the start, the first token and the end, and in a stall


class Frame(Message):
    """News of all of a gateway's sequences on one engine."""

    engine: Id
    fingerprint: str
    sent_s: float  # on the engine's own clock, so only differences mean anything
    updates: list[Update]


class Heartbeat(Message):
    """A gateway is running. Repeated every tick."""

    gateway: Id


class Cancel(Message):
    """Gives attempts up. It is sent again for any that is still reported."""

    gateway: Id
    attempts: list[int]


class EngineStatus(Message):
    """What an engine serves. Repeated every tick."""

    engine: Id
    model: str
    card: str  # digest of its ModelCard
    token_ids: str  # digest of what each id stands for: a sequence can move only within one
    fingerprint: str
    context: int
    kv_tokens: int
    slots: Annotated[int, Meta(ge=1)]
    groups: Annotated[int, Meta(ge=1)]
    stages: int
    draining: bool = False
    started: float = 0.0  # seconds since 1970
    halted: bool = False  # it is hung, has lost a stage, or has closed
    waits_for: str = ""  # once it has lost a stage
    adapters: dict[str, str] = {}  # their digests by their names, in the order of --lora

    @property
    def longest(self) -> int:
        """In tokens, for a prompt and its reply together."""
        return min(self.context, self.kv_tokens)


class KeyUsage(Struct):
    """What the requests of one API key have used."""

    tenant: str
    name: str
    requests: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Usage(Message):
    """What a gateway's clients have used since its last such message."""

    gateway: Id
    spent: dict[str, int]  # tokens, by tenant, of the keys that have a limit on them
    ended: list[KeyUsage]


class CoreClaim(Message):
    """The cores that an engine wants. Sent when that changes, and every tick while it has work."""

    engine: Id
    cores: list[Count]  # those that it may run on
    threads: Count  # 0 when it has no work
    is_fixed: bool = False  # by --threads, so it gives none up


class Slot(Struct, array_like=True, gc=False):
    """A slot as the allocator needs to know it."""

    busy: bool = False
    uses: int = 0
    last_used: int = 0  # an order, not a time
    spare: bool = False  # it is busy with a sequence that gives it up to any other
    owner: int = 0  # the `short_id`s of its sequence's owner and request
    request: int = 0
    served: int = 0  # tokens that the sequence has generated in this slot
    repeated: int = -1  # rows that the sequence recomputed to resume here; -1 in its first slot
    left: int = 0  # tokens until the sequence's limit


class Snapshot(Message):
    """An engine's slots, and the changes to its cached pages since snapshot `serial` - 1."""

    status: EngineStatus
    serial: int
    slots: list[Slot]
    added: list[int] = []
    removed: list[int] = []
    reset: bool = False  # forget all earlier pages first
    prompt_token_s: float = 0.0  # what a prompt token has lately cost
    free_in_s: float = 0.0  # how soon a sequence is likely to end
    rows: int = 0  # computed since the engine started
    free_tokens: int = 0  # of the KV pool, which no sequence holds
    probe: "Probe | None" = None  # that this snapshot answers


class Probe(Message):
    """Asks an engine for a snapshot. An earlier placement that the snapshot lacks was lost."""

    allocator: Id
    tick: int


class Resync(Message):
    """Asks an engine to list its cached pages from the start."""
