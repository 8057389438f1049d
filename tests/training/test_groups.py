"""The rewards and the advantages of a group's chains."""

from itertools import combinations
from random import Random

import pytest

from softcot_hf.scoring import function_scorer
from softcot_hf.training.groups import Group, group_rewards, with_advantages


def scored(scores, lengths, cut_off=(), texts=None):
    numbers = range(len(lengths))
    tokens = [[1] * length for length in lengths]
    group = Group(0, "", texts or list(map(str, numbers)), tokens, [number in cut_off for number in numbers], None)
    return group.score(function_scorer(lambda completions: scores), {})


@pytest.mark.parametrize("values", [(0, 1), (0, 2), (-1, 1), (1, 2), (-2, -1), (0, 0.95, 1), (-5, 0.1, 9, 10, None)])
def test_the_length_penalty_keeps_the_order_of_scores_and_spares_all_but_the_best(values):
    random = Random(0)
    for _ in range(30):
        groups = [scored(random.choices(values, k=5), random.sample(range(1, 101), 5)) for _ in range(8)]
        top = max(score for group in groups for score in group.scores if score is not None)
        for group, rewards in zip(groups, group_rewards(groups, 0.99 / 100), strict=True):
            chains = [own for own in zip(group.scores, group.tokens, rewards, strict=True) if own[0] is not None]
            for (lower, shorter, first), (higher, longer, second) in combinations(sorted(chains), 2):
                if lower < higher:
                    assert first < second
                else:
                    assert len(shorter) < len(longer) and (first > second if higher == top >= 1 else first == second)


def test_with_scores_of_zero_and_one_a_right_chain_loses_a_share_for_each_token():
    assert group_rewards([scored([1, 1, 0], [2, 5, 1])], 0.1) == [pytest.approx([0.8, 0.5, 0])]


def test_a_chain_that_was_cut_off_never_beats_one_that_finished():
    assert scored([1, 1, 0.5], [9, 2, 2], cut_off=[0]).scores == [0, 1, 0.5]
    assert scored([1, -1, -3], [9, 2, 2], cut_off=[0]).scores == [-3, -1, -3]
    assert scored([-1, -2], [9, 2, 2], cut_off=[0], texts=["<think>", "a", "b"]).scores == [-2, -1, -2]


def test_a_reward_of_none_is_left_out_of_its_group():
    groups = [scored(scores, [1] * 4) for scores in ([None, 1, 1, 1], [None] * 4, [None, 2, 0, 1])]
    (found,) = with_advantages(groups, group_rewards(groups, 0))
    assert found.group is groups[2] and found.advantages == [0, 1, -1, 0]
