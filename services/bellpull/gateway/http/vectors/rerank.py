"""Reranking, as Cohere's and Jina's clients ask for it, and Text Embeddings Inference's."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter
from pydantic import BeforeValidator, Field

from bellpull.gateway.http.body import Items
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.http.vectors.exchange import (
    Computed,
    VectorsBody,
    add_vectors_routes,
    check_count,
    json_list,
)
from bellpull.gateway.http.writers import Json
from bellpull.gateway.limits.context import request_context
from bellpull.gateway.pooling import Texts
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.texts import TextEncoder
from bellpull.gateway.service import Gateway
from bellpull_schemas.cards import Vectors

PATHS = ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking", "/v2/rerank")
RESULT_FLOATS = 16  # writing a result takes about as long as so many floats


def _text_of(given: Any) -> Any:
    return given.get("text", given) if isinstance(given, dict) else given


Document = Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | dict[str, Any])]


class RerankBody(VectorsBody):
    task = "rerank"

    query: Document
    documents: Items[Document] = Field([])
    texts: Items[Document] = Field([])  # in their place, for a reply that is only the results
    top_n: int = aliased("top_n", "top_k", default=0, ge=0)  # 0 is all
    return_documents: bool = aliased("return_documents", "return_text", default=False)
    raw_scores: bool = False
    max_tokens_per_doc: int = Field(0, ge=0)

    async def tokenized(self, model: ServedModel, kind: Vectors) -> Texts:
        param, documents = ("texts", self.texts) if self.texts else ("documents", self.documents)
        check_count(len(documents), kind, param)
        encoder = TextEncoder(model, self.cut(model), param, self.model_prompt(kind))
        return await encoder.pairs(self.query, documents, self.max_tokens_per_doc or None)

    def answer(self, computed: Computed) -> Iterator[bytes]:
        logits = computed.vectors[:, 0].astype(np.float64)
        has_sigmoid = computed.kind.has_sigmoid and not self.raw_scores
        scores = np.exp(-np.logaddexp(0, -logits)) if has_sigmoid else logits
        best_first = np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()

        def result(index: int) -> Json:
            if self.texts:
                found: Json = {"index": index, "score": float(scores[index])}
                return found | {"text": self.texts[index]} if self.return_documents else found
            found = {"index": index, "relevance_score": float(scores[index])}
            return (
                found | {"document": {"text": self.documents[index]}}
                if self.return_documents
                else found
            )

        usage = {"prompt_tokens": computed.tokens, "total_tokens": computed.tokens}
        around = {
            "id": request_context().id,
            "object": "list",
            "model": computed.model,
            "usage": usage,
        }
        return json_list(
            lambda ranks: [result(best_first[rank]) for rank in ranks],
            (len(best_first), RESULT_FLOATS),
            None if self.texts else {**around, "results": []},
        )


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_vectors_routes(router, PATHS, gateway, RerankBody)
