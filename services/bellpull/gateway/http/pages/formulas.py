"""Finds the LaTeX formulas in a model's Markdown, and leaves prices and shell variables alone."""

import re
from collections.abc import Sequence
from functools import partial
from html import escape
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from bellpull.gateway.http.pages.mathml import MAX_CHARACTERS, to_mathml

# None of them holds a backtick, so a formula never reaches into a code span.
_INLINE = re.compile(
    r"""
      \\\( (?P<parentheses> [^`]+? ) \\\)
    | \\\[ (?! [^\W_]+ (?:[ ,.-]+[^\W_]+)* \\\] ) (?P<brackets> [^`]+? ) \\\]  # not an escaped [1]
    | (?<!\$) \$\$ (?! \s [a-z]{2,} \s \$ )  # not a rating, such as $$ to $$$
      (?P<two_dollars> (?: \\. | [^`$\\] )+ ) \$\$ (?!\$)
    | (?<!\$) \$ (?P<in_a_word> [_^] (?: \{[^{}$`]+\} | [\w+-] ) | [_^]? \\[a-zA-Z]+ ) \$  # H$_2$O
    | (?<![$A-Za-z0-9]) \$ (?P<dollar> (?: \\. | [^`$\\\n] )+ ) \$
      (?= (?:st|nd|rd|th|s)\b | (?![$A-Za-z0-9]) )  # $n$th, but not $HOME/$USER or $5-$10
    """,
    re.VERBOSE | re.DOTALL,
)
_SURELY_LATEX = re.compile(r"[\\^_]")
_UNFINISHED = re.compile(r"^[,.;:]|.[-\u2013\u2014/,:;(~*+]$")
_NUMBER_AND_WORD = re.compile(r"^\d.*\s[^\W\d]{2,}(\s|$)")
_OPERATOR = re.compile(r"\s[-+=<>]\s")
_WORD = re.compile(r"[^\W\d]{3}|^[^\W\d]{2}$")
_CHINESE_OR_JAPANESE = re.compile(r"[\u3000-\u9fff\uff00-\uffef]")
_MERE_WORDS = re.compile(r"[\w\s,.:;-]*[^\W\d]{4}[\w\s,.:;-]*")

_OPENER = re.compile(r"(\$\$|\\\[)(?=\s*$|.*[\\^_=])|\\begin\{(\w+\*?)\}")
_OPENER_AFTER_TEXT = re.compile(r"(?<=\s)(\$\$|\\\[)(?=\s*$)")
_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_HIDDEN_BAR = "\0"  # which the parser has replaced in the text by then


def _is_between_dollars(latex: str, before: str) -> bool:
    """Whether single dollars are meant as delimiters. `before` leads up to the first."""
    is_padded, text = latex[0].isspace(), latex.strip()
    if is_padded != latex[-1].isspace() or (is_padded and before.rstrip()[-1:].isdigit()):
        return False  # $5 and $10; 5 $ or 10 $
    if _SURELY_LATEX.search(text):
        return not text.endswith("/")  # $MY_HOME/$_x
    if _UNFINISHED.search(text) or _CHINESE_OR_JAPANESE.search(text):
        return False  # $5-$, while the second price is on its way
    if _OPERATOR.search(text) and not _WORD.search(text):
        return True  # $1 - xy$
    return not _NUMBER_AND_WORD.search(text) and not (is_padded and _WORD.search(text))  # $5 or 9$


def _latex_in(match: re.Match[str]) -> str | None:
    """None if it only looks like a formula."""
    latex = match[str(match.lastgroup)]
    if match["dollar"]:
        before = match.string[max(0, match.start() - 2) : match.start()]
        return latex if _is_between_dollars(latex, before) else None
    is_display = match["brackets"] or match["two_dollars"]
    is_prose = is_display and not _SURELY_LATEX.search(latex) and _MERE_WORDS.fullmatch(latex)
    return None if is_prose else latex  # \[TODO: fix\]


def _inline_rule(state: StateInline, silent: bool) -> bool:
    match = _INLINE.match(state.src, state.pos, state.posMax)
    if match is None or (latex := _latex_in(match)) is None:
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content, token.markup = latex, match[0]
        token.block = bool(match["brackets"] or match["two_dollars"])
    state.pos = match.end()
    return True


def _with_bars_hidden(line: str) -> str:
    at = 0
    while match := _INLINE.search(line, at):
        latex, (start, at) = _latex_in(match), match.span()
        if latex is None:
            at = start + 1
        elif latex == latex.strip() or "\\" in latex:  # or it may be two cells, as in | $ | $ |
            line = line[:start] + match[0].replace("|", _HIDDEN_BAR) + line[at:]
    return line


