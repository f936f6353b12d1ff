"""What clients and scripts that were written for llama-server send and read."""

import re
import time

import pytest
from transformers import AutoTokenizer

from bellpull.cli.gateway_settings import settings_from
from bellpull.cli.options import GatewayFlags
from bellpull.errors import SetupError
from bellpull.gateway.limits.keyring import Keyring
from testing.api import Api, C, H, text_of, user

COUNTING = "one, two, three, four, five,"
SILLY_TAVERN = {
    **dict.fromkeys(("max_tokens", "n_predict", "max_new_tokens", "num_predict"), 12),
    **dict.fromkeys(("repeat_penalty", "repetition_penalty", "rep_pen"), 1.1),
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z", "guidance_scale"), 1),
    **dict.fromkeys(("mirostat", "mirostat_mode", "min_keep", "dynatemp_range", "n_probs"), 0),
    **{"temperature": 1, "top_k": 0, "min_p": 0.02, "top_n_sigma": 0, "seed": 3, "n": 3},
    **{"dry_multiplier": 0.8, "dry_base": 1.75, "dry_penalty_last_n": 0, "repeat_last_n": 0},
    **{"xtc_probability": 0.5, "xtc_threshold": 0.1, "adaptive_target": -0.01},
    **{"top_a": 0.1, "smoothing_factor": 0.2, "banned_strings": ["x"], "logprobs": 10},
    **{"grammar": "", "json_schema": {}, "cache_prompt": True, "api_type": "llamacpp"},
    "dry_sequence_breakers": '["\\n", ":", "\\"", "*"]',
    "samplers": ["penalties", "dry", "tfs_z", "typ_p", "min_p", "xtc", "temperature", "adaptive_p"],
    "logit_bias": [[500, -2], [501, False]],
    "stop": ["\nUser:"],
    "stopping_strings": ["\nUser:"],
}


def complete(api, prompt=COUNTING, **body):
    return api.ask("/completion", prompt=prompt, **body)


def test_silly_taverns_swipes(lone):
    events = lone.stream("/completion", prompt="Once upon a time", **SILLY_TAVERN).end()
    texts = ["".join(e["content"] for e in events if e["index"] == n) for n in range(3)]
    assert len(set(texts)) == 3
    assert sorted(event["index"] for event in events if event["stop"]) == [0, 1, 2]
    assert [r["content"] for r in complete(lone, "Once upon a time", **SILLY_TAVERN)] == texts


def test_a_completion_says_how_it_ended(lone, smol_tokenizer):
    cut = complete(lone, n_predict=2, return_tokens=True, n_probs=3)
    assert (cut["content"], cut["stop_type"], cut["truncated"]) == (" six,", "limit", False)
    assert cut["tokens"] == smol_tokenizer.encode(" six,").ids
    assert (cut["tokens_evaluated"], cut["tokens_predicted"], cut["timings"]["predicted_n"]) == (
        10,
        2,
        2,
    )
    assert cut["timings"]["predicted_per_second"] == pytest.approx(
        1e3 / cut["timings"]["predicted_ms"], rel=1e-9
    )
    first = cut["completion_probabilities"][0]
    assert [first["token"], len(first["top_logprobs"])] == [" six", 3]
    stopped = complete(lone, stop=[" seven"])
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", " seven")
    assert complete(lone, logit_bias=[["<|im_end|>", 100]])["stop_type"] == "eos"


def test_a_reply_says_whether_it_has_a_line_break(lone):
    for grammar, expected in (('root ::= "a\\nb"', True), ('root ::= "a b"', False)):
        assert complete(lone, grammar=grammar)["has_new_line"] is expected
        last = lone.stream("/completion", prompt=COUNTING, grammar=grammar).end()[-1]
        assert last["has_new_line"] is expected


def test_with_n_probs_each_event_has_one_token(lone, smol_tokenizer):
    # Drafts are accepted in a cycle, so several tokens reach the gateway at once.
    *events, last = lone.stream("/completion", prompt=CYCLE * 9, n_predict=12, n_probs=2).end()
    assert last["timings"]["draft_n_accepted"] > 0
    assert [event["content"] for event in events] == [" red", " green", " blue"] * 4
    for event in events:
        (listed,) = event["completion_probabilities"]
        assert event["tokens"] == [listed["id"]] == smol_tokenizer.encode(event["content"]).ids


