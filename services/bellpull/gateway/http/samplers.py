"""The sampling fields, which all dialects share, with llama-server's and vLLM's names."""

import contextlib
import logging
import re
import secrets
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, get_args

from pydantic import AliasChoices, Field, field_validator

from bellpull.gateway.catalog import Language, Model
from bellpull.gateway.errors import ApiError, bad_request, quoted
from bellpull.gateway.http.body import Fields, Items, validated
from bellpull.gateway.limits.offload import SMALL, offload
from bellpull.gateway.prompt.breakers import breakers_for
from bellpull.gateway.text import json_text
from bellpull_schemas.messages import Breakers, SamplerName, Sampling

MAX_BIASES = 4096
MAX_BIASED_CHARACTERS = 64
MAX_BREAKERS = 64
MAX_BREAKER_CHARACTERS = 40
MAX_SAMPLER_NAMES = 64  # as they are given, with those that mean nothing here
BANNED = -1e9

log = logging.getLogger(__name__)

LLAMA_ORDER: list[SamplerName] = list(get_args(SamplerName))
_LETTERS = dict(zip("edskypmxt", LLAMA_ORDER, strict=True))
_OTHER_NAMES = {
    **dict.fromkeys(("typ_p", "typ", "typical"), "typical_p"),
    **{"temp": "temperature", "nucleus": "top_p", "top_nsigma": "top_n_sigma"},
}
# Front ends list these whether or not they are on. Turning one on is refused by its own field.
_ABSENT = ("tfs_z", "tfs", "adaptive_p", "infill")

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Breaker = Annotated[str, Field(max_length=MAX_BREAKER_CHARACTERS)]


def named(*names: str, **limits: Any) -> Any:
    """A field with several names, of which the first one given counts."""
    return Field(validation_alias=AliasChoices(*names), **limits)


class Samplers(Fields):
    max_tokens: int = named(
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
    typical_p: Share = named("typical_p", "typical", "typ_p", default=1.0)
    top_n_sigma: float = Field(0.0, le=100)
    xtc_probability: Share = 0.0
    xtc_threshold: Share = 0.1
    repeat_penalty: float = named(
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
    logit_bias: Any = ()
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

    def limit(self) -> int | None:
        return None if self.max_tokens < 0 else self.max_tokens

    @property
    def is_seeded(self) -> bool:
        return self.seed not in (-1, 2**32 - 1)  # the second is llama-server's -1

    def _biased_tokens(self, model: Model, key: Any) -> list[int]:
        vocabulary = model.language.vocabulary
        if isinstance(key, str | int) and len(text := str(key)) <= MAX_BIASED_CHARACTERS:
            if isinstance(key, str) and isinstance(self.logit_bias, list):
                return model.language.tokenizer.encode(key, with_bos=False)
            if text.strip().isdecimal() and int(text) < vocabulary:
                return [int(text)]
        message = f"`logit_bias` has the key {quoted(key)}; use ids from 0 to {vocabulary - 1}"
        raise bad_request(message, "logit_bias")

    def _biases(self, model: Model) -> list[tuple[int, float]]:
        """As {"id": bias}, or as llama-server's [[id or text, bias]], where `false` bans."""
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

    async def sampling(self, model: Model, logprobs: int | None, grammar: str) -> Sampling:
        def last(count: int) -> int:
            return model.longest if count < 0 else min(count, model.longest)

        language = model.language
        breakers: list[Breakers] = []
        if self.dry_multiplier:
            given = (language.tokenizer, language.vocabulary, self.dry_sequence_breakers)
            breakers = await offload(SMALL, lambda: breakers_for(*given))
        return Sampling(
            seed=self.seed % 2**63 if self.is_seeded else secrets.randbits(63),
            temperature=self.temperature,
            top_k=self.top_k if 0 < self.top_k < language.vocabulary else 0,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            top_n_sigma=max(0.0, self.top_n_sigma),
            xtc_probability=self.xtc_probability,
            xtc_threshold=self.xtc_threshold,
            repeat_penalty=self.repeat_penalty,
            repeat_last_n=last(self.repeat_last_n),
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            dry_multiplier=self.dry_multiplier,
            dry_base=self.dry_base if self.dry_base >= 1 else 1.75,  # as llama-server takes it
            dry_allowed_length=self.dry_allowed_length,
            dry_last_n=last(self.dry_penalty_last_n),
            dry_breakers=breakers,
            order=self.samplers or None,
            logit_bias=await offload(SMALL * bool(self.logit_bias), lambda: self._biases(model)),
            logprobs=logprobs,
            ignore_eos=self.ignore_eos,
            grammar=grammar,
        )


@lru_cache(64)
def models_own(language: Language) -> dict[str, Any]:
    """The sampling settings that came with a model, as far as a request could have them."""
    usable = {}
    for name, value in language.sampling.items():
        try:
            usable[name] = getattr(validated({name: value}, Samplers), name)
        except ApiError as error:
            log.warning("a sampling setting of the model is left out: %s", error.message)
    return usable
