"""The messages of /v1/messages, and their blocks of content."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from bellpull.gateway.http.body import Fields, Items
from bellpull.gateway.http.chat_body import Content, Function, tool_call, turn, unknown_part
from bellpull.gateway.output.markup.base import Message
from bellpull.gateway.prompt.conversation import left_out
from bellpull.gateway.prompt.images.sources import ImageSource


def _as_blocks(given: Any) -> Any:
    if isinstance(given, dict):
        return [given]
    return [{"text": given}] if isinstance(given, str) else given


class AnthropicTool(Function):
    type: str = "custom"


class _ChangedTool(Fields):
    """One that is added or removed in mid-conversation, by its name or its definition."""

    name: str = ""
    definition: AnthropicTool | None = None

    @property
    def tool_name(self) -> str:
        return self.definition.name if self.definition else self.name


class _Source(Fields):
    type: str = ""
    data: str = ""
    url: str = ""


class _ContentBlock(Fields):
    type: str = "text"
    text: str = ""
    thinking: str = ""
    source: _Source | str = ""
    title: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default={})
    tool_use_id: str = ""
    tool_name: str = ""
    tool: _ChangedTool = _ChangedTool()
    content: "Blocks" = Field(default=[])
    is_error: bool = False

    def part(self, is_from_tool: bool = False) -> str | ImageSource:
        match self.type, self.source:
            case "text", _:
                return self.text
            case "image", _Source() as source:
                return ImageSource(source.url or f"data:;base64,{source.data}")
            case "document", _Source(type="text") as source:
                return source.data
            case "search_result", str(source):
                return "\n".join([self.title, source, *(block.text for block in self.content)])
            case "tool_reference" | "tool_addition", _:
                return f"You can now call the tool {self.tool_name or self.tool.tool_name}."
            case "tool_removal", _:
                return f"You can no longer call the tool {self.tool.tool_name}."
        if is_from_tool:
            return left_out("A file")
        raise unknown_part(self.type, "messages")

    def result(self) -> Message:
        content: Content = [block.part(is_from_tool=True) for block in self.content]
        flagged: Content = ["Error:", *content] if self.is_error else content
        return turn("tool", flagged, tool_call_id=self.tool_use_id)


Blocks = Annotated[Items[_ContentBlock], BeforeValidator(_as_blocks)]
_ContentBlock.model_rebuild()


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default=[])

    def turns(self) -> list[Message]:
        def of(*kinds: str) -> list[_ContentBlock]:
            return [block for block in self.content if block.type in kinds]

        # These endings also match the blocks of Anthropic's server-side tools, which are dropped.
        apart: tuple[str, ...] = ("thinking", "tool_use", "tool_result")
        if results := [block.result() for block in of("tool_result")]:
            # Claude Code puts a PDF that it has read, or its pages, beside the tool's result.
            apart += (files := ("image", "document"))
            results[-1]["content"] += [block.part(is_from_tool=True) for block in of(*files)]
        content = [block.part() for block in self.content if not block.type.endswith(apart)]
        calls = [tool_call(block.id, block.name, block.input) for block in of("tool_use")]
        reasoning = "\n".join(block.thinking for block in of("thinking"))
        own = turn(self.role, content, tool_calls=calls, reasoning_content=reasoning)
        return [*results, own] if content or not results else results
