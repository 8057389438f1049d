"""From records with any columns to checked rows of question, answer and rationale."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..scoring import KINDS, after_thinking, infer_kind
from . import answers as gold
from . import names
from .answers import label_sets
from .chats import Turn, is_chat, read_turns, split_chat, with_thinking
from .choices import Options, are_options, chosen_options, options_from_columns, read_options
from .doubts import Reading, check_totals, column_texts, replies_give
from .layout import FIELDS, TEMPLATE_FIELD, Columns, find_layout, flattened, no_column
from .names import bare_name, column_key
from .values import (
    MAX_TEXT_CHARACTERS,
    ClassName,
    Record,
    Records,
    Row,
    as_json,
    as_lines,
    as_python,
    as_text,
    check_text,
    is_list,
    is_nested,
    located,
    quoted,
    unpacked,
)

__all__ = ["FIELDS", "MAX_TEXT_CHARACTERS", "Columns", "Row", "Table", "check_text"]


class Table:
    """A source's records, and the rows that are made from them. A row's `kind` is "" unless the record names one."""

    def __init__(
        self, records: Records, source: str, columns: Columns, kind: str | None, keep_columns: bool = False
    ) -> None:
        self.source, self.columns, self.kind, self.needs_answer = source, columns, kind, not keep_columns
        originals, self.places = _listed(records, source)
        ignored = set(map(column_key, columns.ignored))
        self.records = [
            {key: value for name, value in record.items() if (key := column_key(name)) not in ignored}
            for record in originals
        ]
        spelled = {column_key(name): str(name).strip() for record in originals for name in record}
        spelled = {key: name for key, name in spelled.items() if key not in ignored}
        with located(source):
            self.layout = find_layout(self.records, spelled, columns, self.needs_answer)
        check_totals(self.records, self.places, self.layout)
        self.is_answer_named = columns.answer != "answer" or columns.only_named
        self._set_rating_aside()
        self.has_label_sets = self._unpack_answers()
        self.is_json = self._has_json_answers()

        self.rows, options = [], []
        for original, record, place in zip(originals, self.records, self.places, strict=True):
            with located(place):
                options.append(self._options(record))
                self.rows.append(self._row(record, options[-1]))
                if keep_columns:
                    self.rows[-1]["columns"] = as_python(original)
        self._take_stated_answers()
        self._add_options(options)
        for row, place in zip(self.rows, self.places, strict=True):
            row["answer"] = str(row["answer"])  # and not a subclass
            with located(place):
                check_text(row["question"], "the question")
        if len({row["id"] for row in self.rows} - {""}) < len(self.rows):
            for number, row in enumerate(self.rows, 1):
                row["id"] = str(number)
        if not columns.only_named:
            reading = Reading(self.records, self.rows, self.places, self.layout, spelled)
            reading.check_ratings()
            # A user's scorer may use any column.
            if not keep_columns and not self.is_answer_named:
                reading.check_answer_column()
            if not keep_columns and columns.template is None and columns.question == "question":
                reading.check_unseen_columns()

    @property
    def classes(self) -> str | None:
        """What says that the answers are classes, however few rows show it: their column's `type`, or its `name`."""
        if isinstance(self.records[0].get(self.layout.answer or ""), ClassName):
            return "type"
        return "name" if names.is_class_column(self.layout.answer) else None

    def _set_rating_aside(self) -> None:
        """Beside replies that do not give it, a column such as `label` is no answer."""
        column = self.layout.answer
        if column is None or self.is_answer_named or bare_name(column) not in names.RATINGS:
            return
        replies = []
        for record, place in zip(self.records, self.places, strict=True):
            with located(place):
                replies.append(self._exchange(record, self._options(record))[2])
        if any(replies) and not replies_give(replies, column_texts(self.records, self.places, column)):
            self.layout.answer = None

    def _unpack_answers(self) -> bool:
        """Turn cells that spell a list, an object or a set of labels into that. Returns whether they are sets."""
        column, separator = self.layout.answer, self.columns.label_separator
        if column is None or self.columns.only_named:
            return False
        if self.kind not in (None, "json", "labels") or self.layout.options or self.layout.option_columns:
            if separator is not None:
                raise ValueError("--label-separator makes JSON lists, so it cannot go with options or another --kind.")
            return False
        cells: list[Any] = [record.get(column) for record in self.records]
        is_class = names.is_class_column(column) or separator is not None or self.kind == "labels"
        values = cells
        if is_class or self.kind == "json" or bare_name(column) in names.COLLECTIONS:
            values = list(map(unpacked, cells))
        has_classes = is_class or (
            all(isinstance(cell, str) and not is_nested(unpacked(cell)) for cell in cells)
            and not all(record.get("kind") in KINDS for record in self.records)
            and infer_kind(cells) == "label"
        )
        sets = None
        if has_classes and self.columns.sort_labels:
            sets = label_sets(values, self.places, separator, self.kind is not None)
        for i, record in enumerate(self.records):
            if column in record and (sets or not _is_json_text(cells[i])):  # JSON text stays as it was typed
                record[column] = (sets or values)[i]
        return sets is not None

    def _has_json_answers(self) -> bool:
        column = self.layout.answer or ""
        values: list[Any] = [record.get(column) for record in self.records]
        if self.kind in ("json", "labels") or any(map(gold.is_structured, values)):
            return True
        if self.kind is not None:
            return False
        if self.has_label_sets or bare_name(column) in names.COLLECTIONS or names.is_class_column(column):
            return any(map(is_list, values))
        is_usual = re.search("answer|alias|target|reference|gold", column)
        for value, place in zip(values, self.places, strict=True):
            texts = set(map(str, value)) if is_list(value) else set()
            if self.needs_answer and len(texts) > 1 and (not is_usual or all(map(names.is_number, texts))):
                kind = "number" if all(map(names.is_number, texts)) else "text"
                raise ValueError(
                    f"{place}: the list in {column!r} may be one answer, or several of which any is right. "
                    f"Give --kind json for one, or --kind {kind} for several."
                )
        return False

    def _options(self, record: Record) -> Options:
        if self.layout.option_columns:
            return options_from_columns(record, self.layout.option_columns)
        value = record.get(self.layout.options or "")
        return read_options(value if is_list(value) or not self.columns.only_named else None)

    def _row(self, record: Record, options: Options) -> Row:
        layout = self.layout

        def cell(column: str | None) -> Any:
            return record.get(column) if column else None

        turns, question, completion = self._exchange(record, options)
        system_prompt = as_text(cell(layout.system_prompt), "system prompt")
        opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        turns = opening + read_turns(cell(layout.earlier_turns)) + turns

        value = cell(layout.answer)
        if isinstance(value, ClassName) and (self.kind == "number" or self.columns.only_named):
            value = value.number
        answers = gold.json_answer(value) if self.is_json else gold.right_answers(value)
        if not answers and layout.answer is None:
            answers = gold.right_answers(after_thinking(completion))
        if not answers and self.needs_answer:
            if layout.answer is not None and layout.answer not in record:
                raise ValueError(no_column("answer", layout.answer, list(record)))
            raise ValueError("the answer is empty." if layout.answer else "there is no finished reply to the question.")
        aliases = gold.right_answers([answers, unpacked(cell(layout.aliases))])[1:] if answers else []

        own_id, own_kind = ("" if record.get(key) is None else str(record[key]).strip() for key in ("id", "kind"))
        check_text(own_id, "the id")
        rationale = as_lines(cell(layout.rationale), "rationale")
        if own_kind not in KINDS:  # or else `load_task` wrote the row, and the completion is whole
            completion = with_thinking(completion, rationale)
        row = {
            "id": own_id,
            "question": question,
            "answer": answers[0] if answers else "",
            "rationale": rationale or None,
            "kind": own_kind if own_kind in KINDS else "",
        }
        optional = {"aliases": list(map(str, aliases)), "earlier_turns": turns, "completion": completion}
        return row | {key: value for key, value in optional.items() if value}

    def _exchange(self, record: Record, options: Options) -> tuple[list[Turn], str, str]:
        """The earlier turns, the question without its options, and the reply to imitate ("" if there is none)."""
        layout = self.layout
        turns, question, completion = self._question(record, options)
        if not question:
            is_missing = layout.question is not None and layout.question not in record
            raise ValueError(
                no_column("question", layout.question or "", list(record)) if is_missing else "the question is empty."
            )
        reply = record.get(layout.completion) if layout.completion else None
        if not is_chat(unpacked(reply)):
            return turns, question, as_text(as_json(reply) if is_nested(reply) else reply, "completion") or completion
        asked, replied = {"role": "user", "content": question}, read_turns(reply)
        return split_chat(replied if asked in replied else [*turns, asked, *replied])

    def _question(self, record: Record, options: Options) -> tuple[list[Turn], str, str]:
        """The earlier turns, the question without its options, and a chat's last reply."""
        layout = self.layout

        def filled(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            key = column_key(match[1])
            return options.lettered() if key == layout.options else as_lines(record.get(key), f"column {match[1]!r}")

        if self.columns.template is not None:
            return [], TEMPLATE_FIELD.sub(filled, self.columns.template).strip(), ""
        value = record.get(layout.question or "")
        if is_chat(unpacked(value) if bare_name(layout.question) in (*names.CHATS, "prompt") else value):
            return split_chat(read_turns(value))
        before, after = ([as_lines(record.get(key), key) for key in keys] for keys in (layout.before, layout.after))
        question = as_text(value, "question")
        return [], question and "\n\n".join(filter(None, [*before, question, *after])), ""

    def _take_stated_answers(self) -> None:
        """Split each worked solution into its steps and its answer."""
        is_reply = self.layout.answer is None
        is_plain = self.columns.only_named or self.is_json or (self.kind in ("text", "label") and not is_reply)
        is_plain = is_plain or all(row["kind"] for row in self.rows)
        splits = [None if is_plain else gold.split_stated(row["answer"]) for row in self.rows]
        if None in splits:
            splits = [
                None
                if "completion" in row
                else gold.split_marked(row["answer"]) or (None if is_plain else gold.split_boxed(row["answer"]))
                for row in self.rows
            ]
        for row, split in zip(self.rows, splits, strict=True):
            if split:
                row["rationale"], row["answer"] = row["rationale"] or split[0] or None, split[1]

    def _add_options(self, options: list[Options]) -> None:
        """Letter the options below each question, and turn each answer into the letter of its option."""
        layout = self.layout
        having = [i for i, own in enumerate(options) if own.texts]
        answered = [i for i in having if self.rows[i]["answer"]]
        pairs = [(options[i], self.rows[i]["answer"]) for i in answered]
        if layout.option_columns and not are_options(pairs):
            layout.option_columns = []
            return
        chosen = []
        if not (self.columns.only_named or self.kind not in (None, "choice") or self.is_json):
            if are_options(pairs) or self.columns.first_position is not None:
                with located(self.source):
                    chosen = chosen_options(pairs, self.columns.first_position)
            elif self.needs_answer:
                raise ValueError(
                    f"{self.places[answered[0]]}: most answers, such as {quoted(pairs[0][1])}, are not an option's "
                    "letter, position or text. Name the right column with --answer-column, or give --kind text or "
                    "--kind number to keep the answers as they are."
                )
        for i, index in zip(answered, chosen, strict=False):
            row = self.rows[i]
            if index is None:
                count = len(options[i].texts)
                raise ValueError(
                    f"{self.places[i]}: the answer {quoted(row['answer'])} is not one of the {count} options."
                )
            letter = chr(ord("A") + index)
            is_as_typed = layout.options == "options" and is_list(self.records[i]["options"])
            if not (is_as_typed and re.fullmatch(rf"\(?{letter}[).]?", row["answer"], re.IGNORECASE)):
                row["answer"] = letter

        is_shown = layout.options in layout.in_template or (
            layout.options != "options" and all(options[i].stand_in(self.rows[i]["question"]) for i in having)
        )
        for i in [] if is_shown else having:
            with located(self.places[i]):
                self.rows[i]["question"] += "\nOptions:\n" + options[i].lettered()


def _is_json_text(cell: Any) -> bool:
    try:
        json.loads(cell)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _listed(records: Records, source: str) -> tuple[list[Record], list[str]]:
    """Each question's record, and where it stands."""
    listed, places = [], []
    for where, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f"{source}, {where}: expected an object with a question and an answer.")
        questions = list(flattened(record))
        listed += questions
        places += [f"{source}, {where}" + f", question {i + 1}" * (len(questions) > 1) for i in range(len(questions))]
    if not listed:
        raise ValueError(f"{source} has no rows.")
    return listed, places
