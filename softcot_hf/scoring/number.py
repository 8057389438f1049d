"""The kind `number`, with the notations of different countries and of LaTeX."""

import re
import unicodedata
from collections import deque
from collections.abc import Sequence
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from itertools import chain
from math import gcd

import numpy as np
from text_to_num import alpha2digit

from .hedges import BOUND
from .scorer import Mark, Row, gold_answers, holds_in_any_order
from .statements import END_OF_SENTENCE, NO_ANSWER, WINDOW, Statement, StatementScorer, last, statements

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

# Only after a currency are K, M and B sure to be scales, and not kelvins, moles or bytes.
_SHORT_SCALE = re.compile(r"([$€£₹¥]\d[\d.,]{0,20}|\d(?=k|bn))([kKmMB]|bn|mn)(?![\w$]| ?[-+/^=])")

_BEFORE = re.compile(r"[\s$€£₹¥(~≈+]{0,6}(?:Rs\.? ?|USD ?|[A-Za-z] ?= ?\$?)?")
_MINUS_WORD = re.compile(r"\b(?i:minus|negative) (?=\d)")
_END_OF_CLAUSE = re.compile(r"\n|[.,] |\s\((?=[^()]{0,99}=)")
_ARITHMETIC = re.compile(r"(?:[\d\s.,$%(){}+\-*/x×÷·^=]|\\times|\\cdot|\\div){0,200}= {0,3}\$?")
# What stands between two numbers of a list or a range: the first one's unit, and a separator.
_BETWEEN_GUESSES = re.compile(
    r"[%}$*]{0,3}(?: (?!or\b|and\b|to\b)(?P<unit>[a-z]{2,20}))?"
    r"(?:,? {1,3}(?P<word>or|to|and|and/or) {1,3}|[,;?] {1,3}|;| [/&|] | {1,3}|(?P<line>\n)(?:[-*•] )?)[$*]{0,3}"
)
_AFTER_GUESS = re.compile(r"[%}$*)]{0,3}(?: (?!or\b|and\b)(?P<unit>[a-z]{1,20})|[,;.? ]{0,3}(?:\n|\Z)|[,;.?]? )")
# What shows that a number is only a piece of something else: 7\sqrt{2}, 2\pi, 3:45, 2^x, 2M, 5 or more.
_GOES_ON = re.compile(
    r" ?(?:\\?(?:sqrt|pi(?![a-z])|pm(?= ?\d))|\\[dt]?frac|\\(?:ln|log|sin|cos|tan)|[√∛π^±])|:\d\d|[kKMB]\b"
    r"|(?: [a-z]+)? or (?:more|less|fewer|higher|lower|greater|above|below)\b(?! [a-z]+ly)|\+[.}]?\s*\Z"
)
# The > of an arrow, a tag or a calculator note is no bound.
_IS_BOUND = re.compile(
    rf"(?:(?<!ther) than|\A(?i:{BOUND})"
    r"|(?:(?<!<)<|(?<![-=>])(?<!<\w)(?<!\w\w)>)=?|[≤≥]|\\[lg](?:eq?|t))[ $€£₹¥*}]{0,4}\Z"
)
_COMES_AFTER = re.compile(r"(?:(?:sqrt(?:\[\d\])?|[√∛^]|\\frac|\\pi ?/|π ?/) ?[{(]?-?|\}\{)\Z")
_OPERATION = re.compile(r" ?(?:[-+*/×÷:]|\\times|\\cdot) ?(?:\$?\d|\\?(?:sqrt|pi)|[√π])|[.,]\d")
# Number words that count nothing, or are only the start of the number: "one of them", "two thirds", "two and a half".
_NOT_A_COUNT = re.compile(r"-|st\b|nd\b|rd\b|th\b| (?:of|half|halves|quarters?|and a|\d+(?:st|nd|rd|th)s?)\b")

