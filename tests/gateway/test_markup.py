"""Reading reasoning and tool calls. Templates write the texts, and our code reads them back."""

import functools
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from bellpull.gateway.http.body import validated
from bellpull.gateway.http.openai.routes import ChatCompletionBody
from bellpull.gateway.output.markup.base import ExpectedReply, MarkupParser, ReplyStart, Tool
from bellpull.gateway.output.markup.parts import extend
from bellpull.gateway.output.processor import OutputOptions, OutputProcessor
from bellpull.gateway.prompt.model import ParsedCard
from bellpull.gateway.prompt.rendering import render
from bellpull.gateway.text.json_schema import loose_value
from bellpull.gateway.text.tokenizer import Tokenizer
from testing.api import user
from testing.paced_model import paced_card
from tests.support.parrot import byte_card
from tests.support.templates import DEEPSEEK, MARKERS, TEMPLATES

TYPES = {"text": "string", "n": "integer", "on": "boolean", "list": "array", "map": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = (Tool("look", "Looks.", SCHEMA), Tool("look_up", "Looks up.", SCHEMA))

BYTES = Tokenizer(byte_card())

WORDS = st.text('ab1 \n"\\{}[]<>,:é🦊', max_size=12)
PROSE = st.text("ab \n<[é", max_size=12).map(lambda text: f"A{text}.")
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": WORDS | st.sampled_from(["12", "true", '{"a": 1}']),
        "n": st.integers(-99, 99),
        "on": st.booleans(),
        "list": st.lists(WORDS | st.floats(-9, 9), max_size=3),
        "map": st.dictionaries(st.sampled_from("ab"), WORDS | st.none()),
    },
)
CALLS = st.lists(st.tuples(st.sampled_from(["look", "look_up"]), ARGUMENTS), min_size=1, max_size=3)
CUTS = st.lists(st.integers(0, 300), max_size=30)


@functools.cache
def card_of(template):
    return ParsedCard(structs.replace(paced_card(), eos_token="</s>"), template)


def rendered(template, messages, **more):
    body = {"messages": messages, "tools": [tool.for_template() for tool in TOOLS], **more}
    return render(card_of(template), validated(body, ChatCompletionBody).conversation())


def parts_of(template, text, cuts=(), **expected):
    parser = MarkupParser(card_of(template).markup, ExpectedReply(**{"tools": TOOLS, **expected}))
    parts = []
    for start, end in pairwise([0, *sorted(cuts), len(text) + 300]):
        extend(parts, parser.add(text[start:end]))
    extend(parts, parser.add("", is_last=True))
    return parts


def read(template, text, cuts=(), **expected):
    parts = parts_of(template, text, cuts, **expected)
    reasoning, content = (
        "".join(t for k, t in parts if k == kind) for kind in ("reasoning", "content")
    )
    calls = [(a.text, json.loads(b.text)) for a, b in pairwise(parts) if a.kind == "call"]
    return reasoning, content, calls


def calling(calls, **more):
    listed = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed, **more}


def reply_as_written(template, turn):
    """What the template puts where the model would have written."""
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    prompt, begins = rendered(template, user("Hi"), **thinking)
    whole, _ = rendered(template, [*user("Hi"), turn], add_generation_prompt=False, **thinking)
    if begins is ReplyStart.IN_REASONING and not whole.startswith(prompt):
        # DeepSeek R1's template opens the reasoning only in the turn that is to come.
        prompt, begins = prompt.rpartition("<think>")[0], ReplyStart.FREELY
    assert whole.startswith(prompt)
    return whole[len(prompt) :], begins


def check_round_trip(template, calls, reasoning, cuts, ends=("</s>",)):
    calls = calls if card_of(template).markup.is_parallel else calls[:1]
    text, begins = reply_as_written(template, calling(calls, reasoning_content=reasoning))
    for end in ends:
        text = text.partition(end)[0]
    shown = reasoning if reasoning in text else ""
    assert read(template, text, cuts, begins=begins) == (shown, "", calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_format_is_known_from_the_template(name):
    assert card_of(TEMPLATES[name]).markup.name == name


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=40)
@given(calls=CALLS, reasoning=PROSE, cuts=CUTS)
def test_calls_are_read_as_the_template_writes_them(name, calls, reasoning, cuts):
    check_round_trip(TEMPLATES[name], calls, reasoning, cuts)


