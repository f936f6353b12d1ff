"""Tokenizers rebuilt from GGUF, as a gateway uses them, against independent references."""

import base64
import io
import json
import random
import shutil
import sysconfig
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from transformers.convert_slow_tokenizer import bytes_to_unicode

from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.errors import SetupError
from bellpull.gateway.output.detokenizer import Detokenizer
from bellpull.gateway.text.tokenizer import Tokenizer

CORPUS = (Path(sysconfig.get_path("stdlib")) / "textwrap.py").read_text()
ODD = ["", " ", "  a", "a  ", "\n\n x\t", "🦊猫 é", " " * 37 + "x", "a<table>b", "1234 <0x41>"]
MARK = "\n__ggml_vocab_test__\n"
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def write_vocabulary(path, architecture="llama", **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return gguf_vocabulary(read_gguf(path))


def byte_level(path, markers=(), **keys):
    tokens = [*markers, *BYTES, "ab"]
    kinds = [3] * len(markers) + [1] * (len(BYTES) + 1)
    usual = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds}
    return write_vocabulary(path, **usual | {"merges": ["a b"]} | keys)


def in_gateway(vocabulary):
    return Tokenizer(make_card(vocabulary, 1 << 20))


def streamed(tokenizer, tokens):
    stream = Detokenizer(strip_first_space=tokenizer.pads_first_word)
    return "".join(stream.add(tokenizer.bytes_of(token)) for token in tokens)


@pytest.mark.parametrize("adds_space", [True, False], ids=["as-llama", "as-gemma"])
def test_sentence_pieces_agree_with_the_sentencepiece_package(tmp_path, adds_space):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=adds_space,
        user_defined_symbols=[] if adds_space else ["<table>", "\n", "\n\n"],
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(model.vocab_size())
    kinds = [2, 3, 3, *([] if adds_space else [4] * 3), *[6] * 256]
    tokenizer = in_gateway(
        write_vocabulary(
            tmp_path / "a.gguf",
            model="llama",
            tokens=[model.id_to_piece(i) for i in ids],
            scores=[model.get_score(i) for i in ids],
            token_type=kinds + [1] * (len(ids) - len(kinds)),
            bos_token_id=1,
            unknown_token_id=0,
            add_space_prefix=adds_space,
        )
    )
    rng = random.Random(0)
    cuts = [CORPUS[at : at + rng.randrange(200)] for at in range(0, len(CORPUS), 50)]
    for text in (*ODD, *cuts, *("".join(rng.sample(cut, len(cut))) for cut in cuts)):
        tokens = tokenizer.encode(text)
        assert tokens == model.encode(text, add_bos=True), text
        assert streamed(tokenizer, tokens[1:]) == text
    assert tokenizer.encode("a</s>")[-1] == 2
    assert tokenizer.encode(tokenizer.escape_special("a</s>")) == model.encode(
        "a</s>", add_bos=True
    )


@pytest.mark.parametrize(("architecture", "text"), [("phi3", " a"), ("llama", " \na")])
def test_phi_3s_markers_take_in_the_line_break_after_them(tmp_path, architecture, text):
    tokens, kinds = ["<s>", "<|user|>", "\u2581", "\n", "a"], [3, 3, 1, 1, 1]
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * 5}
    tokenizer = in_gateway(write_vocabulary(tmp_path / "a.gguf", architecture, **keys))
    assert tokenizer.decode(tokenizer.encode("<|user|>\na<s>\na")) == f"<|user|>{text}<s> \na"


# Kimi's own, from tokenization_kimi.py.
UPPER, LOWER = (
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
)
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def kimi_folder(tiny, smol_tokenizer, tmp_path):
    """With some of SmolLM2's tokens as its ranked byte strings."""
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tok*"))
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    pieces = [bytes(map(byte_of.get, smol_tokenizer.id_to_token(n))) for n in range(17, 9000)]
    ranked = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces]))
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(ranked))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        len(ranked) + n: t for n, t in ((1, "[EOS]"), (2, "<|im_end|>"), (17, "<|im_middle|>"))
    }
    config = {"added_tokens_decoder": {n: {"content": token} for n, token in added.items()}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder, ranked, added


def test_kimis_tokens_agree_with_tiktoken_from_a_folder_and_from_gguf(kimi_folder, tmp_path):
    folder, ranked, added = kimi_folder
    reference = tiktoken.Encoding(
        "kimi",
        pat_str=KIMI_PATTERN,
        mergeable_ranks={piece: rank for rank, piece in enumerate(ranked)},
        special_tokens={token: n for n, token in added.items()},
    )
    spelling, after = bytes_to_unicode(), range(len(ranked), max(added) + 1)
    tokens = ["".join(spelling[byte] for byte in piece) for piece in ranked]
    tokens += (added.get(n, f"[PAD{n}]") for n in after)
    kinds = [1] * len(ranked) + [3 if n in added else 5 for n in after]
    keys = {"model": "gpt2", "pre": "kimi-k2", "tokens": tokens, "token_type": kinds}
    in_folder = folder_vocabulary(read_folder(folder))
    assert in_folder.eos_tokens >= {len(ranked) + 1, len(ranked) + 2}
    for vocabulary in (in_folder, write_vocabulary(tmp_path / "a.gguf", **keys)):
        tokenizer = in_gateway(vocabulary)
        for text in (*ODD, CORPUS, "a<|im_middle|>the汉字iPhone'S 々〇かなthe<|im_end|>"):
            found = tokenizer.encode(text)
            assert found == reference.encode(text, allowed_special="all"), text
            assert streamed(tokenizer, found) == text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tiktoken.model", "YQ== 0\nYg== 2", "not a list of ranked tokens"),
        ("tiktoken.model", "YQ==", "not a list of ranked tokens"),
        ("tokenizer_config.json", "{}", "is not Kimi's"),
        (
            "tokenizer_config.json",
            '{"added_tokens_decoder": {"5": {"content": "<|im_middle|>"}}}',
            "do not follow",
        ),
    ],
)
def test_an_unusable_tiktoken_model_is_refused(kimi_folder, name, text, cause):
    (kimi_folder[0] / name).write_text(text)
    with pytest.raises(SetupError, match=cause):
        folder_vocabulary(read_folder(kimi_folder[0]))


