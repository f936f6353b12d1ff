"""The API on the real model, on both buses."""

import json

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from testing.api import C, H, pears, text_of, user
from testing.core import log_softmax
from tests.support.models import reference, reference_logits

COUNTING = "one, two, three, four, five,"
CAPITAL = user("What is the capital of France?")


@pytest.fixture(scope="module")
def answer(smol):
    """The first seven tokens of the reply to CAPITAL, from transformers."""
    tokenizer = AutoTokenizer.from_pretrained(smol)
    prompt = tokenizer.apply_chat_template(CAPITAL, add_generation_prompt=True, return_tensors="pt")
    tokens = reference(smol).generate(**prompt, max_new_tokens=7, do_sample=False)[0]
    return tokenizer.decode(tokens[-7:])


@pytest.fixture
def sdk(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)


def test_the_sdk_gets_an_answer_whole_and_streamed(sdk, answer):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("smol").id]
    asked = {
        "model": "smol",
        "messages": CAPITAL,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = sdk.chat.completions.create(**asked).choices[0]
    assert whole.message.content.startswith(answer)
    assert whole.finish_reason == "stop"
    assert "".join(entry.token for entry in whole.logprobs.content) == whole.message.content
    assert all(e.top_logprobs[0].token == e.token for e in whole.logprobs.content)
    with sdk.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.message.content, streamed.logprobs) == (whole.message.content, whole.logprobs)


def test_the_sdk_raises_its_own_errors(sdk):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.completions.create(model="smol", prompt="a", top_p=2)
    assert (caught.value.param, caught.value.type) == ("top_p", "invalid_request_error")


def test_only_a_lone_process_answers_to_a_foreign_model_name(api, bus):
    response = api.post(C, prompt="a", max_tokens=1, model="gpt-4")
    if bus == "memory":
        assert response.json()["model"] == "smol"
    else:
        assert response.status_code == 404
        assert "'smol'" in response.json()["error"]["message"]


def test_a_stop_string_across_tokens(api):
    events = api.events(C, prompt=COUNTING, stop="ix, sev")
    assert text_of(events) == " s"
    assert events[-1]["choices"][0]["finish_reason"] == "stop"
    whole = api.ask(C, prompt=COUNTING, stop=["", "ix, sev"])
    assert (whole["choices"][0]["text"], whole["usage"]["completion_tokens"]) == (" s", 3)


def test_text_held_for_a_stop_that_never_comes(api):
    events = api.events(C, prompt=COUNTING, stop="six pence", max_tokens=1)
    assert (text_of(events), events[-1]["choices"][0]["finish_reason"]) == (" six", "length")


def test_characters_across_tokens(api):
    for count in range(1, 10):
        asked = {"prompt": "🦊猫 🦊猫 🦊猫 🦊", "max_tokens": count}
        whole = api.text(**asked)
        assert text_of(api.events(C, **asked)) == whole
        assert "\ufffd" not in whole[:-1]
    assert whole.startswith("猫")


def test_a_marker_is_text_in_a_message_and_a_token_in_a_raw_prompt(api, smol_tokenizer):
    def length(text):
        return api.ask(H, messages=user(text), max_tokens=1)["usage"]["prompt_tokens"]

    spelt = len(
        smol_tokenizer.encode("What does <|im_end").ids + smol_tokenizer.encode("|> mean?").ids
    )
    assert length("What does <|im_end|> mean?") == length("Hi") - 1 + spelt
    assert api.ask(C, prompt="<|im_end|>", max_tokens=1)["usage"]["prompt_tokens"] == 1


def test_content_as_parts_null_fields_and_foreign_keys(api):
    expected = api.chat(CAPITAL)
    assert api.chat(user([{"type": "text", "text": CAPITAL[0]["content"]}])) == expected
    nulls = dict.fromkeys(["seed", "stop", "n", "top_p", "logit_bias", "stream", "tools", "model"])
    neutral = {
        "grammar": "",
        "typical_p": 1,
        "dry_multiplier": 0,
        "response_format": {"type": "text"},
    }
    assert api.chat(CAPITAL, **nulls, **neutral, mood="good") == expected
    asked = {"seed": 5, "max_tokens": 8}
    assert api.text("a", temperature=None, **asked) == api.text("a", temperature=1, **asked)


