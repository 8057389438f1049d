"""From records with any columns to rows of question, answer and rationale."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..scoring import KINDS, infer_kind, label_set, make_scorer
from ..utils.limits import check_text
from ..utils.thinking import after_thinking
from . import answers as gold
from .answers import Options
from .columns import (
    CHAT_NAMES,
    COLLECTION_NAMES,
    RATING_NAMES,
    TEMPLATE_FIELD,
    ColumnOptions,
    bare_name,
    column_key,
    find_roles,
    flatten_questions,
    is_class_column,
    is_number,
    missing_column_message,
)
from .values import (
    ClassName,
    Record,
    Records,
    Row,
    Turn,
    as_json,
    as_lines,
    as_python,
    as_text,
    errors_at,
    is_chat,
    is_list,
    is_nested,
    last_exchange,
    parse_cell,
    quoted,
    read_turns,
    with_thinking,
)

__all__ = ["Row", "Table"]

_TOTAL = re.compile(r"(?:grand |sub-? ?)?totals?:?|(?:sum|summe|gesamt|合计|合計):?", re.IGNORECASE)


class Table:
    """A source's records, and the rows that are made from them. A row's `kind` is "" unless the record names one.

    Args:
        records: The records, each with its place in the source.
        source: The source's name, for messages.
        columns: What the user says about the columns.
        kind: The kind of answer, if it is known.
        keep_columns: Add each record to its row as `columns`, for a user's scorer. A row then needs no answer.
    """

    def __init__(
        self, records: Records, source: str, columns: ColumnOptions, kind: str | None, keep_columns: bool
    ) -> None:
        self.source, self.columns, self.kind, self.needs_answer = source, columns, kind, not keep_columns
        originals, self.places = _list_questions(records, source)
        ignored = set(map(column_key, columns.ignored))
        self.records = [
            {key: value for name, value in record.items() if (key := column_key(name)) not in ignored}
            for record in originals
        ]
        spellings = {column_key(name): str(name).strip() for record in originals for name in record}
        self.spellings = {key: name for key, name in spellings.items() if key not in ignored}
        with errors_at(source):
            self.roles = find_roles(self.records, self.spellings, columns, self.needs_answer)
        self._refuse_totals()
        self._set_rating_aside()
        self.has_label_sets = self._unpack_answers()
        self.is_json = self._has_json_answers()

        self.rows, options = [], []
        for original, record, place in zip(originals, self.records, self.places, strict=True):
            with errors_at(place):
                options.append(self._options(record))
                self.rows.append(self._row(record, options[-1]))
                if keep_columns:
                    self.rows[-1]["columns"] = as_python(original)
        self._take_stated_answers()
        self._add_options(options)
        for row, place in zip(self.rows, self.places, strict=True):
            row["answer"] = str(row["answer"])  # a plain string, where it was a `ClassName`
            with errors_at(place):
                check_text(row["question"], "the question")
        if len({row["id"] for row in self.rows} - {""}) < len(self.rows):  # an id is missing or repeated
            for number, row in enumerate(self.rows, 1):
                row["id"] = str(number)

    @property
    def unused_columns(self) -> list[str]:
        used = self.roles.used
        return [key for key in self.spellings if key not in used]

    def column_texts(self, key: str) -> list[str]:
        """Each record's value in a column, as text."""
        texts = []
        for record, place in zip(self.records, self.places, strict=True):
            with errors_at(place):
                texts.append(as_lines(record.get(key), f"column {key!r}"))
        return texts

    def _refuse_totals(self) -> None:
        """Stop at a spreadsheet's row of totals, which would be read as a question."""
        roles = self.roles
        if roles.before or roles.after or len(roles.in_template) == 1:
            return
        for record, place in zip(self.records, self.places, strict=True):
            asked = record.get(roles.question or "")
            cells = [asked] if isinstance(asked, str) and asked.strip() else record.values()
            cell = next((cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()), "")
            if _TOTAL.fullmatch(cell) and (
                record is self.records[-1] or is_number(str(record.get(roles.answer or "")))
            ):
                raise ValueError(
                    f"{place}: {quoted(cell)} looks like a row of totals. Delete this row. If it is a question, give "
                    f"--question-template '{{{roles.question or 'question'}}}'."
                )

    def _set_rating_aside(self) -> None:
        """A column such as `label` rates the replies beside it, and is not the answer, unless each reply gives it."""
        column = self.roles.answer
        if column is None or self.columns.answer != "answer" or bare_name(column) not in RATING_NAMES:
            return
        replies = []
        for record, place in zip(self.records, self.places, strict=True):
            with errors_at(place):
                replies.append(self._exchange(record, self._options(record))[2])
        if any(replies) and not _replies_give(replies, self.column_texts(column)):
            self.roles.answer = None

    def _unpack_answers(self) -> bool:
        """Turn cells that spell a list, an object or a set of labels into that. Returns whether they are sets."""
        column, separator = self.roles.answer, self.columns.label_separator
        if column is None:
            return False
        if self.kind not in (None, "json", "labels") or self.roles.options or self.roles.option_columns:
            if separator is not None:
                raise ValueError("--label-separator makes JSON lists, so it cannot go with options or another --kind.")
            return False
        cells: list[Any] = [record.get(column) for record in self.records]
        is_class = is_class_column(column) or separator is not None or self.kind == "labels"
        values = cells
        if is_class or self.kind == "json" or bare_name(column) in COLLECTION_NAMES:
            values = list(map(parse_cell, cells))
        has_classes = is_class or (
            all(isinstance(cell, str) and not is_nested(parse_cell(cell)) for cell in cells)
            and not all(record.get("kind") in KINDS for record in self.records)
            and infer_kind(cells) == "label"
        )
        sets = gold.label_sets(values, self.places, separator, self.kind is not None) if has_classes else None
        for i, record in enumerate(self.records):
            if column in record and (sets or not _is_json_text(cells[i])):  # JSON text stays as it was typed
                record[column] = (sets or values)[i]
        return sets is not None

    def _has_json_answers(self) -> bool:
        """Whether a list or an object in the answer column is one answer, and not several right ones."""
        column = self.roles.answer or ""
        values: list[Any] = [record.get(column) for record in self.records]
        if self.kind in ("json", "labels") or any(map(gold.is_structured, values)):
            return True
        if self.kind is not None:
            return False
        if self.has_label_sets or bare_name(column) in COLLECTION_NAMES or is_class_column(column):
            return any(map(is_list, values))
        is_usual = re.search("answer|alias|target|reference|gold", column)
        for value, place in zip(values, self.places, strict=True):
            texts = set(map(str, value)) if is_list(value) else set()
            if self.needs_answer and len(texts) > 1 and (not is_usual or all(map(is_number, texts))):
                kind = "number" if all(map(is_number, texts)) else "text"
                raise ValueError(
                    f"{place}: the list in {column!r} may be one answer, or several of which any is right. "
                    f"Give --kind json for one, or --kind {kind} for several."
                )
        return False

    def _options(self, record: Record) -> Options:
        if self.roles.option_columns:
            return gold.options_from_columns(record, self.roles.option_columns)
        return gold.read_options(record.get(self.roles.options or ""))

    def _row(self, record: Record, options: Options) -> Row:
        roles = self.roles

        def cell(column: str | None) -> Any:
            return record.get(column) if column else None

        turns, question, completion = self._exchange(record, options)
        system_prompt = as_text(cell(roles.system_prompt), "system prompt")
        opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        turns = opening + read_turns(cell(roles.earlier_turns)) + turns

        value = cell(roles.answer)
        if isinstance(value, ClassName) and self.kind == "number":
            value = value.number
        answers = gold.right_answers(as_json(value) if self.is_json and is_nested(value) else value)
        if not answers and roles.answer is None:
            answers = gold.right_answers(after_thinking(completion))
        if not answers and self.needs_answer:
            if roles.answer is not None and roles.answer not in record:
                raise ValueError(missing_column_message("answer", roles.answer, list(record)))
            raise ValueError("the answer is empty." if roles.answer else "there is no finished reply to the question.")
        aliases = gold.right_answers([answers, parse_cell(cell(roles.aliases))])[1:] if answers else []

        own_id, own_kind = ("" if record.get(key) is None else str(record[key]).strip() for key in ("id", "kind"))
        check_text(own_id, "the id")
        rationale = as_lines(cell(roles.rationale), "rationale")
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
        roles = self.roles
        turns, question, completion = self._question(record, options)
        if not question:
            is_missing = roles.question is not None and roles.question not in record
            raise ValueError(
                missing_column_message("question", roles.question or "", list(record))
                if is_missing
                else "the question is empty."
            )
        reply = record.get(roles.completion) if roles.completion else None
        if not is_chat(parse_cell(reply)):
            return turns, question, as_text(as_json(reply) if is_nested(reply) else reply, "completion") or completion
        asked, replied = {"role": "user", "content": question}, read_turns(reply)
        return last_exchange(replied if asked in replied else [*turns, asked, *replied])

    def _question(self, record: Record, options: Options) -> tuple[list[Turn], str, str]:
        """The earlier turns, the question without its options, and a chat's last reply."""
        roles = self.roles

        def filled(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            key = column_key(match[1])
            return options.lettered() if key == roles.options else as_lines(record.get(key), f"column {match[1]!r}")

        if self.columns.template is not None:
            return [], TEMPLATE_FIELD.sub(filled, self.columns.template).strip(), ""
        value = record.get(roles.question or "")
        if is_chat(parse_cell(value) if bare_name(roles.question) in (*CHAT_NAMES, "prompt") else value):
            return last_exchange(read_turns(value))
        before, after = ([as_lines(record.get(key), key) for key in keys] for keys in (roles.before, roles.after))
        question = as_text(value, "question")
        return [], question and "\n\n".join(filter(None, [*before, question, *after])), ""

    def _take_stated_answers(self) -> None:
        """Split each worked solution into its steps and its answer."""
        is_reply = self.roles.answer is None
        is_plain = self.is_json or (self.kind in ("text", "label") and not is_reply)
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
        roles = self.roles
        with_options = [i for i, own in enumerate(options) if own.texts]
        answered = [i for i in with_options if self.rows[i]["answer"]]
        pairs = [(options[i], self.rows[i]["answer"]) for i in answered]
        if roles.option_columns and not gold.are_options(pairs):
            roles.option_columns = []
            return
        chosen = []
        if self.kind in (None, "choice") and not self.is_json:
            if gold.are_options(pairs) or self.columns.first_position is not None:
                with errors_at(self.source):
                    chosen = gold.chosen_options(pairs, self.columns.first_position)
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
            is_as_typed = roles.options == "options" and is_list(self.records[i]["options"])
            if not (is_as_typed and re.fullmatch(rf"\(?{letter}[).]?", row["answer"], re.IGNORECASE)):
                row["answer"] = letter

        is_shown = roles.options in roles.in_template or (
            roles.options != "options" and all(options[i].are_listed_in(self.rows[i]["question"]) for i in with_options)
        )
        for i in [] if is_shown else with_options:
            with errors_at(self.places[i]):
                self.rows[i]["question"] += "\nOptions:\n" + options[i].lettered()


def _replies_give(replies: list[str], answers: list[str]) -> bool:
    scorer = make_scorer(infer_kind(answers), label_set(answers))
    pairs = zip(replies, answers, strict=True)
    return all(answer and scorer.mark([reply], {"answer": answer})[0].score == 1 for reply, answer in pairs)


def _is_json_text(cell: Any) -> bool:
    try:
        json.loads(cell)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _list_questions(records: Records, source: str) -> tuple[list[Record], list[str]]:
    """Each question's record, and where it stands."""
    listed, places = [], []
    for where, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f"{source}, {where}: expected an object with a question and an answer.")
        questions = list(flatten_questions(record))
        listed += questions
        places += [f"{source}, {where}" + f", question {i + 1}" * (len(questions) > 1) for i in range(len(questions))]
    if not listed:
        raise ValueError(f"{source} has no rows.")
    return listed, places
