"""A request, whatever API dialect it came in, and the checks that do not depend on the dialect."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from bellpull.gateway.catalog import Model
from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.offload import SMALL, offload
from bellpull_schemas.messages import Sampling


@dataclass(frozen=True)
class Ask:
    model: Model
    prompts: list[list[int]]
    sampling: Sampling
    choices: int = 1  # for each prompt
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    scores_prompt: bool = False
    starts_text: bool = False  # whether a reply is a text of its own, and not a continuation

    def __post_init__(self) -> None:
        model, size = self.model, self.model.language.vocabulary
        for prompt in self.prompts:
            if not prompt:
                raise bad_request("the prompt is empty; send at least one token", "prompt")
            if len(prompt) + (self.max_tokens != 0) > model.longest:
                raise _too_long(model, f"{len(prompt)} tokens")
            if min(prompt) < 0 or max(prompt) >= size:
                token = next(token for token in prompt if not 0 <= token < size)
                message = f"the prompt has the token {token}; this model's go from 0 to {size - 1}"
                raise bad_request(message, "prompt")


def _too_long(model: Model, length: str) -> ApiError:
    what, flag = "this model's context", "--ctx-size"
    if model.kv_tokens < model.context:
        what, flag = "the KV pool", "--kv-tokens"
    message = (
        f"prompt is {length}, but {what} is {model.longest} tokens, reply included; "
        f"shorten it or raise {flag}"
    )
    return bad_request(message, "prompt", "context_length_exceeded")


def _encode(model: Model, text: str) -> list[int]:
    tokenizer = model.language.tokenizer
    # Megabytes would take seconds to count exactly.
    if len(text) > 64 * model.longest and len(text) > tokenizer.longest_token * model.longest:
        raise _too_long(model, f"at least {len(text) // tokenizer.longest_token} tokens")
    return tokenizer.encode(text)


async def encode_text(model: Model, text: str) -> list[int]:
    return await offload(len(text), lambda: _encode(model, text))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


async def encode_chat(
    model: Model, messages: list[dict[str, Any]], variables: dict[str, Any]
) -> list[int]:
    """Only the template's own markers are control tokens. The user's are text."""

    def render() -> list[int]:
        hidden = _map_strings([messages, variables], model.language.tokenizer.hide_markers)
        return _encode(model, model.language.template.render(*hidden))

    # Never on the loop, however short: the template itself may be slow.
    return await offload(SMALL + len(msgspec.json.encode([messages, variables])), render)
