"""What a run does when it is given only rows: its worked example, its token limit, its stages and its verdict."""

import json
import re
import shlex
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from guessing import QUESTIONS
from PIL import Image
from transformers import AutoModel, DataCollatorForSeq2Seq, TrainerCallback

from softcot_hf import DataSource, ProjectorTrainingArguments, SoftCoTForCausalLM, modeling_softcot, train_projector
from softcot_hf.data.generated import demo_rows
from softcot_hf.data.splits import hold_out_rows
from softcot_hf.engine.solver import Solver
from softcot_hf.engine.voting import Chain, Solution
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.prompting.template import decode
from softcot_hf.training import first_prompt, policy_trainer, progress, time_limit
from softcot_hf.training.first_prompt import choose_prompt
from softcot_hf.training.groups import sample_groups
from softcot_hf.training.policy_update import Policy
from softcot_hf.training.recipes import choose_recipes

SOLVED = [{"question": question, "answer": "2", "rationale": "So"} for question in QUESTIONS]
BARE = [{"question": question, "answer": "2"} for question in QUESTIONS]


@pytest.fixture
def train(guesser, tmp_path):
    def call(rows=SOLVED, arguments=(), model=None, folder="out", **options):
        args = ProjectorTrainingArguments(str(tmp_path / folder), **{"max_steps": 1} | dict(arguments))
        options = {"max_new_tokens": 6, "validation_rows": 6, "questions_per_round": 4, "keep_worse": True} | options
        model = model or SoftCoTForCausalLM.from_models(guesser, instruction="")
        return train_projector(model, rows, args, verifier=False, **options)

    return call


@pytest.fixture
def replies(monkeypatch):
    """Make greedy replies a function of the solver and the prompt's text. It may also say that one was cut off."""

    def arrange(reply):
        def run(solver, jobs, scorers):
            for index, (job, scorer) in enumerate(zip(jobs, scorers, strict=True)):
                text = reply(solver, decode(solver.model.tokenizer, job.ids))
                text, is_cut = text if isinstance(text, tuple) else (text, False)
                yield index, Solution(None, [Chain(text, [1] * len(text.split()), scorer.extract(text), is_cut)])

        monkeypatch.setattr(Solver, "run", run)

    return arrange


@pytest.fixture
def seen(monkeypatch):
    """A list that gains each step's stage, examples and weights as it ends."""
    steps = []

    def record(self, args, *_, model, **__):
        if type(self).__name__ == "DefaultFlowCallback":
            steps.append(("_stage-0" not in args.output_dir, model.config.examples, model.weights_fingerprint()))

    monkeypatch.setattr(TrainerCallback, "on_optimizer_step", record)
    return steps


def is_trained(solver, prompt):
    return "<|softcot_thought|>" in prompt and bool(solver.model.method.frame.weight.any())


@pytest.mark.parametrize(
    ("solved", "kind", "method", "recipes"),
    [
        (100, "number", "lora", ["gold", "grpo"]),
        (16, "choice", "softcot", ["gold", "grpo"]),
        (15, "number", "softcot", ["grpo"]),
        (100, "label", "prompt-tuning", ["gold"]),
        (100, "number", "softcot++", ["self-distill"]),
    ],
)
def test_rows_with_solutions_are_imitated_first(solved, kind, method, recipes):
    rows = [{"answer": "1", "kind": kind, "rationale": "So" if number < solved else None} for number in range(100)]
    assert choose_recipes(rows, method)[0] == recipes


@pytest.mark.parametrize(("count", "held"), [(24, 2), (50, 10), (110, 30), (400, 40), (480, 48)])
def test_thirty_rows_are_held_out_where_the_data_allows(count, held):
    rows = demo_rows("train")[:count]
    assert len(hold_out_rows(rows, least=30)[1]) == held
    assert set(hold_out_rows(rows)[1]) <= set(hold_out_rows(rows, least=30)[1])


