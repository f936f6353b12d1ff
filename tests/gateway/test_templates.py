"""What a chat template is given, and what the model sees of it, against transformers."""

import json
import re
import time
from collections import Counter

import pytest
from msgspec import structs

from bellpull.gateway.http.body import validated
from bellpull.gateway.http.openai.routes import ChatCompletionBody
from bellpull.gateway.prompt.model import ParsedCard
from bellpull.gateway.prompt.rendering import render
from testing.api import user
from testing.paced_model import paced_card
from tests.gateway.generated_schemas import listing, record, ref
from tests.support.templates import LOSSY_TEMPLATES, TEMPLATES

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def card_of(template, **more):
    return ParsedCard(structs.replace(paced_card(), chat_template=template, **TOKENS, **more))


def prompt(card, messages=None, **more):
    card = card_of(card) if isinstance(card, str) else card
    body = validated({"messages": messages or user("Go."), **more}, ChatCompletionBody)
    return render(card, body.conversation())[0]


def tool(parameters, name="look"):
    function = {"name": name, "description": "Looks.", "parameters": parameters}
    return {"type": "function", "function": function}


def text(description, **more):
    return {"type": "string", "description": description, **more}


PLAIN = tool(record("unit", path=text("Where."), unit=text("In what.", enum=["c", "f"])))


def calls(count):
    history = [{"role": "system", "content": "Be brief."}, *user("Go.")]
    for n in range(count):
        call = {"name": "look", "arguments": {"path": f"file {n}"}}
        listed = [{"id": f"c{n:08}", "type": "function", "function": call}]
        history.append({"role": "assistant", "content": "", "tool_calls": listed})
        history.append(
            {"role": "tool", "content": f"r {n}", "tool_call_id": f"c{n:08}", "name": "look"}
        )
    return history


def test_a_template_is_told_the_date_unless_the_request_gives_one():
    template = "{{ date_string }}|{{ datetime }}"
    before, given, after = time.localtime(), prompt(template), time.localtime()
    assert given in {time.strftime("%d %b %Y|%b %d %Y", day) for day in (before, after)}
    assert prompt(template, chat_template_kwargs={"date_string": "May"}).startswith("May|")


def test_a_template_is_given_the_tools_as_functions_and_the_answers_schema():
    assert json.loads(prompt("{{ functions }}", tools=[PLAIN])) == [PLAIN]
    assert prompt("{{ 'none: ' + functions }}") == "none: "
    assert prompt("{{ response_format | tojson }}", json_schema={"const": 1}) == '{"const": 1}'


def test_a_template_is_given_the_tokenizers_named_tokens():
    card = card_of("{{ bos_token }}{{ pad_token }}", special_tokens={"pad_token": "<pad>"})
    assert prompt(card) == "<s><pad>"


def test_reasoning_is_on_and_is_kept_unless_a_request_says_otherwise():
    names = "enable_thinking reasoning_effort reasoning_strength preserve_thinking clear_thinking"
    reasoning = "|".join(f"{{{{ {name} }}}}" for name in names.split())
    assert prompt(reasoning) == "True|||True|False"
    assert prompt(reasoning, reasoning_effort="high") == "True|high|high|True|False"
    assert prompt(reasoning, reasoning_effort="none") == "False|low|low|True|False"
    assert prompt(reasoning, preserve_reasoning=False) == "True|||False|True"
    given = {"enable_thinking": False, "preserve_reasoning": False}
    assert prompt(reasoning, chat_template_kwargs=given) == "False|||False|True"


def test_earlier_reasoning_has_both_of_its_names():
    turns = [*user("a"), {"role": "assistant", "content": "b", "reasoning": "Hm."}, *user("c")]
    assert (
        prompt("{{ messages[1].thinking }}{{ messages[1].reasoning_content }}", turns) == "Hm.Hm."
    )


def test_the_tool_use_template_is_used_with_tools_and_with_earlier_calls():
    default = "Plain {{ messages[-1].content }}"
    card = card_of(default, tool_use_template=TEMPLATES["Hermes"])
    assert (prompt(card), card.markup.name) == ("Plain Go.", "Hermes")
    assert prompt(card, tools=[PLAIN]) == prompt(TEMPLATES["Hermes"], tools=[PLAIN])
    assert "<tool_call>" in prompt(card, calls(1))


# Every word or number here that starts with Q or 7 must reach the model.
RICH = {
    **record(
        "Qmaybe",
        Qwhere={**ref("Place"), "description": "Qabout"},
        Qmaybe={"anyOf": [ref("Place"), {"type": "null"}], "default": None},
        Qcount={"type": ["integer", "null"], "minimum": 701, "enum": [702, 703], "default": 702},
        Qtags=listing(text("Qtag", pattern="^Qpattern"), maxItems=704),
        Qtree=ref("Tree"),
        Qmap={"type": "object", "additionalProperties": text("Qvalue", format="Qformat")},
        Qany=True,
        description=text("Qnamed"),
        type=record(items=text("Qinner", enum=["Qone", "Qtwo"])),
    ),
    "description": "Qroot",
    "$defs": {
        "Place": record(Qcity=text("Qtown", default="Qdefault"), Qkind={"const": "Qconst"}),
        "Tree": record(Qlabel=text("Qleaf"), Qkids=listing(ref("Tree"))),
    },
}


