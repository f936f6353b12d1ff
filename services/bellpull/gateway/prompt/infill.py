"""Makes the prompt that asks a code model for what lies between a prefix and a suffix."""

from collections.abc import Sequence
from typing import NamedTuple

from bellpull.gateway.errors import bad_request
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.tokens import too_long
from bellpull_schemas.cards import Infill

# Models were trained with these names, and editors do not send them.
PROJECT, THIS_FILE = "project", "current_file"
REPLY_TOKENS = 256  # that other files leave free, for a reply that has no limit


class Snippet(NamedTuple):
    """A piece of another file, for context."""

    filename: str
    text: str


def infill_markers(model: ServedModel, param: str) -> Infill:
    if model.card.infill is None:
        raise bad_request(
            f"{model.name!r} has no markers for filling in the middle; use a code model that has, "
            "such as Qwen2.5-Coder, or send a prompt without a suffix",
            param,
            "infill_not_supported",
        )
    return model.card.infill


def _tokens(model: ServedModel, text: str, is_start: bool = False) -> list[int] | None:
    """Code is only text, whatever it spells. None if it is longer than the context."""
    tokenizer = model.card.tokenizer
    # SentencePiece would put a space before the text, which it does not after a line break.
    lead = "\n" if tokenizer.pads_first_word and not is_start else ""
    tokens: list[int] = []
    for chunk in tokenizer.chunks(lead + tokenizer.escape_special(text), with_bos=False):
        if len(tokens := tokens + chunk) > model.longest:
            return None
    of_lead = tokenizer.encode(lead, with_bos=False) if lead else []
    return tokens[len(of_lead) :] if tokens[: len(of_lead)] == of_lead else tokens


def _snippet(model: ServedModel, markers: Infill, snippet: Snippet) -> list[int] | None:
    if markers.file is None:
        return _tokens(model, f"{snippet.text.rstrip()}\n\n")
    tokens = _tokens(model, f"{snippet.filename}\n{snippet.text}")
    return tokens and [markers.file, *tokens]


def infill_prompt(
    model: ServedModel,
    markers: Infill,
    code: tuple[str, str, str],  # the prefix, the suffix, and the start of the middle
    snippets: Sequence[Snippet] = (),
    max_tokens: int | None = None,
) -> list[int]:
    """The first snippets are left out if there is no room for all."""

    def encoded(text: str, is_start: bool = False) -> list[int]:
        if (tokens := _tokens(model, text, is_start)) is None:
            raise too_long(model, model.longest + 1, is_whole=False)
        return tokens

    prefix, suffix, middle = code
    start, after = list(model.card.tokenizer.start), [markers.suffix, *encoded(suffix)]
    if markers.middle is None:
        own = [*after, markers.prefix, *encoded(prefix + middle, is_start=True)]
    else:
        before = [markers.prefix, *encoded(prefix, is_start=True)]
        own = [*before, *after, markers.middle, *encoded(middle)]
    if snippets and markers.file is not None:
        own = [markers.file, *encoded(f"{THIS_FILE}\n"), *own]
        if markers.repository is not None:
            start += [markers.repository, *encoded(f"{PROJECT}\n")]
    reply = REPLY_TOKENS if max_tokens is None else max_tokens
    room, context = model.longest - len(start) - len(own) - reply, list[int]()
    for snippet in reversed(snippets):
        if (tokens := _snippet(model, markers, snippet)) is None or len(tokens) + len(
            context
        ) > room:
            break
        context = tokens + context
    return start + context + own
