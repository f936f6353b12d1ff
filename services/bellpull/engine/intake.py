"""Makes sequences of a Submit, and finds what is wrong with them.

One bad sequence must not reach the core, where it would fail everybody's window.
"""

from itertools import pairwise

from bellpull.engine.sequence import PromptTile, Sequence
from bellpull_schemas import messages as m


def sequences_of(placement: m.Placement, card: m.ModelCard, longest: int) -> list[Sequence]:
    submit = placement.submit
    tile_tokens = card.vision.tile_tokens if card.vision else 0
    tiles = tuple(
        PromptTile(tile.position, tile.position + tile_tokens, (submit.tenant, tile.digest))
        for tile in submit.images
    )
    whole = len(submit.prompt) + submit.max_tokens
    return [
        Sequence(
            key=(submit.gateway, attempt.id),
            request=submit.request,
            choice=attempt.choice,
            tenant=submit.tenant,
            sampling=submit.sampling,
            tokens=submit.prompt + attempt.generated,
            prompt_length=len(submit.prompt),
            limit=min(whole, longest),
            position=attempt.position,
            slot=booking.slot,
            spare=submit.spare,
            tiles=tiles,
            owner=submit.owner,
            prompt_index=submit.prompt_index,
            resumed=submit.resumed,
            is_capped=whole > longest,
        )
        for attempt, booking in zip(submit.attempts, placement.bookings, strict=True)
    ]


def problem_of(sequence: Sequence, card: m.ModelCard, longest: int) -> str | None:
    tokens = sequence.tokens
    if len(tokens) > longest:
        return f"{len(tokens)} tokens do not fit this engine's context of {longest}"
    if not sequence.prompt_length or not 1 <= sequence.position <= len(tokens):
        return "the prompt is empty, or the position is outside it"
    if max(tokens + [token for token, _ in sequence.sampling.logit_bias]) >= card.vocabulary:
        return "a token is outside the vocabulary"
    return _image_problem(sequence, card.vision) if sequence.tiles else None


def _image_problem(sequence: Sequence, vision: m.Vision | None) -> str | None:
    tiles = sequence.tiles
    if vision is None:
        return "this model takes no images"
    if tiles[-1].end > sequence.prompt_length or any(a.end > b.start for a, b in pairwise(tiles)):
        return "the tiles of the images overlap, or lie outside the prompt"
    return None
