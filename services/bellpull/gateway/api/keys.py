"""API keys. A key is also a tenant: it has its own place in the queue and its own cached pages."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bellpull.gateway.api import pages
from bellpull.gateway.api.errors import error_response
from bellpull.gateway.errors import ApiError

HEALTH_PATHS = ("/health", "/v1/health")


def _tenant_of(key: str) -> str:
    """It travels on the bus, so it is slow to turn back into the key."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"bellpull tenant", 20_000, 12).hex()


class KeyCheck:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._tenants = {hashlib.sha256(key.encode()).digest(): _tenant_of(key) for key in keys}

    def _find(self, headers: Headers) -> str | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        found = None
        for key in offered:
            # Digests are all one length, and every one is compared, so time tells nothing.
            digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
            for known, tenant in self._tenants.items():
                if hmac.compare_digest(digest, known):
                    found = tenant
        return found

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        tenant: str | None = ""
        if self._tenants and path not in HEALTH_PATHS and not pages.is_open(path):
            tenant = self._find(Headers(scope=scope))
        if tenant is None:
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            refusal = error_response(ApiError(401, message, "invalid_api_key"), path)
            await refusal(scope, receive, send)
            return
        scope["state"] = {**scope.get("state", {}), "tenant": tenant}
        await self._app(scope, receive, send)