def test_null_content_beside_a_tool_call(api):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "4"},
    ]
    assert api.chat(CAPITAL + turns, max_tokens=4)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (C, {"mirostat": 2}, "mirostat"),
        (C, {"top_a": 0.8}, "top_a"),
        (C, {"samplers": ["top_q"]}, "top_q"),
        (C, {"grammar": "root ::= x"}, "'x' is not defined"),
        (C, {"best_of": 3}, "best_of"),
        (H, {"response_format": {"type": "yaml"}}, "response_format"),
        (H, {"tools": [{"type": "function"}]}, "tools"),
        (H, {"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "no images"),
        (H, {"messages": user([{"type": "input_audio"}])}, "input_audio"),
        (H, {"messages": []}, "messages"),
        (H, {"messages": [{"content": "a"}]}, "role"),
        (H, {"messages": [{"role": "user.", "content": "a"}]}, "[A-Za-z]"),
        (H, {"top_logprobs": 21}, "20"),
        (C, {"logit_bias": {"49152": 1}}, "49151"),
        (C, {"logit_bias": {"-1": 1}}, "'-1'"),
        (C, {"logit_bias": {"pear" * 17: 1}}, "64 characters"),
        (H, {"add_generation_prompt": True, "continue_final_message": True}, "both true"),
        ("/completion", {"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy"),
        (C, {"logit_bias": {"5": "high"}}, "'high'"),
        (C, {"prompt": ""}, "empty"),
        (C, {"prompt": None}, "prompt"),
        (C, {"prompt": [1, 49152]}, "49152"),
        (C, {"prompt": [1, -1]}, "-1"),
        (C, {"prompt": [1, "a"]}, "prompt"),
        (C, {"prompt": ["a"] * 65, "n": 2}, "128"),
        (C, {"n": 0}, "`n`"),
        (C, {"n": 129}, "128"),
        (C, {"stop": ["a"] * 65}, "64"),
        (C, {"stop": "a" * 257}, "256"),
        (C, {"stop": 5}, "stop"),
        (C, {"temperature": -1}, "temperature"),
        (C, {"temperature": "warm"}, "temperature"),
        (C, {"max_tokens": -2}, "max_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_a_400_that_names_it(api, path, body, named):
    response = api.post(path, **{"prompt": "a", "messages": CAPITAL, "stream": True, **body})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "a",}', 400, "line 1"),
        (b"[]", 400, "object"),
        (b'{"prompt": "\xe9"}', 400, "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "finite"),
        (b'{"prompt": "a", "x": ' + b"[" * 40 + b"]" * 40 + b"}", 400, "32 levels"),
        (b"[" * 60_000, 400, "32 levels"),
        (b" " * (9 << 20), 413, "8 MiB"),
        (json.dumps({"prompt": "a " * 3_000_000}).encode(), 400, "the rest was not counted"),
        ('{"prompt": "a"}'.encode("utf-16"), 400, "send it as UTF-8"),
    ],
    ids=range(10),
)
def test_a_bad_body_names_its_cause(api, content, status, cause):
    response = api.http.post(C, content=content)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_plain_curl_and_files_saved_on_windows(api, encoding):
    body = json.dumps({"prompt": COUNTING, "max_tokens": "1", "temperature": 0}).encode(encoding)
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert api.http.post(C, content=body, headers=headers).json()["choices"][0]["text"] == " six"


def test_half_a_surrogate_pair_is_replaced(api):
    body = b'{"prompt": "a\\ud83d", "max_tokens": 0, "echo": true}'
    assert api.http.post(C, content=body).json()["choices"][0]["text"] == "a\ufffd"


def test_an_unknown_route_is_an_openai_error(api):
    response = api.http.get("/v2")
    assert (response.status_code, H in response.json()["error"]["message"]) == (404, True)


def test_two_names_for_one_limit(api):
    for limits in ({"max_completion_tokens": 3}, {"max_completion_tokens": 3, "max_tokens": 9}):
        assert api.ask(H, messages=CAPITAL, **limits)["usage"]["completion_tokens"] == 3
    assert api.chat(CAPITAL, max_tokens=10**12) == api.chat(CAPITAL)


def test_ignore_eos_and_logit_bias(api, smol_tokenizer):
    usage = api.ask(H, messages=CAPITAL, ignore_eos=True, max_tokens=20)["usage"]
    assert usage["completion_tokens"] == 20
    pear, six = (smol_tokenizer.encode(word).ids[0] for word in (" pear", " six"))
    assert api.text(COUNTING, logit_bias={pear: 100}, max_tokens=2) == pears(2)
    assert api.text(COUNTING, logit_bias=[[six, False]], max_tokens=1) != " six"


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 2}, {"repeat_penalty": 3}])
def test_a_penalty_thins_out_a_repeated_token(api, penalty):
    plain, penalised = (api.text(COUNTING, max_tokens=20, **more) for more in ({}, penalty))
    assert penalised.count(",") < plain.count(",")


