"""Chats, Anthropic's messages and responses, through the real SDKs and their stream helpers."""

import base64
import io
import json
import signal
import sys
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image

from testing.api import Api, H, pears, user

CAPITAL = user("What is the capital of France?")
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": PLACE}
CITIES = [{"city": "Oslo"}, {"city": 'São "Paulo"'}]
SCRIPT = "<think>\nTwo cities.\n</think>\n\nLet me see.\n" + "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': city}, ensure_ascii=False)}"
    "\n</tool_call>"
    for city in CITIES
)
GREEDY = {"extra_body": {"temperature": 0}}


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris"]
    is_large: bool


def open_ai(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="key", max_retries=0)


def claude(api, key="key"):
    return anthropic.Anthropic(base_url=api.url, api_key=key, max_retries=0)


def test_a_chat_has_reasoning_content_and_calls_whole_and_streamed(parrot):
    tools = [{"type": "function", "function": FUNCTION}]
    asked = {"model": "m", "messages": user(SCRIPT), "tools": tools}
    chats = open_ai(parrot).chat.completions
    with chats.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for reply in (chats.create(**asked), streamed):
        (choice,) = reply.choices
        message, calls = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content) == ("Two cities.", "Let me see.")
        assert [json.loads(call.function.arguments) for call in calls] == CITIES
        assert ({c.function.name for c in calls}, len({c.id for c in calls})) == ({"weather"}, 2)
        assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "Rain"}
    again = chats.create(model="m", messages=[*user(SCRIPT), message, result])
    assert again.choices[0].message.content == "<tool_response>\nRain\n</tool_response>"


def test_a_message_has_thinking_text_and_tool_use_whole_and_streamed(parrot):
    tools = [{"name": "weather", "input_schema": PLACE, "cache_control": {"type": "ephemeral"}}]
    asked = {"model": "m", "max_tokens": 999, "messages": user(SCRIPT), "tools": tools}
    messages = claude(parrot).messages
    with messages.stream(**asked) as stream:
        assert "".join(stream.text_stream) == "Let me see."
        streamed = stream.get_final_message()
    for reply in (messages.create(**asked), streamed):
        anthropic.types.Message.model_validate(reply.to_dict())
        thinking, text, *uses = reply.content
        assert (thinking.thinking, text.text) == ("Two cities.", "Let me see.")
        assert [(use.name, use.input) for use in uses] == [("weather", city) for city in CITIES]
        assert (reply.stop_reason, reply.usage.output_tokens) == (
            "tool_use",
            len(SCRIPT.encode()) + 1,
        )
    result = {"type": "tool_result", "tool_use_id": uses[0].id, "content": "Rain"}
    history = [*user(SCRIPT), {"role": "assistant", "content": reply.content}, *user([result])]
    again = messages.create(model="m", max_tokens=99, messages=history)
    assert again.content[0].text == "<tool_response>\nRain\n</tool_response>"


def test_a_response_has_reasoning_a_message_and_calls_whole_and_streamed(parrot):
    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
    asked = {"model": "m", "input": SCRIPT, "tools": tools}
    responses = open_ai(parrot).responses
    with responses.stream(**asked) as stream:
        done = [event.item.type for event in stream if event.type == "response.output_item.done"]
        streamed = stream.get_final_response()
    assert done == ["reasoning", "message", "function_call", "function_call"]
    for reply in (streamed, responses.create(**asked)):
        reasoning, _, *calls = reply.output
        assert (reasoning.content[0].text, reply.output_text) == ("Two cities.", "Let me see.")
        assert [json.loads(call.arguments) for call in calls] == CITIES
        assert reply.status == "completed"
        assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Rain"}
    again = responses.create(model="m", input=[*user(SCRIPT), *reply.output, result])
    assert again.output_text == "<tool_response>\nRain\n</tool_response>"


def test_every_event_of_a_response_fits_the_sdks_types(parrot):
    asked = {"input": SCRIPT, "tools": [{"type": "function", **FUNCTION}]}
    events = parrot.stream("/v1/responses", **asked).end()
    for number, event in enumerate(events):
        assert (
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number
            == number
        )
    assert events[-1]["type"] == "response.completed"
    cut = Response.model_validate(parrot.ask("/v1/responses", input="abc", max_output_tokens=2))
    assert (cut.output_text, cut.incomplete_details.reason) == ("ab", "max_output_tokens")


def test_why_a_message_stopped(parrot):
    def ending(**more):
        reply = claude(parrot).messages.create(model="m", messages=user("one two"), **more)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    assert ending(max_tokens=99) == ("one two", "end_turn", None)
    assert ending(max_tokens=3) == ("one", "max_tokens", None)
    assert ending(max_tokens=99, stop_sequences=[" t"]) == ("one", "stop_sequence", " t")


def test_an_image_counts_the_same_in_every_dialect(parrot):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, source = f"data:image/png;base64,{data}", {"type": "base64", "data": data}
    chat = parrot.ask(H, messages=user([{"type": "image_url", "image_url": {"url": url}}]))
    message = parrot.ask("/v1/messages", messages=user([{"type": "image", "source": source}]))
    response = parrot.ask("/v1/responses", input=user([{"type": "input_image", "image_url": url}]))
    usage = message["usage"]
    assert (
        usage["input_tokens"] + usage["cache_read_input_tokens"] == chat["usage"]["prompt_tokens"]
    )
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"] > 2
    assert parrot.get("/props")["modalities"]["vision"]


