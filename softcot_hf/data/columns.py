"""Finding the role of each column, from what the user named and from the columns' names and values."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from .values import Record, is_chat, is_list, is_sentence, parse_cell

NO_HEADER = "The table seems to have no header. Add a first line that names its columns, such as question and answer."

FIELDS = ("id", "question", "answer", "rationale", "kind")
# Only a name in braces is replaced, so a template can run no code and a value is never read as a template.
TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_OPTION_COLUMN = re.compile(r"(option|opt|op|choice|alternative|answer|ans|ending|solution|sol|)([a-z]|\d{1,2})")


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace("_", "").split())


# The usual names of each role's column, best first. Case, spaces, `_` and `-` do not count.
CHAT_NAMES = _names("messages conversations conversation chat dialog dialogue")
# Text that is there to be classified, so that a column such as `category` is its answer.
TEXT_NAMES = _names(
    "text sentence utterance hypothesis sentence2 question2 text2 claim statement review review_text tweet comment "
    "comment_text message sms email ticket content headline article document body description"
)
PROMPT_NAMES = _names(
    "question problem question_text question_stem stem s_question problem_statement instruction prompt query "
    "sql_prompt goal ctx startphrase input inputs input_text"
)
QUESTION_NAMES = (*PROMPT_NAMES, *TEXT_NAMES, "q")
# What goes before the question, and what goes after it.
CONTEXT_NAMES = _names(
    "context contexts passage passages paragraph body story article document background scenario narrative premise "
    "sentence1 question1 text1 sentence text schema db_schema sql_schema sql_context create_table table"
)
INPUT_NAMES = _names("input inputs")
OPTION_NAMES = _names("options choices answer_choices answer_options endings candidates alternatives")
# A list in one of these is a single answer with several parts. Elsewhere it is several right answers.
COLLECTION_NAMES = _names("labels intents entities tags categories keywords slots json")
# No other column is taken for the answer beside one of these.
SURE_ANSWER_NAMES = _names(
    "answer answer_key final_answer correct_answer gold_answer expected_answer ground_truth answers"
)
VERL_ANSWER = "reward_model.ground_truth"
_OTHER_ANSWER_NAMES = _names(
    f"{VERL_ANSWER} correct correct_option cop answer_index answer_idx best_answer golden_answers target targets "
    "target_text gold label_text label_name gold_label label output outputs output_text expected_output expected "
    "response completion solution solutions l_solutions final_ans reference references query sql result"
)
ANSWER_NAMES = (*SURE_ANSWER_NAMES, *_OTHER_ANSWER_NAMES, *COLLECTION_NAMES, "a")
# These may hold what a puzzle asks the reply to reach, in place of the reply's answer.
TARGET_NAMES = _names(f"{VERL_ANSWER} target targets expected result")
# Beside a question these more often describe it than answer it.
CLASS_NAMES = _names("category intent class sentiment topic emotion queue department tag summary")
LABEL_SET_NAMES = _names("intents tags categories classes topics emotions keywords")
# Beside a reply these judge it, unless the reply states them.
RATING_NAMES = _names("label correct is_correct accepted approved thumbs thumbs_up rating score reward feedback")
REPLY_NAMES = _names("answer completion response reply output")
ATTACHMENT_NAMES = _names("tools functions images videos")
REWARD_NAMES = _names("reward_model extra_info")  # verl keeps these for the reward function
TASK_COLUMNS = ("data_source", "source", "task", "metadata.source_dataset")  # these name each row's task in a mixture
ALIAS_NAMES = _names("aliases answer_aliases possible_answers accepted_answers alternative_answers correct_answers")
RATIONALE_NAMES = _names(
    "solution explanation reasoning reasoning_content thinking chain_of_thought cot exp steps "
    "worked_solution solution_steps step_by_step working workings derivation"
)
SYSTEM_PROMPT_NAMES = _names("system system_prompt system_message")
HISTORY_NAMES = _names("earlier_turns history")
GROUP_NAMES = _names("paragraphs qas questions")  # lists of records that share the columns around them
# Facts about a row, which are no part of its question.
METADATA_NAMES = _names(
    "id idx index uid uuid guid qid kind subject subject_name topic topic_name category type level difficulty grade "
    "split source src data_source dataset domain language lang url license"
)


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def bare_name(name: object) -> str:
    """A column's name in the form in which it is compared with the usual names."""
    return re.sub(r"[\s_-]", "", column_key(name))


