"""Checking a table and settling the kind of its answers.

Where data could be meant in more than one way, the load stops with a message that names the option that settles it.
"""

import re
import shlex
from collections import Counter, defaultdict

from ..scoring import infer_kind, label_set, make_scorer
from ..scoring.scorer import folded, gold_answers, shown
from ..scoring.statements import statements
from ..utils.thinking import THINKING_BLOCKS
from . import columns
from .columns import bare_name, find_columns, is_class_column, is_number
from .rows import Table
from .splits import row_key
from .values import ClassName, errors_at, is_chat, is_nested, parse_cell, prompt_texts, read_each, single_values

_IDENTIFIER = re.compile(r"^(?:_|Unnamed: |$)|(?:\b|_|[a-z](?=I))(?:id|ID|Id|idx|url|type|hash)s?$")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")  # Chinese and Japanese put no space between words
_MOST_WORDS_IN_A_FACT = 5
_VERDICTS = {"accept", "reject", "ignore"}  # what annotation tools write in a column named answer
_REJECTIONS = {"no", "false", "0", "0.0", "-1", "bad", "down", "reject", "rejected", "ignore"}
# A chat template's output opens with the header of a system or user turn, which may follow a start token.
_RENDERED_CHAT = re.compile(
    r"(?:<s> ?|<bos>|<\|\w+\|>|\[gMASK\]<sop>)?\s*"
    r"(?:<(?:\|(?:im_)?start\w*\||start_of_turn|\|turn|seed:bos)>(?:system|user)\b"
    r"|<\|(?:system|user)\|>|<｜(?:begin|User)|\[(?:INST|SYSTEM_PROMPT)\])"
)

_PLAIN_KINDS = ("number", "choice", "yes_no")
_INTEGER = re.compile(r"-?\d{1,18}(?:\.0+)?(?:[eE]\+?0+)?")
_FEW_CLASSES = 20
_FEWEST_ROWS_OF_A_TASK = 3

_DIGITS = re.compile(r"\d[\d.,]*\d")
_THREE_DIGITS_AFTER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # 1.234 and 1,234 are thousands, or decimals
_SHOWS_DECIMAL_MARK = {
    ",": re.compile(r"[\d.]+,\d+|\d+(?:\.\d{3}){2,}"),  # 2,5 and 1.200,50 and 1.200.000
    ".": re.compile(r"[\d,]+\.\d+|\d+(?:,\d{3}){2,}"),
}


def check_columns(table: Table) -> None:
    """Raise a ValueError where the rows may not be what the data means."""
    _check_ratings(table)
    if table.columns.template is None:
        read_each(_check_is_not_rendered, table.places, [row["question"] for row in table.rows])
    if table.needs_answer and table.columns.answer == "answer" and table.roles.answer:
        _check_target(table, table.roles.answer)
        _check_answer_column(table, table.roles.answer)
    if table.columns.template is None and table.columns.question == "question":
        _check_unseen_columns(table)


def _check_is_not_rendered(question: str) -> None:
    """Refuse a prompt that is ready for a model to go on from, since the chat template would wrap it again."""
    if _RENDERED_CHAT.match(question) or question.rpartition("\n")[2] in THINKING_BLOCKS:
        raise ValueError(
            f"the question {shown(question)} is a rendered chat, or ends in a begun reply. Give the chat as a list of "
            "turns that ends with the user's. To keep the text as the user's words, give a --question-template."
        )


