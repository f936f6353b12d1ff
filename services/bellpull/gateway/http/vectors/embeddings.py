"""Embeddings, as OpenAI's, llama-server's and Text Embeddings Inference's clients ask for them."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter
from numpy.typing import NDArray
from pydantic import Field

from bellpull.gateway.errors import bad_request, loggable_bad_request
from bellpull.gateway.http.llama.tokenizing import mixed_prompt
from bellpull.gateway.http.openapi import shape
from bellpull.gateway.http.samplers import aliased
from bellpull.gateway.http.vectors.exchange import (
    Computed,
    VectorsBody,
    add_vectors_routes,
    check_count,
    json_list,
)
from bellpull.gateway.http.writers import Json
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.pooling import Texts
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.prompt.texts import Input, TextEncoder
from bellpull.gateway.prompt.tokens import check_tokens
from bellpull.gateway.service import Gateway
from bellpull_schemas.cards import Vectors

LARGEST_INT16 = 32760  # to which llama-server scales a vector's largest value, with a norm of 0


class EmbeddingsBody(VectorsBody):
    task = "embed"

    input: Annotated[Any, shape(str | list[int] | list[str] | list[list[int]])] = aliased(
        "input", "content", "inputs"
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    normalize: bool | None = None
    embd_normalize: Annotated[int, Field(ge=-1, le=16)] | None = None

    def _check_ids(self, model: ServedModel, ids: list[int]) -> None:
        """Another tokenizer's ids would give a vector that looks right, and means nothing."""
        start, end = model.card.tokenizer.start, model.card.tokenizer.end
        is_wrapped = ids[: len(start)] == start and ids[len(ids) - len(end) :] == end
        if not is_wrapped or not all(0 <= token < model.card.vocabulary for token in ids):
            raise loggable_bad_request(
                "`input` has token ids that are not this model's, as /tokenize gives them with "
                "`add_special`; send text, which LangChain does with "
                "check_embedding_ctx_length=False",
                "input",
            )

    def _one(self, model: ServedModel, given: Any) -> Input:
        if isinstance(given, str):
            return given
        if not isinstance(given, list) or not all(type(token) is int for token in given):
            message = "`input` must be a string, a list of token ids, or a list of either"
            raise bad_request(message, "input")
        self._check_ids(model, given)
        return given

    def _inputs(self, model: ServedModel, kind: Vectors) -> list[Input]:
        given = self.input
        is_batch = isinstance(given, list) and not any(type(item) is int for item in given)
        check_count(len(given) if is_batch else 1, kind, "input")
        return [self._one(model, item) for item in (given if is_batch else [given])]

    async def tokenized(self, model: ServedModel, kind: Vectors) -> Texts:
        if (self.dimensions or 0) > kind.width:
            message = (
                f"`dimensions` is {self.dimensions}, but this model's vectors have {kind.width}"
            )
            raise loggable_bad_request(message, "dimensions")
        encoder = TextEncoder(model, self.cut(model), "input", self.model_prompt(kind))
        inputs, self.input = await on_body(lambda: self._inputs(model, kind)), None
        return await encoder.singles(inputs)

    def finished(self, computed: Computed, rows: range) -> NDArray[np.float32]:
        """Cut to `dimensions`, and then normalised."""
        vectors = computed.vectors[rows.start : rows.stop, : self.dimensions]
        normalises = computed.kind.normalises if self.normalize is None else self.normalize
        order = (2 if normalises else -1) if self.embd_normalize is None else self.embd_normalize
        if order < 0:
            return vectors
        norms = np.linalg.norm(vectors.astype(np.float64), order or np.inf, axis=1, keepdims=True)
        scale = 1 if order else LARGEST_INT16
        return np.asarray(vectors * (scale / np.maximum(norms, 1e-12)), np.float32)

    def answer(self, computed: Computed) -> Iterator[bytes]:
        def items(rows: range) -> list[Json]:
            vectors = self.finished(computed, rows)
            is_floats = self.encoding_format == "float"
            written = (
                vectors.tolist()
                if is_floats
                else [b64encode(v.tobytes()).decode() for v in vectors]
            )
            pairs = zip(rows, written, strict=True)
            return [{"object": "embedding", "index": i, "embedding": one} for i, one in pairs]

        usage = {"prompt_tokens": computed.tokens, "total_tokens": computed.tokens}
        around = {"object": "list", "model": computed.model, "usage": usage, "data": []}
        return json_list(items, computed.vectors.shape, around)


class LlamaEmbeddingsBody(EmbeddingsBody):
    """/embeddings is also OpenAI's route without its /v1. Its SDKs always name a format."""

    @property
    def _is_openai(self) -> bool:
        return "encoding_format" in self.model_fields_set

    def _one(self, model: ServedModel, given: Any) -> Input:
        if self._is_openai:
            return super()._one(model, given)
        parts, tokenizer = mixed_prompt(given, "input"), model.card.tokenizer
        if len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        check_tokens(model, [part for part in parts if isinstance(part, int)], "input")
        texts = iter(tokenizer.encode_each([p for p in parts if isinstance(p, str)], model.longest))
        return [token for p in parts for token in (next(texts) if isinstance(p, str) else [p])]

    def answer(self, computed: Computed) -> Iterator[bytes]:
        def items(rows: range) -> list[Json]:
            pairs = zip(rows, self.finished(computed, rows).tolist(), strict=True)
            return [{"index": index, "embedding": [vector]} for index, vector in pairs]

        return (
            super().answer(computed)
            if self._is_openai
            else json_list(items, computed.vectors.shape)
        )


class EmbedBody(EmbeddingsBody):
    """Text Embeddings Inference's /embed, whose reply is only the vectors."""

    def answer(self, computed: Computed) -> Iterator[bytes]:
        return json_list(
            lambda rows: self.finished(computed, rows).tolist(), computed.vectors.shape
        )


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_vectors_routes(router, ["/v1/embeddings"], gateway, EmbeddingsBody)
    add_vectors_routes(router, ["/embeddings", "/embedding"], gateway, LlamaEmbeddingsBody)
    add_vectors_routes(router, ["/embed"], gateway, EmbedBody)
