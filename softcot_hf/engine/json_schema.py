"""The JSON schema of a `response_format`: the limits on its size, and the check of a finished reply against it."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cache, partial
from typing import Any

import attrs
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

# llguidance compiles a schema by recursion. Past these it can overflow the stack, which ends the whole process.
MAX_VALUES, MAX_REFERENCE_DEPTH = 10_000, 1_000
MAX_KEY_PATTERNS = 100  # it compares each with every other
MAX_OPTIONAL_KEYS = 1_000  # a token's mask takes time as their square, and the whole batch waits for it
MAX_CHECK_SECONDS = 2  # of CPU time for one reply. Nested alternatives can take exponential time

_FORMATS = '{"type": "json_object"} or {"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}'
_Errors = Iterator[ValidationError]


class SchemaError(ValueError):
    """A schema cannot be enforced, whatever the question."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"response_format has a schema that cannot be enforced: {cause:.200}.")


def schema_of(response_format: Any) -> Mapping[str, Any] | None:
    """The JSON schema that one of OpenAI's response formats asks for, or None for text."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    named = response_format.get("json_schema") if kind == "json_schema" else None
    if not isinstance(named, Mapping) or not isinstance(named.get("schema"), Mapping):
        raise ValueError(f"response_format must be {_FORMATS}.")
    _check_size(named["schema"])
    return named["schema"]


def _check_size(schema: Mapping[str, Any]) -> None:
    values: list[tuple[Any, Any, int, int]] = [(None, schema, 0, 0)]  # key, value, depth, and the base of its $refs
    depths: dict[tuple[int, str], int] = {}  # of each target's deepest $ref. No path meets a target twice
    for key, value, depth, base in values:
        if isinstance(value, Mapping):
            base = id(value) if isinstance(value.get("$id", value.get("id")), str) else base
            values += [(name, part, depth + 1, base) for name, part in value.items()]
        elif isinstance(value, list | tuple):
            parts = [part for part in value if key != "enum" or isinstance(part, Mapping | list | tuple)]
            values += [(None, part, depth, base) for part in parts]
        elif key == "$ref":
            depths[base, value] = max(depth, depths.get((base, value), 0))
        if len(values) > MAX_VALUES:
            raise SchemaError(f"it is too wide, with more than {MAX_VALUES:,} values apart from those of enums")
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise SchemaError(f"the depths of its different $refs add up to more than {MAX_REFERENCE_DEPTH:,} levels")
    patterns = [value for key, value, *_ in values if key == "patternProperties" and isinstance(value, Mapping)]
    if sum(map(len, patterns)) > MAX_KEY_PATTERNS:
        raise SchemaError(f"it has more than {MAX_KEY_PATTERNS} patternProperties")
    if sum(_optional_keys(value) for _, value, *_ in values) > MAX_OPTIONAL_KEYS:
        raise SchemaError(f"it is too wide, with more than {MAX_OPTIONAL_KEYS:,} properties that are not required")


def _optional_keys(part: Any) -> int:
    if not isinstance(part, Mapping) or not isinstance(part.get("properties"), Mapping):
        return 0
    required = part["required"] if isinstance(part.get("required"), list | tuple) else ()
    return len(part["properties"].keys() - set(map(str, required)))


def with_exact_numbers(part: dict[str, Any]) -> dict[str, Any]:
    """Adapt one object of a schema to llguidance's numbers. This is an `object_hook` for `json.loads`."""
    constants = [part.get("const"), *(part["enum"] if isinstance(part.get("enum"), list) else ())]
    if any(isinstance(value, int) and abs(value) > 2**53 for value in constants):
        raise SchemaError("a const or an enum has an integer beyond 2^53, which the grammar would round")
    # In a narrow range it lets through an exclusive bound that is whole and the nearer to 0. An inclusive one holds.
    low, high = part.get("exclusiveMinimum", part.get("minimum")), part.get("exclusiveMaximum", part.get("maximum"))
    if isinstance(low, int | float) and isinstance(high, int | float) and -(2**53) < low < high <= min(low + 1, 2**53):
        if "exclusiveMinimum" in part and low >= 0 and low == int(low):
            part.setdefault("minimum", low + (high - low) / 1e9)
        if "exclusiveMaximum" in part and high <= 0 and high == int(high):
            part.setdefault("maximum", high - (high - low) / 1e9)
    return part


class ReplyValidator:
    """Checks replies with jsonschema, in bounded time and without fetching anything. One thread at a time uses it."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._deadline, self._matcher = 0.0, cache(_pattern_matcher)
        # All the keywords that would run a pattern through `re`, which backtracks, are replaced.
        keywords = {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": lambda *_: (),  # the grammar refuses it wherever it could matter
            "multipleOf": _multiple_of,
        }
        try:
            draft = validators.validator_for(schema, Draft202012Validator)
            extended = validators.extend(draft, keywords)
            extended.evolve = lambda validator, **changes: self._evolve(validator, changes)
            self._validator = extended(schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER)
        except (AttributeError, TypeError) as cause:
            raise SchemaError("its $schema and its $id must be strings") from cause

    def error_in(self, reply: str) -> str | None:
        """Say how a reply breaks the schema, or return None if it fits."""
        self._deadline = time.thread_time() + MAX_CHECK_SECONDS
        try:
            value = json.loads(reply, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_unique_keys)
            error = next(self._validator.iter_errors(value), None)
        except (SchemaError, KeyboardInterrupt, SystemExit):
            raise
        except (ValueError, RecursionError) as cause:
            return f"The reply cannot be read as JSON that fits the schema: {cause!s:.200}."
        except BaseException as cause:  # endless recursion can end in a panic of its Rust code, which is no Exception
            raise SchemaError(f"jsonschema cannot apply it. Name its draft in $schema ({cause})") from cause
        return error and f"The reply breaks the schema at {error.json_path:.80}: {error.message:.200}."

    def _evolve(self, validator: Any, changes: dict[str, Any]) -> Any:
        """This runs for each subschema. The stock method goes back to the stock keywords where it finds `$schema`."""
        self._check_time()
        return attrs.evolve(validator, **changes)

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise SchemaError(f"checking a reply against it takes more than {MAX_CHECK_SECONDS} seconds")

    def _matches(self, pattern: str, text: str) -> bool:
        self._check_time()
        matcher = self._matcher(pattern).deep_copy()
        written = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # as llguidance spells it
        return matcher.consume_tokens(list(written.encode())) and matcher.is_accepting()

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, patterns: Mapping[str, Any], value: Any, schema: Any) -> _Errors:
        for pattern, subschema in patterns.items() if isinstance(value, dict) else ():
            for key in filter(partial(self._matches, pattern), value):
                yield from validator.descend(value[key], subschema, path=key)

    def _additional_properties(self, validator: Any, subschema: Any, value: Any, schema: Any) -> _Errors:
        named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key not in named and not any(self._matches(pattern, key) for pattern in patterns):
                yield from validator.descend(value[key], subschema, path=key)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number} is not a finite number")
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return value


def _pattern_matcher(pattern: str) -> LLMatcher:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> _Errors:
    """jsonschema divides floats, by which 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")
