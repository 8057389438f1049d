import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from softcot_hf import ProjectorTrainingArguments, train_gold
from softcot_hf.engine.solver import Solver
from softcot_hf.engine.voting import Chain, Solution
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.evaluation.scale import Scale
from softcot_hf.experiments.budget import Timings
from softcot_hf.experiments.recommendation import choose, questions_needed
from softcot_hf.scoring.row_scorers import RowScorers
from softcot_hf.training import time_limit
from softcot_hf.utils.storage import write_json

METHODS = ["zero-shot", "few-shot", "prompt-tuning", "lora", "softcot"]


def first_right(questions, **counts):
    return {name: {str(i): [float(i < right)] for i in range(questions)} for name, right in counts.items()}


def test_the_choice_is_the_cheapest_that_is_not_detectably_worse():
    scores = first_right(400, bare=200, static=298, tuned=300)
    found = choose(scores, {"bare": 0.1, "static": 1.0, "tuned": 2.0}, Scale())
    assert (found.best, found.chosen, found.candidates, found.doubt) == ("tuned", "static", ["static", "tuned"], None)
    assert found.against_best["bare"]["p_value"] == pytest.approx(3 * stats.binomtest(0, 100).pvalue)
    # A small lead in time goes to the simpler method, and a large one does not.
    assert choose(scores, {"bare": 0.1, "static": 1.2, "tuned": 1.0}, Scale()).chosen == "static"
    assert choose(scores, {"bare": 0.1, "static": 1.3, "tuned": 1.0}, Scale()).chosen == "tuned"


def test_a_method_that_is_worse_than_zero_shot_is_not_chosen_though_the_test_cannot_tell_it_from_the_best():
    scores = first_right(200, **{"zero-shot": 100, "lora": 88})
    scores["softcot"] = {str(i): [float(i >= 98)] for i in range(200)}  # the best, on other questions
    found = choose(scores, {"zero-shot": 1, "lora": 0.1, "softcot": 2}, Scale())
    assert found.best == "softcot" and found.against_best["lora"]["verdict"] == "no detectable difference"
    assert (found.chosen, found.candidates) == ("zero-shot", ["zero-shot", "softcot"])
    said = found.explanation
    assert said[0] == "lora is detectably worse than zero-shot." and ": zero-shot. " in said[-1]


def test_training_is_judged_against_the_best_untrained_prompt():
    scores = first_right(200, **{"zero-shot": 20, "few-shot": 60, "untuned": 100, "prompt-tuning": 88})
    scores["lora"] = {str(i): [float(i >= 98)] for i in range(200)}  # the best, on other questions
    found = choose(scores, dict.fromkeys(scores, 1) | {"prompt-tuning": 0.1}, Scale())
    assert (found.best_prompt, found.chosen, found.candidates) == ("untuned", "untuned", ["untuned", "lora"])
    assert "lora shows no detectable difference from the best untrained prompt, untuned (+1.0" in found.explanation[0]


def test_a_method_that_was_seldom_asked_is_left_out_and_the_others_meet_on_the_same_questions():
    scores = first_right(100, **{"zero-shot": 0, "few-shot": 100, "lora": 60, "softcot": 60})
    scores["zero-shot"], scores["few-shot"] = {}, {key: scores["few-shot"][key] for key in "012"}
    for key in map(str, range(95, 100)):  # which would put it 3 points ahead
        del scores["softcot"][key]
    found = choose(scores, dict.fromkeys(scores, 1), Scale())
    assert (found.best, found.chosen, found.left_out) == ("lora", "lora", ["zero-shot", "few-shot"])
    assert found.against_best.keys() == {"softcot"} and "detectably worse" not in " ".join(found.explanation)
    alone = choose({"zero-shot": {}, "lora": scores["lora"]}, {"lora": 1}, Scale())
    assert alone.explanation[-1] == "Recommendation: lora. No other method could be compared with it."


