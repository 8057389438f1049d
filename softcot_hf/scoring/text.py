"""The kind `text`: short answers, which are right or wrong, and written replies, which are judged by chrF."""

import re
import unicodedata
from collections.abc import Sequence
from math import nextafter

from sacrebleu.metrics import CHRF

from ..utils.thinking import after_thinking
from .hedges import SUPPOSED_ANSWER, is_denied
from .scorer import Mark, Row, Scorer, folded, format_reply, gold_answers, holds_in_any_order, shown
from .statements import MAX_ANSWER, STATEMENT, WINDOW, Statement, StatementScorer, last, reply_parts, statements

SHORT_ANSWER = 3  # the most words of a name or a similar short answer
_MAX_ASSERTED_WORDS = 8  # a longer gold answer is not looked for inside a sentence
_ASSERTION_WINDOW = 1000  # characters at the end of a reply in which it is looked for
_NEAR_MISS = nextafter(1, 0)  # the most that a wrong reply scores. chrF ignores spaces, so it may give one 100
_CHRF = CHRF(lowercase=True)

FENCE = re.compile(r"```(?:[\w+-]{0,20}[ \t]{0,9}\r?\n)?((?:[^`]|`(?!``))*+)```")
_WRAPPED = re.compile(
    r"\\(?:text|textbf|mathbf|mathrm)\s?\{([^{}]*)\}|\\[(\[](.*)\\[)\]]|`([^`]*)`|\*\*(.*)\*\*|[\"“]([^\"“”]*)[\"”]"
)
# A sentence, a heading such as "Explanation:", or a rule.
_PROSE = re.compile(r"[*#]{0,3}[A-Z][a-z']*(?: [^=]*[.!?:]|(?: [a-z]+){2} .*|(?: \w+)?\*{0,2}:.*)|---+")

# Spacing that changes nothing, as in `f( a , b )` and `a - b`. That of `ls -l` and of a quoted string stays.
_SIGN = r"[,;:()\[\]{}=<>!+*|%&^]"
_SPACING = re.compile(
    rf"""((?<!\w)(?:'[^']*(?:'|\Z)|"[^"]*(?:"|\Z)))|(?<={_SIGN}) | (?={_SIGN})|(?<= [-/.]) | (?=[-/.] )"""
)
# Chinese, Japanese and Thai put no spaces between words, which have about two characters.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")

# A stop after one or two letters is taken for an abbreviation: J. P. Morgan, St. Louis.
_SENTENCE_END = re.compile(r"(?:(?<=[\w*`\"”)]{3})|(?<=\d))(?<![*`\"][A-Z])(?<!Mrs)(?<!Prof)\. (?=[A-Z])|\n+")
# These words show the two ends of the answer, so that "York" is not found in "New York".
_VERB = r"is|are|was|were|[a-z]{2,}ed|wrote|won|made|built|bought|sold|said|led|took|gave|found|sang|drew"
_LEADS_TO = re.compile(
    rf"(?:(?:\b(?:{_VERB}|be|say|by|in|at|on|to|from|for|as|with|[a-z]+ of)|['’]s|:) "
    r"|\A(?:(?:So|Thus|Therefore|Hence),? )?)(?:(?i:the|an?) )?[*\"“'`]{0,3}\Z"
)
_LEADS_ON = re.compile(
    r"[*\"”'`]{0,3}(?:[.!]?\Z|,? (?:who|which|because)\b|, (?:an?|the) "
    rf"| (?:{_VERB}|has|had|did)\b)"
)
_UNSURE = re.compile(
    r"(?i)\b(?:not|no|never|neither|nor|cannot|or|either|whether|if|unlike|except|than|instead|wrong|incorrect"
    r"|unlikely|doubt|maybe|perhaps|possibly|could|might|but|also)\b|n['’]t\b|\?"
)
_LIST_BEFORE = re.compile(r"\b(?:is|are|was|were|be|include)\b.*(?:,| and)(?: \w+){0,3} \Z")
_LIST_AFTER = re.compile(r", [^,]{1,40}(?:,| and )")
# The sentence has given another name, and only describes that: "It is Lyon, which is south of", "Lyon, a rival of".
_DESCRIBES_ANOTHER = re.compile(
    r"(?:\A|(?:\b(?:is|are|was|were|be|by)|['’]s) )(?:the )?\**[A-Z][\w.*]*+(?: [A-Z][\w.*]*+){0,5}"
    rf"(?:,? \(?(?:which|who|whose|where)\b[^,)]*|(?:, | \()(?:an?|the) (?:(?!(?:{_VERB}|be)\b)[\w-]+ )+)\Z"
)
_REMARK = re.compile(r"(?:It|Its|He|His|She|Her|They|Their|This|That)\b")


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def unwrap(text: str) -> str:
    """The text without the quotes, emphasis or final stop around it."""
    for _ in range(4):
        text = text.strip().rstrip(".。").strip()
        if wrapped := _WRAPPED.fullmatch(text):
            text = next(group for group in wrapped.groups() if group is not None)
    return text.strip(" *")


