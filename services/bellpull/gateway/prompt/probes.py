"""Tries a chat template out, to learn the model's markup and which conversations it takes."""

import re
from typing import Any

from bellpull.gateway.errors import ApiError
from bellpull.gateway.output.markup.base import Markup, Tool
from bellpull.gateway.output.markup.deepseek import CallsInHistory, DeepSeek, DeepSeekFenced
from bellpull.gateway.output.markup.gemma import Gemma4
from bellpull.gateway.output.markup.harmony import Harmony
from bellpull.gateway.output.markup.json_calls import (
    Generic,
    Granite,
    Hermes,
    Llama3,
    Mistral,
    MistralList,
    Phi,
    SmolLm3,
)
from bellpull.gateway.output.markup.kimi import Kimi
from bellpull.gateway.output.markup.tagged import ThinkingTags
from bellpull.gateway.output.markup.xml_calls import Glm, Xml
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.text.tokenizer import Tokenizer

_TAGGED = (Gemma4, Xml, Glm, Hermes, Kimi, Mistral, MistralList, Llama3)
_THINKING = (
    ThinkingTags("<|channel>", "<channel|>", "thought\n", recurs=True),
    ThinkingTags("[THINK]", "[/THINK]", recurs=True),
    ThinkingTags("<think>", "</think>"),
)
_WRAPPERS = ("<response>", "</response>")  # Granite 3.3
# Phi-4-mini-reasoning writes <think> as plain text, and only its system prompt tells it apart.
_THINKS_UNANNOUNCED = "Your name is Phi, an AI math expert"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_PROBE = "Zq7probe"
_TOOL = Tool("lookup", _PROBE, {"type": "object", "properties": {"key": {"type": "string"}}})
_CALL = {"name": _TOOL.name, "arguments": {"key": "Zq7value"}}
_CALLED: list[dict[str, Any]] = [
    {"role": "user", "content": "a"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * 9, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": "b", "name": _TOOL.name, "tool_call_id": "a" * 9},
]


def _rendered(template: ChatTemplate, messages: list[dict[str, Any]], **variables: Any) -> str:
    try:
        return template.render(messages, variables)
    except ApiError:
        return ""


def tool_as_shown(template: ChatTemplate, tool: Tool) -> str:
    return _rendered(template, _CALLED[:1], tools=[tool.for_template()])


def _thinking_tags(source: str, tokenizer: Tokenizer) -> ThinkingTags | None:
    known = (tags for tags in _THINKING if tags.closer in source or tags.closer in tokenizer.added)
    tags = next(known, _THINKING[-1] if _THINKS_UNANNOUNCED in source else None)
    return tags._replace(wrappers=_WRAPPERS) if tags and _WRAPPERS[0] in source else tags


def _drops_reasoning(template: ChatTemplate, thinking: ThinkingTags | None) -> bool:
    """Whether it knows of reasoning, but not where the API has it."""
    asked, called, result = _CALLED
    text = _rendered(template, [asked, {**called, "reasoning_content": _PROBE}, result])
    return thinking is not None and thinking.closer in template.source and _PROBE not in text


def _deepseek(
    template: ChatTemplate, tokenizer: Tokenizer, thinking: ThinkingTags | None
) -> DeepSeek:
    markup = (DeepSeekFenced if "```json" in template.source else DeepSeek)(thinking)
    markup.is_in_template = _PROBE in tool_as_shown(template, _TOOL)
    # The distilled models have the template, but not the tokens.
    markup.is_trained = markup.openers[0] in tokenizer.added
    _, called, result = _CALLED
    twice = [*_CALLED, {**called, "content": "c"}, result]
    written = markup.write_calls(called["tool_calls"])
    for form in CallsInHistory:  # if none is right, the last is kept
        markup.history = form
        if _rendered(template, markup.fit_history(twice, ())).count(written) == 2:
            break
    return markup


def detect_markup(template: ChatTemplate, tokenizer: Tokenizer) -> Markup:
    thinking = _thinking_tags(template.source, tokenizer)
    text = _rendered(template, _CALLED, tools=[_TOOL.for_template()])
    if re.search(Harmony.signature, text):
        return Harmony()
    if _PROBE in text and "Zq7value" in text:
        for kind in _TAGGED:
            if not re.search(kind.signature, text):
                continue
            if kind is Mistral:
                return Mistral(thinking, writes_reasoning=_drops_reasoning(template, thinking))
            return kind(thinking)
    # These templates leave out the tools, earlier calls, or both.
    if re.search(DeepSeek.signature, template.source):
        return _deepseek(template, tokenizer, thinking)
    for partial in (Granite, SmolLm3):
        if _PROBE in text and re.search(partial.signature, text):
            return partial(thinking)
    if re.search(Phi.signature, _rendered(template, Phi().fit_history(_CALLED[:1], (_TOOL,)))):
        return Phi(thinking)
    return Generic(thinking)


class TemplateCaps:
    """Which conversations a chat template shows in full."""

    def __init__(self, template: ChatTemplate) -> None:
        def shown(content: Any, *roles: str, at: int = 0) -> str:
            messages = [{"role": role, "content": f"Zq7{role}"} for role in roles]
            messages[at]["content"] = content
            # Some templates loop over `tools` even if it is None.
            return _rendered(template, messages) or _rendered(template, messages, tools=[])

        def shows(content: Any, *roles: str) -> bool:
            return _PROBE in shown(content, *roles)

        # Some templates want `content` as a list of parts, and not as a string.
        as_parts = [{"type": "text", "text": _PROBE}]
        self.needs_parts = not shows(_PROBE, "user") and shows(as_parts, "user")
        probe = as_parts if self.needs_parts else _PROBE
        self.takes_system = shows(probe, "system", "user")
        # DeepSeek's move it to the start, so that no earlier turn could be taken from the cache.
        later = shown(probe, "system", "user", "assistant", "system", "user", at=3)
        self.takes_later_system = later.find(_PROBE) > later.find("Zq7assistant")
        # Mistral Nemo's puts the system message in the last turn, and only if that is the user's.
        after_result = _rendered(template, [{"role": "system", "content": probe}, *_CALLED])
        self.drops_system_after_result = "Zq7value" in after_result and _PROBE not in after_result
        self.takes_repeated_roles = shows(probe, "user", "user")
        self._efforts = [
            effort
            for effort in _EFFORTS
            if "reasoning_effort" not in template.source
            or _rendered(template, _CALLED[:1], reasoning_effort=effort)
        ]

    def with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Qwen3.8 refuses "high", for one. It gets the nearest level, and of two the higher."""
        given = variables.get("reasoning_effort")
        if given not in _EFFORTS or given in self._efforts:
            return variables
        is_off = variables.get("enable_thinking") is False
        wanted = 0 if is_off else _EFFORTS.index(given)
        known = [effort for effort in reversed(self._efforts) if is_off or effort != "none"]
        nearest = min(known, key=lambda e: abs(_EFFORTS.index(e) - wanted), default=given)
        return variables | {"reasoning_effort": nearest}
