"""A run as a list of stages: several recipes, one time limit, a length that can grow, and rewards of any range."""

import json
from functools import partial
from statistics import fmean

import pytest
import torch
from guessing import QUESTIONS
from tqdm.auto import tqdm
from transformers import AutoModel, TrainerCallback

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, recipe_settings, train_projector
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.prompting.template import decode
from softcot_hf.training import run, time_limit
from softcot_hf.training.new_model import refuse_other_run, train_new_model
from softcot_hf.training.scores import mean_scores

ROWS = [{"question": question, "answer": "2", "rationale": "So"} for question in QUESTIONS]


@pytest.fixture
def steps(monkeypatch):
    """A list that gains the rate, the weights and the stage's folder as each step begins."""
    seen = []

    def record(self, args, *_, model, optimizer, **__):
        if type(self).__name__ == "_FollowArguments":
            seen.append({"weights": model.weights_fingerprint(), "folder": args.output_dir})

    def record_rate(self, *_, optimizer, **__):
        if type(self).__name__ == "DefaultFlowCallback":
            seen[-1]["rate"] = optimizer.param_groups[0]["lr"]

    monkeypatch.setattr(TrainerCallback, "on_step_begin", record)
    monkeypatch.setattr(TrainerCallback, "on_pre_optimizer_step", record_rate)
    return seen


@pytest.fixture
def train(fresh, tmp_path):
    def call(recipe, arguments=(), rows=ROWS, model=None, folder="out", **options):
        args = ProjectorTrainingArguments(str(tmp_path / folder), **dict(arguments))
        options = {"max_new_tokens": 6, "validation_rows": 6, "questions_per_round": 4, "keep_worse": True} | options
        return train_projector(model or fresh(instruction=""), rows, args, recipe=recipe, **options)

    return call


def test_the_second_recipe_starts_from_the_best_weights_and_not_the_last(train, steps, tmp_path):
    # The completions teach 2, and the scorer wants the 1 that the first weights give.
    rows = [{"prompt": question, "completion": "2"} for question in QUESTIONS]

    def says_one(completions):
        return [float("1" in text) for text in completions]

    trainer = train(
        ["gold", "grpo"],
        {"max_steps": 3, "learning_rate": 1e-2, "eval_steps": 3},
        rows,
        scorer=says_one,
        num_examples=0,
    )
    assert [own["folder"] for own in steps] == [str(tmp_path / "out/_stage-0")] * 3 + [str(tmp_path / "out")] * 3
    assert steps[3]["weights"] == steps[0]["weights"] != steps[2]["weights"]
    assert trainer.model.config.tune_frame and trainer.model.config.training["recipe"] == "gold, then grpo"


def test_each_recipe_has_its_own_default_length_and_the_arguments_stay(train, steps, monkeypatch):
    monkeypatch.setattr("softcot_hf.training.recipes.grpo.GRPO_ROUNDS", 2)
    trainer = train(["gold", "grpo"], {"eval_strategy": "no"}, verifier=False)
    assert len(steps) == 10 * 5 + 2 and trainer.folder.args.max_steps == -1


def test_every_stage_reads_the_chosen_instruction(train, fresh, monkeypatch):
    monkeypatch.setattr(run.Trial, "best", lambda *_: ("Guess a digit.", []))
    trainer = train(["grpo", "gold"], {"max_steps": 1, "eval_strategy": "no"}, model=fresh())
    for example in (*trainer.train_dataset, *trainer.eval_dataset):
        assert "Guess a digit." in decode(trainer.model.tokenizer, example["input_ids"])


