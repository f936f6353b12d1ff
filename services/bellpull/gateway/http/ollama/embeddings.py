"""Ollama's /api/embed, and the older /api/embeddings."""

from collections.abc import Iterator

import msgspec
from fastapi import APIRouter

from bellpull.gateway.http.ollama.writer import nanoseconds
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.http.vectors.embeddings import EmbeddingsBody
from bellpull.gateway.http.vectors.exchange import Computed, add_vectors_routes, json_list
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.service import Gateway


class OllamaEmbedBody(EmbeddingsBody):
    normalize: bool | None = True  # which Ollama's clients rely on

    def answer(self, computed: Computed) -> Iterator[bytes]:
        around = {
            "model": computed.model,
            "total_duration": nanoseconds(computed.seconds),
            "load_duration": nanoseconds(request_context().model_wait_s),
            "prompt_eval_count": computed.tokens,
            "embeddings": [],
        }
        size = computed.vectors.shape
        return json_list(lambda rows: self.finished(computed, rows).tolist(), size, around)


class OllamaEmbeddingsBody(EmbeddingsBody):
    input: str = aliased("prompt")

    def answer(self, computed: Computed) -> Iterator[bytes]:
        yield msgspec.json.encode({"embedding": self.finished(computed, range(1))[0].tolist()})


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_vectors_routes(router, ["/api/embed"], gateway, OllamaEmbedBody)
    add_vectors_routes(router, ["/api/embeddings"], gateway, OllamaEmbeddingsBody)