@pytest.mark.parametrize("method", [None, "lora"])
@pytest.mark.parametrize("count", [None, 2])
def test_the_examples_are_neither_trained_nor_validated_on(train, guesser, tmp_path, method, count):
    system = {"role": "system", "content": "Count."}
    rows = [row | {"earlier_turns": [system]} for row in SOLVED[:-4] + BARE[-4:]]
    model = SoftCoTForCausalLM.from_models(guesser, method=method, instruction="")
    trainer = train(rows, {"eval_strategy": "no"}, model, num_examples=count, recipe=["gold"] if count else None)
    stored = AutoModel.from_pretrained(tmp_path / "out").config
    shown = [turns[0]["content"] for turns in stored.examples]
    assert len(shown) == (count or 1) and set(shown) < set(QUESTIONS[:-4]) and stored.system_prompt == "Count."
    assert (stored.method, stored.tune_frame) == (method or "prompt-tuning", not method)
    if count:
        texts = [decode(model.tokenizer, own["input_ids"]) for own in (*trainer.train_dataset, *trainer.eval_dataset)]
        assert len(texts) == 24 - count and all(text.count(question) == 1 for text in texts for question in shown)
    else:
        assert sorted({*shown, *(row["question"] for row in trainer.rows)}) == sorted(
            QUESTIONS[i] for i in hold_out_rows(rows, 6)[0]
        )


def test_gold_by_name_stays_the_papers_recipe_and_examples_can_be_refused(train, fresh):
    config = train(model=fresh(), recipe="gold").model.config
    assert (config.examples, config.tune_frame, config.projector_init) == (None, False, "scaled")
    config = train(folder="none", num_examples=0).model.config
    assert config.examples is None and config.tune_frame
    with pytest.raises(ValueError, match="or was given its own"):
        train(model=fresh(examples=SOLVED[:1]), folder="both", num_examples=1)