_RESULT = re.compile(r"\bto\b")  # "It rose from 10 to 12"
_RESTATES = ("decimal", "significant", "dozen")
_BARE_ENDING = " %.$€£₹¥"
_UNIT = re.compile(r"[ %$€£₹¥°]*\(?(?!(?:[ap]\.?m|st|nd|rd|th)\b)(?:[a-zµ]|[CF]\b)(?:[a-z /.]){0,30}\)?")
# Beside the number in a gold answer, these change its value or make it a bound.
_CHANGES_BEFORE = re.compile(
    r"(?i)[-<>≤≥±√^\\] ?\Z|\b(?:than|least|most|over|under|above|below|not|up to|sqrt|root of|half of)\W*\Z"
)
_CHANGES_AFTER = re.compile(
    r"(?:[kKMB]|bn|mn|[ixyz])\b|[-+!]\W*\Z| ?[+*×^√π]| or | and a | (?i:mio|mrd|milli[oa][nr]\w*|squared|cubed)\b"
)

_TERM = re.compile(r"(\d+(?:,\d{3})*(?:\.\d+)?)|\\[a-z]+|[a-z]|[-+/^!|=<>]")
_NO_TERM = re.compile(r"\\(?:left|right|displaystyle|text\w*|math\w+|mbox|cdot|times)(?![a-z])|\b(?:and|or)\b")
_ASKS_FOR_A_FORM = re.compile(
    r"(?i)\b(?:as|to|in|into) (?:\w+ ){0,2}(?:fraction|decimal|percent(?:age)?|mixed number|notation|form)\b(?! place)"
)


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


def _value(match: re.Match[str] | None) -> str | None:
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
    """`0.3` for `0.30000000000000004` or float32's `0.30000001192092896`. Any other number is returned as it is.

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


def _opening_number(text: str) -> re.Match[str] | None:
    before = _BEFORE.match(text)
    return NUMBER.match(text[before.end() if before else 0 :])


def _rest(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + WINDOW]


def _is_bound(match: re.Match[str]) -> bool:
    return bool(_IS_BOUND.search(match.string[max(0, match.start() - 20) : match.start()]))


def _whole_value(match: re.Match[str] | None) -> str | None:
    """The number's value, unless it is a bound or a piece of an expression."""
    if match is None or _is_bound(match) or _GOES_ON.match(_rest(match)):
        return None
    before = match.string[max(0, match.start() - 12) : match.start()]
    ends_a_time = re.search(r"\d:\Z", before) and len(match[0]) <= 2
    return None if ends_a_time or _COMES_AFTER.search(before) else _value(match)


def _are_guesses(first: re.Match[str] | None, second: re.Match[str] | None) -> bool:
    """Whether two numbers are items of a list, as in "12, 13". Those of "12, 3 more than Ann has" are not."""
    if not first or not second or _value(first) == _value(second):
        return False
    between = _BETWEEN_GUESSES.fullmatch(first.string, first.end(), second.start())
    after = _AFTER_GUESS.match(_rest(second))
    if not between or not after or _OPERATION.match(_rest(second)) or _rest(second).startswith(" ="):
        return False
    if _rest(first).startswith("%") != _rest(second).startswith("%") or after["unit"] in _RESTATES:
        return False
    if between["line"] and re.match(r"\. ", _rest(second)):  # a numbered step
        return False
    units = {between["unit"], after["unit"]}
    return len(units) == 1 or (None in units and between["word"] in ("or", "to"))


def _in_digits(text: str, least: int = 0) -> str:
    """The text with its English number words as digits. A lone word for a number below `least` stays."""
    text = re.sub(r"\b(?i:a) (?=hundred|thousand|million)", "one ", text)
    return alpha2digit(text.encode(errors="replace").decode(), "en", least)


def _with_scales(text: str) -> str:
    """`$2.4 million` for `$2.4M`."""
    words = {"k": "thousand", "m": "million", "b": "billion"}
    return _SHORT_SCALE.sub(lambda match: f"{match[1]} {words[match[2][0].lower()]}", text)


