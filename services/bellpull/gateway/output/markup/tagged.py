"""What most formats have in common: reasoning first, then prose with tagged calls in it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from bellpull.gateway.output.markup.base import (
    ExpectedReply,
    Markup,
    MarkupReader,
    ReasoningMarks,
    ReplyStart,
    Tool,
)
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.scanner import Reading


class ThinkingTags(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener
    recurs: bool = False  # whether reasoning can start again in mid-answer
    wrappers: tuple[str, ...] = ()  # around the answer


class Tagged(Markup):
    closers: tuple[str, ...] = ()
    inner: tuple[str, ...] = ()  # other markers of a call
    ends: tuple[str, ...] = ()  # of the turn, which a model's files may not list as such
    separator = ""  # between calls
    lead = ""  # in Lark, what may come before the reasoning, or before a call that must be made
    call_ends_reasoning = False  # if not, a call's tag inside reasoning is only text

    def __init__(self, thinking: ThinkingTags | None = None) -> None:
        self.thinking = thinking

    @abstractmethod
    def read_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        """Reads from after the opener. What is left unread is content."""

    @abstractmethod
    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """Of one call, without its opener."""

    def markers(self, expected: ExpectedReply) -> tuple[str, ...]:
        thinking = self.thinking
        found = (thinking.opener, thinking.closer, *thinking.wrappers) if thinking else ()
        if expected.tools:
            found += (*self.openers, *self.closers, *self.inner, *self.ends)
        return found

    def reasoning_marks(self) -> ReasoningMarks | None:
        tags = self.thinking
        return tags and ReasoningMarks(tags.opener + tags.label, tags.closer, tags.recurs)

    def finish_prompt(self, prompt: str, prefill: str) -> tuple[str, ReplyStart]:
        if (thinking := self.thinking) is None:
            return prompt + prefill, ReplyStart.IN_ANSWER if prefill else ReplyStart.FREELY
        is_open = prompt.rstrip().endswith(thinking.opener + thinking.label)
        if prefill.lstrip().startswith(thinking.opener):
            prompt = prompt[: prompt.rindex(thinking.opener)] if is_open else prompt
            is_open = thinking.closer not in prefill
        elif prefill and is_open:
            prompt, is_open = f"{prompt}\n{thinking.closer}\n\n", False
        if is_open:
            return prompt + prefill, ReplyStart.IN_REASONING
        is_closed = prefill or prompt.rstrip().endswith(thinking.closer)
        return prompt + prefill, ReplyStart.IN_ANSWER if is_closed else ReplyStart.FREELY

    def read(self, reader: MarkupReader) -> Reading[None]:
        expected, thinking, out = reader.expected, self.thinking, reader.out
        if thinking and expected.begins is ReplyStart.IN_REASONING:
            yield from self._read_reasoning(reader, thinking)
        elif thinking:
            out.content((yield from reader.span()))
            if (yield from reader.take(thinking.opener)):
                yield from self._read_reasoning(reader, thinking)
        if expected.tools:
            out.content((yield from reader.span()))
            yield from self.read_first_call(reader)
        # Inside an answer with a grammar, what looks like a marker is data.
        markers = () if expected.answer and not out.calls else self.markers(expected)
        if thinking and not thinking.recurs:
            markers = tuple(marker for marker in markers if marker != thinking.opener)
        while (found := (yield from reader.until(markers, out.content))) not in ("", *self.ends):
            out.markup()
            if found in self.openers:
                yield from self._read_whole_call(reader, found)
            elif found in self.closers:
                yield from self._after_call(reader)
            elif thinking and found == thinking.opener:
                yield from self._read_reasoning(reader, thinking)

    def read_first_call(self, reader: MarkupReader) -> Reading[None]:
        if reader.expected.must_call:
            yield from reader.skip_cut(*self.openers)
        if opener := (yield from reader.take(*self.openers)):
            reader.out.markup()
            yield from self._read_whole_call(reader, opener)

    def _read_whole_call(self, reader: MarkupReader, opener: str) -> Reading[None]:
        yield from self.read_call(reader, opener)
        yield from self._after_call(reader)

    def _after_call(self, reader: MarkupReader) -> Reading[None]:
        reader.out.content((yield from reader.span()))
        yield from reader.skip_cut(*self.openers, *self.closers)

    def _read_reasoning(self, reader: MarkupReader, thinking: ThinkingTags) -> Reading[None]:
        if thinking.label:
            yield from reader.take(thinking.label)
        call = self.openers[:1] if self.call_ends_reasoning and reader.tools else ()
        found = yield from reader.until((thinking.closer, *call), reader.out.reasoning)
        reader.out.markup()
        if found in call:
            yield from self._read_whole_call(reader, found)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], is_parallel: bool) -> str:
        """Of a run of calls, without the first opener."""
        call = lark.any_of(self.call_grammar(lark, tool) for tool in tools)
        another = f"({lark.literal(self.separator, self.openers[0])} {call})*"
        return f"{call} {another}" if is_parallel else call

    def turn_grammar(self, lark: Lark, expected: ExpectedReply) -> str:
        """Of all that follows the reasoning."""
        options = [lark.include(expected.answer)] if expected.answer else []
        if expected.tools:
            opener = self.openers[0]
            calls = self.calls_grammar(lark, expected.tools, expected.is_parallel)
            if expected.must_call or expected.answer:
                options.append(f"{self.lead} {lark.literal(opener)} {calls}")
            else:
                times = "*" if expected.is_parallel else "?"
                options.append(f"({lark.text_then(opener)} {calls}){times} {lark.text(opener)}")
        return lark.any_of(options)

    def grammar(self, lark: Lark, expected: ExpectedReply) -> str:
        turn = self.turn_grammar(lark, expected)
        if (thinking := self.thinking) is None or expected.begins is ReplyStart.IN_ANSWER:
            return turn
        reasoning = f"{lark.text_then(thinking.closer)} /\\n{{1,2}}/?"
        if expected.begins is ReplyStart.IN_REASONING:
            return f"{reasoning} {turn}"
        opener = lark.literal(thinking.opener, thinking.label)
        return f"({self.lead} {opener} {reasoning})? {turn}"
