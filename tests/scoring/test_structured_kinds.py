"""The kinds label, json and math."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from softcot_hf import AnswerAccuracy
from softcot_hf.scoring import infer_kind, is_correct, label_set, make_scorer, math_process

LABELS = ["card", "card_arrival", "lost_card", "top_up", "not_working", "working", "refund?", "C", "C++", "A-", "A"]
LABEL, JSON, MATH = make_scorer("label", LABELS), make_scorer("json"), make_scorer("math")


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Card Arrival", "card_arrival"),
        (" **card-arrival**.", "card_arrival"),
        ("TopUp", "top_up"),
        ("refund", "refund?"),
        ("c++", "C++"),
        ("A-", "A-"),
        ("This is about a lost card.", "lost_card"),
        ("It is not working", "not_working"),
        ("It is not a top up but a refund.", "refund?"),
        ("It could be top_up. The answer is card_arrival, because the card is late.", "card_arrival"),
        ("Category: `top_up`\nThe card is fine.", "top_up"),
        ('{"label": "top_up", "why": "no lost card"}', "top_up"),
        ("top_up\n\nThe card is mentioned only in passing.", "top_up"),
        ("The answer is hard to be sure of. I pick top up.", "top_up"),
        ("weather", None),
        ("discard", None),
        ("card_fee", None),
        ("It is not a refund.", None),
        ("It looks like a refund. The answer is weather.", None),
        ("The answer is top_up or refund.", None),
        ("top_up, lost_card, refund", None),
        ("top_up\nlost_card", None),
        ("", None),
    ],
)
def test_the_label_of_a_reply(reply, label):
    mark = LABEL.mark([reply], {"answer": "Top Up"})[0]
    assert (mark.answer, mark.parsed, mark.score) == (label, label is not None, label == "top_up")


def test_every_label_is_listed_and_passes_as_its_own_reply():
    assert LABEL.instruction().endswith(", ".join(LABELS))
    for label in LABELS:
        LABEL.check({"answer": label})
        assert LABEL.reply(label, None) == label
        assert LABEL.extract(LABEL.reply(label, "It is no card_arrival or top_up.")) == label
    with pytest.raises(ValueError, match="'weather' is not one of the 11 labels"):
        LABEL.check({"answer": "weather"})


def test_the_label_set_keeps_the_commonest_spelling():
    assert label_set(["Top up", "top_up", "top_up", "-1", "1", "1-2", "12"]) == ["-1", "1", "1-2", "12", "top_up"]


def test_without_a_set_labels_compare_as_normalised_text():
    assert is_correct("The answer is Card Arrival.", "card_arrival", "label")
    assert not is_correct("card", "card_arrival", "label")


def test_macro_f1_and_confusions_equal_a_plain_count():
    random = Random(0)
    pairs = [(random.choice([*LABELS[:5], None]), random.choice(LABELS[:4])) for _ in range(300)]
    scores = []
    for label in LABELS[:5]:
        hits = pairs.count((label, label))
        precision = hits / sum(answer == label for answer, _ in pairs)
        recall = hits and hits / sum(gold == label for _, gold in pairs)
        scores.append(hits and 2 * precision * recall / (precision + recall))
    figures = LABEL.figures([(answer, gold.upper()) for answer, gold in pairs])
    assert figures["macro_f1"] == pytest.approx(sum(scores) / 5)
    assert all(pairs.count((answer, gold)) == count for gold, answer, count in figures["confusions"])
    mistakes = sorted((pairs.count(pair) for pair in set(pairs) if pair[0] != pair[1]), reverse=True)
    assert [count for *_, count in figures["confusions"]] == mistakes[:10]


def test_banking77_is_a_set_of_labels_that_are_each_found_in_a_sentence(public):
    with open(public / "banking77/train.csv", encoding="utf-8", newline="") as file:
        column = [row["category"] for row in csv.DictReader(file)]
    labels = label_set(column)
    assert len(labels) == 77 and infer_kind(column) == infer_kind(labels * 10) == "label"
    scorer = make_scorer("label", labels)
    assert [scorer.extract(f"This is about {label.replace('_', ' ').title()}.") for label in labels] == labels


GOLD = '{"answer": "a } b", "n": [1, 2.5], "ok": true}'


@pytest.mark.parametrize(
    "form",
    [
        "@",
        "```json\n@\n```",
        "Here it is:\n```\n@\n```\nAn empty one would be {}.",
        "Use {braces} as in [1]: @ See [2].",
        'A first try is {"n": 1}. Better: @',
        'The answer is @. It is not {"n": 1}.',
        "<think>{}</think><answer>@</answer>",
        '@\n\nQuestion: And now?\nAnswer: {"n": 1}',
    ],
)
def test_json_is_equal_as_a_value_wherever_it_stands(form):
    value = {"ok": True, "n": [1.0, 2.5], "answer": "a } b"}
    assert is_correct(form.replace("@", json.dumps(value, indent=2)), GOLD, "json")
    for change in ({"ok": 1}, {"n": [2.5, 1]}, {"n": ["1", 2.5]}, {"answer": "A } b"}, {"more": None}):
        assert not is_correct(form.replace("@", json.dumps(value | change)), GOLD, "json")


@pytest.mark.parametrize(
    "text", ["{'a': 1}", '{"a": {"b": 1}, "c": ', '{"a": NaN}', "no", "[" * 5000 + "]" * 5000, "[" * 101 + "]" * 101]
)
def test_broken_or_very_deep_json_is_unparsed_as_a_reply_and_refused_as_gold(text):
    assert JSON.extract(text) is None
    with pytest.raises(ValueError, match="Write valid JSON") as error:
        JSON.check({"answer": text})
    assert len(str(error.value)) < 250


@pytest.mark.parametrize("gold", [GOLD, "[]", '"yes"', "null", '["\\ud800"]', '{"a": "```\\nThe answer is 1"}'])
def test_json_passes_as_its_own_reply(gold):
    JSON.check({"answer": gold})
    assert JSON.reply(gold, None) == gold
    assert json.loads(JSON.extract(JSON.reply(gold, "Not [0, 1].")).encode()) == json.loads(gold)


def test_field_f1_counts_list_items_one_by_one():
    pairs = [
        ('{"intents": ["b", "c"], "slots": {"day": 1}}', '{"intents": ["a", "b"], "slots": {"day": 1, "hour": 2}}'),
        (None, '{"intents": ["a"]}'),
    ]
    precision, recall = 2 / 3, 2 / 5
    assert JSON.figures(pairs) == {"field_f1": pytest.approx(2 * precision * recall / (precision + recall))}
    assert JSON.figures([("{}", "{}"), (None, "{}")]) == {"field_f1": 0.5}


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"So $\boxed{0.75}$.", r"\dfrac34", True),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        (r"The answer is $(x+1)^2$, as 2 roots meet.", "x^2+2x+1", True),
        ("The answer is 2√2.", r"\sqrt{8}", True),
        (r"Hence the roots are $\boxed{3}$ and $\boxed{-1}$.", "-1, 3", True),
        (r"We find \( x = \frac{1}{2} \).", "$1/2$", True),
        (r"The angle is \frac{\pi}{3}.", r"\pi/3", True),
        ("She has 12 apples left.", "12", True),
        ("It costs $5 and then $7 more, so $12 in all.", "12", True),
        (r"\boxed{10080}", r"10,\!080", True),
        (r"\boxed{\text{East}}", "east", True),
        (r"\boxed{[0, \infty)}", r"Since $x \ge 0$, it is $\boxed{\left[0,\infty\right)}$.", True),
        (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", True),
        ("We get 4 for $x$.", "4", True),
        (r"\boxed{52_9}", "52_8", False),
        (r"\boxed{2}", r"2\sqrt{2}", False),
        (r"\boxed{(2, 1)}", "(1, 2)", False),
        (r"\boxed{seat}", "east", False),
        (r"\boxed{0.0000001}", "0.0000002", False),
        (r"\boxed{1} is wrong. The answer is $2$.", "1", False),
        (r"\boxed{\frac{1}{", "1", False),
        ("I cannot tell.", "1", False),
    ],
)
def test_mathematics_is_compared_by_value(reply, gold, right):
    MATH.check({"answer": gold})
    assert is_correct(reply, gold, "math") == right


def test_equal_expressions_vote_together():
    assert MATH.vote(["3", None, r"\frac{1}{2}", "3", "0.5", r"\dfrac{2}{4}"]) == 2


EQUAL = [
    ["5", "x = 5", r"\frac{10}{2}", r"5\text{ cm}", "5.0"],
    [r"\frac13", "0.333333"],
    [r"2\sqrt{2}", r"\sqrt{8}"],
    ["(x+1)^2", "x^2+2x+1"],
    [r"9\%", "0.09"],
    ["y = 2x + 1", "2x - y + 1 = 0"],
    [r"1 < x \le 2", "(1, 2]"],
    ["-8, 3", r"\{3, -8\}"],
    [r"(\frac12, 7)", "(0.5, 7)"],
    [r"\begin{pmatrix} 0.5 \\ 4 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 4 \end{pmatrix}"],
    [r"16\times10^{-20}", "1.6e-19"],
    ["1 + i", "i + 1"],
    ["04:30", "4:30"],
    [r"\text{East}", "east"],
    [r"\sin^2 x + \cos^2 x", "1"],
]


def test_a_vote_joins_the_expressions_that_are_equal_and_no_others():
    answers = [answer for same in EQUAL for answer in same]
    Random(0).shuffle(answers)
    tally = MATH.tally(answers, [1] * len(answers))
    assert sorted(sorted(answers[index] for index in same) for same in tally) == sorted(map(sorted, EQUAL))


@pytest.mark.parametrize("form", [r"\frac{N\sqrt{2}}{7}", "x^2 + N", "(1, N)", "x + Ny = 0", "N.5", r"\unknown{N}{"])
def test_the_comparisons_of_a_vote_grow_in_proportion_to_its_size(form, monkeypatch):
    compared = []
    monkeypatch.setattr(type(MATH), "same", lambda _, *pair: compared.append(pair))
    answers = [form.replace("N", str(number)) for number in range(30)]
    assert len(MATH.tally(answers, [1] * 30)) == 30 and len(compared) <= 8 * 30


def test_the_same_spelling_and_plain_numbers_need_no_other_process(monkeypatch):
    monkeypatch.setattr(math_process, "_ask", lambda *_: pytest.fail("math-verify was asked"))
    assert is_correct(r"\boxed{\left( 7, \dfrac{1}{9} \right)}", r"(7,\frac{1}{9})", "math")
    assert MATH.vote(["71", "72.0", "72"]) == 1


@pytest.mark.slow
def test_an_endless_comparison_off_the_main_thread_is_not_judged_and_its_process_ends(monkeypatch):
    assert math_process.verify("1", "2/2")
    process = math_process._process
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(math_process, "TIME_LIMIT", 0.3)
        assert pool.submit(MATH.mark, [r"\boxed{9^{9^{9^{9}}}}"], {"answer": "5"}).result()[0].score is None
    assert process.poll() is not None
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: is_correct(rf"\boxed{{\frac{{{n}}}{{2}}}}", "5", "math"), range(8, 12))
        assert list(verdicts) == [False, False, True, False]


def test_the_metric_gives_each_kinds_figures(tmp_path):
    metric = AnswerAccuracy(cache_dir=str(tmp_path))
    found = metric.compute(predictions=["Spam", "ham", "eggs", "ham"], references=["spam", "ham", "spam", "ham"])
    assert found == {
        "accuracy": 0.75,
        "unparsed": 0.25,
        "macro_f1": pytest.approx((2 / 3 + 1) / 2),
        "confusions": [["spam", None, 1]],
    }
    found = metric.compute(predictions=['{"a": 1, "b": 3}'], references=['{"a": 1, "b": 2}'])
    assert found == {"accuracy": 0, "unparsed": 0, "field_f1": 0.5}
    with pytest.raises(ValueError, match=r"references\[1\]: the answer '3:45'"):
        metric.compute(predictions=["1", "45"], references=["1", "3:45"], kind="number")
