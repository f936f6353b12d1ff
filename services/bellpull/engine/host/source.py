"""What a host knows of a model before it loads it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.loading.room import Footprint, Room
from bellpull.engine.store.base import Store
from bellpull_schemas.hosts import ModelFacts


class Need(NamedTuple):
    """How a model would fit the memory that is free now."""

    footprint: Footprint
    problem: str | None  # why it does not fit
    missing_bytes: int  # for its weights alone
    is_roomy: bool  # whether it would get its best device, and a KV pool of a useful size


@dataclass(eq=False)
class ModelSource:
    """Each of its functions may raise SetupError."""

    name: str
    load: Callable[[Room, str], Awaitable[LoadedModel]]  # also given the id of its engine
    # A host with a single pinned model uses neither of these two.
    size_up: Callable[[Room], Awaitable[Need]] | None = None
    read_facts: Callable[[], Awaitable[ModelFacts]] | None = None
    is_pinned: bool = True
    adapters: list[str] = field(default_factory=list)
    store: Store | None = None
    waits_for: Callable[[], str] = str  # the remote stages that it lacks while it loads
    version: object = None  # of its files, if it is from a folder of models