def unseen(card):
    rooted = {**ref("All"), "$defs": {"All": {**RICH, "$defs": {}}, **RICH["$defs"]}}
    prompts = [prompt(card, tools=[tool(schema)]) for schema in (RICH, rooted)]
    words = re.findall(r"Q\w+|7\d\d", json.dumps(RICH))
    return [word for word in words if any(word not in shown for shown in prompts)]


@pytest.mark.parametrize("name", TEMPLATES | LOSSY_TEMPLATES)
def test_the_model_sees_the_whole_of_a_tools_schema(name):
    card = card_of((TEMPLATES | LOSSY_TEMPLATES)[name])
    assert unseen(card) == []
    assert "JSON Schema" not in prompt(card, tools=[PLAIN]) or name == "names only"


def test_a_template_that_trips_over_a_schema_shows_it_all_the_same():
    fussy = (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
        "{{ raise_exception('no') if p is true }}{% endfor %}{% endfor %}"
    )
    assert unseen(card_of(fussy + TEMPLATES["Hermes"])) == []


def test_the_system_message_outlasts_a_tools_result():
    only_before_user = "{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}"
    template = TEMPLATES["Hermes"].replace("{{ m.content }}", only_before_user)
    assert "Be brief." in prompt(template, calls(1), tools=[PLAIN])


def test_a_template_that_compares_every_pair_of_messages_renders_300_calls():
    pairs = (
        "{% set ns = namespace(n=0) %}{% for a in messages %}{% for b in messages %}"
        "{% if ns.n < 0 %}{% endif %}{% endfor %}{% endfor %}"
    )
    assert "r 299" in prompt(pairs + TEMPLATES["Gemma 4"], calls(300), tools=[PLAIN])


def test_references_that_would_multiply_stay_references():
    pairs = {f"n{n}": record(**dict.fromkeys("abcd", ref(f"n{n + 1}"))) for n in range(40)}
    schema = {**record(top=ref("n0")), "$defs": {**pairs, "n40": text("Qbottom")}}
    shown = prompt(LOSSY_TEMPLATES["nested"], tools=[tool(schema)])
    assert "Qbottom" in shown
    assert len(shown) < 200_000
    long = {"$defs": {"a": text("x" * 20_000)}, "anyOf": [ref("a")] * 2000}
    assert len(prompt(LOSSY_TEMPLATES["nested"], tools=[tool(long)])) < 200_000


def test_a_key_that_is_required_and_not_described_is_shown():
    assert "Qkey" in prompt(LOSSY_TEMPLATES["flat"], tools=[tool({"required": ["Qkey"]})])


@pytest.fixture(scope="module")
def real(peers):
    found = {path.stem: path.read_text() for path in sorted(peers.glob("src/**/*.jinja"))}
    assert len(found) > 60
    return found


def by_transformers(template, messages, variables):
    """None if the template refuses the conversation."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        return render_jinja_template([messages], chat_template=template, **TOKENS, **variables)[0][
            0
        ]
    except Exception:  # whatever the template raises
        return None


def from_llama_server(tools):
    return {
        "tools": tools,
        "add_generation_prompt": True,
        "date_string": time.strftime("%d %b %Y"),
        "datetime": time.strftime("%b %d %Y"),
        "functions": json.dumps(tools, indent=2) if tools else "",
        "enable_thinking": True,
        "preserve_thinking": True,
        **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
    }


CHAT = [*user("é <b> {{ c }}"), {"role": "assistant", "content": "Yes."}, *user("More?")]
CONVERSATIONS = {
    "a chat": (CHAT, None),
    "a system message": ([{"role": "system", "content": "Be brief."}, *CHAT], None),
    "tools": (CHAT, [PLAIN]),
    "300 calls": (calls(300), [PLAIN]),
}


@pytest.mark.full
@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_real_templates_render_as_in_transformers(real, conversation):
    messages, tools = CONVERSATIONS[conversation]
    words = [message["content"] for message in messages]
    words += [
        call["function"]["arguments"]["path"] for m in messages for call in m.get("tool_calls", ())
    ]
    compared = Counter()
    for name, template in real.items():
        card = card_of(template)
        ours, variables = prompt(card, messages, tools=tools), from_llama_server(tools)
        assert [word for word in words if word not in ours] == [], name
        if (expected := by_transformers(template, messages, variables)) is None:
            continue
        assert card.template.render(messages, variables) == expected, name
        compared["renderings"] += 1
        # The gateway mends what a template drops, describes tools itself where the template does
        # not, and gives Kimi's calls other ids.
        is_mended = tools and (not card.markup.is_in_template or card.markup.name == "Kimi K2")
        if all(word in expected for word in words) and not is_mended:
            assert ours == expected, name
            compared["prompts"] += 1
    print(f"{conversation}: of {len(real)} templates, {compared}")
    assert compared["prompts"] > 20


@pytest.mark.full
def test_real_templates_show_the_whole_of_a_tools_schema(real):
    assert [name for name, source in real.items() if unseen(card_of(source))] == []
