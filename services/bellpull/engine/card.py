"""What an engine tells gateways about its model's text."""

import re
from hashlib import blake2b

import msgspec

from bellpull.engine.models.program import Vision
from bellpull.engine.weights.checkpoint import Vocabulary
from bellpull.errors import SetupError
from bellpull_schemas import messages as m

_PADDING = re.compile(r"\[PAD\d+\]")  # what GGUF calls the ids that have no token


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


def _digest(value: object) -> str:
    return blake2b(msgspec.msgpack.encode(value), digest_size=8).hexdigest()


def _token_ids(tokenizer: str) -> str:
    """The same for a model's folder and its GGUF files, whatever their templates."""
    try:
        parsed = msgspec.json.decode(tokenizer, type=_Tokenizer)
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
    return _digest(listed)


def make_card(v: Vocabulary, size: int, vision: Vision | None = None) -> m.ModelCard:
    seen = (
        None
        if vision is None
        else m.Vision(vision.tile_edge, vision.tile_tokens, vision.longest_edge, vision.token)
    )
    facts = (v.tokenizer, v.chat_template, v.bos_token, v.eos_token, size, seen)
    return m.ModelCard(_digest(facts), _token_ids(v.tokenizer), *facts)
