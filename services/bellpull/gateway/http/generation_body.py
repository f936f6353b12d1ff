"""The fields that every request for text has, in any dialect."""

import operator
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field
from starlette.requests import Request

from bellpull.gateway.errors import bad_request, loggable_bad_request, quoted
from bellpull.gateway.http.body import (
    MAX_BODY_BYTES,
    MAX_IMAGE_BODY_BYTES,
    Fields,
    Items,
    read_body,
)
from bellpull.gateway.http.model_wait import model_for
from bellpull.gateway.http.openapi import shape
from bellpull.gateway.http.reply_rules import AdapterFields, ReplyRuleFields
from bellpull.gateway.http.samplers import SamplerFields, aliased
from bellpull.gateway.http.writers import Json, ReplyWriter
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.prompt.grammars.compile import (
    CHECKER,
    MAX_CHARACTERS,
    GrammarSource,
    compiled,
    serialized,
)
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import make_request
from bellpull.gateway.request import GenerationRequest, RequestState
from bellpull.gateway.service import Gateway

MAX_SEQUENCES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 4096

Prepared = tuple[GenerationRequest, Callable[[RequestState], ReplyWriter]]
NeutralValues = dict[str, Callable[[Any], bool]]


def neutral(names: str, is_neutral: Callable[[Any], bool] = operator.not_) -> NeutralValues:
    return dict.fromkeys(names.split(), is_neutral)


# Fields that would change the reply and are not supported, and the values at which they do not.
LLAMA_ONLY = {
    **neutral("mirostat dynatemp_range post_sampling_probs grammar_lazy"),
    **neutral("min_keep", lambda value: value in (0, 1)),
    **neutral("adaptive_target", lambda v: isinstance(v, int | float) and v <= 0),
}
UNSUPPORTED = {
    **LLAMA_ONLY,
    **neutral(
        """mirostat_mode top_a smoothing_factor epsilon_cutoff eta_cutoff no_repeat_ngram_size
        use_beam_search n_probs n_indent allowed_token_ids banned_strings prompt_logprobs
        chat_template suffix functions audio tools documents return_token_ids
        return_tokens_as_token_ids echo prompt_embeds mm_processor_kwargs logits_processors
        lora_path"""
    ),
    **neutral(
        "tfs_z tfs length_penalty guidance_scale encoder_repetition_penalty skip_special_tokens",
        lambda value: value == 1,
    ),
    "t_max_predict_ms": LLAMA_ONLY["adaptive_target"],
    "web_search_options": lambda value: False,
    "function_call": lambda value: value in ("none", "auto"),
    "modalities": lambda value: value in ([], ["text"]),
}


def grammar_of_format(given: dict[str, Any], param: str) -> GrammarSource | None:
    """OpenAI's format object, with its schema nested as in chats or beside the type."""
    kind, inner = given.get("type") or "text", given.get("json_schema")
    schema = (inner if isinstance(inner, dict) else given).get("schema")
    if kind == "text":
        return None
    if kind == "json_object":
        return GrammarSource("schema", schema or {"type": "object"}, param)
    if kind == "json_schema" and schema is not None:
        return GrammarSource("schema", schema, param)
    problem = "has no `schema`" if kind == "json_schema" else f"has the type {quoted(kind)}"
    advice = 'send {"type": "json_object"}, or a schema with the type "json_schema"'
    raise bad_request(f"`{param}` {problem}; {advice}", param)


class StructuredOutputs(Fields):
    """vLLM's fields for a constrained reply."""

    json_schema: Any = aliased("json", default=None)
    json_object: bool = False
    regex: str = ""
    choice: Items[str] = Field(default=[], max_length=MAX_CHOICES)
    grammar: str = ""


