"""A request, whatever API dialect it came in, and the checks that do not depend on the dialect."""

from dataclasses import dataclass, field

from bellpull.gateway.catalog import Model
from bellpull.gateway.errors import ApiError, bad_request, loggable_bad_request, quoted
from bellpull.gateway.output.markup.base import Expected
from bellpull_schemas.messages import Sampling, Tile
from bellpull_schemas.pages import short_chain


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
    pixels: dict[bytes, bytes] = field(default_factory=dict)  # of the tiles, by digest
    _hashes: dict[str, list[list[int]]] = field(default_factory=dict, init=False)  # by tenant

    def __post_init__(self) -> None:
        model = self.model
        for prompt in self.prompts:
            if not prompt:
                raise loggable_bad_request("the prompt is empty; send at least one token", "prompt")
            if len(prompt) + (self.max_tokens != 0) > model.longest:
                raise _too_long(model, f"{len(prompt)} tokens")
            check_tokens(model, prompt, "prompt")

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def most_tokens(self, prompt: list[int]) -> int:
        room = self.model.longest - len(prompt)
        return room if self.max_tokens is None else min(self.max_tokens, room)

    def least_logprobs(self) -> int:
        """That the whole reply is sure to have, alternatives included."""
        if (alternatives := self.sampling.logprobs) is None:
            return 0
        never_stops = self.sampling.ignore_eos and not (self.stops or self.sampling.grammar)
        tokens = sum(map(self.most_tokens, self.prompts)) if never_stops else 0
        tokens += self.prompt_tokens - len(self.prompts) if self.scores_prompt else 0
        return tokens * self.choices * (1 + alternatives)

    def page_hashes(self, tenant: str) -> list[list[int]]:
        """By prompt. The first call takes time, and can be made off the event loop."""
        if tenant not in self._hashes:
            self._hashes[tenant] = [short_chain(tenant, p, self.tiles) for p in self.prompts]
        return self._hashes[tenant]


def check_tokens(model: Model, tokens: list[int], param: str) -> None:
    size = model.language.vocabulary
    if tokens and (min(tokens) < 0 or max(tokens) >= size):
        token = next(token for token in tokens if not 0 <= token < size)
        message = f"`{param}` has the token {quoted(token)}; this model's go from 0 to {size - 1}"
        raise bad_request(message, param)


def _too_long(model: Model, length: str) -> ApiError:
    what, flag = "this model's context", "--ctx-size"
    if model.kv_tokens < model.context:
        what, flag = "the KV pool", "--kv-tokens"
    message = (
        f"prompt is {length}, but {what} is {model.longest} tokens, reply included; "
        f"shorten it or raise {flag}"
    )
    return loggable_bad_request(message, "prompt", "context_length_exceeded")


def encode(model: Model, text: str, with_bos: bool = True) -> list[int]:
    """A text that is far too long is not counted to its end."""
    tokens: list[int] = []
    for piece in model.language.tokenizer.pieces(text, with_bos):
        if len(tokens) > 2 * model.longest:
            raise _too_long(model, f"at least {len(tokens)} tokens")
        tokens += piece
    return tokens


def encode_all(model: Model, parts: list[str | int]) -> list[int]:
    """Texts and token ids, which make one prompt."""
    tokens: list[int] = []
    for at, part in enumerate(parts):
        if len(tokens) > 2 * model.longest:
            raise _too_long(model, f"at least {len(tokens)} tokens")
        tokens += encode(model, part, with_bos=at == 0) if isinstance(part, str) else [part]
    return tokens