def test_the_example_is_the_one_that_makes_the_other_solutions_likeliest(tiny):
    model, rows = SoftCoTForCausalLM.from_models(tiny("llama"), instruction=""), demo_rows("train")[:7]
    rows = [row | {"id": str(number), "kind": "number"} for number, row in enumerate(rows)]
    reply = lambda row: f"{row['rationale']}\nThe answer is {row['answer']}."  # noqa: E731
    candidates = sorted(rows, key=lambda row: len(row["question"] + reply(row)))[2:5]

    def loss(example, row):
        turns = [example["question"], reply(example), row["question"]]
        chat = [
            {"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), turns, strict=True)
        ]
        ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, num_thoughts=0)["input_ids"]
        said = model.tokenizer.encode(reply(row), add_special_tokens=False)
        scores = model.backbone(torch.tensor([ids + said])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        return -scores[range(len(said)), said].sum().item()

    best = min(candidates, key=lambda example: sum(loss(example, row) for row in rows if row not in candidates))
    assert choose_prompt(model, rows, ["gold", "grpo"])["examples"] == [best]


@pytest.mark.parametrize("helps", [True, False])
def test_with_answers_alone_the_backbone_writes_its_own_example_which_stays_if_it_helps(train, replies, helps):
    def reply(_, prompt):
        has_example = "One and one." in prompt
        return "One and one.\nIt is 2." if "box c" in prompt.rpartition("How")[2] or (has_example and helps) else "7"

    replies(reply)
    examples = train(BARE, {"max_steps": 3}, validation_rows=0, questions_per_round=24).model.config.examples
    turns = [{"role": "user", "content": QUESTIONS[2]}, {"role": "assistant", "content": "One and one.\nIt is 2."}]
    assert examples == ([turns] if helps else None)


@pytest.mark.parametrize(("needed", "loops", "stored"), [(100, False, None), (1500, False, 2048), (9000, True, None)])
def test_the_token_limit_grows_until_replies_end_unless_they_loop(train, replies, tiny, needed, loops, stored):
    words = "and so on " * 200 if loops else " ".join(map(str, range(1000, 9000, 37)))
    replies(lambda solver, _: (words, True) if solver.max_new_tokens < needed else "It is 2.")
    model = SoftCoTForCausalLM.from_models(tiny("llama", max_position_embeddings=40000), instruction="")
    model.generation_config.eos_token_id = list(range(200))  # so that sampled chains are short
    trainer = train(BARE, model=model, max_new_tokens=None, num_examples=0, num_samples=2)
    assert AutoModel.from_pretrained(trainer.args.output_dir).generation_config.max_new_tokens == stored


def test_the_token_limit_has_room_for_the_solutions(train, replies, tiny):
    model = SoftCoTForCausalLM.from_models(tiny("llama", max_position_embeddings=4000))
    rows = [row | {"rationale": "1 + " * 300} for row in SOLVED[:2]]
    replies(lambda *_: "It is 2.")
    chosen = choose_prompt(model, DataSource(rows).rows("train"), ["gold"], num_examples=0)["max_new_tokens"]
    trainer = train(rows, model=model, recipe="gold", max_new_tokens=None, validation_rows=0)
    needed = sum(own != -100 for own in trainer.train_dataset[0]["labels"])
    assert min(model.generation_config.max_new_tokens, chosen) > needed > 512


@pytest.mark.parametrize("helps", [True, False])
def test_imitation_without_a_gain_ends_half_way_and_grpo_starts_without_it(
    train, guesser, replies, seen, monkeypatch, kill_after, helps
):
    monkeypatch.setattr("softcot_hf.training.recipes.grpo.GRPO_ROUNDS", 2)
    monkeypatch.setattr("softcot_hf.training.recipes.gold._MOST_STEPS", 8)
    replies(lambda *given: "2" if is_trained(*given) == helps else "7")
    call = partial(train, arguments={"max_steps": -1, "learning_rate": 1e-7})
    whole = call().model
    assert [(stage, bool(examples)) for stage, examples, _ in seen] == [(0, True)] * (4 + 4 * helps) + [(1, helps)] * 2
    kill_after(len(seen) - 1 if helps else 4)
    with pytest.raises(KeyboardInterrupt):
        call(folder="killed")
    resumed = call(folder="killed").model
    earlier = f"gold for {4 + 4 * helps} steps of 4 rows at a learning rate of 1e-07"
    assert [own.config.training["before_the_last_stage"] for own in (whole, resumed)] == [earlier] * 2
    assert (resumed.config.examples, resumed.weights_fingerprint()) == (
        whole.config.examples,
        whole.weights_fingerprint(),
    )


@pytest.mark.parametrize(("recipe", "needed", "noisy_steps"), [(None, 7, [3, 4, 7, 8]), (None, 9, []), ("gold", 7, [])])
def test_imitation_before_grpo_adds_noise_while_validation_is_perfect_and_resumes_alike(
    train, replies, seen, guesser, monkeypatch, kill_after, recipe, needed, noisy_steps
):
    monkeypatch.setattr("softcot_hf.training.stages._STEPS_FOR_NOISE", needed)
    noisy, add = [], modeling_softcot.with_question_noise
    monkeypatch.setattr(
        modeling_softcot, "with_question_noise", lambda *given: noisy.append(len(seen) + 1) or add(*given)
    )

    def reply(solver, prompt):
        is_mistaken = len(seen) == 4 and any(question in prompt for question in QUESTIONS[::2])
        return "2" if is_trained(solver, prompt) and not is_mistaken else "7"

    def run(folder):
        model = SoftCoTForCausalLM.from_models(guesser, instruction="", tune_frame=True)
        return train(arguments={"max_steps": 8, "save_steps": 1}, model=model, folder=folder, recipe=recipe).model

    replies(reply)
    assert run("whole").method.question_noise is None and noisy == noisy_steps
    whole = seen[:8]
    seen.clear()
    kill_after(3)
    with pytest.raises(KeyboardInterrupt):
        run("killed")
    run("killed")
    assert seen[:8] == whole


def test_a_run_that_ends_with_wrong_answers_advises_more_time(train, replies, seen, monkeypatch, capsys):
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * len(seen))
    replies(lambda *given: "2" if is_trained(*given) else "7")
    held = [{"question": f"How many in bag {number}?", "answer": "2" if number else "3"} for number in range(8)]
    train(arguments={"max_steps": -1}, train_minutes=1, validation_data=held, validation_rows=None)
    assert "left out grpo, for lack of time. A greater --train-minutes goes on" in capsys.readouterr().out


