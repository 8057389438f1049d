r"""Finding where a reply states its answer: `The answer is`, `Answer:`, `####`, `\boxed{}`, `<answer>` and the like.

Every pattern is bounded, and a fixed number of statements is read through a fixed window, so time is linear.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, TypeVar

from .hedges import LISTS_BOXES, UNASSERTED, contrasts, corrections, denials, hedges
from .scorer import Scorer

T = TypeVar("T")

WINDOW = 300  # characters in which a short answer is looked for
MAX_ANSWER = 10_000  # characters of a long answer, such as a query
MAX_STATEMENTS = 50  # only the last so many of a reply are read
NO_ANSWER = ""  # what a statement gives when it names no single answer of the kind: "The answer is A or D."

# Words between "answer" and its verb, or before the answer itself: "The answer (in digits) is", "is, of course, 31".
_IN_BRACKETS = r"\((?:in|as|to|for|with|rounded|after) [^()\n]{1,60}\)"
_ASIDE = (
    r"(?: to (?:the|this|that|your)(?: (?:question|problem|puzzle))?)?"
    rf"(?: ?{_IN_BRACKETS}|, [^,.:=\n]{{1,60}},| (?:here|then|therefore|thus)| (?:in|as an?)(?: [a-z]{{1,20}}){{1,2}})?"
)

STATEMENT = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s?\{)|(?<!#)####(?!#)(?! {0,3}\d{1,2}[.)] {1,3}[*A-Za-z])|^A:"
    r"|(?i:(?P<tag><answer>)|(?P<key>\"(?:final[_ ])?answer\" ?:)"
    r"|(?P<final>\bfinal |^[*# ]{0,6})?\b(?:answer|(?:correct|right|best) (?:option|choice))[*_]{0,3}"
    rf"(?:{_ASIDE} (?:is|equals|comes to|(?:would|will|should|must)(?: then| therefore| thus)? be)\b"
    rf"|(?: ?{_IN_BRACKETS}[*_]{{0,3}})? {{0,2}}[:=])"
    r"|\b(?:antwort|réponse|respuesta|resposta|risposta|ответ)(?: (?:correcte|correcta|correta|corretta|finale?))?"
    r"\*{0,2}(?: (?:ist|lautet|est|es|é|è)\b| ?:))"
    r"|(?:答案|答え|正解|정답)\*{0,2}(?:[是为為は은][:：]?|[:：])",
    re.MULTILINE,
)
END_OF_SENTENCE = re.compile(r"\n|[.!?] |。")
_QUESTION_HEADING = re.compile(r"\n[*# ]{0,6}((?:Question|Problem|Q)(?: \d{1,3})?)\*{0,2}:")
_NEXT_TURN = re.compile(
    r"(?<=\S)\s{0,9}(?:\n[*# ]{0,6}(?i:human|user)(?:(?: \d{1,3})?\*{0,2}:|\n)"
    r"|<\|user\|>|<\|im_start\|>user|<\|start_header_id\|>user|<start_of_turn>user|\[INST\])"
)
_ANNOUNCES = re.compile(
    r"(?i)\b(?:I(?: will|['’]ll| am going| need)|we(?: will|['’]ll| need)|let(?: me| us|['’]s)|steps?|restat\w+"
    r"|here(?: is|['’]s))\b|:\W{0,3}\Z"
)
_CONCLUDES = re.compile(r"(?i)=|\b(?:so|therefore|thus|hence|makes|total|in all|altogether|left)\b")
_BEFORE_STATEMENT = re.compile(r"\A(?:[ $*]|\\[(\[]){0,6}")
_BRACE = re.compile(r"\\.|[{}]")
_OPEN_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{[^{}]{0,40}\Z")
_JSON_VALUE = re.compile(r'\s{0,9}(?:"((?:[^"\\]|\\.)*)"|(\[[^\]]*\]|[^,}\n]*))')
_MARKUP = re.compile(r"\\(?:text|textbf|mathbf|mathrm|boxed)\s?\{|\\[()\[\]]|\*\*|__|`")
_LEAD_IN = re.compile(
    rf"(?: ?{_IN_BRACKETS}|, [a-z][a-z ]{{1,40}},)?"
    r"[\s:*_\"'“]{0,40}(?i:(?:equal to|about|approximately|around|roughly|exactly|therefore|then|thus|probably"
    r"|clearly|most|likely|definitely|certainly|obviously|indeed|simply|actually|option|choice|letter)[,:]? ){0,3}"
    r"[*_\"“]{0,3}"
)


@dataclass(frozen=True)
class Statement:
    """A place where a reply announces its answer."""

    text: str  # what follows the statement, or what it encloses
    enclosed: bool  # by a box, a pair of tags or JSON's syntax, so that all of `text` is the answer
    final: bool  # "final answer" or a heading, which is sure to announce the answer even if a sentence follows
    listed: bool = False  # a box that one sentence lists with the box before it

    @property
    def opening(self) -> str:
        """The start of the text, without markup or words such as "probably"."""
        return _LEAD_IN.sub("", _MARKUP.sub("", self.text[:WINDOW]), count=1)


def last(items: Iterable[T]) -> T | None:
    return next(iter(deque(items, maxlen=1)), None)


def first_group(match: re.Match[str] | None) -> str:
    return next(filter(None, match.groups()), "") if match else ""


def closing_brace(text: str) -> int | None:
    """Where a brace that was opened just before `text` closes."""
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def statements(reply: str, pattern: re.Pattern[str] = STATEMENT) -> list[Statement]:
    """The reply's statements, from the last to the first."""
    found: list[Statement] = []
    end_of_box = end_of_last = 0  # of the last box, and of the last box or pair of tags
    for match in deque(pattern.finditer(reply), maxlen=MAX_STATEMENTS):
        if match.start() < end_of_box and not match["box"]:
            found.clear()  # the box holds a sentence, and this statement is the part of it that matters
            text = reply[match.end() : end_of_box].rstrip("} ").lstrip("} ")
            found.append(Statement(text, enclosed=True, final=False))
            continue
        text, closed, _ = reply[match.end() : match.end() + MAX_ANSWER].partition("</answer>")
        enclosed = bool(match["tag"] and closed)
        listed = bool(end_of_last and LISTS_BOXES.fullmatch(reply, end_of_last, match.start()))
        end_of_last = match.end() + len(text + closed) if enclosed else 0
        if match["box"] and (end := closing_brace(text)) is not None:
            text, enclosed, end_of_box = text[:end], True, match.end() + end
            end_of_last = end_of_box + 1
        elif match["key"]:
            text, enclosed = first_group(_JSON_VALUE.match(text)), True
        elif _OPEN_TEXT.search(reply[max(0, match.start() - 50) : match.start()]):
            text = text.replace("}", "", 1)
        found.append(Statement(text, enclosed, bool(match["final"] or match["tag"]), listed and enclosed))
    return found[::-1]