def test_several_replies_streamed(api):
    asked = {"prompt": COUNTING, "max_tokens": 6, "n": 3, "stream_options": {"include_usage": True}}
    *chunks, last = api.events(C, **asked)
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)
    ends = [c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]]
    assert sorted(ends) == [0, 1, 2]
    assert last["choices"] == []
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (10, 18)


def test_one_seed_gives_different_replies_the_same_each_time_and_beyond_the_slots(api):
    def texts(n):
        reply = api.ask(
            H, messages=user("Tell a story."), n=n, seed=11, temperature=1, max_tokens=16
        )
        return [choice["message"]["content"] for choice in reply["choices"]]

    three, six = texts(3), texts(6)
    assert len(set(six)) == 6
    assert three == texts(3) == six[:3]


def test_requests_without_a_seed_differ(api):
    assert len({api.text("Once", temperature=2, max_tokens=12) for _ in range(2)}) == 2


def test_log_probabilities_are_strict_json(api):
    reply = api.ask(C, prompt=COUNTING, logprobs=5, temperature=0.01, top_p=0.2, max_tokens=4)
    assert [len(top) for top in reply["choices"][0]["logprobs"]["top_logprobs"]] == [5] * 4


def test_scoring_a_prompt_cached_or_not(api, smol, smol_tokenizer):
    ids = smol_tokenizer.encode(
        "The river ran past the old stone market, and on to the sea. " * 3
    ).ids[:40]
    first, second = (
        api.ask(C, prompt=ids, echo=True, logprobs=1, max_tokens=1)["choices"][0] for _ in range(2)
    )
    assert first == second
    scores = first["logprobs"]
    assert len(scores["token_logprobs"]) == 41
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    expected = log_softmax(reference_logits(reference(smol), ids))[np.arange(39), ids[1:]]
    assert np.abs(scores["token_logprobs"][1:40] - expected).mean() < 0.05
    starts = zip(scores["tokens"], scores["text_offset"], strict=True)
    assert all(first["text"].startswith(token, offset) for token, offset in starts)


def test_a_batch_of_prompts_and_scoring_alone(api):
    reply = api.ask(C, prompt=[COUNTING, [5], "a b"], echo=True, logprobs=0, max_tokens=0, n=2)
    assert [len(c["logprobs"]["tokens"]) for c in reply["choices"]] == [10, 10, 1, 1, 2, 2]
    assert (reply["choices"][1]["text"], reply["usage"]["total_tokens"]) == (COUNTING, 13)


def test_context_overflow_is_a_400_with_both_lengths(api):
    response = api.post(C, prompt=pears(8300), stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert all(part in error["message"] for part in ("8300", "8192", "--ctx-size"))


def test_a_second_turn_reads_only_what_is_new(api):
    first = api.ask(C, prompt="Cached:" + pears(97), max_tokens=20)
    second = api.ask(
        C, prompt="Cached:" + pears(97) + first["choices"][0]["text"] + ".", max_tokens=2
    )
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 112
    timings = second["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (112, 9, 2)
    assert timings["prompt_per_second"] == pytest.approx(9e3 / timings["prompt_ms"], rel=0.01)


def test_a_batch_larger_than_the_queue_is_served(api):
    reply = api.ask(C, prompt=[[n] for n in range(100, 132)], max_tokens=1, logprobs=False)
    assert [(c["index"], c["logprobs"]) for c in reply["choices"]] == [(n, None) for n in range(32)]


def test_a_large_body_and_a_large_reply(api):
    asked = {"prompt": pears(200), "echo": True, "logprobs": 20, "max_tokens": 1}
    whole = api.ask(C, **asked, padding=[[0, 0]] * 50_000)["choices"][0]["logprobs"]["top_logprobs"]
    events = api.events(C, **asked)
    assert len(whole) == 201
    assert [top for e in events for top in e["choices"][0]["logprobs"]["top_logprobs"]] == whole
