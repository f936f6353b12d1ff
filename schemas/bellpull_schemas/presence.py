"""The messages by which a gateway knows every service, and what has become of a silent one."""

from typing import Literal

from msgspec import Struct

from bellpull_schemas.messages import Id, Message

ServiceKind = Literal["gateway", "allocator", "host", "engine", "stage"]
# The last three are a service's last words. An engine is "unloaded" when its host gives its
# model's memory back.
OwnState = Literal[
    "up", "starting", "draining", "hung", "lacks_stage", "stopped", "unloaded", "failed"
]


class Condition(Struct, omit_defaults=True):
    """How a service says that it is."""

    state: OwnState = "up"
    detail: str = ""
    lost_stage: str = ""  # the stage's id, if the state is "lacks_stage"
    queued: int = 0  # a gateway's sequences that wait for a slot, spares aside


class Presence(Message):
    """A service is running. Repeated every tick, and sent at once when its state changes."""

    id: Id
    kind: ServiceKind
    model: str  # of an engine or a stage
    machine: str
    pid: int
    ticks: int  # if they rose during a silence, it was cut off and not frozen
    condition: Condition


class Ping(Message):
    """Needs no answer. NATS itself answers it if the service has no connection any more."""
