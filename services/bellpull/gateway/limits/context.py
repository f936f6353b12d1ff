"""Who sent the current HTTP request, and what it has been charged with."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from opentelemetry.context import Context

from bellpull.gateway.errors import ApiError
from bellpull.gateway.limits.budget import Budget, Charge, MemoryBudget


class Client(NamedTuple):
    tenant: str = ""  # a digest of the API key; cached pages are shared only within one
    owner: str = ""  # who gets a fair share: the tenant, or without keys the client's address
    name: str = ""
    sees_all: bool = True  # other tenants' requests
    max_sequences: int = 0  # these two are 0 for no limit
    tokens_per_minute: int = 0

    def sees(self, tenant: str) -> bool:
        return self.sees_all or tenant == self.tenant


@dataclass
class RequestContext:
    client: Client = field(default_factory=Client)
    arrived: float | None = None  # on the event loop's clock
    id: str = ""
    trace_id: str = ""
    trace: Context | None = None  # inside its span, if it has one
    model_wait_s: float = 0.0
    error: ApiError | None = None  # that it ended with
    body_bytes: int = 0
    parsed: Counter[str] = field(default_factory=Counter)  # JSON values, by their kind
    charges: dict[str, Charge] = field(default_factory=dict)  # by purpose

    def id_headers(self) -> dict[str, str]:
        return {"x-trace-id": self.trace_id, "x-request-id": self.id}

    async def charge(self, purpose: str, budget: Budget | MemoryBudget, amount: int) -> None:
        """Waits for the amount, and holds it in place of any earlier charge for this purpose."""
        charge = await budget.take(self.client.owner, amount)
        self.release(purpose)
        self.charges[purpose] = charge

    def release(self, *purposes: str) -> None:
        for purpose in purposes:
            if charge := self.charges.pop(purpose, None):
                charge.release()


CURRENT: ContextVar[RequestContext] = ContextVar("request")


def request_context() -> RequestContext:
    """Outside a request, as at start-up, a new one."""
    return CURRENT.get(None) or RequestContext()
