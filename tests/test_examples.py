"""The task examples train and evaluate. The others run in test_hub.py."""

import json
import re
import runpy
import sys

import pytest
from conftest import ROOT
from transformers import AutoModel

from softcot_hf import load_task
from softcot_hf.data.wages import POLICY
from softcot_hf.methods.projectors import PROJECTORS
from softcot_hf.scoring import function_scorer


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "figure"),
    [("labels", "label", "macro_f1"), ("json_replies", "json", "field_f1"), ("own_scorer", "text", "accuracy")],
)
def test_an_example_trains_and_evaluates(tiny, tmp_path, monkeypatch, name, kind, figure):
    flags = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--max-steps=1", f"--output-dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    config, summary = (
        json.loads((tmp_path / path).read_text()) for path in ("model/config.json", "results/summary.json")
    )
    assert (config["kind"], config["training"]["recipe"]) == (kind, "gold")
    assert summary["complete"] and figure in summary["methods"]["softcot"]
    assert summary["settings"].get("scorer") == ("same_rows" if name == "own_scorer" else None)


@pytest.mark.slow
def test_the_best_query_is_picked_by_a_verifier(guesser, monkeypatch, capsys):
    """A tiny model writes no SQL, so a reply counts as right if it has a 2."""
    monkeypatch.setattr("own_scorer.same_rows", lambda completions, completion: ["2" in text for text in completions])
    monkeypatch.setattr(sys, "argv", ["best_query", "--backbone", guesser])
    runpy.run_path(str(ROOT / "examples/best_query.py"), run_name="__main__")
    sampled, picked = map(int, re.findall(r"right (\d+)% of the time", capsys.readouterr().out))
    assert picked > sampled


def test_the_examples_scorer_runs_the_queries():
    gold = "SELECT name FROM parts WHERE price > 7;"
    replies = [
        "```sql\nSELECT name FROM parts WHERE price >= 8\n```",
        "SELECT name FROM parts",
        "DROP TABLE parts",
        "?",
    ]
    row = {"id": "1", "question": "Which?", "answer": gold, "columns": {"completion": gold}}
    marks = function_scorer(f"{ROOT}/examples/own_scorer.py:same_rows").mark(replies, row)
    assert [mark.score for mark in marks] == [1, 0, 0, 0]


@pytest.mark.slow
def test_a_projector_of_ones_own_trains_and_loads(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(PROJECTORS, "mlp", None)  # so that it is forgotten afterwards
    del PROJECTORS["mlp"]
    flags = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--max-steps=1", f"--output-dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["own_projector", *flags])
    found = runpy.run_path(str(ROOT / "examples/own_projector.py"), run_name="__main__")
    assert type(found["model"].projector) is found["MLPProjector"]


@pytest.mark.slow
def test_the_stock_trainer_tunes_a_worked_example_on_the_other_rows(tiny, tmp_path, monkeypatch):
    flags = ["--backbone", tiny("llama", max_position_embeddings=2048), "--max-steps=1", f"--output-dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["train", *flags])
    found = runpy.run_path(str(ROOT / "examples/train.py"), run_name="__main__")
    model, first = AutoModel.from_pretrained(tmp_path), load_task("wages", "train")[0]
    assert model.config.examples[0][0]["content"] == first["question"] and model.method.frame.weight.any()
    texts = [model.tokenizer.decode(row["input_ids"]) for row in found["data"]]
    assert len(texts) == 399 and all(text.count(first["question"]) == text.count(POLICY) == 1 for text in texts)
