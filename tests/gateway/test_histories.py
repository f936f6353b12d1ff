"""Earlier calls, their results and earlier reasoning, in the form that each family learnt."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from bellpull.gateway.errors import ApiError
from bellpull.gateway.prompt.template import ChatTemplate
from testing.api import user
from tests.gateway.test_markup import TOOLS, calling, card_of, deepseek, rendered
from tests.support.templates import DEEPSEEK, TEMPLATES


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": text}


TWO_ROUNDS = [
    *user("Go"),
    calling([("look", {"n": 1}), ("look_up", {"text": "a</think>"})]),
    *(result(1, "B"), result(0, "A")),
    calling([("look", {"n": 2})], content="Again."),
    result(0, "C"),
]


def test_kimi_gets_ids_that_name_their_tools():
    template = TEMPLATES["Kimi K2"].replace(
        "{{ m.content }}", "{{ m.tool_call_id }}={{ m.content }}"
    )
    prompt, _ = rendered(template, TWO_ROUNDS)
    assert "call_0" not in prompt
    for call_id, text in (("look:0", "A"), ("look_up:1", "B"), ("look:2", "C")):
        assert f"<|tool_call_begin|>functions.{call_id}<|" in prompt
        assert f"functions.{call_id}={text}" in prompt


V3_1 = TEMPLATES["DeepSeek V3.1"]


@pytest.mark.parametrize(
    "template",
    [
        V3_1,
        V3_1.replace("'' + c.function.arguments", "c.function.arguments | tojson"),
        V3_1.replace("{% if m.tool_calls %}", "{% if m.tool_calls and not m.content %}"),
    ],
    ids=["arguments as text", "arguments as objects", "no calls beside content"],
)
def test_deepseeks_calls_are_written_once_whatever_its_template_wants(template):
    prompt, _ = rendered(template, TWO_ROUNDS)
    section = deepseek('{calls begin}{call begin}look{sep}{{"n": 2}}{call end}{calls end}')
    assert f"Again.{section}</s>" in prompt
    arguments = prompt.partition("look_up" + DEEPSEEK["sep"])[2].partition(DEEPSEEK["call end"])[0]
    assert json.loads(arguments) == {"text": "a</think>"}
    assert prompt.count("### look_up\nDescription: Looks up.") == 1


def test_deepseeks_tools_are_not_described_again_if_its_template_does_that():
    assert rendered("{{ tools | tojson }}" + V3_1, user("Go"))[0].count("Looks up.") == 1


def test_phi_gets_its_tools_in_the_system_message():
    prompt, _ = rendered(TEMPLATES["Phi-4-mini"], TWO_ROUNDS)
    listed = prompt.partition("system<s><|tool|>")[2].partition("<|/tool|>")[0]
    assert json.loads(listed) == [tool.for_template()["function"] for tool in TOOLS]
    call = '<|tool_call|>[{"name": "look", "arguments": {"n": 2}}]<|/tool_call|>'
    assert f"{call}</s>tool_response<s>C</s>" in prompt


def test_phi_4_mini_reasoning_is_known_by_its_system_prompt():
    plain = TEMPLATES["Phi-4-mini"]
    assert card_of(plain).markup.reasoning_marks() is None
    reasoning = card_of("Your name is Phi, an AI math expert developed by Microsoft." + plain)
    assert reasoning.markup.reasoning_marks().closer == "</think>"


@pytest.mark.parametrize("field", ["reasoning_content", "only_in_parts"])
def test_mistrals_earlier_reasoning_is_shown_once(field):
    template = TEMPLATES["Mistral"].replace("reasoning_content", field)
    turn = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    prompt, _ = rendered(template, [*user("Go"), turn, *user("More")])
    assert "assistant<s>[THINK]Hm.[/THINK]Yes.</s>" in prompt


@pytest.mark.parametrize(
    ("known", "levels"),
    [
        ("low medium xhigh", {"high": "xhigh", "max": "xhigh", "medium": "medium", "none": "low"}),
        ("none high", {"none": "none", "low": "high", "high": "high"}),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(known, levels):
    template = (
        f"{{% if reasoning_effort and reasoning_effort not in {known.split()} %}}"
        "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }};"
    ) + TEMPLATES["Qwen XML"]
    for given, taken in levels.items():
        assert rendered(template, user("Go"), reasoning_effort=given)[0].startswith(f"{taken};")


def test_a_later_system_message_stays_in_its_place():
    systems_first = (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    first, later = ({"role": "system", "content": text} for text in ("First", "Later"))
    prompt, _ = rendered(systems_first, [first, *user("Go"), later], tools=[])
    assert prompt == "FirstGo\n\nLater"


def test_a_template_may_change_only_lists_of_its_own():
    own = "{% set ids = [1] %}{% set _ = ids.append(2) %}{{ ids.pop(0) }} {{ ids }}"
    assert ChatTemplate(own).render([], {}) == "1 [2]"
    for source in ("{{ messages.append(1) }}", "{{ [1].extend([2]) }}"):
        with pytest.raises(ApiError, match="unsafe"):
            ChatTemplate(source).render([], {})


@pytest.mark.full
def test_smollm3s_real_template_shows_its_own_instructions_and_earlier_calls():
    template = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text()
    prompt, _ = rendered(template, TWO_ROUNDS)
    assert (card_of(template).markup.name, prompt.count("Looks up.")) == ("SmolLM3", 1)
    call = '<tool_call>\n{"name": "look", "arguments": {"n": 2}}\n</tool_call>'
    assert f"Again.\n{call}<|im_end|>\n<|im_start|>user\nC<|im_end|>" in prompt
