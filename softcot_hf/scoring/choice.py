"""The kinds `choice` and `yes_no`."""

import re
from collections.abc import Sequence

from .statements import NO_ANSWER, Statement, StatementScorer, first_group, last

_ALONE = r"(?![^\W\u3040-\u9fff\uac00-\ud7af]|['’-]|\.[A-Z]\.)"  # Chinese, Japanese and Korean need no space after it
# "A" and "I" are also words, so they count only where no ordinary sentence goes on from them.
_STATED = re.compile(
    rf"\$?(?:[(\[（]([A-Za-z])[)\]）]|([B-HJ-Z]){_ALONE}(?! ?=)"
    rf"|([AI]){_ALONE}(?! (?!because|since|as\b|which|is\b|(?:or|and) \(?[A-Z]\b)[a-z\d])"
    r"|([a-z])(?:\)|\.?[ }]{0,3}$))",
    re.MULTILINE,
)
_ANOTHER = re.compile(
    r"[)$}]{0,2}(?:,? (?:or|and|&) (?:(?:maybe|possibly|perhaps|option) )?| ?[/,、或和] ?)\(?([A-Z])\)?"
    r"(?=[.,;/}$。]| or | and | ?$)",
    re.MULTILINE,
)
_NONE = re.compile(r"(?i)\(?(?:none|neither|either|both|not|unknown|unclear|n/a|all of)\b")
_MENTIONED = re.compile(r"(?<!\w)\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|(?<![\w(])(?<![-+*/] )([A-J])\)")
_OPENING = re.compile(r"\s{0,9}(?:\(?([A-Z])(?:[):]|\.(?! ?[A-Z]\.))|\(?([A-Za-z])\)?\.?\s{0,9}\Z)")
_REJECTED = re.compile(r"\)? is (?:wrong|incorrect|false|not)\b")
_AFTER_REJECTION = re.compile(r"(?:\bnot|n't|\bnor|[A-Z]\)? or) (?:option |choice )?\Z")


def _sole_letter(match: re.Match[str] | None) -> str | None:
    """The matched letter, or `NO_ANSWER` if a second one is offered with it."""
    if match is None:
        return None
    letter = (first_group(match) or "").upper()
    another = _ANOTHER.match(match.string, match.end())
    return NO_ANSWER if another and another[1] != letter else letter


class ChoiceScorer(StatementScorer):
    """`(b)`, `B)` and `B` are equal. A reply that offers two letters gives no answer."""

    name = "choice"
    order = 20
    advice = "Write one letter from A to Z, or choose another kind."

    def stated(self, statement: Statement) -> str | None:
        return NO_ANSWER if _NONE.match(statement.opening) else _sole_letter(_STATED.match(statement.opening))

    def unstated(self, text: str) -> str | None:
        text = text.replace("**", "")
        opening = _OPENING.match(text)
        if opening and not _REJECTED.match(text, opening.end()):
            return _sole_letter(opening)
        return _sole_letter(
            last(
                match
                for match in _MENTIONED.finditer(text)
                if not _REJECTED.match(text, match.end())
                and not _AFTER_REJECTION.search(text[max(0, match.start() - 16) : match.start()])
            )
        )

    def normalise(self, answer: str) -> str | None:
        match = re.fullmatch(r"\(?([A-Za-z])[).]?", answer.strip())
        return match[1].upper() if match else None

    def read_gold(self, gold: str) -> str | None:
        return self.normalise(gold) or self.find(gold)  # "B) 14"

    def fits(self, answers: Sequence[str]) -> bool:
        letters = {self.normalise(answer) or "" for answer in answers}
        # Options start at A. Late letters without early ones, such as Y and N or S, M and L, are labels.
        return bool(letters) and "" not in letters and (max(letters) <= "J" or min(letters) <= "D")


_TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# "no" before a noun ("no one", "no evidence") answers nothing.
_OPENING_YES_NO = re.compile(r"(?i)(yes|true|false)\b(?! or\b|/)|(no)\b(?!-\w|/| (?!because|since|as\b|it\b|they\b)\w)")
_MENTIONED_YES_NO = re.compile(r"(?i)(?<!or )(?<!/)\b(?:(yes)\b(?! or\b|/)|(no)\b(?=[*\"]{0,3}(?:[.,!;\n]|\Z)))")
_BOTH = re.compile(r"(?i)(?:both |either )?(?:yes|no|true|false)(?: or | and |/)(?:yes|no|true|false)\b(?! \w)")


def _truth(match: re.Match[str] | None) -> str | None:
    return _TRUTH.get((first_group(match) or "").lower())


class YesNoScorer(StatementScorer):
    """`True` equals `yes`, and `False` equals `no`."""

    name = "yes_no"
    order = 30
    advice = "Write yes, no, true or false, or choose the kind label."

    def stated(self, statement: Statement) -> str | None:
        return NO_ANSWER if _BOTH.match(statement.opening) else _truth(_OPENING_YES_NO.match(statement.opening))

    def unstated(self, text: str) -> str | None:
        opening = text.lstrip(" \n*\"'")
        if _BOTH.match(opening):
            return None
        return _truth(_OPENING_YES_NO.match(opening) or last(_MENTIONED_YES_NO.finditer(text)))

    def normalise(self, answer: str) -> str | None:
        return _TRUTH.get(answer.strip().lower().rstrip("."))

    def read_gold(self, gold: str) -> str | None:
        return self.normalise(gold) or self.find(gold)  # "Yes, it floats."
