"""Ollama's API, through its own package."""

import base64
import io
import json

import ollama
import pytest
from PIL import Image

from testing.api import H, user
from tests.e2e.test_dialects import CAPITAL, CITIES, FUNCTION, SCRIPT, Capital

SEEDED = {"seed": 7, "num_predict": 12, "num_ctx": 4096}
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}


def client(api, key="key"):
    return ollama.Client(api.url, headers={"authorization": f"Bearer {key}"})


def test_a_chat_is_the_same_whole_streamed_and_with_ollamas_defaults_spelled_out(api):
    whole = client(api).chat("smol:latest", CAPITAL, options=SEEDED)
    *pieces, last = client(api).chat("smol", CAPITAL, options=SEEDED, stream=True)
    same = api.ask(H, messages=CAPITAL, seed=7, max_tokens=12, samplers="edskypmxt", **DEFAULTS)
    text, usage = same["choices"][0]["message"]["content"], same["usage"]
    assert whole.message.content == "".join(piece.message.content for piece in pieces) == text
    assert not any(piece.done for piece in pieces)
    for end in (whole, last):
        assert (end.done, end.done_reason) == (True, same["choices"][0]["finish_reason"])
        counts = (end.prompt_eval_count, end.eval_count)
        assert counts == (usage["prompt_tokens"], usage["completion_tokens"])
        assert end.total_duration > end.eval_duration > 0


def test_it_streams_lines_of_json_unless_told_not_to(lone):
    response = lone.post("/api/generate", prompt="Hello", options={"num_predict": 3})
    assert response.headers["content-type"].startswith("application/x-ndjson")
    *pieces, last = map(json.loads, response.text.splitlines())
    assert (bool(pieces), last["done_reason"], last["eval_count"]) == (True, "length", 3)


def test_generate_uses_the_template_unless_it_is_raw(lone):
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 8, "stop": ["."]}
    same, prompt = {"max_tokens": 8, "stop": "."}, "The capital of France is"
    messages = [{"role": "system", "content": "Be brief."}, *user(prompt)]
    reply = client(lone).generate("smol", prompt, system="Be brief.", options=options)
    assert reply.response == lone.chat(messages, **same)
    raw = client(lone).generate("smol", prompt, raw=True, options=options, logprobs=True)
    assert raw.response == lone.text(prompt, **same) == " Paris"
    assert raw.logprobs[0].token == " Paris"


def test_a_format_is_enforced(lone):
    reply = client(lone).chat(
        "smol", CAPITAL, format=Capital.model_json_schema(), options={"seed": 1}
    )
    assert Capital.model_validate_json(reply.message.content)


def test_calls_and_thinking_come_whole_and_streamed_and_go_back(parrot):
    asked = {"tools": [{"type": "function", "function": FUNCTION}], "think": True}
    whole = client(parrot).chat("m", user(SCRIPT), **asked).message
    pieces = [p.message for p in client(parrot).chat("m", user(SCRIPT), stream=True, **asked)]
    for messages in ([whole], pieces):
        assert "".join(message.thinking or "" for message in messages) == "Two cities."
        assert "".join(message.content for message in messages) == "Let me see."
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == [("weather", c) for c in CITIES]
    results = [
        {"role": "tool", "tool_name": "weather", "content": text} for text in ("Rain", "Sun")
    ]
    again = client(parrot).chat("m", [*user(SCRIPT), whole, *results], **asked).message.content
    assert again.index("Rain") < again.index("Sun")


def test_an_image_takes_its_tokens(parrot):
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "PNG")
    seen = client(parrot).generate("m", "a", images=[base64.b64encode(file.getvalue()).decode()])
    assert seen.prompt_eval_count > client(parrot).generate("m", "a").prompt_eval_count


def test_models_are_listed_and_shown(api):
    (listed,), (running,) = client(api).list().models, client(api).ps().models
    assert (listed.model, running.model) == ("smol", "smol")
    assert (listed.details.parameter_size, listed.details.quantization_level) == ("134.48M", "Q8_0")
    assert (running.size > 100e6, running.size_vram) == (True, 0)
    shown = client(api).show("smol")
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == 8192
    assert client(api).pull("smol").status == "success"
    assert client(api).generate("smol").done_reason == "load"
    assert api.get("/api/version")["bellpull"] == api.get("/version")["version"]


def test_errors_are_text_where_its_clients_look(parrot):
    for call, status, cause in (
        (lambda: client(parrot, "wrong").list(), 401, "key"),
        (lambda: client(parrot).chat("m", user("a"), options={"top_k": -5}), 400, "top_k"),
        (lambda: client(parrot).chat("m", user("a"), options={"mirostat": 2}), 400, "mirostat"),
        (lambda: client(parrot).pull("llama3"), 501, "bellpull pull"),
        (lambda: client(parrot).create("mine", from_="m"), 501, "changes no models"),
    ):
        with pytest.raises(ollama.ResponseError) as raised:
            call()
        assert raised.value.status_code == status
        assert cause in raised.value.error
        assert isinstance(raised.value.error, str)
