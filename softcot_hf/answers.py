"""Finding the answer in a reply, and comparing answers. Every method is marked by these functions.

A stated answer (`The answer is`, `Answer:`, `####`, `\\boxed{}`) beats anything else in the reply, and the last
statement wins. Every pattern is bounded, and a statement is read through a fixed window, so time is linear in the text.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Context, Decimal, Inexact
from fractions import Fraction

_WINDOW = 300

_STATEMENT = re.compile(
    r"\\boxed\s?\{|(?<!#)####(?!#)(?! {0,3}\d{1,2}[.)] {1,3}[*A-Za-z])|^A:"
    r"|(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))[*_]{0,3}"
    r"(?:(?: to (?:the|this|your) (?:question|problem))? (?:is|would be|will be|should be|must be)\b| {0,2}[:=]))",
    re.MULTILINE,
)
# A model that does not stop goes on to make up a question of its own.
_NEXT_QUESTION = re.compile(r"\n[*# ]{0,6}(?:Question|Problem|Q|User)(?: \d{1,3})?\*{0,2}:")
_MARKUP = re.compile(r"\\(?:text|textbf|mathbf|mathrm|boxed)\s?\{|\\[()\[\]]|\*\*|__|`")
_LEAD_IN = re.compile(r"[\s:*_\"'“]{0,40}(?i:(?:about|approximately|exactly|therefore|then|option|choice)[,:]? ){0,2}")

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,12}|\d{1,40})(?!\d)(?:\.\d{1,40})?|\.\d{1,40}"
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%-])-[$€£₹]?)?(?<!\d)(?<!\d\.)(?:"
    r"(?:(?P<whole>\d{1,9}) (?=\d{1,2}/\d{1,2}(?!\d)))?"
    rf"(?P<top>{_DIGITS})(?:/(?P<bottom>{_DIGITS})|[eE](?P<power>[-+]?\d{{1,2}})(?!\w))?)"
)
_LATEX_FRACTION = re.compile(r"(\d?)\\[dt]?frac\{(-?[\d.,]{1,40})\}\{([\d.,]{1,40})\}")
_BEFORE_NUMBER = re.compile(r"[\s$€£₹(~≈]{0,6}(?:Rs\.? ?|USD ?|[A-Za-z] ?= ?\$?)?")
_ARITHMETIC = re.compile(r"[\d\s.,$%()+\-*/x×÷^=]{0,200}= {0,3}\$?")
_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()
_NUMBER_WORD = re.compile(rf"({'|'.join(_WORDS)})\b(?!-| (?:of|hundred|thousand|million|half|third)\b)", re.IGNORECASE)

# "A" and "I" are also words, so they count only where no ordinary sentence goes on from them.
_STATED_CHOICE = re.compile(
    r"\$?(?:[(\[]([A-Za-z])[)\]]|([B-HJ])(?![\w'’/-])|([AI])(?![\w'’/-])(?! (?!because|since|as\b|which|is\b)[a-z\d])"
    r"|([a-j])(?:\)|\.?[ }]{0,3}$))",
    re.MULTILINE,
)
_MENTIONED_CHOICE = re.compile(r"(?<!\w)\(([A-J])\)|\b(?i:option|choice) ([A-J])\b|(?<![\w(])(?<![-+*/] )([A-J])\)")
_OPENING_CHOICE = re.compile(r"\s{0,9}(?:\(?([A-J])[).:]|\(?([A-Ja-j])\)?\.?\s{0,9}\Z)")

_TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# "no" before a noun ("no one", "no evidence") answers nothing.
_STATED_YES_NO = re.compile(
    r"(yes|true|false)\b(?! or\b|/)|(no)\b(?!-\w|/| (?!because|since|as\b|it\b|they\b)\w)", re.IGNORECASE
)
_MENTIONED_YES_NO = re.compile(r"(?<!or )(?<!/)\b(?:(yes)\b(?! or\b|/)|(no)\b(?=[*\"]{0,3}(?:[.,!;\n]|\Z)))", re.I)

_SENTENCE_END = re.compile(r"(?<=\w{3})(?<!Mrs)\. (?=[A-Z])")


def _last(matches: Iterator[re.Match[str]]) -> re.Match[str] | None:
    match = None
    for match in matches:  # noqa: B007
        pass
    return match


def _group(match: re.Match[str] | None) -> str | None:
    return next(filter(None, match.groups())) if match else None


def _plain_numbers(text: str) -> str:
    for written, plain in (("{,}", ","), (",\\!", ","), ("\\,", ""), ("\\$", "$"), ("−", "-"), ("\u202f", "")):
        text = text.replace(written, plain)
    return _LATEX_FRACTION.sub(lambda m: f"{m[1] and m[1] + ' '}{m[2]}/{m[3]}", text)


def _value(match: re.Match[str] | None) -> str | None:
    """The one spelling of a number: a decimal if it has a finite one, or else a fraction in lowest terms."""
    if match is None:
        return None
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return None
    value = (int(match["whole"] or 0) + top / bottom) * Fraction(10) ** int(match["power"] or 0)
    value = -value if match["minus"] else value
    try:
        return f"{Context(prec=400, traps=[Inexact]).divide(Decimal(value.numerator), value.denominator):f}"
    except Inexact:
        return str(value)


def _bare_number(text: str) -> re.Match[str] | None:
    before = _BEFORE_NUMBER.match(text)
    return _NUMBER.match(text[before.end() if before else 0 :])


def _stated_number(text: str) -> str | None:
    text = _plain_numbers(text)
    if word := _NUMBER_WORD.match(text):
        return str(_WORDS.index(word[1].lower()))
    clause = re.split(r"\n|[.,] |\s\((?=[^()]{0,99}=)", text, maxsplit=1)[0]
    if arithmetic := _ARITHMETIC.match(clause):  # "7 + 5 = 12" states 12
        text = text[arithmetic.end() :]
    return _value(_bare_number(text))


def _loose_number(text: str) -> str | None:
    return _value(_last(_NUMBER.finditer(_plain_numbers(text))))


def _gold_number(gold: str) -> str | None:
    gold = _plain_numbers(gold)
    match = _bare_number(gold)
    return _value(match) if match and match.string[match.end() :].strip(" %.$€£") == "" else None


def _stated_choice(text: str) -> str | None:
    letter = _group(_STATED_CHOICE.match(text))
    return letter and letter.upper()


def _loose_choice(text: str) -> str | None:
    text = text.replace("**", "")
    letter = _group(_OPENING_CHOICE.match(text) or _last(_MENTIONED_CHOICE.finditer(text)))
    return letter and letter.upper()


def _gold_choice(gold: str) -> str | None:
    match = re.fullmatch(r"\(?([A-Ja-j])[).]?", gold)
    return match[1].upper() if match else None


def _stated_yes_no(text: str) -> str | None:
    return _TRUTH.get((_group(_STATED_YES_NO.match(text)) or "").lower())


def _loose_yes_no(text: str) -> str | None:
    opening = _stated_yes_no(text.lstrip(" \n*\"'"))
    return opening or _TRUTH.get((_group(_last(_MENTIONED_YES_NO.finditer(text))) or "").lower())


def _gold_yes_no(gold: str) -> str | None:
    return _TRUTH.get(gold.lower().rstrip("."))


def _stated_text(text: str) -> str | None:
    line = _SENTENCE_END.split(text.partition("\n")[0], maxsplit=1)[0]
    depth = 0
    for i, character in enumerate(line):  # the brace that closes \boxed{ ends the answer
        depth += (character == "{") - (character == "}")
        if depth < 0:
            line = line[:i]
            break
    return line.strip().rstrip(".").strip(' *"“”') or None


def _loose_text(text: str) -> str | None:
    return _stated_text(text.strip().rpartition("\n")[2][:_WINDOW])


def _gold_text(gold: str) -> str | None:
    return " ".join(gold.casefold().split()).strip(" .!*\"'“”") or gold or None


@dataclass(frozen=True)
class _Kind:
    stated: Callable[[str], str | None]  # reads what follows a statement
    loose: Callable[[str], str | None]  # reads a reply that has none
    normalise: Callable[[str], str | None]  # reads a bare answer


_KINDS = {
    "number": _Kind(_stated_number, _loose_number, _gold_number),
    "choice": _Kind(_stated_choice, _loose_choice, _gold_choice),
    "yes_no": _Kind(_stated_yes_no, _loose_yes_no, _gold_yes_no),
    "text": _Kind(_stated_text, _loose_text, _gold_text),
}
KINDS = tuple(_KINDS)


def check_kind(kind: str) -> None:
    if kind not in _KINDS:
        raise ValueError(f"Unknown answer kind {kind!r}. Choose from {', '.join(KINDS)}.")


def extract_answer(text: str, kind: str) -> str | None:
    """The answer that `text` gives, or None. `$1,200.00` gives `1200`, `(b)` gives `B`, and `True` gives `yes`."""
    check_kind(kind)
    reader = _KINDS[kind]
    for reply in _NEXT_QUESTION.split(text):
        for statement in reversed(list(_STATEMENT.finditer(reply))):
            window = _MARKUP.sub("", reply[statement.end() : statement.end() + _WINDOW])
            lead_in = _LEAD_IN.match(window) if kind != "text" else None
            if answer := reader.stated(window[lead_in.end() :] if lead_in else window.lstrip(" \n:*")):
                return answer
        if answer := reader.loose(reply):
            return answer
    return None


def normalise_answer(answer: str, kind: str) -> str | None:
    """The spelling that equal answers share, or None if `answer` is not of this kind."""
    check_kind(kind)
    return _KINDS[kind].normalise(answer.strip())


def same_answer(answer: str | None, gold: str, kind: str) -> bool:
    """Whether an extracted answer is the gold one."""
    expected = normalise_answer(gold, kind) or extract_answer(gold, kind)  # a gold answer may have a unit: "9 apples"
    found = None if answer is None else normalise_answer(answer, kind)
    if found is None or expected is None:
        return False
    if kind == "number" and ("/" in found) != ("/" in expected):  # 1/3 has no exact decimal
        return abs(Fraction(found) - Fraction(expected)) <= abs(Fraction(expected)) / 10_000
    return found == expected


def is_correct(text: str, gold: str, kind: str) -> bool:
    """Whether the reply `text` gives the answer `gold`. A reply with no answer is wrong."""
    return same_answer(extract_answer(text, kind), str(gold), kind)


def vote(answers: Iterable[str | None], kind: str) -> str | None:
    """The commonest answer. None does not vote, and a tie goes to the earliest."""
    cast = [(normalise_answer(answer, kind) or answer, answer) for answer in answers if answer is not None]
    counts = Counter(key for key, _ in cast)
    return max(cast, key=lambda ballot: counts[ballot[0]])[1] if cast else None


def infer_kind(answers: Iterable[str]) -> str:
    """The narrowest kind that holds every answer."""
    distinct = set(answers)
    return next((kind for kind in KINDS if all(normalise_answer(answer, kind) for answer in distinct)), "text")
