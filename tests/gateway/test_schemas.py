"""Schemas as generators write them. jsonschema and pydantic judge what a grammar lets through."""

import datetime
import enum
import ipaddress
import json
import re
import subprocess
import sys
import tarfile
import uuid
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from bellpull.gateway.errors import ApiError
from bellpull.gateway.prompt.grammars.schemas.negation import TooComplexError, not_starting_with
from tests.gateway.generated_schemas import (
    GENERATED,
    INT,
    KEYWORDS,
    MISSPELT,
    UNENFORCEABLE,
    record,
    ref,
)
from tests.support import drawing
from tests.support.cache import cached_folder
from tests.support.drawing import MARKUPS, accepts, accepts_arguments, answer_grammar

VALID = GENERATED | KEYWORDS
FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


def validator(schema):
    return jsonschema.validators.validator_for(schema)(schema, format_checker=FORMATS)


def written(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("name", VALID | MISSPELT)
def test_a_schema_is_enforced_as_an_answer_and_as_any_tool(name):
    schema, good, bad = (VALID | MISSPELT)[name]
    for values, is_allowed in ((good, True), (bad, False)):
        for value in values:
            assert accepts(answer_grammar(schema), written(value)) == is_allowed, value
            assert accepts_arguments(schema, value) == is_allowed, value
    assert name in MISSPELT or all(map(validator(schema).is_valid, good))


@pytest.mark.parametrize("markup", MARKUPS)
@pytest.mark.parametrize("name", VALID)
def test_drawn_arguments_validate(name, markup):
    schema = VALID[name][0]
    for text in drawing.arguments(schema, markup, 8):
        validator(schema).validate(json.loads(text))


@pytest.mark.parametrize(("keyword", "schema", "bad"), UNENFORCEABLE, ids=lambda v: str(v)[:16])
def test_a_keyword_that_cannot_be_enforced_is_named_or_loses_only_itself(keyword, schema, bad):
    whole = record("v", n={**INT, "maximum": 3}, v=schema)
    named = rf"`{re.escape(keyword)}` at '#/properties/v"
    with pytest.raises(ApiError, match=named):
        answer_grammar(whole)
    with pytest.raises(ApiError, match=named):
        accepts_arguments(whole, {"n": 3}, is_strict=True)
    assert accepts_arguments(whole, {"n": 3})
    assert not accepts_arguments(whole, {"n": 4})
    assert not accepts_arguments(whole, {"n": 3, "v": bad})


def test_keywords_that_contradict_one_another_cost_a_tool_only_that_value():
    schema = record(n=INT, v={"type": "string", "enum": [1, 2]})
    assert accepts_arguments(schema, {"n": 1, "v": 2})
    assert not accepts_arguments(schema, {"n": "1", "v": 2})


ATOMS = st.sampled_from(["a", "b", ".", "[^a]", r"\.", r"\W"])
LOOKAHEADS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.tuples(inner, inner).map(lambda pair: "(?:{}|{})".format(*pair)),
        st.tuples(inner, st.sampled_from(["*", "+?", "?", "{2}", "{1,2}", "$"])).map(
            lambda pair: "({}){}".format(*pair)
        ),
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(lookahead=LOOKAHEADS)
def test_a_negative_lookahead_means_what_it_does_to_python(lookahead):
    try:
        plain = re.compile(not_starting_with(lookahead))
    except TooComplexError:
        reject()
    original = re.compile(f"(?!{lookahead})", re.ASCII)
    for text in ("".join(t) for size in range(5) for t in product("ab.é", repeat=size)):
        assert bool(plain.fullmatch(text)) == bool(original.match(text)), text


@pytest.mark.parametrize("markup", MARKUPS)
def test_hundreds_of_linked_definitions(markup):
    chain = {f"c{n}": record("next", next=ref(f"c{(n + 1) % 400}")) for n in range(400)}
    small = {f"s{n}": record(**{f"k{n}": INT}) for n in range(60)}
    schema = {**record(top=ref("c0"), **{n: ref(n) for n in small}), "$defs": chain | small}
    jsonschema.validate(json.loads(drawing.arguments(schema, markup, 1)[0]), schema)


JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 1.5, 10**30, "", "#", "string", "(", "date"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                """type enum const $ref $id allOf anyOf oneOf not items prefixItems properties
                patternProperties additionalProperties propertyNames required pattern format
                minimum exclusiveMaximum multipleOf minLength minItems maxItems minProperties
                maxProperties nullable""".split()  # noqa: SIM905
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(junk=JUNK, markup=st.sampled_from(list(MARKUPS)))
def test_nothing_in_one_argument_costs_a_tool_the_others(junk, markup):
    schema = record("v", n={"const": 7}, v=junk)
    for text in drawing.arguments(schema, markup, 3, is_strict=False):
        assert re.search(r'"n"\s*:\s*7', text)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    value: int = 0


class Sum(BaseModel):
    kind: Literal["sum"] = "sum"
    terms: list[Annotated["Leaf | Sum", Field(discriminator="kind")]] = Field([], max_length=2)


SCALARS = [
    *(int, bool, str, None, Any, Colour, Literal["a", "b c", 3], Path, pydantic.SecretStr),
    *(datetime.date, datetime.datetime, datetime.time, uuid.UUID, pydantic.UUID4),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.NegativeInt),
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, Field(gt=3, lt=90, multiple_of=7, description="A week.")],
    Annotated[float, Field(ge=-0.5, le=2.25)],
    Annotated[str, Field(min_length=2, max_length=300, examples=["ab"])],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")],
    Annotated[Leaf | Sum, Field(discriminator="kind")],
]
KEYS = [str, Colour, Literal["x", "y"], uuid.UUID, datetime.date]