PIECES = [
    *MARKERS,
    *("<function=look>", "</function>", "<parameter=text>", "<parameter=n>", "</parameter>"),
    *('{"name": "look"', ', "arguments": ', '"parameters"', "call:look", "look", "thought\n"),
    *("function", "```json\n", "functions.look:0"),
    *("analysis", "final", " to=functions.look", *'{}[]",:\\ \n<a1'),
]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=120)
@given(text=st.lists(st.sampled_from(PIECES), max_size=16).map("".join), cuts=CUTS, data=st.data())
def test_any_text_is_read_the_same_however_it_was_cut(name, text, cuts, data):
    template, begins = TEMPLATES[name], data.draw(st.sampled_from(ReplyStart))
    whole = parts_of(template, text, begins=begins)
    assert parts_of(template, text, cuts, begins=begins) == whole
    assert parts_of(template, text, range(len(text)), begins=begins) == whole
    markers = set(card_of(template).markup.markers(ExpectedReply(TOOLS))) - {"<think>"}
    for before, (kind, found) in pairwise([None, *whole]):
        assert kind != "content" or not any(marker in found for marker in markers)
        assert kind != "arguments" or before.kind == "call"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_off_leaves_nothing_in_the_content(name):
    template = TEMPLATES[name]
    text, _ = reply_as_written(template, calling([("look", {"text": "a b", "n": 1})]))
    text = text.removesuffix("</s>")
    # Llama's calls are like prose until they name a tool.
    for end in range(text.index("look") + 5 if name == "Llama 3" else 0, len(text)):
        assert "content" not in dict(parts_of(template, text[:end], must_call=True)), text[:end]


LOOK = [("look", {"n": 1})]


def deepseek(text):
    return text.format_map(DEEPSEEK)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Hermes", "<think>\nHm.\n</think>\n\nYes.\n", ("Hm.", "Yes.\n", [])),
        ("Hermes", "  Use <think> tags <", ("", "  Use <think> tags <", [])),
        ("Hermes", "<think>Still at it", ("Still at it", "", [])),
        ("Hermes", 'So:\n<tool_call>{"arguments":{"n":1},"name":"look"}}', ("", "So:", LOOK)),
        ("Hermes", r'<tool_call>{"name":"look","arguments":"{\"n\":1}"}', ("", "", LOOK)),
        ("Hermes", '<tool_call>{"name": "look"}</tool_call>', ("", "", [("look", {})])),
        ("Hermes", "<tool_call>no JSON</tool_call>", ("", "no JSON", [])),
        (
            "Hermes",
            '<tool_call>{"name":"look","arguments":{"text":"</tool_call>"}}</tool_call>',
            ("", "", [("look", {"text": "</tool_call>"})]),
        ),
        ("Qwen XML", "<function=look><parameter=n>1</parameter></function>", ("", "", LOOK)),
        (
            "Qwen XML",
            "<think>Hm.\n<tool_call>\n<function=look><parameter=n>1</parameter></function>",
            ("Hm.", "", LOOK),
        ),
        ("Llama 3", '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [])),
        (
            "Llama 3",
            '<|python_tag|>{"type": "function", "name": "look", "parameters": {"n": 1}}<|eom_id|>x',
            ("", "", LOOK),
        ),
        ("Mistral", 'Ok[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}', ("", "Ok", LOOK)),
        ("Granite", '<tool_call>[{"name": "look", "arguments": {"n": 1}}]', ("", "", LOOK)),
        ("Gemma 4", "<|tool_call>call:look{n:1}<tool_call|><|tool_response>x", ("", "", LOOK)),
        (
            "Harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.look <|constrain|>json<|message|>{"n":1}<|call|>x',
            ("Hm.", "", LOOK),
        ),
        (
            "Harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final"
            "<|message|>Yes.<|return|>",
            ("Hm.", "Yes.", []),
        ),
        ("generic", '{"name": "look", "arguments": {"n": 1}}', ("", "", LOOK)),
        (
            "GLM",
            "\n<think>Hm.</think>\nSo.\n<tool_call>look<arg_key>n</arg_key><arg_value>1</arg_value>"
            "</tool_call><tool_call>look_up</tool_call>",
            ("Hm.", "So.", [*LOOK, ("look_up", {})]),
        ),
        (
            "Kimi K2",
            "<think>Hm.<|tool_calls_section_begin|> <|tool_call_begin|> functions.look:12 "
            '<|tool_call_argument_begin|> {"n": 1} <|tool_call_end|> <|tool_calls_section_end|>',
            ("Hm.", "", LOOK),
        ),
        (
            "DeepSeek V3.1",
            deepseek('Ok.{calls begin}{call begin}function{sep}look\n```json\n{{"n": 1}}\n```'),
            ("", "Ok.", LOOK),
        ),
        (
            "DeepSeek V3",
            deepseek("{call begin}function{sep}{{}}{call end}{calls end}"),
            ("", "", [("function", {})]),
        ),
        ("Phi-4-mini", '[{"name": "look", "arguments": {"n": 1}}]<|/tool_call|>', ("", "", LOOK)),
        ("Phi-4-mini", '[{"name": "Bob"}]', ("", '[{"name": "Bob"}]', [])),
    ],
)
def test_what_models_really_write(name, text, expected):
    assert read(TEMPLATES[name], text) == expected


