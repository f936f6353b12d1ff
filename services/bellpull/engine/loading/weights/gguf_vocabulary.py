"""Rebuilds tokenizer.json from the vocabulary in a GGUF file."""

from typing import Annotated, Any

import msgspec
from gguf.constants import Keys, TokenType

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary
from bellpull.engine.loading.weights.encoder_vocabularies import (
    unigram_parts,
    word_piece,
    word_piece_parts,
)
from bellpull.engine.loading.weights.infill import gguf_infill
from bellpull.engine.loading.weights.pre_tokenizers import PRE_TOKENIZERS, byte_level
from bellpull.engine.loading.weights.sampling import gguf_sampling
from bellpull.engine.loading.weights.sentence_pieces import merges_by_score, space_handling
from bellpull.engine.loading.weights.tokenizer_json import added_token, merges_in_order, wrapping
from bellpull.engine.loading.weights.turn_ends import turn_ends
from bellpull.errors import SetupError

_PREFIX = "tokenizer.ggml."
_ADVICE = "load the model from its safetensors folder or hub id instead"
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED)
_NAMED_TOKENS = {  # a chat template's name for a token, and GGUF's key for its id
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "sep_token": Keys.Tokenizer.SEP_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
    "mask_token": Keys.Tokenizer.MASK_ID,
}


class _TokenizerKeys(msgspec.Struct):
    model: str
    tokens: list[str]
    token_type: list[int]
    pre: str | None = None
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    suppress_tokens: list[int] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    # Only encoders have these.
    cls_token_id: int | None = None
    separator_id: int | None = msgspec.field(default=None, name="seperator_token_id")
    precompiled_charsmap: list[Annotated[int, msgspec.Meta(ge=-128, le=255)]] = []
    lowercases: bool = msgspec.field(default=True, name="normalizer.lowercase")
    strips_accents: bool | None = msgspec.field(default=None, name="normalizer.strip_accents")


def _corrupt(checkpoint: Checkpoint, fault: object) -> SetupError:
    return SetupError(f"{checkpoint.path} has a corrupt vocabulary: {fault}; download it again")


def _keys_of(checkpoint: Checkpoint) -> _TokenizerKeys:
    path, config = checkpoint.path, checkpoint.config
    found = {k.removeprefix(_PREFIX): v for k, v in config.items() if k.startswith(_PREFIX)}
    if (kind := found.get("model")) not in ("gpt2", "llama", "gemma4", "bert", "t5"):
        raise SetupError(f"{path} has a {kind!r} tokenizer, which is not read from GGUF; {_ADVICE}")
    if kind == "gpt2" and (pre := str(found.get("pre"))) not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise SetupError(
            f"{path} has the unknown pre-tokenizer {pre!r} (known: {known}); {_ADVICE}"
        )
    try:
        keys = msgspec.convert(found, _TokenizerKeys)
    except msgspec.ValidationError as error:
        raise _corrupt(checkpoint, error) from None
    named = (keys.bos_token_id, keys.eos_token_id, keys.eot_token_id, keys.eom_token_id)
    others = (keys.unknown_token_id, keys.cls_token_id, keys.separator_id)
    size = len(keys.tokens)
    if (
        len(keys.token_type) != size
        or (kind in ("llama", "t5") and len(keys.scores) != size)
        or any(i is not None and not 0 <= i < size for i in (*named, *others))
    ):
        raise _corrupt(checkpoint, "its sizes disagree")
    if kind == "bert":
        keys.tokens = list(map(word_piece, keys.tokens))
    return keys


def _check_tokens(checkpoint: Checkpoint, keys: _TokenizerKeys, ids: dict[str, int]) -> None:
    """A bad vocabulary must fail the engine's start, and not later a gateway."""
    if len(ids) != len(keys.tokens):
        raise _corrupt(checkpoint, "a token appears twice")
    if keys.model in ("bert", "t5") and keys.unknown_token_id is None:
        raise _corrupt(checkpoint, "it has no unknown token")
    if keys.model in ("llama", "bert", "t5"):
        return
    if keys.model == "gpt2" and PRE_TOKENIZERS[str(keys.pre)].merges_by_rank:
        return
    if not keys.merges:
        raise _corrupt(checkpoint, "it has no merges")
    for merge in keys.merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise _corrupt(checkpoint, f"the merge {merge[:40]!r} is not of its tokens")


def _byte_level_parts(keys: _TokenizerKeys) -> tuple[dict[str, Any], bool]:
    pre = PRE_TOKENIZERS[str(keys.pre)]
    listed = zip(keys.tokens, keys.token_type, strict=True)
    normal = [token for token, kind in listed if kind == TokenType.NORMAL]
    merges = merges_in_order(normal) if pre.merges_by_rank else keys.merges
    parts = {
        "normalizer": {"type": "NFC"} if pre.composes else None,
        "pre_tokenizer": pre.as_json(),
        "decoder": byte_level(True),
        "model": {"ignore_merges": pre.whole_words, "merges": merges},
    }
    return parts, pre.adds_bos if keys.add_bos_token is None else keys.add_bos_token


