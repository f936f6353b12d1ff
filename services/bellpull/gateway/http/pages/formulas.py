"""Finds the LaTeX formulas in a model's Markdown, and leaves prices and shell variables alone."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from bellpull.gateway.http.pages.mathml import to_mathml

# None of them holds a backtick, so a formula never reaches into a code span.
_INLINE = re.compile(
    r"""
      \\\( (?P<parentheses> [^`]+? ) \\\)
    | \\\[ (?! [^\W_]+ (?:[ ,.-]+[^\W_]+)* \\\] ) (?P<brackets> [^`]+? ) \\\]  # not an escaped [1]
    | (?<!\$) \$\$ (?! \s [a-z]{2,} \s \$ )  # not a rating, such as $$ to $$$
      (?P<two_dollars> (?: \\. | [^`$\\] )+ ) \$\$ (?!\$)
    | (?<![$A-Za-z0-9]) \$ (?P<dollar> (?: \\. | [^`$\\\n] )+ ) \$
      (?= (?:st|nd|rd|th|s)\b | (?![$A-Za-z0-9]) )  # $n$th, but not $HOME/$USER or $5-$10
    """,
    re.VERBOSE | re.DOTALL,
)
_SURELY_LATEX = re.compile(r"[\\^_]")
# As in "$5 or 10$", or in "$5-$" while the second price is on its way.
_PRICE = re.compile(r"^\d.*\s[^\W\d]{2,}(\s|$)|.[-\u2013\u2014/,:;(~*+]$")
_WORD = re.compile(r"[^\W\d]{3}|^[^\W\d]{2}$")
_OPENER = re.compile(r"(\$\$|\\\[)(?=\s*$|.*[\\^_=])|\\begin\{(\w+\*?)\}")
_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_BREAK = re.compile(r"\s*($|```|~~~)")


def _is_formula(latex: str, before: str) -> bool:
    """Whether single dollars are meant as delimiters. `before` leads up to the first."""
    is_padded = latex[0].isspace()
    if is_padded != latex[-1].isspace() or (is_padded and before.rstrip()[-1:].isdigit()):
        return False
    is_prose = _PRICE.search(latex.strip()) or (is_padded and _WORD.search(latex.strip()))
    return bool(_SURELY_LATEX.search(latex)) or not is_prose


def _inline_rule(state: StateInline, silent: bool) -> bool:
    if not (match := _INLINE.match(state.src, state.pos, state.posMax)):
        return False
    latex = match[str(match.lastgroup)]
    if match["dollar"] and not _is_formula(latex, state.src[: state.pos][-2:]):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content, token.markup = latex, match[0]
        token.block = bool(match["brackets"] or match["two_dollars"])
    state.pos = match.end()
    return True


def _block_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula over several lines, which Markdown would take for lists and headings.

    An unclosed one ends at a blank line, so that later text cannot change a block that is settled.
    """

    def line(at: int) -> str:
        return state.src[state.bMarks[at] + state.tShift[at] : state.eMarks[at]]

    if state.is_code_block(start) or not (opener := _OPENER.match(line(start))):
        return False
    closer = _CLOSERS.get(opener[0]) or f"\\end{{{opener[2]}}}"
    if opener[1] and closer in line(start)[opener.end() :]:
        return False  # the inline rule takes it
    if silent:
        return True
    lines, after = [line(start)[opener.end() :]], start + 1
    while closer not in lines[-1] and after < end:
        if _BREAK.match(line(after)) or state.sCount[after] < state.blkIndent:
            break
        lines.append(line(after))
        after += 1
    latex, closed, rest = "\n".join(lines).partition(closer)
    source = opener[0] + latex + closed
    state.line = after
    state.push("paragraph_open", "p", 1).map = [start, after]
    formula = state.push("formula", "", 0)
    formula.markup = source
    formula.content = "" if not closed else latex if opener[1] else source
    words = state.push("inline", "", 0)
    words.content, words.children = rest.strip(), []
    state.push("paragraph_close", "p", -1)
    return True


def _html(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    """One that is unfinished, or cannot be typeset, is shown as it was written."""
    token = tokens[at]
    if token.content.strip() and (mathml := to_mathml(token.content, token.block)):
        return f'<span class="formula{" display" * token.block}">{mathml}</span>'
    return f'<span class="latex">{escape(token.markup)}</span>'


def add_formulas(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline_rule)
    # Before tables, since a formula may have bars in one line and a minus in the next.
    parser.block.ruler.before("table", "formula", _block_rule, {"alt": ["paragraph", "blockquote"]})
    parser.add_render_rule("formula", _html)
