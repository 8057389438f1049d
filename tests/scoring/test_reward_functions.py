"""Scoring with the user's own function."""

import asyncio
import inspect
import sys
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl.rewards
from accelerate import PartialState
from trl import GRPOTrainer

from softcot_hf.scoring import KINDS, Mark, function_scorer, score_range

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


# What each of trl's factories is given. Every other name in trl.rewards is a reward function itself.
FACTORIES = {
    "get_cosine_scaled_reward": {"max_len": 12},
    "get_repetition_penalty_reward": {"ngram_size": 2},
    "get_soft_overlong_punishment": {"max_completion_len": 8, "soft_punish_cache": 5},
}
REPLIES = ["<think>\nTwo fives.\n</think>\nSo $\\boxed{10}$.", "<think>Hm.</think>$\\boxed{7}$", "$\\boxed{10}$", ""]
IDS = [[5, 6, 5, 6, 5, 6, 2], [5, 6, 7, 8, 2], [9, 9, 9, 9, 9, 9, 9, 9, 9, 2], [2]]


def rewards_in_trl(functions, record):
    """`[replies, functions]`, from the method by which trl's trainer calls them."""
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=False),
        args=SimpleNamespace(report_to=[]),
        state=SimpleNamespace(global_step=0),
        reward_funcs=functions,
        reward_func_names=[function.__name__ for function in functions],
        reward_processing_classes=[None] * len(functions),
        environments=None,
        _log_completion_extra=lambda *_: None,
        _log_metric=lambda *_: None,
    )
    completions = [[{"role": "assistant", "content": reply}] for reply in REPLIES]
    call = inspect.unwrap(GRPOTrainer._calculate_rewards)
    return call(trainer, [record] * len(REPLIES), [record["prompt"]] * len(REPLIES), completions, IDS)


@pytest.mark.parametrize("solution", ["$10$", "there is none"])
def test_every_reward_of_trl_gives_what_it_gives_in_trl_alone_and_in_a_list(solution):
    PartialState()  # which trl's logging needs
    found = {name: getattr(trl.rewards, name) for name in trl.rewards.__all__ if not name.endswith("_rewards")}
    functions = [own(**FACTORIES[name]) if name.startswith("get_") else own for name, own in found.items()]
    record = {"prompt": [{"role": "user", "content": "Two fives?"}], "solution": solution}
    row, expected = {"question": "Two fives?", "answer": "", "columns": record}, rewards_in_trl(functions, record)
    assert len(functions) >= 6 and expected.nan_to_num().any(0).sum() >= 3
    for function, column in zip([*functions, functions], [*expected.T, expected.nansum(1)], strict=True):
        scores = [mark.score for mark in function_scorer(function).mark(REPLIES, row, IDS)]
        assert scores == pytest.approx([None if own.isnan() else float(own) for own in column], abs=1e-6)


def test_a_chat_keeps_its_thinking_and_an_annotated_function_gets_real_lists():
    def unannotated(completions):
        return [len(reply[0]["content"]) - len(reply) for reply in completions]

    def annotated(prompts, completions: list[list[dict[str, str]]]):
        return [sum(len(turn["content"]) for turn in a + b) for a, b in zip(prompts, completions, strict=True)]

    reply = "<think>b</think>a"
    assert function_scorer(unannotated).mark([reply], ROW)[0].score == len(reply) - 1
    assert function_scorer(annotated).mark([reply], ROW)[0].score == len(reply + ROW["question"])


def test_a_reply_is_right_if_each_function_that_judged_it_gives_at_least_one():
    scorer = function_scorer([lambda completions: [1, 2, 2, None, -1], lambda completions: [1, 0, None, None, -0.5]])
    marks = scorer.mark(list("abcde"), ROW)
    assert [mark.score for mark in marks] == [2, 2, 2, None, -1.5]
    assert [mark.correct for mark in marks] == [True, False, True, False, False]
    assert [score_range(own) for own in ([0.5, None], [], [2, 0, None], [-1, 0.5], [2], [-3])] == [
        *[(0, 1), (0, 1), (0, 2), (-1, 0.5), (0, 2), (-3, 0)]
    ]


def test_coroutines_share_one_loop_even_inside_a_running_one():
    loops = set()

    async def judge(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [1 / len(reply) for reply in completions]

    async def in_a_notebook():
        return function_scorer(judge).mark(["ab"], ROW)

    assert function_scorer(judge).mark(["ab"], ROW) == asyncio.run(in_a_notebook()) == [Mark("ab", 0.5, True)]
    with pytest.raises(ValueError, match="the scorer judge raised ZeroDivisionError"):
        function_scorer(judge).mark([""], ROW)
    assert len(loops) == 1


def test_verls_function_is_called_for_each_whole_reply():
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": -1.0, "acc": False} if len(calls) == 1 else 1

    columns = {"data_source": "tins", "reward_model": {"ground_truth": {"target": 10}}, "extra_info": {"index": 0}}
    scorer, replies = function_scorer(compute_score), ["<think>a</think>7", "10"]
    assert [mark.score for mark in scorer.mark(replies, ROW | {"columns": columns})] == [-1, 1]
    scorer.mark(["3"], {"answer": "3"})
    assert calls == [*(("tins", reply, {"target": 10}, {"index": 0}) for reply in replies), (None, "3", "3", {})]


def test_a_function_gets_the_ids_of_its_replies_and_the_trainers_state_and_log():
    def late(completion_ids, trainer_state, log_metric, log_extra):
        log_metric("replies", len(completion_ids))
        return [len(ids) * trainer_state.global_step / trainer_state.max_steps for ids in completion_ids]

    scorer, logged, replies = function_scorer(late), defaultdict(list), ["<think>cut", "a"]
    assert scorer.mark(replies, ROW, [[1], [1, 2]])[1].score == 0
    state = SimpleNamespace(global_step=3, max_steps=4)
    scorer.extras |= {"trainer_state": state, "log_metric": lambda name, value: logged[name].append(value)}
    assert scorer.mark(replies, ROW, [[1], [1, 2]])[1].score == 1.5 and logged == {"replies": [1]}


def test_the_fingerprint_tells_functions_and_their_settings_apart():
    def other(completions, words):
        return words

    given = [share, other, [share, other], partial(share, words="a"), partial(share, words="b")]
    first, second = ([function_scorer(function).fingerprint for function in given] for _ in range(2))
    assert first == second and len(set(first)) == len(given)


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
