"""What the dialects' replies have in common."""

import secrets
from typing import Any

import msgspec

from bellpull.gateway.observability.totals import Totals
from bellpull.gateway.text.tokenizer import Tokenizer

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + data_event({"type": kind, **fields})


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token that is only part of a character is spelt out, so that no two look alike."""
    data = tokenizer.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_entry(tokenizer: Tokenizer, token: int, logprob: float) -> Json:
    data = list(tokenizer.bytes_of(token))
    return {"token": token_text(tokenizer, token), "logprob": logprob, "bytes": data}


def encoded(entry: object) -> msgspec.Raw:
    """For what is repeated or plentiful. As Python objects it would take ten times the memory."""
    return msgspec.Raw(msgspec.json.encode(entry))


def timings(totals: Totals) -> Json:
    def phase(name: str, tokens: int, ms: float, per_second: float) -> Json:
        return {
            f"{name}_n": tokens,
            f"{name}_ms": round(ms, 3),
            f"{name}_per_token_ms": round(1e3 / per_second, 3) if per_second else 0.0,
            f"{name}_per_second": round(per_second, 2),
        }

    computed = totals.prompt_tokens - totals.cached_tokens
    found = {
        "cache_n": totals.cached_tokens,
        **phase("prompt", computed, totals.prompt_ms, totals.prompt_per_second),
        **phase("predicted", totals.tokens, totals.predicted_ms, totals.predicted_per_second),
    }
    if lookups := totals.lookups:
        found["moe_cache_hits"] = lookups.hits
        found["moe_cache_misses"] = lookups.misses
        found["moe_cache_uploaded_bytes"] = lookups.loaded_bytes
    if totals.drafted:
        found["draft_n"], found["draft_n_accepted"] = totals.drafted, totals.accepted
    return found
