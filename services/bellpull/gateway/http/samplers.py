"""The sampling fields, which all dialects share, with llama-server's and vLLM's names."""

import contextlib
import logging
import re
import secrets
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Self, get_args

from msgspec.structs import replace
from pydantic import AliasChoices, Field, field_validator

from bellpull.gateway.errors import ApiError, bad_request, quoted
from bellpull.gateway.http.body import Fields, Items, validated
from bellpull.gateway.http.openapi import shape
from bellpull.gateway.limits.offload import SMALL, offload
from bellpull.gateway.prompt.breakers import breakers_for
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.text import json_text
from bellpull_schemas.sampling import BANNED, Breakers, SamplerName, Sampling

MAX_BIASES = 4096
MAX_BIASED_CHARACTERS = 64
MAX_BREAKERS = 64
MAX_BREAKER_CHARACTERS = 40
MAX_SAMPLER_NAMES = 64  # in `samplers`, the unsupported ones included

log = logging.getLogger(__name__)

LLAMA_ORDER: list[SamplerName] = list(get_args(SamplerName))
_LETTERS = {
    **{"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typical_p"},
    **{"p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature"},
}
_OTHER_NAMES = {
    **dict.fromkeys(("typ_p", "typ", "typical"), "typical_p"),
    **{"temp": "temperature", "nucleus": "top_p", "top_nsigma": "top_n_sigma"},
}
# Unsupported samplers, which front ends list in `samplers` even when they are off.
_ABSENT = ("tfs_z", "tfs", "adaptive_p", "infill")

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Breaker = Annotated[str, Field(max_length=MAX_BREAKER_CHARACTERS)]


def aliased(*names: str, **limits: Any) -> Any:
    """A field with several names, of which the first one given counts."""
    return Field(validation_alias=AliasChoices(*names), **limits)


