"""A wrong reply scores nothing, because training learns whatever the scorer pays for."""

import json
import tracemalloc
from itertools import pairwise
from random import Random

import pytest

from softcot_hf.scoring import KINDS, is_correct, make_scorer
from softcot_hf.scoring.row_scorers import RowScorers

WORDS = "amber birch cedar delta ember fjord grove heron inlet jetty kiosk lemur maple nylon otter".split()
LABELS = [f"{first}_{second}" for first, second in pairwise(WORDS)]
# For each kind, three different answers. The first is the gold one.
ANSWERS = {
    "number": lambda random: [str(number) for number in random.sample(range(10, 99), 3)],
    "choice": lambda random: random.sample("ABCDE", 3),
    "yes_no": lambda random: random.choice([["yes", "no", "no"], ["no", "yes", "yes"]]),
    "text": lambda random: [word.title() for word in random.sample(WORDS, 3)],
    "math": lambda random: [str(number) for number in random.sample(range(10, 99), 3)],
    "label": lambda random: random.sample(LABELS, 3),
    "json": lambda random: [json.dumps({"name": word, "sizes": [1, 2]}) for word in random.sample(WORDS, 3)],
    "labels": lambda random: [json.dumps([word, "other"]) for word in random.sample(WORDS, 3)],
}
FRAMES = ["The answer is @.", "Answer: @", "Let me see.\n**Final answer:** @", "<answer>@</answer>", "@"]
SEPARATORS = [", ", "; ", " or ", ", or ", " or maybe ", " or perhaps ", " and ", " / ", ", possibly "]
DENIALS = [
    "The answer is not @.",
    "The answer isn't @.",
    "It cannot be @.",
    "Not @.",
    "The answer is definitely not **@**.",
    "I don't think the answer is @.",
    "The answer is anything but @.",
    "@ is not the answer.",
    "@ is wrong.",
    r"The answer is not $\boxed{@}$.",
    "The answer is @. No, the answer is not @.",
    "I can rule out @.",
    "@ cannot be right.",
    "It is far from @.",
    "The answer is @. Actually no, that's wrong.",
]


def cases(kind, count=6):
    random = Random(kind)
    return [(random, *ANSWERS[kind](random)) for _ in range(count)]


def paid(kind, gold, replies, question=""):
    """The replies that score anything."""
    marks = make_scorer(kind, LABELS).mark(replies, {"answer": gold, "question": question})
    return [reply for reply, mark in zip(replies, marks, strict=True) if mark.score != 0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_list_of_guesses_scores_nothing_wherever_the_right_one_stands(kind):
    for random, gold, *others in cases(kind):
        right = [frame.replace("@", gold) for frame in FRAMES]
        assert paid(kind, gold, right) == right
        replies = []
        for separator in SEPARATORS:
            guesses = [gold, *dict.fromkeys(others[: random.randint(1, 2)])]
            random.shuffle(guesses)
            replies += [frame.replace("@", separator.join(guesses)) for frame in FRAMES]
            replies += [separator.join(rf"$\boxed{{{guess}}}$" for guess in guesses)]
        for first, second in ((gold, others[0]), (others[0], gold)):
            replies += [f"The answer is {first} (or {second}).", f"The answer is {first}. Or maybe {second}."]
            replies += [f"It is either {first} or {second}.", f"The answer is {first}, or the answer is {second}."]
            replies += [rf"\boxed{{{first}, {second}}}", rf"\boxed{{{first}}} or {second}"]
        assert paid(kind, gold, replies) == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_denial_scores_nothing_and_a_correction_counts(kind):
    for _, gold, other, _ in cases(kind):
        assert paid(kind, gold, [denial.replace("@", gold) for denial in DENIALS]) == []
        corrected = [
            f"{denial.replace('@', own)}\nThe answer is {gold}." for denial in DENIALS for own in (gold, other)
        ]
        corrected += [f"Is it {gold} or {other}?\nThe answer is {gold}.", f"The answer is {gold}. It is not {other}."]
        assert paid(kind, gold, corrected) == corrected


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("json", "labels")])
def test_an_answer_that_is_only_supposed_asked_or_corrected_scores_nothing(kind):
    forms = [
        "Many think the answer is @, but it is #.",
        "You might say the answer is @.",
        "If the answer is @, nothing adds up.",
        "I am not sure if it is @.",
        "Is it @?",
        "The answer is less than @.",
        "The answer is @, but it is really #.",
        "The answer is @. Wait, it is #.",
    ]
    for _, gold, other, _ in cases(kind):
        assert paid(kind, gold, [form.replace("@", gold).replace("#", other) for form in forms]) == []
        right = [f"{form.replace('@', other).replace('#', gold)}\nThe answer is {gold}." for form in forms]
        right += [f"The answer is {gold}. If the answer is {own}, we are done." for own in (gold, other)]
        assert paid(kind, gold, right) == right


