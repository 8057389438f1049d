"""The kinds whose answer is one of a closed set: `choice`, `yes_no` and `label`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .hedges import REJECTION, UNASSERTED, is_denied
from .number import NUMBER, plain_numbers
from .scorer import Row, gold_answers, shown
from .statements import END_OF_SENTENCE, NO_ANSWER, STATEMENT, WINDOW, Statement, StatementScorer, first_group, last
from .text import TextScorer, unwrap

_ALONE = r"(?![^\W\u3040-\u9fff\uac00-\ud7af]|['’-]|\.[A-Z]\.)"  # Chinese, Japanese and Korean need no space after it
# "A" and "I" are also words, so they count only where no ordinary sentence goes on from them.
_STATED_LETTER = re.compile(
    rf"\$?(?:[(\[（]([A-Za-z])[)\]）]|([B-HJ-Z]){_ALONE}(?! ?=)"
    rf"|([AI]){_ALONE}(?! (?!because|since|as\b|which|is\b|(?:or|and) \(?[A-Z]\b)[a-z\d])"
    r"|([a-z])(?:\)|\.?[ }]{0,3}$))",
    re.MULTILINE,
)
_ANOTHER_LETTER = re.compile(
    r"[)$}]{0,2}(?:,? (?:or|and|&) (?:option )?| ?[/,;、或和] ?|[ \n])\(?([A-Z])\)?"
    r"(?=[,;/}$。]|\.(?! \w)| or | and | / | \(?[A-Z]\b| ?$)",
    re.MULTILINE,
)
_NO_LETTER = re.compile(r"(?i)\(?(?:none|neither|either|both|not|unknown|unclear|n/a|all of)\b")
_PICKS = r"(?i:\b(?:go(?:ing)? (?:with|for)|choose|pick|select|say|it is|it['’]s|must be|so|thus|therefore|hence))"
_IS_RIGHT = r"(?:is|seems|must be)(?: [a-z]+ly)?(?: the)? (?:correct|right|best|answer)\b"
_MENTIONED_LETTER = re.compile(
    r"(?<!\w)\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|(?<![\w(])(?<![-+*/] )([A-J])\)"
    rf"|(?:{_PICKS}[,:]? |\A )([A-J])(?=[.!,]?\s*\Z|, which)|(?<![\w/])(?<!or )(?<!and )([A-J])(?= {_IS_RIGHT})"
)
_APPROVES = re.compile(rf"{_IS_RIGHT}|\b(?:matches|fits|works)\b|{_PICKS},? (?:option |\()?[A-Z]\)?\W*\Z")
_OPENING_LETTER = re.compile(
    r"\s{0,9}(?:\(?([A-Z])(?:[):]|\.(?! ?[A-Z]\.))|\(?([A-Za-z])\)?\.?\s{0,9}\Z"
    r"|([A-Z])(?= *\n(?!\W{0,9}[A-Z]\W{0,9}(?:\n|\Z))))"
)
_OPTION_LINE = r"^[-* ]{0,4}\(?[A-Z][).:]"
_OPTIONS = re.compile(rf"(?:{_OPTION_LINE} [^\n]*+\n{{0,2}}){{2,}}", re.MULTILINE)
_END_OF_CLAUSE = re.compile(r"\n|[.!?] |。| (?:because|since|as|but|while|whereas|so)\b")
_REJECTED = re.compile(
    r"\)? (?:(?:is|was|seems|(?:would|can|must) be)(?: also| [a-z]+ly)? "
    r"(?:wrong|incorrect|false|not|too|unlikely|impossible|ruled out|eliminated|excluded|rejected)"
    r"|does not|(?:is|does)n['’]t|fails|(?:can|could)(?: ?not|n?['’]t) be (?:right|correct|true|it|the))\b"
)
_OFFERED_OPTION = re.compile(rf"{_OPTION_LINE}(?!{_REJECTED.pattern}).*\n?", re.MULTILINE)
_AFTER_REJECTION = re.compile(r"(?i)\b(?:eliminat|exclud|reject|discard|dismiss)\w* \Z")

_TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# "no" before a noun ("no one", "no evidence") answers nothing.
_OPENING_YES_NO = re.compile(r"(?i)(yes|true|false)\b(?! or\b|/)|(no)\b(?!-\w|/| (?!because|since|as\b|it\b|they\b)\w)")
_MENTIONED_YES_NO = re.compile(r"(?i)(?<!or )(?<!/)\b(?:(yes)\b(?! or\b|/)|(no)\b(?=[*\"]{0,3}(?:[.,!;\n]|\Z)))")
_VERDICT = re.compile(
    r"(?i)\b(?:it|this|that|statement|claim|assertion)(?: is|['’]s)(?: indeed| therefore)? \**(true|false)\**"
    r"(?=[.,!;\n]|\Z| because| since)"
)
_YES_AND_NO = re.compile(
    r"(?i)(?:both |either )?(?:(?:yes|true)(?: or | and | ?[/,;] ?|\.?\s)(?:no|false)"
    r"|(?:no|false)(?: or | and | ?[/,;] ?|\.?\s)(?:yes|true))\b(?![ -]\w)"
)

MAX_CONFUSIONS = 10  # pairs of labels that the figures list

# A word, a Chinese or Japanese character, or a sign that may tell labels apart, as in C++, A- and -1.
_TOKEN = re.compile(r"[^\W_\u3040-\u9fff]+|[^\s_*`\"“”\\-]|(?<=\w)-(?![\w-]| \w)|(?<![\w-])-(?=\d)|(?<=\d)-(?=\d)")
_NEGATION = re.compile(
    r"(?i)(?:\b(?:not|no|non|never|neither|nor|than|instead of)|n['’]t)"
    r"(?: (?:a|an|the|about|be|very|really|at all|think|it|it's|is|this))*[\s*`\"'“-]+\Z"
)
_ALTERNATIVE = re.compile(r"[\s*`\"'”“]*(?:[,;/|&]|,? ?(?:or|and))?[\s*`\"'”“]*")
_LOOKS_LIKE_LABEL = re.compile(r"(?![\[{])[^\n=;]{1,80}")


def _sole_letter(match: re.Match[str] | None) -> str | None:
    """The matched letter, or `NO_ANSWER` if a second one is offered with it."""
    if match is None:
        return None
    letter = first_group(match).upper()
    another = _ANOTHER_LETTER.match(match.string, match.end())
    return NO_ANSWER if another and another[1] != letter else letter


def _mentioned_letters(clause: str) -> set[str | None]:
    """The letters that a clause names as options, and does not reject."""
    return {
        _sole_letter(match)
        for match in _MENTIONED_LETTER.finditer(clause)
        if not _REJECTED.match(clause, match.end())
        and not _AFTER_REJECTION.search(clause, max(0, match.start() - 24), match.start())
        and not is_denied(clause, match.start())
    }


def _picked_option(options: re.Match[str]) -> str:
    """A list of the options picks none of them, unless it rejects all but one."""
    offered = _OFFERED_OPTION.findall(options[0])
    return offered[0] if len(offered) == 1 else ""


class ChoiceScorer(StatementScorer):
    """`(b)`, `B)` and `B` are equal. A reply that offers two letters gives no answer."""

    name = "choice"
    quotes = True
    advice = "Write one letter from A to Z, or choose another kind."

    def stated(self, statement: Statement) -> str | None:
        if _NO_LETTER.match(statement.opening):
            return NO_ANSWER
        return _sole_letter(_STATED_LETTER.match(statement.opening))

    def unstated(self, text: str) -> str | None:
        text = _OPTIONS.sub(_picked_option, text.replace("**", ""))
        clauses = [(own, letters) for own in _END_OF_CLAUSE.split(text) if (letters := _mentioned_letters(own))]
        opening = _OPENING_LETTER.match(text)
        if opening and not _REJECTED.match(text, opening.end()):
            return _sole_letter(opening) if not clauses or len(clauses[0][1]) == 1 else None
        # A clause that opens with an option, and does not approve of it, only describes it. That counts if it is alone.
        approved = [letters for own, letters in clauses if _APPROVES.search(own)]
        concluded = [letters for own, letters in clauses[-1:] if not _MENTIONED_LETTER.match(own.lstrip(" -*"))]
        picked = last(approved or concluded) or {letter for _, letters in clauses for letter in letters}
        return picked.pop() if len(picked) == 1 else None

    def normalise(self, answer: str) -> str | None:
        match = re.fullmatch(r"\(?([A-Za-z])[).]?", answer.strip())
        return match[1].upper() if match else None

    def read_gold(self, gold: str) -> str | None:
        return self.normalise(gold) or self.find(gold)  # "B) 14"

    def fits(self, answers: Sequence[str]) -> bool:
        letters = {self.normalise(answer) or "" for answer in answers}
        # Options start at A. Late letters without early ones, such as Y and N or S, M and L, are labels.
        return bool(letters) and "" not in letters and (max(letters) <= "J" or min(letters) <= "D")


class YesNoScorer(StatementScorer):
    """`True` equals `yes`, and `False` equals `no`."""

    name = "yes_no"
    # "No, that is wrong." rejects the question's claim, and not its own answer.
    unasserted = re.compile(
        rf"{UNASSERTED.pattern}|(?:(?<=\b[Nn]o)|(?<=[Ff]alse))(?<!ly no)(?=[.,] [Tt]hat)(?:{REJECTION})", re.MULTILINE
    )
    advice = "Write yes, no, true or false, or choose the kind label."

    def stated(self, statement: Statement) -> str | None:
        if _YES_AND_NO.match(statement.opening):
            return NO_ANSWER
        return self.normalise(first_group(_OPENING_YES_NO.match(statement.opening)))

    def unstated(self, text: str) -> str | None:
        opening = text.lstrip(" \n*\"'")
        if _YES_AND_NO.match(opening):
            return None
        verdict = last(match for match in _VERDICT.finditer(text) if not is_denied(text, match.start()))
        mention = _OPENING_YES_NO.match(opening) or last(_MENTIONED_YES_NO.finditer(text))
        return self.normalise(first_group(mention or verdict))

    def normalise(self, answer: str) -> str | None:
        return _TRUTH.get(answer.strip().lower().rstrip("."))

    def read_gold(self, gold: str) -> str | None:
        return self.normalise(gold) or self.find(gold)  # "Yes, it floats."


def label_key(label: str) -> str:
    """The text that all spellings of one label have in common."""
    folded = unicodedata.normalize("NFC", unwrap(label)).casefold()
    return "".join(_TOKEN.findall(folded)).strip("'").rstrip(".!?") or label.strip()


def label_set(answers: Iterable[str]) -> list[str]:
    """The commonest spelling of each label in a column of answers, sorted."""
    counts = Counter(answer.strip() for answer in answers if answer.strip())
    rarest_first = sorted(counts, key=lambda label: (counts[label], label))
    return sorted({label_key(label): label for label in rarest_first}.values())


class _Mention(NamedTuple):
    label: str
    start: int
    end: int


class LabelScorer(StatementScorer):
    """Case, underscores, hyphens and spacing do not matter. A reply that names no one label of the set is unparsed.

    Without a set of labels, the answer is found as for the kind `text`.
    """

    name = "label"
    statement = re.compile(
        rf"{STATEMENT.pattern}|(?i:\b(?:label|category|class|classification|intent)[*\"]{{0,2}}(?: is\b| ?:))",
        re.MULTILINE,
    )

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        if isinstance(labels, str):
            raise ValueError(f"The labels must be a list, not the string {shown(labels)}.")
        self._spellings = {label_key(label): label for label in labels or ()}
        # A longer label counts only as a whole line, since its prefixes would take the square of its length.
        short = [key for key in self._spellings if len(key) <= WINDOW]
        self._prefixes = {key[:length] for key in short for length in range(1, len(key) + 1)}

    def _mentions(self, text: str) -> list[_Mention]:
        """The labels that `text` names and does not deny. Of two that overlap, the earlier and longer counts."""
        tokens, found, taken = list(_TOKEN.finditer(text)), [], 0
        for first, token in enumerate(tokens):
            start, key, mention = token.start(), "", None
            for index in range(first, len(tokens)) if start >= taken else ():
                key += tokens[index][0].casefold()
                if key not in self._prefixes:
                    break
                if key in self._spellings:
                    mention = _Mention(self._spellings[key], start, tokens[index].end())
            if mention is None:
                continue
            taken = mention.end
            before, written, after = text[max(0, start - 40) : start], text[start:taken], text[taken : taken + 2]
            in_longer_name = re.search(r"\w[_'’-]\Z", before) or re.match(r"_[^\W_]", after)
            ordinary_word = written in ("a", "A", "I", "no", "No") and re.match(r" [a-z]", after)
            if not (in_longer_name or ordinary_word or _NEGATION.search(before) or is_denied(text, start)):
                found.append(mention)
        return found

    def _sole_label(self, text: str) -> str | None:
        labels = {mention.label for mention in self._mentions(text)}
        return labels.pop() if len(labels) == 1 else None

    def find(self, text: str) -> str | None:
        text = unicodedata.normalize("NFC", text)
        if not self._spellings:
            return TextScorer().find(text)
        return self._spellings.get(label_key(text)) or super().find(text)

    def stated(self, statement: Statement) -> str | None:
        line = statement.text[:WINDOW].lstrip(" \n:*").partition("\n")[0]
        if label := self._spellings.get(label_key(line)):
            return label
        sentence = END_OF_SENTENCE.split(statement.opening, maxsplit=1)[0]
        mentions = self._mentions(sentence)
        if mentions and mentions[0].start == 0:
            first, others = mentions[0], mentions[1:]
            hedged = others and _ALTERNATIVE.fullmatch(sentence[first.end : others[0].start])
            return NO_ANSWER if hedged else first.label
        # A few words that are no label are an answer outside the set. More are a remark: "The answer is hard to find".
        outside = statement.enclosed or 0 < len(sentence.split()) <= 3
        return self._sole_label(sentence) or (NO_ANSWER if mentions or outside else None)

    def unstated(self, text: str) -> str | None:
        lines = text.strip().split("\n")
        alone = {label for line in lines if (label := self._spellings.get(label_key(line)))}
        opening, *later = (self._spellings.get(label_key(own)) for own in END_OF_SENTENCE.split(lines[0]))
        if alone:
            return alone.pop() if len(alone) == 1 else None
        return opening if opening and set(later) <= {opening, None} else self._sole_label(text)

    def normalise(self, answer: str) -> str | None:
        key = label_key(answer)
        return self._spellings.get(key) if self._spellings else key or None

    def fits(self, answers: Sequence[str]) -> bool:
        spellings = set(answers)
        if not all(_LOOKS_LIKE_LABEL.fullmatch(answer) and len(answer.split()) <= 10 for answer in spellings):
            return False
        keys = {answer: label_key(answer) for answer in spellings}
        counts = Counter(keys[answer] for answer in answers)
        numbers = sum(bool(NUMBER.fullmatch(plain_numbers(answer))) for answer in answers)
        # The share of rows whose answer is seen once estimates how often a new row would fall outside the set.
        seen_once = sum(count == 1 for count in counts.values())
        repeated = len(answers) >= len(counts) * (2 if len(counts) <= 10 else 4)
        return len(counts) > 1 and repeated and seen_once <= len(answers) / 10 and numbers <= len(answers) / 2

    def check(self, row: Row) -> None:
        for gold in gold_answers(row):
            if self._spellings and self.normalise(gold) is None:
                raise ValueError(
                    f"the answer {shown(gold)} is not one of the {len(self._spellings)} labels "
                    f"{shown(list(self._spellings.values()))}. Correct it, or add it to them."
                )
        super().check(row)

    def reply(self, answer: str, rationale: str | None) -> str:
        label = self._spellings.get(label_key(answer), answer)
        return super().reply(label, rationale) if (rationale or "").strip() else label

    def value(self, answer: str) -> str:
        return self.reply(answer, None)

    def instruction(self) -> str:
        labels = self._spellings.values()
        separator = "; " if any("," in label for label in labels) else ", "
        return f"Answer with exactly one of these labels: {separator.join(labels)}" if labels else ""

    def figures(self, pairs: Sequence[tuple[str | None, str]]) -> dict[str, Any]:
        if not pairs:
            return {}
        written = label_set(label for pair in pairs for label in pair if label)
        spellings = {label_key(label): label for label in written} | self._spellings
        golds = [spellings.get(label_key(gold), gold) for _, gold in pairs]
        answers = [spellings[label_key(answer)] if answer and self.normalise(answer) else None for answer, _ in pairs]
        counts = Counter(zip(golds, answers, strict=True))
        uses = Counter(label for label in (*golds, *answers) if label is not None)  # F1's denominator
        confusions = [[gold, answer, count] for (gold, answer), count in counts.most_common() if gold != answer]
        return {
            "macro_f1": sum(2 * counts[label, label] / uses[label] for label in uses) / len(uses),
            "confusions": confusions[:MAX_CONFUSIONS],
        }
