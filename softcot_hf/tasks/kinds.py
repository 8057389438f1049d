"""Settling the kind of a source's answers, and checking each gold answer against it."""

import re
from collections import Counter

from ..scoring import check_kind, infer_kind, label_set, make_scorer
from .values import Row, located, quoted, warn

_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d\d0")  # a decimal seldom keeps a zero in its third place
_PLAIN_KINDS = ("number", "choice", "yes_no")


def settle_kinds(rows: list[Row], places: list[str], kind: str | None, has_labels: bool) -> None:
    """Set each row's kind: the one given, or else the rows' own if all have one, or else what the answers suggest."""
    if kind is None and not all(row["kind"] for row in rows):
        answered = [(row["answer"], place) for row, place in zip(rows, places, strict=True) if row["answer"]]
        kind = _inferred_kind(answered, has_labels) if answered else "text"
        # The answer `7` may have the alias `seven of them`.
        aliases = [alias for row in rows for alias in row.get("aliases", ())]
        if aliases and (kind == "label" or not all(map(make_scorer(kind).read_gold, aliases))):
            kind = "text"
    if kind is not None:
        check_kind(kind)
    for row in rows:
        row["kind"] = (kind or row["kind"]) if row["answer"] else "text"


def _inferred_kind(answered: list[tuple[str, str]], has_labels: bool) -> str:
    kind = infer_kind(answer for answer, _ in answered)
    if kind in (*_PLAIN_KINDS, "json"):
        return kind
    if has_labels and all(len(answer.split()) <= 8 for answer, _ in answered):
        return "label"
    kinds = {answer: infer_kind([answer]) for answer in dict(answered)}
    usual, count = Counter(kinds[answer] for answer, _ in answered).most_common(1)[0]
    is_mistake = usual in (*_PLAIN_KINDS, "json") and (usual, kind) != ("number", "math")
    if is_mistake and count > len(answered) / 2:
        for answer, place in answered:
            if kinds[answer] != usual:
                warn(
                    f"{place}: the answer {quoted(answer)} is not of the kind {usual}, as most are, so all are "
                    f"compared as {kind}. Correct it, or give --kind."
                )
                break
    return kind


def check_answers(rows: list[Row], places: list[str]) -> None:
    """Stop at a gold answer that no reply could match, and warn of the first number that may be misread."""
    labels = label_set(row["answer"] for row in rows if row["kind"] == "label")
    scorers = {kind: make_scorer(kind, labels if kind == "label" else None) for kind in {row["kind"] for row in rows}}
    warned = False
    for row, place in zip(rows, places, strict=True):
        with located(place):
            scorers[row["kind"]].check(row)
        if not warned and row["kind"] == "number" and _THOUSANDS_POINT.fullmatch(answer := row["answer"]):
            message = f"{place}: the answer {answer!r} is read as {float(answer):g}. If the point marks thousands"
            warn(f"{message}, write {answer.replace('.', '')}.")
            warned = True
