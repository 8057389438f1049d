"""Which column plays which role: what the user named, and for the rest what the names and values suggest."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import names
from .chats import is_chat
from .choices import option_columns
from .names import bare_name, column_key, find, find_all
from .spreadsheets import NO_HEADER
from .values import Record, is_list, is_nested, unpacked

FIELDS = ("id", "question", "answer", "rationale", "kind")
# Only a name in braces is replaced, so a template can run no code and a value is never read as a template.
TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class Columns:
    """What the user says about the columns. The default names mean "find it"."""

    question: str = "question"
    answer: str = "answer"
    rationale: str | None = None
    template: str | None = None
    first_position: int | None = None
    label_separator: str | None = None
    ignored: tuple[str, ...] = ()
    sort_labels: bool = True
    only_named: bool = False  # read these columns and a list in `options`, and look for nothing else

    @property
    def in_template(self) -> list[str]:
        return list(filter(None, TEMPLATE_FIELD.findall(self.template or "")))

    @property
    def named(self) -> list[str]:
        pairs = (self.question, "question"), (self.answer, "answer"), (self.rationale or "", "")
        return [name for name, default in pairs if name != default] + self.in_template


@dataclass
class Layout:
    """The columns of each role, as keys of the records."""

    question: str | None = None
    answer: str | None = None
    rationale: str | None = None
    completion: str | None = None
    aliases: str | None = None
    system_prompt: str | None = None
    earlier_turns: str | None = None
    options: str | None = None
    option_columns: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    in_template: list[str] = field(default_factory=list)

    @property
    def used(self) -> set[str]:
        return {name for value in vars(self).values() for name in (value if is_list(value) else [value]) if name}


def flattened(record: Mapping[str, Any], depth: int = 0) -> Iterator[Record]:
    """The questions in a record: one with a nested stem comes to the top, and a list of them shares its context."""
    question = find(names.QUESTIONS[: names.QUESTIONS.index("prompt")], record)
    group = None if question or depth > len(names.GROUPS) else find(names.GROUPS, record)
    if question and isinstance(nested := record[question], Mapping):
        if stem := find(("stem", "text", "question"), nested):
            record = {**{key: nested[key] for key in nested if key != stem}, **record, question: nested[stem]}
    elif group and is_list(inner := record[group]) and all(isinstance(item, Mapping) for item in inner):
        shared = {key: record[key] for key in record if key != group}
        for item in inner:
            yield from flattened({**shared, **item}, depth + 1)
        return
    yield dict(record)


def find_layout(records: list[Record], spelled: dict[str, str], columns: Columns, needs_answer: bool) -> Layout:
    """`spelled` gives each of the records' keys as the data spells it."""
    layout = Layout()
    for role in ("question", "answer", "rationale"):
        name = getattr(columns, role)
        is_named = name not in (None, role) or (columns.only_named and name is not None)
        if is_named and not (role == "question" and columns.template):
            if column_key(name) not in spelled:
                raise ValueError(no_column(role, name, list(spelled.values())))
            setattr(layout, role, column_key(name))
    if columns.template is not None:
        layout.in_template = _template_columns(columns, spelled)

    def free() -> list[str]:
        return [key for key in spelled if key not in layout.used]

    layout.rationale = layout.rationale or find(["rationale"], free())
    if columns.only_named:
        layout.options = "options" if "options" in spelled else None
        return layout

    layout.options = find(names.OPTIONS, [*free(), *layout.in_template])
    layout.option_columns = [] if layout.options else option_columns(free())
    was_named = layout.question, layout.answer
    if columns.template is None:
        layout.question = layout.question or find(names.QUESTIONS, free())
    layout.answer = layout.answer or next(iter(answer_columns(records, free())), None)
    chat = next((key for key in find_all(names.CHATS, free()) if is_chat(_first(records, key))), None)
    if chat and not (columns.template or was_named[0] or (layout.question and layout.answer)):
        layout.question = chat
    if not (layout.question or columns.template):
        raise ValueError(no_column("question", "question", list(spelled.values())))
    holds_chat = layout.question is not None and is_chat(_first(records, layout.question))
    is_text = layout.question is None or bare_name(layout.question) in names.TEXTS
    if not (layout.answer or holds_chat):
        others = [key for key in free() if bare_name(key) not in ("id", "")]
        layout.answer = find(names.CLASSES, free()) if is_text or len(others) == 1 else None
        if needs_answer and not layout.answer:
            raise ValueError(no_column("answer", "answer", list(spelled.values())))

    is_rated = not was_named[1] and bare_name(layout.answer) in names.RATINGS
    if layout.answer and (
        is_chat(_first(records, layout.answer)) or (layout.answer == "completion" and not was_named[1])
    ):
        layout.answer, layout.completion = None, layout.answer
        layout.answer = None if was_named[1] else next(iter(answer_columns(records, free())), None)
    elif "completion" in free() and (is_rated or set(FIELDS) <= set(spelled)):  # `load_task` writes the fields
        layout.completion = "completion"
    rationales = (key for key in find_all(names.RATIONALES, free()) if not names.is_number(str(_first(records, key))))
    layout.rationale = layout.rationale or next(rationales, None)
    layout.aliases = find(names.ALIASES, free())
    layout.system_prompt = find(names.SYSTEM_PROMPTS, free())
    layout.earlier_turns = next(
        (key for key in find_all(names.EARLIER_TURNS, free()) if _has_turns(records, key)), None
    )
    if layout.question and not holds_chat:
        headings = ("subject", "title") if is_text else ()
        layout.before = _adding(find_all(("instruction", *headings, *names.CONTEXTS), free()), layout.question, records)
        layout.after = _adding(find_all(names.INPUTS, free()), layout.question, records)
    return layout