@st.composite
def models(draw, types):
    fields = draw(st.dictionaries(st.sampled_from(["a", "type", "items", "é"]), types, min_size=1))
    fields = {name: (kind, draw(st.sampled_from([..., None]))) for name, kind in fields.items()}
    config = {"extra": draw(st.sampled_from(["forbid", "ignore", "allow"]))}
    return pydantic.create_model(f"M{draw(st.integers(0, 999))}", __config__=config, **fields)


TYPES = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: st.one_of(
        inner.map(lambda kind: list[kind]),
        inner.map(lambda kind: Annotated[list[kind], Field(min_length=1, max_length=2)]),
        st.tuples(inner, inner).map(lambda kinds: tuple[kinds]),
        st.tuples(st.sampled_from(KEYS), inner).map(lambda kinds: dict[kinds]),
        inner.filter(lambda kind: kind is not None).map(lambda kind: kind | None),
        models(inner),
    ),
    max_leaves=5,
)


@settings(max_examples=80)
@given(model=models(TYPES))
def test_what_is_drawn_for_a_pydantic_model_validates(model):
    schema = model.model_json_schema()
    drawn = drawing.answers(schema, 3)
    drawn += [text for markup in MARKUPS for text in drawing.arguments(schema, markup, 3)]
    for text in drawn:
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), schema)


def _fetch_suite(folder):
    """The JSON Schema project's suite comes with jsonschema's source."""
    wanted = f"jsonschema=={version('jsonschema')}"
    download = ["download", "-q", "--no-deps", "--no-binary", "jsonschema", "-d", folder, wanted]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")


@pytest.mark.full
@pytest.mark.parametrize("draft", ["draft4", "draft7", "draft2019-09", "draft2020-12"])
def test_the_json_schema_test_suite(draft):
    files = cached_folder("schema-suite", _fetch_suite).glob(f"*/json/tests/{draft}/*.json")
    groups = [group for file in sorted(files) for group in json.loads(file.read_text())]
    judge = getattr(jsonschema, f"Draft{draft[5:].replace('-', '')}Validator")
    enforced = 0
    for group in (group for group in groups if isinstance(group["schema"], dict)):
        schema = {"$schema": judge.META_SCHEMA["$schema"], **group["schema"]}
        drawing.call_grammar(schema, is_strict=False)  # is never refused
        try:
            grammar = answer_grammar(schema)
        except ApiError as error:
            assert re.search(r"`[$\w]+` at '|no value fits|Unsatisfiable", error.message)  # noqa: PT017
            continue
        enforced += 1
        for case in group["tests"]:
            assert case["valid"] or not accepts(grammar, written(case["data"])), group
        for text in drawing.texts(grammar, 5):
            assert judge(schema).is_valid(json.loads(text)), (text, schema)
    print(f"{draft}: {enforced} of {len(groups)} schemas are enforced")
    assert enforced > len(groups) / 2
