from itertools import product
from math import comb, sqrt
from random import Random
from statistics import fmean, stdev

import pytest

from softcot_hf.evaluation.paired import compare


def paired(own, base):
    return compare(dict(zip(map(str, range(999)), own, strict=False)), {str(i): x for i, x in enumerate(base)})


def test_one_seed_gives_mcnemars_exact_test_and_a_t_interval():
    own, base = [1] * 9 + [0] * 1 + [1] * 11, [0] * 9 + [1] * 1 + [1] * 11
    differences = [a - b for a, b in zip(own, base, strict=True)]
    half = 2.085963 * stdev(differences) / sqrt(21)  # t at 20 degrees of freedom
    found = paired(own, base)
    assert found["p_value"] == pytest.approx(2 * (comb(10, 0) + comb(10, 1)) / 2**10)
    assert found["interval"] == pytest.approx([8 / 21 - half, 8 / 21 + half], abs=1e-6)
    assert (found["won"], found["lost"], found["verdict"], paired(base, own)["verdict"]) == (9, 1, "better", "worse")


def test_several_seeds_give_the_sign_flip_test_over_questions():
    differences = [1, 2 / 3, 1 / 3, -1 / 3, 1, 2 / 3, -2 / 3, 1 / 3]
    sums = [sum(s * d for s, d in zip(signs, differences, strict=True)) for signs in product((1, -1), repeat=8)]
    expected = fmean(abs(total) >= sum(differences) - 1e-9 for total in sums)
    found = paired([max(d, 0) for d in differences], [max(-d, 0) for d in differences])
    assert found["p_value"] == pytest.approx(expected)


def test_a_few_questions_prove_nothing():
    for own, base in (([1, 0, 1], [1, 0, 1]), ([1, 1, 1], [0, 0, 0]), ([1], [0])):
        found = paired(own, base)
        assert found["verdict"] == "no detectable difference" and found["interval"][0] < 0 < found["interval"][1]


def test_equal_methods_are_seldom_called_different():
    random = Random(0)
    verdicts = [paired(*([int(random.random() < 0.4) for _ in range(60)] for _ in "ab"))["verdict"] for _ in range(300)]
    assert verdicts.count("no detectable difference") >= 0.94 * 300
