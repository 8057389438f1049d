"""The kinds number, choice, yes_no and text, thinking, and what all scorers share."""

import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest

from softcot_hf import scoring
from softcot_hf.scoring import KINDS, Mark, infer_kind, is_correct, make_scorer
from softcot_hf.utils.thinking import THINKING_MARKERS, after_thinking

NUMBER, TEXT = make_scorer("number"), make_scorer("text")


@pytest.mark.parametrize(
    ("gold", "value"),
    {
        "2,5": "2.5",
        "0,125": "0.125",
        "1,200": "1200",
        "1,20,000": "120000",
        "1.200": "1.2",
        "1.200,50": "1200.5",
        "1.200.000": "1200000",
        "1'200.5": "1200.5",
        "12 345,6": "12345.6",
        **{f"1{space}200": "1200" for space in (" ", "\u00a0", "\u2009", "\u202f", "\\,")},
        **{f"{dash}3": "-3" for dash in "-−–—‒‑－"},
        "minus 3": "-3",
        "-$4.50": "-4.5",
        "45 %": "45",
        "9 apples": "9",
        "12 cm²": "12",
        "Rs. 250": "250",
        "2½": "2.5",
        "2.4 million": "2400000",
        "3 × 10^4": "30000",
        "1e-05": "0.00001",
        "forty-two": "42",
        "٤٢": "42",
        "3 + 4 = 7\n#### 7": "7",
    }.items(),
)
def test_a_gold_number_is_read_rightly(gold, value):
    NUMBER.check({"answer": gold})
    assert is_correct(f"The answer is {value}.", gold, "number")
    assert not any(is_correct(f"The answer is {piece}.", gold, "number") for piece in ("5", "200", "3", "2.4", "2"))


@pytest.mark.parametrize(
    "gold",
    "3:45|10-25|10–25|3 to 5|4 or 5|1, 2|1,2,3|12 34|1.2.3|1/2/2020|2 h 30 min|2\\sqrt{2}|2π|2^x|5k|3x|>5|- 3|3-|10+"
    "|at least 5|1/0|many|the first stop|".split("|"),
)
def test_a_gold_answer_that_is_not_one_number_is_refused_with_the_fix(gold):
    with pytest.raises(ValueError, match="Write one number") as error:
        NUMBER.check({"answer": gold})
    assert repr(gold) in str(error.value)
    assert not any(is_correct(str(piece), gold, "number") for piece in (1, 2, 3, 5, 10, 25, 30, 34, 45))


def test_float_noise_does_not_fail_a_right_reply_or_pass_a_wrong_one():
    random = Random(0)
    for _ in range(300):
        cents, other = random.randint(1, 10 ** random.randint(1, 6)), random.randint(1, 999)
        right, wrong = f"{cents / 100:.2f}", f"{(cents + 1) / 100:.2f}"
        single, summed = float(np.float32(right)), (cents + other) / 100 - other / 100
        for noisy in (repr(single), repr(summed), f"{cents / 100:.17g}", f"{cents / 100:.18e}"):
            assert is_correct(right, noisy, "number") and is_correct(noisy, right, "number"), noisy
            assert not is_correct(wrong, noisy, "number")
    assert NUMBER.vote(["1", "0.30000000000000004", "0.3"]) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("9007199254740993", "9007199254740992"),
        ("1" * 60, "1" * 59 + "2"),
        ("0.10000000000000000001", "0.1"),
        ("3.141592653589793", "3.141592653589794"),
        ("3.141592653589793", "3.14159265359"),
        ("0.30000001", "0.3"),
        ("1000000000000.25", "1000000000000"),
        ("0.00000000000000000001", "0"),
        ("0.0009765625", "0.00097656"),
        ("1.00000000000001", "1"),
        ("300001/3", "100000"),
    ],
)
def test_long_numbers_that_differ_stay_different(first, second):
    assert is_correct(first, first, "number")
    assert not is_correct(first, second, "number") and not is_correct(second, first, "number")