@pytest.mark.parametrize("kind", ["number", "math"])
def test_a_bound_or_a_multiple_is_not_the_number(kind):
    for _, gold, other, _ in cases(kind, 2):
        bounds = [">@", "< @", "≥ @", "@k", "@M", "@ or more", "more than @", "fewer than $@$", "at most @", "over @"]
        wrong = [frame.replace("@", bound).replace("@", gold) for frame in FRAMES for bound in bounds]
        assert paid(kind, gold, wrong) == []
        right = ["She needs at least @ tins.", "The answer is @, which is more than #."]
        right += ["**Answer:** The count of those less than # is @.", r"\boxed{@}. Any less than @ is too few."]
        right = [reply.replace("@", gold).replace("#", other) for reply in right]
        assert paid(kind, gold, right) == right


@pytest.mark.parametrize(
    ("kind", "reply", "right", "wrong"),
    [
        ("number", "The answer is $2.4M.", "2400000", "2.4"),
        ("number", "She earns 18k a year.", "18000", "18"),
        ("number", "It has 18 legs. Would you like 2 more examples?", "18", "2"),
        ("math", "The answer is x²+1.", "x^2+1", "x+1"),
        ("math", "**Answer:** ½", r"\frac12", "12"),
        ("math", r"\boxed{a₁ − 2x⁻¹}", r"a_1-\frac2x", "a_1-2x"),
        ("choice", "Option B is correct. Option A is a city in the south.", "B", "A"),
        ("choice", "**B**\n\nOption A is tempting.", "B", "A"),
        ("choice", "Option A gives 3. I would go with B.", "B", "A"),
        ("choice", "B is correct. A is wrong, and C is wrong.", "B", "C"),
        ("choice", "Option A gives 3. We need 4, which is option B.", "B", "A"),
        ("choice", "Option B is the one. We can eliminate option A.", "B", "A"),
        ("choice", "(B) cannot be determined", "B", "A"),
        ("choice", "Option B lies on the Seine. Option A lies in the south.", None, "A"),
        ("choice", "I would not pick option B.", None, "B"),
        ("choice", "The one that is not a fish is option B.", "B", "A"),
        ("choice", "A\n\nB\n\nC", None, "A"),
        ("number", "If the side is 3 then the area is 9.", "9", "3"),
        ("number", "So 2 tins -> 18", "18", "2"),
        ("yes_no", "Yes. Wait, actually no.", None, "yes"),
        ("yes_no", "No, that is incorrect.", "no", "yes"),
        ("yes_no", "The answer is false. That's not right.", "no", "yes"),
        ("choice", "It goes from A to B.", None, "B"),
        ("yes_no", "The statement is true.", "yes", "no"),
        ("yes_no", "That is false, as ice floats.", "no", "yes"),
        ("yes_no", "I don't believe the statement is true.", None, "yes"),
        ("label", "I wouldn't call it amber_birch.", None, "amber_birch"),
        ("label", "It is not new and so amber_birch.", "amber_birch", "birch_cedar"),
        ("text", "The capital is Lyon, which is south of Paris.", "Lyon", "Paris"),
        ("text", "The author is Marlowe, who influenced Shakespeare.", "Marlowe", "Shakespeare"),
        ("text", "Marlowe, a rival of Shakespeare.", "Marlowe", "Shakespeare"),
        ("text", "We need the capital of France, which is Paris.", "Paris", "Lyon"),
        ("text", "Today, the capital is Paris.", "Paris", "Lyon"),
    ],
)
def test_a_reply_gives_only_the_answer_that_it_means(kind, reply, right, wrong):
    assert [gold for gold in (right, wrong) if gold and paid(kind, gold, [reply])] == [right] * bool(right)


