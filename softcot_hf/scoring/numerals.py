"""Reading a written number: its value, in the notations of different countries and of LaTeX, and its unit."""

import re
import unicodedata
from decimal import Context, Decimal, Inexact
from fractions import Fraction

import numpy as np

MAX_DIGITS = 200

_RUN = rf"\d{{1,{MAX_DIGITS}}}"
_HEAD = r"(?!0)\d{1,3}"
# Each notation with its decimal mark. The first that fits wins, so 1,200 is 1200 and 1.200 is 1.2.
_NOTATIONS = (
    (rf"{_HEAD}(?:(?:,\d\d){{1,9}},\d{{3}}|(?:,\d{{3}}){{1,60}})(?:\.{_RUN})?", "."),  # 1,200.5 and 1,20,000
    (rf"{_HEAD}(?:[ ']\d{{3}}){{1,60}},{_RUN}", ","),  # 1 200,5
    (rf"{_HEAD}(?:[ ']\d{{3}}){{1,60}}(?:\.{_RUN})?", "."),  # 1 200 and 1'200.5
    (rf"{_HEAD}(?:(?:\.\d{{3}}){{1,60}},{_RUN}|(?:\.\d{{3}}){{2,60}})", ","),  # 1.200,5 and 1.200.000
    (rf"(?<!\d,){_RUN},{_RUN}(?![,.]\d)", ","),  # 2,5 but not the list 2,5,8
    (rf"{_RUN}(?:\.{_RUN})?|\.{_RUN}", "."),
)
_DIGITS = "(?:{})(?!\\d)".format("|".join(pattern for pattern, _ in _NOTATIONS))
SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
SCALES |= {"万": 4, "亿": 8}

NUMBER = re.compile(
    # A hyphen after a word is no minus sign, but Chinese and Japanese put no space before one.
    r"(?P<minus>(?<![^\W\u3040-\u9fff])(?<![)%-])-[$€£₹¥]?)?(?<!\d)(?<!\d\.)(?=\.?\d)"
    r"(?:(?P<whole>\d{1,9}) (?=\d{1,2}/\d{1,3}(?!\d)))?"
    rf"(?P<top>{_DIGITS})"
    rf"(?:/(?P<bottom>{_DIGITS})|[eE](?P<e>[-+]?\d{{1,3}})(?!\w)"
    r"|(?: ?(?P<times>[x×*·]|\\times|\\cdot) ?10)?\^(?P<brace>\{)?(?P<power>-?\d{1,2})(?(brace)\}|(?!\.?\d)))?"
    rf"(?P<scales>(?: ?(?i:{'|'.join(SCALES)})(?![a-z])){{0,2}})"
)

_CHARACTERS = str.maketrans(
    dict.fromkeys("−–—‒‐‑―﹣－", "-")
    | dict.fromkeys("\u00a0\u2007\u2008\u2009\u200a\u202f", " ")
    | {"’": "'", "⁄": "/", "٫": ".", "٬": ",", "．": ".", "％": "%"}
)
_LATEX = {"{,}": ",", "{.}": ".", ",\\!": ",", "\\,": "", "\\!": "", "\\ ": " ", "\\;": " ", "\\$": "$", "\\%": "%"}
_LATEX_FRACTION = re.compile(r"(?:(\d) ?)?\\[dt]?frac ?(?:\{(-?[\d.,]{1,40})\}|(\d))(?:\{([\d.,]{1,40})\}|(\d))")
_FRACTION_SIGN = re.compile(r"(?:(\d) ?)?([¼-¾⅐-⅞])")
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_UNIT_POWER = re.compile(
    r"(?<![a-zA-Z])((?:[cdkm]?m|ft|in|yd|mi|units?|s)\}?)\^(?:\{-?[123]\}|[23])|\b([cdkm]?m)[23]\b"
)
_DEGREES = re.compile(r"\^ ?(?:\{\\circ\}|\\circ)")


def plain_numbers(text: str) -> str:
    """The text with its numbers in the characters that `NUMBER` reads."""

    def after(digit: str | None) -> str:
        return f"{digit} " if digit else ""

    text = _SUPERSCRIPT.sub(lambda m: "^" + unicodedata.normalize("NFKC", m[0]), text)
    text = _FRACTION_SIGN.sub(lambda m: after(m[1]) + unicodedata.normalize("NFKC", m[2]), text).translate(_CHARACTERS)
    for written, plain in _LATEX.items():
        text = text.replace(written, plain)
    text = _UNIT_POWER.sub(r"\1\2", _DEGREES.sub("°", text))
    return _LATEX_FRACTION.sub(lambda m: f"{after(m[1])}{m[2] or m[3]}/{m[4] or m[5]}", text)


def _read_digits(digits: str) -> Fraction:
    mark = next(mark for pattern, mark in _NOTATIONS if re.fullmatch(pattern, digits))
    return Fraction(re.sub(rf"[^\d{mark}]", "", digits).replace(mark, "."))


def value(match: re.Match[str] | None) -> str | None:
    """The one spelling of a `NUMBER`: a decimal if it has a finite one, or else a fraction in lowest terms."""
    if match is None:
        return None
    top, bottom = (_read_digits(match[part] or "1") for part in ("top", "bottom"))
    tens = int(match["e"] or 0) + sum(power * match["scales"].lower().count(word) for word, power in SCALES.items())
    if match["times"]:
        tens += int(match["power"])
    elif match["power"]:
        if not top or len(match["top"]) > 9:
            return None
        top **= int(match["power"])
    if not bottom:
        return None
    number = (int(match["whole"] or 0) + top / bottom) * Fraction(10) ** tens * (-1 if match["minus"] else 1)
    try:
        return f"{Context(prec=2000, traps=[Inexact]).divide(Decimal(number.numerator), number.denominator):f}"
    except Inexact:
        return str(number)


def without_float_noise(number: str) -> str:
    """`0.3` for `0.30000000000000004` or float32's `0.30000001192092896`. Any other `value` is returned as it is.

    A number is taken for noise only if it is exactly how a float prints, and a far shorter decimal lies next to it.
    """
    if (decimals := len(number.partition(".")[2])) < 5:
        return number
    exact, double = Decimal(number), float(number)
    digits = len(exact.as_tuple().digits)
    if digits < 11 or exact not in (Decimal(repr(double)), Decimal(f"{double:.{digits}g}")):
        return number
    if abs(double) < 2**24 and float(np.float32(double)) == double:
        return np.format_float_positional(np.float32(double), trim="-")
    # Subtracting near numbers loses more digits than the last one or two.
    for kept in (15, 12) if max(digits, decimals) >= 16 else ():
        rounded = Context(prec=kept).normalize(exact)
        if len(rounded.as_tuple().digits) <= kept - 4:
            return f"{rounded:f}"
    return number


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
