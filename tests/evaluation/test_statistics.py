from collections import Counter
from itertools import product
from math import comb

import numpy as np
import pytest
from scipy import stats

from softcot_hf.evaluation import statistics as paired
from softcot_hf.evaluation.scale import Scale
from softcot_hf.evaluation.statistics import compare
from softcot_hf.evaluation.summary import counted_range, summarise_samples
from softcot_hf.evaluation.verdict import comparison_text, score_text

UNDETECTED = "no detectable difference"
SIX_METHODS = ["zero-shot", "few-shot", "cot-unk", "assist-cot", "softcot", "shuffled", "mean"]


def compared(own, base, **options):
    return compare(dict(enumerate(own)), dict(enumerate(base)), **options)


def of_differences(differences, **options):
    return compared(np.maximum(differences, 0), np.maximum(np.negative(differences), 0), **options)


def header(methods, seeds, questions):
    """With no more settings than a summary needs."""
    settings = {"method": "softcot", "methods": methods, "seeds": list(range(seeds)), "questions": questions}
    return {"settings": settings | {"labels": None, "scorer": None}, "about": {}}


def summary(scores, repeats=1):
    """Of each method's [questions, seeds] table. Each question is asked so many times, in another spelling."""
    questions, seeds = np.shape(scores["zero-shot"])
    samples = [
        {"method": name, "seed": seed, "id": f"{i} {copy}", "question": f"Is it {i}" + "?" * copy, "score": score}
        | {"correct": score == 1, "chains": []}
        for name, table in scores.items()
        for i, row in enumerate(np.asarray(table, float).tolist())
        for (seed, score), copy in product(enumerate(row), range(repeats))
    ]
    return summarise_samples(header(list(scores), seeds, questions * repeats), samples)


def test_one_seed_gives_mcnemars_exact_test():
    own, base = [1] * 9 + [0] * 1 + [1] * 11, [0] * 9 + [1] * 1 + [1] * 11
    found = compared(own, base)
    assert found["p_value"] == pytest.approx(2 * (comb(10, 0) + comb(10, 1)) / 2**10)
    assert (found["won"], found["lost"], found["verdict"], compared(base, own)["verdict"]) == (9, 1, "better", "worse")
    large = of_differences([1] * 700 + [-1] * 640 + [0] * 3000)
    assert large["p_value"] == pytest.approx(stats.binomtest(700, 1340).pvalue)


@pytest.mark.parametrize("copies", [1, 9])
def test_shares_of_seeds_give_the_exact_sign_flip_test(copies):
    gains, ways = [-1, -1, 1, 1, 2, 2, 2, 2, 3, 0, 0, 0] * copies, Counter({0: 1})
    for gain in gains:
        ways = Counter({t + gain: n for t, n in ways.items()}) + Counter({t - gain: n for t, n in ways.items()})
    expected = sum(n for total, n in ways.items() if abs(total) >= sum(gains)) / 2 ** len(gains)
    base = [(1 + i % 2) / 3 if abs(gain) == 1 else 0 for i, gain in enumerate(gains)]  # 1 - 2/3 is not 1/3 in floats
    found = compared([share + gain / 3 for share, gain in zip(base, gains, strict=True)], base)
    assert found["p_value"] == pytest.approx(expected) and (copies > 1 or round(expected, 4) == 0.0586)


def test_any_fractions_give_the_sign_flip_test_exactly_or_closely():
    random = np.random.default_rng(0)
    few, many = random.uniform(-0.4, 0.8, 12), random.laplace(0.05, 0.12, 40)
    sums = np.array(list(product((1, -1), repeat=12))) @ few
    assert of_differences(few)["p_value"] == pytest.approx(np.mean(abs(sums) >= abs(few.sum()) - 1e-12))
    sums = random.choice((1, -1), (100_000, 40)) @ many
    assert of_differences(many)["p_value"] == pytest.approx(np.mean(abs(sums) >= abs(many.sum())), rel=0.1, abs=1e-3)