def test_the_choice_is_the_same_for_rewards_of_another_range():
    shares, seconds = first_right(20, bare=10, tuned=13), {"bare": 1, "tuned": 1}
    rewards = {name: {key: [40 * score - 50] for key, (score,) in own.items()} for name, own in shares.items()}
    plain, found = choose(shares, seconds, Scale()), choose(rewards, seconds, Scale(-50, -10))
    assert (found.chosen, found.doubt["questions"]) == (plain.chosen, plain.doubt["questions"])
    assert "to detect a gap of 6 in mean score" in found.explanation[0]


def test_every_training_keeps_a_model_that_is_worse_than_zero_shot(refused, command, monkeypatch):
    def stop(arguments):
        raise ValueError(f"keep_worse is {arguments['keep_worse']}")

    monkeypatch.setattr("softcot_hf.experiments.cells.train_new_model", stop)
    assert "keep_worse is True" in refused(*command, "--methods=prompt-tuning", "--sample=2")


def test_too_few_questions_are_called_too_few():
    found = choose(first_right(20, bare=10, tuned=13), {"bare": 1, "tuned": 1}, Scale())
    assert (found.chosen, found.doubt["rival"], found.doubt["gap"]) == ("bare", "tuned", 0.15)
    assert 40 < found.doubt["questions"] < 70
    alike = choose(first_right(20, bare=0, tuned=0), {"bare": 1, "tuned": 1}, Scale())
    assert alike.doubt["gap"] == 0.05 and alike.doubt["questions"] > 100


@pytest.mark.parametrize(("won", "lost", "comparisons"), [(20, 10, 1), (15, 10, 10), (6, 0, 10), (35, 10, 3)])
def test_the_questions_that_it_asks_for_detect_the_gap_in_four_runs_of_five_and_far_fewer_do_not(
    won, lost, comparisons
):
    needed = questions_needed([1] * won + [-1] * lost + [0] * (100 - won - lost), (won - lost) / 100, comparisons)

    def power(questions):
        wins, losses, _ = np.random.default_rng(0).multinomial(questions, [won / 100, lost / 100, 0], 4000).T
        return np.mean(2 * comparisons * stats.binom.cdf(losses, wins + losses, 0.5) < 0.05)

    assert power(int(0.7 * needed)) < 0.78 < power(needed)


def test_the_parts_of_the_budget_add_up_to_it():
    timings = Timings(trial=20, loading=5, reading=0.5, learning=1.5, answering={"zero-shot": 1, "few-shot": 1.5})
    assert [timings.questions_in_time(seconds, METHODS) for seconds in (1200, 6)] == [600 // 6, 32]
    plain = timings.share_training(1200, METHODS, 100, 5000, 0, False)
    assert plain["seconds"] == (1200 - 20 - 8 * 5 - 600) / 3 and not plain["overrun"]
    assert plain["rows"] == {"prompt-tuning": 480, "lora": 480, "softcot": 90}  # which it can both read and learn
    assert timings.share_training(1200, METHODS, 100, 5000, 0, True)["rows"]["softcot"] == 180  # in half of its time
    assert (
        replace(timings, learning=2**-10).share_training(1200, METHODS, 100, 10**5, 0, False)["rows"]["lora"] == 10**5
    )
    sampled = timings.share_training(1200, METHODS, 100, 5000, 4, False)
    assert set(sampled["rows"].values()) == {45} and 3 * sampled["seconds"] + 45 * 4 == 540
    assert timings.share_training(60, METHODS, 32, 5000, 0, False)["overrun"] == 20 + 40 + 32 * 6 + 6 - 60


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in a training step, which takes 10 seconds. Gives each step's learning rate."""
    rates = []

    def step(self, *_, optimizer, **__):
        if type(self).__name__ == "DefaultFlowCallback":
            rates.append(optimizer.param_groups[0]["lr"])

    monkeypatch.setattr(TrainerCallback, "on_pre_optimizer_step", step)
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * len(rates))
    return rates


def test_a_time_limit_ends_the_schedule_and_survives_a_kill(pair, data, tmp_path, clock, kill_after):
    def run(folder):
        args = ProjectorTrainingArguments(tmp_path / folder, max_steps=1000, eval_strategy="no", learning_rate=6e-5)
        return train_gold(pair(), data, args, train_minutes=1, max_rows=9, validation_rows=0).model

    whole = run("whole")
    assert clock == pytest.approx([6e-5, 5e-5, 4e-5, 3e-5, 2e-5, 1e-5])
    assert [whole.config.training[name] for name in ("steps", "seconds", "rows")] == [6, 60, 9]
    kill_after(4)
    with pytest.raises(KeyboardInterrupt):
        run("killed")
    for _ in range(2):
        resumed = run("killed")
        assert len(clock) == 12 and resumed.config.training == whole.config.training
        assert resumed.weights_fingerprint() == whole.weights_fingerprint()


