"""What DeepSeek and Kimi have in common: tags around each call, and around all of them."""

from abc import abstractmethod
from collections.abc import Sequence

from bellpull.gateway.output.markup.base import MarkupReader, Tool
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading
from bellpull.gateway.output.markup.tagged import Tagged


class Sectioned(Tagged):
    """`openers` has the section's and then a call's, and `closers` a call's and the section's."""

    @abstractmethod
    def read_function(self, reader: MarkupReader) -> Reading[None]:
        """Reads a tool's name and its arguments."""

    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        yield from reader.span()
        if opener == self.openers[0]:
            yield from reader.skip_cut(self.openers[1])
            if not (yield from reader.take(self.openers[1])):
                return
            yield from reader.span()
        yield from self.read_function(reader)

    def take_inner(self, reader: MarkupReader) -> Reading[bool]:
        """Reads the tag in the middle of a call. False if it, or anything after it, is missing."""
        yield from reader.span()
        yield from reader.skip_cut(*self.inner)
        if not (yield from reader.take(*self.inner)):
            return False
        yield from reader.span()
        return bool((yield from reader.peek()))

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        function = lark.any_of(self.call_grammar(lark, tool) for tool in tools)
        call = f"{lark.literal(self.openers[1])} {function} {lark.literal(self.closers[0])}"
        more = f"({lark.literal(self.separator)} {call})*" if is_parallel else ""
        return f"{call} {more} {lark.literal(self.closers[1])}"
