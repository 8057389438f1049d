"""Users' files survive every command, and a run that goes wrong says so."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import guessing
import pytest
import torch
from plain import QUESTIONS, prompts
from safetensors.torch import load_file, save_file
from transformers import AutoModel, Trainer, TrainingArguments

from softcot_hf import (
    ProjectorTrainingArguments,
    SoftCoTForCausalLM,
    evaluate_model,
    tokenize_example,
    train_gold,
    train_projector,
)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def disk_full_after(size):
    """A real failed write: the system refuses to let any file grow past `size`."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "name",
    [
        *("checkpoint-1/a.bin", "checkpoint-best-3/b.pt", "model.safetensors", "tokenizer.json", "config.json"),
        *("training_args.bin", "training_run.json", "_stage-0/c.txt", "_samples/general/samples.jsonl"),
    ],
)
def test_training_refuses_a_folder_where_it_would_destroy_a_file(refused, train, tmp_path, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    assert name.partition("/")[0] in refused(*train, "--output-dir", tmp_path / "out")
    assert contents(tmp_path / "out") == {path: b'{"mine": 1}'}


def test_other_files_stay_and_a_checkpoint_set_aside_is_not_rotated_away(softcot, refused, train, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("Mine.")
    (out / "README.md").write_text("# My project\n")
    softcot(*train, "--output-dir", out)
    assert (out / "notes.txt").read_text() == "Mine." and "# My project" in (out / "README.md").read_text()
    shutil.copytree(out / "checkpoint-3", out / "checkpoint-good")
    assert "checkpoint-good" in refused(*train, "--output-dir", out, "--resume-from-checkpoint", out / "checkpoint-3")


def test_no_save_or_conversion_replaces_another_model(model, refused, tiny, tmp_path):
    before = contents(other := shutil.copytree(tiny("llama"), tmp_path / "backbone"))
    with pytest.raises(FileExistsError, match="holds a llama model"):
        model.save_pretrained(other)
    assert contents(other) == before
    (other / "config.json").unlink()
    flags = ["--backbone=b", "--assistant=a", "--instruction=i", "--assistant-instruction=j", "--placeholder=p"]
    assert "model.safetensors" in refused("convert", "projection.bin", *flags, "--output-dir", other)


@pytest.mark.parametrize("room", [100, 4000, 12000])  # the card, the weights and the tokenizer fail in turn
def test_a_failed_save_changes_no_file(pair, saved, tmp_path, room):
    before, other = contents(folder := shutil.copytree(saved, tmp_path / "model")), pair(instruction="Think.")
    with pytest.raises(OSError, match=r"^Could not write to .*model \(.*too large"), disk_full_after(room):
        other.save_pretrained(folder)
    assert contents(folder) == before


def test_a_rerun_on_a_full_disk_gives_one_line_and_leaves_the_finished_model(softcot, refused, train, tmp_path):
    softcot(*train, "--output-dir", tmp_path / "out")
    before = contents(tmp_path / "out")
    with disk_full_after(12000):
        line = refused(*train, "--output-dir", tmp_path / "out")
    assert "Could not write" in line and contents(tmp_path / "out") == before


def test_a_run_whose_optimizer_found_no_room_goes_on_later(softcot, refused, train, tmp_path):
    command = [*train, "--method=lora", "--eval-strategy=no", "--output-dir", tmp_path / "out"]
    with disk_full_after(100_000):  # the adapters fit, and the optimizer's state is twice their size
        assert "Could not write" in refused(*command)
    assert "Trained for 4 steps" in softcot(*command)


def test_a_save_leaves_no_file_of_the_model_before_it(model, tiny, tmp_path):
    SoftCoTForCausalLM.from_models(tiny("llama"), method="lora").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("adapter*"))


@pytest.mark.parametrize("steps", [1, 4])
def test_a_run_that_diverges_stops_and_keeps_the_last_good_weights(refused, train, tmp_path, steps):
    flags = ["--method=lora", "--learning-rate=1e10", f"--max-steps={steps}", "--output-dir", tmp_path / "out"]
    line = refused(*train, *flags)
    assert "diverged" in line and "learning rate, which is 1e+10" in line
    kept = AutoModel.from_pretrained(tmp_path / "out")
    assert (
        kept(**prompts(kept, QUESTIONS[:1])).logits.isfinite().all() and "diverged" in kept.config.training["stopped"]
    )


def test_weights_that_are_not_finite_are_never_saved(model, tmp_path):
    model.projector.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        model.save_pretrained(tmp_path / "out")


def test_running_out_of_memory_in_mid_run_changes_no_step(pair, data, tmp_path):
    def run(name, hook):
        model = pair()
        model.register_forward_pre_hook(hook, with_kwargs=True)
        options = {"max_steps": 4, "optim": "sgd", "learning_rate": 1e-6, "eval_strategy": "no"}
        train_gold(model, data, ProjectorTrainingArguments(str(tmp_path / name), **options), validation_rows=0)
        return model.projector.weight - pair().projector.weight

    sizes = []

    def short_of_memory(model, _, inputs):
        sizes.append(len(inputs["input_ids"]))
        if len(sizes) > 2 and (sizes[-1] > 4 or len(sizes) == 5):  # the second time, after half of a step
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.warns(UserWarning, match="in parts of"):
        split, whole = run("split", short_of_memory), run("whole", lambda *_: None)
    assert sizes[:13] == [8, 8, 8, 4, 4, *[2] * 8] and (split - whole).norm() < 0.002 * whole.norm()


def test_python_trains_the_model_that_the_command_does(softcot, guesser, fresh, tiny, tmp_path):
    rows = [{"question": question, "answer": 2} for question in guessing.QUESTIONS]
    rows[0]["rationale"] = "A rationale does not make it gold."
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    models = ["--backbone", guesser, "--assistant", tiny("qwen2")]
    flags = ["--data", path, "--max-steps=2", "--eval-strategy=no", "--max-new-tokens=4"]
    printed = softcot("train", *models, *flags, "--output-dir", tmp_path / "a")
    assert printed.startswith("Training by the recipe grpo, because the answers have to be worked out")

    def args(name):
        return ProjectorTrainingArguments(str(tmp_path / name), max_steps=2, eval_strategy="no")

    train_projector(fresh(), rows, args("b"), max_new_tokens=4)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()

    chosen = fresh(tune_frame=False)
    train_projector(chosen, rows, args("c"), max_new_tokens=4)
    assert (chosen.config.tune_frame, chosen.config.projector_init) == (False, "fitted")

    changed = fresh()
    changed.load_state_dict(changed.state_dict() | {"projector.weight": changed.projector.weight + 1})
    with pytest.warns(UserWarning, match="trains best with .*projector_init='fitted'"):
        train_projector(changed, rows, args("d"), max_new_tokens=4)
    assert changed.projector.weight.mean() > 0.9


def test_only_a_training_step_records_a_question_as_trained_on(model):
    inputs = prompts(model.train(), QUESTIONS[:2])
    model.generate(**inputs, max_new_tokens=1)
    model.solve(QUESTIONS, max_new_tokens=1)
    model.soft_thoughts(**inputs)
    with torch.no_grad():
        model(**inputs)
    assert not model.training_questions and not model.config.training
    model(**inputs)
    assert len(model.training_questions) == 2


@pytest.mark.parametrize("role", ["backbone", "assistant"])
def test_a_local_model_replaced_in_place_does_not_reuse_results(refused, softcot, tiny, data, tmp_path, role):
    folders = {"backbone": tiny("llama"), "assistant": tiny("qwen2")}
    folders[role] = shutil.copytree(folders[role], tmp_path / role)
    models = [f"--{name}={folder}" for name, folder in folders.items()]
    shared = ["--data", data, "--max-new-tokens=2", "--output-dir"]
    commands = [
        ["train", *models, "--recipe=gold", "--max-steps=1", *shared, tmp_path / "m"],
        ["eval", tmp_path / "m", "--limit=2", *shared, tmp_path / "r"],
    ]
    for command in commands:
        softcot(*command)
    weights = {name: weight.clone() for name, weight in load_file(folders[role] / "model.safetensors").items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, folders[role] / "model.safetensors")
    for command in commands:
        assert f"{role}_fingerprint was" in refused(*command, "--allow-other-weights")


def test_a_backbone_changed_in_memory_does_not_reuse_results(model, data, tmp_path):
    def evaluate():
        wrapped = SoftCoTForCausalLM.from_models(model.backbone, method="prompt-tuning")
        evaluate_model(wrapped, data, tmp_path / "out", methods=["zero-shot"], limit=2, max_new_tokens=1)

    evaluate()
    evaluate()
    model.backbone.lm_head.weight.data *= 2
    with pytest.raises(ValueError, match="backbone_fingerprint was"):
        evaluate()


def test_a_subfolder_is_saved(tiny, tmp_path):
    for name in ("llama", "qwen2"):
        shutil.copytree(tiny(name), tmp_path / "repo" / name)
    places = {"backbone_kwargs": {"subfolder": "llama"}, "assistant_kwargs": {"subfolder": "qwen2"}}
    model = SoftCoTForCausalLM.from_models(tmp_path / "repo", tmp_path / "repo", **places)
    model.save_pretrained(tmp_path / "model")
    again, inputs = AutoModel.from_pretrained(tmp_path / "model"), prompts(model, QUESTIONS)
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)


