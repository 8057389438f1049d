import csv
import gzip
import json
import os

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from softcot_hf import DataSource, load_task
from softcot_hf.data import files
from softcot_hf.data.source import as_source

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


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this workbook"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


WRITERS = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "a.xlsx": lambda path: workbook(path, quiz=[["A title"], [], list(ROWS[0]), *(list(r.values()) for r in ROWS)]),
    "saved": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path),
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
        ("a.json", b'[{"question": [1, 2], "answer": 3}]', "row 1: the question must be text or a number"),
        ("a.jsonl", b'{"question": "a", "answer": 1}\n{"question": "b"}', "row 2.*no column 'answer'"),
        ("a.jsonl", b'{"question": "a", "answer": 1}\n{"question": "\\ud83d", "answer": 1}', "row 2.*lone surrogate"),
        ("a.jsonl", b'{"question": "a", "answer": 1, "rationale": ["\\ud83d"]}', "row 1.*rationale.*lone surrogate"),
        ("a.jsonl", b'{"question": "a", "answer": {"b": "\\ud83d"}}', "row 1.*answer.*lone surrogate"),
        ("a.json", b"[" * 50_000 + b"]" * 50_000, "nested more than 100 deep"),  # Python 3.12 reads 5,000
        ("a.jsonl", b'{"question": "a", "answer": ' + b"[" * 5000 + b"]" * 5000 + b"}", "row 1.*nested more than 100"),
        ("a.jsonl", b'{"question": "a", "answer": ' + b"[" * 700 + b"]" * 700 + b"}", "row 1.*nested more than 100"),
        ("a.csv", b"question,answer\n" + b"word " * 10**6 + b",1", "row 1.*4,999,999 characters.*limit is 1,000,000"),
        ("a.csv", b"question,answer\na,1\nb,2\nTotal,3\n", "row 3.*'Total' looks like a row of totals"),
        ("a.csv", b"id,question,answer\n1,a,1\nTOTAL:,,1\n", "row 2.*row of totals"),
        ("a.csv", b"Which of these is a metal?,tin,wool,A\nWhich is soft?,tin,wool,B\n", "seems to have no header"),
        ("a.csv.gz", b"question,answer", "not a readable gzip file"),
        ("a.xlsx", b"PK", "not a readable Excel file"),
        ("a.csv", b"question,answer\na,1\nb,1,200\n", "row 2.*3 cells, but the header has 2"),
        ("a.csv", b'question,answer\n"a,1\nb,2\n', "row 1.*quote"),
        ("a.csv", b"frage,answer\na,1\n", "--question-column"),
        ("a.csv", b"question,answer\ncaf\xe9?,1\n", "line 2: this is not UTF-8"),
        ("a.csv", b"question,answer\n", "has no rows"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
        ("a.xls", b"PK", "must end in"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_row_or_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        load_task(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_a_packed_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 100)
    WRITERS["a.jsonl.gz"](path := tmp_path / "a.jsonl.gz")
    with pytest.raises(ValueError, match="more than 100 bytes"):
        load_task(path)


def test_a_gold_answer_that_is_not_of_the_kind_names_its_row():
    rows = [{"question": "a", "answer": "1"}, {"question": "b", "answer": "3:45"}]
    with pytest.raises(ValueError, match=r"row 2.*3:45"):
        load_task(rows, kind="number")


def test_a_stray_quote_that_joins_rows_is_named_and_a_cell_of_two_lines_is_not(tmp_path, recwarn):
    (path := tmp_path / "a.csv").write_text('question,answer\n"Well, then.\nHow many?",1\n')
    assert len(load_task(path)) == 1 and not recwarn
    path.write_text('question,answer\na,1\n"How many?,2\nb,3\nA nail of 5",4\n')
    with pytest.raises(ValueError, match=r"row 2.*joins lines 3 to 5"):
        load_task(path)


def test_excel_cells_are_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["a", 0.1 + 0.2], ["b", 7], ["c", 0.25], ["d", 12.0]):
        book.active.append(row)
    book.active["B3"].number_format, book.active["B4"].number_format = "000", "0%"
    book.save(tmp_path / "a.xlsx")
    assert load_task(tmp_path / "a.xlsx")["answer"] == ["0.3", "007", "25%", "12"]


def test_a_second_sheet_is_named_and_can_be_chosen(tmp_path):
    workbook(path := tmp_path / "a.xlsx", one=[["question", "answer"], ["a", 1]], two=[["text", "label"], ["b", 2]])
    with pytest.raises(ValueError, match=r"'one', 'two'.*--subset"):
        load_task(path)
    assert load_task(path, subset="two")["question"] == ["b"]


@pytest.mark.parametrize("store", ["memory", "parquet"])
def test_float32_is_its_shortest_decimal_and_a_class_is_its_name(tmp_path, store):
    def stored(answers, feature):
        features = datasets.Features({"text": datasets.Value("string"), "label": feature})
        data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": answers}, features)
        data.to_parquet(tmp_path / "a.parquet")
        return load_task(data if store == "memory" else tmp_path / "a.parquet")

    assert stored([0.1, 2.675], datasets.Value("float32"))["answer"] == ["0.1", "2.675"]
    assert stored([{"x": [0.1]}] * 2, {"x": [datasets.Value("float32")]})["answer"][0] == '{"x":[0.1]}'
    classes = datasets.ClassLabel(names=["lost_card", "refund"])
    assert [(row["answer"], row["kind"]) for row in stored([1, 0], classes)] == [
        ("refund", "label"),
        ("lost_card", "label"),
    ]
    with pytest.raises(ValueError, match="row 2: the answer is empty"):
        stored([1, -1], classes)


def questions(*texts):
    return [{"question": text, "answer": 1} for text in texts]


def test_rows_in_memory_are_a_source_and_are_not_copied():
    rows = questions("a", "b")
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(rows), test=datasets.Dataset.from_list(rows[1:]))
    source = as_source(rows, kind="text", subset=None)
    assert source.data is rows and source.is_single_split and source.rows("test")[0]["kind"] == "text"
    assert load_task(splits["train"].select([1, 0]).with_format("numpy"))["question"] == ["b", "a"]
    assert load_task(splits)["question"] == ["b"] and not as_source(splits).is_single_split
    assert rows == questions("a", "b")


