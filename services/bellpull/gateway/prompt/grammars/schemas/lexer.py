"""Asks llguidance what it makes of a small schema, since only it knows which ones it can take."""

import functools
import json

from llguidance import LLMatcher

from bellpull.gateway.text.json_schema import Schema


@functools.lru_cache(1024)
def _problem(text: str) -> str:
    return LLMatcher.validate_grammar(text)


def problem_with(schema: Schema) -> str:
    return _problem(json.dumps({"grammars": [{"json_schema": schema}]}))


def is_contradiction(problem: str) -> bool:
    return problem.startswith("Unsatisfiable")


def fits(value: object, schema: Schema) -> bool:
    return not problem_with({**schema, "const": value})