def test_the_assistants_pass_counts_towards_the_time_limit(pair, data, tmp_path, clock, read, monkeypatch):
    model = pair(projector_init="fitted")
    read.clear()
    monkeypatch.setattr(time_limit, "now", lambda: 10.0 * len(clock) + 2 * sum(read))
    args = ProjectorTrainingArguments(tmp_path, max_steps=1000, eval_strategy="no")
    train_gold(model, data, args, train_minutes=1, max_rows=15, validation_rows=0)
    assert (sum(read), len(clock), model.config.training["seconds"]) == (15, 3, 60)


@pytest.fixture
def command(tiny, tmp_path):
    for name, numbers in (("train", range(16)), ("test", range(20, 26))):
        lines = (f"Ticket {i} is {('broken', 'missing')[i % 2]},{('bug', 'wish')[i % 2]}\n" for i in numbers)
        (tmp_path / f"{name}.csv").write_text("body,tag\n" + "".join(lines))
    return [
        *("compare", "--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--output-dir", tmp_path / "out"),
        *("--data", tmp_path / "train.csv", "--test-data", tmp_path / "test.csv", "--kind=label"),
        *("--question-column=body", "--answer-column=tag", "--max-new-tokens=4", "--num-train-epochs=1"),
    ]


def test_a_killed_comparison_goes_on_and_treats_every_method_alike(
    softcot, refused, command, tmp_path, kill_after, monkeypatch
):
    command += ["--instruction=Sort it.", "--system-prompt=Be kind.", "--constrain-labels", "--sample=5"]
    out, begun = tmp_path / "out", kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*command)
    plan = (out / "plan.json").read_bytes()
    printed = softcot(*command)
    assert len(begun) == 3 * 2 + 1 and (out / "plan.json").read_bytes() == plan

    figures = json.loads((out / "compare.json").read_text())
    assert [own["method"] for own in figures["methods"]] == [*METHODS[:2], "untuned", *METHODS[2:]]
    shared = ("data", "instruction", "system_prompt", "labels", "constrain_labels", "max_new_tokens", "dtype")
    settings = [ResultFolder(out / "results" / name).header()["settings"] for name in METHODS]
    assert len({repr([own[name] for name in shared]) for own in settings}) == 1
    for own in figures["methods"]:
        samples = list(ResultFolder(out / "results" / own["method"]).samples())
        right = sum(sample["correct"] for sample in samples)
        assert own["interval"] == pytest.approx(stats.binomtest(right, 5).proportion_ci(method="wilson"))
        assert own["seconds_per_answer"] == pytest.approx(np.mean([sample["seconds"] for sample in samples]), abs=1e-4)
        assert re.search(rf"^{own['method']} +{20 * right:.1f} \(", printed, re.MULTILINE)
    # The probes take no example. The others share one, which is neither trained nor validated on.
    trained, configs = (
        figures["methods"][3:],
        [AutoConfig.from_pretrained(out / "models" / name) for name in METHODS[2:]],
    )
    assert configs[0].examples == configs[1].examples and len(configs[0].examples) == 1 and not configs[2].examples
    assert configs[0].tune_frame and "had different" not in printed and "best validated weights" in printed
    assert [own["training"]["learning_rate"] for own in trained] == [5e-5, 3e-4, 5e-5]
    assert all(own["stored_bytes"] == Path(own["model"], "model.safetensors").stat().st_size for own in trained)
    assert all(0 <= own["training_seconds"] < 600 for own in trained)
    assert [own["training"]["rows"] + own["training"]["held_out_rows"] for own in trained] == [15, 15, 16]
    assert "5 questions are too few to tell" in printed and printed.splitlines()[-2].startswith("  softcot serve ")

    monkeypatch.setattr(ResultFolder, "append", None)
    assert softcot(*command) == printed
    assert "minutes was 30, now 5" in refused(*command, "--minutes=5")


