"""Turns the tokens of one choice into text, or into reasoning, content and tool calls."""

from typing import Literal, NamedTuple

from msgspec import Struct

from bellpull.gateway.output.detokenizer import Detokenizer
from bellpull.gateway.output.markup.base import ExpectedReply, Markup, MarkupParser, ReplyStart
from bellpull.gateway.output.markup.parts import Part, extend
from bellpull.gateway.output.stops import IndentFinder, StopFinder
from bellpull.gateway.text.tokenizer import Tokenizer
from bellpull_schemas.messages import Logprob


class TextRules(NamedTuple):
    """How a reply's text ends, beside its stop strings."""

    keeps_stop: bool = False  # whether the stop is a part of the text
    min_tokens: int = 0  # before which no stop string counts
    least_indent: int = 0  # a later line with fewer blanks before it ends the text
    most_s: float = 0.0  # so long after the first token, a line's end does; 0 for never


NO_RULES = TextRules()


class OutputOptions(NamedTuple):
    tokenizer: Tokenizer
    markup: Markup
    stops: tuple[str, ...]
    expected: ExpectedReply | None  # only a chat has markup
    rules: TextRules = NO_RULES


class ScoredToken(NamedTuple):
    token: int
    logprob: Logprob | None  # None for a prompt's first token
    offset: int  # in the reply's text, or in the prompt's
    in_prompt: bool = False
    is_end: bool = False  # the end-of-text token, which has no text


class Delta(Struct):
    """What is new in one choice since its last delta was taken."""

    index: int
    text: str = ""
    parts: list[Part] = []  # instead of `text`, if there can be markup
    scored: list[ScoredToken] = []
    tokens: list[int] = []
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop: str = ""  # the stop string that ended it

    def chat_parts(self) -> list[Part]:
        return [Part("content", self.text)] if self.text else self.parts


class OutputProcessor:
    def __init__(self, index: int, options: OutputOptions) -> None:
        tokenizer, markup, stops, expected, self._rules = options
        self.delta = Delta(index)
        self.tokens = self.reasoning_tokens = 0
        self.is_stopped = False  # by a stop string, or by markup that ends the turn
        self._tokenizer = tokenizer
        starts_text = expected is not None and expected.begins is ReplyStart.FREELY
        self._text = Detokenizer(starts_text and tokenizer.pads_first_word)
        self._prompt_text = Detokenizer()
        markers = markup.markers(expected) if expected else ()
        self._parser = None
        if expected and markers:
            # A stop such as "</think>" is meant for the markup, which is no part of the answer.
            in_answer = [stop for stop in stops if not any(m in stop for m in markers)]
            stops = tuple(stop for stop in stops if stop not in in_answer)
            self._parser = MarkupParser(markup, expected, in_answer)
        self._stops = StopFinder(stops)
        self._indents = IndentFinder(self._rules.least_indent) if self._rules.least_indent else None
        self._is_cut = False  # by one of the rules
        self._markers = set(tokenizer.whole_tokens(markers).values())

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, Delta(self.delta.index)
        return delta

    def score_prompt(self, token: int, logprob: Logprob | None) -> None:
        self.delta.scored.append(ScoredToken(token, logprob, self._prompt_text.length, True))
        self._prompt_text.add(self._tokenizer.bytes_of(token))

    def add(
        self, token: int, logprob: Logprob | None, is_end: bool, elapsed_s: float = 0.0
    ) -> None:
        """`elapsed_s` is since the first token."""
        self.tokens += 1
        self.delta.tokens.append(token)
        if logprob:
            self.delta.scored.append(ScoredToken(token, logprob, self._text.length, is_end=is_end))
        # A special token has no text, unless the parser must see it.
        rules, parser = self._rules, self._parser
        is_hidden = token in self._tokenizer.special_tokens and token not in self._markers
        if is_hidden or (is_end and not rules.keeps_stop):
            return
        if rules.min_tokens:
            for finder in (self._stops, *([parser.out.stops] if parser else ())):
                finder.is_armed = self.tokens > rules.min_tokens
        text = self._text.add(self._tokenizer.bytes_of(token))
        if self._indents:
            text = self._indents.add(text)
            self._is_cut = self._indents.is_found
        self._is_cut |= 0 < rules.most_s < elapsed_s and "\n" in text
        text = self._stops.add(text)
        if parser:
            extend(self.delta.parts, parser.add(text))
            self.reasoning_tokens += parser.out.is_reasoning
        else:
            self.delta.text += text
        self.is_stopped = bool(self._stops.found or (parser and parser.is_done) or self._is_cut)

    def finish(self, at_end_of_text: bool) -> None:
        delta, parser, is_complete = self.delta, self._parser, at_end_of_text and not self._is_cut
        text = self._stops.add(self._text.add(b"", is_last=True), is_last=True)
        delta.stop = self._stops.found
        if parser is None:
            delta.text += text
        else:
            is_complete = is_complete or parser.is_done
            extend(delta.parts, parser.add(text, is_last=True))
            # A stop in the answer came first, since the parser sees nothing after any other.
            if parser.out.calls and (parser.out.stop or (is_complete and not delta.stop)):
                delta.finish, delta.stop = "tool_calls", ""
                return
            delta.stop = parser.out.stop or delta.stop
        if self._rules.keeps_stop and delta.stop and parser:
            extend(delta.parts, [Part("content", delta.stop)])
        elif self._rules.keeps_stop:
            delta.text += delta.stop
        delta.finish = "stop" if is_complete or delta.stop else "length"
