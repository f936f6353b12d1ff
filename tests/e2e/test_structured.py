"""Structured output on the real model."""

import json
import re

import jsonschema
import pytest

from testing.api import C, H, text_of, together, user

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 10},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
}
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
INVENT = user("Invent a person, as JSON.")


def test_a_hundred_seeded_replies_all_fit_the_schema(lone):
    def replies(seeds):
        asked = {"messages": INVENT, "response_format": AS_PERSON, "temperature": 1}
        return [lone.chat(seed=seed, **asked) for seed in seeds]

    batches = together([lambda n=n: replies(range(n, 100, 16)) for n in range(16)])
    texts = [text for batch in batches for text in batch]
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)
    assert len(texts) == 100
    assert len(set(texts)) > 50


def test_a_liking_for_blank_lines_does_not_trap_the_model(lone, smol_tokenizer):
    bias = {smol_tokenizer.encode("\n").ids[0]: 20}
    text = lone.chat(INVENT, response_format=AS_PERSON, logit_bias=bias, max_tokens=64)
    jsonschema.validate(json.loads(text), PERSON)


def test_any_json_object_streamed(lone):
    asked = user('Repeat this JSON exactly: {"a": 1}')
    events = lone.events(H, messages=asked, response_format={"type": "json_object"})
    assert isinstance(json.loads(text_of(events)), dict)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}-\d/[a-c]"}, r"[0-9]{3}-[0-9]/[a-c]"),
        ({"grammar": 'root ::= ("yes" | "no") [.!]'}, "(yes|no)[.!]"),
        ({"json_schema": {"const": None}, "grammar": ""}, "null"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"structured_outputs": {"choice": ["C++", "a|b"]}}, r"C\+\+|a\|b"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_way_to_ask_works_on_every_route(lone, form, pattern):
    assert re.fullmatch(pattern, lone.chat(INVENT, **form))
    assert re.fullmatch(pattern, lone.ask(C, prompt="Well,", **form)["choices"][0]["text"])
    assert re.fullmatch(pattern, lone.ask("/completion", prompt="Well,", **form)["content"])
