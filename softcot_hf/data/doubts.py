"""Stopping at a table that could be meant in more than one way, with the option that settles it."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..scoring import infer_kind, label_set, make_scorer
from . import names
from .layout import Layout, answer_columns
from .splits import row_key
from .values import MAX_DEPTH, Record, Row, as_lines, is_list, is_nested, located, quoted

_TOTAL = re.compile(r"(?:grand |sub-? ?)?totals?:?|(?:sum|summe|gesamt|合计|合計):?", re.IGNORECASE)
_IDENTIFIER = re.compile(r"^(?:_|Unnamed: |$)|(?:\b|_|[a-z](?=I))(?:id|ID|Id|idx|url|type|hash)s?$")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")  # Chinese and Japanese put no space between words
_MOST_WORDS_IN_A_FACT = 5
_VERDICTS = {"accept", "reject", "ignore"}  # what annotation tools write in a column named answer
_REJECTIONS = {"no", "false", "0", "0.0", "-1", "bad", "down", "reject", "rejected", "ignore"}


def check_totals(records: list[Record], places: list[str], layout: Layout) -> None:
    """A spreadsheet's sum would be read as a question."""
    if layout.before or layout.after or len(layout.in_template) == 1:
        return
    for record, place in zip(records, places, strict=True):
        asked = record.get(layout.question or "")
        cells = [asked] if isinstance(asked, str) and asked.strip() else record.values()
        cell = next((cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()), "")
        if _TOTAL.fullmatch(cell) and (record is records[-1] or names.is_number(str(record.get(layout.answer or "")))):
            raise ValueError(
                f"{place}: {quoted(cell)} looks like a row of totals. Delete this row. If it is a question, give "
                f"--question-template '{{{layout.question or 'question'}}}'."
            )