@pytest.mark.parametrize(
    ("kind", "reply", "answer"),
    [
        ("number", r"The answer is 2\sqrt{2}.", None),
        ("number", r"With 4 sides it is $\boxed{\sqrt{3}}$.", None),
        ("number", r"\boxed{\frac{\pi}{2}}", None),
        ("number", "The area is 9π", None),
        ("number", "The answer is 3:45.", None),
        ("number", "The answer is 5 or 6.", None),
        ("number", "The answer is 2.5 to 1 decimal place.", "2.5"),
        ("number", "The answer is 0.5 or 1/2.", "0.5"),
        ("number", r"The answer is 2 \times \pi \approx 6.28.", "6.28"),
        ("number", r"\boxed{2^{10}}", "1024"),
        ("number", r"\boxed{12 \text{ cm}^2}", "12"),
        ("number", r"\boxed{30^\circ}", "30"),
        ("number", "The floor is 40 m².", "40"),
        ("number", "The answer is twenty five.", "25"),
        ("number", "Answer: a hundred and six pears", "106"),
        ("number", "There are thirty-one days.", "31"),
        ("number", "The answer is negative four.", "-4"),
        ("number", "The answer is one of the hardest. It is 8.", "8"),
        ("number", "It costs 18 dollars. That pays for the two boys.", "18"),
        ("number", "No one knows.", None),
        ("number", "The primes are 2,3,5", "5"),
        ("number", "Das macht 1.250,75 Euro.", "1250.75"),
        ("number", "所以答案是-8，共3步。", "-8"),
        ("number", "Week 3:210 pages", "210"),
        ("number", '{"steps": 2, "answer": "1,500", "check": 3}', "1500"),
        ("number", "<answer>We keep 14 cups</answer> in 2 rows", "14"),
        ("number", "Let me restate it in 1 line.\nQuestion: What is 6 * 7?\nThe answer is 42.", "42"),
        ("number", "## Part 1\n**Problem:** What is 6 * 7?\n\\boxed{42}\n\nProblem: And 2 * 2?\n\\boxed{4}", "42"),
        ("number", "So 3 + 6 = 9.\n\nProblem: What is 2 + 2?\nThe answer is 4.", "9"),
        ("number", "The answer is 7. Note that the answer is based on 3 days.", "7"),
        ("choice", "The answer is Z.", "Z"),
        ("choice", "The answer is most likely (m).", "M"),
        ("choice", "La respuesta correcta es D.", "D"),
        ("choice", "答案：C选项", "C"),
        ("choice", "The answer is B and C.", None),
        ("choice", "The answer is A/B", None),
        ("choice", "It is (B) or (C).", None),
        ("choice", "(D) fails. The answer is none of them.", None),
        ("choice", "The answer is B, and A is too small.", "B"),
        ("choice", "I pick option B, since option D is wrong.", "B"),
        ("choice", "The answer is I think unclear", None),
        ("yes_no", "The answer is probably no.", "no"),
        ("yes_no", "The answer is yes and no.", None),
        ("yes_no", '{"answer": false, "sure": "yes"}', "no"),
        ("text", "Answer: Oslo\nExplanation: it is the capital", "Oslo"),
        ("text", "**Answer:** Oslo", "Oslo"),
        ("text", "The capital of Norway\nOslo", "Oslo"),
        ("text", r"So \boxed{\text{Oslo}} it is.", "Oslo"),
        ("text", "The answer is __init__.", "__init__"),
        ("text", "Here it is:\n```sql\nSELECT a\nFROM t\n```\nIt reads t.", "SELECT a\nFROM t"),
        ("text", "We read one table.\nThe answer is SELECT a\nFROM t.", "SELECT a\nFROM t"),
    ],
)
def test_the_answer_of_a_reply(kind, reply, answer):
    assert make_scorer(kind).extract(reply) == answer


