"""The verifier, the weighted vote and stopping when sure, from `solve` to the server."""

import json
import shutil
from collections import Counter
from statistics import fmean

import openai
import plain
import pytest
import torch
from engine.test_vllm import server  # noqa: F401
from guessing import QUESTIONS as GUESSED
from plain import QUESTIONS
from serving.test_serving import ask, running
from transformers import AutoModel

from softcot_hf import SoftCoTForCausalLM, evaluate_model, fit_verifier
from softcot_hf.engine import Engine
from softcot_hf.engine.voting import Chain, Verifier, decide
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.evaluation.statistics import calibration_error
from softcot_hf.scoring import Scorer
from softcot_hf.scoring.row_scorers import RowScorers
from softcot_hf.training.groups import Group
from softcot_hf.training.verifier import StoredRounds, find_verifier

ROWS = [{"question": question, "answer": "2"} for question in GUESSED]
VOTE = {"num_chains": 8, "max_new_tokens": 6, "seed": 0}


def with_random_verifier(model):
    weight = torch.randn(6 * model.config.hidden_size, generator=torch.Generator().manual_seed(0)) / 8
    model.verifier = Verifier(weight, torch.tensor(0.0), torch.tensor(0.1), torch.tensor([1.0, -1.0, 0.0, 0.0]))
    return model


@pytest.fixture(scope="module")
def verified(guesser, tiny, tmp_path_factory):
    """The folder of a model that mostly guesses 1, with a verifier that knows that 2 is right."""
    model = SoftCoTForCausalLM.from_models(guesser, tiny("qwen2"), instruction="", tune_frame=True)
    assert fit_verifier(model, ROWS, 16, max_new_tokens=6, temperature=1.0, progress=False)
    model.save_pretrained(folder := tmp_path_factory.mktemp("verified"))
    return folder


@torch.no_grad()
def plain_chance(model, question, chain):
    """With 4 layers, it reads the outputs of the last 3, at the positions that chose the chain's tokens."""
    ids, outputs = plain.prompt(model, question), []
    layers = model.backbone.model.layers[1:]
    hooks = [layer.register_forward_hook(lambda _, __, output: outputs.append(output[0])) for layer in layers]
    plain.logits(model, ids + chain, question)
    for hook in hooks:
        hook.remove()
    states = torch.cat([own / own.square().mean(1, keepdim=True).sqrt() for own in outputs], 1)[len(ids) - 1 : -1]
    return float((torch.cat([states.mean(0), states[-1]]) @ model.verifier.weight).sigmoid())


@pytest.mark.filterwarnings("ignore:.*slower path")
@pytest.mark.parametrize(
    "options", [{"num_chains": 3, "batch_size": 4}, {"batch_size": 1}, {"num_chains": 2, "no_repeat_ngram_size": 2}]
)
def test_a_chains_confidence_is_the_probe_on_its_plain_states(tiny, options):
    model = with_random_verifier(SoftCoTForCausalLM.from_models(tiny("llama", num_hidden_layers=4), tiny("qwen2")))
    solutions = model.solve(QUESTIONS, kind="text", max_new_tokens=24, seed=0, **options)
    for question, solution in zip(QUESTIONS, solutions, strict=True):
        expected = [plain_chance(model, question, c.token_ids) * (c.answer is not None) for c in solution.chains]
        assert [chain.confidence for chain in solution.chains] == pytest.approx(expected, abs=1e-3)


def test_the_vote_is_weighted_and_beats_the_plain_one(verified):
    model = AutoModel.from_pretrained(verified)
    weighted, unweighted = (model.solve(GUESSED, use_verifier=use, **VOTE) for use in (True, False))
    for solution, other in zip(weighted, unweighted, strict=True):
        weights = Counter()
        for chain in solution.chains:
            weights[chain.answer] += (chain.confidence + model.verifier.floor) * (chain.answer is not None)
        assert solution.answer == weights.most_common(1)[0][0] == solution.chains[solution.winner].answer
        assert [c.text for c in solution.chains] == [c.text for c in other.chains] and other.confidence is None
    right = [float(solution.answer == "2") for solution in weighted]
    assert sum(right) >= 18 > 10 > sum(solution.answer == "2" for solution in unweighted)
    assert calibration_error([solution.confidence for solution in weighted], right) < 0.1


