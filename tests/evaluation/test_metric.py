"""`AnswerAccuracy` on references that are worked solutions."""

import pytest

from softcot_hf import AnswerAccuracy


@pytest.mark.parametrize(
    "form",
    [
        "So {n} - 1 = <<{n}-1={m}>>{m} figs.\n#### {m}",
        "It is $\\boxed{{{m}}}$ by {n} - 1.",
        "Take 1 from {n}. The answer is {m}.",
    ],
)
def test_a_solution_stands_for_its_answer(form):
    references = [form.format(n=n, m=n - 1) for n in (3, 5, 7, 9)]
    replies = ["The answer is 2.", "4", "It is 6 figs.", "The answer is 9."]
    assert AnswerAccuracy().compute(predictions=replies, references=references) == {"accuracy": 0.75, "unparsed": 0}
