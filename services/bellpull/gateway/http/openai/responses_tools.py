"""The Responses API's kinds of tool. A model knows only functions, so each is offered as one."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from bellpull.gateway.errors import loggable_bad_request
from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.chat_body import MAX_TOOLS, Function

SEARCH = "tool_search"


class Callee(NamedTuple):
    """What the client calls a function that the model was offered."""

    name: str
    namespace: str = ""
    kind: Literal["function", "custom", "tool_search"] = "function"

    @property
    def function_name(self) -> str:
        # Codex puts its own tools in the namespace "functions".
        is_plain = self.namespace in ("", "functions")
        return self.name if is_plain else f"{self.namespace.rstrip('_')}__{self.name}"


class _InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Function):
    type: str = "function"
    name: str = Field("", max_length=128)  # a namespace's is repeated for each of its tools
    format: _InputFormat = _InputFormat()  # of a custom tool
    tools: Items["ResponsesTool"] = Field([], max_length=MAX_TOOLS)  # of a namespace
    execution: str = "server"  # of a tool search

    def echoed(self) -> dict[str, Any]:
        """As it was sent. In a reply, a function always has its type, parameters and `strict`."""
        always = {"type", "parameters", "strict"} if self.type == "function" else set()
        return self.model_dump(include=always) | self.model_dump(exclude_unset=True)

    def text_parameters(self) -> dict[str, Any]:
        """A custom tool takes one text, which becomes the argument `input`."""
        syntax, definition = self.format.syntax, self.format.definition
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        elif definition:
            text["description"] += f" It follows this {syntax} grammar:\n{definition}"
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def offered(
    tools: Iterable[ResponsesTool], namespace: str = ""
) -> Iterator[tuple[Callee, Function]]:
    """Tools of other types run on OpenAI's servers, and are left out."""
    for tool in tools:
        if tool.type == "namespace":
            about = tool.description
            for callee, function in offered(tool.tools, tool.name):
                function.description = f"{about}\n\n{function.description}".strip()
                about = ""  # once is enough
                yield callee, function
            continue
        if tool.type == "function":
            callee, parameters = Callee(tool.name, namespace), tool.parameters
        elif tool.type == "custom":
            callee, parameters = Callee(tool.name, namespace, "custom"), tool.text_parameters()
        elif tool.type == SEARCH and tool.execution == "client":
            callee, parameters = Callee(SEARCH, kind="tool_search"), tool.parameters
        else:
            continue
        name, about = callee.function_name, tool.description
        yield (
            callee,
            Function(name=name, description=about, parameters=parameters, strict=tool.strict),
        )


def by_function_name(tools: list[ResponsesTool]) -> dict[str, tuple[Callee, Function]]:
    found: dict[str, tuple[Callee, Function]] = {}
    for callee, function in offered(tools):
        if found.get(function.name, [callee])[0] != callee:
            message = "two `tools` have one name, with `__` after a namespace; rename one"
            raise loggable_bad_request(message, "tools")
        found[function.name] = callee, function
    if len(found) > MAX_TOOLS:
        raise loggable_bad_request(f"there are over {MAX_TOOLS} `tools`; offer fewer", "tools")
    if tools and not found:
        message = 'none of the `tools` runs in the client; use the type "function" or "custom"'
        raise loggable_bad_request(message, "tools")
    return found


def custom_input(arguments: str) -> str:
    """The text for a custom tool. A model may have named its one argument otherwise."""
    try:
        given = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    values = [given.get("input"), *given.values()] if isinstance(given, dict) else []
    return next((value for value in values if isinstance(value, str)), arguments)