def _hide_bars(state: StateCore) -> None:
    """A table would end a cell at the bar in $P(A|B)$, and drop the row's last cell."""
    lines = state.src.split("\n")
    state.src = "\n".join(_with_bars_hidden(line) if "|" in line else line for line in lines)


def _show_bars(state: StateCore) -> None:
    for opener, cell in pairwise(state.tokens):
        # A lone \| was escaped for the table. A pair is a norm.
        if opener.type in ("th_open", "td_open") and cell.content.count(f"\\{_HIDDEN_BAR}") == 1:
            cell.content = cell.content.replace(f"\\{_HIDDEN_BAR}", "|")
    for token in state.tokens:
        texts = (token.content, token.markup, token.info)
        token.content, token.markup, token.info = (t.replace(_HIDDEN_BAR, "|") for t in texts)


def _line(state: StateBlock, at: int) -> str:
    return state.src[state.bMarks[at] + state.tShift[at] : state.eMarks[at]]


def _opener_after_text(state: StateBlock, start: int, end: int) -> re.Match[str] | None:
    line = _line(state, start)
    if not (opener := _OPENER_AFTER_TEXT.search(line)) or line.count("`") % 2:
        return None
    following = _line(state, start + 1) if start + 1 < end else ""
    is_meant = opener[0] != "$$" or (line.count("$$") == 1 and re.search(r"[\\^_=]", following))
    return opener if is_meant else None  # and not a rating


def _until_closer(state: StateBlock, latex: str, at: int, end: int, closer: str) -> tuple[str, int]:
    """Adds the lines from `at` on, and returns the line after the last.

    A blank line ends it unless more is sure to come, so later text cannot change a settled block.
    """
    while closer not in latex and (following := state.skipEmptyLines(at)) < end:
        line = _line(state, following)
        is_open = not latex.strip() or latex.count("\\begin") > latex.count("\\end")
        crosses_blank = (is_open and len(latex) < MAX_CHARACTERS) or line.startswith(closer)
        is_outside = line.startswith(("```", "~~~")) or state.sCount[following] < state.blkIndent
        if is_outside or (following > at and not crosses_blank):
            break
        latex, at = latex + "\n" * (following - at + 1) + line, following + 1
    return latex, at


def _block_rule(after_text: bool, state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula over several lines, which Markdown would take for lists and headings."""
    line = _line(state, start)
    opener = _opener_after_text(state, start, end) if after_text else _OPENER.match(line)
    if state.is_code_block(start) or not opener:
        return False
    closer = _CLOSERS.get(opener[0]) or f"\\end{{{opener[2]}}}"
    if opener[1] and closer in line[opener.end() :]:
        return False  # the inline rule takes it
    if silent:
        return True
    begun = line[opener.end() :] if opener[1] else line  # an environment's ends are part of it
    text, state.line = _until_closer(state, begun, start + 1, end, closer)
    latex, closed, rest = text.partition(closer)

    def add_words(words: str) -> None:
        token = state.push("inline", "", 0)
        token.content, token.children = words.strip(), []

    state.push("paragraph_open", "p", 1).map = [start, state.line]
    add_words(line[: opener.start()])
    formula = state.push("formula", "", 0)
    formula.markup = (opener[1] or "") + latex + closed
    formula.content = "" if not closed else latex if opener[1] else formula.markup
    add_words(rest)
    state.push("paragraph_close", "p", -1)
    return True


def _html(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    """One that is unfinished, or cannot be typeset, is shown as it was written."""
    token = tokens[at]
    if token.content.strip() and (mathml := to_mathml(token.content, token.block)):
        return f'<span class="formula{" display" * token.block}">{mathml}</span>'
    return f'<span class="latex">{escape(token.markup)}</span>'


def add_formulas(parser: MarkdownIt) -> None:
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "show_bars", _show_bars)
    parser.inline.ruler.before("escape", "formula", _inline_rule)
    # Before tables, since a formula may have bars in one line and a minus in the next. One that
    # follows text comes after the blocks that this text may open, such as a list.
    for later_rule, after_text in (("table", False), ("lheading", True)):
        rule, name = partial(_block_rule, after_text), f"formula_before_{later_rule}"
        parser.block.ruler.before(later_rule, name, rule, {"alt": ["paragraph", "blockquote"]})
    parser.add_render_rule("formula", _html)
