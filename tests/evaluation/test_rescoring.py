"""Replies that are themselves the answer, and scoring a folder's stored replies again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from released.stored import restore
from released.write import SCORED_RESULTS, frozen_models_by_name
from sacrebleu.metrics import CHRF

from softcot_hf import AnswerAccuracy, evaluate_model, extract_answer, is_correct, tokenize_example
from softcot_hf.data.source import as_source
from softcot_hf.engine.solver import Solver
from softcot_hf.engine.voting import Chain, Solution
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.evaluation.summary import summarise
from softcot_hf.evaluation.verdict import can_export, score_text
from softcot_hf.scoring.row_scorers import RowScorers
from softcot_hf.training.arguments import TrainingOptions
from softcot_hf.training.sampling import Sampler

QUERIES = [{"question": f"Who is above {i}?", "answer": f"SELECT * FROM users WHERE id > {i};"} for i in range(6)]
NAMES = [{"question": f"Who has box {i}?", "answer": f"Ada Byron{'abcdef'[i]}"} for i in range(6)]
DESCRIPTION = "A red coat with 3 buttons. It keeps the rain out.\n\nIt comes in all sizes."
QUIET = {"max_new_tokens": 2, "progress": False}


@pytest.fixture
def writes(monkeypatch):
    """Have every chain be this text. Gives a list that gains the ids of each prompt that is answered."""

    def arrange(text):
        asked = []

        def write(self, jobs, scorers):
            asked.extend(job.ids for job in jobs)
            return enumerate([Solution(None, [Chain(text, [1], None, False)] * self.num_chains) for _ in jobs])

        monkeypatch.setattr(Solver, "run", write)
        return asked

    return arrange


def chrf(reply, gold):
    return CHRF().sentence_score(reply.lower(), [gold.lower()]).score / 100


def rewrite(folder, change):
    samples = [change(sample) for sample in ResultFolder(folder).samples()]
    (folder / "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples if sample))


def test_a_text_with_no_rationale_is_learned_verbatim_whether_or_not_its_kind_is_given(model):
    def learned(answer, rationale=None):
        examples = (
            tokenize_example(model.tokenizer, "Why?", answer, rationale),
            *model.training_examples("Why?", answer, rationale),
        )
        (reply,) = {model.tokenizer.decode([i for i in own["labels"][:-1] if i != -100]) for own in examples}
        return reply

    assert model.config.kind == "number"
    for text in ("SELECT a FROM t WHERE id = 3", DESCRIPTION, "3 bedroom flat with a garden", "Oslo", '{"a": 1}'):
        assert learned(text) == text
        assert learned(text, "So.") == f"So.\nThe answer is {text}."
    for answer in ("7", 0, "9 apples", "Z", "yes", r"\sqrt{2}"):
        assert learned(answer) == f"The answer is {answer}."
    labels = tokenize_example(model.tokenizer, "Why?", "7", kind="text")["labels"]
    assert model.tokenizer.decode([i for i in labels[:-1] if i != -100]) == "7"


def test_a_written_reply_is_its_own_answer():
    assert extract_answer(DESCRIPTION, "text") == DESCRIPTION
    assert extract_answer("This finds them:\n\nSELECT a FROM t", "text") == "SELECT a FROM t"
    assert extract_answer("Oslo. It is the capital of Norway.", "text") == "Oslo"


@pytest.mark.parametrize(
    ("answer", "rationale", "metric"),
    [
        ("SELECT count(*) FROM singer", None, "chrF"),
        ("这件红色外套很暖和，适合冬天。", None, "chrF"),
        (DESCRIPTION, "So.", "chrF"),
        ("J. P. Morgan", None, None),
        ("北京大学", None, None),
        ("someone.with.a.long.name@example.org", None, None),
        ("Tom is a terpus.", "Tom is a zumpus, and each of those is a terpus.", None),
    ],
)
def test_only_long_answers_are_judged_by_a_text_metric(answer, rationale, metric):
    row = {"answer": answer, "rationale": rationale, "kind": "text"}
    assert RowScorers([row])(row).metric == metric


def test_a_near_miss_scores_its_chrf_and_is_not_right(model, writes, softcot, tmp_path):
    writes(reply := "select * from users where id>2")
    summary = evaluate_model(model, QUERIES, tmp_path, methods=["zero-shot", "softcot"], **QUIET)
    mean = sum(1 if i == 2 else chrf(reply, row["answer"]) for i, row in enumerate(QUERIES)) / 6
    figures = summary["methods"]["softcot"]
    assert (figures["accuracy"], figures["exact_match"]) == pytest.approx((mean, 1 / 6))
    assert [s["gold"] for s in ResultFolder(tmp_path).samples() if s["correct"]] == [QUERIES[2]["answer"]] * 2
    assert score_text(summary, "softcot") == f"a mean chrF of {100 * mean:.1f}"
    printed = softcot("report", tmp_path)
    assert f"softcot (chrF {100 * mean:.1f})" in printed and "ccuracy" not in printed and "exact match" in printed
    assert is_correct(reply, QUERIES[3]["answer"], "text") is False
    golds = [row["answer"] for row in QUERIES]
    found = AnswerAccuracy(cache_dir=str(tmp_path)).compute(predictions=[reply] * 6, references=golds)
    assert (found["accuracy"], found["chrf"]) == pytest.approx((1 / 6, mean))


def test_a_reply_loses_nothing_for_its_fence_or_its_statement():
    row = {"answer": DESCRIPTION, "kind": "text"}
    near = DESCRIPTION.replace("red", "blue")
    results = RowScorers([row])(row).mark(
        [near, f"Here:\n```\n{near}\n```", f"Hm.\nAnswer: {near}", f"<think>{near}"], row
    )
    assert [result.score for result in results] == pytest.approx([chrf(near, DESCRIPTION)] * 3 + [0])


def test_names_are_right_or_wrong_and_nothing_against_nothing_cannot_tell(model, writes, tmp_path):
    writes("Ada Byron")
    summary = evaluate_model(model, NAMES, tmp_path, **QUIET)
    assert score_text(summary, "softcot") == "0.0% right" and not can_export(summary)
    assert {found["verdict"] for found in summary["methods"]["softcot"]["against"].values()} == {"cannot tell"}
    said = " ".join([summary["conclusion"], *summary["verdict"]])
    assert (
        "This metric cannot tell softcot from zero-shot" in said and "detectable" not in said and "No sign" not in said
    )


def test_self_distill_takes_no_near_miss_for_a_right_chain(model, writes, tmp_path):
    writes(reply := "SELECT * FROM users WHERE id > 2;")
    rows = as_source(QUERIES).rows("train")
    sampler = Sampler(model, RowScorers(rows), TrainingOptions(), False)
    folder = sampler.answer(rows, tmp_path, "", "zero-shot")
    samples = list(folder.samples())
    assert all(sample["score"] > 0.5 for sample in samples)
    assert list(map(sampler.right_chains, rows, samples)) == [[], [], [reply], [], [], []]


def test_a_folder_with_exact_scores_goes_on_under_chrf_and_mixes_no_two_sorts_of_example(model, writes, tmp_path):
    def few_shot():
        asked = writes("SELECT * FROM users")
        options = {"methods": ["few-shot"], "train_data": QUERIES[4:], "num_examples": 1}
        return evaluate_model(model, QUERIES[:4], tmp_path, **options, **QUIET), list(
            map(model.tokenizer.decode, asked)
        )

    def as_before(sample):
        kept = {name: value for name, value in sample.items() if name != "metric"}
        return kept | {"score": 0.0} if sample["id"] != "4" else None

    first, prompts = few_shot()
    assert all("SELECT" in text and "The answer is" not in text for text in prompts)
    rewrite(tmp_path, as_before)
    header = json.loads((tmp_path / "settings.json").read_text())
    del header["settings"]["verbatim_examples"]
    (tmp_path / "settings.json").write_text(json.dumps(header))
    assert summarise(ResultFolder(tmp_path))["measure"] == "accuracy"
    second, again = few_shot()
    assert second["measure"] == "chrF" and again == prompts
    assert second["methods"]["few-shot"]["accuracy"] == first["methods"]["few-shot"]["accuracy"] > 0


def constant(score):
    def reward(completions):
        return [score] * len(completions)

    return reward


def test_a_changed_function_scores_the_stored_replies_again_or_else_changes_nothing(model, writes, tmp_path):
    def score_with(scorer):
        summary = evaluate_model(model, NAMES, tmp_path, methods=["zero-shot"], scorer=scorer, **QUIET)
        return summary["methods"]["zero-shot"]["accuracy"]

    asked = writes("Yes.")
    assert [score_with(constant(0.25)), score_with(constant(0.75)), len(asked)] == [0.25, 0.75, 6]
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="the scorer reward returned"):
        score_with(constant("two"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_trainings_samples_are_scored_again(model, writes, tmp_path):
    rows, asked = as_source(NAMES).rows("train"), writes("Yes.")

    def sampler(score):
        return Sampler(model, RowScorers(rows, (), constant(score)), TrainingOptions(), False)

    for score in (0, 1):
        folder = sampler(score).answer(rows, tmp_path, "")
        assert sampler(score).right_chains(rows[0], next(folder.samples())) == ["Yes."] * score
    assert {sample["score"] for sample in sampler(0.5).stored(tmp_path, rows).samples()} == {0.5} and len(asked) == 6


def write_scorer(path, name, score):
    """Always with one length and one date, so that cached bytecode would pass for it."""
    path.write_text(f"def {name}(completions):\n    return [{score}] * len(completions)\n")
    os.utime(path, (0, 0))


def test_a_released_folder_goes_on_with_an_edited_file_and_is_not_paired_with_other_scores(
    softcot, tmp_path, monkeypatch
):
    monkeypatch.chdir(restore("19e75b3", tmp_path / "released"))
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    texts = [sample["chains"][0]["text"] for sample in ResultFolder("scored-results").samples()]
    with frozen_models_by_name(tmp_path / "cache"):
        for score in (0, 1):
            write_scorer(Path("rules.py"), "odd", score)
            softcot(*SCORED_RESULTS.split(), "--dtype=float32", "--output-dir=scored-results")
            chains = [sample["chains"][0] for sample in ResultFolder("scored-results").samples()]
            assert [(own["text"], own["score"]) for own in chains] == [(text, score) for text in texts]
            shutil.copytree("scored-results", f"scored-{score}")
    assert "Between" not in softcot("report", "scored-0", "scored-1", "--format=markdown")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["compare", "sweep"])
def test_finished_cells_follow_an_edited_scorer(softcot, tiny, tmp_path, monkeypatch, writes, command):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("train", QUERIES), ("test", NAMES)):
        Path(f"{name}.json").write_text(json.dumps(rows))
    grid = {"backbone": str(tiny("llama")), "methods": ["few-shot"], "eval": {"scorer": "rules.py:reward"}}
    Path("sweep.yaml").write_text(json.dumps(grid | {"data": {"train": "train.json", "test": "test.json"}}))
    flags = ["--backbone", tiny("llama"), "--data=train.json", "--test-data=test.json", "--methods=prompt-tuning"]
    flags = [*flags, "--scorer=rules.py:reward", "--num-train-epochs=1"] if command == "compare" else ["sweep.yaml"]
    for score in (0, 1):
        asked = writes("Yes.")
        write_scorer(Path("rules.py"), "reward", score)
        printed = softcot(command, *flags, "--output-dir=out")
        figures = json.loads(Path(f"out/{command}.json").read_text())
        assert {own["accuracy"] for own in figures.get("methods") or figures["points"]} == {score}
        assert ("metric cannot tell" in printed, bool(asked)) == (not score, not score)
