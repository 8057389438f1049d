"""From records with any columns to rows of question, answer and rationale."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..scoring import KINDS, infer_kind, label_set, make_scorer
from ..scoring.json import JsonScorer
from ..scoring.scorer import shown
from ..utils.limits import check_text
from ..utils.thinking import after_thinking
from . import answers as gold
from . import columns as names
from . import files, values
from .answers import Options
from .columns import ColumnOptions, bare_name, column_key, is_class_column, is_number, missing_column_message
from .values import ClassName, Record, Records, Row, Turn, as_lines, as_text, is_list, is_nested, parse_cell

__all__ = ["Row", "Table"]

Exchange = tuple[list[Turn], str, str]  # the earlier turns, the question without its options, and the reply or ""

_TOTAL = re.compile(r"(?:grand |sub-? ?)?totals?:?|(?:sum|summe|gesamt|合计|合計):?", re.IGNORECASE)


class Table:
    """A source's records, and the rows that are made from them. A row's `kind` is "" unless the record names one.

    `source` is a name for messages. `kind` is None unless it is known, and `keep_columns` is as in `DataSource.rows`.
    """

    def __init__(
        self, records: Records, source: str, columns: ColumnOptions, kind: str | None, keep_columns: bool
    ) -> None:
        self.source, self.columns, self.kind, self.needs_answer = source, columns, kind, not keep_columns
        originals, self.places = _list_questions(records, source)
        self.records = [_with_columns(record, columns) for record in originals]
        spellings = {column_key(name): str(name).strip() for record in originals for name in record}
        self.spellings = {key: spellings.get(key, key) for record in self.records for key in record}
        with values.errors_at(source):
            self.roles = names.find_roles(self.records, self.spellings, columns, self.needs_answer)
        self._refuse_totals()
        options = values.read_each(partial(gold.record_options, self.roles), self.places, self.records)
        exchanges = values.read_each(self._exchange, self.places, self.records, options)
        self._set_rating_aside([reply for _, _, reply in exchanges])
        self._set_checks_aside()
        self.has_label_sets = self._unpack_answers()
        self.is_json = self._has_json_answers()

        self.rows = values.read_each(self._row, self.places, self.records, exchanges)
        self._take_stated_answers()
        self._add_options(options)
        has_own_ids = len({row["id"] for row in self.rows} - {""}) == len(self.rows)
        for number, (row, original, place) in enumerate(zip(self.rows, originals, self.places, strict=True), 1):
            row["id"] = row["id"] if has_own_ids else str(number)
            row["answer"] = str(row["answer"])  # a plain string, where it was a `ClassName`
            with values.errors_at(place):
                check_text(row["question"], "the question")
                if keep_columns:
                    row["columns"] = values.as_python(original)

    @property
    def unused_columns(self) -> list[str]:
        used = self.roles.used
        return [key for key in self.spellings if key not in used]

    def column_texts(self, key: str) -> list[str]:
        """Each record's value in a column, as text."""
        return values.read_each(lambda record: as_lines(record.get(key), f"column {key!r}"), self.places, self.records)

    def _refuse_totals(self) -> None:
        """Stop at a spreadsheet's row of totals, which would be read as a question."""
        roles = self.roles
        if roles.before or roles.after or len(roles.in_template) == 1:
            return
        for record, place in zip(self.records, self.places, strict=True):
            asked = record.get(roles.question or "")
            cells = [asked] if isinstance(asked, str) and asked.strip() else record.values()
            cell = next((cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()), "")
            may_be_a_sum = record is self.records[-1] or is_number(str(record.get(roles.answer or "")))
            if may_be_a_sum and _TOTAL.fullmatch(cell):
                raise ValueError(
                    f"{place}: {shown(cell)} looks like a row of totals. Delete this row. If it is a question, give "
                    f"--question-template '{{{roles.question or 'question'}}}'."
                )

    def _set_rating_aside(self, replies: list[str]) -> None:
        """A column such as `label` rates the replies beside it, and is not the answer, unless each reply gives it."""
        column = self.roles.answer
        if column and self.columns.answer == "answer" and bare_name(column) in names.RATING_NAMES and any(replies):
            answers = self.column_texts(column)
            scorer = make_scorer(infer_kind(answers), label_set(answers))
            pairs = zip(replies, answers, strict=True)
            if not all(answer and scorer.mark([reply], {"answer": answer})[0].score == 1 for reply, answer in pairs):
                self.roles.answer = None

    def _set_checks_aside(self) -> None:
        """A ground truth with parts, such as a program's tests, is for a reward function. No reply should repeat it."""
        column = self.roles.answer or ""
        if self.columns.answer != "answer" or self.kind in ("json", "labels") or "groundtruth" not in bare_name(column):
            return
        cells: list[Any] = [record.get(column) for record in self.records]
        are_lists = all(isinstance(cell, str) and is_list(parse_cell(cell)) for cell in cells)
        for cell, place in zip(map(parse_cell, cells), self.places, strict=True):
            if are_lists or gold.is_structured(cell):
                if self.needs_answer:
                    part = next(iter(cell), "KEY") if isinstance(cell, Mapping) and len(cell) == 1 else "KEY"
                    raise ValueError(
                        f"{place}: {column!r} holds {shown(cell)}, which seems to be for a reward function to read. "
                        f"Give a --scorer, or --answer-column {column}.{part} if a key holds the answer, or "
                        f"--answer-column {column} if a reply should be this JSON."
                    )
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
        may_be_nested = is_class or self.kind == "json" or bare_name(column) in names.COLLECTION_NAMES
        parsed = list(map(parse_cell, cells)) if may_be_nested else cells
        has_classes = is_class or (
            all(isinstance(cell, str) and not is_nested(parse_cell(cell)) for cell in cells)
            and not all(record.get("kind") in KINDS for record in self.records)
            and infer_kind(cells) == "label"
        )
        sets = gold.label_sets(parsed, self.places, separator, self.kind is not None) if has_classes else None
        for record, cell, value in zip(self.records, cells, sets or parsed, strict=True):
            is_json_text = isinstance(cell, str) and may_be_nested and not sets and JsonScorer().normalise(cell)
            if column in record and not is_json_text:  # which stays as it was typed
                record[column] = value
        return sets is not None

    def _has_json_answers(self) -> bool:
        """Whether a list or an object in the answer column is one answer, and not several right ones."""
        column = self.roles.answer or ""
        cells: list[Any] = [record.get(column) for record in self.records]
        if self.kind in ("json", "labels") or any(map(gold.is_structured, cells)):
            return True
        if self.kind is not None:
            return False
        if self.has_label_sets or bare_name(column) in names.COLLECTION_NAMES or is_class_column(column):
            return any(map(is_list, cells))
        is_usual = re.search("answer|alias|target|reference|gold", column)
        for value, place in zip(cells, self.places, strict=True):
            texts = set(map(str, value)) if is_list(value) else set()
            if self.needs_answer and len(texts) > 1 and (not is_usual or all(map(is_number, texts))):
                kind = "number" if all(map(is_number, texts)) else "text"
                raise ValueError(
                    f"{place}: the list in {column!r} may be one answer, or several of which any is right. "
                    f"Give --kind json for one, or --kind {kind} for several."
                )
        return False

    def _row(self, record: Record, exchange: Exchange) -> Row:
        roles = self.roles

        def cell(column: str | None) -> Any:
            return record.get(column) if column else None

        turns, question, completion = exchange
        system_prompt = as_text(cell(roles.system_prompt), "system prompt")
        opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        turns = opening + values.read_turns(cell(roles.earlier_turns)) + turns

        value = cell(roles.answer) if roles.answer else after_thinking(completion)
        if isinstance(value, ClassName) and self.kind == "number":
            value = value.number
        answers = gold.right_answers(values.as_json(value) if self.is_json and is_nested(value) else value)
        if not answers and self.needs_answer:
            no_reply = "there is no finished reply to the question. Give --answer-column or a --scorer."
            raise ValueError(_why_empty("answer", roles.answer, record) if roles.answer else no_reply)
        aliases = gold.right_answers([answers, parse_cell(cell(roles.aliases))])[1:] if answers else []

        own_id, own_kind = ("" if record.get(key) is None else str(record[key]).strip() for key in ("id", "kind"))
        check_text(own_id, "the id")
        rationale = as_lines(cell(roles.rationale), "rationale")
        if own_kind not in KINDS:  # or else `load_task` wrote the row, and the completion is whole
            completion = values.with_thinking(completion, rationale)
        row = {
            "id": own_id,
            "question": question,
            "answer": answers[0] if answers else "",
            "rationale": rationale or None,
            "kind": own_kind if own_kind in KINDS else "",
        }
        optional = {"aliases": list(map(str, aliases)), "earlier_turns": turns, "completion": completion}
        return row | {key: value for key, value in optional.items() if value}

    def _exchange(self, record: Record, options: Options) -> Exchange:
        turns, question, begun = self._question(record, options)
        if not question:
            raise ValueError(_why_empty("question", self.roles.question, record))
        exchange = turns, question, begun
        reply = record.get(self.roles.completion) if self.roles.completion else None
        if values.is_chat(parse_cell(reply)):
            asked, replied = {"role": "user", "content": question}, values.read_turns(reply)
            exchange = values.last_exchange(replied if asked in replied else [*turns, asked, *replied])
        elif completion := as_text(values.as_json(reply) if is_nested(reply) else reply, "completion"):
            exchange = turns, question, completion
        column = bare_name(self.roles.question)
        is_prompt = column in names.PROMPT_NAMES or "prompt" in column
        if begun and (is_prompt or begun not in exchange[2] or after_thinking(begun) is None):
            raise ValueError(
                f"the chat ends in a begun reply, {shown(begun)}, from which the model cannot go on. Remove that "
                "turn. If it is a finished reply, put it in a column named completion."
            )
        return exchange

    def _question(self, record: Record, options: Options) -> Exchange:
        """What the question's columns hold. Only a chat holds a reply."""
        roles = self.roles

        def filled(field: re.Match[str]) -> str:
            if field[1] is None:
                return field[0][0]
            if (key := column_key(field[1])) == roles.options:
                return options.lettered()
            text = as_lines(record.get(key), f"column {field[1]!r}")
            is_phrase = is_list(record.get(key)) and not any(map(values.is_sentence, text.split("\n")))
            return text.replace("\n", ", ") if is_phrase and field[0] not in field.string.split("\n") else text

        if self.columns.template is not None:
            return [], names.TEMPLATE_FIELD.sub(filled, self.columns.template).strip(), ""
        value = record.get(roles.question or "")
        if values.is_chat(parse_cell(value) if bare_name(roles.question) in (*names.CHAT_NAMES, "prompt") else value):
            return values.last_exchange(values.read_turns(value))
        before, after = ([as_lines(record.get(key), key) for key in keys] for keys in (roles.before, roles.after))
        question = as_text(value, "question")
        return [], question and "\n\n".join(filter(None, [*before, question, *after])), ""

    def _take_stated_answers(self) -> None:
        """Split each worked solution into its steps and its answer. Stop at one that, unlike others, states none."""
        is_plain = self.is_json or (self.kind in ("text", "label") and self.roles.answer is not None)
        is_plain = is_plain or all(row["kind"] for row in self.rows)
        splits = [None if is_plain else gold.split_stated(row["answer"]) for row in self.rows]
        stated, do_most_state = splits, 2 * splits.count(None) <= len(splits)
        if None in splits:  # then only `####` and a box are sure signs, and a completion stays whole
            splits = [
                None
                if "completion" in row
                else gold.split_gsm8k(row["answer"]) or (None if is_plain else gold.split_boxed(row["answer"]))
                for row in self.rows
            ]
        are_solutions = self.needs_answer and self.roles.answer and not is_plain and (do_most_state or any(splits))
        for row, place, split, statement in zip(self.rows, self.places, splits, stated, strict=True):
            if split:
                row["rationale"], row["answer"] = row["rationale"] or split[0] or None, split[1]
            elif are_solutions and not statement and values.is_sentence(row["answer"]):
                raise ValueError(
                    f"{place}: {shown(row['answer'])} states no answer, as other rows' solutions do. Add one in "
                    "\\boxed{} or remove the row, or give --kind text to compare whole solutions."
                )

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
                with values.errors_at(self.source):
                    chosen = gold.chosen_options(pairs, self.columns.first_position)
            elif self.needs_answer:
                raise ValueError(
                    f"{self.places[answered[0]]}: most answers, such as {shown(pairs[0][1])}, are not an option's "
                    "letter, position or text. Name the right column with --answer-column, or give --kind text or "
                    "--kind number to keep the answers as they are."
                )
        for i, index in zip(answered, chosen, strict=False):
            if index is None:
                answer, count = shown(self.rows[i]["answer"]), len(options[i].texts)
                raise ValueError(f"{self.places[i]}: the answer {answer} is not one of the {count} options.")
            self.rows[i]["answer"] = chr(ord("A") + index)

        are_listed = all(options[i].are_listed_in(self.rows[i]["question"]) for i in with_options)
        for i in [] if are_listed or roles.options in roles.in_template else with_options:
            with values.errors_at(self.places[i]):
                self.rows[i]["question"] += "\nOptions:\n" + options[i].lettered()


