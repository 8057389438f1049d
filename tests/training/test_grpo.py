"""The recipe grpo: its gradient, its guards, its instruction and its time."""

import json
from statistics import fmean

import plain
import pytest
import torch
from guessing import QUESTIONS
from safetensors.torch import load_file
from transformers import AutoModel

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, train_grpo
from softcot_hf.engine.policy import Replies, policy_log_probs
from softcot_hf.engine.solver import Solver
from softcot_hf.engine.voting import Chain, Solution
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.prompting.texts import REASONING_INSTRUCTIONS
from softcot_hf.scoring.row_scorers import RowScorers
from softcot_hf.training import policy_trainer, recipe_settings, time_limit
from softcot_hf.training.groups import GroupAdvantages, group_solver, sample_groups
from softcot_hf.training.policy_update import Policy

ROWS = [{"id": str(n), "question": text, "answer": "2", "kind": "number"} for n, text in enumerate(QUESTIONS)]
SGD = {"optim": "sgd", "learning_rate": 1e-4, "lr_scheduler_type": "constant"}


@pytest.fixture
def new(fresh):
    return lambda: fresh(instruction="", **recipe_settings("grpo"))


@pytest.fixture
def rounds(monkeypatch):
    """A list that gains each round's groups."""
    seen = []
    monkeypatch.setattr(policy_trainer, "sample_groups", lambda *args: seen.append(sample_groups(*args)) or seen[-1])
    return seen


def train(model, folder, steps, arguments=(), rows=ROWS, **options):
    args = ProjectorTrainingArguments(str(folder), max_steps=steps, logging_steps=1, **dict(arguments))
    return train_grpo(model, rows, args, **{"validation_rows": 0, "max_new_tokens": 6} | options)


def distributions(model, question, chain, temperature=0.7):
    """One chain alone, through the stock backbone."""
    ids = plain.prompt(model, question)
    logits = model.backbone(inputs_embeds=model.prompt_embeds(torch.tensor([ids + chain]))).logits[0]
    return (logits[len(ids) - 1 : -1] / temperature).log_softmax(-1)


def log_probs(model, question, chain):
    return distributions(model, question, chain)[range(len(chain)), chain]


@pytest.mark.parametrize("packed", [True, False])
def test_a_shared_prompt_gives_each_chain_its_own_distributions(pair, monkeypatch, packed):
    monkeypatch.setattr("softcot_hf.engine.policy.can_pack", lambda _: packed)
    model, chains = pair(), [[5, 6, 7], [9], [8, 8]]
    groups = [
        Replies(model.prompt_embeds(plain.prompts(model, [text])["input_ids"])[0], chains) for text in QUESTIONS[:2]
    ]
    expected = torch.cat([distributions(model, text, chain) for text in QUESTIONS[:2] for chain in chains])
    assert torch.allclose(policy_log_probs(model.backbone, groups, 0.7, model.slot_id), expected, atol=1e-3)


def test_samples_follow_the_tempered_policy_whatever_the_models_own_defaults(pair):
    model = pair()
    model.generation_config.update(do_sample=True, min_p=0.5, top_k=2, top_p=0.1, repetition_penalty=2.0)
    for group in sample_groups(model, group_solver(model, 3, 0.7, max_new_tokens=5), RowScorers(), ROWS, [0, 1], 0):
        expected = torch.cat([log_probs(model, QUESTIONS[group.row], chain) for chain in group.tokens])
        assert group.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("engine_gives", ["exact", "other", "none"])
