"""The least that a chat template of each markup format needs. They are no model's real ones."""

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_JSON = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_XML = (
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ "," if not loop.last }}{% endfor %}}'
    '{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_GLM = (
    "<tool_call>{{ c.function.name }}\n{% for k, v in c.function.arguments | items %}"
    "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n"
    "{% endfor %}</tool_call>"
)
_KIMI_SECTION = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
_KIMI_CALL = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")
DEEPSEEK = {
    part: "<\uff5ctool\u2581" + part.replace(" ", "\u2581") + "\uff5c>"
    for part in ("calls begin", "call begin", "sep", "call end", "calls end")
}


def _template(call, between="", around=("", ""), think="", start="<s>", opening="", end="</s>"):
    calls = (
        f"{{% if m.tool_calls %}}{around[0]}{{% for c in m.tool_calls %}}{call}"
        f"{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{around[1]}{{% endif %}}"
    )
    return (
        f"{opening}{_TOOLS}{{% for m in messages %}}{{{{ m.role }}}}{start}{think}"
        f"{{{{ m.content }}}}{calls}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}assistant{start}{{% endif %}}"
    )


def _deepseek(inside, between=""):
    """Like the real ones, it shows no tools, and fails unless the arguments are text."""
    inside = inside.replace("|", DEEPSEEK["sep"]).replace("NAME", "{{ c.function.name }}")
    call = DEEPSEEK["call begin"] + inside + DEEPSEEK["call end"]
    around = DEEPSEEK["calls begin"], DEEPSEEK["calls end"]
    template = _template(call, between, around, think=_THINK).replace(_TOOLS, "")
    return template.replace("ARGUMENTS", "{{ '' + c.function.arguments }}")


TEMPLATES = {
    "Hermes": _template(f"<tool_call>\n{_JSON}\n</tool_call>", "\n", think=_THINK),
    "Qwen XML": _template(_XML, "\n", think=_THINK),
    "Llama 3": _template(_JSON.replace('"arguments"', '"parameters"'), start="<|end_header_id|>"),
    "Mistral, as a list": _template(_JSON, ", ", ("[TOOL_CALLS][", "]")),
    "Mistral": _template(
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        think="{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}",
    ),
    "Granite": _template("", opening="{% if tools %}Call with <|tool_call|>.{% endif %}"),
    "Gemma 4": _template(
        "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>",
        think="{% if m.reasoning_content %}<|channel>thought\n"
        "{{ m.reasoning_content }}\n<channel|>{% endif %}",
        opening=_GEMMA_VALUE,
    ),
    "Harmony": (
        _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}"
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% for c in m.tool_calls %} to=functions.{{ c.function.name }}<|channel|>commentary json"
        "<|message|>{{ c.function.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "GLM": _template(_GLM, "\n", think=_THINK),
    "Kimi K2": _template(
        "{{ c.id }}".join(_KIMI_CALL[:2]) + "{{ c.function.arguments | tojson }}" + _KIMI_CALL[2],
        around=_KIMI_SECTION,
        think=_THINK,
    ),
    "DeepSeek V3": _deepseek("function|NAME{{ '\\n' }}```json\nARGUMENTS{{ '\\n' }}```", "\n"),
    "DeepSeek V3.1": _deepseek("NAME|ARGUMENTS"),
    "SmolLM3": _template("", opening='{% if tools %}Write <tool_call>{"name": ...{% endif %}'),
    "Phi-4-mini": _template(
        "", think="{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    ).replace(_TOOLS, ""),
    "generic": _template("").replace(_TOOLS, ""),
}


def _declaring(properties):
    """Hermes's calls, with tools whose schemas are printed keyword by keyword."""
    listed = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}"
    loop = f"{{% for k, p in s.properties | items %}}{properties}{{% endfor %}}"
    macro = "{% macro show(s) %}" + loop + "{% endmacro %}"
    tools = macro + listed + "{{ show(t.function.parameters) }}{% endfor %}"
    return TEMPLATES["Hermes"].replace(_TOOLS, tools)


_PROPERTY = "{{ k + ' ' + p.type }} {{ p.description }} {{ p.enum if p.type == 'string' }}"
LOSSY_TEMPLATES = {
    "JSON, if it has properties": TEMPLATES["Hermes"].replace(
        _TOOLS,
        "{% for t in tools or [] %}{{ t.function.description }}"
        "{{ t | tojson if t.function.parameters.properties }}{% endfor %}",
    ),
    "names only": _declaring("{{ k }}"),
    "flat": _declaring(_PROPERTY),
    "nested": _declaring(
        f"{{% if k not in ('type', 'description') %}}{_PROPERTY}{{{{ show(p) }}}}"
        "{% if 'items' in p %}{{ show({'properties': {'item': p['items']}}) }}"
        "{% endif %}{% endif %}"
    ),
}
MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "<|tool_call|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    *("<|return|>", "<|/tool_call|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(*_KIMI_SECTION, *_KIMI_CALL, *DEEPSEEK.values()),
]