def reply_parts(reply: str, pattern: re.Pattern[str] = STATEMENT) -> Iterator[str]:
    """The reply, cut at each heading such as `Question:`, in the order in which to look for the answer.

    A model that does not stop makes up a question of its own, so the first part counts. But if that part only leads
    up to a restatement of the question, it comes last. A user's turn that the model makes up is dropped.
    """
    first, *rest = _QUESTION_HEADING.split(_NEXT_TURN.split(reply, maxsplit=1)[0])
    ending = first.rstrip()[-WINDOW:].rpartition("\n")[2]
    leads_up = rest and (rest[0] == "Problem" or _ANNOUNCES.search(ending)) and not _CONCLUDES.search(ending)
    if leads_up and not pattern.search(first) and pattern.search(rest[1]):
        yield from (*rest[1::2], first)
    else:
        yield from (first, *rest[1::2])


class StatementScorer(Scorer):
    """A scorer for which a stated answer beats anything else in the reply, and the last statement wins."""

    statement: ClassVar[re.Pattern[str]] = STATEMENT
    unasserted: ClassVar[re.Pattern[str]] = UNASSERTED  # what is not read, since it only asks or supposes

    def stated(self, statement: Statement) -> str | None:
        """The answer that a statement gives. None passes over the statement, and `NO_ANSWER` ends the search."""
        raise NotImplementedError

    def unstated(self, text: str) -> str | None:
        """The answer in a reply that states none."""
        raise NotImplementedError

    def join(self, answers: Iterable[str]) -> str:
        """The answer of boxes that one sentence lists, and that differ."""
        return NO_ANSWER

    def find(self, text: str) -> str | None:
        for whole in reply_parts(text, self.statement):
            part = self.unasserted.sub("\n", whole)
            if (answer := self._in_part(part)) is not None:
                candidates = chain([answer], self._in_place_of(answer, part))
                return next((own for own in candidates if own and self._stands(own, part)), None)
        return None

    def _in_place_of(self, answer: str, part: str) -> Iterator[str | None]:
        """What the reply gives in place of `answer`. "She has 12, not 13" ends with 13, but gives 12."""
        for before, after, _ in reversed(list(contrasts(part))):
            if self._agree(self._opening_answer(after), answer):
                yield self._in_part(before)

    def _in_part(self, part: str) -> str | None:
        answers: list[str] = []
        for statement in statements(part, self.statement):
            if (answer := self.stated(statement)) is not None:
                answers.insert(0, answer)
            if answers and not statement.listed:
                return answers[-1] if all(self._agree(own, answers[-1]) for own in answers) else self.join(answers)
        return self.unstated(part) or None

    def _stands(self, answer: str, part: str) -> bool:
        """An answer that the reply denies, corrects or offers beside another, counts only if it is given again."""
        ends = [
            end
            for before, after, end in denials(part)
            if self._agree(self._in_part(before) if before else self._opening_answer(after), answer)
        ]
        for before, after, end in hedges(part):
            if (second := self._opening_answer(after)) and (first := self._in_part(before)):
                ends += [end] if self._agree(first, answer) != self._agree(second, answer) else []
        for before, after, end in corrections(part):
            if (second := self._opening_answer(after)) and not self._agree(second, answer):
                ends += [end] if self._agree(self._in_part(before), answer) else []
        return not ends or self._agree(self._in_part(part[max(ends) :]), answer)

    def _opening_answer(self, text: str) -> str | None:
        opening = _BEFORE_STATEMENT.sub("", text, count=1)
        if self.statement.match(opening):
            return self.stated(statements(opening, self.statement)[-1])
        return self.stated(Statement(text, enclosed=False, final=False))

    def _agree(self, found: str | None, answer: str) -> bool:
        return bool(found and (found == answer or self.same(found, answer)))
