"""What an engine tells gateways about its model's text."""

import re
from hashlib import blake2b

import msgspec

from bellpull.engine.loading.weights.checkpoint import Vocabulary
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.vision.tower import VisionTower
from bellpull.errors import SetupError
from bellpull_schemas.cards import ModelCard, Vectors

_PADDING = re.compile(r"\[PAD\d+\]")  # what GGUF calls the ids that have no token


class _AddedTokenJson(msgspec.Struct):
    id: int
    content: str


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerJson(msgspec.Struct):
    model: _TokenizerModel
    added_tokens: list[_AddedTokenJson] = []


def _digest(value: object) -> str:
    return blake2b(msgspec.msgpack.encode(value), digest_size=8).hexdigest()


def _tokens(tokenizer: str) -> list[str]:
    """The tokens in order of id, which are the same for a model's folder and its GGUF files."""
    try:
        parsed = msgspec.json.decode(tokenizer, type=_TokenizerJson)
    except msgspec.DecodeError as error:
        raise SetupError(f"the model's tokenizer is corrupt: {error}; download it again") from None
    vocab = parsed.model.vocab
    if isinstance(vocab, dict):
        tokens = {index: token for token, index in vocab.items()}
    else:
        tokens = {index: token for index, (token, _) in enumerate(vocab)}
    tokens |= {added.id: added.content for added in parsed.added_tokens}
    listed = [tokens[index] for index in sorted(tokens)]
    while listed and _PADDING.fullmatch(listed[-1]):
        listed.pop()
    return listed


def _cut_to(tokenizer: str, size: int) -> str:
    """Gemma 3's text models have the image token in their tokenizer, but no row for it."""
    parts = msgspec.json.decode(tokenizer, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    kept = [token for token in added if token["id"] < size]
    return msgspec.json.encode(parts | {"added_tokens": kept}).decode()


def have_same_tokens(one: Vocabulary, other: Vocabulary) -> bool:
    """A family's larger models may have a few more tokens at the end."""
    fewer, more = sorted((_tokens(one.tokenizer), _tokens(other.tokenizer)), key=len)
    return len(fewer) >= 0.99 * len(more) and fewer == more[: len(fewer)]


def vectors_of(model: ModelGraph) -> Vectors | None:
    if (p := model.pooling) is None:
        return None
    return Vectors(
        task="rerank" if p.mode == "rank" else "embed",
        width=model.output.width,
        is_encoder=model.is_encoder,
        normalises=p.normalises,
        has_sigmoid=p.has_sigmoid,
        lowercases=p.lowercases,
        prompts=p.prompts,
        default_prompt=p.default_prompt,
    )


def make_card(
    v: Vocabulary, size: int, tower: VisionTower | None = None, vectors: Vectors | None = None
) -> ModelCard:
    tokens = _tokens(v.tokenizer)
    tokenizer = _cut_to(v.tokenizer, size) if len(tokens) > size else v.tokenizer
    if tower and (missing := sorted({*tower.special_tokens} - {*tokens[:size]})):
        raise SetupError(
            f"the model's tokenizer lacks {missing[0]}, so it cannot take images; add --no-mmproj"
        )
    card = ModelCard(
        digest="",
        token_ids=_digest(tokens[:size]),
        tokenizer=tokenizer,
        chat_template=v.chat_template,
        bos_token=v.bos_token,
        eos_token=v.eos_token,
        vocabulary=size,
        vision=tower.vision if tower else None,
        sampling=v.sampling,
        tool_use_template=v.tool_use_template,
        special_tokens=v.special_tokens,
        vectors=vectors,
        infill=v.infill if v.infill and max(v.infill.ends) < size else None,
    )
    return msgspec.structs.replace(card, digest=_digest(card))


def with_template(card: ModelCard, template: str) -> ModelCard:
    card = msgspec.structs.replace(card, chat_template=template, tool_use_template=None)
    return msgspec.structs.replace(card, digest=_digest(card))
