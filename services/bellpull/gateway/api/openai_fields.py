"""The fields of OpenAI's requests, with llama-server's and vLLM's additions."""

import json
import secrets
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

from bellpull.gateway.catalog import Model
from bellpull.gateway.errors import bad_request, quoted
from bellpull_schemas.messages import Sampling

MAX_SEQUENCES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 4096
MAX_MESSAGES = 4096
BANNED = -1e9

# Fields of other servers that would change the reply, and the values at which they do not.
NEUTRAL: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("typical_p", "typical", "typ_p", "tfs_z", "tfs"), lambda v: v == 1),
    **dict.fromkeys(
        ("length_penalty", "guidance_scale", "encoder_repetition_penalty"), lambda v: v == 1
    ),
    **dict.fromkeys(
        (
            *("dry_multiplier", "xtc_probability", "mirostat", "mirostat_mode", "top_a"),
            *("dynatemp_range", "smoothing_factor", "epsilon_cutoff", "eta_cutoff"),
            *("no_repeat_ngram_size", "min_tokens", "use_beam_search", "samplers", "n_probs"),
            *("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice"),
            *("guided_grammar", "structured_outputs", "stop_token_ids", "allowed_token_ids"),
            *("bad_words", "banned_strings", "include_stop_str_in_output", "prompt_logprobs"),
            *("continue_final_message", "truncate_prompt_tokens", "chat_template"),
            *("suffix", "functions", "audio", "lora", "tools"),
        ),
        lambda v: not v,
    ),
    "top_n_sigma": lambda v: v in (0, -1),
    "best_of": lambda v: v == 1,
    "response_format": lambda v: v in ({}, {"type": "text"}),
    "tool_choice": lambda v: v in ("none", "auto"),
    "modalities": lambda v: v in ([], ["text"]),
}

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Generation(BaseModel):
    """What chats and completions have in common."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    max_tokens: int = Field(
        -1,
        ge=-1,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens"
        ),
    )
    stop: Any = ()
    seed: int = -1
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: Share = 1.0
    min_p: Share = 0.0
    repeat_penalty: float = Field(
        1.0,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repeat_penalty", "repetition_penalty", "rep_pen"),
    )
    repeat_last_n: int = Field(64, ge=-1)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Any = ()
    ignore_eos: bool = False

    def refuse_unsupported(self) -> None:
        extra = dict(self.model_extra or {})
        if extra.get("tool_choice") == "none":
            extra.pop("tools", None)
        if extra.get("best_of") == self.n:
            del extra["best_of"]
        for name, value in extra.items():
            if name in NEUTRAL and not NEUTRAL[name](value):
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

    def limit(self) -> int | None:
        return None if self.max_tokens < 0 else self.max_tokens

    def _biases(self, vocabulary: int) -> list[tuple[int, float]]:
        """As {"id": bias}, or as llama-server's [[id, bias]], where `false` bans a token."""
        given = self.logit_bias
        pairs = list(given.items()) if isinstance(given, dict) else given
        if not isinstance(pairs, list | tuple) or len(pairs) > MAX_BIASES:
            message = f"`logit_bias` must map at most {MAX_BIASES} token ids to numbers"
            raise bad_request(message, "logit_bias")
        biases = {}
        for pair in pairs:
            key, bias = pair if isinstance(pair, list | tuple) and len(pair) == 2 else (pair, None)
            digits = str(key).strip()
            if not (digits.isdecimal() and len(digits) < 10 and int(digits) < vocabulary):
                raise bad_request(
                    f"`logit_bias` has the key {quoted(key)}; use ids from 0 to {vocabulary - 1}",
                    "logit_bias",
                )
            if not isinstance(bias, int | float) or bias is True or bias != bias:
                message = f"`logit_bias` gives token {digits} {quoted(bias)}; use a number"
                raise bad_request(message, "logit_bias")
            biases[int(digits)] = (
                BANNED if bias is False else float(max(BANNED, min(bias, -BANNED)))
            )
        return list(biases.items())

    def sampling(self, model: Model, logprobs: int | None) -> Sampling:
        vocabulary = model.language.vocabulary
        last_n = self.repeat_last_n
        return Sampling(
            seed=secrets.randbits(63) if self.seed == -1 else self.seed % 2**63,
            temperature=self.temperature,
            top_k=self.top_k if 0 < self.top_k < vocabulary else 0,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            repeat_last_n=model.longest if last_n < 0 else min(last_n, model.longest),
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self._biases(vocabulary),
            logprobs=logprobs,
            ignore_eos=self.ignore_eos,
        )


class Completion(Generation):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        """As a count it would be 0, which asks for the chosen tokens' log-probabilities."""
        return None if value is False else value

    def prompts(self) -> list[str | list[int]]:
        def is_one(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(item) is int for item in value)
            return is_ids or isinstance(value, str)

        prompts = [self.prompt] if is_one(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(is_one, prompts)):
            message = "`prompt` must be a string, a list of token ids, or a list of either"
            raise bad_request(message, "prompt")
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise bad_request(
                f"{len(prompts)} prompts with n = {self.n} are over the limit of {MAX_SEQUENCES} "
                "sequences for a request; send them in several",
                "prompt",
            )
        return prompts


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str = Field(pattern=r"^[A-Za-z][\w-]{0,31}$")
    content: Any = ""
    tool_calls: list[dict[str, Any]] = []

    def for_template(self) -> dict[str, Any]:
        role = self.role.lower()
        message = {
            **(self.model_extra or {}),
            "role": "system" if role == "developer" else role,
            "content": self._text(),
        }
        if self.tool_calls:
            message["tool_calls"] = [_with_parsed_arguments(call) for call in self.tool_calls]
        return message

    def _text(self) -> str:
        texts = []
        for part in self.content if isinstance(self.content, list) else [self.content]:
            kind = part.get("type", "text") if isinstance(part, dict) else "text"
            text = (
                part.get(kind) if isinstance(part, dict) and kind in ("text", "refusal") else part
            )
            if not isinstance(text, str):
                found = quoted(part) if kind == "text" else f"a part of type {quoted(kind)}"
                raise bad_request(f"a message's content is {found}; send text only", "messages")
            texts.append(text)
        return "\n".join(texts)


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The API sends arguments as JSON text, and templates expect an object."""
    try:
        function = call["function"]
        arguments = json.loads(function["arguments"])
        json.dumps(arguments, ensure_ascii=False).encode()
    except (KeyError, TypeError, ValueError, RecursionError):
        return call
    return {**call, "function": {**function, "arguments": arguments}}


class Chat(Generation):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)  # a boolean, but clients send counts too
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}

    def alternatives(self) -> int | None:
        """How many log-probabilities to list beside the chosen token's, if any at all."""
        if not self.logprobs and not self.top_logprobs:
            return None
        return self.top_logprobs or (self.logprobs if self.logprobs > 1 else 0)
