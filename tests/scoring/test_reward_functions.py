"""Scoring with the user's own function."""

import sys
from functools import partial

import numpy as np
import pytest
import torch

from softcot_hf.scoring import KINDS, Mark, function_scorer

ROW = {"id": "r7", "question": "Say it.", "answer": "", "columns": {"words": ["a", "b"], "question": "raw"}}


def share(completions, words):
    return [sum(word in text.split() for word in own) / len(own) for text, own in zip(completions, words, strict=True)]


def test_a_function_gets_a_list_for_each_column_and_the_replies_without_their_thinking():
    calls = []

    def record(completions, **columns):
        calls.append({"completions": completions, **columns})
        return [1, None]

    marks = function_scorer(record).mark(["<think>b</think>a \n", "<think>unfinished", "b"], ROW)
    assert marks == [Mark("a", 1.0, True), Mark(None, 0.0, False), Mark(None, None, False)]
    lists = {"prompts": ["Say it."] * 2, "question": ["raw"] * 2, "answer": [""] * 2, "words": [["a", "b"]] * 2}
    assert calls == [{"completions": ["a \n", "b"], **lists}]


def test_a_function_gets_only_what_it_names_and_may_give_fractions():
    scorer = function_scorer(partial(share))
    scorer.check(ROW)
    assert [mark.score for mark in scorer.mark(["a b", "a", "c"], ROW)] == [1, 0.5, 0]
    assert scorer.name == "share" and "share" not in KINDS
    assert scorer.vote([scorer.extract(reply) for reply in ("a", "<think>?</think> b", "b\n")]) == 1
    with pytest.raises(ValueError, match="'r7': the scorer share takes 'words', which is not among question"):
        scorer.check(ROW | {"columns": {}})


@pytest.mark.parametrize("scores", [(True, False), np.array([1.0, 0.0]), torch.tensor([1, 0]), [np.True_, np.int8(0)]])
def test_scores_of_any_numeric_type_become_floats(scores):
    marks = function_scorer(lambda completions: scores).mark(["a", "b"], ROW)
    assert [repr(mark.score) for mark in marks] == ["1.0", "0.0"]


@pytest.mark.parametrize(
    "outcome", [[float("inf")], [[1, 2]], [float("nan")], ["1"], [], 1.0, KeyError("a"), OSError("a\nb"), SystemExit()]
)
def test_a_bad_score_or_an_exception_names_the_row_and_the_function_on_one_line(outcome):
    def faulty(completions):
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    with pytest.raises(ValueError, match=r"\ARow 'r7': the scorer faulty (raised|returned) [^\n]+\Z"):
        function_scorer(faulty).mark(["a"], ROW)


def test_a_function_is_loaded_from_a_file_that_imports_its_neighbour(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "scorer_limits.py").write_text("LIMIT = 2")
    (tmp_path / "json.py").write_text(
        "from scorer_limits import LIMIT\ndef short(completions): return [len(c) < LIMIT for c in completions]"
    )
    (tmp_path / "broken.py").write_text("def (")
    scorer = function_scorer(f"{tmp_path}/json.py:short")
    assert scorer.name == "short" and [mark.score for mark in scorer.mark(["a", "abc"], ROW)] == [1, 0]
    assert hasattr(sys.modules["json"], "loads")
    for location, message in {
        "json.py:long": "has no function 'long'",
        "json.py": "file.py:function",
        "broken.py:f": "raised SyntaxError",
        "absent.py:f": "does not exist",
    }.items():
        with pytest.raises((ValueError, OSError), match=message):
            function_scorer(f"{tmp_path}/{location}")
