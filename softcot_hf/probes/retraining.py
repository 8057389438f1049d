"""What new rows lack, and what they add, against the fields that a model already has."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from .fields import OPEN, OPEN_VALUE, Field
from .spans import as_json

_Keys = tuple[str, ...]
_Fact = tuple[_Keys, str | None]  # keys, and a value as JSON. None is any value


def lacking(fields: Sequence[Field], answers: Sequence[Any]) -> list[str]:
    """The labels, values and keys that the probes know and that none of the answers has, in words."""
    seen = {fact for answer in answers for fact in _facts(answer, ())}
    seen |= {(keys[:end], None) for keys, _ in seen for end in range(len(keys) + 1)}
    missing = (fact for fact in _known(fields) if fact not in seen and OPEN not in fact[0])
    return [": ".join(filter(None, [".".join(keys), value])) for keys, value in missing]


def adds_values(fields: Sequence[Field], answers: Sequence[Any]) -> bool:
    """Whether an answer has a label, a value or a key that the probes cannot give."""
    known = _known(fields)

    def is_known(keys: _Keys, value: str | None) -> bool:
        around = (own for end in range(len(keys) + 1) for own in (keys[:end], (*keys[:end], OPEN)))
        return (keys, value) in known or any((own, None) in known for own in around)

    return not all(is_known(*fact) for answer in answers for fact in _facts(answer, ()))


def _known(fields: Sequence[Field]) -> dict[_Fact, None]:
    facts: list[_Fact] = []
    for field in fields:
        keys = tuple(key for key in field.path if isinstance(key, str))
        if field.probe == "span" or field.is_personal or OPEN_VALUE in field.values:
            facts.append((keys, None))
        else:
            facts += [fact for value in field.values for fact in _facts(json.loads(value), keys)]
    return dict.fromkeys(facts)


def _facts(value: Any, keys: _Keys) -> Iterator[_Fact]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _facts(inner, (*keys, key))
    elif isinstance(value, list):
        for inner in value:
            yield from _facts(inner, keys)
    else:
        yield keys, as_json(value)
