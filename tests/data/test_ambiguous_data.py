"""Data that could be misread is read rightly, or refused with its row, its cause and an option that settles it."""

import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from softcot_hf import DataSource, is_correct, load_task

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SENTENCE = "The shop on the corner opens at nine."


def column(name, *cells, **others):
    """A record for each cell, with a different text in each."""
    return [
        {"text": f"Ticket {i}", name: cell} | {key: values[i] for key, values in others.items()}
        for i, cell in enumerate(cells)
    ]


def chat(reply, question="What is 2 plus 4?", **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply, **more}]}


def answers(data, **options):
    return [row["answer"] for row in DataSource(data, **options).rows("test")]


def kind(data, **options):
    (found,) = {row["kind"] for row in DataSource(data, **options).rows("test")}
    return found


def refused(data, message, **options):
    with pytest.raises(ValueError, match=message):
        DataSource(data, **options).rows("test")


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("label", [0, 1, 2] * 2, "label"),
        ("category", ["-1.0", "1.0"] * 2, "label"),
        ("label", list(range(77)) * 2, "label"),
        ("label", [12, 7, 340, 5], "number"),
        ("label", [0.5, 1.5] * 2, "number"),
        ("answer", [0, 1, 2] * 2, "number"),
    ],
)
def test_recurring_integers_in_a_column_of_labels_are_classes(name, cells, expected):
    assert kind(column(name, *cells)) == expected
    assert kind(column(name, *cells), kind="number") == "number"


def test_many_scattered_integers_may_be_classes_or_amounts():
    refused(column("label", *[i * i for i in range(30)] * 2), "row 1.*--kind label or --kind number")


def test_a_class_label_with_numbers_for_names_is_a_class():
    stars = datasets.Dataset.from_list(column("answer", 0, 2)).cast_column(
        "answer", datasets.ClassLabel(names=["1", "2", "3"])
    )
    assert (answers(stars), kind(stars)) == (["1", "3"], "label")