def find_columns(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """The columns that have one of `names`, best first."""
    by_name = {bare_name(column): column for column in columns}
    return [by_name[name] for name in dict.fromkeys(names) if name in by_name]


def find_column(names: Iterable[str], columns: Iterable[str]) -> str | None:
    return next(iter(find_columns(names, columns)), None)


def is_class_column(name: object) -> bool:
    """Whether a column's name says that it holds one class or several."""
    bare = bare_name(name)
    return bare != "summary" and (bare in CLASS_NAMES + LABEL_SET_NAMES or "label" in bare)


def looks_like_data(cell: str) -> bool:
    """Whether a cell is a number or a sentence, as no column's name is."""
    return is_sentence(cell) or is_number(cell)


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+$€£]{0,2}\d[\d.,]*%?", text.strip()))


@dataclass(frozen=True)
class ColumnOptions:
    """What the user says about the columns. A column that keeps its default name here is found by the usual names."""

    question: str = "question"
    answer: str = "answer"
    rationale: str | None = None
    template: str | None = None
    first_position: int | None = None
    label_separator: str | None = None
    ignored: tuple[str, ...] = ()
    needs_rationale: bool = True  # if its column is named

    @property
    def in_template(self) -> list[str]:
        return list(filter(None, TEMPLATE_FIELD.findall(self.template or "")))

    @property
    def named(self) -> list[str]:
        pairs = (self.question, "question"), (self.answer, "answer"), (self.rationale or "", "")
        return [name for name, default in pairs if name != default] + self.in_template


@dataclass
class Roles:
    """Which columns play which role. Each is given by its `column_key`."""

    question: str | None = None
    answer: str | None = None
    rationale: str | None = None
    completion: str | None = None
    aliases: str | None = None
    system_prompt: str | None = None
    earlier_turns: str | None = None
    options: str | None = None
    option_columns: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)  # joined to the start of the question, such as a passage
    after: list[str] = field(default_factory=list)  # joined to its end, such as Alpaca's input
    in_template: list[str] = field(default_factory=list)

    @property
    def used(self) -> set[str]:
        return {name for value in vars(self).values() for name in (value if is_list(value) else [value]) if name}


def flatten_questions(record: Mapping[str, Any], depth: int = 0) -> Iterator[Record]:
    """One flat record for each question. The questions of a nested list share the columns around that list."""
    question = find_column(QUESTION_NAMES[: QUESTION_NAMES.index("prompt")], record)
    group = None if question or depth > len(GROUP_NAMES) else find_column(GROUP_NAMES, record)
    if question and isinstance(nested := record[question], Mapping):
        if stem := find_column(("stem", "text", "question"), nested):
            record = {**{key: nested[key] for key in nested if key != stem}, **record, question: nested[stem]}
    elif group and is_list(inner := record[group]) and all(isinstance(item, Mapping) for item in inner):
        shared = {key: record[key] for key in record if key != group}
        for item in inner:
            yield from flatten_questions({**shared, **item}, depth + 1)
        return
    yield dict(record)


def lift_nested(record: Record, name: str) -> None:
    """Move the value that a dotted name reaches, if there is one, into a column of that name."""
    outer, dot, inner = name.partition(".")
    if name not in record and dot and isinstance(parent := parse_cell(record.get(outer)), Mapping):
        parent = {column_key(key): value for key, value in parent.items()}
        lift_nested(parent, inner)
        if inner in parent:
            record[name], record[outer] = parent.pop(inner), parent


def _option_columns(columns: Iterable[str]) -> list[str]:
    """The longest run of columns such as `A`, `B`, `C` or `choice0`, `choice1`, in order."""
    groups: dict[str, dict[str, str]] = {}
    for column in columns:
        if (match := _OPTION_COLUMN.fullmatch(bare_name(column))) and (match[1] or match[2].isalpha()):
            groups.setdefault(match[1], {})[match[2]] = column
    runs = []
    for group in groups.values():
        for labels in (ascii_lowercase, map(str, range(27)), map(str, range(1, 28))):
            runs.append([group[label] for label in takewhile(group.__contains__, labels)])
    longest = max(runs, key=len, default=[])
    return longest if len(longest) > 1 else []


