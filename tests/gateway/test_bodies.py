"""Whatever shape a field has, the answer is a reply or a clear refusal, and never a failure."""

import pytest

from bellpull.gateway.http.generation_body import UNSUPPORTED
from bellpull.gateway.http.samplers import LLAMA_ORDER, SamplerFields
from testing.api import C, H, user
from tests.support.stack import stack
from tests.support.templates import TEMPLATES

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#/$defs/s"}, "minItems": 1, "maxItems": 2},
        "b": {"anyOf": [{"enum": ["x"]}, {"type": "string", "maxLength": 2}]},
    },
    "required": ["a"],
    "$defs": {"s": {"type": "string", "minLength": 1}},
}
TEXT = {"type": "text", "text": "a"}
CALL = {"name": "f", "arguments": '{"a": 1}'}
CHAT = {
    "messages": [
        *user([TEXT]),
        {
            "role": "assistant",
            "reasoning_content": "a",
            "tool_calls": [{"id": "1", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "a", "name": "f"},
    ],
    "tools": [{"function": {"name": "f", "description": "a"}}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}},
    "chat_template_kwargs": {"tools": []},
}
FORCED = {"messages": user("a"), "tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        *user([{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]),
    ],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["a"],
}
RESPONSES = {
    "input": [
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "1", **CALL},
        {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
    ],
    "text": {"format": {"type": "text"}},
    "metadata": {"a": "b"},
}
COMPLETION = {
    "prompt": [["a", 5], {"prompt_string": "a"}],
    "logit_bias": [["a", 1]],
    "samplers": ["dry"],
    "dry_multiplier": 1,
    "dry_sequence_breakers": ["a"],
    "dry_allowed_length": 1,
    "dry_base": 2,
    "top_n_sigma": 1,
    "structured_outputs": {"choice": ["a"]},
}
RULES = {
    "prompt": "a",
    "stop_token_ids": [5],
    "min_tokens": 1,
    "bad_words": ["a"],
    "truncate_prompt_tokens": 1,
    "prompt_logprobs": 1,
    "suffix": "",
    "lora": [{"id": 0, "scale": 0}],
}
OLLAMA = {
    "messages": [
        {"role": "assistant", "thinking": "a", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "tool_name": "f", "content": "a", "images": []},
    ],
    "options": {"stop": ["a"], "seed": 1, "num_ctx": 1},
    "format": "json",
    "think": True,
    "keep_alive": "5m",
    "stream": False,
}
VECTORS = {"truncate": True, "truncate_prompt_tokens": 8, "prompt_name": None}
ODD = (None, True, -1, 2.5, 10**30, "", "<|end|> {", [], [[]], {}, {"type": {}})


def variants(value):
    yield from ODD
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ({**value, key: changed} for changed in variants(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in variants(inner))


async def try_every_shape(client, path, body, fixed):
    statuses = set()
    for changed in list(variants(body))[len(ODD) :]:
        response = await client.post(path, json={**changed, **fixed})
        assert response.status_code in (200, 400), (changed, response.text)
        statuses.add(response.status_code)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("path", "body", "markup", "fixed"),
    [
        (H, CHAT, "Harmony", {}),
        (H, FORCED, "Gemma 4", {"tool_choice": "required"}),
        (H, FORCED, "Qwen XML", {"tool_choice": "required"}),
        ("/v1/messages", MESSAGES, "generic", {}),
        ("/v1/responses", RESPONSES, "Mistral", {}),
        ("/completion", COMPLETION, "generic", {}),
        (C, RULES, "generic", {}),
        ("/api/chat", OLLAMA, "Qwen XML", {}),
        (
            "/api/generate",
            {"prompt": "a", "system": "a", "raw": False, "images": []},
            "generic",
            {},
        ),
        ("/tokenize", {"content": ["a", 5], "with_pieces": True}, "generic", {}),
        ("/detokenize", {"tokens": [5]}, "generic", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_field_of_any_shape(tiny, path, body, markup, fixed):
    async with stack(tiny, chat_template=TEMPLATES[markup]) as client:
        await try_every_shape(client, path, body, fixed | {"max_tokens": 1})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": ["a", [101, 102]], "dimensions": 2, **VECTORS}),
        ("/embedding", {"content": [["a", 5]], "embd_normalize": 0}),
        ("/api/embeddings", {"prompt": "a"}),
        ("/rerank", {"query": "a", "documents": [{"text": "a"}], "top_n": 1, **VECTORS}),
        ("/rerank", {"query": "a", "texts": ["a"], "max_tokens_per_doc": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_field_of_any_shape_in_a_request_for_vectors(minilm, ms_marco, path, body):
    async with stack(ms_marco if "query" in body else minilm) as client:
        await try_every_shape(client, path, body, {})


def test_no_sampler_is_both_offered_and_listed_as_unsupported():
    assert SamplerFields(samplers=LLAMA_ORDER).samplers == LLAMA_ORDER
    assert not UNSUPPORTED.keys() & SamplerFields.model_fields.keys()
