"""The messages of a *host*: a process that has models, and runs an engine for each loaded one."""

from typing import Literal

from msgspec import Struct

from bellpull_schemas.messages import Id, Message, Task

# "waiting" is for memory. "unloading" takes no new requests, and finishes those that it has.
ModelState = Literal["loaded", "loading", "waiting", "unloaded", "unloading", "failed"]


class ModelFacts(Struct, frozen=True):
    """What a model's headers show."""

    task: Task
    family: str
    format: str
    type: str  # of its weights, such as Q4_K_M
    parameters: int
    file_bytes: int
    context: int
    width: int
    modified: int  # seconds since 1970
    takes_images: bool = False
    can_infill: bool = False
    can_reason: bool = False


class Offer(Struct, omit_defaults=True):
    """One of a host's models."""

    name: str
    state: ModelState
    is_pinned: bool  # loaded at the start and never unloaded; the others load on demand
    facts: ModelFacts | None = None  # until they are read, or if they cannot be
    adapters: list[str] = []
    is_too_large: bool = False  # why it has failed, if for lack of memory
    memory_bytes: int = 0  # these two are its weights and its whole KV pool, while it is loaded
    gpu_bytes: int = 0
    loads: int = 0  # these two count since the host started
    unloads: int = 0


class HostStatus(Message):
    """Repeated every tick, and sent at once when a model's state changes."""

    host: Id
    offers: list[Offer]
    is_starting: bool = False  # its pinned models are not all loaded, or its folder is not read
    waits_for: str = ""  # while it starts and lacks remote stages
    error: str = ""  # why it ends without having started
    free_bytes: int = 0


class LoadRequest(Message):
    """Somebody waits for this model. Repeated every tick for as long as that lasts."""

    model: str


class UnloadRequest(Message):
    """Asks for a model to be unloaded, once it has finished the requests that it has."""

    model: str
