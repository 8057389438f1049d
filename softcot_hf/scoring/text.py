"""The kind `text`: names, phrases, and answers of several lines such as SQL."""

import re
import unicodedata
from collections.abc import Sequence

from .base import Mark, Row, gold_answers, shown
from .statements import MAX_ANSWER, STATEMENT, WINDOW, Statement, StatementScorer, last
from .thinking import after_thinking

MAX_WORDS_IN_SENTENCE = 8  # a longer gold answer must be the whole answer

FENCE = re.compile(r"```(?:[\w+-]{0,20}[ \t]{0,9}\r?\n)?((?:[^`]|`(?!``))*+)```")
_WRAPPED = re.compile(
    r"\\(?:text|textbf|mathbf|mathrm)\s?\{([^{}]*)\}|\\[(\[](.*)\\[)\]]|`([^`]*)`|\*\*(.*)\*\*|[\"“]([^\"“”]*)[\"”]"
)
_SENTENCE_END = re.compile(r"(?<=[\w*`\"”)]{3})(?<!Mrs)(?<!Prof)\. (?=[A-Z])")
_PROSE = re.compile(r"[*#]{0,3}[A-Z][a-z']*(?: [^=]*[.!?:]|(?: \w+)?\*{0,2}:.*)")

# A short answer counts inside a sentence only where these words mark both of its ends.
_LEADS_TO = re.compile(
    r"(?:(?:\b(?:is|are|was|were|be|by|in|at|on|to|from|for|as|with|[a-z]{2,}ed|say|wrote|won)|['’]s|:|\b[a-z]+ of)"
    r" |\A)(?:(?i:the|an?) )?[*\"“'`]{0,3}\Z"
)
_LEADS_ON = re.compile(
    r"[*\"”'`]{0,3}(?:[.!]?\Z|,? (?:who|which|because)\b|, (?:an?|the) "
    r"| (?:is|are|was|were|has|had|did|wrote|won|made|built|[a-z]{2,}ed)\b)"
)
_DOUBT = re.compile(
    r"(?i)\b(?:not|no|never|neither|nor|cannot|or|either|whether|if|unlike|except|than|instead|wrong|incorrect"
    r"|unlikely|maybe|perhaps|possibly|could|might|but)\b|n['’]t\b|\?"
)
_LIST_GOES_ON = re.compile(r", [^,]{1,40}(?:,| and )")


def unwrap(text: str) -> str:
    """The text without the quotes, emphasis or final stop around it."""
    for _ in range(4):
        text = text.strip().rstrip(".。").strip()
        if wrapped := _WRAPPED.fullmatch(text):
            text = next(group for group in wrapped.groups() if group is not None)
    return text.strip(" *")


def _continues(line: str, following: str) -> bool:
    """Whether two lines belong to one answer, as the lines of a query do and sentences do not."""
    ended = line.rstrip(" *").endswith((".", "!", "?", "。")) or _PROSE.fullmatch(line.rstrip())
    return bool(line.strip() and following.strip() and not ended and not _PROSE.fullmatch(following.rstrip()))


def _answer(lines: list[str]) -> str | None:
    return unwrap("\n".join(lines) if len(lines) > 1 else _SENTENCE_END.split(lines[0], maxsplit=1)[0]) or None


def _in_sentence(sentence: str, gold: str) -> bool:
    """Whether the sentence asserts the short answer `gold`, and neither denies it nor offers others."""
    words = unwrap(gold).split()
    if not 0 < len(words) <= MAX_WORDS_IN_SENTENCE or len(sentence) > WINDOW or "\n" in sentence:
        return False
    for match in re.finditer(r"\s+".join(map(re.escape, words)), sentence, re.IGNORECASE):
        before, after = sentence[: match.start()], sentence[match.end() :].removeprefix(".")
        listed = _LIST_GOES_ON.match(after) or re.search(r"(?:,| and)(?: \w+)? \Z", before.replace(" is ", " is  "))
        if _LEADS_TO.search(before) and _LEADS_ON.match(after) and not listed:
            return not _DOUBT.search(f"{before} {after}")
    return False


class TextScorer(StatementScorer):
    """Texts are equal if they differ only in case, spacing, the quotes around them and a final stop or semicolon."""

    name = "text"
    order = 40
    advice = "Fill it in, or remove the row."

    def stated(self, statement: Statement) -> str | None:
        text = re.sub(r"\A[\s:]*(?:\*+(?=[\s:])[\s:]*)?", "", statement.text)
        if fence := FENCE.match(text):
            return fence[1].strip() or None
        if statement.enclosed:
            return unwrap(text) or None
        lines = text.split("\n")
        count = next((i for i in range(1, len(lines)) if not _continues(lines[i - 1], lines[i])), len(lines))
        return _answer(lines[:count])

    def unstated(self, text: str) -> str | None:
        if fence := last(FENCE.finditer(text)):
            return fence[1].strip() or None
        lines = text.strip()[-MAX_ANSWER:].split("\n")
        start = next((i for i in range(len(lines) - 1, 0, -1) if not _continues(lines[i - 1], lines[i])), 0)
        return _answer(lines[start:])

    def normalise(self, answer: str) -> str | None:
        fence = FENCE.fullmatch(answer.strip())
        folded = unicodedata.normalize("NFC", fence[1] if fence else answer).casefold().replace("’", "'")
        return unwrap(" ".join(folded.split())).strip(" .!;*\"'“”") or answer.strip() or None

    def same(self, answer: str, gold: str) -> bool:
        return super().same(answer, gold) or _in_sentence(answer, gold)

    def fits(self, answers: Sequence[str]) -> bool:
        return False  # it is what remains when no other kind fits

    def mark(self, replies: Sequence[str], row: Row) -> list[Mark]:
        marks = super().mark(replies, row)
        for index, reply in enumerate(replies):
            text = (after_thinking(reply) or "").strip()
            if not marks[index].score and any(self._ends_with(text, gold) for gold in gold_answers(row)):
                marks[index] = Mark(marks[index].answer or text, 1.0, True)
        return marks

    def _ends_with(self, text: str, gold: str) -> bool:
        """Whether the whole reply, or all that follows a statement, is `gold`.

        Extraction cannot know where an answer ends that has several sentences, or says "the answer is" itself.
        """
        expected = self.normalise(gold)
        if expected is None or self.normalise(text) == expected:
            return expected is not None
        if self.normalise(self.find(self.reply(gold, None)) or "") == expected:
            return False
        ending = text[-2 * len(gold) - WINDOW :]
        starts = [match.end() for match in STATEMENT.finditer(ending)][-len(STATEMENT.findall(gold)) - 1 :]
        rest = ending[starts[0] :] if starts else ""
        return expected in (self.normalise(rest.lstrip(": \n")), self.normalise(rest.removesuffix(".")))

    def check(self, row: Row) -> None:
        super().check(row)
        for gold in gold_answers(row):
            if self.mark([gold], {"answer": gold})[0].score != 1:
                raise ValueError(
                    f"the answer {shown(gold)} would be marked wrong as its own reply. Remove its markers."
                )