def test_an_update_follows_the_plain_policy_gradient_with_truncated_ratios(new, tmp_path, monkeypatch, engine_gives):
    groups, errors = [], {"exact": [0], "other": [0.5, -0.3, -2], "none": [0]}[engine_gives]

    def sample(*args):
        groups.extend(sample_groups(*args))
        for group in groups:
            off = [value + errors[n % len(errors)] for n, value in enumerate(group.log_probs)]
            group.log_probs = None if engine_gives == "none" else off
        return groups

    monkeypatch.setattr(policy_trainer, "sample_groups", sample)
    model, before = new(), new()
    for own in (model, before):  # it then counts as trained, and so keeps the units that `before` has
        own.method.frame.weight.data += 1e-7
    options = {"num_samples": 3, "length_penalty": 0.3, "updates_per_round": 1, "max_kl": 100}
    train(model, tmp_path, 1, SGD | {"per_device_train_batch_size": 2}, **options)
    objective = 0
    for group in groups:
        rewards = [score * (1 - 0.3 * len(chain) / 6) for score, chain in zip(group.scores, group.tokens, strict=True)]
        pairs = zip(group.tokens, rewards, strict=True)
        terms = [(own, reward) for chain, reward in pairs for own in log_probs(before, QUESTIONS[group.row], chain)]
        for n, (own, reward) in enumerate(terms):
            objective += min(torch.tensor(-errors[n % len(errors)]).exp(), 2) * (reward - fmean(rewards)) * own
    names, weights = zip(*before.method.named_parameters(), strict=True)
    gradients = torch.autograd.grad(objective, weights)
    scaled = [0.1 * own for own in gradients]  # a tenth of imitation's step
    norm = torch.cat([gradient.flatten() for gradient in scaled]).norm()
    for name, weight, gradient in zip(names, weights, scaled, strict=True):
        expected = 2 * SGD["learning_rate"] * gradient / norm
        assert (model.state_dict()[name] - weight - expected).norm() < 0.01 * expected.norm(), name


def divergence_and_entropy(before, after, groups):
    pairs = [[distributions(own, QUESTIONS[g.row], g.tokens[0]) for own in (before, after)] for g in groups]
    old, now = (torch.cat(own) for own in zip(*pairs, strict=True))
    return (old.exp() * (old - now)).sum(1).mean(), -(old.exp() * old).sum(1).mean()


def test_a_rate_that_would_break_the_policy_is_held_to_the_bound(new, tmp_path, rounds):
    divergences = {}
    for max_kl in (0.002, 1000):
        model, before = new(), new()
        rounds.clear()
        train(model, tmp_path / str(max_kl), 1, {"learning_rate": 0.05}, updates_per_round=1, max_kl=max_kl)
        divergences[max_kl], _ = divergence_and_entropy(before, model, rounds[0])
    assert 0 < divergences[0.002] < 0.004 and divergences[1000] > 0.2


def test_an_update_begins_at_twice_the_last_ones_share_and_never_above_the_first(new, tmp_path, monkeypatch):
    begun, kept, step = [], iter([0.1, 1, 1, 1, 1]), Policy.step

    def shortened(policy, optimizer, share, *others):
        begun.append(share)
        return next(kept) * share, *step(policy, optimizer, share, *others)[1:]

    monkeypatch.setattr(Policy, "step", shortened)
    train(new(), tmp_path, 1, updates_per_round=5)
    assert [share / begun[0] for share in begun] == pytest.approx([1, 0.2, 0.4, 0.8, 1])


@pytest.mark.parametrize("sharpness", [1, 300])
def test_the_bound_holds_on_whole_chains_and_is_lower_for_a_confident_policy(new, monkeypatch, sharpness):
    model, before = new(), new()
    sharpened = torch.nn.Parameter(sharpness * model.backbone.lm_head.weight, requires_grad=False)
    for own in (model, before):
        monkeypatch.setattr(own.backbone.lm_head, "weight", sharpened)
    solver = group_solver(model, 2, 0.7, max_new_tokens=70, eos_token_id=model.slot_id)
    groups = sample_groups(model, solver, RowScorers(), ROWS, [0, 1], 0)
    scored, policy = [GroupAdvantages(group, [1, -1]) for group in groups], Policy(model, ROWS, 0.7, 2)
    predictions = policy.predictions(scored)
    policy.set_gradients(scored)
    _, reported, _ = policy.step(torch.optim.Adam(policy.weights, 0.01), 1, 0.01, scored, predictions)
    divergence, entropy = divergence_and_entropy(before, model, groups)
    assert (entropy < 0.1) == (sharpness > 1) and reported == pytest.approx(divergence.item(), rel=0.05)
    assert 0 < reported <= 0.01 * min(1, entropy / 0.2)