def test_a_negative_temperature_is_greedy_and_a_bias_may_be_on_text(lone):
    for path in ("/completion", "/completions"):
        asked = {"prompt": COUNTING, "n_predict": 2, "temperature": -1}
        assert lone.ask(path, **asked)["content"] == " six,"
        assert lone.ask(path, **asked, logit_bias={" pear": 100})["content"] == " pear pear"


def test_completions_with_an_s_answers_in_both_dialects(lone):
    asked = {"prompt": COUNTING, "max_tokens": 2}
    reply = lone.ask("/completions", **asked)
    assert (reply["choices"][0]["text"], reply["content"], reply["stop"]) == (
        " six,",
        " six,",
        True,
    )
    events = lone.events("/completions", **asked)
    assert "".join(event["content"] for event in events) == text_of(events) == " six,"
    assert [event for event in events if event["stop"]] == events[-1:]
    assert "content" not in lone.ask(C, **asked)


def test_a_chats_tokens_are_counted_as_transformers_counts_them(lone, smol):
    messages = user("How long is this?")
    reference = AutoTokenizer.from_pretrained(smol)
    ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert lone.ask(f"{H}/input_tokens", messages=messages)["input_tokens"] == len(ids)


def test_what_it_tells_of_the_model_has_no_folder(lone, smol_gguf, parrot):
    assert lone.get("/props")["model_path"] == smol_gguf.name
    assert {slot["n_ctx"] for slot in lone.get("/slots")} == {8192}
    capabilities = [api.get("/models")["models"][0]["capabilities"] for api in (lone, parrot)]
    assert capabilities == [["completion"], ["completion", "multimodal"]]
    assert int(lone.http.get("/metrics").headers["process-start-time-unix"]) <= time.time()


def test_a_prompt_may_mix_text_and_tokens_and_there_may_be_several(lone, smol_tokenizer):
    mixed = [*smol_tokenizer.encode("one, two,").ids, " three, four, five,"]
    replies = complete(lone, [mixed, {"prompt_string": COUNTING}], n_predict=1)
    assert [(reply["content"], reply["tokens_evaluated"]) for reply in replies] == [
        (" six", 10)
    ] * 2


CYCLE = " red green blue"


def test_each_dialect_has_its_own_order_of_samplers(lone):
    # The cycle's next word is the likeliest, and alone passes the cut, unless the heat comes first.
    asked = {"temperature": 100, "min_p": 0.5, "top_k": 0, "top_p": 1, "seed": 1, "max_tokens": 3}
    heat_first = lone.text(CYCLE * 9, **asked)
    assert complete(lone, CYCLE * 9, **asked)["content"] == CYCLE != heat_first
    assert lone.text(CYCLE * 9, samplers="min_p;temperature", **asked) == CYCLE
    assert complete(lone, CYCLE * 9, samplers="tm", **asked)["content"] != CYCLE


@pytest.mark.parametrize(
    ("sampler", "temperature"),
    [
        ({"dry_multiplier": 5}, 0),
        ({"xtc_probability": 1, "xtc_threshold": 1e-5}, 0.01),
        ({"typical_p": 0.01}, 9),
        ({"top_n_sigma": 0.1}, 9),
    ],
)
def test_each_samplers_fields_reach_the_engine(lone, sampler, temperature):
    asked = {"prompt": CYCLE * 9, "temperature": temperature, "seed": 1, "max_tokens": 3}
    assert complete(lone, **asked, **sampler)["content"] != complete(lone, **asked)["content"]


