"""The messages that tell an operator of engines' slots and metrics."""

# ruff: noqa: RUF012 (ruff cannot see that a Message is a Struct, whose defaults are copied)

from typing import Annotated, Literal

from msgspec import Meta, Struct

from bellpull_schemas.messages import Id, Message


class ReportRequest(Message):
    """Asks an engine for a Report."""

    gateway: Id
    id: int
    with_experts: bool = False  # which takes the engine a moment
    windows_s: Annotated[float, Meta(ge=0, le=60)] = 0.0  # how far back to list windows


class SlotReport(Struct):
    """A slot as an operator sees it."""

    id: int
    group: int
    state: Literal["idle", "waiting", "prefill", "decode"]
    request: str | None = None
    prompt_tokens: int = 0
    generated_tokens: int = 0
    pages: int = 0
    spare: bool = False
    tenant: str = ""


class MetricFamily(Struct):
    """A Prometheus metric, with its samples as (name, labels, value)."""

    name: str
    type: Literal["counter", "gauge", "histogram"]
    help: str
    samples: list[tuple[str, dict[str, str], float]]


class CacheSize(Struct):
    """The decode hit rate that an expert cache of this size would have had lately."""

    mib: int
    experts: int
    hit_rate: float


class ExpertReport(Struct):
    """An engine's expert cache."""

    experts: int
    held: int
    hits: int
    misses: int
    sizes: list[CacheSize]


class WindowReport(Struct, array_like=True):
    """A finished window. Its times are in milliseconds before the report."""

    id: int
    group: int
    decode_rows: int
    prompt_rows: int
    stages: list[tuple[float, float, float]]  # each stage's doorbell, start and end
    links: list[tuple[int, float, float]] = []  # the stage that each leads to, start and end


class StageReport(Struct):
    """A stage that is in another process than its engine."""

    stage: int
    id: Id
    service: str


class Report(Message):
    """An engine's slots and metrics at one moment."""

    id: int
    engine: Id
    model: str
    slots: list[SlotReport]
    metrics: list[MetricFamily]
    experts: ExpertReport | None = None
    windows: list[WindowReport] = []
    remote_stages: list[StageReport] = []
