"""Says why a request has no route: another method, a feature that Bellpull lacks, or a mistake."""

import re

from bellpull.gateway.errors import ApiError, quoted
from bellpull.gateway.http.pages.routes import is_public

# Other servers' routes, without their /v1 or /v2, and what a client of them should know.
_FEATURES = {
    "/pooling|/classify|/score": "Bellpull has /v1/embeddings and /v1/rerank; use one of those",
    "/lora-adapters|/(un)?load_lora_adapter": (
        "an adapter is given with --lora, and each request picks its own, by `model` or `lora`"
    ),
    "/models(/sse)?": "Bellpull downloads and deletes no models on request; use `bellpull pull`",
    "/props": "Bellpull's settings cannot be changed while it runs; see --default",
    r"/slots/\d+": "Bellpull cannot save, restore or erase a slot; its prefix cache is automatic",
    "/stream|/streams/lookup|/chat/completions/control": (
        "Bellpull cannot resume or steer a stream; close it, and send the request again"
    ),
    "/tools|/cors-proxy": "Bellpull runs no tools and is no proxy; run them in the client",
    "/(audio|images|videos|realtime|moderations)(/.*)?": "Bellpull makes only text and vectors",
    "/(files|batches|messages/batches|conversations|responses/resp_[^/]*)(/.*)?": (
        "Bellpull stores nothing; send each request whole"
    ),
    "/responses/compact": "Bellpull does not compact a history; ask the model for a summary",
    "/api/(push|create|copy|delete|blobs/.*)": (
        "Bellpull changes no models on request; use `bellpull pull` and --config"
    ),
}


def absent_feature(path: str) -> ApiError | None:
    for pattern, message in _FEATURES.items():
        if re.fullmatch(f"(/v[12])?({pattern})", path):
            return ApiError(501, message, "not_supported")
    return None


def no_route(method: str, path: str, allowed: str | None, has_pages: bool) -> ApiError:
    """`allowed` has the methods that the path does take."""
    if error := absent_feature(path):
        return error
    if allowed:
        message = f"{quoted(path)} takes {allowed}, not {method}"
        return ApiError(405, message, "method_not_allowed")
    advice = "try POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
    if path.startswith("/v1/v1/"):
        advice = "this client adds /v1 itself, so take it off the base URL"
    elif is_public(path) and not has_pages:
        advice = "the pages are turned off by --no-webui"
    return ApiError(404, f"there is no route {quoted(path)}; {advice}", cause="no such route")