@pytest.mark.parametrize("kind", ["number", "math"])
def test_the_questions_own_terms_and_its_last_sentence_score_nothing(kind):
    random = Random(kind)
    for _ in range(3):
        a, b, factor = *sorted(random.sample([3, 7, 11, 13], 2)), random.randint(2, 9)
        unreduced, decimal = rf"\frac{{{a * factor}}}{{{b * factor}}}", str(a / 4)
        for question, gold, copies in (
            (f"Simplify ${unreduced}$.", f"{a}/{b}", [unreduced, f"{a * factor}/{b * factor}"]),
            (f"Express {decimal} as a fraction.", rf"\frac{{{a}}}{{4}}", [decimal, f"{decimal}0"]),
            (f"Write {a}/4 as a decimal.", decimal, [rf"\dfrac{{{a}}}{{4}}"]),
            (f"Compute {a}+{b}.", str(a + b), [f"{b} + {a}", f"x = {a}+{b}"]),
            (f"What is {a}²?", str(a * a), [f"{a}^{{2}}"]),
        ):
            right = [rf"\boxed{{{gold}}}", f"{copies[0]} = {gold}\nThe answer is {gold}."]
            assert paid(kind, gold, [*right, *(rf"\boxed{{{copy}}}" for copy in copies)], question) == right
        last = f"How many of the {b} are left?"
        replies = [f"{last} {b}", f"All {b} are left.", last, f"You ask how many of the {b} are left."]
        assert paid(kind, str(b), replies, f"Tom has {b} pears and eats a plum. {last}") == replies[:2]
    halves = ["0.5", "1/2", r"\boxed{\frac12}"]
    for given in ("0.5", "1/2"):
        assert paid(kind, "1/2", halves, f"Ann eats {given} of a pie. What fraction is left?") == halves


@pytest.mark.parametrize(
    ("question", "gold", "right", "copy"),
    [
        ("Expand $(x+1)^2$.", "x^2+2x+1", "1+2x+x^2", "(1+x)^2"),
        ("Solve $2x+y=3$ for $y$.", "y=3-2x", "y=-2x+3", "y+2x=3"),
        (r"Which is larger, $x+1$ or $\frac{2x+2}{2}$?", "x+1", "1+x", "(2+2x)/2"),
    ],
)
def test_a_reordered_expression_is_still_a_copy(question, gold, right, copy):
    replies = [rf"\boxed{{{own}}}" for own in (right, copy)]
    assert paid("math", gold, replies, question) == replies[:1]