def test_imitation_that_needs_all_the_time_gets_it_and_more_time_goes_on(train, replies, seen, monkeypatch, capsys):
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * len(seen))
    replies(lambda *given: "2" if is_trained(*given) else "7")
    for minutes, steps in ((1, 6), (1, 6), (1.5, 9)):
        trainer = train(arguments={"max_steps": -1}, train_minutes=minutes)
        assert [stage for stage, *_ in seen] == [0] * steps
        assert AutoModel.from_pretrained(trainer.args.output_dir).weights_fingerprint() == seen[-1][2]
        assert "left out grpo, for lack of time. Every held-out answer is already right" in capsys.readouterr().out
        assert "gold, then grpo. The run left out grpo" in Path(trainer.args.output_dir, "README.md").read_text()


@pytest.mark.parametrize(("seconds", "validated"), [(0.1, 50), (1.5, 30), (5, 12)])
def test_the_time_limit_holds_with_the_choice_and_every_validation_in_it(
    train, replies, seen, monkeypatch, seconds, validated
):
    answered = []
    monkeypatch.setattr(time_limit, "now", lambda: 20.0 * len(seen) + seconds * len(answered))
    replies(lambda *given: answered.append(len(seen)) or ("2" if is_trained(*given) else "7"))
    choice, best = [], first_prompt.Trial.best
    monkeypatch.setattr(first_prompt.Trial, "best", lambda *given: (best(*given), choice.append(time_limit.now()))[0])
    rows = [{"question": f"How many in box {number}?", "answer": "2", "rationale": "So"} for number in range(150)]
    model = train(rows[:4], {"eval_strategy": "no"}, folder="first", validation_rows=0, recipe="gold").model
    seen.clear(), answered.clear(), choice.clear()
    model = SoftCoTForCausalLM.from_models(model.backbone)
    facts = train(rows, {"max_steps": -1}, model, train_minutes=10, validation_rows=50).facts
    assert choice[0] <= 120 and 540 <= time_limit.now() <= 660 and facts["held_out_rows"] == validated
    assert any(0 < step < len(seen) for step in answered)


def test_the_verdict_is_against_the_best_untrained_prompt(train, replies, tmp_path, capsys):
    def reply(solver, prompt):
        return "2" if prompt.count("The answer is") == 4 or is_trained(solver, prompt) else "It is 7"

    replies(reply)
    lines = train(validation_rows=8).model.config.training["validation"]
    assert "few-shot: 100.0% right in 1 tokens an answer; untuned: 0.0% right in 3 tokens" in lines[0]
    assert "shows no detectable difference from few-shot, the best untrained prompt" in lines[1]
    assert "is better than zero-shot" in lines[2]
    assert re.search(r"\nzero-shot +0\.0 +3 +\+100\.0 .*\nfew-shot +100\.0 +1 +0\.0 ", capsys.readouterr().out)
    assert Image.open(tmp_path / "out/_validation/training.png").size > (0, 0)


def test_untuned_has_the_example_as_plain_text_with_no_slots_as_in_an_evaluation(train, replies):
    def reply(solver, prompt):
        return "2" if prompt.count("The answer is") == 1 and "<|softcot_thought|>" not in prompt else "It is 7"

    replies(reply)
    arguments = {"validation_rows": 8, "num_examples": 1, "recipe": "gold", "keep_worse": True}
    lines = train(**arguments).model.config.training["validation"]
    assert "untuned: 100.0% right" in lines[0] and "is worse than untuned, the best untrained prompt" in lines[1]