def find_roles(records: list[Record], spellings: dict[str, str], columns: ColumnOptions, needs_answer: bool) -> Roles:
    """Give the columns their roles: first those that the user named, then the rest by their names and values.

    The records have `column_key`s as their keys, and `spellings` has each key's name as the data spells it.
    """
    roles = Roles()
    for role in ("question", "answer", "rationale"):
        name = getattr(columns, role)
        if name not in (None, role) and not (role == "question" and columns.template):
            if column_key(name) in spellings:
                setattr(roles, role, column_key(name))
            elif role != "rationale" or columns.needs_rationale:
                raise ValueError(missing_column_message(role, name, list(spellings.values())))
    if columns.template is not None:
        roles.in_template = _template_columns(columns, spellings)

    def unused() -> list[str]:
        return [key for key in spellings if key not in roles.used]

    roles.rationale = roles.rationale or find_column(["rationale"], unused())
    roles.options = find_column(OPTION_NAMES, [*unused(), *roles.in_template])
    roles.option_columns = [] if roles.options else _option_columns(unused())
    is_question_named, is_answer_named = bool(roles.question), bool(roles.answer)
    if columns.template is None:
        roles.question = roles.question or find_column(QUESTION_NAMES, unused())
    roles.answer = roles.answer or find_column(ANSWER_NAMES, unused())
    chat = next((key for key in find_columns(CHAT_NAMES, unused()) if is_chat(_first_value(records, key))), None)
    if chat and not (columns.template or is_question_named or (roles.question and roles.answer)):
        roles.question = chat
    if not (roles.question or columns.template):
        message = missing_column_message("question", "question", list(spellings.values()))
        lacks_answer = needs_answer and not roles.answer and not find_column(CLASS_NAMES, unused())
        raise ValueError(message + " Name the answer's column too, with --answer-column." * lacks_answer)
    holds_chat = roles.question is not None and is_chat(_first_value(records, roles.question))
    is_text = roles.question is None or bare_name(roles.question) in TEXT_NAMES
    if not (roles.answer or holds_chat):
        others = [key for key in unused() if bare_name(key) not in ("id", "")]
        roles.answer = find_column(CLASS_NAMES, unused()) if is_text or len(others) == 1 else None
        if needs_answer and not roles.answer:
            raise ValueError(missing_column_message("answer", "answer", list(spellings.values())))

    is_rated = not is_answer_named and bare_name(roles.answer) in RATING_NAMES
    is_completion = roles.answer == "completion" and not is_answer_named
    if roles.answer and (is_completion or is_chat(_first_value(records, roles.answer))):
        roles.answer, roles.completion = None, roles.answer
        roles.answer = None if is_answer_named else find_column(ANSWER_NAMES, unused())
    elif "completion" in unused() and (is_rated or set(FIELDS) <= set(spellings)):  # `load_task` writes the fields
        roles.completion = "completion"
    not_counts = [key for key in unused() if not is_number(str(_first_value(records, key)))]
    roles.rationale = roles.rationale or find_column(RATIONALE_NAMES, not_counts)
    roles.aliases = find_column(ALIAS_NAMES, unused())
    roles.system_prompt = find_column(SYSTEM_PROMPT_NAMES, unused())
    roles.earlier_turns = next((key for key in find_columns(HISTORY_NAMES, unused()) if _has_turns(records, key)), None)
    if roles.question and not holds_chat:
        headings = ("subject", "title") if is_text else ()
        contexts = find_columns(("instruction", *headings, *CONTEXT_NAMES), unused())
        roles.before = _adding_to_question(contexts, roles.question, records)
        roles.after = _adding_to_question(find_columns(INPUT_NAMES, unused()), roles.question, records)
    return roles


def missing_column_message(role: str, name: str, found: list[str]) -> str:
    other_way = "build it with --question-template" if role == "question" else "give a --scorer"
    advice = f"Name the {role}'s column with --{role}-column" + (f", or {other_way}." if role != "rationale" else ".")
    no_header = f" {NO_HEADER}" if any(map(looks_like_data, found)) else ""
    return f"no column {name!r} among {str(found)[:200]}.{no_header} {advice}"


def _template_columns(columns: ColumnOptions, spellings: dict[str, str]) -> list[str]:
    found = str(list(spellings.values()))[:200]
    if not columns.in_template:
        raise ValueError(f"the question template names no column. Put one of {found} in braces.")
    for name in columns.in_template:
        if column_key(name) not in spellings:
            raise ValueError(
                f"the question template names {name!r}, which is not among the columns {found}. "
                "For a plain brace, write {{ or }}."
            )
    return list(map(column_key, columns.in_template))


def _first_value(records: list[Record], key: str) -> Any:
    values = (record.get(key) for record in records)
    return parse_cell(next((value for value in values if is_list(value) or value), None))


def _has_turns(records: list[Record], key: str) -> bool:
    values = (parse_cell(record.get(key)) for record in records)
    return any(is_chat(value) or (is_list(value) and len(value) > 0 and is_list(value[0])) for value in values)


def _adding_to_question(keys: list[str], question: str, records: list[Record]) -> list[str]:
    """The columns that add to the question: not a part of it, and not a whole prompt that may hold the answer too."""

    def repeats(extra: Any, asked: Any) -> bool:
        both = isinstance(extra, str) and isinstance(asked, str)
        return extra is None or (both and (extra.strip() in asked or asked.strip() in extra))

    return [key for key in keys if not all(repeats(record.get(key), record.get(question)) for record in records)]