def _check_target(table: Table, column: str) -> None:
    """Refuse a `target` that every question states, unless it is one of the choices or is quoted from a passage."""
    if bare_name(column) not in columns.TARGET_NAMES or table.roles.before or len(table.rows) == 1:
        return
    for record, row in zip(table.records, table.rows, strict=True):
        parts = [str(part) for part in single_values(parse_cell(record[column])) if part is not None]
        if not all(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", row["question"]) for part in parts):
            return
    if infer_kind(row["answer"] for row in table.rows) not in ("choice", "yes_no", "label"):
        raise ValueError(
            f"{table.places[0]}: every question states its {table.spellings[column]!r}, so copying it would count as "
            f"right. Give a --scorer that checks a reply, or {_flag(table, 'answer-column', column)} if it is the "
            "answer all the same."
        )


def _check_ratings(table: Table) -> None:
    """Refuse replies or annotations that someone rejected, since training would imitate them."""
    has_replies = any("completion" in row for row in table.rows)
    is_rated = has_replies or bare_name(table.roles.answer) in columns.REPLY_NAMES
    ratings = find_columns(columns.RATING_NAMES, table.unused_columns) if is_rated else []
    if "answer" in table.unused_columns and set(table.column_texts("answer")) <= _VERDICTS:
        ratings.append("answer")
    for key in ratings:
        cells = table.column_texts(key)
        rejected = [i for i, cell in enumerate(cells) if cell.lower() in _REJECTIONS]
        # Beside a plain answer, words in a column such as `label` are more often its topic.
        different = [i for i, cell in enumerate(cells) if cell != cells[0] and (has_replies or is_number(cell))]
        if rows := rejected or different:
            raise ValueError(
                f"{table.places[rows[0]]}: the column {table.spellings[key]!r} seems to rate the replies, and is "
                f"{shown(cells[rows[0]])} here, so rejected replies would be imitated. Keep only the good rows. "
                f"If all are good, give {_flag(table, 'ignore-columns', key)}."
            )


def _check_answer_column(table: Table, column: str) -> None:
    """Refuse an answer column that was found by its name, if another column may be the real answer."""
    answers, name = table.column_texts(column), table.spellings[column]
    others = [key for key in table.unused_columns if not _is_metadata(table, key)]
    if len(answers) > 1 and (len(set(answers)) == 1 or set(answers) <= _VERDICTS):
        cause = f"is {' or '.join(map(shown, sorted(set(answers))))} in every row"
        candidates = [key for key in others if _varies_in_words(table, key)]
    else:
        cause, bare = "is not the only one named like an answer", bare_name(column)
        others = [key for key in others if (column, key) != ("query", "sql")]  # which is the query's parse tree
        candidates = [] if bare in columns.SURE_ANSWER_NAMES else find_columns(columns.ANSWER_NAMES, others)
        candidates += find_columns(columns.CLASS_NAMES, table.unused_columns) if bare in columns.CLASS_NAMES else []
        candidates = [key for key in candidates if not _says_the_same(table.column_texts(key), answers)]
    if candidates:
        raise ValueError(
            f"{table.places[0]}: the column {name!r} {cause}, so the answer may be {table.spellings[candidates[0]]!r}. "
            f"Give {_flag(table, 'answer-column', candidates[0])} if it is, or else "
            f"{_flag(table, 'ignore-columns', *candidates)}."
        )


def _check_unseen_columns(table: Table) -> None:
    """Refuse a column that the model may need and would not see."""
    unseen = {key: row for key in table.unused_columns if (row := _first_row_that_needs(table, key)) is not None}
    if unseen:
        raise ValueError(
            f"{table.places[min(unseen.values())]}: the model would not see "
            f"{', '.join(shown(table.spellings[key]) for key in unseen)}, which the question may need. To use a "
            "column, name it in --question-template, or give it as --question-column, --answer-column or "
            f"--rationale-column. To leave it out, give {_flag(table, 'ignore-columns', *unseen)}."
        )


def _first_row_that_needs(table: Table, key: str) -> int | None:
    """A column is needed where it holds a prompt, sentences or tools, or tells apart rows that ask the same."""
    name, is_metadata = bare_name(key), _is_metadata(table, key)
    first_asked: dict[str, int] = {}
    for number, (record, row) in enumerate(zip(table.records, table.rows, strict=True)):
        value = parse_cell(record.get(key))
        if is_chat(value):
            with errors_at(table.places[number]):
                texts = prompt_texts(value)
        elif name == "prompt" or (table.needs_answer and name not in columns.REWARD_NAMES):
            texts = [text for text in single_values(record.get(key)) if isinstance(text, str)]
        else:  # a user's scorer may use any other column
            continue
        read = [row["question"], row["answer"], row["rationale"] or "", row.get("completion", "")]
        read += [turn["content"] for turn in row.get("earlier_turns", ())]
        for text in texts:
            is_prose = len(_WORD.findall(text)) > _MOST_WORDS_IN_A_FACT and re.search(r"[^\W\d_]", text)
            is_whole_prompt = row["question"].partition("\n")[0] in text and row["answer"] in text
            is_needed = is_chat(value) or name == "prompt" or (is_prose and not is_whole_prompt)
            if is_needed and not any(text.strip() in part for part in read):
                return number
        if name in columns.ATTACHMENT_NAMES and is_nested(value) and len(value):
            return number
        first = number if is_metadata else first_asked.setdefault(row_key(row), number)
        has_other_value = str(table.records[first].get(key)) != str(record.get(key))
        if has_other_value and table.rows[first]["answer"] != row["answer"]:
            return number
    return None


def _is_metadata(table: Table, key: str) -> bool:
    return bare_name(key) in columns.METADATA_NAMES or bool(_IDENTIFIER.search(table.spellings[key]))


def _varies_in_words(table: Table, key: str) -> bool:
    values = [record.get(key) for record in table.records]
    has_words = any(is_nested(value) or re.search(r"[^\W\d_]{2}", str(value or "")) for value in values)
    return has_words and len(set(map(str, values))) > 1


def _flag(table: Table, flag: str, *keys: str) -> str:
    return f"--{flag} {shlex.join(table.spellings[key] for key in keys)}"


def _says_the_same(cells: list[str], answers: list[str]) -> bool:
    """Whether a column is empty, repeats the answers, or numbers them as `label` does beside `label_text`."""
    one_to_one = len(set(cells)) == len(set(answers)) == len(set(zip(cells, answers, strict=True)))
    return not any(cells) or cells == answers or (one_to_one and all(map(is_number, cells)))


def settle_kinds(table: Table, kind: str | None) -> None:
    """Set each row's kind: `kind` if it is given, the rows' own if all have one, or else what the answers suggest."""
    rows = table.rows
    kind = kind or ("labels" if table.has_label_sets else None)
    if kind is None and not all(row["kind"] for row in rows):
        answered = [(row["answer"], place) for row, place in zip(rows, table.places, strict=True) if row["answer"]]
        kind = _inferred_kind(table, answered) if answered else "text"
        # The answer `7` may have the alias `seven of them`.
        aliases = [alias for row in rows for alias in row.get("aliases", ())]
        if aliases and (kind == "label" or not all(map(make_scorer(kind).read_gold, aliases))):
            kind = "text"
    for row in rows:
        row["kind"] = (kind or row["kind"]) if row["answer"] else "text"


def _inferred_kind(table: Table, answered: list[tuple[str, str]]) -> str:
    """The kind of the answers in `answered`, where each is paired with its place."""
    # A column's type or name may say that the answers are classes, however few rows show it.
    has_class_type = isinstance(table.records[0].get(table.roles.answer or ""), ClassName)
    has_classes = has_class_type or is_class_column(table.roles.answer)
    counts = Counter(answer for answer, _ in answered)
    kind = infer_kind(answer for answer, _ in answered)
    if kind == "number" and has_class_type:
        return "label"
    if kind == "number" and has_classes and all(map(_INTEGER.fullmatch, counts)) and 2 * len(counts) <= len(answered):
        values = set(map(float, counts))
        if len(values) == len(counts) and (len(values) <= _FEW_CLASSES or max(values) - min(values) < 2 * len(values)):
            return "label"
        if table.needs_answer:
            raise ValueError(
                f"{answered[0][1]}: the {len(counts)} different answers, such as {shown(answered[0][0])}, may be "
                "classes or amounts. Give --kind label or --kind number."
            )
    if kind in (*_PLAIN_KINDS, "json"):
        return kind
    kinds = {answer: infer_kind([answer]) for answer in counts}
    usual, count = Counter(kinds[answer] for answer, _ in answered).most_common(1)[0]
    if has_classes and all(len(answer.split()) <= 8 for answer in counts):
        kind = "label"
        if usual != "number" or has_class_type:  # among numbered classes, a word may be NaN or a spreadsheet's error
            return kind
    is_mistake = usual in (*_PLAIN_KINDS, "json") and (usual, kind) != ("number", "math")
    if table.needs_answer and is_mistake and count > len(answered) / 2:
        for answer, place in answered:
            is_class = kind == "label" and usual != "number" and counts[answer] > 1  # such as maybe beside yes and no
            if kinds[answer] != usual and not is_class:
                raise ValueError(
                    f"{place}: the answer {shown(answer)} is not of the kind {usual}, as most are. Correct it, or "
                    f"give --kind {kind} to compare all answers as {kind}."
                )
    if table.needs_answer and kind == "text":
        _check_is_one_task(table, kinds)
    return kind


def _check_is_one_task(table: Table, kinds: dict[str, str]) -> None:
    """Refuse to compare as text what are, say, numbers in a quarter of the rows, or in all the rows of one task."""
    by_kind, by_task = defaultdict(list), defaultdict(list)
    for number, (record, row) in enumerate(zip(map(dict, table.records), table.rows, strict=True)):
        by_kind[kinds[row["answer"]]].append(number)
        for column in columns.TASK_COLUMNS:
            columns.lift_nested(record, column)
        by_task[str([record.get(column) for column in columns.TASK_COLUMNS])].append(number)
    for group in [*by_task.values(), *(group for group in by_kind.values() if 4 * len(group) >= len(table.rows))]:
        answers = [table.rows[number]["answer"] for number in group]
        if len(group) >= _FEWEST_ROWS_OF_A_TASK and (kind := infer_kind(answers)) in (*_PLAIN_KINDS, "math", "json"):
            raise ValueError(
                f"{table.places[group[0]]}: {len(group)} answers, such as {shown(answers[0])}, are of the kind {kind} "
                "and others are not, as if tasks were mixed. Give each row's kind in a column named kind, or give a "
                "--scorer, or --kind text to compare all answers as text."
            )


def settle_decimal_mark(table: Table, decimal_mark: str | None) -> None:
    """Rewrite numbers such as `1.234` for the user's decimal mark. With none, stop where one may be misread."""
    numeric = [(row, place) for row, place in zip(table.rows, table.places, strict=True) if row["kind"] == "number"]
    if decimal_mark == ",":
        for row, _ in numeric:
            row["answer"] = _DIGITS.sub(_with_decimal_point, row["answer"])
            if "aliases" in row:
                row["aliases"] = [_DIGITS.sub(_with_decimal_point, alias) for alias in row["aliases"]]
    if decimal_mark is not None:
        return
    numbers = [(number, place) for row, place in numeric for number in _DIGITS.findall(row["answer"])]
    clear = [number for number, _ in numbers if not _THREE_DIGITS_AFTER.fullmatch(number)]
    comma, point = (next(filter(_SHOWS_DECIMAL_MARK[mark].fullmatch, clear), None) for mark in ",.")
    for number, place in numbers:
        if not (match := _THREE_DIGITS_AFTER.fullmatch(number)):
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


def check_replies(table: Table) -> None:
    """Refuse a chat whose last turn does not give the answer beside it, since training would imitate that turn."""
    if not table.roles.answer or table.roles.completion:
        return
    for row, place in zip(table.rows, table.places, strict=True):
        if not (row["answer"] and (reply := row.get("completion"))) or any(own.enclosed for own in statements(reply)):
            continue
        is_named = any(re.search(rf"(?<!\w){re.escape(folded(own))}(?!\w)", folded(reply)) for own in gold_answers(row))
        if not (is_named or make_scorer(row["kind"]).mark([reply], row)[0].correct):
            raise ValueError(
                f"{place}: the chat ends in {shown(reply)}, which does not give the answer {shown(row['answer'])}, so "
                "it is a begun reply or a wrong one. Remove that turn. To imitate it all the same, give "
                f"{_flag(table, 'ignore-columns', table.roles.answer)}."
            )


def check_answers(table: Table) -> None:
    """Stop at a gold answer that no reply could match."""
    labels = label_set(row["answer"] for row in table.rows if row["kind"] == "label")
    scorers = {kind: make_scorer(kind, labels) for kind in {row["kind"] for row in table.rows}}
    read_each(lambda row: scorers[row["kind"]].check(row), table.places, table.rows)
