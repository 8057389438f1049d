"""Finding where a reply may take its answer back: it denies something, or offers one thing or another.

Each finding is the text before the word that shows it, the text after it, and the position at which its clause ends.
"""

import re
from collections import deque
from collections.abc import Iterator

_MOST_FINDINGS = 10  # only the last so many of a reply are read
_REACH = 1000  # characters on each side

_MAYBE = r"(?:maybe|perhaps|possibly|probably)"
_MIGHT_BE = r"(?:it )?(?:could|might|may) be"
_OR = rf"(?:\b[Oo]r(?:,? (?:else|{_MAYBE}|even|it is|it['’]s|{_MIGHT_BE}|the))*|[,(] ?(?:{_MAYBE}|{_MIGHT_BE}))"
_IS = r"(?: is|['’]s| was| must be| were)"
BOUND = r"(?:[a-z]{2,9}er|less|more) than|at least|at most|up to|over|under|above|below"
_NOT = r"\b(?:[Nn]ot|NOT|never|cannot|[Nn]either|nor|[Hh]ardly|[Ff]ar from|unlikely|(?<=I )doubt|rul(?:es?|ed|ing) out)"
DENIAL = (
    rf"(?:{_NOT}|n['’]t|≠|\\neq?|\b(?:anything but|(?:other|rather) than|instead of)"
    rf"|(?:\A|\b(?:[Aa]nswer|[Ii]t)(?:{_IS}|[:*]{{1,3}})(?: [a-z]{{2,9}}ly| just| much)? )(?i:{BOUND}))"
    r"\*{0,2}(?: (?:be|equal to|equals?|really|think|believe|say|that|it|it['’]s|is|the|final))*+"
)
_IS_NOT = r"(?:(?: is|['’]s) not| isn['’]t| (?:can|could)(?: ?not|n?['’]t) be)"
_ON_REFLECTION = r"(?:(?i:actually|wait|but|however|sorry)(?:,? no)?,? |No, )"
REJECTION = (
    rf"{_IS_NOT} the (?:right |correct )?answer\b"
    rf"|(?:,? which| that|[.,] {_ON_REFLECTION}{{0,3}}[Tt]hat|,)?"
    rf"(?:(?:{_IS}| would be| can be) (?:wrong|incorrect|ruled out)|{_IS_NOT} (?:right|correct))(?=[.!]|\s*+\Z)"
)
_DENIES = re.compile(rf"{DENIAL}[ :]|(?P<backwards>{REJECTION})")
# The speaker's own negation reaches further than that of "The one that is not a fish is B".
_DENIED = re.compile(
    rf"(?:\b(?:I|[Ww]e)\b[a-z'’ ]{{0,12}}(?:{_NOT}|n['’]t)(?: (?!(?:and|but|so|because|which)\b)[\w'’]+){{0,5}}"
    rf"|(?:{_NOT}|n['’]t)(?: (?:be|seem|look|sound|(?!only)[a-z]+ly))?)[ *`\"'“]+\Z"
)
_CORRECTS = re.compile(
    rf"\b(?:{_ON_REFLECTION}{{1,3}}it{_IS}|[Ii]t{_IS}(?= actually)|{_ON_REFLECTION}?[Aa]ctually,?) (?:really )?"
)
_CONTRASTS = re.compile(r"(?:,|,? and|,? but) not | \(not | (?:rather than|instead of) ")
_OFFERS = re.compile(rf"{_OR}(?: ?\}}|,)?\s(?!\W{{0,3}}approx|about|roughly|equivalently|in )")
_BREAK = r"\n|[.!?;:] |。| (?:because|since|as|but|so|when|if|while)\b"
_CLAUSE_START, _CLAUSE_END = re.compile(_BREAK), re.compile(rf"{_BREAK}|, |\Z")
# What a reply only supposes, or reports of others.
_SUPPOSES = (
    r"(?i:\b(?:if|whether|suppose|assum(?:e|ing)|(?:many|some|people|others|they|you|one)"
    r"(?: might| may| would| could| often)? (?:think|say|believe|claim|guess))(?: that)?) "
)
_A_FEW_WORDS = r"(?: (?!then\b|but\b|\S{0,9}\\boxed)(?:[^\s.,;]|[.,]\d){1,80}){1,4}"
SUPPOSED_ANSWER = re.compile(rf"{_SUPPOSES}the (?:\w+ )?answer{_IS}{_A_FEW_WORDS}")
UNASSERTED = re.compile(
    rf"{_SUPPOSES}(?:it|this|that|the(?: [a-z]+){{1,2}}|option [A-Z]){_IS}{_A_FEW_WORDS}"
    r"|(?:^|(?<=[.!?] ))(?:Is|Are|Was|Do|Does|Can|Could|Would|Should|How|What|Which)\b(?:[^\n.?]|\.\d){0,200}\?",
    re.MULTILINE,
)
_UNIT = r"(?P<unit>%| (?!or\b|and\b)[a-z]{2,})"
_AMOUNT = re.compile(rf"\W{{0,3}}\d(?:(?P<sum>[-+*/x×\d\s.,%$()]{{2,60}}=)|[\d.,/]*+[}}$*]*+{_UNIT}?)")
_ENDS_WITH_AMOUNT = re.compile(rf"[\d}}$)][}}$*]*+{_UNIT}?(?: \\text\{{)?\Z")

