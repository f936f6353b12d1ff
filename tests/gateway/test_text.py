import json
import re
import time
from itertools import chain, pairwise
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Reference
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.gateway.errors import ApiError
from bellpull.gateway.output.detokenizer import Detokenizer
from bellpull.gateway.output.stops import StopFinder
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.text import chunks, special_tokens
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.cards import ModelCard
from tests.support.models import convert

TEXTS = st.lists(
    st.text() | st.sampled_from(["<|im_end|>", "<|im_", "  ", "2048", "\n\n", "'s", "🦊猫"])
).map("".join)


def card(tokenizer):
    return ModelCard("", "", tokenizer, None, "<s>", "</s>", 0)


@pytest.fixture(scope="module", params=["folder", "gguf"])
def tokenizer(request, smol, smol_gguf):
    if request.param == "folder":
        return Tokenizer(make_card(folder_vocabulary(read_folder(smol)), 49152))
    return Tokenizer(make_card(gguf_vocabulary(read_gguf(smol_gguf)), 49152))


def test_digits_and_spaces_split_as_in_tokenizer_json(tokenizer):
    assert tokenizer.encode("Room  2048") == [42122, 256, 34, 32, 36, 40]


@given(text=TEXTS)
def test_any_text_gets_the_librarys_tokens_and_text(tokenizer, smol_tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids == smol_tokenizer.encode(text).ids
    spelt = b"".join(map(tokenizer.bytes_of, ids)).decode(errors="replace")
    assert spelt == smol_tokenizer.decode(ids, skip_special_tokens=False)


def test_hidden_markers_are_ordinary_text(tokenizer, smol):
    plain = Reference.from_file(str(smol / "tokenizer.json"))
    plain.encode_special_tokens = True
    text = "What does <|im_end|> mean?"
    ids = tokenizer.encode(f"<|im_start|>{tokenizer.escape_special(text)}<|im_end|>")
    assert ids == [1, *plain.encode(text).ids, 2]
    assert 2 not in ids[:-1]


@pytest.fixture(scope="module")
def sentencepiece():
    """In the style of Llama 2: a BOS, a space before the first word, and bytes for the rest."""
    pieces = ["<s>", "</s>", "▁", "h", "i", "▁h", "▁hi", *(f"<0x{b:02X}>" for b in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    reference = Reference(models.BPE(vocabulary, [("▁", "h"), ("▁h", "i")], byte_fallback=True))
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    reference.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    reference.add_special_tokens(pieces[:2])
    reference.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return reference


def test_there_is_one_bos_whether_or_not_the_text_has_its_own(sentencepiece):
    ours = Tokenizer(card(sentencepiece.to_str()))
    assert ours.encode("hi hi</s>hi") == sentencepiece.encode("hi hi</s>hi").ids
    assert ours.encode("<s>hi") == sentencepiece.encode("<s>hi", add_special_tokens=False).ids
    assert ours.encode("<s>hi").count(0) == 1


def test_sentencepiece_tokens_spell_their_text(sentencepiece):
    ours = Tokenizer(card(sentencepiece.to_str()))
    stream = Detokenizer(strip_first_space=ours.pads_first_word)
    assert "".join(stream.add(ours.bytes_of(t)) for t in ours.encode("hi é hi")[1:]) == "hi é hi"
    assert ours.bytes_of(sentencepiece.get_vocab_size()) == b""


def test_a_gguf_that_wants_a_bos_gets_one(tiny, tmp_path):
    path, _ = convert(tiny, tmp_path / "a.gguf", "F32", {"tokenizer.ggml.pre": "llama-bpe"})
    ours = Tokenizer(make_card(gguf_vocabulary(read_gguf(path)), 300))
    assert ours.encode("ab") == ours.encode("<s>ab") == [0, 258]


@given(
    text=st.text("abé🦊", max_size=30),
    stops=st.lists(st.text("abé🦊", min_size=1, max_size=4), max_size=3),
    cuts=st.lists(st.integers(0, 60)),
)
def test_text_ends_at_the_first_complete_stop_however_it_was_cut(text, stops, cuts):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    data, stream, finder = text.encode(), Detokenizer(), StopFinder(stops)
    pieces = [finder.add(stream.add(data[a:b])) for a, b in pairwise([0, *sorted(cuts), 200])]
    assert "".join(pieces) + finder.add("", is_last=True) == expected


def test_the_template_renders_as_transformers_does(smol):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "a <b> {{ c }}"}, {"role": "assistant", "content": "é"}]
    expected = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    template = ChatTemplate(folder_vocabulary(read_folder(smol)).chat_template)
    assert template.render(messages, {}) == expected


def test_templates_have_the_helpers_that_models_expect():
    source = "{% generation %}{{ bos_token }}{{ messages | tojson }}{{ mood }}{% endgeneration %}"
    messages = [{"content": "<é>"}]
    rendered = ChatTemplate(source, "<s>").render(messages, {"mood": "!"})
    assert rendered == f"<s>{json.dumps(messages, ensure_ascii=False)}!"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "broken"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 10000000000 }}", "too large"),
        ("{{ 9 ** 9999999999 }}", "too large"),
        ("{{ 'a' | center(10000000000) }}", "too large"),
        ("{{ 'a'.ljust(10000000000) }}", "too large"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "wrote more"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "too large",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_is_sandboxed_and_bounded(source, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        ChatTemplate(source, "<s>").render([], {})
    assert caught.value.status == 400


def test_a_template_cannot_catch_the_end_of_its_time(monkeypatch):
    """Jinja's `is sequence` swallows any Exception that comes while it calls `len`."""

    class Endless:
        def __len__(self):
            while True:
                pass

    monkeypatch.setattr(f"{ChatTemplate.__module__}.MAX_RENDER_S", 0.2)
    with pytest.raises(ApiError, match=r"ran for more than 0\.2 s"):
        ChatTemplate("{{ endless is sequence }}").render([], {"endless": Endless()})


def test_time_in_which_a_template_does_not_run_is_not_held_against_it(monkeypatch):
    monkeypatch.setattr(f"{ChatTemplate.__module__}.MAX_RENDER_S", 0.2)
    assert ChatTemplate("{{ pause(0.5) }}").render([], {"pause": time.sleep}) == "None"


def test_large_numbers_in_messages_are_no_danger_and_tools_default_to_none():
    source = "{{ messages[0] | tojson }} {{ messages[0] | string }} {{ tools is none }}"
    assert ChatTemplate(source, "<s>").render([1700000000], {}) == "1700000000 1700000000 True"


def test_a_folder_and_its_gguf_agree_on_what_the_ids_stand_for(tiny, smol, tmp_path):
    path, _ = convert(tiny, tmp_path / "a.gguf", "F32")
    folder, other = (make_card(folder_vocabulary(read_folder(f)), 300) for f in (tiny, smol))
    file = make_card(gguf_vocabulary(read_gguf(path)), 300)
    assert folder.token_ids == file.token_ids != other.token_ids
    assert folder.digest != file.digest


RUNS = st.tuples(
    st.sampled_from(["a", " ", "\n", "1", "12345.678,", "🦊猫", "the ", "<|im_end|>", "é", "ab"]),
    st.sampled_from([1, 2, 3, 50, 400]),
)


def unigram(lengths):
    """Written out, because its trainer gives another vocabulary each time."""
    runs = [(unit * n, -4 - n / 10) for unit in ("a", "ab", "▁", "1") for n in lengths]
    reference = Reference(models.Unigram([("<unk>", 0), ("b", -3), ("▁the", -3), *runs], 0))
    reference.pre_tokenizer = pre_tokenizers.Metaspace()
    return reference


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "unigram"])
def any_reference(request, smol_tokenizer):
    if request.param == "byte-level":
        return smol_tokenizer
    if request.param == "unigram":
        return unigram([1, 7, 10])
    reference = Reference(models.BPE(unk_token="<unk>"))
    reference.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trainer = trainers.BpeTrainer(vocab_size=300, show_progress=False, special_tokens=["<unk>"])
    reference.train_from_iterator([json.__doc__, "a" * 40, " " * 40, "ab" * 20, "1" * 9], trainer)
    return reference


