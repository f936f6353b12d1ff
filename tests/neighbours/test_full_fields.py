"""Every list and string of every route, filled to its limit with right and with wrong things.

The limits are scaled down to keep this quick. What it counts is allocations and calls, which grow
with a body in the same way at any scale; `benchmarks.neighbours` has the times at full size.
"""

import asyncio
import json
import sys
import tracemalloc

import pytest

from bellpull.gateway.http.anthropic import routes as anthropic
from bellpull.gateway.http.app import make_app
from bellpull.gateway.http.body import MEMORY_PER_BYTE, MEMORY_PER_SIGN
from bellpull.gateway.http.llama import routes as llama
from bellpull.gateway.http.llama import tokenizing
from bellpull.gateway.http.llama.infill import InfillBody
from bellpull.gateway.http.ollama.generation import OllamaChatBody, OllamaGenerateBody
from bellpull.gateway.http.openai import responses
from bellpull.gateway.http.openai import routes as openai
from bellpull.gateway.http.pages import routes as pages
from bellpull.gateway.http.vectors import exchange
from bellpull.gateway.http.vectors.embeddings import EmbeddingsBody
from bellpull.gateway.http.vectors.rerank import RerankBody
from bellpull.gateway.prompt.grammars.compile import MAX_CHARACTERS
from bellpull.gateway.text import json_text
from testing.api import C, H, user
from tests.support.stack import routes_of, stack

