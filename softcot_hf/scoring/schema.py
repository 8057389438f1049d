"""The form that some JSON answers share: as a JSON schema to hold replies to, and as an outline to tell a baseline."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

Schema = dict[str, Any]

_MOST_CHOICES = 100  # keys of an object, or values of a text, that are named one by one
_MOST_UNSEEN = 0.1  # the share of a text's values that occur only once, above which others are to be expected
_LONGEST_CHOICE = 60  # characters
_SPECIAL = re.compile(r"[][\\.^$*+?{}|()]")  # in a pattern
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def infer_schema(values: Sequence[Any]) -> Schema:
    """A schema that all the values fit. Texts that keep recurring are its only choices there."""
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(_TYPES.get(type(value), "null"), []).append(value)
    forms = [{"type": name} | _details(name, own) for name, own in by_type.items()]
    return {"anyOf": forms} if forms[1:] else next(iter(forms), {})


def _details(name: str, values: list[Any]) -> Schema:
    if name == "array":
        return {"items": infer_schema([item for value in values for item in value])}
    if name == "string":
        counts = Counter(values)
        recur = sum(count == 1 for count in counts.values()) <= _MOST_UNSEEN * len(values)
        is_closed = recur and len(counts) <= _MOST_CHOICES and max(map(len, counts)) <= _LONGEST_CHOICE
        return {"enum": sorted(counts)} if is_closed else {}
    if name != "object":
        return {}
    keys = list(dict.fromkeys(key for value in values for key in value))
    if len(keys) > _MOST_CHOICES:
        return {"additionalProperties": infer_schema([item for value in values for item in value.values()])}
    order = TopologicalSorter(dict.fromkeys(keys, ()))
    for earlier, later in (pair for value in values for pair in pairwise(value)):
        order.add(later, earlier)
    forms = {key: infer_schema([value[key] for value in values if key in value]) for key in keys}
    try:  # a grammar writes `properties` in their order, and keys that match a pattern in any order
        properties = {key: forms[key] for key in order.static_order()}
    except CycleError:
        patterns = {"^" + _SPECIAL.sub(r"\\\g<0>", key) + "$": form for key, form in forms.items()}
        return {"patternProperties": patterns, "additionalProperties": False}
    required = [key for key in properties if all(key in value for value in values)]
    return {"properties": properties, "required": required, "additionalProperties": False}


def outline(schema: Schema) -> str:
    """An inferred schema in few tokens, such as `{"queue": "billing" | "repair", "order"?: string}`."""
    if "anyOf" in schema:
        return " | ".join(map(outline, schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(map(_quoted, schema["enum"]))
    if "items" in schema:
        return f"[{outline(schema['items'])}, ...]"
    if schema.get("type") != "object":
        return schema.get("type", "any")
    if schema["additionalProperties"] is not False:
        return f"{{any key: {outline(schema['additionalProperties'])}}}"
    unordered = {re.sub(r"\\(.)", r"\1", key[1:-1]): form for key, form in schema.get("patternProperties", {}).items()}
    fields = (
        f"{_quoted(key)}{'?' * (key not in schema.get('required', ()))}: {outline(form)}"
        for key, form in schema.get("properties", unordered).items()
    )
    return f"{{{', '.join(fields)}}}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
