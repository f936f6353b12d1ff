"""LaTeX, as models write it, as MathML that the pages' security policy allows."""

import re

from math_core import LatexError, LatexToMathML

# The converter recurses for each brace, and tens of thousands would overflow its stack.
MAX_CHARACTERS = 4000

TAGS = {
    *("math", "mi", "mn", "mo", "mtext", "mspace", "mrow", "mstyle", "mpadded", "mphantom"),
    *("mfrac", "msqrt", "mroot", "menclose", "mtable", "mtr", "mtd"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts"),
}
ATTRIBUTES = {
    *("class", "display", "displaystyle", "scriptlevel", "mathvariant", "notation", "columnspan"),
    *("form", "stretchy", "symmetric", "largeop", "movablelimits", "minsize", "maxsize"),
    *("lspace", "rspace", "width", "height", "depth", "voffset"),
    *("accent", "accentunder", "linethickness"),
}

_CONVERTER = LatexToMathML(
    macros={"substack": r"\begin{subarray}{c}#1\end{subarray}", "mbox": r"\text{#1}"},
    allow_unreliable_rendering=True,
    fancy_error=False,
)
_REWRITES = (
    (r"(?<!\\)%", r"\\%"),  # a model means per cent, and a comment would hide the rest of the line
    (r"\\\\\[\s*-?[\d.]+\s*[a-z]{2}\s*\]", r"\\\\"),  # a line break's extra space would be text
    # Each formula is converted alone, so all would have the number 1.
    (r"(\\(?:begin|end)\{(?:equation|align|gather|multline))\}", r"\1*}"),
    (r"(\\(?:begin|end))\{split\}", r"\1{aligned}"),
    (r"\\tag\*?\{([^{}]*)\}", r"\\qquad\\text{(\1)}"),
    (r"\\label\{[^{}]*\}|\\(?:nonumber|notag|[lL]arge|small)\b", ""),
)
# The policy forbids style attributes. formulas.css has these classes, and other styles are dropped.
_CLASSES = {
    "text-align:left": "left",
    "text-align:right": "right",
    "padding-left:0": "tight-left",
    "padding-right:0": "tight-right",
    "padding-top:0": "tight-rows",
    "padding-left:1em": "wide-left",
    **{f"border-{side}:": f"rule-{side}" for side in ("top", "right", "bottom", "left")},
}
_TEXT = re.compile(r"\\text\w*\{[^{}$]*\}")
_HAS_ROWS = re.compile(r"(?s)\\begin.*\\end|\\substack\{(?:[^{}]|\{[^{}]*\})*\}")
_STYLE = re.compile(r'(<\w+[^<>]*) style="([^"]*)"')


def _style_as_classes(match: re.Match[str]) -> str:
    style = match[2].replace(" ", "")
    names = " ".join(name for declaration, name in _CLASSES.items() if declaration in style)
    return f'{match[1]} class="{names}"'


def to_mathml(latex: str, is_display: bool) -> str | None:
    """None if it is too long or wrong, or has a command that the converter lacks."""
    if len(latex) > MAX_CHARACTERS:
        return None
    for pattern, replacement in _REWRITES:
        latex = re.sub(pattern, replacement, latex)
    latex = _TEXT.sub(lambda text: re.sub(r"(?<!\\)[_&#]", r"\\\g<0>", text[0]), latex)
    if "\\\\" in (outermost := _HAS_ROWS.sub("", latex)):
        rows = "aligned" if "&" in outermost else "gathered"  # elsewhere a line break is ignored
        latex = f"\\begin{{{rows}}}{latex}\\end{{{rows}}}"
    try:
        mathml = _CONVERTER.convert_with_local_state(latex, displaystyle=is_display)
    except LatexError:
        return None
    return _STYLE.sub(_style_as_classes, mathml)