def test_the_printed_eval_command_runs_and_few_shot_does_not_lose_the_solutions(
    guesser, softcot, refused, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"How many in box {number}?,2,So,ok\n" for number in range(12))
    (tmp_path / "my rows.csv").write_text(f"Asked for,Metres,How we got it,Note\n{rows}")
    (tmp_path / "test.csv").write_text("Asked for,Metres,Note\nHow many in the bag?,2,ok\n")
    command = ["train", "--backbone", guesser, "--data", "my rows.csv", "--output-dir", "out"]
    assert re.search("--question-column.*--answer-column", refused(*command))
    columns = ["--question-column", "Asked for", "--answer-column", "Metres", "--ignore-columns", "Note"]
    command += [*columns, "--rationale-column", "How we got it", "--max-steps", 1, "--max-new-tokens", 2]
    printed = softcot(*command, "--validation-rows", 0, "--keep-worse")
    assert json.loads((tmp_path / "out/config.json").read_text())["training"]["seed"] == 42

    _, *advised = shlex.split(re.search("softcot eval .*", printed)[0].replace("TEST_DATA", "test.csv"))
    assert "few-shot" in softcot(*advised, "--max-new-tokens", 2)
    without = [flag for flag in advised if "rationale" not in flag]
    assert "few-shot's rows have none" in refused(*without, "--output-dir", "other")


@pytest.mark.parametrize("harms", [True, False])
def test_the_mean_thoughts_are_stored_and_replace_an_assistant_that_does_harm(
    train, fresh, tmp_path, monkeypatch, harms
):
    def run(solver, jobs, scorers):
        """The replies are right if all the questions have the same thoughts, or with `harms` off if they do not."""
        slots = [job.requests[0].embeds()[torch.tensor(job.ids) == solver.model.slot_id] for job in jobs]
        are_same = all(torch.allclose(own, slots[0], atol=1e-6) for own in slots)
        text = "2" if slots and len(slots[0]) and are_same == harms else "7"
        return ((index, Solution(None, [Chain(text, [1], text, False)])) for index in range(len(jobs)))

    monkeypatch.setattr(Solver, "run", run)
    model = fresh(instruction="", tune_frame=True, projector_init="fitted")
    model.projector.weight.data.normal_(0, 0.01)
    train(model=model, recipe="gold")
    stored, folder = AutoModel.from_pretrained(tmp_path / "out"), next(tmp_path.glob("out/_validation/mean-*"))
    thoughts = [stored.prompt_for(sample["question"]).thoughts()[0] for sample in ResultFolder(folder).samples()]
    assert torch.allclose(stored.mean_thoughts, torch.stack(thoughts).mean(0), atol=1e-5)
    assert (
        torch.equal(thoughts[0], thoughts[1]) == harms
        and "softcot: 100.0% right" in stored.config.training["validation"][0]
    )
    assert stored.config.training["against_mean"]["difference"] == (not harms)
    stored.method.frame.weight.data += 1
    assert stored.mean_thoughts is None


@pytest.mark.parametrize(("useful", "stops"), [(2, True), (5, False)])
def test_grpo_stops_if_hardly_any_group_has_a_reward(train, monkeypatch, tmp_path, useful, stops):
    sampled = []

    def sample(*args):
        for group in (groups := sample_groups(*args)):
            sampled.append(group)
            group.scores, group.correct = [float(len(sampled) <= useful), 0.0], [False, False]
        return groups

    monkeypatch.setattr(policy_trainer, "sample_groups", sample)
    options = {"num_samples": 2, "questions_per_round": 24, "validation_rows": 0, "keep_worse": False}
    if stops:
        with pytest.raises(ValueError, match=r"in 3 rounds, the chains of nearly every question.*write_solutions\.py"):
            train(BARE, {"max_steps": 4}, num_examples=0, **options)
    else:
        train(BARE, {"max_steps": 4}, num_examples=0, **options)
    assert len(sampled) == 24 * (4 - stops) and (tmp_path / "out/config.json").exists() != stops


