"""vLLM's fields for what a reply may hold and where it ends, and llama-server's `lora`."""

from collections import defaultdict
from dataclasses import replace
from typing import Annotated

from msgspec import structs
from pydantic import Field

from bellpull.gateway.errors import bad_request, loggable_bad_request
from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.output.processor import TextRules
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import check_tokens
from bellpull_schemas.messages import AdapterUse
from bellpull_schemas.sampling import Sampling

MAX_STOP_TOKENS = 256
MAX_BAD_WORDS = 512
MAX_BAD_WORD_CHARACTERS = 64
MAX_PICKED_ADAPTERS = 8  # each adds to the time of everybody's window
MAX_LISTED_ADAPTERS = 256

BadWord = Annotated[str, Field(max_length=MAX_BAD_WORD_CHARACTERS)]


class AdapterScale(Fields):
    id: int
    scale: float = Field(1.0, ge=-100, le=100)


class AdapterFields(Fields):
    lora: Items[AdapterScale] = Field([], max_length=MAX_LISTED_ADAPTERS)

    def with_adapters(self, model: ServedModel) -> ServedModel:
        digests, scales = list(model.adapters.values()), defaultdict[str, float](float)
        for given in {given.id: given for given in self.lora if given.scale}.values():
            if not 0 <= given.id < len(digests):
                advice = (
                    f"{model.name!r} has {len(digests)} adapters, which GET /lora-adapters lists"
                )
                raise bad_request(f"`lora` has the id {given.id}, but {advice}", "lora")
            scales[digests[given.id]] += given.scale  # two names may be for one adapter
        if scales and model.picked:
            raise bad_request("`model` and `lora` both pick an adapter; use one of them", "lora")
        if len(scales) > MAX_PICKED_ADAPTERS or any(abs(scale) > 100 for scale in scales.values()):
            message = f"`lora` may turn on {MAX_PICKED_ADAPTERS} adapters, at scales up to 100"
            raise loggable_bad_request(message, "lora")
        picked = sorted(AdapterUse(*pair) for pair in scales.items())
        return replace(model, picked=picked) if picked else model


class ReplyRuleFields(Fields):
    stop_token_ids: Items[int] = Field([], max_length=MAX_STOP_TOKENS)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    bad_words: Items[BadWord] = Field([], max_length=MAX_BAD_WORDS)
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int = Field(0, ge=-1)

    def text_rules(self) -> TextRules:
        return TextRules(self.include_stop_str_in_output, self.min_tokens)

    def keep_last(self, model: ServedModel, max_tokens: int | None) -> int:
        """The prompt's tokens to keep, or 0 for all. With -1, it is as many as fit."""
        fitting = max(1, model.longest - (1 if max_tokens is None else max_tokens))
        return fitting if self.truncate_prompt_tokens < 0 else self.truncate_prompt_tokens

    def _bad_runs(self, model: ServedModel) -> list[list[int]]:
        """A word has other tokens after a space."""
        tokenizer, words = model.card.tokenizer, [word.lstrip() or word for word in self.bad_words]
        forms = [blank + word for word in words for blank in ("", " ") if word.strip() or not blank]
        runs = tokenizer.encode_each(forms, MAX_BAD_WORD_CHARACTERS)
        return [list(run) for run in dict.fromkeys(map(tuple, runs)) if run]

    def with_rules(
        self, sampling: Sampling, model: ServedModel, max_tokens: int | None
    ) -> Sampling:
        check_tokens(model, self.stop_token_ids, "stop_token_ids")
        if max_tokens is not None and self.min_tokens > max_tokens:
            message = f"`min_tokens` is {self.min_tokens}, and `max_tokens` only {max_tokens}"
            raise loggable_bad_request(message, "min_tokens")
        return structs.replace(
            sampling,
            stop_tokens=sorted({*sampling.stop_tokens, *self.stop_token_ids}),
            min_tokens=self.min_tokens,
            bad_words=self._bad_runs(model) if self.bad_words else [],
        )
