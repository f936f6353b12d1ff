"""The routes for vectors, through their clients, in one process and in a fleet."""

import base64
from functools import partial

import numpy as np
import ollama
import openai
import pytest
from tokenizers import Tokenizer

from testing.api import Api, C, together
from testing.processes import Processes
from tests.support.texts import QUERY, TEXTS, scores_in, vectors_in

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"


@pytest.fixture(scope="module")
def api(tmp_path_factory, bus, minilm, ms_marco, tiny):
    folder = tmp_path_factory.mktemp("vectors")
    models = {"embedder": minilm, "reranker": ms_marco, "chat": tiny}
    tables = (f'[models.{name}]\nmodel = "{path}"\n' for name, path in models.items())
    (folder / "config.toml").write_text("".join(tables))
    with Processes(folder) as processes:
        api = Api(processes.stack(bus, ("--config", folder / "config.toml")))
        for name in models:
            api.ask("/models/load", model=name)
        yield api


@pytest.fixture(scope="module")
def vectors(api):
    return vectors_in(api.ask(EMBED, input=TEXTS))


def test_the_sdk_gets_the_same_floats_as_base64(api, vectors, minilm):
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none")
    reply = client.embeddings.create(model="embedder", input=TEXTS)
    assert np.array_equal([item.embedding for item in reply.data], vectors)
    tokenizer = Tokenizer.from_file(str(minilm / "tokenizer.json"))
    tokenizer.no_padding()
    ids = [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    assert np.array_equal(vectors_in(api.ask(EMBED, input=ids)), vectors)
    (raw,) = api.ask(EMBED, input=TEXTS[0], encoding_format="base64")["data"]
    assert base64.b64decode(raw["embedding"]) == vectors[0].astype("<f4").tobytes()


def test_fewer_dimensions_are_normalised_again(api, vectors):
    expected = vectors[:, :48] / np.linalg.norm(vectors[:, :48], axis=1, keepdims=True)
    assert vectors_in(api.ask(EMBED, input=TEXTS, dimensions=48)) == pytest.approx(expected, 1e-5)


def test_the_other_servers_routes_give_the_same_vectors(api, vectors):
    listed = vectors.tolist()
    assert api.ask("/embedding", content=TEXTS[0]) == [{"index": 0, "embedding": listed[:1]}]
    assert [item["embedding"][0] for item in api.ask("/embeddings", input=TEXTS)] == listed
    assert api.ask("/embed", inputs=TEXTS) == listed
    client = ollama.Client(api.url)
    assert client.embed("embedder", TEXTS).embeddings == listed
    assert client.embeddings("embedder:latest", TEXTS[1]).embedding == listed[1]


def test_a_vector_has_the_same_bits_alone_and_in_any_batch_under_load(api, vectors):
    orders = [np.random.default_rng(seed).integers(len(TEXTS), size=70) for seed in range(3)]
    orders += [[index] for index in range(len(TEXTS))]
    calls = [partial(api.ask, EMBED, input=[TEXTS[i] for i in order]) for order in orders]
    for order, reply in zip(orders, together(calls), strict=True):
        assert np.array_equal(vectors_in(reply), vectors[order])


def test_a_score_has_the_same_bits_alone(api):
    alone = [scores_in(api.ask(RERANK, query=QUERY, documents=[text]))[0] for text in TEXTS]
    assert scores_in(api.ask(RERANK, query=QUERY, documents=TEXTS)).tolist() == alone


def test_a_reranker_answers_in_each_clients_shape(api):
    results = api.ask(RERANK, query=QUERY, documents=TEXTS)["results"]
    assert results[0]["index"] == 0
    documents = [{"text": text} for text in TEXTS]
    cohere = api.ask("/v2/rerank", query=QUERY, documents=documents, top_n=2, return_documents=True)
    assert cohere["results"] == [r | {"document": documents[r["index"]]} for r in results[:2]]
    expected = [{"index": r["index"], "score": r["relevance_score"]} for r in results]
    assert api.ask("/rerank", query=QUERY, texts=TEXTS) == expected


def test_a_text_is_cut_only_if_that_is_asked_for(api):
    fits, over = "word " * 254, "word " * 254 + "more"
    refused = api.post(EMBED, input=["a", fits, over])
    error = refused.json()["error"]
    assert (refused.status_code, error["code"]) == (400, "context_length_exceeded")
    assert all(said in error["message"] for said in ("item 2", "257", "256", "truncate"))
    with pytest.raises(ollama.ResponseError, match="truncate"):
        ollama.Client(api.url).embed("embedder", over)
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert api.ask(EMBED, input=over, **asked)["data"] == api.ask(EMBED, input=fits)["data"]
    cut = api.ask(EMBED, input=over, truncate_prompt_tokens=4)
    assert cut["data"] == api.ask(EMBED, input="word word")["data"]
    assert api.post(RERANK, query=fits, documents=[fits + over]).status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (EMBED, {"input": []}, 400, "is empty"),
        (EMBED, {"input": ["a", None]}, 400, "must be a string"),
        (EMBED, {"input": ["a"] * 16385}, 400, "the limit is 16384"),
        (EMBED, {"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        (EMBED, {"input": "a", "dimensions": 385}, 400, "have 384"),
        (EMBED, {"input": "a", "prompt_name": "query"}, 400, "this model has none"),
        (EMBED, {"input": "a", "model": "chat"}, 400, "'chat' generates text"),
        (EMBED, {"input": "a", "model": "reranker"}, 400, "send it to /v1/rerank"),
        (C, {"prompt": "a", "model": "embedder"}, 400, "send it to /v1/embeddings"),
        (RERANK, {"query": "a", "documents": []}, 400, "is empty"),
        (RERANK, {"documents": ["a"]}, 400, "query"),
    ],
)
def test_a_wrong_request_is_told_the_cause(api, path, body, status, cause):
    response = api.post(path, **body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_texts_and_their_tokens_are_counted(api):
    def counts():
        texts = api.metric("bellpull_pooled_texts_total", model="embedder")
        return np.array([texts, api.metric("bellpull_key_prompt_tokens_total")])

    api.ask(EMBED, input="a")
    before = counts()
    tokens = api.ask(EMBED, input=TEXTS)["usage"]["prompt_tokens"]
    assert (counts() - before).tolist() == [len(TEXTS), tokens]
