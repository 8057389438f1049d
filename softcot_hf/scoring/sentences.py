"""Recognising a short answer inside an English sentence: "The company is J. P. Morgan."

Merely containing the answer is not enough, or a reply that lists every candidate would always be right.
"""

import re

MAX_WORDS = 8  # a longer gold answer must be the whole answer
MAX_CHARACTERS = 1000  # from the end of the reply

# A stop after one or two letters is taken for an abbreviation: J. P. Morgan, St. Louis.
_SENTENCE_END = re.compile(r"(?:(?<=[\w*`\"”)]{3})|(?<=\d))(?<![*`\"][A-Z])(?<!Mrs)(?<!Prof)\. (?=[A-Z])|\n+")
# These words mark the two ends of the answer, so that "York" is not found in "New York".
_VERB = r"is|are|was|were|[a-z]{2,}ed|wrote|won|made|built|bought|sold|said|led|took|gave|found|sang|drew"
_LEADS_TO = re.compile(
    rf"(?:(?:\b(?:{_VERB}|be|say|by|in|at|on|to|from|for|as|with|[a-z]+ of)|['’]s|:) "
    r"|\A(?:(?:So|Thus|Therefore|Hence),? )?)(?:(?i:the|an?) )?[*\"“'`]{0,3}\Z"
)
_LEADS_ON = re.compile(
    r"[*\"”'`]{0,3}(?:[.!]?\Z|,? (?:who|which|because)\b|, (?:an?|the) "
    rf"| (?:{_VERB}|has|had|did)\b)"
)
_DOUBT = re.compile(
    r"(?i)\b(?:not|no|never|neither|nor|cannot|or|either|whether|if|unlike|except|than|instead|wrong|incorrect"
    r"|unlikely|doubt|maybe|perhaps|possibly|could|might|but|also)\b|n['’]t\b|\?"
)
_LIST_BEFORE = re.compile(r"\b(?:is|are|was|were|be|include)\b.*(?:,| and)(?: \w+){0,3} \Z")
_LIST_AFTER = re.compile(r", [^,]{1,40}(?:,| and )")
_REMARK = re.compile(r"(?:It|Its|He|His|She|Her|They|Their|This|That)\b")


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text)


def _lead_up(sentence: str, answer: re.Pattern[str]) -> str | None:
    """What comes before the answer, if the sentence asserts it."""
    for match in answer.finditer(sentence):
        before, after = sentence[: match.start()], sentence[match.end() :].removeprefix(".")
        if _LEADS_TO.search(before) and _LEADS_ON.match(after):
            doubtful = _DOUBT.search(f"{before} {after}") or _LIST_BEFORE.search(before) or _LIST_AFTER.match(after)
            return None if doubtful else before
    return None


def asserts(text: str, answer: str) -> bool:
    """Whether `text` ends by asserting `answer`, and neither denies it nor offers others. Remarks on it may follow."""
    if not 0 < len(answer.split()) <= MAX_WORDS:
        return False
    pattern = re.compile(r"\s+".join(map(re.escape, answer.split())), re.IGNORECASE)
    said = [sentence.strip() for sentence in sentences(text.strip()[-MAX_CHARACTERS:])]
    for sentence in reversed(said):
        before = _lead_up(sentence, pattern)
        if before is not None:
            if not before.strip("*\"“'`") and len(sentence.split()) == len(answer.split()) and len(said) > 1:
                return False  # alone on a line, it may be one item of a list
            # "It is Paris. It is Rome."
            rivals = (other[len(before) :] for other in said if before and other.startswith(before))
            return not any(re.match(r"[A-Z\d]", rival) and not pattern.match(rival) for rival in rivals)
        if not _REMARK.match(sentence) or _DOUBT.search(sentence):
            break
    return False
