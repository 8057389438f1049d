from collections import Counter
from random import Random

import plain
import pytest
import torch
from plain import QUESTIONS, prompt
from scipy.stats import chisquare
from tiny import CONTEXT, FAMILIES

from softcot_hf import extract_answer
from softcot_hf.data.generated import demo_rows
from softcot_hf.engine.pool import Step


def tokens(solutions):
    return [[chain.token_ids for chain in solution.chains] for solution in solutions]


def end_often(model):
    """So that chains finish at different steps, and waiting ones take their places."""
    model.generation_config.eos_token_id = list(range(0, model.config.vocab_size, 12))


@pytest.mark.parametrize("family", FAMILIES)
def test_any_batch_size_gives_the_plain_greedy_tokens(pair, family):
    model = pair(family, instruction="Solve this with care.")
    end_often(model)
    questions = [*QUESTIONS, *(row["question"] for row in Random(0).sample(demo_rows("test"), 6)), QUESTIONS[0]]
    expected = [[plain.greedy(model, prompt(model, question), question, 20)] for question in questions]
    assert len({len(ids) for (ids,) in expected}) > 2
    for batch_size in (1, 3, 64):
        assert tokens(model.solve(questions, batch_size=batch_size, max_new_tokens=20)) == expected


def test_long_chains_outgrow_the_cache_and_stop_at_the_context(model):
    model.generation_config.eos_token_id = None
    for solution, question in zip(model.solve(QUESTIONS[:2], max_new_tokens=999), QUESTIONS, strict=False):
        ids, chain = prompt(model, question), solution.chains[0]
        assert chain.truncated and chain.token_ids == plain.greedy(model, ids, question, CONTEXT - len(ids))


def test_no_thoughts_is_the_bare_backbone(model):
    expected = [[plain.greedy(model, prompt(model, q, num_thoughts=0), q, 8)] for q in QUESTIONS]
    assert tokens(model.solve(QUESTIONS, num_thoughts=0, max_new_tokens=8)) == expected
    with model.disable_thoughts():
        assert tokens(model.solve(QUESTIONS, max_new_tokens=8)) == expected


def test_sampling_follows_the_seed_and_not_the_batch(model):
    end_often(model)
    runs = [
        tokens(model.solve(QUESTIONS, num_chains=5, seed=seed, batch_size=size, max_new_tokens=12))
        for seed, size in [(1, 64), (1, 7), (1, 2), (2, 64)]
    ]
    assert runs[0] == runs[1] == runs[2] != runs[3]
    assert all(len(set(map(tuple, chains))) > 1 for chains in runs[0])


def test_every_sampled_token_is_among_the_plain_top_k(model):
    end_often(model)
    solutions = model.solve(QUESTIONS, num_chains=4, top_k=2, seed=0, batch_size=9, max_new_tokens=15)
    for chains, question in zip(tokens(solutions), QUESTIONS, strict=True):
        for chain in chains:
            top = plain.logits(model, prompt(model, question) + chain[:-1], question)[-len(chain) :].topk(2).indices
            assert (top == torch.tensor(chain)[:, None]).any(1).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(6, 1.0), (0, 0.4)])
def test_samples_follow_the_plain_distribution(model, top_k, top_p):
    scores = plain.logits(model, prompt(model, QUESTIONS[0]), QUESTIONS[0])[-1].detach().double()
    shares, ids = (scores / 0.7).softmax(-1).sort(descending=True)
    kept = top_k or int((shares.cumsum(0) < top_p).sum()) + 1
    options = {"temperature": 0.7, "top_k": top_k, "top_p": top_p, "batch_size": 500, "max_new_tokens": 1}
    (chains,) = tokens(model.solve(QUESTIONS[:1], num_chains=2000, seed=0, **options))
    counts = Counter(first for (first,) in chains)
    assert kept > 1 and set(counts) == set(ids[:kept].tolist())
    assert chisquare([counts[i] for i in ids[:kept].tolist()], 2000 * shares[:kept] / shares[:kept].sum()).pvalue > 0.01


def test_a_solution_is_the_vote_of_its_chains(model):
    end_often(model)
    solutions = model.solve(QUESTIONS, num_chains=9, seed=0, max_new_tokens=20)
    assert any(solution.answer for solution in solutions)
    for solution in solutions:
        for chain in solution.chains:
            assert chain.answer == extract_answer(chain.text, "number")
            assert chain.truncated == (chain.token_ids[-1] not in model.generation_config.eos_token_id)
        votes = Counter(chain.answer for chain in solution.chains if chain.answer is not None)
        assert solution.answer == max(votes, key=votes.get, default=None)


def test_running_out_of_memory_halves_the_batch(model, monkeypatch):
    end_often(model)
    expected, run = tokens(model.solve(QUESTIONS, max_new_tokens=12)), Step.run

    def short_of_memory(step, *arguments):
        if len(step.regions) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run(step, *arguments)

    monkeypatch.setattr(Step, "run", short_of_memory)
    with pytest.warns(UserWarning, match="batch_size=2"):
        assert tokens(model.solve(QUESTIONS, max_new_tokens=12)) == expected


def test_solving_leaves_the_backbone_as_it_was(model):
    ids = torch.arange(20)[None]
    before = model.backbone(ids).logits
    assert model.solve([]) == [] and model.solve(QUESTIONS, max_new_tokens=3)
    assert torch.equal(model.backbone(ids).logits, before)


@pytest.mark.parametrize(
    ("questions", "options", "message"),
    [
        ("Why?", {}, "list of questions"),
        ([" "], {}, "not empty"),
        (["Why?"], {"kind": "date"}, "Unknown answer kind"),
        (["Why?"], {"num_chains": 0}, "num_chains"),
        (["Why?"], {"num_thoughts": -1}, "num_thoughts"),
        (["Why?"], {"num_chains": 2, "temperature": 0}, "temperature"),
        (["Why?"], {"max_length": 3}, "no room"),
        (["Why?"], {"temprature": 0.5}, "temprature"),
        (["Why?"], {"engine": "vllm"}, "base_url"),
    ],
)
def test_a_mistake_is_named(model, questions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.solve(questions, **options)