def test_anthropics_sdk_raises_its_own_errors(parrot, lone):
    with pytest.raises(anthropic.AuthenticationError):
        claude(parrot, "wrong").messages.create(model="m", max_tokens=1, messages=CAPITAL)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        claude(lone).messages.create(model="m", max_tokens=1, messages=user(pears(8300)))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )


def test_the_dialects_give_one_answer_and_count_its_prompt_alike(lone):
    chat = lone.ask(H, messages=[{"role": "system", "content": "Be brief."}, *CAPITAL])
    text, tokens = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    asked = {"model": "claude-x", "system": "Be brief.", "messages": CAPITAL}
    with claude(lone).messages.stream(max_tokens=64000, **asked, **GREEDY) as stream:
        assert stream.get_final_text() == text
    assert claude(lone).messages.count_tokens(**asked).input_tokens == tokens
    asked = {"model": "gpt-x", "instructions": "Be brief.", "input": CAPITAL}
    assert open_ai(lone).responses.create(**asked, **GREEDY).output_text == text
    assert open_ai(lone).responses.input_tokens.count(**asked).input_tokens == tokens
    assert "Paris" in text


def test_tokens_are_counted_beyond_the_context(lone):
    counted = lone.ask("/v1/messages/count_tokens", messages=user(pears(9000)))
    assert counted["input_tokens"] > 9000


def test_a_changing_billing_header_does_not_spoil_the_cache(lone):
    def usage(serial):
        texts = [f"x-anthropic-billing-header: cch={serial};", "Rules:" + pears(60)]
        system = [{"type": "text", "text": text} for text in texts]
        messages = [*CAPITAL, {"role": "system", "content": "Be brief."}]
        asked = {"model": "m", "system": system, "messages": messages, "max_tokens": 1}
        return claude(lone).beta.messages.create(**asked, thinking={"type": "adaptive"}).usage

    first, second = usage(1), usage(2)
    assert second.input_tokens <= 16 < 60 < first.input_tokens


def test_the_sdks_parse_into_their_users_classes(lone):
    expected, asked = "Paris", {"model": "m", **GREEDY}
    chat = open_ai(lone).chat.completions.parse(messages=CAPITAL, response_format=Capital, **asked)
    assert chat.choices[0].message.parsed.city == expected
    response = open_ai(lone).responses.parse(input=CAPITAL, text_format=Capital, **asked)
    assert response.output_parsed.city == expected
    asked |= {"messages": CAPITAL, "max_tokens": 64}
    assert (
        claude(lone).messages.parse(output_format=Capital, **asked).parsed_output.city == expected
    )


def test_a_model_that_knows_no_tools_is_made_to_call(lone):
    tools = [openai.pydantic_function_tool(Capital, name="report")]
    asked = {"model": "m", "messages": CAPITAL, "max_tokens": 200, **GREEDY}
    with open_ai(lone).chat.completions.stream(tools=tools, tool_choice="required", **asked) as s:
        message = s.get_final_completion().choices[0].message
    assert (message.tool_calls[0].function.parsed_arguments.city, message.content or "") == (
        "Paris",
        "",
    )
    tools = [{"name": name, "input_schema": Capital.model_json_schema()} for name in "ab"]
    choice = {"type": "tool", "name": "b", "disable_parallel_tool_use": True}
    (use,) = claude(lone).messages.create(tools=tools, tool_choice=choice, **asked).content
    assert (use.name, Capital(**use.input).city) == ("b", "Paris")


def test_the_start_of_an_answer_is_carried_on(lone):
    start = {"role": "assistant", "content": "The capital of France is"}
    assert lone.chat([*CAPITAL, start], max_tokens=1) == " Paris"


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (H, {"tool_choice": "required"}, "send `tools` too"),
        (H, {"tool_choice": "always"}, "'always'"),
        (H, {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g'"),
        (H, {"tools": [{"function": {"name": "a b"}}]}, "'a b'"),
        (H, {"response_format": {"type": "json_schema"}}, "no `schema`"),
        (H, {"regex": "a", "json_schema": {"type": "null"}}, "only one"),
        ("/v1/messages", {"messages": user([{"type": "document"}])}, "'document'"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ("/v1/messages", {"n": 2}, "`n`"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "nothing is stored"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "'item_reference'"),
        ("/v1/responses", {"background": True}, "background"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_a_400_that_names_it(lone, path, body, named):
    response = lone.post(path, **{"messages": CAPITAL, "input": "a", "stream": True, **body})
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


def test_a_stream_that_is_cut_short_ends_with_its_dialects_error(processes):
    server = processes.start(sys.executable, "-m", "tests.support.parrot")
    api = Api(server.ready())
    asked = {"messages": user("..."), "input": "..."}
    streams = [api.stream(path, **asked) for path in ("/v1/messages", "/v1/responses", H)]
    for stream in streams:
        stream.wait_for_events(3)
    server.signal(signal.SIGINT)
    message, response, chat = (stream.end()[-1] for stream in streams)
    assert (message["type"], message["error"]["type"]) == ("error", "overloaded_error")
    assert (response["type"], response["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )
    assert "shut down" in chat["error"]["message"]