@pytest.mark.parametrize("chosen", ["few-shot", "untuned", "prompt-tuning"])
def test_the_request_asks_the_chosen_method_as_it_was_tested(softcot, command, tiny, tmp_path, monkeypatch, chosen):
    path = "softcot_hf.experiments.comparison_report.choose"
    monkeypatch.setattr(path, lambda *given: replace(choose(*given), chosen=chosen))
    flags = ["--system-prompt=Be kind.", '--chat-template-kwargs={"tone": "dry"}']
    printed = softcot(*command, "--methods", "prompt-tuning", "--instruction=Sort it.", *flags)
    request, folder = json.loads((tmp_path / "out/request.json").read_text()), tmp_path / "out/models/prompt-tuning"
    assert f"softcot serve {folder}\n" in printed
    assert request.get("chat_template_kwargs") == ({"tone": "dry"} if chosen != "prompt-tuning" else None)
    served = {"prompt-tuning": folder, Path(tiny("llama")).name: tiny("llama")}[request["model"]]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(served), AutoTokenizer.from_pretrained(served)
    sample = next(ResultFolder(tmp_path / "out/results" / chosen).samples())
    chat = json.loads(json.dumps(request["messages"]).replace("YOUR QUESTION", sample["question"]))
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    assert inputs["input_ids"].shape[1] == sample["prompt_tokens"]
    reply = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, sample["prompt_tokens"] :]
    assert tokenizer.decode(reply, skip_special_tokens=True) == sample["chains"][0]["text"]


