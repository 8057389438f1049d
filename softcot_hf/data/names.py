"""The names that data sets give their columns, by role and best first. Case, spaces, `_` and `-` do not count."""

import re
from collections.abc import Iterable


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace("_", "").split())


CHATS = _names("messages conversations conversation chat dialog dialogue")
# Text that is there to be classified, so that a column such as `category` is its answer.
TEXTS = _names(
    "text sentence utterance hypothesis sentence2 question2 text2 claim statement review review_text tweet comment "
    "comment_text message sms email ticket content headline article document body description"
)
QUESTIONS = (
    _names(
        "question problem question_text question_stem stem s_question problem_statement instruction prompt query "
        "sql_prompt goal ctx startphrase input inputs input_text"
    )
    + TEXTS
    + _names("q")
)
# What goes before the question, and what goes after it.
CONTEXTS = _names(
    "context contexts passage passages paragraph body story article document background scenario narrative premise "
    "sentence1 question1 text1 sentence text schema db_schema sql_schema sql_context create_table table"
)
INPUTS = _names("input inputs")
OPTIONS = _names("options choices answer_choices answer_options endings candidates alternatives")
# A list in one of these is a single answer with several parts. Elsewhere it is several right answers.
COLLECTIONS = _names("labels intents entities tags categories keywords slots json")
# No other column is taken for the answer beside one of these.
SURE_ANSWERS = _names("answer answer_key final_answer correct_answer gold_answer expected_answer ground_truth answers")
ANSWERS = (
    SURE_ANSWERS
    + _names(
        "correct correct_option cop answer_index answer_idx best_answer golden_answers target targets target_text gold "
        "label_text label_name gold_label label output outputs output_text expected_output expected response "
        "completion solution solutions l_solutions final_ans reference references sql query result"
    )
    + COLLECTIONS
    + _names("a")
)
# Beside a question these more often describe it than answer it.
CLASSES = _names("category intent class sentiment topic emotion queue department tag summary")
LABEL_SETS = _names("intents tags categories classes topics emotions keywords")
# Beside a reply these judge it, unless the reply states them.
RATINGS = _names("label correct is_correct accepted approved thumbs thumbs_up rating score reward feedback")
REPLIES = _names("answer completion response reply output")
TOOLS = _names("tools functions")
ALIASES = _names("aliases answer_aliases possible_answers accepted_answers alternative_answers correct_answers")
RATIONALES = _names("solution explanation reasoning reasoning_content thinking chain_of_thought cot exp steps")
SYSTEM_PROMPTS = _names("system system_prompt system_message")
EARLIER_TURNS = _names("earlier_turns history")
GROUPS = _names("paragraphs qas questions")  # lists of records that share the columns around them
# Facts about a row, which are no part of its question.
METADATA = _names(
    "id idx index uid uuid guid qid kind subject subject_name topic topic_name category type level difficulty grade "
    "split source src data_source dataset domain language lang url license"
)


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def bare_name(name: object) -> str:
    return re.sub(r"[\s_-]", "", column_key(name))


def find_all(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """The columns that have one of `names`, best first."""
    by_name = {bare_name(column): column for column in columns}
    return [by_name[name] for name in dict.fromkeys(names) if name in by_name]


def find(names: Iterable[str], columns: Iterable[str]) -> str | None:
    return next(iter(find_all(names, columns)), None)


def is_class_column(name: object) -> bool:
    """Whether a column's name says that it holds one class or several."""
    bare = bare_name(name)
    return bare != "summary" and (bare in CLASSES + LABEL_SETS or "label" in bare)


def looks_like_data(cell: str) -> bool:
    """Whether a cell is a number or a sentence, as no column's name is."""
    return len(cell.split()) > 5 or cell.rstrip().endswith(("?", "？", "。")) or is_number(cell)


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+$€£]{0,2}\d[\d.,]*%?", text.strip()))