def test_the_interval_ends_where_the_corrected_test_starts_to_reject():
    differences = np.random.default_rng(1).uniform(-0.7, 1, 12) ** 3
    differences[:4] = 1, -1, 0.95, -0.9
    signs = np.array(list(product((1, -1), repeat=12)))

    def p_value(shift):
        return np.mean(abs(signs @ (differences - shift)) >= abs((differences - shift).sum()) - 1e-12)

    found = of_differences(differences, comparisons=3)
    low, high = found["interval"]
    assert max(p_value(low - 1e-5), p_value(high + 1e-5)) < 0.05 / 3 <= min(p_value(low + 1e-5), p_value(high - 1e-5))
    assert found["p_value"] == pytest.approx(min(1, 3 * p_value(0)))


def test_interval_p_value_and_verdict_agree_and_the_interval_covers():
    random, verdicts, covered = np.random.default_rng(0), Counter(), []
    for questions, seeds, comparisons, gap in product((1, 7, 30, 120), (1, 2, 4), (1, 6), (-0.3, -0.1, 0, 0.03, 0.35)):
        own, base = (random.random((questions, seeds)) < share for share in (0.4 + gap, 0.4))
        for scale in (1, random.random((questions, 1))):
            found = compared(own * scale, base * scale, comparisons=comparisons, shared_noise=seeds == 4)
            low, high = found["interval"]
            scores = {*(own * scale).flat, *(base * scale).flat}
            undetected = "cannot tell" if len(scores) == 1 and max(scores) < 1 else UNDETECTED
            assert found["verdict"] == ("better" if low > 0 else "worse" if high < 0 else undetected)
            assert (found["p_value"] < 0.05) == (found["verdict"] != undetected)
            assert -1 <= low <= found["difference"] <= high <= 1
            verdicts[found["verdict"]] += 1
            covered.append(low <= gap * np.mean(scale) <= high)
    assert min(verdicts[word] for word in ("better", "worse", UNDETECTED)) > 10 and np.mean(covered) > 0.95


def test_a_few_questions_prove_nothing_and_equal_answers_leave_a_margin():
    for own, base in (([1, 0, 1], [1, 0, 1]), ([1, 1, 1], [0, 0, 0]), ([1], [0])):
        found = compared(own, base)
        assert found["verdict"] == UNDETECTED and found["interval"][0] < 0 < found["interval"][1]
    unseen = stats.binomtest(0, 100).proportion_ci().high
    assert of_differences([0] * 100)["interval"] == pytest.approx([-unseen, unseen])


def test_a_repeated_question_counts_once():
    found = summary({"zero-shot": [[0]] * 3, "softcot": [[1]] * 3}, repeats=10)
    assert found["complete"] and found["methods"]["softcot"]["against"]["zero-shot"]["p_value"] == 0.25
    assert "27 of the 30 questions are repeats" in found["verdict"][-1]

    def accuracy(*turns):
        samples = [
            {"method": "mean", "seed": 0, "id": str(i), "question": "And then?", "score": float(i == 0), "chains": []}
            | {"earlier_turns": [{"role": "user", "content": turn}]}
            for i, turn in enumerate(turns)
        ]
        return summarise_samples(header(["mean"], 1, 4), samples)["methods"]["mean"]["accuracy"]

    assert (accuracy(*"abcd"), accuracy(*"abbb"), accuracy(*"aabc")) == pytest.approx((1 / 4, 1 / 2, 1 / 6))


def test_chats_that_differ_only_in_their_system_turn_are_different_questions():
    samples = [
        {"method": "mean", "seed": 0, "id": str(i), "question": "What is the total?", "score": float(i == 0)}
        | {"chains": [], "earlier_turns": [{"role": "system", "content": f"Invoice {invoice}."}]}
        for i, invoice in enumerate("1233")
    ]
    figures = summarise_samples(header(["mean"], 1, 4), samples)["methods"]["mean"]
    assert (figures["repeats"], figures["accuracy"]) == (1, pytest.approx(1 / 3))


TOO_LONG, UNJUDGED = {"too_long": True, "score": 0.0, "answer": None}, {"score": None}


