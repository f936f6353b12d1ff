"""The patterns that a string must match, for a schema's `format` and its `pattern`."""

import re

from bellpull.gateway.prompt.grammars.schemas import lexer
from bellpull.gateway.prompt.grammars.schemas.negation import TooComplexError, not_starting_with
from bellpull.gateway.text.regexes import branches, pieces, terms

# These are a little narrower than their RFCs, so that parsers take whatever fits: there is no year
# 0, no leap second, and no 29 February outside leap years.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"
_HEX = "[0-9a-fA-F]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_URI = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"


def _groups(least: int, most: int) -> str:
    some = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(0, least - 1)},{most - 1}}}"
    return "" if most == 0 else some if least else f"({some})?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_SHORT_IPV6 = f"{_groups(0, 3)}::{_groups(0, 4)}"  # all of it would make every URI's grammar long
_AUTHORITY = rf"(([\w.~:-]|%{_HEX}{{2}})+@)?([\w.~-]*|\[{_SHORT_IPV6}\])(:\d{{1,5}})?"
_URI = (
    rf"[A-Za-z][A-Za-z0-9+.-]*:(//{_AUTHORITY}(/{_IN_URI}*)*|/?{_IN_URI}+(/{_IN_URI}*)*)"
    rf"(\?({_IN_URI}|[/?])*)?(#({_IN_URI}|[/?])*)?"
)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}\.[A-Za-z]{{2,63}}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},  # pydantic's
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _FORMATS.items()}

# What ECMAScript, Python and Java take, as Rust's `regex` spells it.
_RESPELT = {"[^]": r"[\s\S]", r"\Z": "$", r"\z": "$", r"\A": "^", r"\<": "<", r"\>": ">"}


def _respelt(piece: str) -> str:
    if piece.startswith("[") and piece != "[^]":  # in Rust, classes nest and have operators
        special = re.compile(r"(\\.|\[:\^?\w+:\])|([\[&~])", re.DOTALL)
        return "[" + special.sub(lambda found: found[1] or rf"\{found[2]}", piece[1:])
    return _RESPELT.get(piece, rf"\{piece}" if piece in ("{", "}") else piece)


def _for_lexer(pattern: str) -> str:
    if not lexer.problem_with({"type": "string", "pattern": pattern}):
        return pattern
    return "".join(map(_respelt, pieces(pattern)))


def without_lookaheads(pattern: str) -> list[str]:
    """Patterns that together mean the same, for a lexer that cannot look ahead.

    Only lookaheads at the very start can go: zod's e-mail address has them, and so do rules for
    passwords. Any other stays, for the lexer to refuse.
    """
    found = []
    if pattern.startswith(("^(?=", "^(?!")) and len(branches(pattern)) == 1:
        for group, *times in terms(pattern)[1:]:
            if not group.startswith(("(?=", "(?!")) or times != [1, 1]:
                break
            inner = group[3:-1]
            try:
                found.append(f"^({inner})" if group[2] == "=" else not_starting_with(inner))
            except TooComplexError:
                break
            pattern = "^" + pattern[1 + len(group) :]
    return [_for_lexer(each) for each in (*found, pattern)]