def test_it_stops_at_the_first_round_that_is_sure_and_the_batch_stays_full(verified, monkeypatch):
    model, sizes, step = AutoModel.from_pretrained(verified), [], Engine.step
    votes = {n: model.solve(GUESSED, **VOTE | {"num_chains": n, "do_sample": True}) for n in (1, 2, 4, 7)}

    def watched(engine):
        events = step(engine)
        sizes.append((len(engine.decoders[0].running), bool(engine.decoders[0].waiting)))
        return events

    monkeypatch.setattr(Engine, "step", watched)
    stopped = model.solve(GUESSED, min_confidence=0.7, batch_size=6, **VOTE | {"num_chains": 7})
    for index, solution in enumerate(stopped):
        expected = next((own[index] for own in votes.values() if own[index].confidence >= 0.7), votes[7][index])
        assert [chain.text for chain in solution.chains] == [chain.text for chain in expected.chains]
        assert solution.confidence == pytest.approx(expected.confidence, abs=1e-3)
    assert {len(solution.chains) for solution in stopped} == {1, 2, 4, 7}
    assert min(size for size, others_wait in sizes if others_wait) > 6 - 3  # a round of 3 starts together


def test_a_verifier_lapses_with_the_weights_and_leaves_the_folder(verified, tmp_path):
    model = AutoModel.from_pretrained(verified)
    model.save_pretrained(tmp_path)
    assert model.solve(GUESSED[:1], num_thoughts=0, max_new_tokens=6)[0].confidence is None
    model.projector.bias.data += 1e-6
    assert model.solve(GUESSED[:1], max_new_tokens=6)[0].confidence is None
    with pytest.raises(ValueError, match="min_confidence needs a verifier"):
        model.solve(GUESSED, min_confidence=0.5)
    stored = (tmp_path / "verifier.safetensors").read_bytes()
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "verifier.safetensors").exists()
    (tmp_path / "verifier.safetensors").write_bytes(stored[:-9])
    with pytest.raises(OSError, match=r"verifier's file .* damaged"):
        AutoModel.from_pretrained(tmp_path)


def test_vllm_says_that_it_cannot_weight_a_vote(model, server):  # noqa: F811
    with_random_verifier(model)
    with pytest.raises(ValueError, match=r"a vLLM server does not give.*use_verifier"):
        model.solve(QUESTIONS, num_chains=2, **server.options)
    for options in ({}, {"num_chains": 2, "use_verifier": False}):
        assert model.solve(QUESTIONS[:1], **options, **server.options)[0].confidence is None


def scored(rows, scores, answers, states):
    return [
        Group(row, str(row), [], [], [], states[n], scores=scores[n].tolist(), answers=answers[n].tolist())
        for n, row in enumerate(rows)
    ]


@pytest.mark.parametrize("signal", [0.0, 1.5])
def test_it_is_kept_only_if_it_helps_on_questions_that_it_has_not_seen(signal):
    """Without a signal, states this wide still fit their own chains perfectly."""
    torch.manual_seed(0)
    scores = (torch.rand(150, 6) < 0.5).float()
    states = torch.randn(150, 6, 1200)
    states[..., :8] += signal * scores[..., None]
    answers = torch.where(scores > 0, 0, torch.randint(1, 4, scores.shape))
    finding = find_verifier(scored(range(150), scores, answers, states), 150)
    assert bool(finding.verifier) == bool(signal) and ("not kept" in finding.text) != bool(signal)


def test_repeats_of_a_question_do_not_pass_for_evidence():
    """The states tell a question's answers apart, and say nothing of which is right."""
    kept, rows = 0, torch.arange(20).repeat(10)
    for seed in range(20):
        torch.manual_seed(seed)
        right = torch.rand(len(rows), 8) < 0.5
        answers = torch.where(right, 0, torch.randint(1, 3, right.shape))
        states = torch.randn(20, 3, 8)[rows[:, None], answers] + 0.3 * torch.randn(len(rows), 8, 8)
        finding = find_verifier(scored(rows.tolist(), right.float(), answers, states), len(rows))
        kept += bool(finding.verifier)
        assert finding.text.startswith("On 20 questions")
    assert kept <= 3


def rounds_of(folder, rewards, identity="run"):
    """Stored rounds whose scorer gives each text its entry of `rewards`."""
    rows = [{"id": str(number), "question": str(number), "answer": "", "kind": "text"} for number in range(400)]
    scorers = RowScorers(rows, (), lambda completions: [rewards[text] for text in completions])
    return StoredRounds(folder, identity, rows, scorers)