def outcomes(base, own, scorer=None):
    """The summary of one seed. Each outcome is a score, or the fields of a sample."""
    samples = [
        {"method": name, "seed": 0, "id": str(i), "question": f"Is it {i}?", "answer": "a", "chains": []}
        | (outcome if isinstance(outcome, dict) else {"score": float(outcome)})
        for name, found in {"zero-shot": base, "softcot": own}.items()
        for i, outcome in enumerate(found)
    ]
    known = header(["zero-shot", "softcot"], 1, len(own))
    return summarise_samples(known | {"settings": known["settings"] | {"scorer": scorer}}, samples)


@pytest.mark.parametrize(("missing", "said"), [(TOO_LONG, "are too long for"), (UNJUDGED, "timed out in scoring")])
def test_a_question_with_no_score_is_neither_right_nor_wrong(missing, said):
    never = outcomes([missing] * 30, [1] * 30)
    assert never["complete"] and never["methods"]["zero-shot"]["accuracy"] is None
    assert never["methods"]["softcot"]["against"] == {} and score_text(never, "zero-shot") == "no score"
    assert never["conclusion"] == "There is no comparison. This run measured zero-shot (no score) and softcot (100.0%)."

    partly = outcomes([missing] * 20 + [1] * 8 + [0] * 2, [1] * 27 + [0] * 3)
    found = partly["methods"]["softcot"]["against"]["zero-shot"]
    assert [own["accuracy"] for own in partly["methods"].values()] == [0.8, 0.9]
    assert (found["questions"], found["difference"], found["verdict"]) == (10, -0.1, UNDETECTED)
    assert partly["conclusion"].startswith("On the 10 questions scored for both, softcot (70.0%) shows no")
    assert partly["verdict"][-1].startswith("Warning: 20 of 30 questions") and said in partly["verdict"][-1]


@pytest.mark.parametrize(("stretch", "shift"), [(100, 0), (2, -1), (3, -10), (0.5, 50)])
def test_rewards_of_any_range_give_the_test_of_their_shares(stretch, shift):
    base, own = np.random.default_rng(0).random((2, 40)) < [[0.3], [0.7]]
    shares, rewards = outcomes(base, own), outcomes(stretch * base + shift, stretch * own + shift, "paid")
    plain, found = (own["methods"]["softcot"]["against"]["zero-shot"] for own in (shares, rewards))
    assert (found["verdict"], found["p_value"]) == ("better", pytest.approx(plain["p_value"]))
    assert found["interval"] == pytest.approx(stretch * np.array(plain["interval"]))
    mean = stretch * own.mean() + shift
    wilson = stats.binomtest(own.sum(), 40).proportion_ci(method="wilson")
    assert Scale.of(rewards).interval(mean, 40) == pytest.approx(stretch * np.array(wilson) + shift)
    assert score_text(rewards, "softcot") == f"a mean score of {mean:.4g}" and "%" not in rewards["conclusion"]
    said = " ".join(rewards["verdict"])
    assert f"{stretch * plain['difference']:+.3g} in mean score" in said and "right if it scores at least 1" in said


def test_a_reply_that_never_finished_does_not_beat_a_negative_reward():
    found = outcomes([-1] * 19 + [-3], [{"score": 0.0, "answer": None}] * 20, "paid")["methods"]["softcot"]
    assert (found["accuracy"], found["against"]["zero-shot"]["verdict"]) == (-3, "worse")


def test_identical_seeds_count_as_one_seed():
    own, base = np.random.default_rng(0).random((2, 50, 1)) < [[[0.7]], [[0.4]]]
    once = compared(own, base)
    assert once["verdict"] == "better"
    assert compared(own.repeat(3, 1), base.repeat(3, 1), shared_noise=True) == compared(own.repeat(2, 1), base) == once


def test_the_verdict_says_what_the_seeds_leave_open_and_what_was_corrected():
    right = np.arange(100)[:, None] < np.array([[90, 45, 60]])
    lucky = summary({"zero-shot": (np.arange(100)[:, None] < 40).repeat(3, 1), "few-shot": right})["verdict"]
    assert UNDETECTED in lucky[0] and "could be luck of the seeds" in lucky[1] and len(lucky) == 2
    said = " ".join(summary(dict.fromkeys(["zero-shot", "few-shot", "softcot", "mean"], right[:, :1]))["verdict"])
    assert "few-shot depends on the seed and had only one" in said and "softcot depends" not in said
    assert "corrected for 5 comparisons" in said