def test_the_bar_moves_within_a_round(train, monkeypatch):
    places, move = [], progress.StepBar.move_to
    monkeypatch.setattr(
        progress.StepBar, "move_to", lambda bar, step: (move(bar, step), places.append(bar.training_bar.n))
    )
    train(BARE, {"max_steps": 2, "disable_tqdm": False}, num_examples=0, validation_rows=0)
    assert (
        places == sorted(places) and places[-1] == pytest.approx(2) and len({own for own in places if 0 < own < 1}) >= 4
    )


def test_the_clocks_bar_moves_by_itself_and_says_how_much_time_is_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0)
    readings = []
    with progress.ClockBar(300, lambda: readings.append(1) or 75).shown():
        while len(readings) < 5:
            time.sleep(0.01)
    assert re.search(r"25%\|.*\| 03:45 left, Starting", capsys.readouterr().err)


@pytest.mark.parametrize("method", ["prompt-tuning", "lora"])
def test_a_spike_sends_the_run_back_at_half_the_rate(
    train, guesser, seen, monkeypatch, kill_after, tmp_path, capsys, method
):
    """The loss is 1, and 5 in steps 9 to 12. SGD on the weights' sum then moves each by the rate."""

    def compute_loss(trainer, model, *_, **__):
        total = sum(weight.sum() for weight in model.parameters() if weight.requires_grad)
        return total - total.detach() + (5 if 8 <= trainer.state.global_step < 12 else 1)

    def call(folder):
        torch.manual_seed(0)
        model = SoftCoTForCausalLM.from_models(guesser, method=method, examples=SOLVED[:1])
        arguments = {"max_steps": 14, "optim": "sgd", "learning_rate": 1e-6, "lr_scheduler_type": "constant"}
        train(
            SOLVED, arguments | {"max_grad_norm": 0, "save_steps": 1}, model, folder, recipe="gold", validation_rows=0
        )
        return next(own for name, own in model.state_dict().items() if "lora_B" in name or name == "frame.weight")

    monkeypatch.setattr("softcot_hf.training.trainer.ProjectorTrainer.compute_loss", compute_loss)
    whole = call("whole")
    assert torch.allclose(whole, torch.tensor(-(4 + 2 / 2) * 1e-6), atol=1e-9)
    assert "from 1 to 5: going back to the weights of step 4" in capsys.readouterr().err
    kill_after(10)
    with pytest.raises(KeyboardInterrupt):
        call("killed")
    assert torch.equal(call("killed"), whole)
    assert json.loads((tmp_path / "killed/config.json").read_text())["training"]["steps"] == 14


def test_hard_rows_are_no_spike_while_the_loss_is_below_the_first(train, guesser, monkeypatch):
    losses = [0.06, 0.05, 0.04, 0.03, *[0.008] * 4, *[0.05] * 4]

    def compute_loss(trainer, model, *_, **__):
        total = model.method.frame.weight.sum()
        return total - total.detach() + losses[trainer.state.global_step]

    monkeypatch.setattr("softcot_hf.training.trainer.ProjectorTrainer.compute_loss", compute_loss)
    model = SoftCoTForCausalLM.from_models(guesser, examples=SOLVED[:1])
    arguments = {"max_steps": 12, "optim": "sgd", "learning_rate": 1e-6, "lr_scheduler_type": "constant"}
    train(SOLVED, arguments | {"max_grad_norm": 0}, model, recipe="gold", validation_rows=0)
    assert torch.allclose(model.method.frame.weight, torch.tensor(-12e-6), atol=1e-9)