def _terms(text: str) -> list[str]:
    """The numbers, letters and operators of a text, each in one spelling. Products and brackets are left out."""
    text = re.sub(r"\\[dt]?frac|\\div|÷", "/", _NO_TERM.sub(" ", plain_numbers(text).casefold()))
    terms = _TERM.finditer(re.sub(r"√|\\?sqrt", r"\\sqrt ", text).replace("π", "\\pi "))
    return [str(float(term[1].replace(",", ""))) if term[1] else term[0] for term in terms]


def _is_worked_out(written: str) -> bool:
    """Whether an expression is one number with nothing left to do, unlike `3+4`, `2^5` and `12/18`."""
    match = _opening_number(plain_numbers(written.strip()))
    if not match or _rest(match).strip(_BARE_ENDING) or (match["power"] and not match["times"]):
        return False
    top, bottom = match["top"], match["bottom"]
    return not bottom or ((top + bottom).isdigit() and gcd(int(top), int(bottom)) == 1 and bottom != "1")


def is_copy(answer: str, reply: str, golds: Sequence[str], question: str) -> bool:
    """Whether an answer that has the right value only repeats, in any order, what the question asks to work out.

    A gold answer's own terms are no copy. Nor is a plain number, unless the question asks for it in another form.
    """
    if not all("=" in own for own in (answer, *golds)):  # then "x = 5" means 5
        answer, *golds = (own.rpartition("=")[2] for own in (answer, *golds))
    asked, right = _terms(question), [sorted(_terms(gold)) for gold in golds]
    spellings = (own[0] for own in reversed([*NUMBER.finditer(plain_numbers(reply))]) if _value(own) == answer)
    return all(
        holds_in_any_order(asked, terms := _terms(written))
        and sorted(terms) not in right
        and (not _is_worked_out(written) or _ASKS_FOR_A_FORM.search(question))
        for written in chain([next(spellings, answer)], spellings)
    )