SETS = [["repair"], ["repair", "billing"], ["billing", "repair"], ["billing"]]
SPELLINGS = {
    "list": list,
    "pandas": str,
    "json": json.dumps,
    "numpy": lambda labels: str(labels).replace(",", ""),
    "set": lambda labels: str(labels).replace("[", "{").replace("]", "}"),
    "bare if alone": lambda labels: labels if labels[1:] else labels[0],
    **{mark: mark.join for mark in ("#", "|", "; ", ",")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["label", "tags"])
def test_several_labels_in_a_cell_are_one_set_in_any_order(name, spelling):
    records = column(name, *map(SPELLINGS[spelling], SETS))
    for options in ({}, {"kind": "labels"}, {"kind": "json"}):
        assert list(map(json.loads, answers(records, **options))) == list(map(sorted, SETS))
    assert kind(records) == "labels" and load_task(load_task(records)).to_list() == load_task(records).to_list()


def test_a_set_of_labels_is_right_in_any_order():
    row = load_task(column("labels", *SETS))[1]
    replies = ['["repair", "billing"]', 'They are ["billing", "repair"].', '["billing"]', '["billing", "repair", "x"]']
    assert [is_correct(reply, row["answer"], row["kind"]) for reply in replies] == [True, True, False, False]


def test_the_spellings_of_a_label_in_sets_are_one():
    assert answers(column("labels", ["late"], ["Late."], ["late"])) == ['["late"]'] * 3


def test_joined_labels_are_found_in_a_column_named_answer():
    assert answers(column("answer", *map("|".join, SETS * 3)))[1] == '["billing","repair"]'


def test_a_list_of_class_labels_gives_their_names():
    feature = datasets.List(datasets.ClassLabel(names=["repair", "billing"]))
    data = datasets.Dataset.from_list(column("labels", [0, 1], [1, 0])).cast_column("labels", feature)
    assert answers(data) == ['["billing","repair"]'] * 2


@pytest.mark.parametrize("cells", [[[1, 0], [0, 1]], [[0, 0, 1], [1, 1, 0]], [["O", "B", "O"], ["O", "B"]]])
def test_a_vector_or_a_tag_for_each_word_keeps_its_order(cells):
    for spell in (list, str, SPELLINGS["numpy"]):
        assert list(map(json.loads, answers(column("labels", *map(spell, cells))))) == cells


@pytest.mark.parametrize(
    ("cells", "mark"), [(["home", "home, garden"], ","), (["a", "a/b", "b"], "/"), (["2", "2,5", "5"], ",")]
)
def test_a_mark_that_may_be_part_of_a_label_must_be_settled(cells, mark):
    records = column("label", *cells)
    refused(records, f"row 2.*--label-separator '{mark}'.*--kind label")
    assert answers(records, kind="label") == cells
    assert json.loads(answers(records, label_separator=mark)[1]) == sorted(map(str.strip, cells[1].split(mark)))


def test_a_mark_that_joins_no_labels_is_part_of_a_name():
    cells = ["C#", "C", "Sci/Tech", "spam", "not spam", "Arts, crafts"]
    assert answers(column("label", *cells)) == cells


def test_keys_that_arrow_fills_in_are_no_part_of_an_answer(tmp_path):
    values = [{"city": "Oslo", "stops": [{"by": "air"}, {"at": "noon"}]}, {"day": "Friday"}]
    data = datasets.Dataset.from_list(column("json", *values))
    data.to_parquet(path := tmp_path / "a.parquet")
    assert list(map(json.loads, answers(data))) == list(map(json.loads, answers(path))) == values
    assert DataSource(data).rows("test", keep_columns=True)[0]["columns"]["json"]["day"] is None
    assert answers(column("json", {"day": None})) == ['{"day":null}']


def test_a_parquet_map_is_an_object(tmp_path):
    slots = pyarrow.array([[("city", "Oslo")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    parquet.write_table(pyarrow.table({"text": ["Fly"], "slots": slots}), tmp_path / "a.parquet")
    assert answers(tmp_path / "a.parquet") == ['{"city":"Oslo"}']


def test_options_as_numpy_prints_them_stay_apart():
    row = load_task([{"question": "Which?", "choices": """['wool' "Tom's tin"\n 'a b']""", "answer": "B"}])[0]
    assert row["question"] == "Which?\nOptions:\n(A) wool\n(B) Tom's tin\n(C) a b"


@pytest.mark.parametrize(
    "record",
    [
        chat("6", reasoning_content="Add them."),
        chat("6", thinking="Add them."),
        chat("6") | {"reasoning": "Add them."},
        {"prompt": "What is 2 plus 4?", "completion": "6", "rationale": "Add them."},
    ],
)
def test_reasoning_beside_a_reply_is_part_of_what_is_trained_on(record):
    (row,) = loaded = load_task([record])
    assert (row["completion"], row["answer"]) == ("<think>\nAdd them.\n</think>\n\n6", "6")
    assert load_task(loaded).to_list() == [row]


def test_steps_are_the_rationale_unless_they_are_a_count():
    assert load_task([{"question": "Why?", "steps": ["One.", "Two."], "answer": "So."}])["rationale"] == ["One.\nTwo."]
    assert load_task([{"question": "Why?", "steps": 2, "answer": "So."}])["rationale"] == [None]


@pytest.mark.parametrize("reply", [None, "On it."])
@pytest.mark.parametrize("key", ["tool_calls", "function_call"])
def test_a_tool_call_is_refused_by_name(reply, key):
    refused([chat("6", **{key: None}), chat(reply, **{key: [{"name": "add"}]})], "row 2.*tool call")


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("label", True, False), ("label", 1, 0), ("rating", 5, 2), ("feedback", "up", "down")]
)
def test_a_rejected_reply_is_not_imitated(name, good, bad):
    replies = ["It is 6.", "It is 909."]
    for shape in (chat, lambda reply: {"prompt": "What is 2 plus 4?", "completion": reply}):
        records = [shape(reply) | {name: rating} for reply, rating in zip(replies, (good, bad), strict=True)]
        refused(records, f"row 2.*{name!r} seems to rate the replies.*--ignore-columns {name}")
        assert answers(records[:1]) == replies[:1] and answers(records, ignore_columns=[name]) == replies


def test_an_answer_that_is_marked_wrong_is_not_imitated():
    refused(column("answer", 6, 909, correct=[True, False]), "row 2.*'correct' seems to rate")
    assert answers(column("answer", 6, 7, label=["sums", "products"])) == ["6", "7"]


def test_a_reply_of_no_weight_is_not_imitated():
    refused([chat("6", weight=1), chat("909", weight=0)], "row 2.*weight 0")


def test_a_label_that_the_replies_give_is_the_answer():
    assert answers([chat("Yes, it is.") | {"label": True}, chat("No.") | {"label": False}]) == ["yes", "no"]


def test_a_chosen_chat_is_a_reply_and_not_json():
    record = {"prompt": "What is 2 plus 4?", "chosen": chat("6")["messages"], "rejected": chat("9")["messages"]}
    assert load_task([record], answer_column="chosen").to_list() == load_task([chat("6")]).to_list()


def test_a_query_is_the_answer_beside_its_parse_tree():
    assert answers([{"question": "All?", "query": "SELECT 1", "sql": {"select": [["none", 1]]}}]) == ["SELECT 1"]


def test_an_annotators_verdict_is_no_answer():
    spans = [[{"label": "PERSON"}], [{"label": "CITY"}]]
    accepted, mixed = (column("answer", "accept", last, spans=spans) for last in ("accept", "reject"))
    refused(accepted, "row 1.*'answer' is 'accept' in every row.*--answer-column spans")
    assert list(map(json.loads, answers(accepted, answer_column="spans"))) == spans
    refused(mixed, "--answer-column spans")
    refused(mixed, "row 2.*'reject'", answer_column="spans")


@pytest.mark.parametrize(("found", "other"), [("target", "label"), ("category", "sentiment")])
def test_two_columns_named_like_an_answer_must_be_settled(found, other):
    records = column(found, "taxes", "roads", **{other: ["for", "against"]})
    refused(records, f"row 1.*{found!r} is not the only one.*--answer-column {other}.*--ignore-columns {other}")
    assert answers(records, answer_column=other) == ["for", "against"]
    assert answers(records, ignore_columns=[other]) == ["taxes", "roads"]


def test_a_column_that_numbers_the_labels_is_no_other_answer():
    assert answers(column("label_text", "lost", "late", label=[0, 1])) == ["lost", "late"]


def test_sentences_that_the_model_would_not_see_must_be_settled():
    records = column("answer", 7, 8, Hint=["", SENTENCE], agent=["Ana", "Bo"])
    refused(records, "row 2: the model would not see 'Hint', which.*--ignore-columns Hint")
    for settled in ({"ignore_columns": ["hint"]}, {"question_column": "text"}):
        assert load_task(records, **settled)["question"] == ["Ticket 0", "Ticket 1"]
    assert load_task(records, question_template="{text} {Hint}")[1]["question"] == f"Ticket 1 {SENTENCE}"
    refused([chat("6") | {"tools": [{"name": "add"}]}], "row 1: the model would not see 'tools'")


def test_a_column_that_tells_apart_rows_with_one_question_must_be_settled():
    records = [
        {"id": i, "text": "Good food, slow waiter", "aspect": aspect, "label": label}
        for i, (aspect, label) in enumerate([("food", "positive"), ("service", "negative")])
    ]
    refused(records, "row 2: the model would not see 'aspect', which")


@pytest.mark.parametrize(
    ("cells", "with_comma", "with_point"),
    [(["2,5", "1.234"], "1234", "1.234"), (["1.200,50", "1,234"], "1.234", "1234"), (["3", "1.200"], "1200", "1.2")],
)
def test_a_mark_that_may_be_for_thousands_or_decimals_must_be_settled(cells, with_comma, with_point):
    records = column("answer", *cells)
    refused(records, f"row 2: {cells[1]} may mean .*--decimal-mark")
    for mark, right, wrong in ((",", with_comma, with_point), (".", with_point, with_comma)):
        gold = answers(records, decimal_mark=mark)[1]
        assert is_correct(right, gold, "number") and not is_correct(wrong, gold, "number")


def test_numbers_beside_a_decimal_point_need_no_option():
    assert answers(column("answer", "0.5", "1.200", "1,200")) == ["0.5", "1.200", "1,200"]


def test_an_answer_of_another_kind_than_most_must_be_settled():
    refused(column("answer", 1, "3:45", 3), "row 2.*'3:45' is not of the kind number.*--kind")
    assert kind(column("answer", 1, "3:45", 3), kind="text") == "text"
    refused(column("label", 0, 1, "NaN", 1, 0), "row 3.*'NaN'.*--kind label")
    refused(column("answer", *["yes", "no"] * 6, "yse"), "row 13.*'yse'")
    assert kind(column("answer", *["yes", "no", "maybe"] * 3)) == "label"


def test_a_subtotal_is_refused_unless_the_question_is_spelled_out():
    records = [{"text": text, "answer": 3} for text in ("Cats?", "Subtotal", "Dogs?")]
    refused(records, "row 2.*row of totals.*--question-template '{text}'")
    assert len(answers(records, question_template="{text}")) == 3


@pytest.mark.parametrize(
    ("files", "is_one_split"),
    [
        (["part1.csv", "part2.csv"], True),
        (["train-00000-of-00002-ab12.csv", "train-00001-of-00002-fe34.csv"], True),
        (["train/may.csv", "train/june.csv"], True),
        (["tickets.csv", "holdout.csv"], False),
        (["rows_v1.csv", "rows_v2.csv"], False),
    ],
)
def test_files_are_one_split_only_if_their_names_or_their_folder_say_so(tmp_path, files, is_one_split):
    (tmp_path / "train").mkdir()
    for name in files:
        (tmp_path / name).write_text(f"question,answer\n{name},1\n")
    if is_one_split:
        assert sorted(load_task(tmp_path, "train")["question"]) == sorted(files)
    else:
        with pytest.raises(ValueError, match="may not belong together"):
            load_task(tmp_path, "train")


def test_each_set_of_aqua_has_its_own_name(tmp_path):
    (tmp_path / "aqua").mkdir()
    (tmp_path / "aqua/flan_train.tsv").write_text("Which?\\n(A) 1\\n(B) 2\t(A)\tSo.\n")
    assert load_task("aqua-flan", "train", tmp_path)["question"] == ["Which?\n(A) 1\n(B) 2"]
    with pytest.raises(ValueError, match=r"should be at .*train\.json.*the task aqua-flan"):
        load_task("aqua", "train", tmp_path)
    with pytest.raises(ValueError, match=r"not on the Hub.*--data-dir"):
        load_task("aqua-flan", "train")


def test_the_options_that_settle_a_file_reach_it_from_the_command_line(softcot, tiny, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        f"text,label,note,more\nLate,a/b,{SENTENCE},{SENTENCE}\nLost,a,,\nTorn,b,,\n"
    )
    flags = ["--label-separator", "/", "--ignore-columns", "note", "more", "--decimal-mark", ","]
    flags += ["--methods=zero-shot", "--max-new-tokens=1", "--output-dir", tmp_path / "out"]
    softcot("eval", "--backbone", tiny("llama"), "--data", path, *flags)
    assert json.dumps('["a","b"]') in (tmp_path / "out/samples.jsonl").read_text()
