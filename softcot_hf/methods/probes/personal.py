"""Telling, from its key and its values, whether a field holds something that identifies a person."""

import re
from collections.abc import Collection

_CONTACT = re.compile(r"[^\s@]+@[^\s@]+\.\w+|\+\d[\d ().-]{7,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}")  # an email or a phone
_PERSON_KEY = re.compile(  # the last words of a key
    r"\b((address|author|caller|client|customer|e?mail|employee|guest|iban|member|mobile|owner|passenger|passport"
    r"|patient|person|(tele)?phone|recipient|sender|ssn|student|user)s? ?(name|id|number|no)?"
    r"|(account|card|contact|first|last|full|given|family|sur) ?(name|id|number|no))$"
)
_WORD_BREAK = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")
_FULL_NAME_OR_SERIAL = re.compile(r"[A-Z]\w+ [A-Z]\w|\d{3}|@")


def is_contact(text: str) -> bool:
    return bool(_CONTACT.fullmatch(text))


def are_names(values: Collection[str]) -> bool:
    """Whether most of them are full names or serial numbers, of people or of things."""
    return _most([bool(_FULL_NAME_OR_SERIAL.search(value)) for value in values])


def surely_personal(key: str, values: Collection[str]) -> bool:
    """Whether most of them are ways to reach someone, or names and numbers under a key that stands for a person."""
    is_for_a_person = _is_person_key(key) or key.lower() == "name"
    return _most(list(map(is_contact, values))) or (is_for_a_person and are_names(values))


def personal_if_quoted(key: str, values: Collection[str]) -> bool:
    """For values that usually stand in their questions. These are seldom classes, so the key is evidence enough."""
    are_first_names = key.lower() == "name" and _most([value[:1].isupper() for value in values])
    return are_first_names or _is_person_key(key) or surely_personal(key, values)


def _is_person_key(key: str) -> bool:
    return bool(_PERSON_KEY.search(_WORD_BREAK.sub(" ", key).lower()))


def _most(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)
