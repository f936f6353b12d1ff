"""The keywords of a string or a number, in a form that llguidance takes."""

import math
import sys
from collections.abc import Iterator

from bellpull.gateway.prompt.grammars.schemas.cases import Case
from bellpull.gateway.text.json_schema import Schema

# llguidance holds a bound as a double, and then as a 64-bit integer. This is the largest of both.
MAX_BOUND = 2**63 - 1024
# It spells a bound out digit by digit, which fails for Java's Double.MIN_VALUE.
MIN_BOUND = 1e-30
# A count as high as Java's Integer.MAX_VALUE stands for no limit, and no reply gets near it.
MAX_COUNT = 1 << 30

Keyword = tuple[str, Schema]  # its name in the client's schema, and what it has become


def counts(case: Case, noun: str) -> Schema:
    """`noun` is "Length", "Items" or "Properties"."""
    least = max(case.limits(f"min{noun}"), default=0)
    most = min(case.limits(f"max{noun}"), default=MAX_COUNT)
    return ({f"min{noun}": least} if least else {}) | (
        {f"max{noun}": most} if most < MAX_COUNT else {}
    )


def string_keywords(case: Case) -> Iterator[Keyword]:
    yield from ((name, {name: count}) for name, count in counts(case, "Length").items())
    for part in case.parts:
        yield from (("pattern", {"pattern": pattern}) for pattern in part.patterns)
    yield from (("format", {"pattern": part.format}) for part in case.parts if part.format)


def _upper_bound(bound: float, is_exclusive: bool, is_integer: bool) -> tuple[float, bool]:
    """Rounds downwards to what llguidance holds exactly, so that no value can pass the bound."""
    if is_integer:
        bound, is_exclusive = math.ceil(bound) - 1 if is_exclusive else math.floor(bound), False
    if 0 < abs(bound) < MIN_BOUND:
        return (0 if bound > 0 else -MIN_BOUND), False
    if abs(bound := min(bound, MAX_BOUND)) <= sys.float_info.max and float(bound) > bound:
        bound = int(math.nextafter(bound, -math.inf))
    return bound, is_exclusive


def number_keywords(case: Case, is_integer: bool) -> Iterator[Keyword]:
    for name, sign in (("minimum", -1), ("maximum", 1)):
        exclusive = f"exclusive{name.title()}"
        given = [(sign * bound, n == name) for n in (name, exclusive) for bound in case.limits(n)]
        # Every double is within Double.MAX_VALUE, and a bound would forbid exponents.
        if given and min(given)[0] < sys.float_info.max:
            bound, is_inclusive = min(given)
            bound, is_exclusive = _upper_bound(bound, not is_inclusive, is_integer)
            yield name, {exclusive if is_exclusive else name: sign * bound}
    yield from (("multipleOf", {"multipleOf": step}) for step in case.limits("multipleOf"))


def joined(kind: str, keywords: list[Keyword]) -> Schema:
    """A keyword that comes twice goes into `allOf`."""
    schema: Schema = {"type": kind}
    for _, more in keywords:
        if more.keys() & schema.keys():
            schema.setdefault("allOf", []).append(more)
        else:
            schema |= more
    return schema
