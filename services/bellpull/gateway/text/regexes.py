"""Takes a regular expression apart, just far enough to find its groups and anchors."""

import re

_PIECE = re.compile(
    r"""\\[pPux]\{[^}]*\} | \\.      # an escape
      | \[\^?(?:\\.|[^\]\\])*\]      # a class
      | \(\?<?[=!]                   # the start of a lookaround
      | \{\d+,?\d*\}                 # a count
      | .""",
    re.VERBOSE | re.DOTALL,
)


def pieces(pattern: str) -> list[str]:
    return _PIECE.findall(pattern)


def branches(pattern: str) -> list[str]:
    """Splits it at each `|` that is outside all groups."""
    found: list[list[str]] = [[]]
    depth = 0
    for piece in pieces(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and depth == 0:
            found.append([])
        else:
            found[-1].append(piece)
    return ["".join(branch) for branch in found]


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a lexeme must match all of it."""

    def padded(branch: str) -> str:
        listed = pieces(branch)
        before = "" if "^" in listed else "(?s:.*)"
        return before + branch + ("" if "$" in listed else "(?s:.*)")

    return "|".join(map(padded, branches(pattern)))