def test_a_bare_trainer_leaves_a_card_that_describes_the_model(model, tiny, tmp_path):
    args = TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, save_strategy="no")
    trainer = Trainer(model, args, train_dataset=[tokenize_example(model.tokenizer, "Why?", "1")])
    trainer.train()
    trainer.save_model()
    card = (tmp_path / "README.md").read_text()
    assert (
        "# SoftCoT projector" in card and Path(tiny("qwen2")).name in card and "create_model_card" not in vars(trainer)
    )
    assert AutoModel.from_pretrained(tmp_path).training_questions == model.training_questions != set()


@pytest.mark.parametrize("front_matter", ["tags: [a", "- a list", "tags: 5", "a: b\n\tc: d"])
def test_a_card_with_bad_front_matter_is_named_before_training(refused, train, tmp_path, front_matter):
    (out := tmp_path / "out").mkdir()
    (out / "README.md").write_text(f"---\n{front_matter}\n---\nMine.\n")
    assert "README.md cannot take the model card" in refused(*train, "--output-dir", out)
    assert [path.name for path in out.iterdir()] == ["README.md"]


def first_line(**changes):
    return lambda text: json.dumps(json.loads(text.partition(b"\n")[0]) | changes).encode() + text[text.index(b"\n") :]


def without(name):
    return lambda text: text.replace(f'"{name}"'.encode(), b'"other"')