def test_what_the_request_allows_decides_how_a_reply_is_read():
    hermes, call = TEMPLATES["Hermes"], '<tool_call>{"name":"look","arguments":{"n":1}}</tool_call>'
    assert read(hermes, call, tools=()) == ("", call, [])
    assert read(hermes, call * 2, is_parallel=False) == ("", "", LOOK)
    assert read(hermes, "Hm.</think> A", begins=ReplyStart.IN_REASONING) == ("Hm.", "A", [])
    assert read(hermes, '["</think>"]', answer={"json_schema": {}})[1] == '["</think>"]'
    inline = read(hermes, "<think>Hm.</think>A", inlines_reasoning=True)
    assert inline == ("", "<think>\nHm.\n</think>\n\nA", [])


def processed(name, text, stops, **expected):
    """Through the whole output path, with one token for each byte."""
    options = OutputOptions(
        BYTES,
        card_of(TEMPLATES[name]).markup,
        stops,
        ExpectedReply(**{"tools": TOOLS, **expected}),
    )
    output = OutputProcessor(0, options)
    for byte in text.encode():
        if not output.is_stopped:
            output.add(byte, None, is_end=False)
    output.finish(at_end_of_text=not output.is_stopped)
    return [tuple(part) for part in output.delta.parts], output.delta.finish, output.delta.stop


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_stop_string_cuts_neither_reasoning_nor_a_call(name):
    turn = calling([("look", {"text": "the END\n"})], reasoning_content="No END yet.\n\nSo.")
    text = reply_as_written(TEMPLATES[name], turn)[0].removesuffix("</s>")
    unstopped = processed(name, text, ())
    assert "END" in unstopped[0][-1][1]
    assert processed(name, text, ("END", "\n", "look")) == unstopped


CALL = '<tool_call>{"name": "look"}</tool_call>'
CALLED = [("call", "look"), ("arguments", "{}")]


@pytest.mark.parametrize(
    ("text", "stop", "parts", "ending"),
    [
        ("<think>END</think>\n\nA END b", "END", [("reasoning", "END"), ("content", "A ")], "END"),
        ("<think>a\nb</think>\n\nA\nb", "\n", [("reasoning", "a\nb"), ("content", "A")], "\n"),
        ("A\n\n\n\n", "\n\n", [("content", "A")], "\n\n"),
        ("\nA", "\n", [], "\n"),
        (f"{CALL}\n\nSeen: a", "\nSeen:", CALLED, None),
        (f"{CALL}\n\nSee", "\nSeen:", [*CALLED, ("content", "See")], None),
        ("A EN", "END", [("content", "A EN")], ""),
        (f"EN{CALL}D", "END", [("content", "EN"), *CALLED, ("content", "D")], None),
        (f"{CALL}A END b", "END", [*CALLED, ("content", "A ")], None),
        ("<think>Hm.</think>A", "</think>", [("reasoning", "Hm.")], "</think>"),
    ],
)
def test_a_stop_string_ends_the_answer(text, stop, parts, ending):
    finish = ("tool_calls", "") if ending is None else ("stop", ending)
    assert processed("Hermes", text, (stop,)) == (parts, *finish)


