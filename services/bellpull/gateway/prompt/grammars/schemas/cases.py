"""Multiplies a schema's choices out, into cases whose constraints all hold at once."""

import functools
from collections.abc import Iterable, Iterator
from functools import cached_property

from bellpull.gateway.prompt.grammars.schemas import lexer
from bellpull.gateway.prompt.grammars.schemas.constraints import (
    ANY_TYPE,
    NOTHING,
    Choice,
    Constraints,
    Gap,
    Scalar,
)
from bellpull.gateway.text.json_schema import type_of

# How deep in their required properties two branches of a oneOf are compared.
_COMPARED_LEVELS = 3
# Choices side by side multiply. One that would make more cases than this is not enforced.
MAX_PRODUCT = 256

Parts = tuple[Constraints, ...]


class Case:
    """Constraints with no choice left among them."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.types = ANY_TYPE.intersection(*(part.types for part in parts))
        # By (is a boolean, value), since True equals 1 in Python. None if any value may do.
        self.values: dict[tuple[bool, Scalar], Scalar] | None = None
        for listed in (part.values for part in parts if part.values is not None):
            own = {(type(v) is bool, v): v for v in listed if self._takes_type_of(v)}
            earlier = own if self.values is None else self.values
            self.values = {key: value for key, value in earlier.items() if key in own}
        if self.values is not None:
            self.types &= {kind for v in self.values.values() for kind in _types_of(v)}

    def _takes_type_of(self, value: Scalar) -> bool:
        return not self.types.isdisjoint(_types_of(value))

    @cached_property
    def written_types(self) -> frozenset[str]:
        """A schema with `properties` and no `type` allows a number too, but nobody means that."""
        described = {kind for part in self.parts for kind in part.described_types}
        return self.types & described if self.types == ANY_TYPE and described else self.types

    @cached_property
    def listed(self) -> dict[str, None]:
        return dict.fromkeys(key for part in self.parts for key in part.properties)

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for part in self.parts for key in part.required)

    def limits(self, keyword: str) -> list[float]:
        return [part.limits[keyword] for part in self.parts if keyword in part.limits]

    def of_property(self, key: str) -> Parts:
        found: list[Constraints] = []
        for part in self.parts:
            own = [part.properties[key]] if key in part.properties else []
            for pattern, value in part.pattern_properties.items():
                own += [value] if lexer.fits(key, {"pattern": pattern}) else []
            found += own or filter(None, [part.other_properties])
        return tuple(found)


def _types_of(value: Scalar) -> tuple[str, ...]:
    is_whole = type(value) in (int, float) and value % 1 == 0  # type: ignore[operator]
    return ("integer", "number") if is_whole else (type_of(value),)


def with_bases(parts: Iterable[Constraints], seen: set[Constraints]) -> Iterator[Constraints]:
    for part in parts:
        if part not in seen:
            seen.add(part)
            bases = list(with_bases(part.bases, seen))
            yield from [*bases, part] if part.follows_bases else [part, *bases]


class Cases:
    """Of one schema. The same parts always give the same objects, so recursion can be noticed."""

    def __init__(self) -> None:
        self.of = functools.cache(self._of)
        self._requiring = functools.cache(lambda key: Constraints(required=[key]))
        self._forbidding = functools.cache(lambda key: Constraints(properties={key: NOTHING}))
        self._losing = functools.cache(lambda *gap: Constraints(gaps=[Gap(*gap)]))

    def _of(self, parts: Parts, is_exact: bool = True) -> list[Case]:
        """Unless `is_exact`, a oneOf counts as an anyOf."""
        return list(self._adding(parts, (), is_exact))

    def _adding(self, parts: Parts, known: Parts, is_exact: bool) -> Iterator[Case]:
        new = tuple(with_bases(parts, set(known)))
        choices = [(part, choice) for part in new for choice in part.choices]
        return self._choosing(Case(known + new), choices, is_exact)

    def _choosing(
        self,
        case: Case,
        choices: list[tuple[Constraints, Choice]],
        is_exact: bool,
        product: int = 1,
    ) -> Iterator[Case]:
        if not case.types:
            return
        if not choices:
            yield case
            return
        (owner, choice), *later = choices
        groups = [list(self._adding((b,), case.parts, is_exact)) for b in choice.branches]
        count = sum(map(len, groups))
        if min(product, count) > 1 and product * count > MAX_PRODUCT:
            keyword = "oneOf" if choice.is_exclusive else "anyOf"
            lost = self._losing(keyword, owner.path, f"multiplies out to over {MAX_PRODUCT} cases")
            yield from self._choosing(Case((*case.parts, lost)), later, is_exact, product)
            return
        for group in groups:
            for chosen in group:
                if choice.is_exclusive and is_exact:
                    rivals = (rival for other in groups if other is not group for rival in other)
                    chosen = self._excluding(chosen, rivals, owner.path)
                yield from self._choosing(chosen, later, is_exact, product * count)

    def _excluding(self, case: Case, rivals: Iterable[Case], path: str) -> Case:
        """Narrows a branch of a oneOf until no value of it fits another branch."""
        for rival in rivals:
            if self._are_apart(case, rival, _COMPARED_LEVELS):
                continue
            more = self._losing("oneOf", path, "has branches that overlap")
            if case.written_types & rival.types == {"object"}:
                shared = (key for key in case.listed if key in rival.listed)
                # pydantic leaves a discriminator out of `required` if it has a default.
                tags = (key for key in shared if self._differ_in(case, rival, key, 0))
                theirs = (key for key in rival.required if key not in case.required)
                if (tag := next(tags, None)) is not None:
                    more = self._requiring(tag)
                elif (key := next(theirs, None)) is not None:
                    more = self._forbidding(key)
            case = Case(tuple(dict.fromkeys((*case.parts, more))))
        return case

    def _are_apart(self, case: Case, rival: Case, levels: int) -> bool:
        if case.values is not None and rival.values is not None:
            return case.values.keys().isdisjoint(rival.values)
        common = case.written_types & rival.types
        if common != {"object"} or not levels:
            return not common
        keys = case.required | rival.required
        return any(self._differ_in(case, rival, key, levels - 1) for key in keys)

    def _differ_in(self, case: Case, rival: Case, key: str, levels: int) -> bool:
        ours, theirs = (self.of(side.of_property(key), False) for side in (case, rival))
        return all(self._are_apart(one, other, levels) for one in ours for other in theirs)