def _with_columns(original: Record, columns: ColumnOptions) -> Record:
    """The record by `column_key`s, with a column for each dotted name and without the ignored ones."""
    record = {column_key(name): value for name, value in original.items()}
    named, ignored = list(map(column_key, columns.named)), list(map(column_key, columns.ignored))
    reads_verl = columns.answer == "answer" and "reward_model" not in ignored
    for name in [*named, *ignored, names.VERL_ANSWER] if reads_verl else [*named, *ignored]:
        names.lift_nested(record, name)
    return {key: value for key, value in record.items() if key not in ignored}


def _why_empty(role: str, column: str | None, record: Record) -> str:
    is_missing = column is not None and column not in record
    return missing_column_message(role, column or "", list(record)) if is_missing else f"the {role} is empty."


def _list_questions(records: Records, source: str) -> tuple[list[Record], list[str]]:
    """Each question's record, and where it stands."""
    listed, places, copied = [], [], 0
    for where, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f"{source}, {where}: expected an object with a question and an answer.")
        questions = list(names.flatten_questions(record))
        if len(questions) > 1:  # each gets a copy of the passage that they share
            copied += sum(len(str(part)) for part in values.single_values(questions))
            if copied > (limit := files.MAX_UNPACKED_BYTES):
                raise ValueError(f"{source}, {where}: nested questions pass {limit:,} characters, which is the limit.")
        listed += questions
        places += [f"{source}, {where}" + f", question {i + 1}" * (len(questions) > 1) for i in range(len(questions))]
    if not listed:
        raise ValueError(f"{source} has no rows.")
    return listed, places
