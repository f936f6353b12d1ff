"""Tokenises prompts, checks that they fit the model, and makes a GenerationRequest of them."""

from collections.abc import Sequence
from typing import Any

from bellpull.gateway.errors import PromptTooLongError, bad_request, loggable_bad_request, quoted
from bellpull.gateway.output.markup.base import ExpectedReply
from bellpull.gateway.output.processor import NO_RULES, OutputOptions, TextRules
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.request import GenerationRequest
from bellpull_schemas.pages import cache_scope, short_chain
from bellpull_schemas.sampling import Sampling


def check_tokens(model: ServedModel, tokens: list[int], param: str) -> None:
    size = model.card.vocabulary
    if tokens and (min(tokens) < 0 or max(tokens) >= size):
        token = next(token for token in tokens if not 0 <= token < size)
        message = f"`{param}` has the token {quoted(token)}; this model's go from 0 to {size - 1}"
        raise bad_request(message, param)


def too_long(model: ServedModel, tokens: int, is_whole: bool = True) -> PromptTooLongError:
    what, flag = "the model's context", "--ctx-size"
    if model.longest < model.context:
        what, flag = "the KV pool", "--kv-tokens"
    # Some of llama-server's clients look for "exceeds the available context size".
    explanation = (
        f"with a reply it exceeds the available context size, as {what} is {model.longest} tokens; "
        f"shorten it or raise {flag}"
    )
    if not is_whole:
        explanation = f"the rest was not counted; {explanation}"
    return PromptTooLongError(tokens, model.longest, explanation)


def encode(model: ServedModel, parts: Sequence[str | int], keep_last: int = 0) -> list[int]:
    """Makes one prompt of texts and token ids. One far too long is not tokenised to its end."""
    tokenizer = model.card.tokenizer
    tokens: list[int] = []
    for at, part in enumerate(parts):
        for chunk in tokenizer.chunks(part, at == 0) if isinstance(part, str) else [[part]]:
            if len(tokens) > 2 * model.longest:
                raise too_long(model, len(tokens), is_whole=False)
            tokens += chunk
            if keep_last:
                del tokens[:-keep_last]
    return tokens


def make_request(
    model: ServedModel,
    tenant: str,
    prompts: list[list[int]],
    sampling: Sampling,
    stops: tuple[str, ...] = (),
    expected: ExpectedReply | None = None,
    rules: TextRules = NO_RULES,
    **fields: Any,
) -> GenerationRequest:
    for prompt in prompts:
        if not prompt:
            raise loggable_bad_request("the prompt is empty; send at least one token", "prompt")
        if len(prompt) + (fields.get("max_tokens") != 0) > model.longest:
            raise too_long(model, len(prompt))
        check_tokens(model, prompt, "prompt")
    scope = cache_scope(tenant, model.picked)
    hashes = [short_chain(scope, prompt, fields.get("tiles", [])) for prompt in prompts]
    output = OutputOptions(model.card.tokenizer, model.card.markup, stops, expected, rules)
    return GenerationRequest(
        model.shown_name, model.target, model.longest, output, prompts, hashes, sampling, **fields
    )
