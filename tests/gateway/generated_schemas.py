"""Schemas in the shapes that generators give them, and one or two for each keyword.

Each is (the schema, values that a model must be free to write, values that it must not write).
Keys are in the schema's order.
"""

INT, STRING, NULL = ({"type": kind} for kind in ("integer", "string", "null"))
INT64 = {**INT, "minimum": -(2**63), "maximum": 2**63 - 1}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
UUID = "123e4567-e89b-42d3-a456-426614174000"


def record(*optional, **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def listing(items, **more):
    return {"type": "array", "items": items, **more}


def mapping(names, values=INT):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def formatted(name):
    return {**STRING, "format": name}


GENERATED = {
    "Go: int64": (record(id=INT64), [{"id": -1234567890123456789}], [{"id": 2**63}, {"id": "1"}]),
    "Go: uint64": (
        record(n={**INT, "minimum": 0, "maximum": 2**64 - 1}),
        [{"n": 2**62 + 1}],
        [{"n": -1}, {"n": 2**64}],
    ),
    "Go: a root reference, with an id": (
        {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "$id": "https://example.com/tools/tree",
            **ref("Tree"),
            "$defs": {"Tree": record("kids", n=INT, kids=listing(ref("Tree"), maxItems=2))},
        },
        [{"n": 1, "kids": [{"n": 2}]}],
        [{"n": 1, "kids": [{}]}],
    ),
    "Java: the limits of its types": (
        record(
            text={**STRING, "minLength": 0, "maxLength": 2**31 - 1},
            mass={"type": "number", "minimum": 5e-324, "maximum": 1.7976931348623157e308},
            tilt={"type": "number", "format": "float", "maximum": 3.4028235e38},
        ),
        [{"text": "a", "mass": 0.5, "tilt": -2}],
        [{"text": "a", "mass": 0, "tilt": 1}],
    ),
    "Java: subclasses": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "definitions": {"Pet": record(name=STRING)},
            "allOf": [{"$ref": "#/definitions/Pet"}, record(lives={**INT, "maximum": 9})],
        },
        [{"name": "a", "lives": 9}],
        [{"name": "a"}, {"name": "a", "lives": 10}],
    ),
    "Java: recursion to the root": (
        record("next", n=INT, next={"$ref": "#", "description": "More.", "type": "object"}),
        [{"n": 1, "next": {"n": 2}}],
        [{"n": 1, "next": {}}],
    ),
    "zod: records": (
        record(a=mapping(STRING), b=mapping({"enum": ["x", "y"]}), c=mapping(formatted("uuid"))),
        [{"a": {"any": 1}, "b": {"y": 2}, "c": {UUID: 3}}],
        [{"a": {}, "b": {"z": 2}, "c": {}}, {"a": {"k": "1"}, "b": {}, "c": {}}],
    ),
    "zod: an e-mail address": (
        record(to={**formatted("email"), "pattern": ZOD_EMAIL}),
        [{"to": "a.b@example.com"}],
        [{"to": ".a@example.com"}, {"to": "a..b@example.com"}, {"to": "a"}],
    ),
    "zod 3: a pointer to a sibling, a tuple, and undefined": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            **record(
                a={"anyOf": [{"not": {}}, record(x=INT)]},
                b={"$ref": "#/properties/a/anyOf/1"},
                c=listing([STRING, INT], minItems=2, additionalItems=False),
            ),
        },
        [{"a": {"x": 1}, "b": {"x": 2}, "c": ["a", 1]}],
        [{"a": {"x": 1}, "b": {}, "c": ["a", 1]}, {"a": {"x": 1}, "b": {"x": 2}, "c": [1, 1]}],
    ),
    "pydantic: formats that are only annotations": (
        record(path=formatted("path"), key={**formatted("password"), "writeOnly": True}),
        [{"path": "a b", "key": ""}],
        [{"path": 1, "key": ""}],
    ),
    "pydantic: a discriminator with a default": (
        {
            **record(
                pet={"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "is"}}
            ),
            "$defs": {
                "Cat": record("is", **{"is": {"const": "cat", "default": "cat"}}),
                "Dog": record("is", **{"is": {"const": "dog", "default": "dog"}}),
            },
        },
        [{"pet": {"is": "dog"}}],
        [{"pet": {}}],
    ),
    "MCP: titled choices, and long limits": (
        record(
            size={**STRING, "oneOf": [{"const": "s", "title": "Small"}, {"const": "l"}]},
            script={**STRING, "minLength": 8, "maxLength": 524288},
            to={**STRING, "allOf": [{"pattern": r"^[^\n\r]*$"}, {"pattern": r"^[\s\S]{0,900}$"}]},
        ),
        [{"size": "l", "script": "a < b </p>", "to": "x"}],
        [{"size": "m", "script": "12345678", "to": ""}, {"size": "s", "script": "1", "to": ""}],
    ),
    "MCP: one of two keys": (
        {**record("a", "b", a=INT, b=INT), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
}

# For the value of one property.
_KEYWORDS = {
    "annotations": (
        {**INT, "deprecated": True, "x-guidance": 1, "contentSchema": {"not": 1}, "title": None},
        [1],
        ["1"],
    ),
    "several types": ({"type": ["integer", "null"], "minimum": 2}, [2, None], [1, 2.5]),
    "const": ({"const": {"a": [1, True]}}, [{"a": [1, True]}], [{"a": [1, 1]}, {"a": [1]}]),
    "enum": ({"enum": [1, "a", None, [2]]}, [1, "a", None, [2]], [True, []]),
    "enum with a limit": ({"enum": ["a", "bcd"], "maxLength": 2}, ["a"], ["bcd"]),
    "exclusive bounds": ({**INT, "exclusiveMinimum": 0, "exclusiveMaximum": 2.5}, [1, 2], [0, 3]),
    "multipleOf": ({"allOf": [{**INT, "multipleOf": 2}, {"multipleOf": 3}]}, [6, 0], [2, 3]),
    "lengths": ({**STRING, "minLength": 2.0, "maxLength": 3}, ["é🦊"], ["a", "abcd"]),
    "an unanchored pattern": ({**STRING, "pattern": "^a|b$|c"}, ["a-", "-b", "-c-"], ["-a", "b-"]),
    "a pattern in JavaScript's spelling": (
        {**STRING, "pattern": r"^{[a[&~]\<}$"},
        ["{[<}", "{&<}"],
        ["{b<}"],
    ),
    "a password": (
        {**STRING, "pattern": r"^(?=.*[A-Z])(?=.*\d)(?!.*[-+])[ -~]{3,6}$"},
        ["aB1"],
        ["ab1", "aBc", "aB1-"],
    ),
    "words that must not come": (
        {**STRING, "pattern": r"^(?!.*(node_modules|root))(?!.*\.(exe|bat)$).+$"},
        ["node_module/a.exe.txt"],
        ["a/node_modules/b", "rroot", "a.bat"],
    ),
    "an example with an id": ({**INT, "examples": [{"id": "https://[host]/"}]}, [1], ["a"]),
    "a key with a colon": (record(**{"dc:title": INT}), [{"dc:title": 1}], [{"dc": 1}]),
    "date": (formatted("date"), ["2000-02-29", "1999-12-31"], ["1900-02-29", "2023-04-31"]),
    "date-time": (formatted("date-time"), ["2024-02-29T23:59:59.5+01:00"], ["2024-02-29"]),
    "duration": (formatted("duration"), ["P1DT2H", "PT5S", "P2W"], ["P", "PT"]),
    "email": (formatted("email"), ["a+b@example.co.uk"], ["a"]),
    "ipv4": (formatted("ipv4"), ["10.0.0.255"], ["10.0.0.256"]),
    "ipv6": (formatted("ipv6"), ["::", "::1", "fe80::a:1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    "uri": (formatted("uri"), ["https://u@example.com:8/a%20b?c=d#e", "urn:a:b"], ["a b", "/a"]),
    "uuid": (formatted("uuid"), [UUID], [UUID[1:]]),
    "prefixItems": (
        {"prefixItems": [INT, STRING], "items": NULL, "minItems": 1, "maxItems": 3},
        [[1], [1, "a", None]],
        [[], [1, 2], [1, "a", None, None]],
    ),
    "patternProperties": (
        {"type": "object", "patternProperties": {"^a": INT, "^b": NULL}},
        [{"ax": 1, "b": None}],
        [{"ax": None}],
    ),
    "the length of keys": (mapping({"maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
    "the number of keys": (
        {"additionalProperties": INT, "minProperties": 1, "maxProperties": 2},
        [{"a": 1}],
        [{}, {"a": 1, "b": 1, "c": 1}],
    ),
    "a forbidden key": (record("a", "b", a=False, b=True), [{"b": [1]}], [{"a": 1}]),
    "anyOf with siblings": (
        {**INT, "minimum": 0, "anyOf": [{"maximum": 1}, {"minimum": 9}]},
        [1, 9],
        [-1, 5],
    ),
    "an anchor": ({"$ref": "#n", "$defs": {"a": {"$anchor": "n", **INT}}}, [1], ["a"]),
    "a reference by id": (
        {"$id": "http://example.com/a/b", "$ref": "c", "$defs": {"a": {"$id": "c", **NULL}}},
        [None],
        [1],
    ),
    "keywords with no effect": (
        listing(INT, uniqueItems=False, minContains=1, propertyNames=False, then=False),
        [[1, 1]],
        [["a"]],
    ),
}
KEYWORDS = {
    name: (record(v=schema), [{"v": v} for v in good], [{"v": v} for v in bad])
    for name, (schema, good, bad) in _KEYWORDS.items()
}

# jsonschema does not take these as they were meant.
MISSPELT = {
    "Go: null for what is unset": (
        {**record(a={**STRING, "enum": None, "items": None}), "required": None},
        [{"a": "x"}, {}],
        [{"a": 1}],
    ),
    "Jackson: draft 3": (
        {
            "id": "urn:jsonschema:Node",
            "properties": {"n": {**INT, "required": True}, "next": {"$ref": "urn:jsonschema:Node"}},
        },
        [{"n": 1, "next": {"n": 2}}],
        [{}, {"n": 1, "next": {}}],
    ),
    "OpenAPI 3.0": (
        record(a={**INT, "minimum": 0, "exclusiveMinimum": True, "nullable": True}),
        [{"a": 1}, {"a": None}],
        [{"a": 0}],
    ),
    "Gemini's and Python's types": (
        {**record(a={"type": "STRING"}, b={"type": "float"}), "type": "dict"},
        [{"a": "x", "b": 1}],
        [{"a": 1, "b": 1}],
    ),
    "pydantic: numbers as keys": (
        record(a=mapping({**INT, "enum": [1, 2]}), b=mapping(INT)),
        [{"a": {"2": 0}, "b": {"-7": 0}}],
        [{"a": {"3": 0}, "b": {}}, {"a": {}, "b": {"x": 0}}],
    ),
    "Go's and Java's classes": (
        record(v={**STRING, "pattern": "^[[:upper:]][a-z&&[^b]]+$"}),
        [{"v": "Acd"}],
        [{"v": "A]"}, {"v": "Ab"}],
    ),
    "PHP's empty object": ({"type": "object", "properties": []}, [{}], [[]]),
}

# The keyword, a schema with it, and a value that the rest of that schema forbids.
UNENFORCEABLE = [
    ("pattern", {**STRING, "maxLength": 2, "pattern": r"a(?=b)"}, "abc"),
    ("pattern", {**STRING, "maxLength": 2, "pattern": r"(a)\1"}, "aaa"),
    ("pattern", {**STRING, "maxLength": 2, "pattern": "(a"}, "abc"),
    ("pattern", {**STRING, "maxLength": 2, "pattern": r"^(?!.*a.{20})"}, "abc"),
    (
        "anyOf",
        {**INT, "allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(12)]},
        "a",
    ),
    ("uniqueItems", listing(INT, uniqueItems=True), ["a"]),
    ("contains", listing(INT, contains={"const": 1}), ["a"]),
    ("multipleOf", {"type": "number", "minimum": 0, "multipleOf": 0.07}, -7),
    ("minimum", {**INT, "minimum": "1", "maximum": 5}, 6),
    ("type", {"type": "colour", "enum": ["red"]}, "blue"),
    ("enum", {**INT, "enum": [2**53 + 1]}, "a"),
    ("not", {**INT, "not": {"const": 1}}, "a"),
    ("then", {**INT, "if": {"minimum": 1}, "then": {"maximum": 2}}, "a"),
    ("oneOf", {"oneOf": [{**INT, "minimum": 1}, {**INT, "maximum": 5}]}, "a"),
    ("$ref", {**INT, "$ref": "https://example.com/elsewhere.json"}, "a"),
    ("$ref", {**INT, "$ref": "#/$defs/absent"}, "a"),
    ("dependentRequired", {**record(a=INT), "dependentRequired": {"a": ["b"]}}, {}),
    ("patternProperties", {**record(a=INT), "patternProperties": {"x": INT, "y": INT}}, {}),
    ("propertyNames", mapping({"pattern": "^a", "maxLength": 3}), {"a": "a"}),
    ("minProperties", {**record("a", "b", "c", a=INT, b=INT, c=INT), "minProperties": 2}, 1),
]