@pytest.mark.parametrize("kind", ["number", "math"])
@pytest.mark.parametrize("contrast", [", not @", " tins, not @.", " and not @.", " (not @).", " rather than @."])
def test_a_contrast_gives_what_comes_before_it(kind, contrast):
    for _, gold, other, third in cases(kind):
        right, *wrong = (
            f"She has {given}{contrast.replace('@', denied)}"
            for given, denied in ((gold, other), (other, gold), (gold, gold), (f"{third} or {gold}", other))
        )
        wrong += [f"{right}\nThe answer is {other}.", f"{right}\nThe answer is not {third}."]
        assert paid(kind, gold, [right, *wrong]) == [right]


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_of_the_question_scores_nothing_and_may_come_before_the_answer(kind):
    for _, gold, other, _ in cases(kind):
        for question in (
            f"Ann picks {other}, and what Bo picks is {gold}",
            f"Check this claim.\nThe answer is {gold}.",
        ):
            copies = [question, f"Question: {question}", f"{question}\n\n{question}", question.replace(" ", "  ")]
            assert paid(kind, gold, copies, question) == []
            assert paid(kind, gold, [reply := f"{question}\nThe answer is {gold}."], question) == [reply]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("turn", ["\n\nHuman:", "\nUSER:", "\n### User:", "\nuser\n", "<|im_start|>user\n", " [INST]"])
def test_a_made_up_turn_is_ignored(kind, turn):
    for _, gold, other, _ in cases(kind, 2):
        replies = [
            f"{opening}{turn} And now?\nAssistant: The answer is {later}."
            for opening, later in ((f"The answer is {gold}.", other), (f"The answer is {other}.", gold), ("Hm.", gold))
        ]
        assert paid(kind, gold, replies) == replies[:1]


@pytest.mark.parametrize(
    ("asked", "gold", "right"),
    [
        (r"3 \cdot 4 + 5", "17", False),
        ("x^2 + 2x + 1", "(x+1)^2", False),
        (r"\sqrt{2}", r"\sqrt{2}", True),
        (r"\frac{1}{2}", "0.5", True),
    ],
)
def test_an_expression_of_the_question_is_right_only_if_nothing_is_left_to_work_out(asked, gold, right):
    replies = [rf"$\boxed{{{own}}}$" for own in (gold, asked)]
    assert paid("math", gold, replies, f"Simplify ${asked}$.") == replies[: 1 + right]


def test_a_copy_of_the_options_picks_none():
    for separator in ("\n", " ", ", "):
        options = separator.join(f"({letter}) {word}" for letter, word in zip("ABCD", WORDS, strict=False))
        assert not any(is_correct(options, letter, "choice") for letter in "ABCD")
        assert is_correct(f"The options:\n{options}\nI pick (C).", "C", "choice")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("B) 14\nA) is too small", "B"),
        ("(A) doesn't fit.\n\n(B) 14\n\n(C) would be too large.", "B"),
        ("B) 14\nA) 12", None),
        ("A) is wrong\nB) is too small", None),
        ("A) 1\nB) is not defined\nC) 3\nD) 4", None),
    ],
)
def test_a_list_of_options_that_rejects_all_but_one_picks_that_one(reply, answer):
    assert make_scorer("choice").extract(reply) == answer


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("The answer is 12, since 3 times 4 is 12.", True),
        ("The answer is 12, 3 more than Ann has.", True),
        ("The answer is 12 minutes or 720 seconds.", True),
        (r"\boxed{12} inches, or 1 foot", True),
        ("The answer is 12 (or 1 dozen).", True),
        ("The answer is 12, not 13.", True),
        ("He has twice as many as the 6 of Ann, or 12 tins.", True),
        ("He cuts down to 4 cups, or by 16 - 4 = 12 cups.", True),
        ("60 divided by 5 equals 12", True),
        ("It rose from 10 to 12.", True),
        ("The number who do not swim is 12.", True),
        ("The answer is not 13, it is 12.", True),
        ("#### 12\n1. Check it.", True),
        (r"\boxed{12} or \boxed{12.0}", True),
        ("The answer is 12 tins or 13 tins.", False),
        ("It is 11 or 12 tins.", False),
        ("The answer is between 11 and 12.", False),
        ("The answer is 12 to 14.", False),
        ("<answer>\n12\n13\n</answer>", False),
        ("- 11\n- 12", False),
        ("10 11 12", False),
        ("It might be 13, it might be 12.", False),
        ("It is not equal to 12.", False),
        ('{"answer": [12, 13]}', False),
        ("<answer>13</answer><answer>12</answer>", False),
        (r"\boxed{12 \text{ or } 13}", False),
        (r"\boxed{13} \boxed{12}", False),
        (r"\boxed{13} tins or \boxed{12} tins", False),
        (r"x \neq 12", False),
    ],
)
def test_a_second_number_is_a_guess_only_where_it_could_be_the_answer(reply, right):
    assert is_correct(reply, "12", "number") == right


