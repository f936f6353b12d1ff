"""A request, whatever API dialect it came in, and the checks that do not depend on the dialect."""

from dataclasses import dataclass, field

from bellpull.gateway.catalog import Model
from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.markup.base import Expected
from bellpull.gateway.offload import offload
from bellpull_schemas.messages import Sampling, Tile


@dataclass(frozen=True)
class Ask:
    model: Model
    prompts: list[list[int]]
    sampling: Sampling
    choices: int = 1  # for each prompt
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    scores_prompt: bool = False
    is_seeded: bool = True  # whether the client chose the seed
    expected: Expected | None = None  # of a chat's reply
    tiles: list[Tile] = field(default_factory=list)

    def __post_init__(self) -> None:
        model = self.model
        for prompt in self.prompts:
            if not prompt:
                raise bad_request("the prompt is empty; send at least one token", "prompt")
            if len(prompt) + (self.max_tokens != 0) > model.longest:
                raise _too_long(model, f"{len(prompt)} tokens")
            check_tokens(model, prompt, "prompt")


def check_tokens(model: Model, tokens: list[int], param: str) -> None:
    size = model.language.vocabulary
    if tokens and (min(tokens) < 0 or max(tokens) >= size):
        token = next(token for token in tokens if not 0 <= token < size)
        message = f"`{param}` has the token {token}; this model's go from 0 to {size - 1}"
        raise bad_request(message, param)


def _too_long(model: Model, length: str) -> ApiError:
    what, flag = "this model's context", "--ctx-size"
    if model.kv_tokens < model.context:
        what, flag = "the KV pool", "--kv-tokens"
    message = (
        f"prompt is {length}, but {what} is {model.longest} tokens, reply included; "
        f"shorten it or raise {flag}"
    )
    return bad_request(message, "prompt", "context_length_exceeded")


def encode(model: Model, text: str, with_bos: bool = True) -> list[int]:
    tokenizer = model.language.tokenizer
    # Megabytes would take seconds to count exactly.
    if len(text) > 64 * model.longest and len(text) > tokenizer.longest_token * model.longest:
        raise _too_long(model, f"at least {len(text) // tokenizer.longest_token} tokens")
    return tokenizer.encode(text, with_bos)


async def encode_text(model: Model, text: str) -> list[int]:
    return await offload(len(text), lambda: encode(model, text))
