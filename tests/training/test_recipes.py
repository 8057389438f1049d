"""The recipes that need no rationales, and the choice of weights. The backbone is a tiny one that guesses a digit."""

import json

import pytest
import torch
from guessing import QUESTIONS
from safetensors.torch import load_file
from transformers import AutoModel, Trainer

from softcot_hf import ProjectorTrainingArguments, tokenize_example, train_gold, train_self_distill
from softcot_hf.evaluation.results import ResultFolder

SGD = {"optim": "sgd", "learning_rate": 1e-5, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


@pytest.mark.parametrize("keep", ["shortest", "all"])
def test_self_distill_trains_on_the_right_finished_chains_alone(fresh, answers, tmp_path, keep):
    model, args = fresh(), ProjectorTrainingArguments(str(tmp_path / "out"), max_steps=1, eval_strategy="no")
    with pytest.warns(UserWarning, match=r"Only \d+ of 22 questions gave a chain .* too few"):
        run = train_self_distill(model, answers, args, keep=keep, max_new_tokens=6, temperature=1.3)
    expected, usable = [], 0
    for sample in sorted(ResultFolder(tmp_path / "out/_samples/round-1").samples(), key=lambda s: int(s["id"])):
        right = sorted(
            (c for c in sample["chains"] if c["answer"] == "2" and not c["truncated"]), key=lambda c: c["tokens"]
        )
        texts = list(dict.fromkeys(chain["text"] for chain in right))[: 1 if keep == "shortest" else None]
        expected += [tokenize_example(model.tokenizer, sample["question"], None, text) for text in texts]
        usable += bool(texts)
    assert run.train_dataset == expected and 0 < usable == model.config.training["usable_rows"] < 22
    assert (len(expected) > usable) == (keep == "all")


def test_where_every_question_gave_a_right_chain_the_remedy_is_more_rows(fresh, answers, tmp_path):
    args = ProjectorTrainingArguments(str(tmp_path / "out"), max_steps=1, eval_strategy="no")
    with pytest.warns(UserWarning, match="Only 22 questions are left for training.* Give more rows"):
        train_self_distill(fresh(), answers, args, num_samples=64, max_new_tokens=6, temperature=1.3)


@pytest.mark.parametrize("recipe", [None, "self-distill"])
def test_answers_alone_teach_it_and_the_verdict_says_so(softcot, guess_command, tmp_path, recipe):
    printed = softcot(*guess_command, tmp_path / "out", "--max-steps=16", *(["--recipe", recipe] if recipe else []))
    model = AutoModel.from_pretrained(tmp_path / "out")
    assert model.config.training["recipe"] == (recipe or "grpo")
    assert "--standalone" in printed  # the mean thoughts say 2 as well
    assert {solution.answer for solution in model.solve(QUESTIONS, max_new_tokens=6)} == {"2"}
    for text in (printed, (tmp_path / "out/README.md").read_text()):
        assert "softcot is better than zero-shot (+100.0 points" in text


def test_no_right_chain_is_an_error_and_samples_are_shared(softcot, refused, guess_command, answers, tmp_path):
    shared = ["--recipe=self-distill", "--samples-dir", tmp_path / "samples", "--max-steps=1", "--eval-strategy=no"]
    softcot(*guess_command, tmp_path / "one", *shared)
    before = (tmp_path / "samples/samples.jsonl").read_bytes()
    softcot(*guess_command, tmp_path / "two", *shared, "--method=prompt-tuning", "--num-thoughts=2")
    assert (tmp_path / "samples/samples.jsonl").read_bytes() == before
    assert "temperature was 0.7" in refused(*guess_command, tmp_path / "three", *shared, "--temperature=1")
    answers.write_text(answers.read_text().replace('"answer": 2', '"answer": 77'))
    assert "0 of 16 questions gave a chain" in refused(*guess_command, tmp_path / "four", "--recipe=self-distill")


def test_the_most_accurate_weights_are_kept_and_the_card_says_which(fresh, answers, tmp_path):
    # The rationales teach 2, which lowers the loss. The answers are 1, so the accuracy falls.
    answers.write_text("".join(json.dumps({"question": q, "answer": 1}) + "\n" for q in QUESTIONS))
    model = fresh()
    texts = model.method.training_texts
    model.method.training_texts = lambda question, *_: texts(question, None, "2", ())
    steps = {"max_steps": 10, "eval_steps": 1, "save_steps": 1, "save_total_limit": None, "learning_rate": 1e-5}
    options = {"validation_rows": 8, "max_new_tokens": 6}
    train_gold(model, answers, ProjectorTrainingArguments(str(tmp_path / "out"), **steps), **options)
    held = sorted(
        ResultFolder(next((tmp_path / "out").glob("_validation/zero-shot-*"))).samples(), key=lambda s: s["id"]
    )
    right = {}
    for step in range(1, 11):
        saved = AutoModel.from_pretrained(tmp_path / f"out/checkpoint-{step}")
        right[step] = sum(s.answer == "1" for s in saved.solve([s["question"] for s in held], max_new_tokens=6))
    best = max(right, key=lambda step: (right[step], step))
    assert right[10] < right[best] and f"step {best} were chosen" in (tmp_path / "out/README.md").read_text()
    kept, checkpoint = (load_file(tmp_path / name / "model.safetensors") for name in ("out", f"out/checkpoint-{best}"))
    assert torch.equal(kept["projector.bias"], checkpoint["projector.bias"])

    steps |= {"eval_steps": 10, "learning_rate": 5e-5}
    train_gold(model, answers, ProjectorTrainingArguments(str(tmp_path / "worse"), **steps), **options)
    assert "from before any training" in (tmp_path / "worse/README.md").read_text()
    data = [tokenize_example(model.tokenizer, QUESTIONS[0], "1")]
    Trainer(
        model, ProjectorTrainingArguments(str(tmp_path / "on"), max_steps=1, eval_strategy="no"), train_dataset=data
    ).train()
    assert "Against zero-shot" not in (tmp_path / "on/checkpoint-1/README.md").read_text()


@pytest.mark.parametrize(("recipe", "steps"), [("--recipe=grpo", 3), ("--rounds=2", 4), ("--rounds=2", 7)])
def test_the_same_command_goes_on_exactly_after_a_kill(softcot, guess_command, tmp_path, kill_after, recipe, steps):
    flags = ["--recipe=self-distill", recipe, "--max-steps=4", "--save-steps=2", "--eval-steps=2"]
    whole = softcot(*guess_command, tmp_path / "whole", *flags)
    kill_after(steps)
    with pytest.raises(SystemExit):
        softcot(*guess_command, tmp_path / "killed", *flags)
    for _ in ("resumed", "already finished"):
        printed = softcot(*guess_command, tmp_path / "killed", *flags)
        assert printed.partition("Trained for")[2].replace("killed", "whole") == whole.partition("Trained for")[2]
        one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "killed"))
        assert torch.equal(one["projector.weight"], two["projector.weight"])
    if recipe == "--rounds=2":
        assert {s["method"] for s in ResultFolder(tmp_path / "whole/_samples/round-2").samples()} == {"softcot"}