# What may stand between two items of a list: delimiters, a comma, "and" or "or", and the variable of a root.
_DELIMITERS = r"(?:[ $*`]|\\[()\[\],;! ]|\\q?quad|\\text\{|\})*+"
_JOINS = rf"(?:[,;/]?\s*+{_DELIMITERS}\(?(?:and|{_OR})\b|[,;/]){_DELIMITERS}\s*+"
LISTS_BOXES = re.compile(rf"{_DELIMITERS}(?:(?:[a-z]+ (?=or ))?{_JOINS}{_DELIMITERS}(?:\w(?:_\S{{1,3}})? ?= ?)?)?")
LISTS_VALUES = re.compile(rf"[\s.]*+(?:{_JOINS})?")


def _clause_before(text: str, position: int) -> str:
    return _CLAUSE_START.split(text[max(0, position - _REACH) : position].rstrip(" \n.,;("))[-1]


def _after(text: str, position: int) -> tuple[str, int]:
    end = _CLAUSE_END.search(text, position)
    return text[position : position + _REACH], end.end() if end else len(text)


def denials(text: str) -> Iterator[tuple[str, str, int]]:
    """Of "not 12", the text after. Of "12 is wrong", the text before. The other is empty."""
    for match in deque(_DENIES.finditer(text), maxlen=_MOST_FINDINGS):
        if match["backwards"]:
            yield _clause_before(text, match.start()).rpartition(", ")[2], "", match.end()
        else:
            yield "", *_after(text, match.end())


def is_denied(text: str, position: int) -> bool:
    """Whether a negation comes a few words before `position` in its clause, as in "I would not call it"."""
    return bool(_DENIED.search(text, max(0, position - 80), position))


def corrections(text: str) -> Iterator[tuple[str, str, int]]:
    """Each change of mind, as in "12, but it is really 13"."""
    for match in deque(_CORRECTS.finditer(text), maxlen=_MOST_FINDINGS):
        yield _clause_before(text, match.start()), *_after(text, match.end())


def contrasts(text: str) -> Iterator[tuple[str, str, int]]:
    """Each denial that follows what it is contrasted with, as in "12, not 13"."""
    for match in deque(_CONTRASTS.finditer(text), maxlen=_MOST_FINDINGS):
        yield _clause_before(text, match.start()), *_after(text, match.end())


def hedges(text: str) -> Iterator[tuple[str, str, int]]:
    """Each "or" that offers another answer."""
    for match in deque(_OFFERS.finditer(text), maxlen=_MOST_FINDINGS):
        before, (after, end) = _clause_before(text, match.start()), _after(text, match.end())
        if not _restates(before, after):
            yield before, after, end


def _restates(before: str, after: str) -> bool:
    """As in "120 minutes or 2 hours", "0.5 or 50%", "1/3 or 0.33" and "twice as many, or 2 * 6 = 12"."""
    if not (amount := _AMOUNT.match(after)):
        return False
    if amount["sum"] or not (earlier := _ENDS_WITH_AMOUNT.search(before[-40:])):
        return True
    if re.search(r"\.\d", amount[0]) and re.search(r"frac|sqrt|pi\b|\d/\d", before[-40:]):
        return True
    return amount["unit"] not in (None, earlier["unit"]) and bool(earlier["unit"] or amount["unit"] in ("%", " dozen"))