def test_a_relative_folder_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, test = datasets.Dataset.from_list(questions("a", "b")), datasets.Dataset.from_list(questions("c"))
    datasets.DatasetDict(train=train, test=test).save_to_disk("saved")
    train.to_json("files/train.jsonl"), test.to_csv("files/test.csv"), test.to_json("files/train_old.jsonl")
    for number in range(2):
        train.select([number]).to_parquet(f"shards/data/train-0000{number}-of-00002.parquet")
    test.to_parquet("shards/data/test-00000-of-00001.parquet")
    for folder in ("saved", "files", "shards"):
        assert [list(load_task(folder, split)["question"]) for split in ("train", "test")] == [["a", "b"], ["c"]]
        assert not DataSource(folder).is_single_split and DataSource(tmp_path / folder).name == folder
    assert load_task("saved/train")["question"] == ["a", "b"] and DataSource("saved/train").is_single_split
    os.rename("files/test.csv", "files/dev.csv")
    with pytest.warns(UserWarning, match="its validation split is the test"):
        assert load_task("files")["question"] == ["c"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./dta", "There is no file or folder dta"),
        ("my/own/dta", "There is no file or folder my/own/dta"),
        ("rows.csv.gz", "There is no file or folder rows.csv.gz"),
        ("gsm8", "no file, folder or task 'gsm8'.*Did you mean gsm8k"),
        ("data/trian", "no file, folder or task 'data/trian'"),
        ("gsm8k", "Cannot fetch gsm8k from the Hub's openai/gsm8k.*--data-dir"),
    ],
)
def test_a_source_that_cannot_be_found_offline_gets_one_line(tmp_path, monkeypatch, source, message):
    def offline(*_):
        raise RuntimeError("Cannot send a request,\nas the client has been closed.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(OSError, match=message) as caught:
        load_task(source)
    assert "\n" not in str(caught.value)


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
    "gsm8k-socratic": (
        ("openai/gsm8k", "socratic"),
        {"question": "How much?", "answer": "How many coins? ** 2*6 = <<2*6=12>>12\n#### 12"},
        ("How much?", "12", "How many coins? ** 2*6 = 12", "number"),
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
        ("aqua", {"test": 254}),
        ("aqua-flan", {"train": 2728, "test": 254}),
        ("strategyqa", {"train": 1832, "test": 458}),
        ("date-understanding", {"test": 250}),
    ],
)
def test_the_public_files_load_whole(public, task, sizes):
    assert {split: len(load_task(task, split, public)) for split in sizes} == sizes
