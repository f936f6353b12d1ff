"""How a sequence's tokens are sampled. Requests, bus messages and windows all carry this."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
SamplerName = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature"
]


class Breakers(Struct, array_like=True):
    """DRY's sequence breakers as runs of tokens: any of the heads, then any of the tails."""

    heads: list[Count]
    tails: list[list[Count]]


BANNED = -1e9  # the bias in `logit_bias` that keeps a token from being sampled


class ReasoningBudget(Struct, array_like=True):
    """Once a reply has had so many tokens of reasoning, the next one is the closer."""

    tokens: Count
    opener: list[Count]
    closer: Count
    is_open: bool  # by the prompt
    recurs: bool  # whether reasoning can open again once it has closed


class Sampling(Struct, omit_defaults=True):
    """How tokens are sampled."""

    seed: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Count = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repeat_penalty: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    repeat_last_n: Count = 64
    frequency_penalty: Annotated[float, Meta(ge=-1e6, le=1e6)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-1e6, le=1e6)] = 0.0
    logit_bias: list[tuple[Count, Annotated[float, Meta(ge=-1e9, le=1e9)]]] = []
    logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None
    ignore_eos: bool = False
    typical_p: Share = 1.0
    top_n_sigma: Annotated[float, Meta(ge=0, le=1e6)] = 0.0  # 0 is off
    xtc_probability: Share = 0.0
    xtc_threshold: Share = 0.1
    dry_multiplier: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    dry_base: Annotated[float, Meta(ge=1, le=1e6)] = 1.75
    dry_allowed_length: Count = 2
    dry_last_n: Count = 2**31 - 1
    dry_breakers: list[Breakers] = []
    # Only these samplers run, in this order. With None all do, temperature before truncation.
    order: list[SamplerName] | None = None
    grammar: str = ""  # as llguidance takes it
    stop_tokens: list[Count] = []  # end a reply as the model's own do, even with `ignore_eos`
    min_tokens: Count = 0  # until the reply has so many, no token that would end it is sampled
    # The reply never has any of these runs of tokens, because the last token of each is banned.
    bad_words: list[Annotated[list[Count], Meta(min_length=1)]] = []
    reasoning: ReasoningBudget | None = None
