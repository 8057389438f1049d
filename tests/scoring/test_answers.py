import json
from fractions import Fraction
from random import Random

import pytest

from softcot_hf import AnswerAccuracy, extract_answer, is_correct
from softcot_hf.scoring import KINDS, infer_kind, make_scorer


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("number", "It costs $1,250.50 in all.", "1250.5"),
        ("number", "The answer is 7. To check, 7 + 2 = 9.", "7"),
        ("number", "The answer is 7. No, wait. The answer is **8**.", "8"),
        ("number", "The answer is 6 * 7 = 42 jars, in 7 crates.", "42"),
        ("number", r"So \boxed{-\dfrac{1}{8}} after 3 steps.", "-0.125"),
        ("number", "She read pages 10-25", "25"),
        ("number", "Answer: twelve", "12"),
        ("number", "That makes 9.\n\nQuestion: What is 2 + 2?\nAnswer: 4", "9"),
        ("number", "I cannot tell.", None),
        ("choice", "(A) is too small, so the answer is (c).", "C"),
        ("choice", "B) 14", "B"),
        ("choice", "The answer is A because it is even.", "A"),
        ("choice", "The answer is a matter of taste.", None),
        ("yes_no", "No, although some say yes.", "no"),
        ("yes_no", "There is no doubt. The answer is True.", "yes"),
        ("yes_no", "No one knows; it is not a yes or no matter", None),
        ("text", "It lies on the Danube.\nThe answer is **Budapest**.", "Budapest"),
    ],
)
def test_the_answer_is_found(kind, text, answer):
    assert extract_answer(text, kind) == answer


def test_every_spelling_of_a_number_is_that_number_and_no_other():
    random = Random(0)
    for _ in range(300):
        value = random.randint(-(10**8), 10**8) / random.choice([1, 4, 100])
        spelling = random.choice([f"{value}", f"{value:,.2f}", f"{value:.4f}", str(Fraction(f"{value:.2f}"))])
        text = random.choice(
            ["Take 3 steps. The answer is {}.", "So \\boxed{{{}}} for 2", "1 + 1\n#### {}", "It is {}"]
        )
        assert is_correct(text.format(spelling), f"{value:.2f}", "number")
        assert not is_correct(text.format(spelling), f"{value + 0.01:.2f}", "number")


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_degenerate_reply_does_not_hide_its_answer(kind):
    answers = {"number": "5", "choice": "B", "yes_no": "no", "math": "x + 1", "json": "[5]", "labels": '["a"]'}
    answer = answers.get(kind, "Oslo")
    for piece in ("9", "1,", "(", " ", "\\boxed{", "answer is ", "-$"):
        assert is_correct(f"{piece * 20_000}\nThe answer is {answer}.", answer, kind)


def test_equal_answers_vote_together_and_a_tie_goes_to_the_earliest():
    assert make_scorer("number").vote(["7", None, None, None, "18", "18.0"]) == 4
    assert make_scorer("number").vote(["3", "4", "4", "3"]) == 0
    assert make_scorer("number").vote([None]) is None


def test_the_kind_is_the_narrowest_that_holds_every_answer():
    sets = [["007", "1,200"], ["A", "(c)"], ["No", "true"], ["No", "3"]]
    assert [infer_kind(answers) for answers in sets] == ["number", "choice", "yes_no", "text"]


def test_the_metric(tmp_path):
    metric = AnswerAccuracy(cache_dir=str(tmp_path))
    found = metric.compute(predictions=["It is $18.00", "19", "?", "4"], references=["18", "18", "18", "4"])
    assert found == {"accuracy": 0.5, "unparsed": 0.25}


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


@pytest.mark.parametrize("name", ["answer-cases.jsonl", "more-answer-cases.jsonl"])
def test_the_reference_cases(public, name):
    cases = lines(public.parent / name)
    assert cases and [c for c in cases if is_correct(c["text"], c["gold"], c["kind"]) != c["correct"]] == []


def test_agreement_with_gsm8ks_published_labels(public):
    agreed = [
        is_correct(entry["solution"], row["ground_truth"].rpartition("A: ")[2], "number") == entry["is_correct"]
        for row in lines(public / "gsm8k/example_model_solutions.jsonl")
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    print(sum(agreed), "of", len(agreed))
    assert len(agreed) == 5276 and sum(agreed) >= 0.995 * len(agreed)