def test_a_round_of_too_few_questions_does_not_pass_for_a_fall(new, tmp_path, monkeypatch, capsys):
    counts = iter([12, 12, 2])

    def sample(*args):
        groups = sample_groups(*args)[: (count := next(counts))]
        for number, group in enumerate(groups):
            group.scores = [1.0] * 7 + [0.0] if count > 2 and number % 2 else [0.0] * 8
        return groups

    monkeypatch.setattr(policy_trainer, "sample_groups", sample)
    train(new(), tmp_path, 3, updates_per_round=1, length_penalty=0)
    assert "going back" not in capsys.readouterr().err


def test_when_the_reward_falls_it_goes_back_and_halves_the_rate(new, tmp_path, monkeypatch, capsys):
    weights, shares, step = [], [], Policy.step

    def sample(model, *args):
        weights.append(model.method.frame.weight.detach().clone())
        groups = sample_groups(model, *args)
        for group in groups:
            group.scores = [0.0] * 8 if len(weights) == 3 else [1.0] * 7 + [0.0]
        return groups

    monkeypatch.setattr(policy_trainer, "sample_groups", sample)
    monkeypatch.setattr(Policy, "step", lambda own, *args: shares.append(args[1]) or step(own, *args))
    train(new(), tmp_path, 4, updates_per_round=1, length_penalty=0)
    assert torch.equal(weights[3], weights[1]) and not torch.equal(weights[2], weights[1]) and shares == [2, 2, 1]
    assert "going back to the weights of step 1" in capsys.readouterr().err


def test_a_question_whose_rewards_were_equal_is_skipped_for_a_pass(new, tmp_path, rounds):
    rows = [row | {"answer": "77"} if number % 2 else row for number, row in enumerate(ROWS)]
    train(new(), tmp_path, 3, rows=rows, questions_per_round=12, num_samples=32)
    first_pass, third = [group.row for groups in rounds[:2] for group in groups], [group.row for group in rounds[2]]
    assert sorted(first_pass) == list(range(24)) and sorted(third) == list(range(0, 24, 2))


def test_the_best_instruction_is_tuned_from_and_zero_shot_gets_it(tiny, tmp_path, capsys):
    model, answers = SoftCoTForCausalLM.from_models(tiny("llama"), method="prompt-tuning"), {}
    for instruction in REASONING_INSTRUCTIONS:
        own = SoftCoTForCausalLM.from_models(tiny("llama"), method="prompt-tuning", instruction=instruction)
        answers[instruction] = [s.chains[0].text for s in own.solve(QUESTIONS, num_thoughts=0, max_new_tokens=6)]
    best = dict(zip(QUESTIONS, answers[REASONING_INSTRUCTIONS[2]], strict=True))

    def as_with_the_third(completions, prompts):
        return [float(text == best[question]) for text, question in zip(completions, prompts, strict=True)]

    train(model, tmp_path, 2, scorer=as_with_the_third, validation_rows=4, keep_worse=True)
    assert AutoModel.from_pretrained(tmp_path).config.instruction == REASONING_INSTRUCTIONS[2]
    assert f"{REASONING_INSTRUCTIONS[2]} (chosen)" in "".join(capsys.readouterr())
    assert all(s["score"] == 1 for s in ResultFolder(next(tmp_path.glob("_validation/zero-shot-*"))).samples())


def test_an_interrupted_call_goes_on_with_the_same_model_and_its_chosen_instruction(fresh, tmp_path, kill_after):
    whole, interrupted = fresh(), fresh()
    train(whole, tmp_path / "whole", 3)
    kill_after(2)
    with pytest.raises(KeyboardInterrupt):
        train(interrupted, tmp_path / "interrupted", 3)
    train(interrupted, tmp_path / "interrupted", 3)
    assert whole.config.instruction and interrupted.weights_fingerprint() == whole.weights_fingerprint()


