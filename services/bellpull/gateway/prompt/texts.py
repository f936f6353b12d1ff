"""Tokenises the texts of a request for vectors, as the model's own library would."""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from bellpull.gateway.errors import ApiError, PromptTooLongError, loggable_bad_request
from bellpull.gateway.limits.offload import offload
from bellpull.gateway.pooling import Texts
from bellpull.gateway.prompt.model import ServedModel
from bellpull_schemas.messages import Text

MAX_TOKENS = 4 << 20  # of a request
# Owners take turns at the tokenizer's threads after so much.
SLICE_TEXTS = 256
SLICE_CHARACTERS = 32 << 10

Input = str | list[int]  # token ids are taken as they are


class Cut(NamedTuple):
    """What becomes of a text that is too long."""

    longest: int  # in tokens, with those that the model puts around it
    truncates: bool


def _too_long(model: ServedModel, param: str, index: int, tokens: int) -> ApiError:
    explanation = f"that is item {index} of `{param}`; split it, or send `truncate: true` to cut it"
    error = PromptTooLongError(tokens, model.longest, explanation)
    error.param = param
    return error


def _slices(inputs: Sequence[Input]) -> Iterator[range]:
    first = characters = 0
    for end, given in enumerate(inputs, 1):
        characters += len(given)
        if end - first == SLICE_TEXTS or characters >= SLICE_CHARACTERS or end == len(inputs):
            yield range(first, end)
            first, characters = end, 0


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths to which a pair is cut: the longer text loses tokens until both are even."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class TextEncoder:
    def __init__(self, model: ServedModel, cut: Cut, param: str, prompt: str = "") -> None:
        assert model.card.vectors
        self._model = model
        self._tokenizer = model.card.tokenizer
        self._lowercases = model.card.vectors.lowercases
        self._cut = cut
        self._param = param
        self._prompt = prompt
        self._texts = Texts(array("I"), [])

    def _bare(self, texts: Sequence[str], prompt: str) -> list[list[int]]:
        whole = [(prompt + text).lower() if self._lowercases else prompt + text for text in texts]
        return self._tokenizer.encode_each(whole, self._cut.longest)

    def _room(self, around: int) -> int:
        if self._cut.longest <= around:
            message = (
                f"{self._cut.longest} tokens leave none for a text, beside the model's {around}"
            )
            raise loggable_bad_request(message, "truncate_prompt_tokens")
        return self._cut.longest - around

    def _add(self, index: int, tokens: list[int], second: int = 0) -> None:
        if len(tokens) > self._cut.longest:
            raise _too_long(self._model, self._param, index, len(tokens))
        if not tokens:
            raise loggable_bad_request(f"item {index} of `{self._param}` is empty", self._param)
        self._texts.tokens.extend(tokens)
        self._texts.lengths.append(Text(len(tokens), second))
        if len(self._texts.tokens) > MAX_TOKENS:
            message = f"the request has over {MAX_TOKENS} tokens; send its texts in several"
            raise loggable_bad_request(message, self._param)

    def _add_singles(self, inputs: Sequence[Input], indices: range) -> None:
        start, end = self._tokenizer.start, self._tokenizer.end
        kept = self._room(len(start) + len(end)) if self._cut.truncates else None
        bare = iter(
            self._bare([t for i in indices if isinstance(t := inputs[i], str)], self._prompt)
        )
        for index in indices:
            if isinstance(given := inputs[index], str):
                self._add(index, [*start, *next(bare)[:kept], *end])
            elif self._cut.truncates and len(given) > self._cut.longest:
                own_end = end if given[len(given) - len(end) :] == end else []
                self._add(index, given[: self._cut.longest - len(own_end)] + own_end)
            else:
                self._add(index, given)

    def _add_pairs(
        self, query: list[int], documents: Sequence[str], indices: range, most: int | None
    ) -> None:
        start, between, end = self._tokenizer.pair_wrapping
        for index, whole in zip(
            indices, self._bare(documents[indices.start : indices.stop], ""), strict=True
        ):
            lengths = len(query), len(document := whole[:most])
            if self._cut.truncates:
                lengths = _longest_first(*lengths, self._room(len(start) + len(between) + len(end)))
            first = [*start, *query[: lengths[0]], *between]
            second = len(first) if self._tokenizer.has_segments else 0
            self._add(index, [*first, *document[: lengths[1]], *end], second)

    async def singles(self, inputs: Sequence[Input]) -> Texts:
        for indices in _slices(inputs):
            size = sum(len(inputs[index]) + len(self._prompt) + 16 for index in indices)
            await offload(size, partial(self._add_singles, inputs, indices))
        return self._texts

    async def pairs(self, query: str, documents: Sequence[str], most: int | None = None) -> Texts:
        """`most` cuts each document, whether or not the pair is too long."""
        (bare,) = await offload(len(query), partial(self._bare, [query], self._prompt))
        for indices in _slices(documents):
            size = sum(len(documents[index]) + len(bare) + 16 for index in indices)
            await offload(size, partial(self._add_pairs, bare, documents, indices, most))
        return self._texts
