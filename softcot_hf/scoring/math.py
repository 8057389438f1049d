"""The kind `math`: LaTeX expressions, compared by math-verify."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

from . import math_process
from .number import SCALES, NumberScorer, is_copy, without_float_noise
from .scorer import Mark, Row, gold_answers
from .statements import WINDOW, Statement, StatementScorer, first_group, last, statements

MAX_LENGTH = 1000  # characters of an expression that is given to math-verify
_MOST_CANDIDATES = 4  # of the earlier answers that share a key, a vote compares an answer with so many

_DELIMITED = re.compile(
    r"\$\$([^$]{1,1000}+)\$\$|(?<!\\)\$(?! ?[\d.,]+ [a-z]{2})((?:[^$\n\\]|\\.){1,1000}+)\$"
    r"|\\\(((?:[^\\]|\\[^()]){1,1000}+)\\\)|\\\[((?:[^\\]|\\[^\[\]]){1,1000}+)\\\]"
)
_COMMAND = re.compile(r"\\(?:text\w{0,2}|mbox|mathrm|begin|end)\{[^{}]{0,99}\}|\\[a-zA-Z]+")
_WORD = re.compile(
    r"(?<![\w^\\])(?!(?:sqrt|sin|cos|tan|log|ln|exp|pi|and|or)\b)(?:[A-Za-z]{3,}|is|[Ss]o|[Ii]t|[Ww]e|as|of|if|to)\b"
)
_END_OF_SENTENCE = re.compile(r"\n|\.(?: |\Z)|,? (?:because|since|which|as|so|when)\b")
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[,;! ]|(?<!\d)\s+|\s+(?!\d)")
_TEXT = re.compile(r"\\(?:text\w{0,2}|mbox|mathrm)\{([^{}]*)\}")
_DECIMAL = re.compile(r"-?[0-9]{1,200}(?:\.[0-9]{1,200})?")
_IN_BASE = re.compile(r"(\w+)_\{?(\d+)\}?")
# A time, a ratio of three terms or a date. math-verify would divide, and take 4:30 for 2:15 and 1:2:3 for 1:3:2.
_NO_QUOTIENT = re.compile(r"(?<![\d.])(?:\d+(?::\d+){2,}|[012]?\d:[0-5]\d|\d\d?/\d\d?/\d{4}|\d{4}-\d\d-\d\d)(?!\d)")
_FRACTION = re.compile(r"\A\\frac\{(\d+)\}\{(\d+)\}\Z|\A(\d+)/(\d+)\Z")
_E_NOTATION = re.compile(r"(\d\.\d+|(?<![\d.])1)e([-+]?\d+)")  # but 2e-1 may be Euler's number
_GROUP_SPACE = re.compile(r"(?<=\d)(?<!_\d)(?: |\\,)(?=\d{3}(?![\d/]))")  # math-verify would add 1 200 up to 201
_ANGLE = re.compile(r"(\\(?:sin|cos|tan)) ?(\()?(\d+)\^(?:\\circ|\{\\circ\})(?(2)\))")
_NOTATION = re.compile(r"\\(?:[a-zA-Z]{2,}|[$%{])|[\w)]\^[\w{(-]|[√π]|sqrt\(|\A[(\[]-?[\d./]+, ?-?[\d./]+\)\Z")
_NOT_MATH = re.compile(r'"|[A-Za-z]:\\|\\[dwsb][+*{]|\n\n')  # JSON, a path, a regular expression or prose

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

_too_slow: set[str] = set()  # expressions on which math-verify ran out of time


def _inside(match: re.Match[str]) -> str:
    return first_group(match).strip()


def _spelling(expression: str) -> str:
    """The expression without what only affects its layout."""
    return re.sub(r"\\[dt]frac", r"\\frac", _LAYOUT.sub("", _TEXT.sub(r"\1", expression)))


def _from_unicode(text: str) -> str:
    """LaTeX for raised and lowered characters and for signs such as ½, which math-verify cannot read."""

    def latex(match: re.Match[str]) -> str:
        command = "^" if match[1] else "_" if match[2] else "\\frac"
        return command + "{" + unicodedata.normalize("NFKC", match[0]).replace("⁄", "}{") + "}"

    return re.sub("([⁰¹²³⁴-⁻ⁿ]+)|([₀-₉]+)|[¼-¾⅐-⅞]", latex, text).replace("−", "-")


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_COMMAND.sub(" ", text)))


def _variables(expression: str) -> set[str]:
    return set(re.findall("[A-Za-z]", _COMMAND.sub(" ", expression)))


def _as_latex(expression: str) -> str:
    expression = _ANGLE.sub(r"\1(\3\\pi/180)", _GROUP_SPACE.sub("", expression))
    return _E_NOTATION.sub(r"\1\\times10^{\2}", re.sub(r"√ ?(\d+|[a-z])", r"\\sqrt{\1}", expression))


def _split_unit(expression: str) -> tuple[str, str]:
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


def _same_unit(first: str, second: str) -> bool:
    """Whether two units may be one: either is left out, or they are spelled alike, or one abbreviates the other."""
    short, long = sorted(map(_letters, (first, second)), key=len)
    rest = iter(long)
    abbreviates = len(long) > 3 and short[:1] == long[:1] and all(letter in rest for letter in short)
    return not short or short == long or abbreviates


def _letters(unit: str) -> str:
    letters = re.sub(r"\W|(?<=\w\w)s\b", "", _SAYS_A_POWER.sub("", unit.lower()))
    return _IRREGULAR.get(letters, letters)


@functools.lru_cache(maxsize=65_536)
def _equal(gold: str, answer: str) -> bool | None:
    if _spelling(gold) == _spelling(answer):
        return True
    if max(len(gold), len(answer)) > MAX_LENGTH:
        return False
    (gold, gold_unit), (answer, unit) = _split_unit(gold), _split_unit(answer)
    return _same_unit(gold_unit, unit) and _same_value(gold, answer)


def _same_value(gold: str, answer: str) -> bool | None:
    """Settle the cases that math-verify gets wrong, and ask it about the rest. None means that it timed out."""
    spellings = [_spelling(gold), _spelling(answer)]
    if spellings[0] == spellings[1]:
        return True
    if any(map(_NO_QUOTIENT.search, spellings)):
        if all(_NO_QUOTIENT.fullmatch(text) or _FRACTION.match(text) for text in spellings):
            terms = [list(map(int, re.findall(r"\d+", text))) for text in spellings]
            return terms[0] == terms[1]  # 3:10 may also be a ratio
        if sorted(_NO_QUOTIENT.findall(spellings[0])) != sorted(_NO_QUOTIENT.findall(spellings[1])):
            return False
    if gold.count("'") != answer.count("'"):  # math-verify drops primes, so that f'(x) would be f(x)
        return False
    if all(map(_DECIMAL.fullmatch, spellings)):  # math-verify would round them to six places
        return len({Fraction(without_float_noise(number)) for number in spellings}) == 1
    if all(re.fullmatch(r"[A-Za-z]{4,}", word) for word in spellings):  # as products of letters, "east" is "seat"
        return spellings[0].casefold() == spellings[1].casefold()
    first, second = _variables(gold), _variables(answer)
    if any(letter.swapcase() in second - first for letter in first - second):  # math-verify takes R for r
        return False
    if any(re.fullmatch(r"\d+(?: \d\d?)+", text) for text in spellings):  # and 2 3 for 5
        return False
    bases = {numeral[2] for text in spellings if text[:1].isdigit() and (numeral := _IN_BASE.fullmatch(text))}
    if len(bases) > 1:  # math-verify drops the base, so that 52_8 would be 52_9
        return False
    if {gold, answer} & _too_slow:
        return None
    verdict = math_process.verify(_as_latex(gold), _as_latex(answer))
    if verdict is None:  # find which is to blame, so that no other comparison waits for it
        _too_slow.update(text for text in (gold, answer) if _value_keys(text) is None)
    return verdict


@functools.lru_cache(maxsize=65_536)
def _value_keys(expression: str) -> list[str] | None:
    if _DECIMAL.fullmatch(spelling := _spelling(expression)):
        return [math_process.number_key(float(without_float_noise(spelling)))]
    return math_process.value_keys(_as_latex(expression)) if len(expression) <= MAX_LENGTH else []


class MathScorer(StatementScorer):
    """Expressions are equal if math-verify finds them so within its time limit."""

    name = "math"
    advice = "Write one expression in LaTeX, or a solution with its answer in \\boxed{}."

    def find(self, text: str) -> str | None:
        return super().find(_from_unicode(text))

    def join(self, answers: Iterable[str]) -> str:
        return ", ".join(answers)  # such as the roots of an equation

    def stated(self, statement: Statement) -> str | None:
        if statement.enclosed:
            return self.normalise(statement.text)
        text = statement.text[: 2 * MAX_LENGTH].replace("**", "").lstrip(" \n:")
        sentence = _END_OF_SENTENCE.split(text, maxsplit=1)[0]
        delimited = [match for match in _DELIMITED.finditer(text) if match.start() < len(sentence)]
        if len(delimited) > 1 and not _has_words(_DELIMITED.sub("", sentence)):  # "$1$ and $2$"
            return self.join(map(_inside, delimited))
        if delimited and (delimited[0].start() == 0 or statement.final or len(delimited) == 1):
            return _inside(delimited[0 if delimited[0].start() == 0 else -1])
        if not _has_words(sentence):
            return self.normalise(sentence)
        # "12 apples", "twelve" or "Evelyn"
        return NumberScorer().stated(statement) or (self.normalise(sentence) if len(sentence.split()) <= 2 else None)

    def unstated(self, text: str) -> str | None:
        ending = text.strip()[-2 * MAX_LENGTH :]
        line = ending.rpartition("\n")[2].removesuffix(".")
        listed = list(_DELIMITED.finditer(line))
        if listed[1:] and not _has_words(_DELIMITED.sub("", line)) and "=" not in line:
            return self.join(map(_inside, listed))
        delimited = last(_DELIMITED.finditer(ending))
        names_a_variable = delimited and _inside(delimited).isalpha() and re.search(r"\d", line)  # "We get 4 for $x$."
        if delimited and not names_a_variable and not re.search(r"\d", ending[delimited.end() :]):
            return _inside(delimited)
        if not _has_words(line) or line.isalpha():
            return self.normalise(line)
        tail = _WORD.split(line[-WINDOW:])[-1].strip(" :,")
        return self.normalise(tail) if re.search(r"[\d\\]", tail) else NumberScorer().unstated(text)

    def normalise(self, answer: str) -> str | None:
        answer = _from_unicode(answer).strip().removeprefix("\\boxed ")
        if not re.search(r"[(\[\]]", answer):  # the bracket closes a remark, as in "12 (not 13)"
            answer = answer.removesuffix(")")
        delimited = _DELIMITED.fullmatch(answer)
        return " ".join((_inside(delimited) if delimited else answer).split()) or None

    def read_gold(self, gold: str) -> str | None:
        return self.find(gold) if statements(gold) else self.normalise(gold)

    def same(self, answer: str, gold: str) -> bool | None:
        found, expected = self.normalise(answer), self.read_gold(gold)
        return found is not None and expected is not None and _equal(expected, found)

    def score_reply(self, reply: str, row: Row) -> Mark:
        """The expression that the question asks to work out equals the right answer, but a copy of it is wrong."""
        mark = super().score_reply(reply, row)
        answer, *golds = (_split_unit(own or "")[0] for own in (mark.answer, *map(self.read_gold, gold_answers(row))))
        copied = mark.correct and is_copy(answer, reply, golds, row.get("question") or "")
        return Mark(mark.answer, 0.0, True) if copied else mark

    def answer_keys(self, answers: Sequence[str]) -> list[str]:
        """Each answer is compared only with a few that have its value, so the time is linear in their number."""
        if len(set(map(_spelling, answers))) == 1:
            return [answers[0]] * len(answers)
        by_key: dict[str, list[str]] = defaultdict(list)
        leaders: list[str] = []  # an answer's leader is the first one that equals it
        for answer in answers:
            keys = [_spelling(answer).casefold(), *(_value_keys(_split_unit(self.normalise(answer) or "")[0]) or ())]
            candidates = (other for key in keys for other in by_key[key][:_MOST_CANDIDATES])
            # math-verify takes "x = 5" for "5" only as an answer, not as the gold one.
            leaders.append(
                next((own for own in candidates if self.same(answer, own) or self.same(own, answer)), answer)
            )
            for key in keys if leaders[-1] == answer else keys[:1]:
                by_key[key].append(leaders[-1])
        return leaders

    def fits(self, answers: Sequence[str]) -> bool:
        golds = [self.read_gold(answer) or "" for answer in set(answers)]
        if not all(golds) or any(_NOT_MATH.search(gold) for gold in golds):
            return False
        notation = any(_NOTATION.search(gold) for gold in golds) or all("\\boxed" in answer for answer in answers)
        return notation and sum(map(_has_words, golds)) <= len(golds) / 4

    def reply(self, answer: str, rationale: str | None) -> str:
        return super().reply(f"$\\boxed{{{self.read_gold(answer)}}}$", rationale)