def test_a_frame_with_examples_takes_muons_step_and_the_thoughts_take_adamws(train, guesser):
    model, before = (SoftCoTForCausalLM.from_models(guesser, examples=SOLVED[:1]) for _ in range(2))
    trainer = train(SOLVED[:3], model=model, recipe="gold", validation_rows=0)
    before(**DataCollatorForSeq2Seq(model.tokenizer)(trainer.train_dataset)).loss.backward()
    frame = before.method.frame.weight
    muon = torch.optim.Muon([frame], 1.0, weight_decay=0, momentum=0.9)
    muon.step()
    expected = 0.5 * 5e-5 * frame / frame.square().mean().sqrt()
    assert (model.method.frame.weight - expected).norm() < 0.1 * expected.norm()  # torch's rounds to bf16
    thoughts = before.method.prompt.weight
    assert torch.allclose(model.method.prompt.weight, thoughts - 5e-5 * thoughts.grad.sign(), atol=1e-6)


@pytest.mark.parametrize("minutes", [None, 1])
def test_a_default_run_goes_on_from_its_weights_with_more_rows(train, replies, seen, monkeypatch, minutes):
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * len(seen))
    replies(lambda *given: "2" if is_trained(*given) else "7")
    steps = -1 if minutes else 1
    examples = train(SOLVED[:20], {"max_steps": steps}, train_minutes=minutes).model.config.examples
    seen.clear()
    arguments = {"max_steps": -1 if minutes else 2, "resume_from_checkpoint": True}
    trainer = train(SOLVED, arguments, train_minutes=minutes and 1.5)
    assert [stage for stage, *_ in seen] == ([0] * 3 if minutes else [1]) and trainer.model.config.examples == examples


@pytest.mark.slow
def test_two_processes_choose_one_prompt_and_train_both_recipes(two_processes, guesser, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SOLVED))
    flags = ["--data=rows.jsonl", "--max-steps=5", "--max-new-tokens=6", "--questions-per-round=4", "--keep-worse"]
    printed = two_processes("-m", "softcot_hf", "train", "--backbone", guesser, *flags, "--output-dir=out")
    assert printed.count("as a worked example") == printed.count("in the last of 2 stages by gold, then grpo") == 1


def test_longer_solutions_that_are_more_often_right_are_kept(train, replies):
    replies(lambda *given: "So " * 5 + "2" if is_trained(*given) else "7" if "box a" in given[1][-90:] else "2")
    model = train(SOLVED[6:], validation_data=SOLVED[:6], validation_rows=None).model
    assert model.config.examples and "prompt-tuning: 100.0% right" in model.config.training["validation"][0]


@pytest.mark.parametrize("killed", [False, True])
def test_a_small_gain_that_was_dropped_comes_back_if_grpo_does_no_better(train, replies, seen, kill_after, killed):
    def reply(solver, prompt):
        letters = "abc" if is_trained(solver, prompt) and solver.model.config.examples else "de"
        return "2" if re.findall(r"box (\w)", prompt)[-1] in letters else "7"

    replies(reply)
    call = partial(train, SOLVED[6:], {"max_steps": 2}, validation_data=SOLVED[:6], validation_rows=None)
    if killed:
        kill_after(3)
        with pytest.raises(KeyboardInterrupt):
            call()
    stored = AutoModel.from_pretrained(call().args.output_dir)
    assert [bool(examples) for _, examples, _ in seen] == [True, True, False, False]
    assert (stored.config.examples, stored.weights_fingerprint()) == seen[1][1:]


