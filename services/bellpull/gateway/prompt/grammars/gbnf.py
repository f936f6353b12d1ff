"""From llama.cpp's GBNF to llguidance's Lark syntax.

llguidance's converter does the parsing. Its output is wrong for `([0-9]+)?`, for `\\u00e9` and for
a dot, so the writing is done here.
"""

import contextlib
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as gbnf

_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def _escaped(character: str) -> str:
    """In a form that is valid in both a string and a regex."""
    return f"\\u{ord(character):04x}" if character.isascii() else character


class _Parser(gbnf.GrammarParser):
    def _parse_char(self, pos: gbnf.Position) -> tuple[str, gbnf.Position]:
        second = pos.peek(2)[1:]
        if pos.current() != "\\" or not second:
            found, after = super()._parse_char(pos)
            return _escaped(found) if found < " " or found in "&~" else found, after
        if digits := _HEX_DIGITS.get(second):
            return _escaped(chr(int(pos.peek(2 + digits)[2:], 16))), pos.advance(2 + digits)
        return _escaped(_CONTROLS.get(second, second)), pos.advance(2)


def _uses(node: gbnf.ASTNode) -> set[str]:
    if isinstance(node, gbnf.RuleRefNode):
        return {node.name}
    return set().union(*map(_uses, node.children()))


def _written(node: gbnf.ASTNode, names: dict[str, str]) -> str:
    match node:
        case gbnf.RuleRefNode():
            return names[node.name]
        case gbnf.RegexNode(rx="."):
            return "/(?s:.)/"
        case gbnf.RepetitionNode():
            most = "" if node.max_times is None else node.max_times
            return (
                f"({_written(node.node, names)}){{{node.min_times},{most}}}" if most != 0 else '""'
            )
        case gbnf.SequenceNode():
            return " ".join(_written(inner, names) for inner in node.nodes) or '""'
        case gbnf.AlternativeNode():
            return f"({' | '.join(_written(inner, names) for inner in node.alternatives)})"
    return str(node)


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    sorter = TopologicalSorter(uses)
    found: set[str] = set()
    with contextlib.suppress(CycleError):  # it still gives the rules that no cycle blocks
        sorter.prepare()
    while ready := sorter.get_ready():
        found.update(ready)
        sorter.done(*ready)
    return found


def to_lark(text: str) -> str:
    rules = {name: rule.alternatives.simplify() for name, rule in _Parser().parse(text).items()}
    uses = {name: _uses(node) for name, node in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    # A rule in capitals is one lexeme. That is fast, and exact within itself: the lexer is greedy,
    # so as two lexemes `word "s"` would never end.
    lexemes = _without_recursion(uses)
    names = {name: f"{'R' if name in lexemes else 'r'}{n}" for n, name in enumerate(rules)}
    lines = [f"{names[name]}: {_written(node, names)}" for name, node in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])