def test_rounding_never_seems_to_contradict_the_verdict():
    barely = {"difference": 0.021, "interval": [0.00003, 0.04], "p_value": 0.04996, "score_range": [0, 1]}
    assert comparison_text(barely) == "+2.1 points, 95% interval +0.003 to +4.0, p = 0.04996"
    nearly = {"difference": 0.0, "interval": [-0.0004, 0.04], "p_value": 0.0502, "score_range": [0, 1]}
    assert comparison_text(nearly) == "0.0 points, 95% interval -0.04 to +4.0, p = 0.0502"


def share_of_runs_with_a_verdict(
    runs, methods=("zero-shot", "softcot"), questions=60, seeds=1, seed_sd=0, gain=0, repeats=1, fractions=False
):
    random, verdicts = np.random.default_rng(0), 0
    for _ in range(runs):
        ease, scores = random.uniform(0.25, 0.75, (questions, 1)), {}
        for name in methods:
            chance = ease + (name != "zero-shot") * (gain + seed_sd * random.normal(size=seeds))
            scores[name] = (
                random.beta(2 * chance, 2 - 2 * chance) if fractions else random.random(chance.shape) < chance
            )
        found = summary(scores, repeats)["methods"].values()
        verdicts += any(pair["verdict"] != UNDETECTED for figures in found for pair in figures["against"].values())
    return verdicts / runs


@pytest.fixture
def no_intervals(monkeypatch):
    """They take most of the time, and decide nothing."""
    monkeypatch.setattr(paired, "_lower_end", lambda *_: 0)


DESIGNS = {
    "one seed": {},
    "several seeds": {"seeds": 3, "questions": 30},
    "noise that a seed shares": {"methods": ["zero-shot", "few-shot"], "seeds": 3, "seed_sd": 0.2, "questions": 40},
    "six methods": {"methods": SIX_METHODS, "questions": 30, "fractions": True},
    "repeated questions": {"repeats": 3, "questions": 40},
    "fractional scores": {"fractions": True, "questions": 30},
}


@pytest.mark.parametrize("design", DESIGNS)
def test_equal_methods_get_a_false_verdict_in_about_one_run_of_twenty(no_intervals, design):
    assert 0.01 <= share_of_runs_with_a_verdict(400, **DESIGNS[design]) <= 0.075


def test_a_shuffle_needs_no_margin_for_seeds_though_thoughts_differ_in_worth(no_intervals):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(250):
        right = random.random((30, 30)) < random.uniform(0, 1, 30)  # [question, whose thoughts]
        own = right.diagonal()[:, None].repeat(2, 1)
        shuffled = np.stack([right[range(30), random.permutation(30)] for _ in range(2)], 1)
        verdicts.append(compared(own, shuffled)["verdict"] != UNDETECTED)
    assert np.mean(verdicts) <= 0.05
    clear = summary({"zero-shot": np.zeros((20, 2)), "shuffled": np.arange(20)[:, None] < [[14, 15]]})
    assert clear["methods"]["shuffled"]["against"]["zero-shot"]["verdict"] == "better"


def test_a_true_gain_is_detected_and_more_seeds_help(no_intervals):
    one, three = (share_of_runs_with_a_verdict(60, questions=100, seeds=seeds, gain=0.15) for seeds in (1, 3))
    assert 0.4 < one < 0.85 < three  # a z-test would give 0.6 and 0.97
    assert share_of_runs_with_a_verdict(40, ["zero-shot", "few-shot"], seeds=5, seed_sd=0.05, gain=0.22) > 0.85


@pytest.mark.parametrize(("rewards", "expected"), [((-3, -1), (-3, -1)), ((2, 5), (0, 5))])
def test_a_zero_that_stands_for_no_reply_is_in_the_range_only_if_it_counts(rewards, expected):
    samples = [{"score": reward, "answer": "a"} for reward in rewards]
    too_long, unfinished = {"score": 0.0, "answer": None, "too_long": True}, {"score": 0.0, "answer": None}
    assert counted_range([*samples, too_long]) == rewards and counted_range([*samples, unfinished]) == expected