@pytest.mark.slow
def test_the_methods_share_their_sampled_chains_and_a_users_scorer(softcot, command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def anything(completions, **_):\n    return [0.5] * len(completions)\n")
    monkeypatch.setattr(Solver, "chain", lambda *_: Chain("A reply.", [1], None, False))  # random ones never end
    flags = ["--recipe=self-distill", f"--scorer={tmp_path}/mine.py:anything", "--methods", "prompt-tuning", "softcot"]
    printed = softcot(*command, *flags)
    assert len(re.findall(r"^\S+ +50\.0 \(", printed, re.MULTILINE)) == 4 and re.match("method +score", printed)
    assert len(list(ResultFolder(tmp_path / "out/samples").samples())) == 15  # one is held out
    assert not list((tmp_path / "out/models").glob("*/_samples"))


def test_answering_is_given_time_though_zero_shot_never_fits(softcot, command, tmp_path, monkeypatch):
    monkeypatch.setattr(RowScorers, "instruction", lambda *_: "Choose among very many labels. " * 200)
    share, seen = Timings.share_training, []
    monkeypatch.setattr(Timings, "share_training", lambda own, *given: seen.append(own) or share(own, *given))
    assert "too long for zero-shot" in " ".join(softcot(*command, "--methods=prompt-tuning", "--sample=2").split())
    assert seen[0].seconds_to_answer(["prompt-tuning"]) > 0


@pytest.mark.parametrize(("flags", "limit"), [([], 2048), (["--max-new-tokens=512"], 512)])
def test_replies_that_are_cut_off_raise_every_methods_limit_unless_it_was_given(
    softcot, command, tiny, tmp_path, monkeypatch, kill_after, flags, limit
):
    def run(solver, jobs, scorers):
        chain = Chain("bug", [1], "bug", False) if solver.max_new_tokens > 1000 else Chain("Well,", [1], None, True)
        return ((index, Solution(chain.answer, [chain])) for index, _ in enumerate(jobs))

    monkeypatch.setattr(Solver, "run", run)
    command.remove("--max-new-tokens=4")
    command += [*flags, "--methods=lora", "--backbone", tiny("llama", max_position_embeddings=40000)]
    kill_after(0)
    with pytest.raises(SystemExit):
        softcot(*command)
    softcot(*command)
    folders = [ResultFolder(path) for path in (tmp_path / "out/results").iterdir()]
    assert [folder.stored_settings()["max_new_tokens"] for folder in folders] == [limit] * 4
    assert json.loads((tmp_path / "out/request.json").read_text())["max_tokens"] == limit


def test_lora_takes_the_given_rate_and_a_plan_that_names_none_means_the_default(softcot, refused, command, tmp_path):
    command += ["--methods=lora", "--sample=2"]
    softcot(*command, "--lora-learning-rate=2e-3")
    assert json.loads((tmp_path / "out/compare.json").read_text())["methods"][-1]["training"]["learning_rate"] == 2e-3
    plan = json.loads((path := tmp_path / "out/plan.json").read_text())
    del plan["settings"]["lora_learning_rate"]
    write_json(path, plan)
    assert "lora_learning_rate was 0.0005, now 0.002" in refused(*command, "--lora-learning-rate=2e-3")
    assert "lora_learning_rate must be a number above 0" in refused(*command, "--lora-learning-rate=0")
    for damage in (
        {"settings": []},
        {"questions": "2"},
        {"pace": {}},
        {"examples": []},
        {"training": {"seconds": -1, "rows": {}}},
    ):
        write_json(path, plan | damage)
        assert "plan.json is damaged" in refused(*command)


def test_a_plan_from_before_worked_examples_goes_on_with_its_own_settings(softcot, command, tmp_path, kill_after):
    command += ["--methods=lora", "--sample=2"]
    kill_after(0)
    with pytest.raises(SystemExit):
        softcot(*command, "--lora-learning-rate=5e-4", "--per-device-train-batch-size=8")
    shutil.rmtree(tmp_path / "out/models")
    plan = json.loads((path := tmp_path / "out/plan.json").read_text())
    write_json(path, {name: value for name, value in plan.items() if name not in ("examples", "training_options")})
    printed = softcot(*command)
    config = AutoConfig.from_pretrained(tmp_path / "out/models/lora")
    assert (config.training["learning_rate"], config.training["rows"], config.examples) == (5e-4, 16, None)
    assert "its last weights" in printed and "untuned" not in printed


@pytest.mark.slow
def test_rows_with_solutions_get_both_recipes_and_one_example_with_no_assistant(softcot, tiny, tmp_path):
    flags = ["--data=demo", "--limit=2", "--max-new-tokens=2", "--minutes=0.2", "--num-examples=2"]
    printed = softcot("compare", "--backbone", tiny("llama"), *flags, "--output-dir", tmp_path)
    assert re.findall(r"^(\S+) +[\d.]+ \(", printed, re.MULTILINE) == [*METHODS[:2], "untuned", *METHODS[2:4]]
    prompt, lora = (AutoConfig.from_pretrained(tmp_path / "models" / name) for name in METHODS[2:4])
    assert prompt.training["recipe"] == lora.training["recipe"] == "gold, then grpo"
    assert " ".join(printed.split()).count("(it left out grpo") == sum(
        "left_out" in own.training for own in (prompt, lora)
    )
    assert (prompt.instruction, prompt.examples) == (lora.instruction, lora.examples) and len(lora.examples) == 1
    assert ResultFolder(tmp_path / "results/few-shot").stored_settings()["num_examples"] == 2


def test_mistakes_show_before_anything_runs(refused, command, tmp_path, monkeypatch):
    monkeypatch.setattr("softcot_hf.experiments.comparison.Comparison.run", None)
    assert "also a training question" in refused(*command, "--test-data", tmp_path / "train.csv")
    assert "Give --test-data" in refused(*command, "--test-data=")
    assert "softcot needs --assistant" in refused(*command, "--assistant=", "--methods=softcot")
    assert "minutes must be a number above 0" in refused(*command, "--minutes=nan")
    assert "at most 1,000,000" in refused(*command, "--minutes=1e308")
    assert "num_chains" in refused(*command, "--num-chains=1000000000")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "LoRA needs peft" in refused(*command)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("plan.json", "compare.md", "compare.json", "compare.png", "request.json"),
        *("models/lora/config.json", "results/softcot/summary.json"),
    ],
)
def test_a_users_own_file_is_not_replaced(refused, command, tmp_path, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    assert path.name in refused(*command)
    assert [file for file in (tmp_path / "out").rglob("*") if file.is_file()] == [path]
    assert path.read_text() == '{"mine": 1}'