def answer_columns(records: list[Record], keys: list[str]) -> list[str]:
    """The columns that are named like an answer, best first. Beside a query, `sql` may be only its parse tree."""
    found = find_all(names.ANSWERS, keys)
    return [key for key in found if not (key == "sql" and "query" in records[0] and is_nested(_first(records, key)))]


def no_column(role: str, name: str, found: list[str]) -> str:
    advice = f"Name the {role}'s column with --{role}-column."
    if any(map(names.looks_like_data, found)):
        advice = f"{NO_HEADER} If it has one, name the {role}'s column with --{role}-column."
    return f"no column {name!r} among {str(found)[:200]}. {advice}"


def _template_columns(columns: Columns, spelled: dict[str, str]) -> list[str]:
    found = str(list(spelled.values()))[:200]
    if not columns.in_template:
        raise ValueError(f"the question template names no column. Put one of {found} in braces.")
    for name in columns.in_template:
        if column_key(name) not in spelled:
            raise ValueError(
                f"the question template names {name!r}, which is not among the columns {found}. "
                "For a plain brace, write {{ or }}."
            )
    return list(map(column_key, columns.in_template))


def _first(records: list[Record], key: str) -> Any:
    values = (record.get(key) for record in records)
    return unpacked(next((value for value in values if is_list(value) or value), None))


def _has_turns(records: list[Record], key: str) -> bool:
    values = (unpacked(record.get(key)) for record in records)
    return any(is_chat(value) or (is_list(value) and len(value) > 0 and is_list(value[0])) for value in values)


def _adding(keys: list[str], question: str, records: list[Record]) -> list[str]:
    """The columns that add to the question: not a part of it, and not a whole prompt that may hold the answer too."""

    def repeats(extra: Any, asked: Any) -> bool:
        both = isinstance(extra, str) and isinstance(asked, str)
        return extra is None or (both and (extra.strip() in asked or asked.strip() in extra))

    return [key for key in keys if not all(repeats(record.get(key), record.get(question)) for record in records)]
