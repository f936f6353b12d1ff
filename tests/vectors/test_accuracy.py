"""Vectors and scores, from the request's text on, against sentence-transformers'."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from bellpull.errors import SetupError
from tests.support.cache import downloaded
from tests.support.encoders import convert_bert, write_qwen3_embedding, write_xlm_roberta
from tests.support.stack import stack
from tests.support.texts import E5, MINILM, QUERY, TEXTS, cosines, scores_in, vectors_in

LEAST_COSINE = 0.9995
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
XLM_ROBERTA = "ibm-granite/granite-embedding-107m-multilingual"
LONG = "The mill stood where the two roads met, and nobody had ground corn there since. " * 60
PUBLISHED = [
    MINILM,
    E5,
    *(pytest.param(n, marks=pytest.mark.full) for n in (MULTILINGUAL, XLM_ROBERTA)),
]


async def embedded(model, texts, flags=None, **body):
    async with stack(model, flags=flags) as client:
        return vectors_in(await client.ask("/v1/embeddings", input=texts, truncate=True, **body))


async def scored(model, query, texts, **body):
    async with stack(model) as client:
        return await client.ask("/v1/rerank", query=query, documents=texts, truncate=True, **body)


def least_cosine(found, expected):
    print(f"least cosine: {(least := cosines(found, expected).min()):.7f}")
    return least


def assert_same_vectors(found, expected):
    assert least_cosine(found, expected) > 0.99999
    assert np.linalg.norm(found, axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), 2e-3)


@pytest.mark.parametrize("repo", PUBLISHED)
async def test_a_published_model_has_the_same_vectors(repo):
    folder, texts = downloaded(repo), [*TEXTS, LONG, "", "[SEP] and <s> are tokens"]
    expected = SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"}).encode(texts)
    assert_same_vectors(await embedded(folder, texts), expected)


@pytest.mark.parametrize("repo", [MINILM, E5])
async def test_8_bit_weights_stay_close(repo):
    folder = downloaded(repo)
    found = await embedded(folder, TEXTS, {"quantize": "q8_0"})
    assert least_cosine(found, SentenceTransformer(str(folder)).encode(TEXTS)) > LEAST_COSINE


async def test_a_gguf_file_has_its_folders_vectors(minilm, tmp_path):
    found = await embedded(convert_bert(minilm, tmp_path / "m.gguf"), TEXTS)
    assert_same_vectors(found, SentenceTransformer(str(minilm)).encode(TEXTS))


@pytest.mark.parametrize(("mode", "normalises"), [("mean", False), ("cls", True)])
async def test_xlm_roberta_pools_as_its_folder_says(tmp_path, mode, normalises):
    prompts = {"prompts": {"query": "find, "}, "default_prompt_name": "query"}
    folder = write_xlm_roberta(tmp_path, mode, normalises, **prompts)
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    assert_same_vectors(await embedded(folder, TEXTS), expected)


async def test_a_space_that_ends_a_text_is_no_token_in_xlm_roberta(tmp_path):
    file, texts = write_xlm_roberta(tmp_path) / "tokenizer.json", ["the end ", "a </s> b\n"]
    tokenizer = json.loads(file.read_text())
    bare = tokenizer["pre_tokenizer"]["pretokenizers"][-1]
    file.write_text(json.dumps(tokenizer | {"pre_tokenizer": bare}))
    expected = SentenceTransformer(str(tmp_path)).encode(texts)
    assert_same_vectors(await embedded(tmp_path, texts), expected)


async def test_a_decoder_pools_its_last_token_across_chunks_and_cached_pages(tmp_path):
    folder = write_qwen3_embedding(tmp_path)
    reference = SentenceTransformer(str(folder))
    async with stack(folder, flags={"window_tokens": 32}) as client:
        for name in (None, "query"):
            body = {"input": TEXTS, "truncate": True, "prompt_name": name}
            first, again = [vectors_in(await client.ask("/v1/embeddings", **body)) for _ in "ab"]
            assert_same_vectors(first, reference.encode(TEXTS, prompt_name=name))
            assert np.array_equal(again, first)


@pytest.mark.parametrize("query", [QUERY, LONG], ids=["short", "long"])
async def test_a_reranker_has_the_same_scores_and_order(ms_marco, query):
    texts = [*TEXTS, LONG]
    expected = CrossEncoder(str(ms_marco)).predict([(query, text) for text in texts])
    reply = await scored(ms_marco, query, texts)
    print(f"largest difference: {np.abs(scores_in(reply) - expected).max():.4f}")
    assert scores_in(reply) == pytest.approx(expected, abs=0.01)
    assert [result["index"] for result in reply["results"]] == np.argsort(-expected).tolist()


async def test_an_xlm_roberta_reranker_has_its_own_head_and_a_sigmoid(tmp_path):
    folder = write_xlm_roberta(tmp_path, "rank")
    expected = CrossEncoder(str(folder)).predict([("the way?", text) for text in TEXTS])
    assert np.ptp(expected) > 0.02
    assert scores_in(await scored(folder, "the way?", TEXTS)) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", [{"path": "2_Dense", "type": "models.Dense"}], "a 'Dense' module"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "the prompt"),
    ],
)
async def test_pooling_that_is_not_done_here_is_refused(minilm, tmp_path, file, content, cause):
    folder = shutil.copytree(minilm, tmp_path / "m")
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(SetupError, match=cause):
        await embedded(folder, ["a"])


def converted_whole(peers, folder, path):
    script = [peers / "venv/bin/python", peers / "src/llama/convert_hf_to_gguf.py", folder]
    done = subprocess.run([*script, "--outtype", "f16", "--outfile", path], capture_output=True)
    assert done.returncode == 0, done.stderr[-1500:].decode()
    return path


@pytest.mark.parametrize("repo", [MINILM, E5, XLM_ROBERTA])
async def test_llama_cpps_own_file_of_an_encoder_agrees(peers, tmp_path, repo):
    folder = downloaded(repo)
    found = await embedded(converted_whole(peers, folder, tmp_path / "m.gguf"), TEXTS)
    assert least_cosine(found, SentenceTransformer(str(folder)).encode(TEXTS)) > LEAST_COSINE


async def test_llama_cpps_own_file_of_a_bert_reranker_is_refused(peers, ms_marco, tmp_path):
    with pytest.raises(SetupError, match="lacks the pooler"):
        await scored(converted_whole(peers, ms_marco, tmp_path / "m.gguf"), QUERY, TEXTS)
