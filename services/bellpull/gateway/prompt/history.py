"""Fits a conversation to a chat template that would refuse it, or leave parts of it out."""

from bellpull.gateway.output.markup.base import Message, Tool
from bellpull.gateway.prompt.detect import Habits

_OPENING: Message = {"role": "user", "content": "Begin."}


def _with_names(messages: list[Message]) -> list[Message]:
    """A result names its call, and some templates want the tool."""
    names, named = {}, []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        name = names.get(message.get("tool_call_id"))
        named.append({"name": name, **message} if name else message)
    return named


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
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


def _merged(messages: list[Message], habits: Habits) -> list[Message]:
    """A system turn that cannot stand where it is keeps its place as the user's words."""
    fitted: list[Message] = []
    for message in messages:
        role, last = message["role"], fitted[-1]["role"] if fitted else None
        is_stray = role == "system" and not (
            habits.takes_later_system if fitted else habits.takes_system
        )
        is_repeat = role == last and role in ("user", "assistant")
        if (is_stray and last in ("system", "user", "tool")) or (
            is_repeat and not habits.takes_repeated_roles and "tool_calls" not in fitted[-1]
        ):
            content = f"{fitted[-1]['content']}\n\n{message['content']}"
            fitted[-1] = {**message, **fitted[-1], "content": content}
        else:
            fitted.append({**message, "role": "user"} if is_stray else message)
    return fitted


def fitted(messages: list[Message], tools: tuple[Tool, ...], habits: Habits) -> list[Message]:
    markup, messages = habits.markup, _with_names(messages)
    if not markup.is_parallel:
        messages = _one_call_a_turn(messages)
    return _merged(markup.fit_history(messages, tools), habits)


def strictly_alternating(messages: list[Message]) -> list[Message]:
    """For a template that has refused them: the user begins, and never follows a tool's result."""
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
