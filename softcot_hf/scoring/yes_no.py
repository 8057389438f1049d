"""The kind `yes_no`."""

import re

from .statements import NO_ANSWER, Statement, StatementScorer, first_group, last

_TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# "no" before a noun ("no one", "no evidence") answers nothing.
_OPENING = re.compile(r"(?i)(yes|true|false)\b(?! or\b|/)|(no)\b(?!-\w|/| (?!because|since|as\b|it\b|they\b)\w)")
_MENTIONED = re.compile(r"(?i)(?<!or )(?<!/)\b(?:(yes)\b(?! or\b|/)|(no)\b(?=[*\"]{0,3}(?:[.,!;\n]|\Z)))")
_BOTH = re.compile(r"(?i)(?:both |either )?(?:yes|no|true|false)(?: or | and |/)(?:yes|no|true|false)\b(?! \w)")


def _truth(match: re.Match[str] | None) -> str | None:
    return _TRUTH.get((first_group(match) or "").lower())


class YesNoScorer(StatementScorer):
    """`True` equals `yes`, and `False` equals `no`."""

    name = "yes_no"
    order = 30
    advice = "Write yes, no, true or false, or choose the kind label."

    def stated(self, statement: Statement) -> str | None:
        return NO_ANSWER if _BOTH.match(statement.opening) else _truth(_OPENING.match(statement.opening))

    def unstated(self, text: str) -> str | None:
        opening = text.lstrip(" \n*\"'")
        if _BOTH.match(opening):
            return None
        return _truth(_OPENING.match(opening) or last(_MENTIONED.finditer(text)))

    def normalise(self, answer: str) -> str | None:
        return _TRUTH.get(answer.strip().lower().rstrip("."))

    def read_gold(self, gold: str) -> str | None:
        return self.normalise(gold) or self.find(gold)  # "Yes, it floats."
