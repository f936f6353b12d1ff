"""DRY's sequence breakers, against the tokenizer's own decoding."""

import msgspec
import pytest

from bellpull.gateway.prompt.breakers import breakers_for
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.cards import ModelCard


@pytest.fixture(scope="module")
def breakers(smol_tokenizer):
    size = smol_tokenizer.get_vocab_size()
    tokenizer = Tokenizer(ModelCard("", "", smol_tokenizer.to_str(), None, "", "", size))

    def runs(*strings):
        groups = breakers_for(tokenizer, size, strings)
        return [[head, *tail] for group in groups for head in group.heads for tail in group.tails]

    return runs


def test_every_token_that_holds_a_character_breaks(breakers, smol_tokenizer):
    tokens = [[token] for token in range(smol_tokenizer.get_vocab_size())]
    texts = smol_tokenizer.decode_batch(tokens, skip_special_tokens=False)
    expected = [run for run, text in zip(tokens, texts, strict=True) if "\n" in text or ":" in text]
    assert breakers("\n", "", ":", ":") == expected


def test_a_longer_breaker_is_found_across_tokens(breakers, smol_tokenizer):
    runs = breakers("Seraphina:")
    assert all("Seraphina:" in text for text in smol_tokenizer.decode_batch(runs))
    assert smol_tokenizer.encode(" Seraphina:").ids in runs


def test_many_breakers_with_one_beginning_stay_small(smol_tokenizer):
    size = smol_tokenizer.get_vocab_size()
    tokenizer = Tokenizer(ModelCard("", "", smol_tokenizer.to_str(), None, "", "", size))
    groups = breakers_for(tokenizer, size, [f"speaker {n}: said this" for n in range(64)])
    assert sum(len(group.heads) * len(group.tails) for group in groups) > 400_000
    assert len(msgspec.msgpack.encode(groups)) < 50_000
