"""Checks a new sequence, because in the core a bad one would fail everybody's window."""

from collections.abc import Iterator
from itertools import chain

from bellpull.engine.sequence import Sequence
from bellpull_schemas.cards import ModelCard, Vectors, Vision
from bellpull_schemas.messages import EngineStatus
from bellpull_schemas.sampling import Sampling


def problem_of(sequence: Sequence, card: ModelCard, status: EngineStatus) -> str | None:
    tokens, submit, longest = sequence.tokens, sequence.submit, status.longest
    if (length := max((text.tokens for text in submit.texts), default=len(tokens))) > longest:
        return f"{length} tokens do not fit this engine's context of {longest}"
    if not sequence.prompt_length or not 1 <= sequence.position <= len(tokens):
        return "the prompt is empty, or the position is outside it"
    if max(chain(tokens, _named_tokens(submit.sampling))) >= card.vocabulary:
        return "a token is outside the vocabulary"
    digests = [use.digest for use in submit.adapters]
    if digests != sorted(set(digests).intersection(status.adapters.values())):
        return "an adapter is unknown, repeated or out of order"
    if submit.texts or card.vectors:
        return _texts_problem(sequence, card.vectors)
    return _image_problem(sequence, card.vision) if submit.images else None


def _named_tokens(sampling: Sampling) -> Iterator[int]:
    yield from (token for token, _ in sampling.logit_bias)
    yield from chain(sampling.stop_tokens, *sampling.bad_words)
    if sampling.reasoning:
        yield sampling.reasoning.closer


def _texts_problem(sequence: Sequence, vectors: Vectors | None) -> str | None:
    submit = sequence.submit
    if vectors is None or not submit.texts:
        return "this model is for another task"
    if not sequence.text_ends[-1] == len(sequence.tokens) == sequence.position:
        return "the texts do not add up to the prompt"
    if submit.images or submit.sampling.grammar or sequence.attempt.generated:
        return "texts can have no images, no grammar and no reply"
    return None if vectors.is_encoder or len(submit.texts) == 1 else "a decoder takes one text"


def _image_problem(sequence: Sequence, vision: Vision | None) -> str | None:
    if vision is None:
        return "this model takes no images"
    tiles = sequence.submit.images
    if not all(0 < tile.height * tile.width <= vision.most_tokens for tile in tiles):
        return f"a tile is empty, or has over {vision.most_tokens} tokens"
    following = [*(tile.position for tile in tiles[1:]), sequence.prompt_length]
    if any(tile.end > start for tile, start in zip(tiles, following, strict=True)):
        return "the tiles of the images overlap, or lie outside the prompt"
    return None
