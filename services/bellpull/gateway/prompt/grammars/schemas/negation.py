"""Turns a negative lookahead into a plain pattern, since llguidance's lexer cannot look ahead.

It takes the textbook's route: an NFA, the complement of its DFA, and elimination of that one's
states. Every step has a bound, which the libraries for this lack.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from bellpull.gateway.text.regexes import branches, terms

MAX_NFA_STATES = 1000
MAX_DFA_STATES = 100
MAX_CHARACTERS = 20_000

_OTHER = "\x80"  # stands for every character outside ASCII
_ALPHABET = frozenset(map(chr, range(129)))
_END = "end"  # what `$` consumes
_START, _ACCEPT = 0, 1


class TooComplexError(Exception):
    pass


def _characters(atom: str) -> frozenset[str]:
    if atom == "$":
        return frozenset([_END])
    if not atom.isascii() or re.search(r"\\[^dDsSwWnrtfv\W]|.\[|&&", atom):
        raise TooComplexError
    try:
        return frozenset(filter(re.compile(atom, re.ASCII).fullmatch, _ALPHABET))
    except re.error:
        raise TooComplexError from None


class _Nfa:
    def __init__(self, pattern: str) -> None:
        self.steps: list[list[tuple[frozenset[str], int]]] = [[], []]
        self._jumps: dict[int, list[int]] = defaultdict(list)  # which consume nothing
        self._jumps[self._group(pattern, _START)].append(_ACCEPT)

    def _state(self, *jumping: int) -> int:
        if len(self.steps) == MAX_NFA_STATES:
            raise TooComplexError
        self.steps.append([])
        for state in jumping:
            self._jumps[state].append(len(self.steps) - 1)
        return len(self.steps) - 1

    def _atom(self, atom: str, start: int) -> int:
        if atom.startswith("("):
            if (inner := atom[1:-1].removeprefix("?:")).startswith("?"):
                raise TooComplexError
            return self._group(inner, start)
        self.steps[start].append((_characters(atom), end := self._state()))
        return end

    def _group(self, pattern: str, start: int) -> int:
        ends = []
        for branch in branches(pattern):
            at = self._state(start)
            for atom, least, most in terms(branch.removeprefix("^")):
                for _ in range(least):
                    at = self._atom(atom, at)
                if most is None:
                    self._jumps[self._atom(atom, loop := self._state(at))].append(loop)
                    at = self._state(loop)
                for _ in range(least, most or 0):
                    at = self._state(at, self._atom(atom, at))
            ends.append(at)
        return self._state(*ends)

    def closure(self, states: Iterable[int]) -> frozenset[int]:
        found, unseen = set(), list(states)
        while unseen:
            if (state := unseen.pop()) not in found:
                found.add(state)
                unseen += self._jumps[state]
        return frozenset(state for state in found if self.steps[state] or state == _ACCEPT)

    def moves(self, states: frozenset[int]) -> Iterator[tuple[frozenset[int], list[str]]]:
        """Each set of states that a symbol leads to, with the symbols that do."""
        steps = [step for state in sorted(states) for step in self.steps[state]]
        by_targets = defaultdict(list)
        for symbol in [*sorted(_ALPHABET), _END]:
            by_targets[tuple(to for symbols, to in steps if symbol in symbols)].append(symbol)
        return ((self.closure(targets), symbols) for targets, symbols in by_targets.items())


def _class_of(symbols: set[str]) -> str:
    listed = sorted(_ALPHABET - symbols if _OTHER in symbols else symbols)
    spelt = "".join(c if c.isalnum() else f"\\x{ord(c):02x}" for c in listed)
    return r"[\s\S]" if not listed else f"[^{spelt}]" if _OTHER in symbols else f"[{spelt}]"


def _complement(nfa: _Nfa) -> list[dict[int, str]]:
    """The DFA of the texts in which the NFA never accepts. An edge to -1 ends the text."""
    states, edges = [nfa.closure([_START])], []
    for state in states:  # which grows meanwhile
        reached: dict[int, set[str]] = defaultdict(set)
        for target, symbols in nfa.moves(state):
            if _ACCEPT in target | state:
                continue
            if _END in symbols:
                reached[-1] = set()
            if characters := set(symbols) - {_END}:
                states += [] if target in states else [target]
                reached[states.index(target)] |= characters
        edges.append({to: _class_of(symbols) if to >= 0 else "" for to, symbols in reached.items()})
        if len(states) > MAX_DFA_STATES:
            raise TooComplexError
    return edges


def not_starting_with(pattern: str) -> str:
    """A pattern for the texts that `^(?!PATTERN)` is found in."""
    edges = _complement(_Nfa(pattern))
    while True:
        gone, onwards = len(edges) - 1, edges.pop()
        loop = f"({onwards.pop(gone)})*" if gone in onwards else ""
        if not edges:
            if -1 not in onwards:  # no text at all
                raise TooComplexError
            return f"^{loop}{onwards[-1]}$"
        for leaving in (leaving for leaving in edges if gone in leaving):
            into = leaving.pop(gone) + loop
            for to, out in onwards.items():
                leaving[to] = f"({leaving[to]}|{into}{out})" if to in leaving else into + out
                if len(leaving[to]) > MAX_CHARACTERS:
                    raise TooComplexError
