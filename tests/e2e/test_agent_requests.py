"""What coding agents send, through the real SDKs. tests/agents runs the agents themselves."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from bellpull.gateway.prompt import chat
from testing.api import Api, H, pears, user
from tests.e2e.test_dialects import FUNCTION, PLACE, claude, open_ai
from tests.support.stack import stack

R, M = "/v1/responses", "/v1/messages"
PATCH = '*** Begin Patch\n+"é"\n*** End Patch\n'
WEATHER = {"type": "function", **FUNCTION}
TOOLS = [
    {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": [WEATHER]},
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'},
    },
    {"type": "tool_search", "execution": "client", "parameters": PLACE},
    {"type": "web_search"},
]
CALLS = {
    "mcp__sky__weather": {"city": "Oslo"},
    "apply_patch": {"input": PATCH},
    "tool_search": {"city": "Rome"},
}
SCRIPT = "\n".join(
    f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"
    for call in ({"name": name, "arguments": given} for name, given in CALLS.items())
)
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


def test_each_kind_of_tool_is_called_in_its_own_kind_of_item(parrot):
    responses, asked = open_ai(parrot).responses, {"model": "m", "input": SCRIPT, "tools": TOOLS}
    with responses.stream(**asked) as stream:
        text = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
        streamed = stream.get_final_response()
    assert "".join(text) == PATCH
    for reply in (streamed, responses.create(**asked)):
        weather, patch, search = reply.output
        assert (weather.type, weather.namespace, weather.name) == (
            "function_call",
            "mcp__sky",
            "weather",
        )
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
        assert (search.type, search.arguments) == ("tool_search_call", {"city": "Rome"})
    for event in parrot.stream(R, input=SCRIPT, tools=TOOLS).end():
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "f", "namespace": "a"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "namespace", "name": "a"}, {"type": "web_search"}],
        },
    ],
)
async def test_a_tool_is_chosen_with_its_namespace(tiny, choice):
    tools = [{"type": "namespace", "name": name, "tools": [{"name": "f"}]} for name in "bac"]
    async with stack(tiny) as client:
        reply = await client.ask(R, input="a", tools=tools, tool_choice=choice)
    assert [(call["namespace"], call["name"]) for call in reply["output"]] == [("a", "f")]


@pytest.fixture
async def shown(tiny, monkeypatch):
    """The prompt that a request makes, on a model that takes no images."""
    prompts, encode = [], chat.encode

    def spy(model, parts, *more):
        prompts.extend(parts)
        return encode(model, parts, *more)

    monkeypatch.setattr(chat, "encode", spy)
    async with stack(tiny) as client:

        async def prompt(path, **body):
            await client.ask(path, max_tokens=1, **body)
            return prompts.pop()

        yield prompt


async def test_the_model_is_shown_earlier_calls_as_it_wrote_them_and_tools_from_the_history(shown):
    found = {"type": "namespace", "name": "found", "tools": [WEATHER]}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
        *user("Go."),
        {
            "type": "function_call",
            "namespace": "mcp__sky",
            "name": "weather",
            "arguments": '{"city": "Oslo"}',
        },
        {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH},
        {"type": "tool_search_call", "arguments": {"city": "Rome"}},
        {"type": "tool_search_output", "tools": [found]},
    ]
    prompt = await shown(R, input=history)
    for words in (SCRIPT, "The sky.", '*** Begin\\"', '{"name": "found__weather", "description"'):
        assert words in prompt


async def test_a_tool_that_is_added_or_removed_in_mid_conversation(shown):
    old, new = (
        {"name": n, "description": f"The {n} one.", "input_schema": PLACE} for n in ("old", "new")
    )
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    messages = [*user("Go."), {"role": "system", "content": changes}]
    prompt = await shown(M, messages=messages, tools=[old])
    assert ("The new one." in prompt, "The old one." in prompt) == (True, False)


async def test_the_model_is_told_what_was_left_out_of_a_tools_result(shown):
    url = f"data:image/png;base64,{PNG}"
    image, pdf = (
        {"type": k, "source": {"type": "base64", "data": PNG}} for k in ("image", "document")
    )
    result = {"type": "tool_result", "content": [{"type": "text", "text": "Seen."}, image]}
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_file", "file_data": PNG}]
    prompts = [
        await shown(M, messages=user([result, pdf])),
        await shown(R, input=[{"type": "function_call_output", "output": ["Seen.", *parts]}]),
    ]
    for prompt in prompts:
        assert "Seen.\n[An image was left out" in prompt
        assert "[A file was left out" in prompt
    seen = [{"role": "tool", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert "[An image was left out" in await shown(H, messages=seen)


def test_an_image_in_a_tools_result_reaches_a_model_that_can_see(parrot):
    image = {"type": "image", "source": {"type": "base64", "data": PNG}}
    messages = user([{"type": "tool_result", "content": [image]}])
    reply = claude(parrot).messages.create(model="m", max_tokens=99, messages=messages)
    assert "<global-img>" in reply.content[0].text


def test_a_stream_whose_prompt_is_too_long_fails_with_the_event_that_codex_knows(lone):
    with open_ai(lone).responses.stream(model="m", input=pears(8300)) as stream:
        created, failed = stream
    assert (created.type, failed.type) == ("response.created", "response.failed")
    assert failed.response.error.code == "context_length_exceeded"
    whole = lone.post(R, input=pears(8300))
    assert (whole.status_code, whole.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_stream_that_waits_has_events_and_no_mere_comments(processes):
    api = Api(processes.parrot("--byte-ms", 2500, "--restless").ready())
    response = api.stream(R, input="a")
    with claude(api).messages.stream(model="m", max_tokens=9, messages=user("a")) as stream:
        changes = [event.delta.stop_reason for event in stream if event.type == "message_delta"]
        message = stream.get_final_message()
    assert (changes[0], message.stop_reason, message.content[0].text) == (None, "end_turn", "a")
    assert [event["type"] for event in response.end()].count("response.in_progress") > 1