def half(text):
    return text[: len(text) // 2]


def assert_each_is_named(refused, command, damage):
    for path, change in damage:
        whole = path.read_bytes()
        path.write_bytes(change(whole))
        assert path.name in refused(*command)
        path.write_bytes(whole)


def test_a_damaged_file_of_a_result_folder_is_named(softcot, refused, saved, data, tmp_path):
    command = ["eval", saved, "--data", data, "--limit=3", "--max-new-tokens=2", "--methods=zero-shot"]
    softcot(*command, "--output-dir", out := tmp_path / "out")
    samples, settings = out / "samples.jsonl", out / "settings.json"
    changes = [{"score": 100}, {"score": "1"}, {"score": float("nan")}, {"seed": None}, {"chains": [3]}]
    changes += [{"confidence": 7}, {"chains": [{"text": "", "tokens": "many"}]}]
    changes += [{"prompt_tokens": 10**400}, {"chains": [{"text": "", "tokens": 10**400}]}, {"seconds": -1}]
    damage = [(samples, first_line(**change)) for change in changes]
    damage += [
        (samples, lambda text: text + first_line(score=0.5)(text))
    ]  # each line again, and one with another score
    damage += [(settings, change) for change in (half, without("seeds"), without("task"), without("about"))]
    assert_each_is_named(refused, ["report", out], damage)
    damage = [(samples, first_line(id="99")), (samples, first_line(chains=[{}])), (settings, lambda _: b"[]")]
    assert_each_is_named(refused, [*command, "--output-dir", out], damage)


def test_a_damaged_file_of_a_run_is_named(softcot, refused, guess_command, tmp_path, kill_after):
    flags = ["--max-steps=3", "--save-steps=1", "--train-minutes=99", "--instruction=", "--questions-per-round=4"]
    command, out = [*guess_command, tmp_path / "out", *flags], tmp_path / "out"
    kill_after(2)
    with pytest.raises(SystemExit):
        softcot(*command)
    checkpoint, record, seconds = out / "checkpoint-2", out / "training_run.json", out / "_time.json"
    cut = [record, seconds, out / "_validation/best-0.safetensors", *checkpoint.glob("*.pt*")]
    damage = [(path, half) for path in (*cut, *checkpoint.glob("*.safetensors"))]
    damage += [(record, without(name)) for name in ("settings", "recipe", "length")]
    damage += [(seconds, without("0")), (seconds, without("seconds_by_step"))]
    assert_each_is_named(refused, command, damage)
    state = [(checkpoint / "trainer_state.json", change) for change in (half, without("epoch"), lambda _: b"[]")]
    assert_each_is_named(refused, [*command, "--resume-from-checkpoint", checkpoint], state)
    assert_each_is_named(refused, command, [(out / "_samples/rounds/0.safetensors", half)])
    assert "Trained for 3 steps" in softcot(*command)


def test_the_files_of_a_run_and_its_results_have_the_umasks_mode(softcot, guess_command, answers, tmp_path):
    umask, out = os.umask(0o027), tmp_path / "out"
    try:
        softcot(*guess_command, out, "--max-steps=1", "--train-minutes=99", "--questions-per-round=2")
        softcot("eval", out, "--data", answers, "--limit=2", "--max-new-tokens=2", "--output-dir", out / "results")
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in out.rglob("*") if path.suffix != ".lock"} == {0o640, 0o750}


def test_a_mistake_in_a_name_or_a_text_gives_one_line(refused, train, saved, tmp_path):
    assert "there is no folder ./my-modle" in refused("ask", "./my-modle", "Why?")
    assert "backbone: there is no folder" in refused(
        *train, "--backbone", tmp_path / "bakbone", "--output-dir", tmp_path / "o"
    )
    assert "lone surrogate" in refused("ask", saved, "Why \ud83d?")
    assert "lone surrogate" in refused("ask", saved, "Why?", "--instruction=\ud83d")
    assert "the limit is 1,000,000" in refused("ask", saved, "word " * 1_000_000)
    deep, model = "[" * 5000 + "]" * 5000, shutil.copytree(saved, tmp_path / "model")
    (model / "config.json").write_text(deep)
    assert "nested too deeply" in refused("ask", model, "Why?")
    assert "cannot be read as YAML" in refused("ask", "--config", model / "config.json")
    assert "expected a JSON object" in refused("ask", saved, "Why?", "--chat-template-kwargs", deep)
