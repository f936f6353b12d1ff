"""Who is asking, and what their request is charged with, for whatever code works on it."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from bellpull.gateway.errors import ApiError
from bellpull.gateway.limits.budget import Charge


class Client(NamedTuple):
    tenant: str = ""  # stands for its key; it has cached pages of its own
    owner: str = ""  # gets a fair share: the tenant, or without keys its address
    name: str = ""
    sees_all: bool = True  # other tenants' requests
    most_sequences: int = 0  # these two are 0 for no limit
    tokens_per_minute: int = 0

    def sees(self, tenant: str) -> bool:
        return self.sees_all or tenant == self.tenant


@dataclass
class Visit:
    """One HTTP request."""

    client: Client = field(default_factory=Client)
    id: str = ""
    trace_id: str = ""
    error: ApiError | None = None  # that it ended with
    body_bytes: int = 0
    parsed: Counter[str] = field(default_factory=Counter)  # JSON values, by their kind
    charges: dict[str, Charge] = field(default_factory=dict)  # by purpose

    def release(self, *purposes: str) -> None:
        for purpose in purposes:
            if charge := self.charges.pop(purpose, None):
                charge.release()


CURRENT: ContextVar[Visit] = ContextVar("visit")


def current() -> Visit:
    """Outside a request, as at start-up, a new one."""
    return CURRENT.get(None) or Visit()