@given(runs=st.lists(RUNS, min_size=20, max_size=60))
@settings(max_examples=40)
def test_a_text_has_the_same_tokens_in_chunks(any_reference, runs):
    text = "".join(unit * count for unit, count in runs)
    with patch.multiple(chunks, CHUNK=600, MARGIN=64):
        found = list(chunks.encode_in_chunks(any_reference, text))
    assert list(chain(*found)) == any_reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("lengths", [(1, 2, 4, 8), (1, 7, 10), (1, 15, 16)])
def test_a_unigram_models_words_are_never_joined_from_pieces(lengths):
    reference = unigram(lengths)
    for count in range(700, 1500, 7):
        text = "a" * count + " the" * 500
        with patch.multiple(chunks, CHUNK=600, MARGIN=64):
            found = list(chunks.encode_in_chunks(reference, text))
        assert list(chain(*found)) == reference.encode(text).ids
        assert len(found) > 1


def test_a_long_text_is_cut_into_pieces(smol_tokenizer):
    text = "12345.678," * 10_000
    found = list(chunks.encode_in_chunks(smol_tokenizer, text))
    assert max(map(len, found)) <= chunks.CHUNK
    assert list(chain(*found)) == smol_tokenizer.encode(text).ids


@given(st.sets(st.text("<|ab", min_size=1, max_size=5), max_size=8), st.text("<|abc", max_size=40))
def test_the_longest_marker_is_found_wherever_the_text_is_sliced(words, text):
    flat = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    with patch.object(special_tokens, "SLICE", 3):
        found = special_tokens.SpecialTokenFinder(words).replace(text, "[{}]".format)
    assert found == re.sub(flat, r"[\g<0>]", text)
