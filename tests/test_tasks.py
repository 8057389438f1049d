import csv
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from softcot_hf import load_task

ROWS = [
    {"question": 'Which agent is "Bond", in digits?\nThree of them.', "answer": "007", "rationale": "Café talk."},
    {"question": "What is 12, times 100?", "answer": "1,200", "rationale": None},
    {"question": "Is it; or not?", "answer": "No", "rationale": "NA"},
    {"question": "Who came?", "answer": "None", "rationale": "null"},
]


def table(path, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ROWS[0], **dialect)
        writer.writeheader()
        writer.writerows(ROWS)


WRITERS = {
    "a.jsonl": lambda path: path.write_text("\n\n".join(map(json.dumps, ROWS))),
    "list.json": lambda path: path.write_text(json.dumps(ROWS, indent=1), encoding="utf-8-sig"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "a.csv": table,
    "excel.CSV": lambda path: table(path, "utf-8-sig", delimiter=";"),
    "a.tsv": lambda path: table(path, "utf-16", delimiter="\t"),
    "a.parquet": lambda path: parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_keeps_the_values_as_typed(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert load_task(tmp_path / name).to_list() == [
        row | {"id": str(number), "kind": "text"} for number, row in enumerate(ROWS, 1)
    ]


def test_columns_can_be_named_and_the_kind_is_inferred_unless_given(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"Q": "Cost?", "A": 1.50, "why": "So."}\n{"Q": "Count?", "A": 3}')
    names = {"question_column": "Q", "answer_column": "A", "rationale_column": "why"}
    assert load_task(path, **names)[0] == {
        "id": "1",
        "question": "Cost?",
        "answer": "1.50",
        "rationale": "So.",
        "kind": "number",
    }
    assert load_task(path, kind="text", **names)[1]["kind"] == "text"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"question": "a", "answer": 1}\n\n{"question": "b", "ans', r"row 2 \(line 3\): not valid JSON"),
        ("a.jsonl", b'{"question": "a", "answer": 1}\n{"question": "b", "answer": null}', "row 2.*answer is empty"),
        ("a.json", b'[{"question": "a", "answer": [1, 2]}]', "row 1: the answer must be text or a number"),
        ("a.csv", b"question,answer\na,1\nb,1,200\n", "row 2.*3 cells, but the header has 2"),
        ("a.csv", b'question,answer\n"a,1\nb,2\n', "row 1.*quote"),
        ("a.csv", b"prompt,answer\na,1\n", "--question-column"),
        ("a.csv", b"question,answer\ncaf\xe9?,1\n", "line 2: this is not UTF-8"),
        ("a.csv", b"question,answer\n", "has no rows"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
        ("a.xlsx", b"PK", "must end in"),
    ],
)
def test_a_bad_row_or_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_task(tmp_path / name)


@pytest.mark.parametrize(("answer", "message"), [("1.200", r"read as 1\.2\. .* write 1200"), ("2,5", "give --kind")])
def test_a_doubtful_number_is_named(tmp_path, answer, message):
    (path := tmp_path / "a.csv").write_text(f"question;answer\na;1\nb;{answer}\nc;3\n")
    with pytest.warns(UserWarning, match=f"row 2.*{message}"):
        assert load_task(path)["answer"][1] == answer


def test_validation_rows_come_from_the_training_split():
    train, validation, test = (set(load_task("demo", split)["question"]) for split in ("train", "validation", "test"))
    assert len(validation) == 48 and validation < train and not train & test


# Made-up rows in each Hub data set's own columns, and what they become: question, answer, rationale, kind.
HUB_ROWS = {
    "gsm8k": (
        ("openai/gsm8k", "main"),
        {"question": "How much?", "answer": "2*600 = <<2*600=1200>>1,200 coins.\n#### 1,200"},
        ("How much?", "1,200", "2*600 = 1,200 coins.", "number"),
    ),
    "asdiv-aug": (
        ("xuyige/ASDiv-Aug", None),
        {"question": "How many?", "answer": "<<3-5=-2>>\n####-2"},
        ("How many?", "-2", "3-5=-2", "number"),
    ),
    "aqua": (
        ("deepmind/aqua_rat", "raw"),
        {"question": "Which?", "options": ["A)5", "B)6"], "rationale": "Six.", "correct": "B"},
        ("Which?\nOptions:\n(A) 5\n(B) 6", "B", "Six.", "choice"),
    ),
    "strategyqa": (
        ("tasksource/strategy-qa", None),
        {"qid": "x", "term": "t", "question": "Is it?", "answer": False, "facts": ["One.", "Two."]},
        ("Is it?", "no", "One.\nTwo.", "yes_no"),
    ),
    "date-understanding": (
        ("lukaemon/bbh", "date_understanding"),
        {"input": "When?\nOptions:\n(A) 01/02/2003\n(B) 02/01/2003", "target": "(B)"},
        ("When?\nOptions:\n(A) 01/02/2003\n(B) 02/01/2003", "B", None, "choice"),
    ),
}


@pytest.mark.parametrize("task", HUB_ROWS)
def test_a_task_reads_the_hubs_own_columns(monkeypatch, task):
    where, record, expected = HUB_ROWS[task]
    splits = {"train": [record] * 1833} if task == "strategyqa" else {"test": [record]}
    hub = {where: {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    (row,) = load_task(task)
    assert (row["question"], row["answer"], row["rationale"], row["kind"]) == expected


@pytest.mark.parametrize(
    ("task", "sizes"),
    [
        ("gsm8k", {"train": 7473, "test": 1319}),
        ("asdiv-aug", {"test": 1038}),
        ("aqua", {"train": 2728, "test": 254}),
        ("strategyqa", {"train": 1832, "test": 458}),
        ("date-understanding", {"test": 250}),
    ],
)
def test_the_public_files_load_whole(public, task, sizes):
    assert {split: len(load_task(task, split, public)) for split in sizes} == sizes
