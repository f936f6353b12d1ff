"""The messages between an engine and its stages in other processes.

A window's way is a list of *hops*: each remote stage is one, and so is each run of consecutive
stages in the engine's own process. An *epoch* is the time for which that way stays whole.
"""

# ruff: noqa: RUF012 (ruff cannot see that a Message is a Struct, whose defaults are copied)

from typing import Literal

from msgspec import Struct

from bellpull_schemas.messages import Id, Message
from bellpull_schemas.sampling import Count
from bellpull_schemas.window import Masks, StageTiming, Window, WindowResult


class Layers(Struct, frozen=True):
    """What a stage holds: layers [first, end), and its part of the pools' entries."""

    first: Count
    end: Count
    pages: Count
    sliding_pages: Count = 0
    states: Count = 0
    cache_type: Literal["f16", "q8_0"] = "f16"
    expert_slots: Count = 0  # 0 for all of its experts
    context: Count = 0  # the one that was asked for, which picks LongRoPE's factors
    drafts: bool = False  # whether the last stage loads the model's own draft layer


class Hardware(Struct):
    """A stage's device, as an engine needs to know it to choose a split."""

    description: str
    numerics: str  # its part of a fingerprint
    free_bytes: int
    sample_s: float  # what a fixed sample of the model's layers takes on it
    is_gpu: bool = False
    matrix_bytes: dict[str, int] = {}  # in its memory, by "TYPE ROWS COLUMNS"
    cached_numerics: str = ""  # in place of `numerics`, if it has an expert cache


class StageOffer(Message):
    """A stage that serves no engine. Repeated every tick."""

    stage: Id
    host: str
    service: str  # its name in traces
    model: str
    weights: str  # a digest, as in a fingerprint
    kernel_version: int
    hardware: Hardware
    loaded: Layers | None = None  # what it still holds from its last engine
    adapters: list[str] = []  # their digests, in the order of the numbers that windows give them


class Assignment(Message):
    """Takes a stage, and keeps it. Repeated every tick, and answered at once by a StageStatus."""

    engine: Id
    epoch: Count
    hop: Count
    next: Id  # the stage or the engine that its windows go on to
    layers: Layers
    sent: float  # on the engine's clock


class Release(Message):
    """Sets a stage free."""

    engine: Id
    epoch: Count


class OfferRefusal(Message):
    """Tells a stage why an engine that needs one does not take it."""

    engine: Id
    reason: str


class StageStatus(Message):
    """The answer to an Assignment."""

    stage: Id
    epoch: Count
    # "taken" is by another engine. With "failed" it is hung, or is ending.
    state: Literal["loading", "ready", "taken", "failed"]
    asked: float = 0.0  # the Assignment's `sent`
    answered: float = 0.0  # on the stage's clock
    progress: int = 0  # it rises while the stage works on windows
    is_draining: bool = False
    is_memory_short: bool = False
    warm_up: list[tuple[int, list[StageTiming]]] = []  # rows and timings of some first windows
    error: str = ""


class Visit(Struct, array_like=True):
    """What one hop made of a window. All times are on the clock of that hop's process."""

    result: WindowResult
    arrived: float
    left: float


class Handoff(Message):
    """A window on its way to a hop, or after the last one to its engine."""

    engine: Id
    epoch: Count
    serial: int  # from 0 in each epoch, so that a loss shows
    hop: Count
    window: Window
    visits: list[Visit] = []  # since it last left the engine
    padding: bytes = b""  # to measure the links


class StageMasks(Message):
    """A grammar's masks, which go straight to the last stage."""

    engine: Id
    epoch: Count
    masks: Masks