def test_a_comparison_gives_every_method_one_instruction_and_the_same_vote(softcot, guesser, answers, tmp_path):
    (test := tmp_path / "test.jsonl").write_text(answers.read_text().replace("box", "bag"))
    flags = [
        "--methods",
        "prompt-tuning",
        "--num-train-epochs=2",
        "--num-chains=4",
        "--min-confidence=0.6",
        "--limit=6",
    ]
    folder, data = tmp_path / "out", ["--data", answers, "--test-data", test, "--max-new-tokens=6"]
    softcot("compare", "--backbone", guesser, *data, *flags, "--output-dir", folder)
    settings = {path.name: ResultFolder(path).stored_settings() for path in (folder / "results").iterdir()}
    shared = {(own["instruction"], own["num_chains"], own["temperature"]) for own in settings.values()}
    assert len(settings) >= 3 and shared == {(json.loads((folder / "plan.json").read_text())["instruction"], 4, 0.7)}
    assert {name: own["min_confidence"] for name, own in settings.items() if own["verifiers"]} == {"prompt-tuning": 0.6}
    assert json.loads((folder / "request.json").read_text())["num_chains"] == 4


@pytest.mark.parametrize(("length_penalty", "kept"), [(0, 2), (0.6, 1)])
def test_of_weights_that_are_as_accurate_the_briefest_are_kept(new, tmp_path, monkeypatch, length_penalty, kept):
    lengths, run = iter([5, 2, 4, 3, 3, 3]), Solver.run  # steps 0 to 2, the mean thoughts, and two baselines

    def of_set_length(solver, jobs, scorers):
        chain = Chain("2", [1] * next(lengths), "2", False) if jobs else None
        return ((index, Solution("2", [chain])) for index, _ in run(solver, jobs, scorers))

    monkeypatch.setattr(Solver, "run", of_set_length)
    trainer = train(
        new(), tmp_path, 2, {"eval_steps": 1}, validation_rows=4, length_penalty=length_penalty, num_examples=0
    )
    assert f"The weights of step {kept} were chosen" in " ".join(trainer.model.config.training["validation"])


@pytest.mark.parametrize("instruction", ["", "Guess."])
def test_a_given_instruction_stays(softcot, guess_command, tmp_path, instruction):
    softcot(
        *guess_command,
        tmp_path / "out",
        "--max-steps=1",
        f"--instruction={instruction}",
        "--tune-frame=false",
        "--num-examples=0",
    )
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["instruction"], config["tune_frame"]) == (instruction, False)
    assert not (tmp_path / "out/_samples/instructions").exists()


def test_with_a_time_limit_the_rounds_shrink_to_fit_and_fill_it(new, tmp_path, monkeypatch):
    sizes = []
    for module in (time_limit, policy_trainer):
        monkeypatch.setattr(module, "now", lambda: sum(sizes))  # a question takes a second
    monkeypatch.setattr(policy_trainer, "sample_groups", lambda *a: sizes.append(len(a[4])) or sample_groups(*a))
    train(new(), tmp_path, -1, train_minutes=250 / 60, num_samples=2, updates_per_round=1, verifier=False)
    assert sizes[:26] == [8] + [10] * 24 + [2] and sum(sizes) <= 251


@pytest.mark.parametrize("method", ["prompt-tuning", "lora"])
def test_the_other_methods_learn_by_it(softcot, guess_command, tmp_path, method):
    flags = ["--method", method, "--max-steps=12", "--instruction=", "--learning-rate=1e-2", "--logging-steps=1"]
    flags += ["--thought-words="]  # the backbone knows only thoughts that are near a pause
    softcot(*guess_command, tmp_path / "out", *flags)
    logs = json.loads((tmp_path / "out/checkpoint-12/trainer_state.json").read_text())["log_history"]
    scores = [entry["score"] for entry in logs if "score" in entry]
    assert scores[-1] > scores[0] + 0.25


def test_out_of_memory_it_takes_the_same_update_in_parts(new, tmp_path, monkeypatch):
    whole, parted = new(), new()
    train(whole, tmp_path / "whole", 1, SGD)

    def small(model, groups, *args):
        if len(groups[0].chains) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return policy_log_probs(model, groups, *args)

    monkeypatch.setattr("softcot_hf.training.policy_update.policy_log_probs", small)
    with pytest.warns(UserWarning, match="learning from 2 chains at a time"):
        train(parted, tmp_path / "parted", 1, SGD)
    one, two = (load_file(tmp_path / name / "model.safetensors")["frame.weight"] for name in ("whole", "parted"))
    assert (one - two).norm() < 0.01 * one.norm()
