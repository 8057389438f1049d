"""A small file that unpacks to more than the limit is refused, and is never held in memory."""

import gzip
import tracemalloc

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import ipc, parquet

from softcot_hf import DataSource
from softcot_hf.data import files

TEXT, LIMIT = "a" * 30_000, 2**20
REPEATS = pyarrow.DictionaryArray.from_arrays([0] * 100, [TEXT])


def write_parquet(path, column, **options):
    parquet.write_table(pyarrow.table({"question": column}), path, compression="zstd", store_schema=False, **options)


def write_saved(path, batches=10, rows=10, codec="zstd"):
    datasets.Dataset.from_dict({"question": ["a"]}).save_to_disk(path)
    table, options = pyarrow.table({"question": [TEXT] * rows}), ipc.IpcWriteOptions(compression=codec)
    with ipc.new_stream(next(path.glob("*.arrow")), table.schema, options=options) as stream:
        for _ in range(batches):
            stream.write_table(table)


def write_repository(path):
    (path / "data").mkdir(parents=True)
    (path / "README.md").write_text("---\nconfigs:\n- config_name: default\n---\n")
    write_parquet(path / "data/test.parquet", REPEATS)


def write_workbook(path, cells, value):
    book = openpyxl.Workbook()
    for cell in cells:
        book.active[cell] = value
    book.save(path)


WRITERS = {
    "dictionary.parquet": lambda path: write_parquet(path, REPEATS),
    "plain.parquet": lambda path: write_parquet(path, [TEXT] * 100, use_dictionary=False),
    "delta.parquet": lambda path: write_parquet(
        path, [TEXT] * 100, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    ),
    "list.parquet": lambda path: write_parquet(path, [[{"text": TEXT}] * 100]),
    "fixed.parquet": lambda path: write_parquet(path, pyarrow.array([TEXT.encode()] * 100, pyarrow.binary(len(TEXT)))),
    "rows.parquet": lambda path: write_parquet(path, pyarrow.nulls(100_000)),
    "saved": write_saved,
    "repository": write_repository,
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(b" " * 2 * LIMIT)),
    "repeats.xlsx": lambda path: write_workbook(path, [f"A{row}" for row in range(1, 101)], TEXT),
    "sparse.xlsx": lambda path: write_workbook(path, ["XFD1", "XFD2"], 1),
    "wide.csv": lambda path: path.write_text(",".join(f"c{i}" for i in range(500)) + "\nx" * 500),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", LIMIT)
    WRITERS[name](tmp_path / name)
    with pytest.raises(ValueError, match=r"unpacks to more than [\d,]+ bytes, which is the limit"):
        DataSource(tmp_path / name).rows("test")


@pytest.mark.parametrize("name", ["zstd", "lz4", "row.parquet"])
def test_one_huge_batch_or_row_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, name):
    if name == "row.parquet":
        write_parquet(tmp_path / name, [[TEXT] * 400], use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    else:
        write_saved(tmp_path / name, batches=1, rows=400, codec=name)
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", LIMIT)
    monkeypatch.setattr(files, "_unpacked_size", lambda *_, **__: pytest.fail("It was unpacked."))
    with pytest.raises(ValueError, match="which is the limit"):
        DataSource(tmp_path / name).rows("test")


def test_delta_encoded_lists_and_compressed_batches_within_the_limit_are_read(tmp_path):
    table = pyarrow.table({"question": ["Which?"] * 9, "options": [["ash", "aspen"]] * 9, "answer": ["aspen"] * 9})
    parquet.write_table(table, tmp_path / "a.parquet", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert [row["answer"] for row in DataSource(tmp_path / "a.parquet").rows("test")] == ["B"] * 9
    write_saved(tmp_path / "saved", batches=2, rows=3)
    assert [row["question"] for row in DataSource(tmp_path / "saved").rows("test", keep_columns=True)] == [TEXT] * 6


def test_questions_that_share_a_long_passage_count_it_each_time(monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", LIMIT)
    record = {"context": TEXT, "qas": [{"question": "Why?", "answer": 1}] * 20}
    assert len(DataSource([record]).rows("test")) == 20
    with pytest.raises(ValueError, match=r"row 2.*which is the limit"):
        DataSource([record] * 2).rows("test")


def test_a_large_file_may_unpack_to_more(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 100)
    parquet.write_table(pyarrow.table({"question": ["Why?"] * 9, "answer": [1] * 9}), tmp_path / "a.parquet")
    assert len(DataSource(tmp_path / "a.parquet").rows("test")) == 9


def test_a_small_gzip_file_takes_little_memory(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"question": "Why?", "answer": 2}'))
    tracemalloc.start()
    try:
        assert len(list(files.read_records(path))) == 1
        assert tracemalloc.get_traced_memory()[1] < LIMIT
    finally:
        tracemalloc.stop()