SIZE = 140_000  # bytes, which is large to the gateway
TEXT = {"type": "text", "text": "a"}
CALL = {"name": "f", "arguments": "{}"}
COMMON = {
    "stop": ["a"],
    "logit_bias": [["a", 1]],
    "dry_multiplier": 1,
    "dry_sequence_breakers": ["a"],
    "samplers": ["dry"],
    "model": "a",
    "unknown": ["a"],
    "best_of": 1,
}
TOOL = {"name": "f", "description": "a", "parameters": {"required": ["a"]}}
CHAT = {
    "messages": [
        *user([TEXT]),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}], "name": "a"},
    ],
    "tools": [{"function": TOOL}],
    "tool_choice": {"type": "allowed_tools", "mode": "none", "tools": [{"name": "f"}]},
    "chat_template_kwargs": {"a": ["a"]},
}
MESSAGES = {
    "system": [TEXT],
    "messages": user([{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]),
    "tools": [TOOL],
    "tool_choice": {"type": "none"},
}
RESPONSES = {
    "input": [{"type": "reasoning", "summary": [TEXT]}, {"content": [TEXT]}],
    "instructions": "a",
    "metadata": {"a": "b"},
}
NAMESPACE = {"type": "namespace", "name": "a", "tools": [{"name": f"f{n}"} for n in range(24)]}
BODIES = [
    (C, {"prompt": [[5]], **COMMON}),
    (C, {"prompt": "a", "guided_choice": ["a"]}),
    (C, {"prompt": "a", "json_schema": {"enum": ["a"]}}),
    (C, {"prompt": "a", "regex": "a"}),
    (H, CHAT),
    ("/v1/chat/completions/input_tokens", {"messages": user("a")}),
    ("/apply-template", {"messages": user("a")}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/messages", {"messages": user("a")}),
    ("/v1/responses", RESPONSES),
    ("/v1/responses/input_tokens", {"input": "a"}),
    ("/v1/responses", {"input": "a", "tools": [NAMESPACE], "tool_choice": "none"}),
    (
        "/v1/responses/input_tokens",
        {"input": [{"type": "tool_search_output", "tools": [NAMESPACE]}]},
    ),
    ("/completion", {"prompt": [["a", 5]], "n": 2, "logit_bias": {"5": 1}}),
    ("/tokenize", {"content": ["a", 5], "with_pieces": True}),
    ("/detokenize", {"tokens": [5]}),
    ("/pages/render", {"texts": ["a"]}),
    (
        C,
        {"prompt": "a", "bad_words": ["a"], "stop_token_ids": [5], "lora": [{"id": 0, "scale": 0}]},
    ),
    ("/infill", {"input_prefix": "a", "input_suffix": "a", "input_extra": [{"text": "a"}]}),
    ("/api/chat", {"messages": user("a"), "options": {"stop": ["a"]}}),
    ("/api/generate", {"prompt": "a", "suffix": "a"}),
    ("/v1/embeddings", {"input": ["a"], "truncate": True}),
    ("/embedding", {"content": [["a", 5]]}),
    ("/v1/rerank", {"query": "a", "documents": [{"text": "a"}], "return_documents": True}),
]
# They read one of the bodies above, or only a name.
ALIKE = {"/embed", "/api/embed", "/api/embeddings", "/reranking", "/v2/rerank"}
ALIKE |= {"/api/show", "/api/pull", "/models/load", "/models/unload"}


def repeated(item):
    return [item] * (SIZE // (1 + len(json.dumps(item, separators=(",", ":")))))


def filled(value):
    """With one list or string in it at the limit."""
    if isinstance(value, str):
        yield from ("1," * (SIZE // 2), json.dumps(repeated([])))
    elif isinstance(value, list):
        yield from map(repeated, (value[0], "ab", 500, {}))
        for at, inner in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in filled(inner))
    elif isinstance(value, dict):
        yield value | {f"k{n}": 0 for n in range(SIZE // 11)}
        for key, inner in value.items():
            yield from ({**value, key: changed} for changed in filled(inner))


async def test_every_route_with_a_body_is_tried(tiny):
    async with stack(tiny) as client:
        routes = routes_of(client.gateway)
    posts = {path.removeprefix("/v1") for method, path in routes if method == "POST"}
    assert posts == {path.removeprefix("/v1") for path, _ in BODIES} | ALIKE


def lists_in(schema):
    if isinstance(schema, dict):
        yield from [schema] * (schema.get("type") == "list")
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        yield from lists_in(inner)


@pytest.mark.parametrize(
    "kind",
    [
        *(
            openai.ChatCompletionBody,
            openai.CompletionBody,
            anthropic.MessagesBody,
            responses.ResponsesBody,
        ),
        *(llama.LlamaCompletionBody, tokenizing.DetokenizeBody, pages._Texts),
        *(InfillBody, OllamaChatBody, OllamaGenerateBody, EmbeddingsBody, RerankBody),
    ],
)
def test_every_list_stops_at_its_first_wrong_item(kind):
    lists = list(lists_in(kind.__pydantic_core_schema__))
    assert lists
    assert all(found.get("fail_fast") for found in lists)


@pytest.mark.parametrize(("path", "body"), BODIES, ids=[path for path, _ in BODIES])
async def test_a_full_field_takes_no_more_than_it_is_charged(
    coder, minilm, ms_marco, path, body, monkeypatch
):
    model = minilm if "embed" in path else ms_marco if "rerank" in path else coder
    scale = (8 << 20) // SIZE
    monkeypatch.setattr(
        json_text, "MAX_COUNTS", {k: n // scale for k, n in json_text.MAX_COUNTS.items()}
    )
    monkeypatch.setattr("bellpull.gateway.text.chunks.CHUNK", 4096)
    monkeypatch.setitem(MAX_CHARACTERS, "schema", MAX_CHARACTERS["schema"] // scale)
    monkeypatch.setattr(tokenizing, "PART_TOKENS", 1024)
    monkeypatch.setattr(exchange, "MAX_TEXTS", exchange.MAX_TEXTS // scale)
    async with stack(model) as client:
        assert (await client.post(path, json={**body, "max_tokens": 1})).status_code == 200
        app = make_app(client.gateway)
        for changed in filled(body):
            data = json.dumps({**changed, "max_tokens": 1}, separators=(",", ":")).encode()
            status, calls, peak = await measured(app, path, data)
            signs = sum(data.count(sign) * cost for sign, cost in MEMORY_PER_SIGN.items())
            shown = (data[:300], data[-300:])
            assert status in (200, 400), shown
            assert peak < min(MEMORY_PER_BYTE * len(data) + signs, 20 * len(data)) + SIZE * 4, shown
            assert calls < 20_000, shown  # on the event loop, where one for each item is 35,000


async def measured(app, path, data):
    """Without a client, whose memory would count."""
    unread, statuses, calls = [{"type": "http.request", "body": data}], [], 0

    async def receive():
        return unread.pop() if unread else await asyncio.Future()

    async def send(message):
        statuses.append(message.get("status"))

    def count(frame, event, _):
        nonlocal calls
        calls += event in ("call", "c_call") and "/gateway/" in frame.f_code.co_filename

    headers = [(b"content-length", b"%d" % len(data))]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    tracemalloc.start()
    sys.setprofile(count)
    try:
        await app({**scope, "query_string": b""}, receive, send)
        return statuses[0], calls, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [("[]", 70_000, "objects and lists"), ('"a"', 300_000, "strings"), ("1", 2_200_000, "values")],
)
async def test_too_many_values_are_refused_unless_they_are_only_text(tiny, item, count, cause):
    listed = f"[{','.join([item] * count)}]"
    async with stack(tiny) as client:
        refused = await client.post("/detokenize", content=f'{{"a": "\\\\", "b": {listed}}}')
        assert (refused.status_code, cause in refused.text) == (400, True)
        assert await client.ask("/detokenize", a="\\", b=listed) == {"content": ""}


@pytest.mark.parametrize(
    ("value", "cause"), [([1.5] * 140_000, "fraction"), (10**320, "digits")], ids="ab"
)
async def test_numbers_that_are_slow_to_write_out_are_limited(tiny, value, cause):
    async with stack(tiny) as client:
        assert cause in await client.refusal("/v1/responses", input="a", metadata={"a": value})


async def test_long_answers_of_the_tokenizer_come_whole(tiny):
    text = 'Grüße, "猫"\n' * 3000
    async with stack(tiny) as client:
        tokens = (await client.ask("/tokenize", content=text, with_pieces=True))["tokens"]
        assert len(tokens) > 2 * tokenizing.PART_TOKENS
        ids = [token["id"] for token in tokens]
        assert await client.ask("/detokenize", tokens=ids) == {"content": text}


async def test_log_probabilities_that_cannot_fit_are_refused_before_any_work(tiny):
    asked = {"n": 128, "logprobs": 20}
    async with stack(tiny) as client:
        for more in ({"prompt": "a", "ignore_eos": True}, {"prompt": [5] * 800, "echo": True}):
            assert "log-probabilities" in await client.refusal(C, **asked, **more)
        assert client.gateway.metrics.registry.get_sample_value("bellpull_queue_seconds_count") == 0
