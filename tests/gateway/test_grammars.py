"""Grammars, against Python's `re` and jsonschema, and on a model that draws at random."""

import json
import re
import shutil
from itertools import product

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from bellpull.gateway.errors import ApiError
from bellpull.gateway.output.markup.base import ExpectedReply, ReplyStart, Tool
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.prompt import chat
from bellpull.gateway.prompt.grammars.compile import (
    GrammarSource,
    compiled,
    enforceable,
    serialized,
)
from testing.api import H, user
from tests.gateway.test_markup import calling, card_of, reply_as_written
from tests.support.stack import stack
from tests.support.templates import MARKERS, TEMPLATES


@pytest.fixture(scope="module")
def accepts(tiny):
    tokenizer = LLTokenizer((tiny / "tokenizer.json").read_text(), eos_token=1)

    def check(kind, source, text):
        matcher = LLMatcher(
            tokenizer, serialized(compiled(GrammarSource(kind, source, "p"))), log_level=0
        )
        tokens = tokenizer.tokenize_str(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return check


@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        ('root ::= word "a"\nword ::= [a-z]+', "[a-z]+a"),
        ('root ::= ([0-9]+)? "-"{1,2} "a"{0}', "([0-9]+)?-{1,2}"),
        (r'root ::= "\u00e9" | "\[" . | [\x61\-]', r"(?s)é|\[.|[a-]"),
        ('# why\nroot ::= start | Start\nstart ::= [&&a]\nStart ::= [^a\\n] ""', "[&a]|[^a\n]"),
        ('root ::= "[" root "a" | "1"', r"1|\[1a"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(accepts, gbnf, pattern):
    for text in ("".join(t) for size in (1, 2, 3) for t in product("a1-é[&\n", repeat=size)):
        assert accepts("GBNF grammar", gbnf, text) == bool(re.fullmatch(pattern, text)), text


def test_an_object_has_only_its_listed_keys_unless_it_asks_for_more(accepts):
    schema = {"type": "object", "properties": {"a": {"const": None}}}
    assert accepts("schema", schema, '{\n  "a": null\n}')
    assert not accepts("schema", schema, '{"b": 1}')
    assert accepts("schema", {**schema, "additionalProperties": True}, '{"b": 1}')
    assert accepts("schema", {**schema, "required": ["b"]}, '{"b": 1}')


def test_a_large_schema_is_no_trouble(accepts):
    listed = {f"key{n}": {"enum": [f"v{n}_{m}" for m in range(20)]} for n in range(300)}
    assert accepts("schema", {"type": "object", "properties": listed}, '{"key299": "v299_19"}')


CHAIN = {f"a{n}": {"items": {"$ref": f"#/$defs/a{n + 1}"}} for n in range(5000)} | {"a5000": {}}


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("schema", {"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ("schema", {"$ref": "#/$defs/absent"}, "absent"),
        ("schema", [], "not an object"),
        ("schema", "{", "not valid JSON"),
        ("schema", {"description": "a" * 300_000}, "262144"),
        ("schema", {"$ref": "#/$defs/a0", "$defs": CHAIN}, "too much time or memory"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)", "look-around"),
        ("GBNF grammar", 'start ::= "a"', "'root' is not defined"),
        ("GBNF grammar", 'root ::= "a', "end of input"),
        ("GBNF grammar", "root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_grammar_is_a_400_with_its_cause_and_the_next_one_works(kind, source, cause, accepts):
    with pytest.raises(ApiError, match=cause) as caught:
        compiled(GrammarSource(kind, source, "p"))
    assert (caught.value.status, "\n" in caught.value.message) == (400, False)
    assert accepts("regex", re.escape(cause).replace("\\ ", " "), cause)


@pytest.fixture(scope="module")
def marked(request, tiny, tmp_path_factory):
    """The tiny model, with the markers in each of the ways in which models have them."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("marked") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if request.param != "text":
        special = request.param == "control tokens"
        tokenizer.add_tokens([AddedToken(m, special=special, normalized=False) for m in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer


SHORT = {"type": "string", "maxLength": 3}
POINT = {"type": "object", "properties": {"x": {"enum": [1, 2.5]}, "a": SHORT}, "required": ["x"]}
SCHEMAS = {
    "look": {
        "type": "object",
        "properties": {
            "unit": {"enum": ["c", "cm"]},
            "note": {"anyOf": [{**SHORT, "minLength": 1}, {"type": "null"}]},
            "days": {"type": "integer", "minimum": 1, "maximum": 30},
            "path": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "on": {"type": "boolean"},
        },
        "required": ["note", "days"],
        "$defs": {"point": POINT},
    },
    "look_up": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]


@pytest.mark.parametrize(
    ("marked", "name"),
    [
        *(("control tokens", name) for name in TEMPLATES if name != "generic"),
        *(("added tokens", name) for name in ("Mistral", "Gemma 4", "GLM")),
        ("text", "generic"),
    ],
    indirect=["marked"],
)
async def test_whatever_is_drawn_the_calls_and_answers_fit_their_schemas(marked, name):
    folder, tokenizer = marked
    # Left to chance, reasoning would end only if its closer is one token.
    closers = filter(
        None, map(tokenizer.token_to_id, ("</think>", "[/THINK]", "<channel|>", "<|end|>"))
    )
    asked = {"messages": user("a"), "n": 4, "seed": 1, "temperature": 3, "max_tokens": 400}
    asked["logit_bias"] = dict.fromkeys(closers, 12)
    answer = {"type": "json_schema", "json_schema": {"schema": POINT}}
    named = {"type": "function", "function": {"name": "look"}}
    async with stack(folder, chat_template=TEMPLATES[name]) as client:
        for more, ends in (
            ({"tools": TOOLS, "tool_choice": "required"}, {"tool_calls"}),
            ({"tools": TOOLS, "tool_choice": named}, {"tool_calls"}),
            ({"tools": TOOLS, "response_format": answer}, {"tool_calls", "stop"}),
            ({"response_format": answer}, {"stop"}),
        ):
            choices = (await client.ask(H, **asked, **more))["choices"]
            whole = [choice for choice in choices if choice["finish_reason"] != "length"]
            assert whole
            for choice in whole:
                assert choice["finish_reason"] in ends
                content, calls = map(choice["message"].get, ("content", "tool_calls"))
                if choice["finish_reason"] == "stop":
                    jsonschema.validate(json.loads(content), POINT)
                    continue
                assert content is None
                functions = [call["function"] for call in calls]
                for called in functions:
                    jsonschema.validate(json.loads(called["arguments"]), SCHEMAS[called["name"]])
                assert more.get("tool_choice") != named or [f["name"] for f in functions] == [
                    "look"
                ]


def check_grammar_takes_what_the_template_writes(marked, template, ends=("</s>",)):
    tokenizer, markup = marked[1], card_of(template).markup
    look = ("look", {"unit": "c", "note": "a\n", "days": 3, "path": [{"x": 2.5}]})
    calls = [look, ("look_up", {})] if markup.is_parallel else [look]
    text, begins = reply_as_written(template, calling(calls, reasoning_content="Hm."))
    for end in ends:
        text = text.partition(end)[0]
    tools = tuple(Tool(name, "", enforceable(s, True, "tools")) for name, s in SCHEMAS.items())
    tokens = tokenizer.encode(text).ids
    for must_call in (True, False):
        expected = ExpectedReply(tools, must_call, begins=begins)
        added = {m: tokenizer.token_to_id(m) for m in markup.markers(expected)}
        lark = Lark({marker: token for marker, token in added.items() if token is not None})
        grammar = serialized(*lark.finish(markup.grammar(lark, expected)))
        matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=1), grammar, log_level=0)
        taken = matcher.try_consume_tokens(tokens)
        assert (tokenizer.decode(tokens[taken:], False), matcher.is_accepting()) == ("", True)


# Gemma 4's template sorts the keys, and Harmony's orders a header as the model does not.
@pytest.mark.parametrize("marked", ["control tokens", "text"], indirect=True)
@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ("Gemma 4", "Harmony")])
def test_a_grammar_takes_calls_as_the_template_writes_them(marked, name):
    check_grammar_takes_what_the_template_writes(marked, TEMPLATES[name])


@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_strict_tool_leaves_the_model_free_to_talk(tiny, name):
    strict = [{"function": {**tool["function"], "strict": True}} for tool in TOOLS]
    letter = Tokenizer.from_file(str(tiny / "tokenizer.json")).token_to_id
    # Harmony's header comes first, in which "f" picks the channel `final`.
    bias = {letter("z"): 100, letter("f"): 80, letter("<"): 60}
    async with stack(tiny, chat_template=TEMPLATES[name]) as client:
        asked = {"messages": user("a"), "tools": strict, "logit_bias": bias, "max_tokens": 32}
        message = (await client.ask(H, **asked))["choices"][0]["message"]
    assert set(message["content"]) == {"z"}


async def test_only_a_strict_tool_must_have_a_schema_that_can_be_enforced(tiny):
    tags = {"type": "array", "uniqueItems": True, "items": False}
    function = {"name": "f", "parameters": {"properties": {"tags": tags}, "required": ["tags"]}}
    asked = {"messages": user("a"), "tool_choice": "required", "parallel_tool_calls": False}
    async with stack(tiny) as client:
        reply = await client.ask(H, tools=[{"function": function}], **asked)
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"tags": []}
        strict = [{"function": {**function, "strict": True}}]
        assert "uniqueItems" in await client.refusal(H, tools=strict, **asked)


async def test_small_schemas_that_multiply_out_are_refused_before_all_are_held(tiny, monkeypatch):
    letters = dict.fromkeys("abcdefghijklmnop", SHORT)
    choices = [{"anyOf": [{"required": [letter]} for letter in letters]}] * 2
    tool = {"parameters": {"properties": letters, "allOf": choices}}
    tools, written = [{"function": {"name": f"f{n}", **tool}} for n in range(50)], []
    monkeypatch.setattr(chat, "render", lambda *_: ("a", ReplyStart.FREELY))  # they fill a context
    monkeypatch.setattr(chat, "enforceable", lambda *a: written.append(1) or enforceable(*a))
    async with stack(tiny) as client:
        assert "offer fewer tools" in await client.refusal(H, messages=user("a"), tools=tools)
    assert len(written) < 10
