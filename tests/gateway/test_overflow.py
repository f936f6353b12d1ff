"""A prompt over the context gives the signal that each dialect's clients look for."""

import re

import pytest

from testing.api import C, H, user
from tests.support.stack import stack

CLAUDE_CODE = re.compile(r"prompt is too long: (\d+) tokens > (\d+) maximum")


async def context_of(client):
    return (await client.get("/v1/models")).json()["data"][0]["max_model_len"]


@pytest.mark.parametrize("path", [C, "/completion"])
@pytest.mark.parametrize("over", [0, 7])
async def test_openais_and_llama_servers_clients_each_find_their_field(tiny, path, over):
    async with stack(tiny) as client:
        context = await context_of(client)
        response = await client.post(path, json={"prompt": [5] * (context + over), "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["type"] == "exceed_context_size_error"
    assert (error["n_ctx"], error["n_prompt_tokens"]) == (context, context + over)
    assert "exceeds the available context size" in error["message"]
    given, most = map(int, CLAUDE_CODE.match(error["message"]).groups())
    assert given == context + over > most


async def test_a_chat_is_told_its_length_in_each_dialect(tiny):
    async with stack(tiny) as client:
        context = await context_of(client)
        chat = {"messages": user("1" * context)}
        count = (await client.ask("/v1/messages/count_tokens", **chat))["input_tokens"]
        message = await client.refusal("/v1/messages", **chat)
        assert message.startswith(f"prompt is too long: {count} tokens > {context} maximum")
        assert (await client.post(H, json=chat)).json()["error"]["n_prompt_tokens"] == count
        uncounted = await client.refusal("/v1/messages", messages=user("1 " * 500_000))
    assert int(CLAUDE_CODE.match(uncounted)[1]) > context
    assert "the rest was not counted" in uncounted