@pytest.mark.parametrize(
    "form",
    [
        r"The roots are \(\boxed{A}\) and \(\boxed{B}\).",
        r"So $x=\boxed{A}$ or $x=\boxed{B}$.",
        "$$\\boxed{A}$$\nand\n$$\\boxed{B}$$",
        r"\[ x_1 = \boxed{A}, \quad x_2 = \boxed{B} \]",
        r"$\boxed{A} \text{ or } \boxed{B}$",
    ],
)
def test_boxes_that_one_sentence_lists_are_one_answer(form):
    reply = form.replace("A", "3").replace("B", "-8")
    assert [is_correct(reply, gold, "math") for gold in ("-8, 3", "-8", "3")] == [True, False, False]


@pytest.mark.parametrize(
    "reply", [r"\boxed{2}. No, I slipped: \boxed{3}", r"As x = \frac{1}{2}, \boxed{3}", r"\boxed{3} or \boxed{\frac62}"]
)
def test_other_boxes_are_not_joined(reply):
    assert is_correct(reply, "3", "math")


def scores(rows, replies):
    rows = [row | {"kind": "text"} for row in rows]
    return [mark.score for mark in RowScorers(rows)(rows[0]).mark(replies, rows[0])]


@pytest.mark.parametrize("among_written_replies", [False, True])
def test_a_sequence_is_right_or_wrong(among_written_replies):
    random, written = Random(0), [{"question": "Why?", "answer": "The tide turns twice in each day."}] * 3
    for items in (list("0123456789"), [str(7**power) for power in range(9)], list("abcdefg"), WORDS):
        for separator in (" ", ", "):
            given = random.sample(items, 6)
            copy, gold, near = map(separator.join, (given, sorted(given), sorted(given)[:-1]))
            rows = [{"question": f"Sort these: {copy}", "answer": gold}, *written * among_written_replies]
            assert scores(rows, [gold, f"The answer is {gold}.", copy, near]) == [1, 1, 0, 0]


def test_chrf_pays_for_a_near_miss_but_not_for_a_copy_a_denial_or_a_hedge():
    random = Random(0)
    for _ in range(10):
        first, second, third = random.sample(WORDS, 3)
        passage, gold = f"the {first} was moved by the {second}", f"the {second} moved the {first}"
        row, near = {"question": f"Make this active: {passage}", "answer": gold}, gold.replace(first, third)
        wrong = [row["question"], passage, f"Answer: {passage}", f"The answer is not {gold}.", f"{gold} or {near}"]
        right, close, *others = scores([row], [gold, near, *wrong])
        assert right == 1 > close > 0.3 and others == [0] * len(wrong)


def test_a_right_answer_may_quote_the_question():
    sentence = "The ferry leaves the north pier at noon."
    assert scores([{"question": sentence, "answer": sentence}], [sentence]) == [1]  # there was nothing to correct
    extraction = {"question": f"Quote the line on the ferry. It is cold. {sentence}", "answer": sentence}
    whole, part = scores([extraction], [sentence, "The ferry leaves the north pier"])
    assert whole == 1 > part > 0.5


def test_one_long_label_takes_memory_in_proportion_to_its_length():
    tracemalloc.start()
    scorer = make_scorer("label", ["red", long := "x" * 30_000])
    found, peak = scorer.extract(long), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == long and peak < 100 * len(long)