def sampled(rows, truthful=1.0):
    """Chains that say "a" or "b". Their first state shows which, in the share `truthful` of the questions."""
    groups = []
    for row in rows:
        says_a, states = torch.rand(4) < 0.5, torch.randn(4, 6)
        states[:, 0] += (4 * says_a - 2) * (1 if torch.rand(()) < truthful else -1)
        groups.append(Group(row, str(row), ["ba"[own] for own in says_a.tolist()], [[1]] * 4, [False] * 4, states))
    return groups


@pytest.mark.parametrize(("a", "b"), [(1, 0), (0, 1), (2, 0), (-1, 1), (-1, -3)])
def test_stored_rounds_are_fitted_by_todays_scorer_in_any_range(tmp_path, a, b):
    torch.manual_seed(0)
    rounds_of(tmp_path, {"a": b, "b": a}).save(0, sampled(range(120)))
    finding = rounds_of(tmp_path, {"a": a, "b": b}).fit(1, 1, [])
    for_a, for_b = (finding.verifier.judge(torch.tensor([own, 0, 0, 0, 0, 0]))[0] for own in (2, -2))
    assert [for_a, for_b] == pytest.approx([float(a > b), float(b > a)], abs=0.05)
    assert (f"a score of {max(a, b)} as right, {min(a, b)} as wrong" in finding.text) == ({a, b} != {0, 1})


