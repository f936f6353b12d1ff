"""A card holds the templates and the named tokens that transformers finds in a model's files."""

import json
import shutil

import pytest
from transformers import PreTrainedTokenizerFast

from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from tests.support.models import convert

TEMPLATES = {"default": "plain", "tool_use": "with tools", "rag": "with documents"}
LISTED = [{"name": name, "template": template} for name, template in TEMPLATES.items()]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def configure(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def card_of(folder, size=300):
    return make_card(folder_vocabulary(read_folder(folder)), size)


def test_the_tool_use_template_is_found_in_a_list_in_its_own_file_and_in_gguf(folder):
    assert card_of(folder).tool_use_template is None
    configure(folder, chat_template=LISTED)
    gguf_file, _ = convert(folder, folder.parent / "model.gguf", "Q8_0")
    cards = [card_of(folder), make_card(gguf_vocabulary(read_gguf(gguf_file)), 300)]
    PreTrainedTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    assert "with tools" not in (folder / "tokenizer_config.json").read_text()
    for card in (*cards, card_of(folder)):
        assert (card.chat_template, card.tool_use_template) == ("plain", "with tools")


@pytest.mark.parametrize("older_file", [{}, {"pad_token": {"content": "x"}, "cls_token": "y"}])
@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "a", "unk_token": None, "add_bos_token": True},
        {"mask_token": {"__type": "AddedToken", "content": "b"}, "added_tokens_decoder": {}},
        {"image_token": "c", "extra_special_tokens": {"boi_token": "d"}},
        {"model_specific_special_tokens": {"eoi_token": "e"}, "additional_special_tokens": ["f"]},
    ],
)
def test_the_special_tokens_are_those_that_transformers_gives_a_template(
    folder, config, older_file
):
    configure(folder, **config)
    (folder / "special_tokens_map.json").write_text(json.dumps(older_file))
    expected = PreTrainedTokenizerFast.from_pretrained(folder).special_tokens_map
    assert card_of(folder).special_tokens == expected


def test_gguf_keeps_the_special_tokens_that_it_has_keys_for(folder):
    configure(folder, pad_token="</s>", unk_token="<s>")
    gguf_file, _ = convert(folder, folder.parent / "model.gguf", "Q8_0")
    expected = PreTrainedTokenizerFast.from_pretrained(folder).special_tokens_map
    assert gguf_vocabulary(read_gguf(gguf_file)).special_tokens == expected


def test_each_template_and_token_counts_in_the_digest(folder):
    digests = set()
    for change in ({"chat_template": "plain"}, {"chat_template": LISTED}, {"pad_token": "a"}):
        configure(folder, **change)
        digests.add(card_of(folder).digest)
    assert len(digests) == 3