def test_tokens_and_text(lone, smol_tokenizer):
    text = "Room  2048 🦊<|im_end|>"
    tokens = lone.ask("/tokenize", content=text)["tokens"]
    assert tokens == smol_tokenizer.encode(text).ids
    assert lone.ask("/detokenize", tokens=tokens) == {"content": text}
    assert 2 not in lone.ask("/tokenize", content=text, parse_special=False)["tokens"]
    pieces = [t["piece"] for t in lone.ask("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces).decode() == text
    assert lone.ask("/tokenize", content="") == {"tokens": []}
    assert "49151" in lone.post("/detokenize", tokens=[49152]).json()["error"]["message"]


def test_the_template_and_the_props(lone, smol):
    reference, messages = AutoTokenizer.from_pretrained(smol), user("Is <|im_end|> text?")
    expected = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert lone.ask("/apply-template", messages=messages) == {"prompt": expected}
    props = lone.get("/props")
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (8192, 16)
    assert props["chat_template"] == reference.chat_template
    assert props["modalities"] == {"vision": False, "audio": False}


def test_its_metrics_count_what_the_timings_say(lone):
    def totals():
        text = lone.http.get("/metrics").text
        found = re.findall(r"(?m)^llamacpp:(\w+)(?:\{.*\})? (\S+)$", text)
        return {name: float(value) for name, value in found}

    before, timings = totals(), complete(lone, "Metrics: " + COUNTING, n_predict=5)["timings"]
    grown = {name: value - before[name] for name, value in totals().items()}
    assert grown["prompt_tokens_total"] == timings["prompt_n"]
    assert grown["tokens_predicted_total"] == 5
    assert grown["prompt_seconds_total"] == pytest.approx(timings["prompt_ms"] / 1e3, abs=1e-5)
    assert grown["tokens_predicted_seconds_total"] > 0 < grown["n_decode_total"]
    assert before["requests_processing"] == before["requests_deferred"] == 0


def test_its_command_line(processes, tiny_moe, tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}{{ mood }}{{ end }}")
    (tmp_path / "keys").write_text("# ours\r\nsecret\r\n")
    server = processes.bellpull(
        *("serve", "-hf", tiny_moe, "-ngl", 99, "-fa", "--jinja", "-t", 1, "-np", 2, "--metrics"),
        *("--temp", 0.3, "--top-k=7", "-n", 3, "--ignore-eos", "--samplers", "top_k;temperature"),
        *("--chat-template-file", tmp_path / "t.jinja", "--api-key-file", tmp_path / "keys"),
        *("--chat-template-kwargs", '{"mood": "!", "end": "."}', "--no-webui"),
    )
    api = Api(server.ready(), "secret")
    assert all(f"note: {flag} changes nothing" in server.log for flag in ("-ngl", "-fa", "--jinja"))
    params = api.get("/props")["default_generation_settings"]["params"]
    assert (params["temperature"], params["top_k"], params["top_p"]) == (0.3, 7, 0.95)
    counts = [api.ask(H, messages=user("a"), **more)["usage"] for more in ({}, {"n_predict": 5})]
    assert [usage["completion_tokens"] for usage in counts] == [3, 5]
    shown = api.ask("/apply-template", messages=user("a"), chat_template_kwargs={"end": "?"})
    assert shown == {"prompt": "a!?"}
    assert (
        api.metric("llamacpp:moe_cache_hits_total")
        == api.metric("bellpull_moe_cache_hits_total")
        > 0
    )
    assert (api.http.get("/").status_code, Api(api.url).http.get("/props").status_code) == (
        404,
        401,
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"default": ["temperature=warm"]}, "temperature"),
        ({"default": ["colour=1"]}, "'colour' cannot have a default"),
        ({"default": ["temperature"]}, "FIELD=VALUE"),
        ({"chat_template_file": "{% if %}"}, "broken"),
        ({"api_key_file": "# none yet\n"}, "no keys"),
        ({"api_key_file": '"abc" name=ann\n'}, "line 1 .* quotes"),
    ],
)
def test_a_bad_gateway_flag_names_its_cause(tmp_path, flags, cause):
    ((name, value),) = flags.items()
    if name.endswith("file"):
        (tmp_path / name).write_text(value)
        value = tmp_path / name
    with pytest.raises(SetupError, match=cause):
        Keyring(settings_from(GatewayFlags(**{name: value}), is_alone=True))
