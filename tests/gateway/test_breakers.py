"""DRY's sequence breakers, against the tokenizer's own decoding."""

import pytest

from bellpull.gateway.text.breakers import breakers_for
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.messages import ModelCard


@pytest.fixture(scope="module")
def breakers(smol_tokenizer):
    size = smol_tokenizer.get_vocab_size()
    tokenizer = Tokenizer(ModelCard("", "", smol_tokenizer.to_str(), None, "", "", size))
    return lambda *strings: breakers_for(tokenizer, size, strings)


def test_every_token_that_holds_a_character_breaks(breakers, smol_tokenizer):
    tokens = [[token] for token in range(smol_tokenizer.get_vocab_size())]
    texts = smol_tokenizer.decode_batch(tokens, skip_special_tokens=False)
    expected = [run for run, text in zip(tokens, texts, strict=True) if "\n" in text or ":" in text]
    assert breakers("\n", "", ":", ":") == expected


def test_a_longer_breaker_is_found_across_tokens(breakers, smol_tokenizer):
    runs = breakers("Seraphina:")
    assert all("Seraphina:" in text for text in smol_tokenizer.decode_batch(runs))
    assert smol_tokenizer.encode(" Seraphina:").ids in runs