@pytest.mark.parametrize("killed_after", [2, 3])
def test_the_command_runs_several_recipes_and_goes_on_exactly(
    softcot, guess_command, tmp_path, kill_after, killed_after
):
    flags = ["--recipe", "gold", "grpo", "--max-steps=2", "--instruction=", "--questions-per-round=4", "--keep-worse"]
    assert "last of 2 stages by gold, then grpo" in softcot(*guess_command, tmp_path / "whole", *flags)
    begun = kill_after(killed_after)
    with pytest.raises(SystemExit):
        softcot(*guess_command, tmp_path / "killed", *flags)
    softcot(*guess_command, tmp_path / "killed", *flags[3:])
    for name in ("model.safetensors", "checkpoint-2/model.safetensors"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "killed" / name).read_bytes()
    assert len(begun) == 5 and "grpo" not in torch.load(tmp_path / "whole/checkpoint-2/optimizer.pt")["param_groups"][0]


def test_a_recipe_is_named_once(train):
    with pytest.raises(ValueError, match="Name each recipe once"):
        train(["gold", "grpo", "gold"])


def test_a_negative_number_of_validation_rows_is_refused(train):
    with pytest.raises(ValueError, match="validation_rows must be at least 0"):
        train("gold", rows=ROWS[6:], validation_data=ROWS[:6], validation_rows=-1)


@pytest.mark.parametrize("several", ["recipes", "rounds", "curriculum"])
def test_the_stages_share_one_time_limit(train, guesser, steps, monkeypatch, several):
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * sum("rate" in own for own in steps))
    arguments, options = {"max_steps": 99, "eval_strategy": "no"}, {"train_minutes": 1, "rounds": 3, "verifier": False}
    coconut = SoftCoTForCausalLM.from_models(guesser, method="coconut", num_thoughts=2)
    recipe = {"recipes": ["gold", "grpo"], "rounds": "self-distill", "curriculum": "gold"}[several]
    facts = train(recipe, arguments, model=coconut if several == "curriculum" else None, **options).facts
    folders = [own["folder"] for own in steps]
    assert [folders.count(folder) for folder in set(folders)] == [6 // facts["stages"]] * facts["stages"]
    assert facts["seconds"] == 60 and facts["stages"] > 1


def test_a_timed_run_validates_after_each_quarter_and_can_be_given_more_time(train, steps, monkeypatch):
    monkeypatch.setattr(time_limit, "now", lambda: 7.5 * sum("rate" in own for own in steps))
    history = train("gold", {"max_steps": 999}, train_minutes=1).state.log_history
    assert [entry["step"] for entry in history if "held_out_accuracy" in entry] == [0, 2, 4, 6, 8]
    assert train("gold", {"max_steps": 999}, train_minutes=1.5).state.global_step == len(steps) == 12


@pytest.mark.parametrize("recipe", ["gold", "grpo"])
def test_a_timed_run_logs_the_rate_that_the_clock_has_lowered(train, steps, monkeypatch, recipe):
    monkeypatch.setattr(time_limit, "now", lambda: 15.0 * sum("rate" in own for own in steps))
    arguments = {"max_steps": 999, "learning_rate": 4e-5, "warmup_steps": 0, "logging_steps": 1, "eval_strategy": "no"}
    history = train(recipe, arguments, train_minutes=1, verifier=False).state.log_history
    logged = [entry["learning_rate"] for entry in history if "learning_rate" in entry]
    assert logged == [own["rate"] for own in steps] == pytest.approx([4e-5, 3e-5, 2e-5, 1e-5])


def test_an_extended_run_follows_the_longer_schedule_from_its_first_step(train, steps):
    for length in (2, 4):
        train("gold", {"max_steps": length, "learning_rate": 4e-5, "eval_strategy": "no"})
    assert [own["rate"] for own in steps] == pytest.approx([4e-5, 2e-5, 2e-5, 1e-5])
    train("gold", {"max_steps": 5, "learning_rate": 1e-3, "eval_strategy": "no", "resume_from_checkpoint": True})
    assert steps[-1]["rate"] == pytest.approx(1e-3 / 5)


def test_grpo_stops_when_every_chain_is_cut_off_and_saves_no_model(train, model, steps, tmp_path):
    model.generation_config.eos_token_id = None
    with pytest.raises(ValueError, match=r"nothing to learn from: in 3 rounds.* cut off at 2 tokens"):
        train("grpo", model=model, max_new_tokens=2, num_samples=2, keep_worse=False)
    assert len(steps) == 3 and not list(tmp_path.rglob("config.json"))


@pytest.mark.parametrize(("rounds", "minutes"), [(1, None), (3, None), (99, 0.5)])
def test_a_short_run_with_nothing_to_learn_fails_and_starts_afresh_once_mended(
    train, steps, tmp_path, monkeypatch, rounds, minutes
):
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * sum("rate" in own for own in steps))
    arguments, count = {"max_steps": rounds, "eval_strategy": "no"}, min(rounds, 3)

    def call(score):
        def reward(completions):
            return list(map(score, completions))

        return train("grpo", arguments, scorer=reward, keep_worse=False, train_minutes=minutes)

    for score, cause in ((lambda _: 0, "Check the answers"), (lambda _: None, "gave every chain None")):
        with pytest.raises(ValueError, match=rf"nothing to learn from: in {count} round.*{cause}"):
            call(score)
        assert not list(tmp_path.rglob("config.json"))
    assert not call(len).awaits_verdict and len(steps) == 3 * count and (tmp_path / "out/config.json").exists()