def test_only_a_runs_own_finished_rounds_are_read_and_a_damaged_one_is_named(tmp_path):
    own, other = (rounds_of(tmp_path, {"a": 1, "b": 0}, identity) for identity in ("own", "other"))
    for number, rounds in enumerate([own, other, own]):
        rounds.save(number, sampled(range(100 * number, 100 * number + 80)))
    assert own.fit(2, 2, []).text.startswith("On 40 questions") and own.fit(4, 2, []).text.startswith("On 80 questions")
    (tmp_path / "0.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"0\.safetensors is damaged"):
        own.fit(2, 2, [])


def test_the_confidence_is_calibrated_on_held_out_questions(tmp_path):
    torch.manual_seed(0)
    rounds = rounds_of(tmp_path, {"a": 1, "b": 0})
    rounds.save(0, sampled(range(200)))
    held_out = [own.score(rounds.scorers.function, rounds.rows[own.row]) for own in sampled(range(200, 400), 0.75)]
    findings = rounds.fit(1, 1, []), rounds.fit(1, 1, held_out)
    errors, new = [], sampled(range(400), 0.75)
    for finding in findings:
        chains = [
            [
                Chain(text, [], text, False, *finding.verifier.judge(own))
                for text, own in zip(g.texts, g.states, strict=True)
            ]
            for g in new
        ]
        votes = [decide(own, Scorer(), finding.verifier) for own in chains]
        errors.append(abs(fmean(vote.confidence - (vote.answer == "a") for vote in votes)))
    assert errors[0] > 0.12 and errors[1] < 0.06 and "calibrated on 200 held-out questions" in findings[1].text


def test_where_no_two_answers_agree_it_picks_the_best_chain(model):
    for solution in with_random_verifier(model).solve(QUESTIONS, kind="text", temperature=3.0, **VOTE):
        assert len({chain.answer for chain in solution.chains}) == 8
        assert solution.answer == max(solution.chains, key=lambda chain: chain.confidence).answer


def test_training_fits_one_to_the_chains_of_its_rounds(softcot, guess_command, tmp_path):
    flags = ["--max-steps=2", "--instruction=", "--learning-rate=1e-7", "--temperature=1"]
    printed = softcot(*guess_command, tmp_path / "out", *flags)
    assert "with the verifier" in " ".join(printed.split())
    assert AutoModel.from_pretrained(tmp_path / "out").solve(GUESSED[:1], **VOTE)[0].confidence is not None
    fitted = AutoModel.from_pretrained(tmp_path / "out").verifier
    shutil.rmtree(tmp_path / "out/_samples/rounds")  # without its chains, the same command keeps what it had
    softcot(*guess_command, tmp_path / "out", *flags)
    assert AutoModel.from_pretrained(tmp_path / "out").verifier.weight.equal(fitted.weight)
    softcot(*guess_command, tmp_path / "none", *flags, "--no-verifier")
    assert AutoModel.from_pretrained(tmp_path / "none").verifier is None


def test_eval_and_ask_give_the_confidence(softcot, verified, tmp_path):
    model, options = AutoModel.from_pretrained(verified), {"num_chains": 8, "max_new_tokens": 6}
    for _ in ("answered", "scored again"):
        summary = evaluate_model(model, ROWS, tmp_path, methods=["zero-shot", "softcot"], min_confidence=0.7, **options)
        assert summary["methods"]["softcot"]["accuracy"] > 0.7 > 0.4 > summary["methods"]["zero-shot"]["accuracy"]
        assert summary["methods"]["softcot"]["calibration_error"] < 0.15
    lengths = {
        s["method"]: len(s["chains"]) for s in sorted(ResultFolder(tmp_path).samples(), key=lambda s: -len(s["chains"]))
    }
    assert lengths == {"zero-shot": 8, "softcot": 1}
    (solution,) = model.solve(GUESSED[:1], min_confidence=0.7, **VOTE)
    printed = softcot(
        "ask", verified, GUESSED[0], "--num-chains=8", "--min-confidence=0.7", "--seed=0", "--max-new-tokens=6"
    )
    assert printed.endswith(f"Answer: {solution.answer}\nConfidence: {solution.confidence:.0%}\n")


def test_the_breakdown_gives_what_separate_runs_give(softcot, verified, answers, tmp_path):
    model = AutoModel.from_pretrained(verified)
    softcot("eval", verified, "--data", answers, "--breakdown", "--max-new-tokens=6", "--output-dir", tmp_path / "all")
    parts = {part["name"]: part for part in json.loads((tmp_path / "all/breakdown.json").read_text())["parts"]}
    runs = {
        "+ frame": {},
        "+ vote of 8": {"num_chains": 8, "use_verifier": False},
        "+ verifier": {"num_chains": 8},
        "stopping at 0.8": {"num_chains": 8, "min_confidence": 0.8},
    }
    for number, (name, options) in enumerate(runs.items()):
        summary = evaluate_model(
            model, answers, tmp_path / str(number), methods=["softcot"], max_new_tokens=6, **options
        )
        figures = summary["methods"]["softcot"]
        assert [parts[name]["accuracy"], parts[name]["tokens"]] == pytest.approx(
            [figures["accuracy"], figures["tokens_per_answer"]]
        )
    assert parts["+ verifier"]["over"] == "+ vote of 8" and parts["+ verifier"]["lead"]["verdict"] == "better"
    assert (tmp_path / "all/breakdown.png").read_bytes().startswith(b"\x89PNG")


def test_the_ablations_leave_out_the_instruction_and_the_frame(pair, tmp_path):
    model, rows = pair(instruction="Add.", tune_frame=True), [{"question": text, "answer": "1"} for text in QUESTIONS]
    model.method.frame.weight.data += 0.01
    evaluate_model(model, rows, tmp_path, methods=["no-instruction", "no-frame"], max_new_tokens=6)
    found = {(s["method"], s["question"]): s["chains"][0]["text"] for s in ResultFolder(tmp_path).samples()}
    for name, own, count in (("no-instruction", pair(), 0), ("no-frame", pair(instruction="Add."), 4)):
        own.projector.load_state_dict(model.projector.state_dict())  # whose gain is smaller beside a frame
        expected = [solution.chains[0].text for solution in own.solve(QUESTIONS, num_thoughts=count, max_new_tokens=6)]
        assert [found[name, question] for question in QUESTIONS] == expected


def test_the_server_returns_the_winning_chain_with_its_confidence(verified):
    model = AutoModel.from_pretrained(verified)
    with running({"plain": model}, batch_size=8) as served:
        for seed, body in enumerate([{}, {"num_chains": 8}, *[{"num_chains": 8, "min_confidence": 0.7}] * 3]):
            (solution,) = model.solve(GUESSED[:1], seed=seed, max_new_tokens=10, **body)
            reply = ask(served, GUESSED[0], seed=seed, extra_body=body)
            (choice,) = reply.choices
            assert choice.message.content == solution.chains[solution.winner].text
            assert reply.usage.completion_tokens == sum(len(chain.token_ids) for chain in solution.chains)
            *_, last = ask(served, GUESSED[0], seed=seed, extra_body=body, stream=True)
            assert [choice.confidence, last.choices[0].confidence] == pytest.approx([solution.confidence] * 2, abs=1e-3)
        refused = {"num_chains": {"num_chains": 9}, "n cannot": {"num_chains": 2, "n": 2}}
        for message, body in (refused | {"needs a verifier": {"min_confidence": 0.5, "model": served.bare}}).items():
            with pytest.raises(openai.BadRequestError, match=message):
                ask(served, extra_body=body)


def test_the_calibration_error_by_hand():
    assert calibration_error([0.95, 1.0, 0.25, 0.21], [1, 0, 1, 0]) == pytest.approx((0.95 + 0.54) / 4)
