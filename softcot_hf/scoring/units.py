"""Telling the unit at the end of a mathematical answer from its variables: `5\\text{ cm}` is 5, and `2m` is not 2."""

import re

from .numerals import SCALES

_SYMBOLS = r"[cdkm]m|[km]g|m[lL]|ft|lbs?|oz|hrs?|min|sec|mph|[ap]\.?m\.?"
_UNIT = re.compile(
    r"(?:\\(?:text(?:rm|normal)?|mbox|mathrm) ?\{(?P<text>[^{}\d\\]{1,60})\}"
    rf"|(?:(?<=\d) ?|(?<=\}}) |(?<=\\pi) )(?P<symbol>{_SYMBOLS})"
    r"|(?:(?<=[\d}])|(?<=\\pi)) (?P<words>(?:[A-Za-z]*[aeiou][a-z]*(?<=[a-z]{3})|sq)(?: [a-z]{2,20}){0,3}))"
    r"(?:(?:\^\{?-?[123]\}?)?"
    r"(?: ?(?:/|\\cdot) ?\\(?:text|mathrm)\{[^{}\d\\]{1,20}\}(?:\^\{?-?[123]\}?)?){0,3})\Z"
)
_ONE_LETTER = re.compile(r"(-?[\d.,]+) ([mghsL])(?:\^\{?[23]\}?)?")  # `5 m`, but not `5m` or `x + 5 m`
_SCALE = re.compile(rf"(?i)\b({'|'.join(SCALES)})s?\b")
# These are part of the value.
_NO_UNIT = re.compile(
    r"(?i)\A[ei]\Z|\b(?:or|and|not|more|less|least|most|below|dozens?|half|halves|thirds?|[a-z]+[hnrxf]ths?"
    r"|factorial|pi|sin|cos|tan|log|exp|sqrt|alpha|beta|theta)\b|\A(?:squared|cubed)\Z"
)
_SAYS_A_POWER = re.compile(r"\b(?:square|squared|sq|cubic|cubed)\b")
_IRREGULAR = {"lb": "pound", "oz": "ounce", "foot": "feet"}


def split_unit(expression: str) -> tuple[str, str]:
    """The expression without its unit, and the unit or an empty string. A word such as "million" joins the value."""
    if plain := _ONE_LETTER.fullmatch(expression):
        return plain[1], plain[2]
    match = _UNIT.search(expression)
    if match is None or not (amount := re.sub(r"(?:\\[,;! ]|[~ ])+\Z", "", expression[: match.start()])):
        return expression, ""
    unit = (match["text"] or match["symbol"] or match["words"]).strip()
    if _NO_UNIT.search(unit) or amount.endswith((*"=+-*/,_^", "\\cdot", "\\times")):
        return expression, ""
    if unit in ("percent", "per cent"):
        return amount + "\\%", ""
    if tens := sum(SCALES[word.lower()] for word in _SCALE.findall(unit)):
        amount += f" \\times 10^{{{tens}}}"
    return amount, _SCALE.sub("", unit).strip()


def same_unit(first: str, second: str) -> bool:
    """Whether two units may be one: either is left out, or they are spelled alike, or one abbreviates the other."""
    short, long = sorted(map(_letters, (first, second)), key=len)
    rest = iter(long)
    abbreviates = len(long) > 3 and short[:1] == long[:1] and all(letter in rest for letter in short)
    return not short or short == long or abbreviates


def _letters(unit: str) -> str:
    letters = re.sub(r"\W|(?<=\w\w)s\b", "", _SAYS_A_POWER.sub("", unit.lower()))
    return _IRREGULAR.get(letters, letters)