class SamplerFields(Fields):
    max_tokens: int = aliased(
        *("max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"),
        "max_new_tokens",
        default=-1,
        ge=-1,
    )
    seed: int = -1
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: Share = 1.0
    min_p: Share = 0.0
    typical_p: Share = aliased("typical_p", "typical", "typ_p", default=1.0)
    top_n_sigma: float = Field(0.0, le=100)
    xtc_probability: Share = 0.0
    xtc_threshold: Share = 0.1
    repeat_penalty: float = aliased(
        "repeat_penalty", "repetition_penalty", "rep_pen", default=1.0, ge=0.01, le=100
    )
    repeat_last_n: int = Field(64, ge=-1)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    dry_multiplier: float = Field(0.0, ge=0, le=100)
    dry_base: float = Field(1.75, le=100)
    dry_allowed_length: int = Field(2, ge=0, lt=2**31)
    dry_penalty_last_n: int = Field(64, ge=-1)
    dry_sequence_breakers: Items[Breaker] = Field(["\n", ":", '"', "*"], max_length=MAX_BREAKERS)
    samplers: Items[SamplerName] = Field([], max_length=2 * len(LLAMA_ORDER))
    logit_bias: Annotated[Any, shape(dict[str, float] | list[tuple[int | str, float | bool]])] = ()
    ignore_eos: bool = False

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _list_in_a_string(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        with contextlib.suppress(ValueError):
            if isinstance(listed := json_text.loads(value), list):
                return listed
        return value.split(",", MAX_BREAKERS)

    @field_validator("samplers", mode="before")
    @classmethod
    def _usual_names(cls, value: Any) -> Any:
        """A list, names between semicolons, or a letter for each."""
        if isinstance(value, str):
            is_letters = value not in _OTHER_NAMES and not value.strip("".join(_LETTERS))
            words = (match[0] for match in re.finditer(r"[^;,\s]+", value))
            given = map(_LETTERS.get, value) if is_letters else words
            value = list(islice(given, MAX_SAMPLER_NAMES + 1))
        if not isinstance(value, list) or len(value) > MAX_SAMPLER_NAMES:
            return value
        if not all(isinstance(name, str) for name in value):
            return value
        names = [name.lower().replace("-", "_") for name in value]
        return [_OTHER_NAMES.get(name, name) for name in names if name not in _ABSENT]

    def with_defaults(self, model: ServedModel, flags: dict[str, Any]) -> Self:
        """The request wins over --default, and that over the model's own settings."""
        defaults = _model_defaults(model.card) | flags
        for name in defaults.keys() & type(self).model_fields.keys():
            if name == "chat_template_kwargs":
                setattr(self, name, defaults[name] | getattr(self, name))
            elif name not in self.model_fields_set:
                vars(self)[name] = defaults[name]  # `setattr` would mark it as the request's own
        return self

    def limit(self) -> int | None:
        return None if self.max_tokens < 0 else self.max_tokens

    @property
    def is_seeded(self) -> bool:
        return self.seed not in (-1, 2**32 - 1)  # the second is llama-server's -1

    def _biased_tokens(self, model: ServedModel, key: Any) -> list[int]:
        vocabulary = model.card.vocabulary
        if isinstance(key, str | int) and len(text := str(key)) <= MAX_BIASED_CHARACTERS:
            # An object's keys are all strings, so there a number is an id.
            is_id = isinstance(self.logit_bias, dict) and re.fullmatch(r"\s*-?\d+\s*", text)
            if isinstance(key, str) and not is_id:
                return model.card.tokenizer.encode(key, with_bos=False)
            if text.strip().isdecimal() and int(text) < vocabulary:
                return [int(text)]
        advice = f"use ids from 0 to {vocabulary - 1}, or up to {MAX_BIASED_CHARACTERS} characters"
        raise bad_request(f"`logit_bias` has the key {quoted(key)}; {advice}", "logit_bias")

    def _biases(self, model: ServedModel) -> list[tuple[int, float]]:
        """As {id or text: bias}, or as [[id or text, bias]], where `false` bans."""
        given = self.logit_bias
        too_many = f"`logit_bias` must map at most {MAX_BIASES} token ids to numbers"
        if not isinstance(given, dict | list | tuple) or len(given) > MAX_BIASES:
            raise bad_request(too_many, "logit_bias")
        biases: dict[int, float] = {}
        for pair in given.items() if isinstance(given, dict) else given:
            key, bias = pair if isinstance(pair, list | tuple) and len(pair) == 2 else (pair, None)
            tokens = self._biased_tokens(model, key)
            if not isinstance(bias, int | float) or bias is True or bias != bias:
                message = f"`logit_bias` gives {quoted(key)} {quoted(bias)}; use a number"
                raise bad_request(message, "logit_bias")
            bias = BANNED if bias is False else float(max(BANNED, min(bias, -BANNED)))
            biases |= dict.fromkeys(tokens, bias)
        if len(biases) > MAX_BIASES:
            raise bad_request(too_many, "logit_bias")
        return list(biases.items())

    async def sampling(self, model: ServedModel, logprobs: int | None, grammar: str) -> Sampling:
        def last(count: int) -> int:
            return model.longest if count < 0 else min(count, model.longest)

        card = model.card
        breakers: list[Breakers] = []
        if self.dry_multiplier:
            given = (card.tokenizer, card.vocabulary, self.dry_sequence_breakers)
            breakers = await offload(SMALL, lambda: breakers_for(*given))
        # A field that `Sampling` has too goes in as it is, unless it is set below.
        shared = SamplerFields.model_fields.keys() & Sampling.__struct_fields__
        return replace(
            Sampling(**{name: getattr(self, name) for name in shared}),
            seed=self.seed % 2**63 if self.is_seeded else secrets.randbits(63),
            top_k=self.top_k if 0 < self.top_k < card.vocabulary else 0,
            top_n_sigma=max(0.0, self.top_n_sigma),
            repeat_last_n=last(self.repeat_last_n),
            dry_base=self.dry_base if self.dry_base >= 1 else 1.75,  # as llama-server takes it
            dry_last_n=last(self.dry_penalty_last_n),
            dry_breakers=breakers,
            order=self.samplers or None,
            logit_bias=await offload(SMALL * bool(self.logit_bias), lambda: self._biases(model)),
            logprobs=logprobs,
            grammar=grammar,
        )


@lru_cache(64)
def _model_defaults(card: ParsedCard) -> dict[str, Any]:
    """Those of the model's own sampling settings that are valid as a request's fields."""
    usable = {}
    for name, value in card.sampling.items():
        try:
            usable[name] = getattr(validated({name: value}, SamplerFields), name)
        except ApiError as error:
            log.warning("a sampling setting of the model is left out: %s", error.message)
    return usable
