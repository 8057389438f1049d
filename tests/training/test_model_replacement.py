"""Which model a run leaves in its folder: never a worse one, and the old one until the new one is whole."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from checkpoints.test_publishing import hub  # noqa: F401 (it is a fixture)
from cli.test_file_safety import contents
from plain import QUESTIONS, prompts
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, fit_probes, train_gold
from softcot_hf.data.splits import fingerprint
from softcot_hf.training import policy_trainer

TOPICS = {"card": "my card is lost", "fee": "why this fee", "login": "no way to log in"}


def write_tickets(path, counts):
    rows = [{"text": f"{TOPICS[name]} {i}", "label": name} for name, count in counts.items() for i in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def sketched(folder):
    return AutoModel.from_pretrained(folder).method.sketches([f"{text} 3" for text in TOPICS.values()])


@pytest.fixture
def tickets(tiny, encoder, tmp_path):
    """A command that trains on `rows.jsonl` into `out`."""
    write_tickets(tmp_path / "rows.jsonl", {"card": 20, "fee": 10})
    models = ["--backbone", tiny("llama"), "--assistant", encoder()]
    files = ["--data", tmp_path / "rows.jsonl", "--output-dir", tmp_path / "out"]
    return ["train", *models, *files, "--max-steps=2", "--max-new-tokens=2"]


@pytest.mark.parametrize("saving", ["steps", "no"])
def test_a_model_that_is_worse_stays_a_checkpoint_until_it_is_asked_for(refused, softcot, harmful, kill_after, saving):
    command, folder = [*harmful, f"--save-strategy={saving}"], Path(harmful[-1])
    line = refused(*command)
    assert "is worse than zero-shot" in line and "--keep-worse" in line and str(folder / "checkpoint-2") in line
    assert not (folder / "config.json").exists() and not (folder / "model.safetensors").exists()
    steps = kill_after(99)
    assert "is worse than zero-shot" in " ".join(softcot(*command, "--keep-worse").split()) and not steps
    assert AutoModel.from_pretrained(folder).config.training["validation"]


def test_the_starting_weights_are_kept_if_training_only_harms_them(pair, data, tmp_path):
    model, start = pair(), pair()
    questions = [json.loads(line)["question"] for line in Path(data).read_text().splitlines()]
    solutions = start.solve(questions, max_new_tokens=4)
    replies = {question: own.chains[0].text.strip() for question, own in zip(questions, solutions, strict=True)}

    def as_at_first(completions, prompts):
        return [float(text.strip() == replies[question]) for text, question in zip(completions, prompts, strict=True)]

    args = ProjectorTrainingArguments(str(tmp_path), max_steps=2, learning_rate=0.01)
    trainer = train_gold(model, data, args, scorer=as_at_first, max_new_tokens=4, validation_rows=6)
    scores = [entry["held_out_accuracy"] for entry in trainer.state.log_history if "held_out_accuracy" in entry]
    assert scores[0] == 1 > max(scores[1:]) and "from before any training" in model.config.training["validation"][-1]
    assert torch.equal(AutoModel.from_pretrained(tmp_path).projector.weight, start.projector.weight)


def test_the_same_command_learns_added_rows_and_the_old_model_stays_until_then(softcot, tickets, kill_after, tmp_path):
    softcot(*tickets)
    old = sketched(out := tmp_path / "out")
    assert old[:2] == ["card", "fee"]
    write_tickets(tmp_path / "rows.jsonl", {"card": 20, "fee": 30, "login": 40})
    kill_after(1)
    with pytest.raises(SystemExit):
        softcot(*tickets)
    assert sketched(out) == old
    softcot(*tickets)
    assert sketched(out) == list(TOPICS) and not (out / "_earlier-run").exists()


def test_resuming_by_name_on_added_rows_keeps_each_label_its_own(softcot, tickets, tmp_path):
    softcot(*tickets)
    write_tickets(tmp_path / "rows.jsonl", {"card": 20, "fee": 30, "login": 40})
    softcot(*tickets, "--max-steps=4", "--resume-from-checkpoint", tmp_path / "out/checkpoint-2")
    assert sketched(tmp_path / "out") == list(TOPICS)


def test_a_refused_command_changes_nothing(softcot, refused, tickets, tiny, tmp_path):
    softcot(*tickets)
    before = contents(out := tmp_path / "out")
    assert "other settings: seed was 42" in refused(*tickets, "--seed=3")
    assert "past the 1 steps" in refused(*tickets, "--max-steps=1")
    write_tickets(tmp_path / "rows.jsonl", {"login": 20, "fee": 2})  # another task
    assert "other settings: data was" in refused(*tickets)
    write_tickets(tmp_path / "rows.jsonl", {"card": 20, "fee": 12})
    assert "other settings" in refused(*tickets, "--method=lora")
    assert "nothing to learn from" in refused(*tickets, "--recipe=self-distill")  # only once it has sampled
    other = ["--backbone", tiny("qwen2"), "--resume-from-checkpoint", out / "checkpoint-2"]
    assert "other models" in refused(*tickets, *other)
    assert contents(out) == before


def test_probes_go_on_by_grpo(softcot, tickets, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_trainer, "group_rewards", lambda groups, _: [[0.0, 1.0]] * len(groups))
    softcot(*tickets, "--recipe", "gold", "grpo", "--questions-per-round=2", "--num-samples=2")
    assert sketched(tmp_path / "out")[:2] == ["card", "fee"]


def test_a_short_trial_is_extended_to_the_default_length(softcot, tickets, kill_after):
    softcot(*tickets)
    begun = kill_after(99)
    assert "Trained for 12 steps" in softcot(*(word for word in tickets if word != "--max-steps=2"))
    assert len(begun) == 10


@pytest.fixture
def first_is_best(pair, data, tmp_path):
    """Trains into `out`, by a scorer for which only the replies of the first weights are right."""
    questions = [json.loads(line)["question"] for line in Path(data).read_text().splitlines()]
    solutions = pair().solve(questions, max_new_tokens=4)
    replies = {question: own.chains[0].text.strip() for question, own in zip(questions, solutions, strict=True)}

    def as_at_first(completions, prompts):
        return [float(text.strip() == replies[question]) for text, question in zip(completions, prompts, strict=True)]

    def train(model=None, validation_rows=6, keep_worse=False, **arguments):
        args = ProjectorTrainingArguments(str(tmp_path / "out"), **{"max_steps": 2, "learning_rate": 0.01} | arguments)
        options = {"max_new_tokens": 4, "validation_rows": validation_rows, "keep_worse": keep_worse}
        return train_gold(model or pair(), data, args, scorer=as_at_first, **options)

    train()
    return train


def weight(folder):
    return AutoModel.from_pretrained(folder).projector.weight


@pytest.mark.parametrize("checkpoint", [None, True, "checkpoint-2"])
def test_an_extended_run_keeps_its_best_weights(first_is_best, pair, tmp_path, checkpoint):
    named = str(tmp_path / "out" / checkpoint) if isinstance(checkpoint, str) else checkpoint
    assert first_is_best(max_steps=4, resume_from_checkpoint=named).state.global_step == 4
    assert torch.equal(weight(tmp_path / "out"), pair().projector.weight) and not list(tmp_path.glob("out/earlier*"))


def test_a_model_that_scores_less_than_the_folders_does_not_replace_it(first_is_best, pair, tmp_path):
    other_run = {"max_steps": 3, "seed": 1, "resume_from_checkpoint": True}
    with pytest.raises(ValueError, match=r"folder's model has a mean held-out score of 1\.000, and this run's 0"):
        first_is_best(**other_run)
    out = tmp_path / "out"
    assert torch.equal(weight(out), pair().projector.weight)
    first_is_best(**other_run, keep_worse=True)
    (earlier,) = out.glob("earlier-model*")
    assert torch.equal(weight(earlier), pair().projector.weight) and not torch.equal(weight(out), weight(earlier))


def test_the_same_command_on_other_rows_does_not_replace_a_better_model(first_is_best, pair, data, tmp_path):
    Path(data).write_text("".join(Path(data).read_text().splitlines(keepends=True)[1:]))
    (other := pair()).projector.weight.data *= -30
    with pytest.raises(ValueError, match="The folder's model has a mean held-out score"):
        first_is_best(other)
    assert torch.equal(weight(tmp_path / "out"), pair().projector.weight)


@pytest.mark.parametrize("without", [{"eval_strategy": "no"}, {"validation_rows": 0, "resume_from_checkpoint": True}])
def test_a_model_that_cannot_be_compared_is_kept_in_a_subfolder(first_is_best, pair, tmp_path, capsys, without):
    first_is_best(max_steps=3, **without)
    (earlier,) = tmp_path.glob("out/earlier-model*")
    assert torch.equal(weight(earlier), pair().projector.weight) and str(earlier) in capsys.readouterr().out
    assert torch.equal(weight(tmp_path / "out"), weight(tmp_path / "out/checkpoint-3"))


@pytest.mark.parametrize("case", ["better", "tie", "other scorer", "fewer scores"])
def test_the_old_model_goes_only_for_one_that_is_shown_to_be_better(pair, data, tmp_path, case):
    questions = [json.loads(line)["question"] for line in Path(data).read_text().splitlines()]

    def train(reward, **arguments):
        args = ProjectorTrainingArguments(str(tmp_path / "out"), learning_rate=0.01, **arguments)
        return train_gold(pair(), data, args, scorer=reward, max_new_tokens=4, validation_rows=6).model

    def reward(completions):
        return [0.0] * len(completions)

    old = train(reward, max_steps=1)
    replies = {
        q: own.chains[0].text.strip() for q, own in zip(questions, old.solve(questions, max_new_tokens=4), strict=True)
    }
    unjudged = questions[::2] if case == "fewer scores" else []

    def edited(completions, prompts):
        is_new = completions[0].strip() != replies[prompts[0]]
        return [None if is_new and prompts[0] in unjudged else float(is_new and case != "tie")]

    if case != "other scorer":
        edited.__name__ = edited.__qualname__ = "reward"
    train(edited, max_steps=4, resume_from_checkpoint=True)
    kept = list(tmp_path.glob("out/earlier-model*"))
    assert not torch.equal(weight(tmp_path / "out"), old.projector.weight)
    assert [torch.equal(weight(folder), old.projector.weight) for folder in kept] == [True] * (case != "better")


def test_nothing_is_pushed_until_the_old_model_is_safe(hub, first_is_best, tmp_path, kill_after):  # noqa: F811
    pushing = {"max_steps": 4, "eval_strategy": "no", "push_to_hub": True, "hub_model_id": "user/m"}
    kill_after(1)
    with pytest.raises(KeyboardInterrupt):
        first_is_best(**pushing)
    assert not hub.history()
    first_is_best(**pushing)
    assert hub.files()["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
    assert list(tmp_path.glob("out/earlier-model*")) and not [name for name in hub.files() if "earlier" in name]


def test_held_out_rows_that_the_folders_model_was_trained_on_do_not_count(first_is_best, data, tmp_path):
    questions = [json.loads(line)["question"] for line in Path(data).read_text().splitlines()]
    (tmp_path / "out/training_questions.txt").write_text("\n".join(map(fingerprint, questions)))
    first_is_best(max_steps=3, seed=1, resume_from_checkpoint=True)
    assert len(list(tmp_path.glob("out/earlier-model*"))) == 1


def test_a_later_checkpoint_of_another_run_is_not_gone_on_from(softcot, train, tmp_path, kill_after):
    command = [*train, "--eval-strategy=no", "--save-total-limit=9", "--output-dir", tmp_path]
    softcot(*command)
    begun = kill_after(1)
    with pytest.raises(SystemExit):
        softcot(*command, "--seed=1", "--resume-from-checkpoint", tmp_path / "checkpoint-1")
    softcot(*command, "--seed=1")
    assert len(begun) == 4  # step 2, the start of step 3, and then steps 3 and 4


def test_a_run_that_diverges_leaves_the_earlier_model(softcot, refused, train, data, tmp_path):
    command = [*train, "--method=lora", "--eval-strategy=no", "--output-dir", tmp_path / "out"]
    softcot(*command)
    before = (tmp_path / "out/model.safetensors").read_bytes()
    Path(data).write_text("".join(Path(data).read_text().splitlines(keepends=True)[1:]))
    assert "_diverged" in refused(*command, "--learning-rate=1e10")
    assert (tmp_path / "out/model.safetensors").read_bytes() == before
    assert "diverged" in AutoModel.from_pretrained(tmp_path / "out/_diverged").config.training["stopped"]


@pytest.mark.parametrize("left", [["optimizer.pt", "trainer_state.json"], ["model.safetensors"], []])
def test_a_half_deleted_checkpoint_does_not_block_the_resume(softcot, train, kill_after, tmp_path, left):
    command, steps = [*train, "--eval-strategy=no", "--output-dir", tmp_path], kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*command)
    for path in (tmp_path / "checkpoint-2").iterdir():
        if path.name not in left:
            path.unlink()
    assert "Trained for 4 steps" in softcot(*command) and len(steps) == 5


def test_a_kill_at_any_rename_of_a_save_leaves_the_old_model_or_the_new(pair, tiny, tmp_path, monkeypatch):
    old, new = SoftCoTForCausalLM.from_models(tiny("llama"), method="lora"), pair(num_thoughts=3)
    old.save_pretrained(folder := tmp_path / "model")
    replace, states = os.replace, []

    def copy_as_a_kill_would_leave_it(*paths):
        states.append(shutil.copytree(folder, tmp_path / str(len(states))))
        replace(*paths)

    def whole(folder):
        return {path.name: content for path, content in contents(folder).items() if path.parent == folder}

    before = whole(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_as_a_kill_would_leave_it)
        new.save_pretrained(folder)
    methods = [AutoModel.from_pretrained(state).config.method for state in states]
    assert methods[0] == "lora" and methods.count("softcot") > 4
    assert [whole(state) for state in states] == [before if name == "lora" else whole(folder) for name in methods]


@pytest.mark.parametrize("count", [2, 6])
def test_a_fitted_projector_loads_with_another_number_of_thoughts(pair, tmp_path, count):
    model = pair(projector_init="fitted")
    model.projector.bias.data *= torch.arange(1.0, 5)[:, None]
    model.save_pretrained(tmp_path)
    AutoModel.from_pretrained(tmp_path, num_thoughts=count).save_pretrained(tmp_path)
    again = AutoModel.from_pretrained(tmp_path)
    assert again.solve(QUESTIONS, max_new_tokens=4) == model.solve(QUESTIONS, num_thoughts=count, max_new_tokens=4)
    assert torch.equal(again.projector.bias, model.projector.bias) and again.config.num_thoughts == count


def test_a_tokenizer_that_was_given_for_the_assistant_is_stored(pair, tiny, tmp_path):
    model = pair(assistant_kwargs={"tokenizer": AutoTokenizer.from_pretrained(tiny("llama"))})
    model.save_pretrained(tmp_path / "first")
    AutoModel.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    inputs = prompts(model, QUESTIONS)
    thoughts = model.soft_thoughts(**inputs)
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "second").soft_thoughts(**inputs), thoughts)
    assert model.reader.assistant_ids(QUESTIONS[0], 4) != pair().reader.assistant_ids(QUESTIONS[0], 4)


@pytest.mark.parametrize("built_from", ["folder", "memory"])
@pytest.mark.parametrize("role", ["backbone", "assistant"])
def test_other_frozen_weights_are_refused_however_they_are_given(tiny, tmp_path, role, built_from):
    folders = {"backbone": tiny("llama"), "assistant": tiny("qwen2")}
    original, folder = folders[role], shutil.copytree(folders[role], tmp_path / role)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    model = SoftCoTForCausalLM.from_models(**folders | {role: folder if built_from == "folder" else loaded})
    model.save_pretrained(saved := tmp_path / "model")

    loaded.save_pretrained(folder, max_shard_size="50KB")  # the same weights in other files
    for options in ({}, {"dtype": torch.bfloat16}, {role: loaded}, {role: original}):
        AutoModel.from_pretrained(saved, **options)
    loaded.model.layers[0].mlp.up_proj.weight.data *= 1.1
    loaded.save_pretrained(folder, max_shard_size="50KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    for options in ({}, {role: loaded}):
        with pytest.raises(ValueError, match=f"The {role} .* has other weights.*allow_other_weights"):
            AutoModel.from_pretrained(saved, **options)
    AutoModel.from_pretrained(saved, allow_other_weights=True).save_pretrained(saved)
    AutoModel.from_pretrained(saved)


def test_another_backbone_is_refused_in_fp16_too(tiny, tmp_path):
    backbone = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    SoftCoTForCausalLM.from_models(backbone, method="prompt-tuning").save_pretrained(tmp_path)
    AutoModel.from_pretrained(tmp_path, backbone=backbone.half())
    backbone.get_input_embeddings().weight.data *= 1.1
    with pytest.raises(ValueError, match="has other weights"):
        AutoModel.from_pretrained(tmp_path, backbone=backbone)


def test_a_sketch_is_not_averaged_away(refused, tiny, encoder, tmp_path):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    fit_probes(model, write_tickets(data := tmp_path / "rows.jsonl", {"card": 9, "fee": 9}))
    model.save_pretrained(tmp_path / "model")
    assert "hold a prediction of each reply" in refused(
        "export", tmp_path / "model", "--data", data, "--output-dir", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_a_new_model_has_a_repetition_penalty_only_if_one_is_asked_for(softcot, train, tiny, tmp_path):
    backbone = shutil.copytree(tiny("llama"), tmp_path / "backbone")
    GenerationConfig.from_pretrained(backbone, repetition_penalty=1.3).save_pretrained(backbone)
    for name, flags, expected in (("none", [], 1), ("asked", ["--repetition-penalty=1.2"], 1.2)):
        softcot(*train, "--backbone", backbone, "--max-steps=1", *flags, "--output-dir", tmp_path / name)
        assert (AutoModel.from_pretrained(tmp_path / name).generation_config.repetition_penalty or 1) == expected
        judged = [json.loads(path.read_text()) for path in (tmp_path / name).glob("_validation/*/settings.json")]
        assert {own["settings"]["repetition_penalty"] for own in judged} == {expected}


def test_coconut_refuses_rows_without_a_rationale(refused, tickets):
    assert "no row has one" in refused(*tickets, "--method=coconut")