class NumberScorer(StatementScorer):
    """Numbers that have the same value are equal, however they are written."""

    name = "number"
    advice = "Write one number, such as -1200.5 or 3/4, or choose the kind text or math."

    def find(self, text: str) -> str | None:
        return super().find(_with_scales(text))

    def stated(self, statement: Statement) -> str | None:
        text = plain_numbers(statement.opening)
        in_words = not _opening_number(text)
        if in_words:
            text = _in_digits(text)
        text = _MINUS_WORD.sub("-", text, count=1) if _MINUS_WORD.match(text) else text
        if arithmetic := _ARITHMETIC.match(_END_OF_CLAUSE.split(text, maxsplit=1)[0]):  # "7 + 5 = 12" states 12
            text = text[arithmetic.end() :]
        if not (match := _opening_number(text)):
            return self._in_sentence(statement)
        rest = _rest(match)
        if in_words and _NOT_A_COUNT.match(rest):
            return None
        if _OPERATION.match(rest) or _GOES_ON.match(rest):
            worked_out = re.match(r"[^\n=≈]{0,80}(?:=|≈|\\approx)([^\n]*)", END_OF_SENTENCE.split(rest)[0])
            return (worked_out and _whole_value(_opening_number(worked_out[1].rpartition("=")[2]))) or NO_ANSWER
        following = NUMBER.search(match.string, match.end())
        if _are_guesses(match, following) and not self.same(_value(following) or "", match[0]):
            return NO_ANSWER
        return _value(match)

    def _in_sentence(self, statement: Statement) -> str | None:
        """The number in a statement that does not open with one: "Final answer: There are 190 seats." """
        if not (statement.final or statement.enclosed):
            return None
        sentence = END_OF_SENTENCE.split(plain_numbers(statement.opening), maxsplit=1)[0]
        found = list(NUMBER.finditer(sentence.rpartition("=")[2]))
        numbers = [_whole_value(match) for match in found if not _is_bound(match)]
        if None in numbers or (found and not numbers):
            return NO_ANSWER
        return numbers[0] if len(numbers) == 1 else None

    def unstated(self, text: str) -> str | None:
        *_, earlier, match = None, None, *deque(NUMBER.finditer(plain_numbers(text)), maxlen=2)
        if earlier and _are_guesses(earlier, match) and not _RESULT.search(_rest(earlier)):
            return None
        ending = END_OF_SENTENCE.split(text.rstrip()[-WINDOW:])[-1]
        if not re.search(r"\d", ending):
            # Small number words are mostly no answer: "no one knows", or "18 dollars. That pays for the two of them".
            least = 20 if match else 2 if " " in ending.strip() else 0
            in_words = last(NUMBER.finditer(_in_digits(ending, least)))
            if in_words and not _NOT_A_COUNT.match(_rest(in_words)):
                match = in_words
        return _whole_value(match)

    def normalise(self, answer: str) -> str | None:
        match = _opening_number(plain_numbers(answer.strip()))
        return _value(match) if match and not match.string[match.end() :].strip(_BARE_ENDING) else None

    def read_gold(self, gold: str) -> str | None:
        if number := self.normalise(gold):
            return number
        if stated := statements(gold):  # a whole worked solution
            return self.stated(stated[0]) or None
        text = plain_numbers(gold.strip())
        if not re.search(r"\d", text):
            return self.normalise(_MINUS_WORD.sub("-", _in_digits(text)))
        text = _MINUS_WORD.sub("-", text)
        if not (match := NUMBER.search(text)):
            return None
        before, after = text[: match.start()], text[match.end() :]
        if re.search(r"\d", before + after) or _CHANGES_BEFORE.search(before[-20:]) or _CHANGES_AFTER.match(after):
            return None
        return _whole_value(match)

    def same(self, answer: str, gold: str) -> bool:
        found, expected = self.normalise(answer), self.read_gold(gold)
        if found is None or expected is None:
            return False
        if ("/" in found) != ("/" in expected) and "." in found + expected:  # 1/3 has no exact decimal
            return abs(Fraction(found) - Fraction(expected)) <= abs(Fraction(expected)) / 10_000
        return without_float_noise(found) == without_float_noise(expected)

    def score_reply(self, reply: str, row: Row) -> Mark:
        # Where the question counts in millions, the gold answer 4 is also "4 million".
        reply, question = _with_scales(reply), _with_scales(row.get("question") or "")
        scales = [word for word in SCALES if word in question.lower() and word in reply.lower()]
        scaled = [f"{self.read_gold(row['answer'])} {word}" for word in scales]
        mark = super().score_reply(reply, row | {"aliases": [*(row.get("aliases") or ()), *scaled]})
        copied = mark.correct and is_copy(mark.answer or "", reply, gold_answers(row), question)
        return Mark(mark.answer, 0.0, True) if copied else mark

    def answer_keys(self, answers: Sequence[str]) -> list[str]:
        return [without_float_noise(number) if (number := self.normalise(answer)) else answer for answer in answers]

    def fits(self, answers: Sequence[str]) -> bool:
        def has_unit(answer: str) -> bool:
            match = _opening_number(plain_numbers(answer))
            # A letter that touches the number may be algebra or a name: 2a, 3d.
            if not match or re.fullmatch(r"[a-z]", _rest(match)):
                return False
            return bool((not _rest(match).strip("°") or _UNIT.fullmatch(_rest(match))) and self.read_gold(answer))

        # "9 apples" is a number, unless only the unit tells it from another answer: "1 day" and "1 week".
        with_units = {answer for answer in set(answers) if not self.normalise(answer)}
        if not all(map(has_unit, with_units)):
            return False
        return len(with_units) * 4 > len(answers) or len(set(map(self.read_gold, with_units))) == len(with_units)
