"""Fits a conversation to a chat template that would refuse it, or leave parts of it out."""

from bellpull.gateway.output.markup.base import Markup, Message, Tool
from bellpull.gateway.prompt.probes import TemplateCaps

_OPENING: Message = {"role": "user", "content": "Begin."}


def _with_aliases(messages: list[Message]) -> list[Message]:
    """Some templates want a result's tool by name, and some call reasoning `thinking`."""
    names, aliased = {}, []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        aliases = {
            "name": names.get(message.get("tool_call_id")),
            "thinking": message.get("reasoning_content"),
        }
        aliased.append({key: value for key, value in aliases.items() if value} | message)
    return aliased


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Splits parallel calls into turns, each followed by its result."""
    fitted: list[Message] = []
    waiting: list[Message] = []  # turns with one call each
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            at = ids.index(found) if (found := message.get("tool_call_id")) in ids else 0
            fitted += [waiting.pop(at), message]
            continue
        fitted += waiting
        bare = {"role": "assistant", "content": ""}
        calls = enumerate(message.get("tool_calls", ()))
        waiting = [
            {**(bare if number else message), "tool_calls": [call]} for number, call in calls
        ]
        if not waiting:
            fitted.append(message)
    return fitted + waiting


def _merged(messages: list[Message], caps: TemplateCaps) -> list[Message]:
    """Joins turns that the template cannot take apart. A misplaced system turn is the user's."""
    fitted: list[Message] = []
    ends_in_result = bool(messages) and messages[-1]["role"] == "tool"
    takes_system = caps.takes_system and not (ends_in_result and caps.drops_system_after_result)
    for message in messages:
        role, last = message["role"], fitted[-1]["role"] if fitted else None
        is_stray = role == "system" and not (caps.takes_later_system if fitted else takes_system)
        is_repeat = role == last and role in ("user", "assistant")
        if (is_stray and last in ("system", "user", "tool")) or (
            is_repeat and not caps.takes_repeated_roles and "tool_calls" not in fitted[-1]
        ):
            content = f"{fitted[-1]['content']}\n\n{message['content']}"
            fitted[-1] = {**message, **fitted[-1], "content": content}
        else:
            fitted.append({**message, "role": "user"} if is_stray else message)
    return fitted


def fit_to_template(
    messages: list[Message], tools: tuple[Tool, ...], markup: Markup, caps: TemplateCaps
) -> list[Message]:
    messages = _with_aliases(messages)
    if not markup.is_parallel:
        messages = _one_call_a_turn(messages)
    return _merged(markup.fit_history(messages, tools), caps)


def strictly_alternating(messages: list[Message]) -> list[Message]:
    """For the strictest templates: the user begins, and never follows a tool's result."""
    mended: list[Message] = []
    for message in messages:
        role, last = message["role"], mended[-1] if mended else {"role": "system"}
        if role == "assistant" and not message["content"] and "tool_calls" not in message:
            continue
        if role not in ("system", "user") and all(m["role"] == "system" for m in mended):
            mended.append(_OPENING)
        if (role, last["role"]) in (("user", "user"), ("user", "tool")) or (
            role == last["role"] == "assistant" and "tool_calls" not in last
        ):
            content = f"{last['content']}\n\n{message['content']}"
            mended[-1] = {**message, **last, "content": content}
        else:
            mended.append(message)
    return mended if any(m["role"] == "user" for m in mended) else [*mended, _OPENING]
