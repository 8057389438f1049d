"""The limits on a schema, and the check of a reply against it."""

import json
from http.server import BaseHTTPRequestHandler
from random import Random

import jsonschema
import pytest

from softcot_hf.engine import json_schema
from softcot_hf.engine.json_schema import ReplyValidator, SchemaError, schema_of

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
BACKTRACKS, NEAR_MISS = "^(a+)+$", "a" * 200 + "!"


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def linked(count, link=lambda reference: reference, last=True):
    """A schema whose definitions each lead to the next."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": last}}


def test_the_replaced_keywords_agree_with_jsonschemas_own():
    draw, verdicts = Random(0), []
    for _ in range(300):
        patterns = draw.sample(["^a", "b$", "^[ab]{2}$", "é|\\d", "\\\\", '"'], 3)
        schema = {
            "properties": {"a": {"pattern": patterns[0], "multipleOf": 3}},
            "patternProperties": {patterns[1]: {"type": "string"}},
            "additionalProperties": draw.choice([False, True, {"pattern": patterns[2]}]),
        }
        words = ["".join(draw.choices('aab1é"\\\t\x7f', k=draw.randint(1, 2))) for _ in range(4)]
        value = {word: draw.choice([*words, 6, 7]) for word in words[:2]}
        verdicts.append(jsonschema.Draft202012Validator(schema).is_valid(value))
        assert (ReplyValidator(schema).error_in(json.dumps(value)) is None) == verdicts[-1], (schema, value)
    assert 50 < sum(verdicts) < 250


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"exclusiveMinimum": 0}, "0.1", "0"),
        ({"enum": [9007199254740993]}, "9007199254740993", "9007199254740992"),
        ({"minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        ({"multipleOf": 0.01}, "19.99", "19.995"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"pattern": "^\\p{Lu}$"}, '"É"', '"é"'),
        ({"$schema": DRAFT_7, "items": [{"type": "integer"}], "additionalItems": False}, "[1]", "[1, 2]"),
        ({}, " 1", "NaN"),
        ({"type": "number"}, "6e61", "6e6156384573446834"),
        ({"patternProperties": {"^a": True}}, '[{"a": 1}, {"a": 2}]', '[{"a": 1, "a": 2}]'),
        ({}, "[]", "[" * 100_000),
        ({"pattern": BACKTRACKS}, '"aa"', f'"{NEAR_MISS}"'),
        ({"patternProperties": {BACKTRACKS: True}, "additionalProperties": False}, '{"a":1}', f'{{"{NEAR_MISS}":1}}'),
        ({"$schema": DRAFT_7, "items": {"$ref": "#"}, "pattern": BACKTRACKS}, '["a"]', f'["{NEAR_MISS}"]'),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_a_reply_is_checked_exactly_and_no_pattern_backtracks(schema, valid, invalid):
    validator = ReplyValidator(schema)
    assert validator.error_in(valid) is None and validator.error_in(invalid).startswith("The reply")


def test_a_check_that_would_not_end_is_the_schemas_error(monkeypatch):
    monkeypatch.setattr(json_schema, "MAX_CHECK_SECONDS", 0.02)
    with pytest.raises(SchemaError, match="takes more than"):
        ReplyValidator(linked(60, lambda reference: {"allOf": [reference, reference]})).error_in("1")


def test_a_schema_that_refers_to_itself_without_end_passes_no_reply():
    try:
        error = ReplyValidator({"anyOf": [{"$ref": "#"}, {"type": "integer"}]}).error_in("1")
    except SchemaError as refusal:  # it depends on where the stack runs out
        error = str(refusal)
    assert "cannot" in error


def test_a_remote_reference_is_never_fetched(serve):
    class Schemas(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)

    fetched = []
    with pytest.raises(SchemaError, match="Unresolvable"):
        ReplyValidator({"$ref": f"{serve(Schemas).url}/schema.json"}).error_in("1")
    assert not fetched


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (linked(4000), r"\$refs add up"),
        ({"$defs": {f"d{n}": {"$id": f"{n}/", "$ref": "next"} for n in range(400)}}, r"\$refs add up"),
        ({"properties": dict.fromkeys(map(str, range(40_000)), True)}, "too wide"),
        ({"enum": [dict.fromkeys(map(str, range(40_000)), 1)]}, "too wide"),
        ({"allOf": [{"required": list(map(str, range(5000)))}] * 3}, "too wide"),
        ({"patternProperties": {f"^{n}$": True for n in range(101)}}, "more than 100 patternProperties"),
        ({"allOf": [{"properties": dict.fromkeys(map(str, range(501)), True)}] * 2}, "1,000 properties that are not"),
    ],
)
def test_a_schema_that_could_crash_or_stall_the_grammar_library_is_refused(schema, message):
    with pytest.raises(SchemaError, match=message):
        schema_of(as_format(schema))


def test_a_long_enum_and_many_uses_of_one_definition_are_within_the_limits():
    properties = {str(n): {"$ref": "#/$defs/id"} for n in range(2000)}
    schema = {"properties": properties, "required": list(properties)[1000:], "$defs": {}}
    schema["$defs"]["id"] = {"enum": list(range(50_000))}
    assert schema_of(as_format(schema)) is schema
