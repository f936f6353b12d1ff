"""vLLM's fields, through the openai SDK's `extra_body`, and the budget for reasoning."""

import jsonschema
import numpy as np
import pytest
from fastapi.openapi.models import OpenAPI

from testing.api import Api, C, H, text_of, user
from testing.core import log_softmax
from tests.e2e.test_dialects import CAPITAL, claude, open_ai
from tests.support.models import add_tokens, reference, reference_logits, write_tiny

COUNT = "1, 2, 3, 4, 5, 6,"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
    "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
)


def complete(api, prompt, max_tokens=12, stop=None, **extra):
    asked = {"model": "smol", "prompt": prompt, "max_tokens": max_tokens, "stop": stop}
    extra["return_token_ids"] = True
    return open_ai(api).completions.create(**asked, temperature=0, extra_body=extra).choices[0]


def test_token_ids_are_returned_whole_and_streamed(api, smol_tokenizer):
    choice = complete(api, COUNT)
    assert choice.prompt_token_ids == smol_tokenizer.encode(COUNT).ids
    assert smol_tokenizer.decode(choice.token_ids) == choice.text
    asked = {"messages": CAPITAL, "max_tokens": 6, "return_token_ids": True}
    whole, (first, *rest) = api.ask(H, **asked), api.events(H, **asked)
    assert len(whole["prompt_token_ids"]) == whole["usage"]["prompt_tokens"]
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    streamed = [token for event in rest for token in event["choices"][0].get("token_ids", [])]
    assert streamed == whole["choices"][0]["token_ids"]


def test_a_stop_token_ends_the_reply(api, smol_tokenizer):
    choice = complete(api, COUNT, stop_token_ids=[smol_tokenizer.token_to_id("9")])
    assert (choice.text, choice.finish_reason) == (" 7, 8, ", "stop")


def test_a_stop_string_may_be_kept(api):
    assert complete(api, COUNT, stop="8,", include_stop_str_in_output=True).text == " 7, 8,"
    events = api.events(C, prompt=COUNT, stop="8,", include_stop_str_in_output=True)
    assert text_of(events) == " 7, 8,"


def test_nothing_ends_a_reply_before_its_least_tokens(api, smol_tokenizer):
    end = smol_tokenizer.token_to_id("<|im_end|>")
    ids = complete(api, COUNT, logit_bias={end: 100}, min_tokens=5).token_ids
    assert ids == [*complete(api, COUNT, 5).token_ids, end]
    assert complete(api, COUNT, stop=",", min_tokens=4).text == " 7, 8"
    assert "min_tokens" in api.post(C, prompt="a", min_tokens=3, max_tokens=2).text


def test_a_bad_word_is_never_completed(api):
    prompt = "The Statue of Liberty is in the city of"
    assert complete(api, prompt, 3).text.startswith(" New York")
    text = complete(api, prompt, 3, bad_words=["New York"]).text
    assert (text.startswith(" New "), "York" in text) == (True, False)
    assert "New" not in complete(api, prompt, 3, bad_words=["New"]).text


def test_a_prompt_keeps_its_last_tokens(api, smol_tokenizer):
    ids = smol_tokenizer.encode(long := "pear " * 9000 + COUNT).ids
    assert complete(api, long, truncate_prompt_tokens=10) == complete(api, ids[-10:])
    chat = api.ask(H, messages=user(long), truncate_prompt_tokens=20, max_tokens=1)
    assert chat["usage"]["prompt_tokens"] == 20


def test_the_prompts_log_probabilities_are_transformers(processes, tiny):
    api, prompt = Api(processes.bellpull("serve", "-m", tiny).ready()), list(range(5, 30))
    choice = complete(api, prompt, 1, prompt_logprobs=2)
    first, *found = choice.prompt_logprobs
    expected = log_softmax(reference_logits(reference(tiny), prompt))
    assert (first, choice.logprobs, len(found)) == (None, None, len(prompt) - 1)
    for token, entries, row in zip(prompt[1:], found, expected, strict=False):
        best = np.argsort(-row)[:2].tolist()
        assert entries.keys() == {str(known) for known in (token, *best)}
        assert [entries[str(known)]["rank"] for known in best] == [1, 2]
        assert entries[str(token)]["logprob"] == pytest.approx(row[token], abs=0.01)


@pytest.fixture(scope="module")
def thinker(started, bus, tmp_path_factory):
    """Its ends of reasoning and of text are banned, so only a budget can end the reasoning."""
    folder = write_tiny(tmp_path_factory.mktemp("thinker"))
    closer = add_tokens(folder, ["<think>", "</think>"], False, TEMPLATE).token_to_id("</think>")
    bias = f"logit_bias=[[1, -100], [{closer - 1}, -100], [{closer}, -100]]"
    return Api(started.stack(bus, ("-m", folder), ("--default", bias))), closer


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_reasoning_ends_at_its_budget_and_the_answer_follows(thinker, budget):
    api, closer = thinker
    asked = {"messages": user("a"), "max_tokens": 20, "return_token_ids": True}
    (free,) = api.ask(H, **asked)["choices"]
    assert (closer in free["token_ids"], bool(free["message"]["content"])) == (False, False)
    for name in ("thinking_token_budget", "reasoning_budget_tokens"):
        (choice,) = api.ask(H, **asked, **{name: budget})["choices"]
        assert choice["token_ids"][: budget + 1] == [*free["token_ids"][:budget], closer]
        assert choice["message"]["content"]


def test_a_budget_holds_for_anthropics_clients_and_under_a_grammar(thinker):
    api, _ = thinker
    thinking = {"type": "enabled", "budget_tokens": 8}
    reply = claude(api).messages.create(
        model=api.get("/v1/models")["data"][0]["id"],
        messages=user("a"),
        max_tokens=20,
        thinking=thinking,
        extra_body={"temperature": 0},
    )
    assert [block.type for block in reply.content] == ["thinking", "text"]
    for budget in range(6):
        assert api.chat(user("a"), reasoning_budget=budget, regex="yes", max_tokens=30) == "yes"


def test_the_openapi_document_has_the_real_request_shapes(lone):
    document = lone.get("/openapi.json")
    assert OpenAPI.model_validate(document).info.version == lone.get("/version")["version"]
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}

    def is_valid(path, body):
        schema = posts[path]["requestBody"]["content"]["application/json"]["schema"]
        whole = schema | {"components": document["components"]}
        return jsonschema.Draft202012Validator(whole).is_valid(body)

    assert not any(is_valid(path, []) for path in posts)
    for path, right, wrong in (
        (H, {"messages": CAPITAL, "stop": "a", "min_tokens": 1}, {"messages": [{}]}),
        (C, {"prompt": [[5]], "bad_words": ["a"]}, {"prompt": "a", "n": 0}),
        ("/v1/embeddings", {"input": ["a"], "dimensions": 8}, {"input": {}}),
        ("/v1/rerank", {"query": "a", "documents": [{"text": "b"}]}, {"documents": ["b"]}),
        ("/api/chat", {"messages": CAPITAL, "format": "json"}, {"think": "very"}),
    ):
        assert (is_valid(path, right), is_valid(path, wrong)) == (True, False), path