def unfenced(text: str) -> str:
    fence = FENCE.fullmatch(text.strip())
    return fence[1] if fence else text


def _lead_up(sentence: str, answer: re.Pattern[str]) -> str | None:
    """What comes before the answer, if the sentence asserts it."""
    for match in answer.finditer(sentence):
        before, after = sentence[: match.start()], sentence[match.end() :].removeprefix(".")
        if _LEADS_TO.search(before) and _LEADS_ON.match(after):
            hedged = _UNSURE.search(f"{before} {after}") or _LIST_BEFORE.search(before) or _LIST_AFTER.match(after)
            return None if hedged or is_denied(sentence, match.start()) or _DESCRIBES_ANOTHER.search(before) else before
    return None


def _asserts(text: str, answer: str) -> bool:
    """Whether `text` ends by asserting `answer`, and neither denies it nor offers others. Remarks on it may follow.

    Merely containing the answer is not enough, or a reply that lists every candidate would always be right.
    """
    if not 0 < len(answer.split()) <= _MAX_ASSERTED_WORDS:
        return False
    pattern = re.compile(r"\s+".join(map(re.escape, answer.split())), re.IGNORECASE)
    said = [sentence.strip() for sentence in _SENTENCE_END.split(text.strip()[-_ASSERTION_WINDOW:])]
    for sentence in reversed(said):
        before = _lead_up(sentence, pattern)
        if before is not None:
            if not before.strip("*\"“'`") and len(sentence.split()) == len(answer.split()) and len(said) > 1:
                return False  # alone on a line, it may be one item of a list
            # "It is Paris. It is Rome."
            others = (other[len(before) :] for other in said if before and other.startswith(before))
            return not any(re.match(r"[A-Z\d]", other) and not pattern.match(other) for other in others)
        if not _REMARK.match(sentence) or _UNSURE.search(sentence):
            break
    return False


def _continues(line: str, following: str) -> bool:
    """Whether two lines belong to one answer, as the lines of a query do and sentences do not."""
    ended = line.rstrip(" *").endswith((".", "!", "?", "。")) or _PROSE.fullmatch(line.rstrip())
    return bool(line.strip() and following.strip() and not ended and not _PROSE.fullmatch(following.rstrip()))


def _answer(lines: list[str]) -> str | None:
    return unwrap("\n".join(lines) if len(lines) > 1 else _SENTENCE_END.split(lines[0])[0]) or None