def test_a_finished_stage_with_nothing_to_learn_is_kept_only_when_that_is_asked_for(train, steps):
    given = "grpo", {"max_steps": 2, "eval_strategy": "no"}, [row | {"answer": "77"} for row in ROWS]
    assert train(*given).awaits_verdict  # so none of its checkpoints would be pushed
    with pytest.raises(ValueError, match="nothing to learn from: in 2 rounds"):
        train(*given, keep_worse=False)
    assert len(steps) == 2


def test_an_edited_scorer_does_not_pass_for_a_fall_of_the_reward(train, capsys):
    for length, shift in ((2, 0), (3, -100)):

        def reward(completions, shift=shift):
            return [shift + 0.5 * ("2" in text) for text in completions]

        train("grpo", {"max_steps": length, "eval_strategy": "no"}, scorer=reward, verifier=False)
    assert "going back" not in capsys.readouterr().err


@pytest.mark.parametrize("judged", ["abcdefghijkl", ""])
def test_validation_counts_only_the_questions_that_have_a_score(train, capsys, judged):
    def reward(completions, prompts):
        return [1.0 if question[-2] in judged else None for question in prompts]

    facts = train(
        "gold", {"max_steps": 1}, ROWS[3:-3], scorer=reward, validation_rows=None, validation_data=ROWS[:3] + ROWS[-3:]
    ).facts
    assert f"on {3 * bool(judged)} questions" in capsys.readouterr().err
    assert facts["validation"][0].startswith(
        "On 3 held-out questions" if judged else "No held-out question has a score"
    )
    assert ("chosen by this score" in facts["validation"][-1]) == bool(judged)


def test_training_goes_on_when_tqdm_is_switched_off(train, monkeypatch):
    monkeypatch.setattr("transformers.trainer_callback.tqdm", partial(tqdm, disable=True))
    assert "held_out_loss" in train("gold", {"max_steps": 1, "disable_tqdm": False}).facts


def test_with_nothing_to_learn_a_prompt_that_beats_zero_shot_is_kept(train, fresh, tmp_path):
    def only_in_validation(completions):
        return [float(len(completions) == 1 and "2" in text) for text in completions]

    model = fresh(instruction="")
    train(
        "gold", {"max_steps": 11, "learning_rate": 1e-3}, [{"prompt": q, "completion": "2"} for q in QUESTIONS], model
    )
    before, options = model.weights_fingerprint(), {"scorer": only_in_validation, "num_samples": 2}
    train("grpo", {"max_steps": 1}, model=model, folder="next", keep_worse=False, **options)
    assert AutoModel.from_pretrained(tmp_path / "next").weights_fingerprint() == before


