"""Made-up rows in the layouts of well-known data sets. A warning that a test does not expect is an error."""

import json

import datasets
import pytest

from softcot_hf import DataSource, load_task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STORY, ASKED = "Ana has 3 cats and 4 dogs.", "How many pets has she?"
BOTH = f"{STORY}\n\n{ASKED}"
METAL, OPTIONS = "Which is a metal?", ["wool", "tin", "cork"]
LETTERED = f"{METAL}\nOptions:\n(A) wool\n(B) tin\n(C) cork"
SYSTEM, HELLO, HI = (
    {"role": role, "content": text} for role, text in (("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"))
)
USER, REPLY = {"role": "user", "content": ASKED}, {"role": "assistant", "content": "7"}


def columns(*names):
    return dict(zip(names, OPTIONS, strict=True))


def expect(question, answer, kind, **more):
    return {"id": "1", "question": question, "answer": answer, "rationale": None, "kind": kind} | more


PETS, CHOICE = expect(BOTH, "7", "number"), expect(LETTERED, "B", "choice")
CHAT = expect(ASKED, "7", "number", completion="7", earlier_turns=[SYSTEM, HELLO, HI])
LABELLED = [{"label": label, "text": text} for label, text in zip("ABC", OPTIONS, strict=True)]
LAYOUTS = {
    "body": ({"Body": STORY, "Question": ASKED, "Answer": 7, "Type": "Addition", "Equation": "3 + 4"}, PETS),
    "passage": ({"passage": STORY, "question": ASKED, "answer": True}, expect(BOTH, "yes", "yes_no")),
    "context in the question": ({"body": STORY, "question": BOTH, "answer": 7}, PETS),
    "input": ({"instruction": STORY, "input": ASKED, "output": "7"}, PETS),
    "response": ({"instruction": ASKED, "context": STORY, "response": "7", "category": "closed_qa"}, PETS),
    "spans": (
        {"context": STORY, "question": ASKED, "answers": {"text": ["7", "7", "seven"], "answer_start": [0, 0, 1]}},
        PETS | {"aliases": ["seven"]},
    ),
    "paragraphs": (
        {"paragraphs": [{"context": STORY, "qas": [{"question": ASKED, "answers": [{"text": 7, "answer_start": 0}]}]}]},
        PETS,
    ),
    "aliases": (
        {"question": "Where?", "answer": {"aliases": ["NYC", "New York"], "value": "New York", "type": "Entity"}},
        expect("Where?", "New York", "text", aliases=["NYC"]),
    ),
    "list of answers": (
        {"question": "Where?", "answer": ["New York", "NYC"]},
        expect("Where?", "New York", "text", aliases=["NYC"]),
    ),
    "schema": (
        {"db_id": "zoo", "question": ASKED, "schema": "CREATE TABLE pets (a)", "query": "SELECT count(*) FROM pets"},
        expect(f"CREATE TABLE pets (a)\n\n{ASKED}", "SELECT count(*) FROM pets", "text"),
    ),
    "category": ({"text": "It is lost", "category": "lost_card"}, expect("It is lost", "lost_card", "label")),
    "ticket": ({"subject": "Card", "body": "Lost", "queue": "cards"}, expect("Card\n\nLost", "cards", "label")),
    "pair": ({"premise": STORY, "hypothesis": ASKED, "label": "neutral"}, expect(BOTH, "neutral", "label")),
    "object": (
        {"text": STORY, "output": {"name": "Aña", "cats": 3, "age": 1.5, "zip": "007", "ok": True}},
        expect(STORY, '{"age":1.5,"cats":3,"name":"Aña","ok":true,"zip":"007"}', "json"),
    ),
    "set of labels": ({"text": STORY, "intents": ["a", "b"]}, expect(STORY, '["a","b"]', "labels")),
    "boxed solution": (
        {"problem": ASKED, "level": "Level 1", "solution": r"Not \boxed{1}, but $\boxed{\sqrt{2}}$."},
        expect(ASKED, r"\sqrt{2}", "math", rationale=r"Not \boxed{1}, but $\boxed{\sqrt{2}}$."),
    ),
    "solution and answer": (
        {"problem": ASKED, "solution": "Add them.", "answer": "7"},
        expect(ASKED, "7", "number", rationale="Add them."),
    ),
    "text and label lists": (
        {"question_stem": METAL, "choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        CHOICE,
    ),
    "nested stem": ({"question": {"stem": METAL, "choices": LABELLED}, "answerKey": "B"}, CHOICE),
    "endings": (
        {"ctx_a": "Which is", "ctx": METAL, "endings": OPTIONS, "label": "0"},
        CHOICE | {"answer": "A"},
    ),
    "last position": ({"question": METAL, **columns("opa", "opb", "opc"), "cop": 3}, CHOICE | {"answer": "C"}),
    "lettered columns": ({"question": METAL, **columns("A", "B", "C"), "answer": "b"}, CHOICE),
    "named column": ({"question": METAL, **columns("Option 1", "Option 2", "Option 3"), "answer": "option2"}, CHOICE),
    "options in one text": ({"Problem": METAL, "options": "a ) wool , b ) tin , c ) cork", "correct": "b"}, CHOICE),
    "options as pandas writes them": ({"question": METAL, "choices": str(OPTIONS), "answer": "B. tin"}, CHOICE),
    "options in an object": ({"question": METAL, "options": columns("A", "B", "C"), "answer": "tin"}, CHOICE),
    "options in the question": ({"question": LETTERED, "choices": OPTIONS, "answer": "B"}, CHOICE),
    "letter in brackets": ({"question": METAL, "options": OPTIONS, "answer": "(b)"}, CHOICE),
    "terms of a sum": ({"question": "1 + 1?", "a": 1, "b": 1, "answer": 2}, expect("1 + 1?", "2", "number")),
    "messages": ({"messages": [SYSTEM, HELLO, HI, USER, REPLY]}, CHAT),
    "sharegpt": (
        {
            "system": "Be brief.",
            "conversations": [
                {"from": who, "value": text}
                for who, text in (("human", "Hello"), ("gpt", "Hi"), ("human", ASKED), ("gpt", "7"))
            ],
        },
        CHAT,
    ),
    "history": ({"system": "Be brief.", "history": [["Hello", "Hi"]], "prompt": ASKED, "completion": " 7"}, CHAT),
    "chat prompt and completion": ({"prompt": [SYSTEM, HELLO, HI, USER], "completion": [REPLY]}, CHAT),
    "chat prompt and answer": (
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": ASKED}]}], "ground_truth": 7},
        expect(ASKED, "7", "number"),
    ),
    "completion as an object": (
        {"prompt": STORY, "completion": [{"role": "owner"}]},
        expect(STORY, '[{"role":"owner"}]', "json", completion='[{"role":"owner"}]'),
    ),
    "position from a spreadsheet": (
        {"question": METAL, "choices": OPTIONS, "answer": "3E+00"},
        CHOICE | {"answer": "C"},
    ),
    "stated completion": (
        {"prompt": ASKED, "completion": "<think>The answer is 1.</think>Add them. The answer is 7."},
        expect(
            ASKED,
            "7",
            "number",
            rationale="Add them.",
            completion="<think>The answer is 1.</think>Add them. The answer is 7.",
        ),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_with_no_options_and_what_is_loaded_loads_again(tmp_path, name):
    record, row = LAYOUTS[name]
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert DataSource(path).rows("test") == DataSource([record]).rows("test") == [row]
    loaded = load_task(path)
    assert set(loaded.column_names) == set(row) and DataSource(loaded).rows("test") == [row]


def test_keys_that_only_some_rows_have_survive_a_data_set():
    records = [{"messages": [SYSTEM, USER, REPLY], "aliases": ["seven"]}, {"messages": [USER, REPLY]}]
    rows = DataSource(records).rows("test")
    assert set(rows[0]) - set(rows[1]) == {"aliases", "earlier_turns"}
    assert DataSource(load_task(records)).rows("test") == rows


def test_a_completion_is_its_own_answer_unless_all_state_one():
    completions = ["Add them.\n#### 7", "Who knows"]
    assert load_task([{"prompt": ASKED, "completion": text} for text in completions])["answer"] == completions


def test_named_columns_are_obeyed():
    record = {"prompt": "Unused", "completion": "7", "question": "Unused too", "answer": "8", "body": ASKED}
    rows = DataSource([record], question_column="Body", answer_column="completion").rows("test")
    assert rows == [expect(ASKED, "7", "number")]
    with pytest.raises(ValueError, match="no column 'reply'"):
        load_task([record], answer_column="reply")


def test_a_column_with_the_whole_prompt_and_its_answer_is_no_context():
    assert load_task([{"instruction": ASKED, "output": "7", "text": f"{ASKED} Response: 7"}])["question"] == [ASKED]


def test_an_alias_that_is_no_number_makes_the_kind_text():
    assert load_task([{"question": ASKED, "answer": ["7", "a few"]}])["kind"] == ["text"]


def test_a_template_joins_columns_as_text():
    record = {"Left side": "{right} \\1 {0.__class__}", "right": 3, "choices": OPTIONS, "answer": "tin"}
    row = load_task([record], question_template="{{{left side}}} {Right}")[0]
    assert (row["question"], row["answer"]) == (LETTERED.replace(METAL, "{{right} \\1 {0.__class__}} 3"), "B")
    placed = load_task([record], question_template="{choices}\n{right}{left side}")[0]["question"]
    assert placed == "(A) wool\n(B) tin\n(C) cork\n3" + record["Left side"]
    for template, message in (("{right.real}", r"names 'right\.real'.*'Left side'"), ("right", "names no column")):
        with pytest.raises(ValueError, match=message):
            load_task([record], question_template=template)


def choosing(*answers, options=OPTIONS):
    return [{"question": METAL, "choices": options, "answer": answer} for answer in answers]


def test_positions_that_could_count_from_0_or_1_must_be_settled():
    with pytest.raises(ValueError, match=r"from 0 or .* from 1.*--first-position"):
        load_task(choosing(1, 2))
    assert [list(load_task(choosing(1, 2), first_position=i)["answer"]) for i in (0, 1)] == [["B", "C"], ["A", "B"]]
    with pytest.raises(ValueError, match=r"or an option's text.*--kind number"):
        load_task(choosing(0, 2, options=[2, 0, 5]))
    assert load_task(choosing(0, 2, options=[2, 0, 5]), kind="number")["answer"] == ["0", "2"]


def test_a_class_label_counts_from_0():
    data = datasets.Dataset.from_list(choosing(1, 2)).cast_column("answer", datasets.ClassLabel(names=["1", "2", "3"]))
    assert load_task(data)["answer"] == ["B", "C"]


def test_options_run_to_z():
    row = load_task(choosing(0, 25, options=[f"word {i}" for i in range(26)]))[1]
    assert row["question"].endswith("(Z) word 25") and (row["answer"], row["kind"]) == ("Z", "choice")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (choosing("A", "B", "D"), "row 3: the answer 'D' is not one of the 3 options"),
        (choosing("iron", "zinc"), "row 1: most answers, such as 'iron', are not an option's.*--kind text"),
        (choosing(0, 1, 3), "row 3: the answer '3' is not one of the 3 options"),
        (choosing("A", options=list(range(27))), "row 1: there are 27 options"),
        ([{"messages": [USER, REPLY]}, {"messages": [USER]}], "row 2: there is no finished reply"),
        ([{"messages": [USER, {"role": "tool", "content": "7"}, REPLY]}], "row 1: a turn has the role 'tool'"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}, REPLY]}], "row 1: .*other than text"),
        ([{"question": ASKED, "category": "pets", "reply": "7"}], "--answer-column"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(records, message):
    with pytest.raises(ValueError, match=message):
        load_task(records)


def test_a_list_of_different_numbers_is_aliases_or_json_as_asked(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"question": "Roots?", "answer": [1, 2]}')
    with pytest.raises(ValueError, match=r"row 1.*--kind json.*--kind number"):
        load_task(path)
    assert load_task(path, kind="number")[0]["aliases"] == ["2"]
    assert load_task(path, kind="json")["answer"] == ["[1,2]"]


def test_two_columns_with_no_header_keep_their_first_row(tmp_path):
    (path := tmp_path / "a.tsv").write_text(f"{ASKED}\t7\nAnd cats?\t3\n")
    assert load_task(path)["answer"] == ["7", "3"]


def test_rows_for_a_users_scorer_keep_their_columns_and_need_no_answer(tmp_path):
    record = {"prompt": ASKED, "Tests": ["assert pets == 7"], "weight": 0.5, "limits": {"words": 3}}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert DataSource(path).rows("test", keep_columns=True) == [expect(ASKED, "", "text", columns=record)]
