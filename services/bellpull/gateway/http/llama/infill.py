"""llama-server's /infill, which editors use to complete code."""

from fastapi import APIRouter
from pydantic import Field

from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.generate import add_generation_route
from bellpull.gateway.http.generation_body import Prepared
from bellpull.gateway.http.llama.routes import LlamaCompletionBody
from bellpull.gateway.limits.offload import on_body
from bellpull.gateway.prompt.infill import Snippet, infill_markers, infill_prompt
from bellpull.gateway.prompt.model import ServedModel
from bellpull.gateway.service import Gateway

MAX_SNIPPETS = 256


class ExtraFile(Fields):
    filename: str = "other_file"
    text: str


class InfillBody(LlamaCompletionBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field([], max_length=MAX_SNIPPETS)
    prompt: str = ""  # the start of the middle

    def limit(self) -> int | None:
        """Editors send 0 to have their context cached, and it is computed only for a token."""
        return 1 if self.max_tokens == 0 else super().limit()

    async def prepare(self, gateway: Gateway, model: ServedModel) -> Prepared:
        markers = infill_markers(model, "model")
        code = (self.input_prefix, self.input_suffix, self.prompt)
        snippets = [Snippet(extra.filename, extra.text) for extra in self.input_extra]
        prompt = await on_body(lambda: infill_prompt(model, markers, code, snippets, self.limit()))
        return await self.prepared(model, [prompt], markers.ends)


def add_routes(router: APIRouter, gateway: Gateway) -> None:
    add_generation_route(router, "/infill", gateway, InfillBody)