class GenerationBody(SamplerFields, ReplyRuleFields, AdapterFields):
    operation: ClassVar[str] = "text_completion"  # for the trace
    id_prefix: ClassVar[str] = "cmpl-"
    unsupported: ClassVar[NeutralValues] = UNSUPPORTED

    model: str | None = None
    stream: bool = False
    n: int = aliased("n", "n_cmpl", default=1, ge=1, le=MAX_SEQUENCES)
    stop: Annotated[Any, shape(str | list[str])] = aliased("stop", "stop_sequences", default=())
    response_format: dict[str, Any] = Field(default={})
    json_schema: Any = aliased("json_schema", "guided_json", default=None)
    grammar: str = aliased("grammar", "guided_grammar", default="")
    regex: str = aliased("regex", "guided_regex", default="")
    guided_choice: Items[str] = Field(default=[], max_length=MAX_CHOICES)
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)

    @classmethod
    async def parse(cls, gateway: Gateway, request: Request) -> Self:
        takes_images = any(listing.takes_images for listing in gateway.catalog.listed)
        limit = MAX_IMAGE_BODY_BYTES if takes_images else MAX_BODY_BYTES
        body = await read_body(gateway.budgets, request, cls, limit)
        await on_body(body.refuse_unsupported)
        return body

    async def answer_without_text(self, gateway: Gateway, request: Request) -> Json | None:
        """For a dialect in which such a request may ask for something else."""
        return None

    async def find_model(self, gateway: Gateway, request: Request) -> ServedModel:
        """Waits until it is loaded, and gives the fields that were left out its defaults."""
        model = await model_for(gateway, request, self.model, "generate")
        self.with_defaults(model, gateway.settings.defaults_for(model.name))
        return self.with_adapters(model)

    @classmethod
    async def read(cls, gateway: Gateway, request: Request) -> tuple[Self, ServedModel]:
        body = await cls.parse(gateway, request)
        return body, await body.find_model(gateway, request)

    @abstractmethod
    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        """The request, and how to write its reply. Neither may keep the body, which is large."""

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and not self.unsupported[name](value):
                message = f"`{name}` is {quoted(value)}, which is not supported; leave it out"
                raise bad_request(message, name, "unsupported_parameter")

    def stops(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or not all(isinstance(s, str) for s in stops):
            raise bad_request(f"`stop` is {quoted(stops)}; send a string or a list of them", "stop")
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            raise bad_request(
                f"`stop` takes at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} "
                "characters; send fewer or shorter ones",
                "stop",
            )
        return tuple(stop for stop in stops if stop)

    def format_grammar(self) -> GrammarSource | None:
        return grammar_of_format(self.response_format, "response_format")

    def answer_grammar(self) -> GrammarSource | None:
        """The one grammar that the reply must match, among the many fields that can give one."""
        more = self.structured_outputs
        schemas = (
            self.json_schema,
            more.json_schema,
            {"type": "object"} if more.json_object else "",
        )
        schema = next((s for s in schemas if s not in (None, "")), None)
        # SillyTavern sends both fields empty, and an empty schema would mean any JSON.
        is_unset = schema is None or (schema == {} and "grammar" in self.model_fields_set)
        words = self.guided_choice or more.choice
        if sum(map(len, words)) > (most := MAX_CHARACTERS["regex"]):
            message = f"the choices have over {most} characters; send fewer or shorter ones"
            raise loggable_bad_request(message, "guided_choice", "invalid_grammar")
        choice = "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", word) for word in words)
        patterns = (
            GrammarSource("GBNF grammar", (self.grammar or more.grammar).strip(), "grammar"),
            GrammarSource("regex", self.regex or more.regex, "regex"),
            GrammarSource("regex", choice, "guided_choice"),
        )
        given = (
            self.format_grammar(),
            None if is_unset else GrammarSource("schema", schema, "json_schema"),
            *(pattern for pattern in patterns if pattern.source),
        )
        first, second, *_ = *filter(None, given), None, None
        if first and second:
            message = f"`{first.param}` and `{second.param}` both shape the reply; send only one"
            raise bad_request(message, second.param)
        return first

    def check_count(self, prompts: int) -> None:
        if prompts * self.n > MAX_SEQUENCES:
            raise loggable_bad_request(
                f"{prompts} prompts with n = {self.n} are over the limit of {MAX_SEQUENCES} "
                "sequences for a request; send them in several",
                "prompt",
            )

    async def to_request(
        self,
        model: ServedModel,
        prompts: list[list[int]],
        logprobs: int | None,
        grammar: str | None = None,
        stop_tokens: Sequence[int] = (),
        **more: Any,
    ) -> GenerationRequest:
        """A chat passes its `grammar`, which has room for reasoning and calls beside the answer."""
        if grammar is None and (source := self.answer_grammar()):
            grammar = await CHECKER.run(lambda: serialized(compiled(source)))
        sampling = await self.sampling(model, logprobs, grammar or "")
        sampling.stop_tokens = list(stop_tokens)
        more |= {"choices": self.n, "max_tokens": self.limit(), "is_seeded": self.is_seeded}
        tenant, rules = request_context().client.tenant, self.text_rules()

        def make() -> GenerationRequest:
            ruled = self.with_rules(sampling, model, self.limit())
            return make_request(model, tenant, prompts, ruled, self.stops(), rules=rules, **more)

        return await on_body(make, least=sum(map(len, prompts)))