def test_self_distill_goes_on_in_another_dtype_with_its_samples(softcot, guess_command, tmp_path, kill_after):
    flags = [tmp_path / "out", "--recipe=self-distill", "--max-steps=4", "--save-steps=2", "--eval-strategy=no"]
    kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*guess_command, *flags, "--dtype=bfloat16")
    samples = (path := tmp_path / "out/_samples/round-1/samples.jsonl").read_bytes()
    assert "Trained for 4 steps" in softcot(*guess_command, *flags, "--dtype=float32")
    assert path.read_bytes() == samples


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe=grpo --num-samples=1", "at least 2"),
        ("--recipe=grpo --method=softcot++", "one set of thoughts"),
        ("--recipe=self-distill --method=coconut", "needs --recipe gold"),
        ("--length-penalty=1", "length_penalty must be"),
        ("--rounds=0", "rounds must be"),
    ],
)
def test_what_a_recipe_cannot_do_is_named(refused, guess_command, tmp_path, flags, message):
    assert message in refused(*guess_command, tmp_path / "out", *flags.split())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["self-distill", "grpo"])
def test_two_processes_train_as_one_does(softcot, two_processes, guess_command, tmp_path, recipe):
    flags = ["--recipe", recipe, "--max-steps=1", *(f"--{name}={value}" for name, value in SGD.items())]
    flags += ["--num-samples=12"]  # so that every batch has something to learn
    softcot(*guess_command, tmp_path / "one", *flags, "--per-device-train-batch-size=2")
    two_processes("-m", "softcot_hf", *guess_command, tmp_path / "two", *flags, "--per-device-train-batch-size=1")
    one, two = (load_file(tmp_path / name / "model.safetensors")["projector.weight"] for name in ("one", "two"))
    assert (one - two).norm() < 0.002 * one.norm()