@pytest.mark.parametrize("gains", [True, False])
def test_when_grpo_has_nothing_to_learn_an_earlier_stages_gain_is_kept(train, tmp_path, gains):
    def only_in_validation(completions):
        return [float(gains and len(completions) == 1 and "2" in text) for text in completions]

    def call():
        rows = [{"prompt": question, "completion": "2"} for question in QUESTIONS]
        options = {"scorer": only_in_validation, "num_samples": 2, "keep_worse": False}
        return train(["gold", "grpo"], {"max_steps": 11, "learning_rate": 1e-3}, rows, **options)

    if gains:
        assert call().state.global_step == 2
        assert (
            "2" in AutoModel.from_pretrained(tmp_path / "out").solve(QUESTIONS[:1], max_new_tokens=6)[0].chains[0].text
        )
    else:
        with pytest.raises(ValueError, match="nothing to learn from"):
            call()
        assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(("limit", "stored"), [(600, 600), (6, None)])
def test_a_token_limit_above_the_default_is_stored_with_the_model(train, tmp_path, limit, stored):
    train("gold", {"max_steps": 1}, validation_rows=0, max_new_tokens=limit)
    assert AutoModel.from_pretrained(tmp_path / "out").generation_config.max_new_tokens == stored


def test_rewards_of_any_range_and_none_train_and_validate(train, fresh, tmp_path):
    def far_from_two(completions, prompts):
        return [None if "box a" in prompts[0] or "So" in text else -3.0 - 4 * ("2" not in text) for text in completions]

    def by_ids(completion_ids, log_metric=None):
        return [-0.01 * len(ids) for ids in completion_ids]

    model = fresh(instruction="", **recipe_settings("grpo"))
    arguments = {"max_steps": 8, "logging_steps": 1, "learning_rate": 3e-4}
    trainer = train("grpo", arguments, model=model, scorer=[far_from_two, by_ids], questions_per_round=18)
    scores = [entry["score"] for entry in trainer.state.log_history if "score" in entry]
    assert scores[0] < fmean(scores[-3:]) < 0 and trainer.facts["scorer"] == "far_from_two + by_ids"
    assert "%" not in trainer.facts["validation"][0]


def test_the_choice_of_weights_never_favours_a_wrong_or_an_unfinished_reply(tmp_path):
    def answers(name, *results):
        (folder := ResultFolder(tmp_path / name)).path.mkdir()
        folder.claim({"methods": ["softcot"], "seeds": [0], "questions": len(results), "scorer": "own"}, {})
        for number, (answer, score, tokens) in enumerate(results):
            sample = {"method": "softcot", "seed": 0, "id": str(number), "gold": None, "answer": answer, "score": score}
            folder.append(sample | {"correct": (score or 0) >= 1, "chains": [{"tokens": tokens}]})
        return list(folder.samples())

    right, near = answers("right", ("a", 1.0, 10), ("a", None, 1)), answers("near", ("b", 0.9, 1), ("b", 0.9, 1))
    assert mean_scores([right, near], token_cost=0.06) == pytest.approx([1 - 0.1 * 0.6, 0.9])
    wrong, unfinished = answers("wrong", ("b", -2.0, 9)), answers("unfinished", (None, 0.0, 10))
    assert mean_scores([wrong, unfinished], token_cost=0.06) == [-2, -2]


def test_a_folders_run_is_told_from_another_without_the_models(guesser, answers, tmp_path):
    values = {"method": "lora", "backbone": str(guesser), "data": str(answers), "output_dir": str(tmp_path / "out")}
    values |= {"recipe": "gold", "max_steps": 1, "eval_strategy": "no", "lora_rank": 2, "seed": None}
    refuse_other_run(values)
    assert train_new_model(values).args.learning_rate == 3e-4
    refuse_other_run(values | {"backbone": "absent", "logging_steps": 7})
    for name, value in {"max_steps": None, "lora_rank": 4, "learning_rate": 0.1, "recipe": ["gold", "grpo"]}.items():
        with pytest.raises(ValueError, match=f"{name} was"):
            refuse_other_run(values | {name: value})
    answers.write_text(json.dumps({"question": "Why?", "answer": 1}))
    with pytest.raises(ValueError, match="The rows have changed"):
        refuse_other_run(values)