def test_a_gold_number_counts_in_millions_only_where_the_question_does():
    replies = ["It leaves $4 million.", "It leaves 4.", "It leaves 4,000,000.", "It leaves 5 million."]
    asked = NUMBER.mark(replies, {"question": "Of $32 million, how much is left?", "answer": "4"})
    assert [mark.score for mark in asked] == [1, 1, 0, 0]
    assert [mark.score for mark in NUMBER.mark(replies, {"question": "How much?", "answer": "4"})] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("The company is J. P. Morgan.", True),
        ("Let me think. It was bought by **J. P. Morgan**, a bank.", True),
        ("J. P. Morgan bought it.", True),
        ("J. P. Morgan is the buyer.\nIt paid in cash.", True),
        ("The answer is the bank called JPM.", True),
        ("I would say jpm", True),
        ("The company is not J. P. Morgan.", False),
        ("It wasn't bought by J. P. Morgan.", False),
        ("It is Citi or J. P. Morgan.", False),
        ("It is J. P. Morgan, Citi, Barclays or UBS.", False),
        ("The candidates are Citi, UBS and J. P. Morgan.", False),
        ("It was bought by Citi, by UBS and by JPM.", False),
        ("It is Citi. It is UBS. It is JPM.", False),
        ("Citi\nUBS\nJPM", False),
        ("It is JPM. That is wrong.", False),
        ("JPM has 5 branches. Citi has 7. So Citi is larger.", False),
        ("The company is J. P. Morgan Asset Management.", False),
        ("The company is Citi, a rival of JPM.", False),
        ("It is JPM. The answer is Citi.", False),
        ("Is it JPM?", False),
    ],
)
def test_a_short_answer_or_its_alias_counts_in_a_sentence_that_asserts_it(reply, right):
    assert TEXT.mark([reply], {"answer": "J. P. Morgan", "aliases": ["JPM"]})[0].score == right


def test_a_query_is_right_in_any_layout_but_not_with_another_clause():
    gold = "SELECT name\nFROM users\nWHERE age > 3;"
    for form in ("{}", "```sql\n{}\n```", "This query finds them:\n\n{}", "Answer:\n{}\n\nIt filters by age."):
        assert is_correct(form.format(gold), gold, "text")
        assert is_correct(form.format("select name from users where age > 3"), gold, "text")
        assert not is_correct(form.format("SELECT name\nFROM users"), gold, "text")
        assert not is_correct(form.format("SELECT id\nFROM users\nWHERE age > 3;"), gold, "text")
        assert not is_correct(form.format(gold), "SELECT name FROM users", "text")


def test_every_text_passes_as_its_own_reply():
    random = Random(0)
    pieces = [*"ab.,:;*_`\"'{}()[]$\\\n  ", "**", "Word ", ". The", "answer is ", "\nQ: ", "####", "\\boxed{", "x" * 99]
    for _ in range(1000):
        gold = "".join(random.choices(pieces, k=random.randint(1, 12))).strip() or "a"
        TEXT.check({"answer": gold})
        assert is_correct(gold, gold, "text") and is_correct(TEXT.reply(gold, "It follows."), gold, "text"), gold


def test_a_text_that_cannot_pass_as_its_own_reply_is_refused():
    with pytest.raises(ValueError, match=r"'Write <think> first'.*its own reply"):
        TEXT.check({"answer": "fine", "aliases": ["Write <think> first"]})


@pytest.mark.parametrize(
    ("kind", "gold"), [("number", "9 apples"), ("choice", "(b)"), ("yes_no", "True"), ("text", "a")]
)
def test_after_a_rationale_the_first_four_kinds_train_on_the_stated_answer(kind, gold):
    scorer = make_scorer(kind)
    scorer.check({"answer": gold})
    assert scorer.reply(gold, "Why.") == f"Why.\nThe answer is {gold}."
    assert scorer.instruction() == "" and scorer.figures([(gold, gold)]) == {}


ANALYSIS = "<|channel|>analysis<|message|>The answer is 1."