@pytest.mark.full
def test_smollm3s_tokens_from_gguf_are_those_of_its_own_tokenizer(tmp_path):
    path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")
    own, parts = tokenizers.Tokenizer.from_file(path), json.loads(Path(path).read_text())
    tokens = [own.id_to_token(n) for n in range(own.get_vocab_size())]
    kinds = [1] * len(parts["model"]["vocab"]) + [3] * len(parts["added_tokens"])
    merges = [" ".join(merge) for merge in parts["model"]["merges"]]
    keys = {"model": "gpt2", "pre": "smaug-bpe", "tokens": tokens, "token_type": kinds}
    tokenizer = in_gateway(write_vocabulary(tmp_path / "a.gguf", merges=merges, **keys))
    # Some of its words are tokens that no merge makes.
    for text in (*ODD, CORPUS, own.decode(range(100_000, 128_000))):
        assert tokenizer.encode(text) == own.encode(text).ids


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| iPhone|'s| 12345|;/|\n| क|ि"),
        ("smollm", "I|'|M| iPhone|'s| |1|2|3|4|5|;/|\n| क|ि"),
        ("llama-bpe", "I|'M| iPhone|'s| |123|45|;/\n| क|ि"),
        ("qwen2", "I|'M| iPhone|'s| |1|2|3|4|5|;/\n| क|ि"),
        ("qwen35", "I|'M| iPhone|'s| |1|2|3|4|5|;/\n| कि"),
        ("tekken", "I|'M| i|Phone|'s| |1|2|3|4|5|;/\n| कि"),
        ("gpt-4o", "I'M| i|Phone's| |123|45|;/\n| कि"),
        ("glm4", "I|'M| iPhone|'s| |123|45|;/\n| क|िa汉字かな"),
        ("deepseek-v3", "I|'M| iPhone|'s| |123|45|;/\n| कि|(a|汉字かな"),
        ("kimi-k2", "I'M| i|Phone's| |123|45|;/\n| किa|汉字|かな|;\n|/"),
    ],
)
def test_each_pre_tokenizer_cuts_words_its_own_way(tmp_path, pre, words):
    tokenizer = tokenizers.Tokenizer.from_str(byte_level(tmp_path / "a.gguf", pre=pre).tokenizer)
    text = words.replace("|", "")
    places = [place for _, place in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:end] for start, end in places) == words


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"], ["<|start_header_id|>"]),
        (["<|endoftext|>", "<|im_end|>"], ["<|im_start|>"]),
        (["<eos>", "<end_of_turn>"], ["<start_of_turn>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["<|turn>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["</s>", "<|end|>"], ["<|user|>"]),
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["<|assistant|>", "<|system|>"]),
        (["[EOS]", "[EOT]", "<|im_end|>"], ["[BOS]", "<|im_middle|>"]),
        (["<|pad|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"], ["<\uff5cUser\uff5c>"]),
    ],
)
def test_every_familys_turns_end(tmp_path, ends, others):
    vocabulary = byte_level(tmp_path / "a.gguf", ends + others, eos_token_id=0)
    assert vocabulary.eos_tokens == set(range(len(ends)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"merges": ["a c"]}, "the merge 'a c'"),
        ({"markers": ["a"]}, "appears twice"),
        ({"eos_token_id": 999}, "sizes disagree"),
        ({"model": "llama"}, "sizes disagree"),
        ({"tokens": [1, 2]}, "Expected `str`"),
    ],
)
def test_a_corrupt_vocabulary_is_refused(tmp_path, keys, cause):
    with pytest.raises(SetupError, match=cause):
        byte_level(tmp_path / "a.gguf", **keys)


def test_a_folder_that_nests_its_text_model_gives_its_ends_and_template(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": [7, 9]}}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "with images"}))
    vocabulary = folder_vocabulary(read_folder(folder))
    assert (vocabulary.eos_tokens, vocabulary.chat_template) == ({1, 7, 9}, "with images")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_an_end_that_is_no_id_is_refused_with_its_files_name(tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(SetupError, match=f"/{name} is not valid: .*eos_token_id"):
        folder_vocabulary(read_folder(folder))


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35", "gpt-2", "mpt"),
        *("refact", "starcoder", "command-r", "deepseek-coder"),
    ],
)
def test_real_vocabularies_give_the_recorded_tokens(peers, name):
    path = peers / "src/llama/models" / f"ggml-vocab-{name}.gguf"
    tokenizer = in_gateway(gguf_vocabulary(read_gguf(path)))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(MARK).split(MARK)
    lines = Path(f"{path}.out").read_text().splitlines()
    start = len(tokenizer.encode(""))
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        tokens = tokenizer.encode(text)[start:]
        composed = unicodedata.normalize("NFC", text)
        if name == "qwen35" and composed != text:
            # The record follows llama.cpp, which leaves out the model's NFC step.
            assert streamed(tokenizer, tokens) == composed
            continue
        assert tokens == [int(token) for token in line.split()], text
        assert streamed(tokenizer, tokens) == text