def test_a_time_limit_validates_on_a_sample_of_sorted_rows(train, replies, monkeypatch):
    answered = []
    monkeypatch.setattr(time_limit, "now", lambda: 5.0 * len(answered))
    replies(lambda *_: answered.append(1) or "1")
    held = [{"question": f"How many in bag {number}?", "answer": str(1 + number // 30)} for number in range(90)]
    facts = train(recipe="gold", validation_data=held, validation_rows=None, train_minutes=10).facts
    assert facts["held_out_rows"] == 12 and "100.0%" not in facts["validation"][0]


def test_an_example_keeps_a_system_turn_that_is_its_own(train):
    rows = [
        {
            "question": "How many?",
            "answer": str(n),
            "rationale": "So",
            "earlier_turns": [{"role": "system", "content": f"Box holds {n}."}],
        }
        for n in range(10)
    ]
    trainer = train(rows, recipe="gold", num_examples=1, validation_rows=0)
    (question, reply), config = trainer.model.config.examples[0], trainer.model.config
    assert question["content"] == f"Box holds {reply['content'][-2]}.\n\nHow many?" and config.system_prompt is None
    assert len(trainer.train_dataset) == 9


def test_after_grpo_had_nothing_to_learn_the_folder_takes_the_next_command(train, replies):
    replies(lambda *_: "7")
    rows, arguments = [row | {"answer": "77"} for row in SOLVED], {"max_steps": 5, "save_steps": 2}
    with pytest.raises(ValueError, match="nothing to learn"):
        train(rows[:20], arguments, keep_worse=False)
    assert train(rows[:20], arguments, max_new_tokens=7).facts["rows"] < train(rows, arguments).facts["rows"]


def test_grpo_takes_its_own_step_whatever_gain_was_stored(fresh):
    model = fresh(tune_frame=True, projector_init="fitted")
    policy, size = Policy(model, [], 1, 1), model.method.frozen.embedding_size()
    model.load_state_dict(model.state_dict() | {"frame.gain": 60 * size, "projector.gain": 5000 * size})
    assert policy._at_their_rates([1, 1, 1]) == pytest.approx([1, 0.012, 0.012])


def test_a_system_turn_that_the_rows_share_is_stored_without_an_example_too_and_is_private(train, monkeypatch):
    rows = [row | {"earlier_turns": [{"role": "system", "content": "Count."}]} for row in SOLVED]
    for _ in range(2):  # the second call finds the finished run
        stored = AutoModel.from_pretrained(train(rows, num_examples=0).args.output_dir)
        assert "Count." in decode(stored.tokenizer, stored.layout.frame_ids) and not stored.config.examples
    monkeypatch.setattr("softcot_hf.checkpoints.hub.HfApi", lambda token: api)
    api = Mock(**{"list_repo_files.return_value": [], "model_info.return_value.private": False})
    with pytest.raises(ValueError, match=r"is public\. This model stores the system prompt of its training rows"):
        stored.push_to_hub("user/open")
    assert train(rows, folder="gold", recipe="gold").model.config.system_prompt is None


def test_a_column_of_worked_solutions_is_read_whatever_it_holds():
    rows = [{"Question": f"{n} and 2?", "Worked solution": f"{n} + 2 = {n + 2}.", "Answer": n + 2} for n in range(5)]
    assert DataSource(rows).rows("train")[1]["rationale"] == "1 + 2 = 3."


def test_before_a_short_run_the_assistant_reads_only_a_sample_of_many_rows(train, fresh, read):
    rows = [{"question": f"How many in box {number}?", "answer": "2", "rationale": "So"} for number in range(600)]
    train(rows, model=fresh(instruction=""), num_examples=1)
    assert 256 <= sum(read) < 400


def test_the_choice_keeps_to_its_time_where_answers_after_an_example_are_slower(guesser, replies, monkeypatch):
    seconds = []
    monkeypatch.setattr(time_limit, "now", lambda: sum(seconds))
    replies(lambda _, prompt: seconds.append(1 if "So it is" in prompt else 0.5) or "So it is\n2")
    rows = DataSource([{"question": f"How many in box {number}?", "answer": "2"} for number in range(200)]).rows(
        "train"
    )
    choose_prompt(SoftCoTForCausalLM.from_models(guesser), rows, ["grpo"], train_minutes=10)
    assert 90 < sum(seconds) <= 120
