"""Takes a regular expression apart, just far enough to find its groups and anchors."""

import re

_PIECE = re.compile(
    r"""\\[pPux]\{[^}]*\} | \\.      # an escape
      | \[\^?(?:\\.|\[:\^?\w+:\]|[^\]\\])*+\]  # a class
      | \(\?<?[=!]                   # the start of a lookaround
      | \{\d+,?\d*\}                 # a count
      | .""",
    re.VERBOSE | re.DOTALL,
)
_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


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


def terms(branch: str) -> list[tuple[str, int, int | None]]:
    """Each character, class or whole group, with the least and the most times that it comes."""
    found: list[tuple[str, int, int | None]] = []
    atom, depth, was_count = "", 0, False
    for piece in pieces(branch):
        count = (
            None
            if depth or not found
            else re.fullmatch(r"\{(\d{1,9})(,?)(\d{0,9})\}", _COUNTS.get(piece, piece))
        )
        if count and not was_count:  # a second one only makes the first lazy
            most = int(count[3]) if count[3] else None if count[2] else int(count[1])
            found[-1] = (found[-1][0], int(count[1]), most)
        elif not count:
            atom += piece
            if (depth := depth + piece.startswith("(") - (piece == ")")) <= 0:
                found.append((atom, 1, 1))
                atom = ""
        was_count = bool(count)
    return found


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a lexeme must match all of it."""

    def padded(branch: str) -> str:
        listed = pieces(branch)
        before = "" if "^" in listed else "(?s:.*)"
        return before + branch + ("" if "$" in listed else "(?s:.*)")

    return "|".join(map(padded, branches(pattern)))
