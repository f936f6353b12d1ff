"""Draws random texts from the gateway's grammars, a byte at a time, with no model."""

import json
from itertools import pairwise

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from bellpull.gateway.output.markup.base import ExpectedReply, MarkupParser, Tool
from bellpull.gateway.output.markup.gemma import Gemma4
from bellpull.gateway.output.markup.json_calls import Hermes
from bellpull.gateway.output.markup.lark import Lark
from bellpull.gateway.output.markup.parts import extend
from bellpull.gateway.output.markup.xml_calls import Xml
from bellpull.gateway.prompt.grammars.compile import (
    GrammarSource,
    compiled,
    enforceable,
    serialized,
)

# The three ways to write arguments: JSON, raw strings between tags, and Gemma's own.
MARKUPS = {"JSON": Hermes(), "XML": Xml(), "Gemma": Gemma4()}
BYTES = LLTokenizer("byte")
MAX_BYTES = 3000

_WEIGHTS = np.ones(BYTES.vocab_size)
_WEIGHTS[128:] = 0.02
_WEIGHTS[[*b'"]}<\n', BYTES.eos_token]] = 12  # or few values would ever end
_WEIGHTS[[*b","]] = 8
_WEIGHTS[[*b"eE"]] = 0.1  # an exponent soon passes what a double holds
# What ends a raw string is too long to come by chance.
_ENDINGS = (b"\n</parameter>\n", b'<|"|>')


def accepts(grammar, text):
    matcher, data = LLMatcher(BYTES, grammar, log_level=0), list(text.encode())
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def texts(grammar, count, seed=0):
    """Those of `count` draws that end in time."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        matcher, data = LLMatcher(BYTES, grammar, log_level=0), []
        while len(data) < MAX_BYTES:
            weights = _WEIGHTS * (np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0)
            assert not matcher.is_error(), matcher.get_error()
            more = [
                int(np.searchsorted(weights.cumsum(), random.random() * weights.sum(), "right"))
            ]
            if more == [BYTES.eos_token]:
                yield bytes(data).decode()
                break
            for ending in (e for e in _ENDINGS if e[0] == more[0]):
                more = (
                    list(ending) if matcher.validate_tokens(list(ending)) == len(ending) else more
                )
            assert matcher.consume_tokens(more)
            data += more


def answer_grammar(schema):
    return serialized(compiled(GrammarSource("schema", schema, "response_format")))


def answers(schema, count=20):
    found = list(texts(answer_grammar(schema), count))
    assert found
    return found


def call_grammar(schema, is_strict, markup="JSON"):
    tool = Tool("f", "", enforceable(schema, is_strict, "tools"))
    expected, lark = ExpectedReply((tool,), must_call=True, is_parallel=False), Lark({})
    return serialized(*lark.finish(MARKUPS[markup].grammar(lark, expected))), expected


def accepts_arguments(schema, arguments, is_strict=False):
    call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    return accepts(call_grammar(schema, is_strict)[0], f"<tool_call>\n{call}\n</tool_call>")


def arguments(schema, markup, count=20, is_strict=True):
    """As JSON, the way that a client gets them."""
    grammar, expected = call_grammar(schema, is_strict, markup)
    found = []
    for text in texts(grammar, count):
        parts = []
        extend(parts, MarkupParser(MARKUPS[markup], expected).add(text, is_last=True))
        found += [after.text for before, after in pairwise(parts) if before.kind == "call"]
    assert found
    return found
