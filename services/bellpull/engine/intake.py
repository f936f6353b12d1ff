"""Checks a new sequence, because in the core a bad one would fail everybody's window."""

from itertools import pairwise

from bellpull.engine.sequence import Sequence
from bellpull_schemas.messages import ModelCard, Vision


def problem_of(sequence: Sequence, card: ModelCard, longest: int) -> str | None:
    tokens, submit = sequence.tokens, sequence.submit
    if len(tokens) > longest:
        return f"{len(tokens)} tokens do not fit this engine's context of {longest}"
    if not sequence.prompt_length or not 1 <= sequence.position <= len(tokens):
        return "the prompt is empty, or the position is outside it"
    if max(tokens + [token for token, _ in submit.sampling.logit_bias]) >= card.vocabulary:
        return "a token is outside the vocabulary"
    return _image_problem(sequence, card.vision) if submit.images else None


def _image_problem(sequence: Sequence, vision: Vision | None) -> str | None:
    if vision is None:
        return "this model takes no images"
    starts = [*(tile.position for tile in sequence.submit.images), sequence.prompt_length]
    if any(start + vision.tile_tokens > following for start, following in pairwise(starts)):
        return "the tiles of the images overlap, or lie outside the prompt"
    return None
