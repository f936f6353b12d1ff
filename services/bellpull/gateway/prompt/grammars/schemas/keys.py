"""Which keys an object may have, and what each kind of key asks of its value."""

from collections.abc import Iterable

from bellpull.gateway.prompt.grammars.schemas import lexer
from bellpull.gateway.prompt.grammars.schemas.cases import Case, Parts
from bellpull.gateway.prompt.grammars.schemas.constraints import NOTHING, Gap
from bellpull.gateway.prompt.grammars.schemas.patterns import FORMATS
from bellpull.gateway.prompt.grammars.schemas.scalars import counts
from bellpull.gateway.text.json_schema import Schema


def _problem_with_keys(patterns: Iterable[str]) -> str:
    """llguidance wants patterns that no key matches two of."""
    return lexer.problem_with({"patternProperties": dict.fromkeys(patterns, True)})


def _as_pattern(string: Schema) -> str:
    """One pattern for a string's schema, or "" if it takes several."""
    if "pattern" not in string:
        return rf"^[\s\S]{{{string.get('minLength', 0)},{string.get('maxLength', '')}}}$"
    # A format comes last, and beside a pattern it may go.
    is_enough = all(more["pattern"] in FORMATS.values() for more in string.get("allOf", ()))
    return string["pattern"] if is_enough and string.keys() <= {"type", "pattern", "allOf"} else ""


def _is_among(key: str, names: list[Schema]) -> bool:
    return any(key in name["enum"] if "enum" in name else lexer.fits(key, name) for name in names)


class Keys:
    def __init__(self, case: Case, names: list[Schema]) -> None:
        """`names` are the strings that `propertyNames` allows, if it forbids any."""
        self.gaps: list[Gap] = []
        self._case = case
        self._counts = counts(case, "Properties")
        by_name = (key for name in names for key in name.get("enum", ()))
        self.listed = {
            key: case.of_property(key) if not names or _is_among(key, names) else (NOTHING,)
            for key in (*case.listed, *case.required, *by_name)
        }
        self.others: Parts = tuple(p.other_properties for p in case.parts if p.other_properties)
        self.by_pattern = {k: self._of_pattern(k) for p in case.parts for k in p.pattern_properties}
        if self.by_pattern and (problem := _problem_with_keys(self.by_pattern)):
            self._lose("patternProperties", f"is not supported ({problem[:100]})")
            # Nor was `additionalProperties` meant for the keys that match.
            self.by_pattern, self.others = {}, ()
        elif names:
            self._name_others([_as_pattern(name) for name in names if "enum" not in name])
        elif not self.others and (self.by_pattern or self._lists_all_that_it_needs()):
            self.others = (NOTHING,)  # or a model would make keys up

    def _lose(self, keyword: str, problem: str) -> None:
        self.gaps.append(Gap(keyword, self._case.parts[0].path, problem))

    def _of_pattern(self, pattern: str) -> Parts:
        each = (p.pattern_properties.get(pattern, p.other_properties) for p in self._case.parts)
        return tuple(filter(None, each))

    def _lists_all_that_it_needs(self) -> bool:
        listed = self._case.listed
        is_described = any(p.properties and p.described_types for p in self._case.parts)
        has_enough = len(listed) >= self._counts.get("minProperties", 0)
        return is_described and has_enough and self._case.required.keys() <= listed.keys()

    def _name_others(self, patterns: list[str]) -> None:
        if patterns and (self.by_pattern or "" in patterns or _problem_with_keys(patterns)):
            self._lose("propertyNames", "asks for more than a list, one pattern or a length")
        else:
            self.by_pattern, self.others = dict.fromkeys(patterns, self.others), (NOTHING,)

    def counts(self, written: Schema) -> Schema:
        """The limits on the number of keys, which llguidance takes only in some objects."""
        limits, is_closed = dict(self._counts), written.get("additionalProperties") is False
        has_only_listed = is_closed and not self.by_pattern
        if has_only_listed and limits.get("maxProperties", 0) >= len(self.listed):
            limits.pop("maxProperties", None)
        if not limits:
            return {}
        shape = {**written, **limits, "additionalProperties": not is_closed}
        for keyword in ("properties", "patternProperties"):
            shape[keyword] = {k: v is not False for k, v in written.get(keyword, {}).items()}
        if problem := lexer.problem_with(shape):
            self._lose(next(iter(limits)), f"cannot be met ({problem[:100]})")
        return {} if problem else limits
