"""Settling the kind of a source's answers, and checking each gold answer against it."""

import re
from collections import Counter

from ..scoring import check_kind, infer_kind, label_set, make_scorer
from .values import Row, located, quoted

_PLAIN_KINDS = ("number", "choice", "yes_no")
_INTEGER = re.compile(r"-?\d{1,18}(?:\.0+)?(?:[eE]\+?0+)?")
_FEW_CLASSES = 20

_DIGITS = re.compile(r"\d[\d.,]*\d")
_THREE_AFTER_THE_MARK = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # 1.234 and 1,234 are thousands, or decimals
_SHOWS_DECIMAL_MARK = {
    ",": re.compile(r"[\d.]+,\d+|\d+(?:\.\d{3}){2,}"),  # 2,5 and 1.200,50 and 1.200.000
    ".": re.compile(r"[\d,]+\.\d+|\d+(?:,\d{3}){2,}"),
}


def settle_kinds(rows: list[Row], places: list[str], kind: str | None, classes: str | None, is_marked: bool) -> None:
    """Set each row's kind.

    Args:
        rows: The rows, which are changed in place.
        places: Where each row stands, for a message.
        kind: The kind that was given. Default: the rows' own if all have one, or else what the answers suggest.
        classes: What says that the answers are classes: the column's `type`, its `name`, or None.
        is_marked: Whether replies will be marked by the kind, and not by a user's scorer.
    """
    if kind is None and not all(row["kind"] for row in rows):
        answered = [(row["answer"], place) for row, place in zip(rows, places, strict=True) if row["answer"]]
        kind = _inferred_kind(answered, classes, is_marked) if answered else "text"
        # The answer `7` may have the alias `seven of them`.
        aliases = [alias for row in rows for alias in row.get("aliases", ())]
        if aliases and (kind == "label" or not all(map(make_scorer(kind).read_gold, aliases))):
            kind = "text"
    if kind is not None:
        check_kind(kind)
    for row in rows:
        row["kind"] = (kind or row["kind"]) if row["answer"] else "text"


def _inferred_kind(answered: list[tuple[str, str]], classes: str | None, is_marked: bool) -> str:
    counts = Counter(answer for answer, _ in answered)
    kind = infer_kind(answer for answer, _ in answered)
    if kind == "number" and classes == "type":
        return "label"
    if kind == "number" and classes and all(map(_INTEGER.fullmatch, counts)) and 2 * len(counts) <= len(answered):
        values = set(map(float, counts))
        if len(values) == len(counts) and (len(values) <= _FEW_CLASSES or max(values) - min(values) < 2 * len(values)):
            return "label"
        if is_marked:
            raise ValueError(
                f"{answered[0][1]}: the {len(counts)} different answers, such as {quoted(answered[0][0])}, may be "
                "classes or amounts. Give --kind label or --kind number."
            )
    if kind in (*_PLAIN_KINDS, "json"):
        return kind
    kinds = {answer: infer_kind([answer]) for answer in counts}
    usual, count = Counter(kinds[answer] for answer, _ in answered).most_common(1)[0]
    if classes and all(len(answer.split()) <= 8 for answer in counts):
        kind = "label"
        if usual != "number" or classes == "type":  # among numbered classes, a word may be NaN or a spreadsheet's error
            return kind
    is_mistake = usual in (*_PLAIN_KINDS, "json") and (usual, kind) != ("number", "math")
    if is_marked and is_mistake and count > len(answered) / 2:
        for answer, place in answered:
            is_class = kind == "label" and usual != "number" and counts[answer] > 1  # such as maybe beside yes and no
            if kinds[answer] != usual and not is_class:
                raise ValueError(
                    f"{place}: the answer {quoted(answer)} is not of the kind {usual}, as most are. Correct it, or "
                    f"give --kind {kind} to compare all answers as {kind}."
                )
    return kind


def settle_decimal_mark(rows: list[Row], places: list[str], decimal_mark: str | None) -> None:
    """Rewrite numbers such as `1.234` for the mark that the user named. With none, stop where one may be misread."""
    numeric = [(row, place) for row, place in zip(rows, places, strict=True) if row["kind"] == "number"]
    if decimal_mark == ",":
        for row, _ in numeric:
            row["answer"] = _DIGITS.sub(_with_decimal_point, row["answer"])
            if "aliases" in row:
                row["aliases"] = [_DIGITS.sub(_with_decimal_point, alias) for alias in row["aliases"]]
    if decimal_mark is not None:
        return
    numbers = [(number, place) for row, place in numeric for number in _DIGITS.findall(row["answer"])]
    clear = [number for number, _ in numbers if not _THREE_AFTER_THE_MARK.fullmatch(number)]
    comma, point = (next(filter(_SHOWS_DECIMAL_MARK[mark].fullmatch, clear), None) for mark in ",.")
    for number, place in numbers:
        if not (match := _THREE_AFTER_THE_MARK.fullmatch(number)):
            continue
        # A decimal seldom keeps a zero in its third place.
        if comma or (match[1] == "." and number.endswith("0") and not point):
            beside = f", since {comma} stands beside it" if comma else ""
            raise ValueError(
                f"{place}: {number} may mean {number.replace(match[1], '')} or {float(number.replace(',', '.')):g}"
                f"{beside}. Give --decimal-mark , or --decimal-mark . to say which mark comes before decimals."
            )


def _with_decimal_point(number: re.Match[str]) -> str:
    if not re.fullmatch(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?", number[0]):
        return number[0]
    return number[0].replace(".", "").replace(",", ".")


def check_answers(rows: list[Row], places: list[str]) -> None:
    """Stop at a gold answer that no reply could match."""
    labels = label_set(row["answer"] for row in rows if row["kind"] == "label")
    scorers = {kind: make_scorer(kind, labels if kind == "label" else None) for kind in {row["kind"] for row in rows}}
    for row, place in zip(rows, places, strict=True):
        with located(place):
            scorers[row["kind"]].check(row)
