"""Turns a client's schema, GBNF or regex into a grammar that llguidance is known to accept.

`problem_with`, `compiled` and `enforceable` block, and must run inside `CHECKER.run`.
"""

import functools
import json
from typing import Any, Literal, NamedTuple

import msgspec
from llguidance import regex_to_lark

from bellpull.gateway.errors import ApiError, bad_request, loggable_bad_request
from bellpull.gateway.text import json_text
from bellpull.gateway.text.json_schema import Grammar, Schema, from_schema
from bellpull.gateway.worker import WorkerPool

MAX_CHARACTERS = {"schema": 256 << 10, "GBNF grammar": 64 << 10, "regex": 64 << 10}

CHECKER = WorkerPool("bellpull.gateway.prompt.grammars.checker", "for their grammars to be checked")

_KEY_SOURCES = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}

GrammarKind = Literal["schema", "GBNF grammar", "regex"]


class GrammarSource(NamedTuple):
    """As a client sent it, in the field `param`."""

    kind: GrammarKind
    source: Any
    param: str


def serialized(*grammars: Grammar) -> str:
    """The first grammar may refer to the others by name."""
    return json.dumps({"grammars": grammars})


def _ask(task: Literal["check", "gbnf", "schema", "strict schema"], text: str) -> tuple[str, str]:
    """Returns the checker's result, and what it found wrong, in one line."""
    if (answer := CHECKER.ask(json.dumps([task, text]).encode())) is None:
        message = "the grammar or schema takes too much time or memory to compile; simplify it"
        raise loggable_bad_request(message, code="invalid_grammar")
    result, problem = json.loads(answer)
    reasons = [line[:200] for line in problem.splitlines() if not line.startswith(" ")]
    return result, " ".join(reasons[:3]) or problem[:200]


def problem_with(*grammars: Grammar) -> str:
    return _ask("check", serialized(*grammars))[1]


def _unusable(kind: GrammarKind, param: str, problem: object) -> ApiError:
    message = f"the {kind} in `{param}` cannot be enforced: {problem}; mend or simplify it"
    return bad_request(message, param, "invalid_grammar")


@functools.lru_cache(64)
def _compiled(kind: GrammarKind, text: str, param: str) -> str:
    """A canonical schema or a Lark grammar. As text, it takes a tenth of the memory to keep."""
    if kind == "schema":
        result, problem = _ask("strict schema", text)
    elif kind == "regex":
        result, problem = f"start: /{regex_to_lark(text, 'dw')}/", ""
    else:
        result, problem = _ask("gbnf", text)
    if not problem and kind != "schema":
        problem = problem_with({"lark_grammar": result})
    if problem:
        raise _unusable(kind, param, problem)
    return result


def compiled(given: GrammarSource) -> Grammar:
    kind, source, param = given
    if kind == "schema" and isinstance(source, str):  # as vLLM's clients send it
        try:
            source = json_text.loads(source)
        except ValueError as error:
            raise _unusable(kind, param, f"it is not valid JSON ({error})") from None
    if not isinstance(source, dict if kind == "schema" else str):
        raise _unusable(kind, param, f"it is not {'an object' if kind == 'schema' else 'a string'}")
    # json.dumps would hold the GIL for long, and take many times the memory.
    size = len(msgspec.json.encode(source) if kind == "schema" else source)
    if size > (limit := MAX_CHARACTERS[kind]):
        raise _unusable(kind, param, f"it has {size} characters, and the limit is {limit}")
    try:
        if kind == "schema":
            return from_schema(json.loads(_compiled(kind, json.dumps(source), param)))
        return {"lark_grammar": _compiled(kind, str(source), param)}
    except RecursionError:
        raise _unusable(kind, param, "it is nested too deeply") from None


def enforceable(parameters: Schema, is_strict: bool, param: str) -> Schema:
    """A tool's schema, or as much of it as a grammar can hold a model to."""
    schema = {**parameters, "type": "object"}
    lists_no_arguments = not parameters or parameters.get("properties") == {}
    if lists_no_arguments and not schema.keys() & _KEY_SOURCES:
        schema["additionalProperties"] = False
    if is_strict:
        return dict(compiled(GrammarSource("schema", schema, param))["json_schema"])
    if len(text := json.dumps(schema)) <= MAX_CHARACTERS["schema"]:
        result, problem = _ask("schema", text)
        if not problem and (found := json.loads(result)):
            return dict(found)
    return {"type": "object"}