def _sentence_piece_parts(keys: _TokenizerKeys) -> tuple[dict[str, Any], bool]:
    unknown = None if keys.unknown_token_id is None else keys.tokens[keys.unknown_token_id]
    model = {"byte_fallback": True, "fuse_unk": True, "unk_token": unknown, "merges": keys.merges}
    if keys.model == "gemma4":
        # Some Gemma 4 files wrongly say that no BOS is added.
        return {**space_handling(bool(keys.add_space_prefix)), "model": model}, True
    listed = zip(keys.tokens, keys.scores, keys.token_type, strict=True)
    normal = TokenType.NORMAL
    merges = merges_by_score({token: score for token, score, kind in listed if kind == normal})
    spaces = space_handling(keys.add_space_prefix is not False)
    return {**spaces, "model": {**model, "merges": merges}}, keys.add_bos_token is not False


def _parts(keys: _TokenizerKeys, ids: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """All of tokenizer.json but its added tokens and post-processor, and whether a BOS is added."""
    unknown = keys.unknown_token_id or 0
    if keys.model == "bert":
        return word_piece_parts(
            ids, keys.tokens[unknown], keys.lowercases, keys.strips_accents
        ), True
    if keys.model == "t5":
        pieces = list(zip(keys.tokens, keys.scores, strict=True))
        character_map = bytes(byte & 0xFF for byte in keys.precompiled_charsmap)
        return unigram_parts(
            pieces, unknown, character_map, keys.add_space_prefix is not False
        ), True
    parts, adds_bos = (_byte_level_parts if keys.model == "gpt2" else _sentence_piece_parts)(keys)
    parts["model"] |= {"type": "BPE", "vocab": ids}
    return parts, adds_bos


def _encoder_wrapping(
    checkpoint: Checkpoint, keys: _TokenizerKeys, ids: dict[str, int]
) -> dict[str, Any]:
    """BERT has one separator between two texts, and RoBERTa two."""
    first = keys.bos_token_id if keys.cls_token_id is None else keys.cls_token_id
    last = keys.eos_token_id if keys.separator_id is None else keys.separator_id
    if first is None or last is None:
        raise _corrupt(checkpoint, "it does not name the tokens that go around a text")
    end = [keys.tokens[last]]
    return wrapping(ids, [keys.tokens[first]], end, end if keys.model == "bert" else end * 2)


def _special_tokens(metadata: dict[str, Any], tokens: list[str]) -> dict[str, str | list[str]]:
    ids = {name: metadata.get(key) for name, key in _NAMED_TOKENS.items()}
    # Old converters wrote -1 for a token that the model lacks.
    return {name: tokens[i] for name, i in ids.items() if type(i) is int and 0 <= i < len(tokens)}


def _template(metadata: dict[str, Any], key: str) -> str | None:
    template = metadata.get(key)
    return template if isinstance(template, str) else None


def gguf_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    keys = _keys_of(checkpoint)
    tokens, kinds = keys.tokens, keys.token_type
    ids = {token: index for index, token in enumerate(tokens)}
    _check_tokens(checkpoint, keys, ids)
    tokenizer, adds_bos = _parts(keys, ids)
    added = {tokens[index]: index for index, kind in enumerate(kinds) if kind in _ADDED}
    # GGUF has no place to say that Phi-3's markers take in the line break after them.
    is_phi3 = checkpoint.architecture == "phi3" and keys.model == "llama"
    stripping = added.keys() - {"<s>", "<|endoftext|>"} if is_phi3 else set()
    tokenizer["added_tokens"] = [
        added_token(index, token, kinds[index] == TokenType.CONTROL, token in stripping)
        for token, index in added.items()
    ]
    bos = "" if keys.bos_token_id is None else tokens[keys.bos_token_id]
    eos = "" if keys.eos_token_id is None else tokens[keys.eos_token_id]
    start, end = [bos] * bool(adds_bos and bos), [eos] * bool(keys.add_eos_token and eos)
    if checkpoint.architecture == "bert":
        tokenizer["post_processor"] = _encoder_wrapping(checkpoint, keys, ids)
    elif start or end:
        tokenizer["post_processor"] = wrapping(ids, start, end)
    ends = (keys.eos_token_id, keys.eot_token_id, keys.eom_token_id, *turn_ends(added))
    return Vocabulary(
        tokenizer=msgspec.json.encode({"version": "1.0", **tokenizer}).decode(),
        chat_template=_template(checkpoint.config, "tokenizer.chat_template"),
        bos_token=bos,
        eos_token=eos,
        eos_tokens=frozenset(token for token in ends if token is not None),
        sampling=gguf_sampling(checkpoint.config),
        tool_use_template=_template(checkpoint.config, "tokenizer.chat_template.tool_use"),
        special_tokens=_special_tokens(checkpoint.config, tokens),
        suppressed_tokens=frozenset(keys.suppress_tokens),
        infill=gguf_infill(checkpoint.config),
    )