@pytest.mark.parametrize(
    ("reply", "rest"),
    [
        (" It is 2.", " It is 2."),
        ("<think>\nThe answer is 1.\n</think>\n\nIt is 2.", "It is 2."),
        ("The answer is 1.\n</think>\nIt is 2.", "It is 2."),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>It is 2.<|return|>", "It is 2."),
        ("<|channel|>final<|message|>It is 2.", "It is 2."),
        ("<think>The answer is 1.</think>", ""),
        ("<think>The answer is 1.", None),
        ("<think>Hm.</think><think>The answer is 1.", None),
        (ANALYSIS, None),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>commentary<|message|>3", None),
    ],
)
def test_only_what_follows_the_thinking_is_scored(reply, rest):
    assert after_thinking(reply) == rest
    assert NUMBER.mark([reply], {"answer": "2"}) == [Mark("2", 1.0, True) if rest else Mark(None, 0.0, False)]
    assert not any(marker in (rest or "") for marker in THINKING_MARKERS)


@pytest.mark.parametrize("kind", KINDS)
def test_unfinished_thinking_has_no_answer_of_any_kind(kind):
    gold = {"choice": "B", "yes_no": "yes"}.get(kind, "5")
    scorer = make_scorer(kind, [gold])
    reply = scorer.reply(gold, "It follows.")
    assert [mark.parsed for mark in scorer.mark([f"<think>{reply}", reply], {"answer": gold})] == [False, True]


def test_the_vote_gives_the_first_chain_with_the_winning_answer():
    assert NUMBER.vote([None, "7", "18.0", None, "18"]) == 2
    assert NUMBER.vote([None, None]) is NUMBER.vote([]) is None


@pytest.mark.parametrize(
    ("kind", "answers"),
    [
        ("number", ["2,5", "1 200", "–3", "0.30000000000000004", "15\\%"]),
        ("number", ["9 apples", "4 (boxes)", "9 pears", "12"]),
        ("number", ["0", "1"] * 20),
        ("choice", ["A", "K", "(p)"]),
        ("yes_no", ["yes", "no"] * 20),
        ("label", ["Y", "N"] * 20),
        ("label", ["yes", "no", "maybe"] * 5),
        ("label", ["1 day", "1 week", "2 weeks"] * 10),
        ("label", ["Spam", "ham", "spam", "Ham"]),
        ("label", [f"topic_{i}" for i in range(77) for _ in range(10 + i % 7)]),
        ("text", [f"name {i}" for i in range(100)] + ["Paris"] * 100),
        ("text", [f"SELECT c{i} FROM t" for i in range(40)] * 2),
        ("text", ["1", "2", "3:45"] * 10),
        ("text", ["10 am", "10 pm"]),
        ("text", ["C:\\temp", "Oslo ^_^"]),
        ("math", ["2"] * 30 + ["\\sqrt{2}"] * 5),
        ("math", ["(1, 2)", "x^2 + 1", "7"]),
        ("math", ["Add the two, which gives \\boxed{7}.", "We see that it is $\\boxed{x}$."]),
        ("json", ['{"a": "\\u00e9"}', "{}"] * 10),
        ("json", ["[1, 2]", '["a"]']),
    ],
)
def test_the_kind_of_a_column(kind, answers):
    assert infer_kind(iter(answers)) == kind


def test_a_new_kind_is_one_class_and_one_line(monkeypatch):
    class ColourScorer(scoring.Scorer):
        name = "colour"

        def find(self, text):
            return text.split()[-1]

        def normalise(self, answer):
            return answer.lower() if answer.startswith("#") else None

    assert infer_kind(["#F00"]) == "text"
    monkeypatch.setitem(scoring.SCORERS, "colour", ColourScorer)
    assert infer_kind(["#F00"]) == "colour" and is_correct("It is #f00", "#F00", "colour")
    assert [scorer.name for scorer in scoring.SCORERS.values()] == [*KINDS, "colour"]


def test_scoring_imports_no_sympy():
    program = (
        "import sys, types; package = sys.modules['softcot_hf'] = types.ModuleType('softcot_hf')\n"
        f"package.__path__ = [{str(Path(scoring.__file__).parents[1])!r}]\n"  # without the model, which imports torch
        "from softcot_hf.scoring import infer_kind; print(infer_kind(['x^2']), 'sympy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"math", b"False"]