def test_a_stop_string_spares_reasoning_that_is_shown_in_the_content():
    parts, *_ = processed("Hermes", "<think>END</think>A END", ("END",), inlines_reasoning=True)
    assert parts == [("content", "<think>\nEND\n</think>\n\nA ")]


def test_a_last_turn_of_the_assistants_is_continued():
    def ending(template, text):
        prompt, begins = rendered(template, [*user("Hi"), {"role": "assistant", "content": text}])
        return prompt.rpartition("assistant")[2], begins

    opened = TEMPLATES["Hermes"] + "<think>"
    assert ending(TEMPLATES["generic"], "Well") == ("<s>Well", ReplyStart.IN_ANSWER)
    assert ending(opened, "") == ("<s><think>", ReplyStart.IN_REASONING)
    assert ending(opened, "Well") == ("<s><think>\n</think>\n\nWell", ReplyStart.IN_ANSWER)
    assert ending(opened, "<think>Hm") == ("<s><think>Hm", ReplyStart.IN_REASONING)
    assert ending(TEMPLATES["Harmony"], "Well")[0] == "<|channel|>final<|message|>Well"


HISTORY = [
    {"role": "system", "content": "Step0"},
    {"role": "developer", "content": "Step1"},
    *user("Step2"),
    calling([("look", {"text": "FirstCall"}), ("look_up", {"text": "SecondCall"})]),
    {"role": "tool", "tool_call_id": "call_0", "content": "Step3"},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Step4"}]},
    {"role": "assistant", "content": "Step5"},
    *user("Step6"),
    {"role": "system", "content": "Step7"},
    *user("Step8"),
]


def check_history(template):
    prompt, _ = rendered(template, HISTORY)
    places = [prompt.index(f"Step{n}") for n in range(9)]
    assert places[2:] == sorted(places[2:])
    assert places[2] < prompt.index("FirstCall") < prompt.index("SecondCall") < places[4]
    assert "Looks up." in prompt
    system, _, asking, calls, first, second, answer, question, *_ = HISTORY
    for untidy in (
        [asking, calls, first, second, question],
        [system, answer, question],
        [asking, {"role": "assistant", "content": ""}, question],
        [system, calls, first, second],
    ):
        assert ("Step4" if untidy[-1] is second else "Step6") in rendered(template, untidy)[0]
    assert "Step2" in rendered(template, [asking], tools=[])[0]
    numbered = {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [Tool("count", "Counts.", numbered).for_template()]
    assert "Counts." in rendered(template, [asking], tools=tools)[0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_of_a_history_reaches_the_prompt(name):
    check_history(TEMPLATES[name])


def test_a_template_that_takes_only_alternating_turns_gets_them():
    strict = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('alternate') }}{% endif %}{{ m.content }}|{% endfor %}"
    )
    check_history(strict)


REAL = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "Qwen3.5-4B": "Qwen XML",
    "Qwen3-Coder": "Qwen XML",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral, as a list",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite",
    "google-gemma-4-31B-it": "Gemma 4",
    "openai-gpt-oss-120b": "Harmony",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "Kimi-K2-Instruct": "Kimi K2",
    "Kimi-K2-Thinking": "Kimi K2",
    "moonshotai-Kimi-K2": "Kimi K2",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "llama-cpp-deepseek-r1": "DeepSeek V3",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "DeepSeek V3",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek V3",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "google-gemma-2-2b-it": "generic",
}
TURN_ENDS = ("</s>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<end_of_turn>", "<|end|>\n")
TURN_ENDS += ("<\uff5cend\u2581of\u2581sentence\uff5c>",)


@pytest.mark.full
@pytest.mark.parametrize("model", REAL)
@settings(max_examples=25)
@given(calls=CALLS, reasoning=PROSE, cuts=CUTS)
def test_a_real_template(peers, model, calls, reasoning, cuts):
    template = (peers / f"src/llama/models/templates/{model}.jinja").read_text()
    assert card_of(template).markup.name == REAL[model]
    check_history(template)
    check_round_trip(template, calls, reasoning, cuts, TURN_ENDS)


def test_a_number_that_python_cannot_hold_is_an_arguments_text():
    assert loose_value("9" * 400 + "+1j") == "9" * 400 + "+1j"