class TextScorer(StatementScorer):
    """Texts are equal if they differ only in case, spacing, the quotes around them and a final stop or semicolon."""

    name = "text"
    quotes = True
    unasserted = SUPPOSED_ANSWER  # a right text may itself ask or suppose something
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

    def extract(self, reply: str) -> str | None:
        """A reply that sets no answer apart, and does not end with a short one, is itself the answer."""
        text = (after_thinking(reply) or "").strip()
        answer = self.find(text)
        if answer is None or count_words(answer) <= SHORT_ANSWER or STATEMENT.search(text) or FENCE.search(text):
            return answer
        is_introduced = re.fullmatch(r"[^\n]*:\n\n", text.partition(answer)[0]) and not text.endswith(".")
        return answer if is_introduced else next(reply_parts(text)).strip()

    def normalise(self, answer: str) -> str | None:
        lower = unicodedata.normalize("NFC", unfenced(answer)).casefold().replace("’", "'")
        bare = unwrap(" ".join(lower.split())).strip(" .!;*\"'“”")
        return _SPACING.sub(r"\1", bare) or answer.strip() or None

    def same(self, answer: str, gold: str) -> bool:
        return super().same(answer, gold) or _asserts(answer, unwrap(gold))

    def fits(self, answers: Sequence[str]) -> bool:
        return False  # it is what remains when no other kind fits

    def score_reply(self, reply: str, row: Row) -> Mark:
        text = (after_thinking(reply) or "").strip()
        answer, part = self.find(text), next(reply_parts(text))
        prose = (answer or "") if STATEMENT.search(part) else part
        right = any(
            Scorer.same(self, answer or "", gold) or _asserts(prose, unwrap(gold)) or self._ends_with(text, gold)
            for gold in gold_answers(row)
        )
        answer = answer or (text if right else None)
        return Mark(answer, float(right), answer is not None)

    def _ends_with(self, text: str, gold: str) -> bool:
        """Whether the whole reply, or all that follows a statement, is `gold`.

        Extraction cannot know where an answer ends that has several sentences, or says "the answer is" itself.
        """
        expected = self.normalise(gold)
        if expected is None or self.normalise(text) == expected:
            return expected is not None
        if self.normalise(self.find(format_reply(gold, None)) or "") == expected:
            return False
        ending = text[-2 * len(gold) - WINDOW :]
        starts = [match.end() for match in STATEMENT.finditer(ending)][-len(STATEMENT.findall(gold)) - 1 :]
        rest = ending[starts[0] :] if starts else ""
        return expected in (self.normalise(rest.lstrip(": \n")), self.normalise(rest.removesuffix(".")))

    def reply(self, answer: str, rationale: str | None) -> str:
        return super().reply(answer, rationale) if (rationale or "").strip() else answer

    def check(self, row: Row) -> None:
        super().check(row)
        for gold in gold_answers(row):
            if not self.score_reply(format_reply(gold, None), {"answer": gold}).correct:
                raise ValueError(
                    f"the answer {shown(gold)} would be scored wrong as its own reply. Remove its markers."
                )


def _is_sequence(row: Row) -> bool:
    """Whether the answer is a row of numbers, letters or signs, or some of the question's words in another order.

    A wrong one has nearly all the characters of the right one, so chrF would pay for it.
    """
    answer, question = (re.findall(r"\w+", (row.get(name) or "").casefold()) for name in ("answer", "question"))
    if all(word.isdigit() or (len(word) == 1 and word.isascii()) for word in answer):
        return True
    return holds_in_any_order(question, answer) and " ".join(answer) not in " ".join(question)


def are_written(rows: Sequence[Row]) -> bool:
    """Whether all the answers are of the kind text, and most are too long to be judged by being right.

    After a rationale, even a short sentence is a conclusion, which is right or wrong.
    """
    answered = [row for row in rows if row["answer"]]
    long = sum(
        count_words(row["answer"]) > (_MAX_ASSERTED_WORDS if row.get("rationale") else SHORT_ANSWER)
        and not _is_sequence(row)
        for row in answered
    )
    return 2 * long > len(answered) and all(row["kind"] == "text" for row in answered)


def _evades(text: str, answer: str, row: Row) -> bool:
    """Whether a wrong reply copies the question where the right one does not, or denies or hedges the right one."""
    question, golds = folded(row.get("question") or ""), [folded(unwrap(gold)) for gold in gold_answers(row)]
    if folded(unwrap(answer)) in question and not any(gold in question for gold in golds):
        return True
    return any(gold in folded(text) and _UNSURE.search(folded(text).replace(gold, " ")) for gold in golds)


class ChrfScorer(TextScorer):
    """A right reply scores 1. Any other scores its chrF, without regard to case, unless it makes no attempt."""

    metric = "chrF"

    def score_reply(self, reply: str, row: Row) -> Mark:
        exact = super().score_reply(reply, row)
        answer, text = self.extract(reply) or exact.answer, after_thinking(reply) or ""
        if exact.score or answer is None or _is_sequence(row) or _evades(text, answer, row):
            return Mark(answer, exact.score, answer is not None)
        # A long answer's end is unsure, so the whole reply and its last statement are tried too.
        readings = {answer, text, *(statement.text for statement in statements(text)[:1])}
        best = max(_CHRF.sentence_score(reading, gold_answers(row)).score for reading in readings)
        return Mark(answer, min(best / 100, _NEAR_MISS), True)
