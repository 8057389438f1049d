"""From records with any columns to checked rows of question, answer and rationale."""

import math
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..answers import KINDS, check_kind, extract_answer, infer_kind, normalise_answer
from .files import Records, column_key

FIELDS = ("id", "question", "answer", "rationale", "kind")
Row = dict[str, Any]
MAX_TEXT_CHARACTERS = 1_000_000

_FINAL_ANSWER = re.compile(r"^#### ?(?=[^#\n]+\Z)", re.MULTILINE)  # as in GSM8K
_CALCULATOR_NOTE = re.compile(r"<<([^<>\n]{0,200})>>")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d\d0")  # a decimal seldom keeps a zero in its third place
_OPTION_LETTER = re.compile(r"\(?[A-J][).]\s*")


@dataclass(frozen=True)
class Columns:
    question: str = "question"
    answer: str = "answer"
    rationale: str | None = None  # None takes a column named "rationale", if there is one


def check_text(text: str, what: str) -> None:
    """Refuse text that is past the limit, or that no tokenizer can encode. `what` names it, as in "the question"."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} holds half of a character (the lone surrogate {text[error.start]!a}) "
            f"at position {error.start + 1}. Remove it."
        ) from None


def make_rows(
    records: Records, source: str, columns: Columns, kind: str | None, keep_columns: bool = False
) -> list[Row]:
    rows, places, names = [], [], set()
    for where, record in records:
        try:
            if not isinstance(record, dict):
                raise ValueError("expected an object with a question and an answer.")
            kept = {"columns": record} if keep_columns else {}
            record = {column_key(name): value for name, value in record.items()}
            names |= set(record)
            rows.append(_row(record, columns) | kept)
        except ValueError as error:
            raise ValueError(f"{source}, {where}: {error}") from None
        places.append(f"{source}, {where}")
    if not rows:
        raise ValueError(f"{source} has no rows.")
    if columns.rationale and column_key(columns.rationale) not in names:
        raise ValueError(f"{source}: {_no_column('rationale', columns.rationale, sorted(names))}")

    if len({row["id"] for row in rows} - {""}) < len(rows):
        for number, row in enumerate(rows, 1):
            row["id"] = str(number)
    if kind is not None or not all(row["kind"] in KINDS for row in rows):
        kind = kind or _inferred_kind([row["answer"] for row in rows], places)
        check_kind(kind)
    for row, place in zip(rows, places, strict=True):
        row["kind"] = kind or row["kind"]
        if not (normalise_answer(row["answer"], row["kind"]) or extract_answer(row["answer"], row["kind"])):
            raise ValueError(f"{place}: the answer {row['answer']!r} is not of the kind {row['kind']}.")
    _warn_of_thousands_points(rows, places)
    return rows


def _warn_of_thousands_points(rows: list[Row], places: list[str]) -> None:
    for row, place in zip(rows, places, strict=True):
        if row["kind"] == "number" and _THOUSANDS_POINT.fullmatch(row["answer"]):
            answer = row["answer"]
            message = f"{place}: the answer {answer!r} is read as {float(answer):g}. If the point marks thousands"
            warnings.warn(f"{message}, write {answer.replace('.', '')}.", stacklevel=4)
            return


def _row(record: dict[str, Any], columns: Columns) -> Row:
    row = {}
    for role, name in (("question", columns.question), ("answer", columns.answer)):
        if column_key(name) not in record:
            raise ValueError(_no_column(role, name, list(record)))
        row[role] = _text(record[column_key(name)], role)
        if not row[role]:
            raise ValueError(f"the {role} is empty.")
    steps = record.get(column_key(columns.rationale or "rationale"))
    rationale = "\n".join(_text(step, "rationale") for step in (steps if isinstance(steps, list) else [steps]))

    *worked, row["answer"] = _FINAL_ANSWER.split(row["answer"])
    if worked and not rationale:
        # No chat model writes calculator notes. A rationale that is nothing else keeps their sums.
        rationale = _CALCULATOR_NOTE.sub("", worked[0]).strip() or _CALCULATOR_NOTE.sub(r"\1", worked[0]).strip()
    if (options := record.get("options")) and isinstance(options, list):
        row["question"] += "\nOptions:\n" + _lettered([_text(option, "option") for option in options])
    extras = {name: str(record[name]).strip() if record.get(name) is not None else "" for name in ("id", "kind")}
    return row | extras | {"rationale": rationale or None}


def _lettered(options: list[str]) -> str:
    letters = [chr(ord("A") + i) for i in range(len(options))]
    marks = [_OPTION_LETTER.match(option) for option in options]
    if all(mark and letter in mark[0] for mark, letter in zip(marks, letters, strict=True)):
        options = [_OPTION_LETTER.sub("", option, count=1) for option in options]
    return "\n".join(f"({letter}) {option}" for letter, option in zip(letters, options, strict=True))


def _text(value: Any, role: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"the {role} must be text or a number, not a {type(value).__name__}.")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()


def _no_column(role: str, name: str, found: list[str]) -> str:
    return f"no column {name!r} among {str(found)[:200]}. Name the {role}'s column with --{role}-column."


def _inferred_kind(answers: list[str], places: list[str]) -> str:
    kind = infer_kind(answers)
    if kind == "text":
        kinds = [infer_kind([answer]) for answer in answers]
        usual, count = Counter(kinds).most_common(1)[0]
        if usual != "text" and count > len(answers) / 2:
            odd = next(i for i, own in enumerate(kinds) if own != usual)
            warnings.warn(
                f"{places[odd]}: the answer {answers[odd]!r} is not of the kind {usual}, as most are, so all are "
                "compared as text. Correct it, or give --kind.",
                stacklevel=4,
            )
    return kind
