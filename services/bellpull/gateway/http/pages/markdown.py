"""A model's Markdown as safe HTML. Run as a program, it is the worker behind POST /pages/render."""

import re
import signal
import time
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import nh3
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from bellpull.gateway.http.pages import mathml
from bellpull.gateway.http.pages.formulas import add_formulas
from bellpull.workers import child

# Of processor time. Some lexers take exponential time on unlucky input.
TEXT_LIMIT_S = 1.0
BATCH_LIMIT_S = 4.0

_BLOCKS = {"p", "blockquote", "pre", "hr", "ul", "ol", "li", *(f"h{n}" for n in range(1, 7))}
_TABLES = {"table", "thead", "tbody", "tr", "th", "td"}
_CLEANER = nh3.Cleaner(
    tags={*_BLOCKS, *_TABLES, *mathml.TAGS, "a", "br", "code", "em", "s", "span", "strong"},
    attributes={
        "a": {"href", "title"},
        "ol": {"start"},
        "pre": {"data-language"},
        **{tag: {"class"} for tag in ("span", "th", "td")},
        **dict.fromkeys(mathml.TAGS, mathml.ATTRIBUTES),
    },
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)
_ESCAPED_BREAK = re.compile(r"(?i)&lt;br ?/?&gt;")
_FORMATTER = HtmlFormatter(nowrap=True, classprefix="t-")


class Rendered(NamedTuple):
    settled: str  # the blocks that no further text can change
    lines: int  # that those blocks took
    rest: str


@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


def _code(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    language = "".join(tokens[at].info.split()[:1])[:32]
    text = tokens[at].content.removesuffix("\n")
    lexer = _lexer(language.lower())
    html = highlight(text, lexer, _FORMATTER).removesuffix("\n") if lexer else escape(text)
    # With an element for each line, a browser lays out only the line that grows.
    lines = '\n</span><span class="line">'.join(html.split("\n"))
    code = f'<code><span class="line">{lines}</span></code>'
    return f'<pre data-language="{escape(language)}">{code}</pre>\n'


def _image_as_link(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: Any) -> str:
    """Loading an image would tell its host what the model put into the address."""
    source = escape(str(tokens[at].attrs["src"]))
    return f'<a href="{source}">Image: {escape(tokens[at].content) or source}</a>'


def _cell(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    """The pages' security policy forbids style attributes."""
    side = str(tokens[at].attrs.get("style", "")).removeprefix("text-align:")
    return f'<{tokens[at].tag} class="{side}">' if side else f"<{tokens[at].tag}>"


def _text(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    """A cell has no other way to break a line than <br>, and models use it freely."""
    html = escape(tokens[at].content, quote=False)
    return _ESCAPED_BREAK.sub("<br>", html) if tokens[at].meta.get("is_in_cell") else html


def _mark_cells(state: StateCore) -> None:
    for opener, inline in pairwise(state.tokens):
        if opener.type in ("th_open", "td_open"):
            for token in inline.children or ():
                token.meta["is_in_cell"] = True


def _parser() -> MarkdownIt:
    parser = MarkdownIt("gfm-like", {"html": False, "breaks": True, "xhtmlOut": False})
    # A link's definition would vanish from the text, and could change a block that is settled.
    parser.disable("reference")
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False})  # or main.py would become a link, as .py is a domain
    add_formulas(parser)
    parser.core.ruler.push("mark_cells", _mark_cells)
    rules = {"fence": _code, "code_block": _code, "image": _image_as_link, "text": _text}
    for name, rule in {**rules, "th_open": _cell, "td_open": _cell}.items():
        parser.add_render_rule(name, rule)
    return parser


_PARSER = _parser()


def _html(tokens: Sequence[Token]) -> str:
    return _CLEANER.clean(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def render(text: str) -> Rendered:
    """A text that is still growing need only be sent again from its line `lines` on."""
    tokens = _PARSER.parse(text)
    whole_lines, cut, lines = text.count("\n"), 0, 0
    for at, token in enumerate(tokens):
        # It takes two lines to know that a block has begun: a table's second one may yet go wrong.
        if token.level == 0 and token.map and token.map[0] + 2 <= whole_lines:
            cut, lines = at, token.map[0]
    return Rendered(_html(tokens[:cut]), lines, _html(tokens[cut:]))


def _give_up(*_: object) -> None:
    raise TimeoutError


def _render_within(text: str, limit_s: float) -> dict[str, Any] | None:
    if limit_s <= 0:
        return None
    try:
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        try:
            return render(text)._asdict()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except Exception:  # a lexer's fault must cost one text its formatting, and no more
        return None


def main() -> None:
    """Answers each request, a JSON list of texts, with the body of the HTTP response."""
    signal.signal(signal.SIGPROF, _give_up)
    for request in child.requests():
        end = time.process_time() + BATCH_LIMIT_S
        rendered = [
            _render_within(text, min(TEXT_LIMIT_S, end - time.process_time()))
            for text in msgspec.json.decode(request)
        ]
        child.answer(msgspec.json.encode({"rendered": rendered}))


if __name__ == "__main__":
    main()