@dataclass
class Reading:
    """A table's records, the rows that were made from them, and each column's name as the data spells it."""

    records: list[Record]
    rows: list[Row]
    places: list[str]
    layout: Layout
    spelled: dict[str, str]

    @property
    def unused(self) -> list[str]:
        used = self.layout.used
        return [key for key in self.spelled if key not in used]

    def check_ratings(self) -> None:
        """A reply or an annotation that someone rejected would be imitated."""
        has_replies = any("completion" in row for row in self.rows)
        is_rated = has_replies or names.bare_name(self.layout.answer) in names.REPLIES
        ratings = names.find_all(names.RATINGS, self.unused) if is_rated else []
        if "answer" in self.unused and set(self._cells("answer")) <= _VERDICTS:
            ratings.append("answer")
        for key in ratings:
            cells = self._cells(key)
            rejected = [i for i, cell in enumerate(cells) if cell.lower() in _REJECTIONS]
            # Beside a plain answer, words in a column such as `label` are more often its topic.
            different = [
                i for i, cell in enumerate(cells) if cell != cells[0] and (has_replies or names.is_number(cell))
            ]
            if rows := rejected or different:
                raise ValueError(
                    f"{self.places[rows[0]]}: the column {self.spelled[key]!r} seems to rate the replies, and is "
                    f"{quoted(cells[rows[0]])} here, so rejected replies would be imitated. Keep only the good rows. "
                    f"If all are good, give {self._flag('ignore-columns', key)}."
                )

    def check_answer_column(self) -> None:
        """The column that was found by its name may not be the answer."""
        if (column := self.layout.answer) is None:
            return
        answers, name = self._cells(column), self.spelled[column]
        others = [key for key in self.unused if not self._is_metadata(key)]
        if len(answers) > 1 and (len(set(answers)) == 1 or set(answers) <= _VERDICTS):
            cause = f"is {' or '.join(map(quoted, sorted(set(answers))))} in every row"
            rivals = [key for key in others if self._varies_in_words(key)]
        else:
            cause, bare = "is not the only one named like an answer", names.bare_name(column)
            rivals = [] if bare in names.SURE_ANSWERS else answer_columns(self.records, others)
            rivals += names.find_all(names.CLASSES, self.unused) if bare in names.CLASSES else []
            rivals = [key for key in rivals if not _says_the_same(self._cells(key), answers)]
        if rivals:
            raise ValueError(
                f"{self.places[0]}: the column {name!r} {cause}, so the answer may be {self.spelled[rivals[0]]!r}. "
                f"Give {self._flag('answer-column', rivals[0])} if it is, or else "
                f"{self._flag('ignore-columns', *rivals)}."
            )

    def check_unseen_columns(self) -> None:
        """The model may need a column that it would not see."""
        unseen = {key: row for key in self.unused if (row := self._first_row_that_needs(key)) is not None}
        if unseen:
            raise ValueError(
                f"{self.places[min(unseen.values())]}: the model would not see "
                f"{', '.join(quoted(self.spelled[key]) for key in unseen)}, which the question may need. To use a "
                "column, name it in --question-template, or give it as --answer-column or --rationale-column. To "
                f"leave it out, give {self._flag('ignore-columns', *unseen)}."
            )

    def _first_row_that_needs(self, key: str) -> int | None:
        """A column is needed where it holds sentences or tools, or where it tells apart rows that ask the same."""
        is_metadata, is_tools = self._is_metadata(key), names.bare_name(key) in names.TOOLS
        first_asked: dict[str, int] = {}
        for number, (record, row) in enumerate(zip(self.records, self.rows, strict=True)):
            read = [row["question"], row["answer"], row["rationale"] or "", row.get("completion", "")]
            for text in _texts(record.get(key)):
                is_prose = len(_WORD.findall(text)) > _MOST_WORDS_IN_A_FACT and re.search(r"[^\W\d_]", text)
                is_whole_prompt = row["question"].partition("\n")[0] in text and row["answer"] in text
                if (is_prose or is_tools) and not is_whole_prompt and not any(text.strip() in part for part in read):
                    return number
            first = number if is_metadata else first_asked.setdefault(row_key(row), number)
            if self.rows[first]["answer"] != row["answer"] and str(self.records[first].get(key)) != str(
                record.get(key)
            ):
                return number
        return None

    def _is_metadata(self, key: str) -> bool:
        return names.bare_name(key) in names.METADATA or bool(_IDENTIFIER.search(self.spelled[key]))

    def _varies_in_words(self, key: str) -> bool:
        values = [record.get(key) for record in self.records]
        has_words = any(is_nested(value) or re.search(r"[^\W\d_]{2}", str(value or "")) for value in values)
        return has_words and len(set(map(str, values))) > 1

    def _cells(self, key: str) -> list[str]:
        return column_texts(self.records, self.places, key)

    def _flag(self, flag: str, *keys: str) -> str:
        return f"--{flag} {shlex.join(self.spelled[key] for key in keys)}"


def column_texts(records: list[Record], places: list[str], key: str) -> list[str]:
    texts = []
    for record, place in zip(records, places, strict=True):
        with located(place):
            texts.append(as_lines(record.get(key), f"column {key!r}"))
    return texts


def replies_give(replies: list[str], answers: list[str]) -> bool:
    """Whether each reply gives its row's value in a column, which is then an answer and not a rating."""
    scorer = make_scorer(infer_kind(answers), label_set(answers))
    pairs = zip(replies, answers, strict=True)
    return all(answer and scorer.mark([reply], {"answer": answer})[0].score == 1 for reply, answer in pairs)


def _says_the_same(cells: list[str], answers: list[str]) -> bool:
    """Whether a column is empty, repeats the answers, or numbers them as `label` does beside `label_text`."""
    one_to_one = len(set(cells)) == len(set(answers)) == len(set(zip(cells, answers, strict=True)))
    return not any(cells) or cells == answers or (one_to_one and all(map(names.is_number, cells)))


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth < MAX_DEPTH and (is_list(value) or isinstance(value, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item, depth + 1)
