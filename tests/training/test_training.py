import json
import shutil

import plain
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, tokenize_example, train_gold
from softcot_hf.data.generated import demo_rows
from softcot_hf.training.trainer import held_out_losses

ROWS = [row | {"rationale": row["rationale"] * (1 + i % 3)} for i, row in enumerate(demo_rows("train")[:16])]
SGD = {"optim": "sgd", "learning_rate": 1e-6, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def examples(model):
    return [tokenize_example(model.tokenizer, **row) for row in ROWS]


def trainer(model, folder, **settings):
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **settings)
    collator = DataCollatorForSeq2Seq(model.tokenizer)
    return Trainer(model, args, collator, train_dataset=examples(model), eval_dataset=examples(model)[:6])


def weights(folder):
    return load_file(folder / "model.safetensors")["projector.weight"]


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 16},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4},
        {"per_device_train_batch_size": 16, "gradient_checkpointing": True},
    ],
    ids=["one batch", "accumulated", "checkpointed"],
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_step_follows_the_plain_gradient_and_leaves_the_frozen_weights(pair, tmp_path, family, settings):
    model = pair(family)
    loss = plain.loss(model, examples(model), [row["question"] for row in ROWS])
    (gradient,) = torch.autograd.grad(loss, model.projector.weight)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    result = trainer(model, tmp_path, max_steps=1, **SGD, **settings).train()
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-5)
    step = (before["method.projector.weight"] - model.projector.weight) / SGD["learning_rate"]
    assert (step - gradient).norm() < 0.002 * gradient.norm()
    changed = {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}
    assert changed == {"method.projector.weight", "method.projector.bias"}


def test_resuming_is_exact_and_checkpoints_hold_no_frozen_weight(pair, tmp_path):
    settings = {"max_steps": 7, "save_steps": 3, "per_device_train_batch_size": 4}
    trainer(pair(), tmp_path / "whole", **settings).train()
    checkpoint = tmp_path / "whole/checkpoint-3"
    trainer(pair(), tmp_path / "resumed", **settings).train(resume_from_checkpoint=str(checkpoint))
    assert torch.equal(weights(tmp_path / "whole/checkpoint-7"), weights(tmp_path / "resumed/checkpoint-7"))
    assert all(key.startswith("projector.") for key in load_file(checkpoint / "model.safetensors"))
    assert torch.equal(AutoModel.from_pretrained(checkpoint).projector.weight, weights(checkpoint))


def test_evaluation_gives_the_plain_loss_and_the_best_checkpoint_is_kept(model, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    run = trainer(model, tmp_path, max_steps=6, eval_strategy="steps", eval_steps=2, save_steps=2, **best)
    run.train()
    losses = held_out_losses(run.state)
    step = max(losses, key=losses.get)
    assert step != 6 and torch.equal(model.projector.weight, weights(tmp_path / f"checkpoint-{step}"))
    expected = plain.loss(model, examples(model)[:6], [row["question"] for row in ROWS[:6]])
    assert losses[step] == pytest.approx(expected.item(), rel=1e-5)


def test_the_default_settings_lower_the_held_out_loss(tiny, tmp_path):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))
    run = train_gold(model, "demo", ProjectorTrainingArguments(str(tmp_path), max_steps=16), max_new_tokens=4)
    losses = held_out_losses(run.state)
    assert losses[16] < losses[0] - 0.05
    assert f"| held out loss | {round(losses[16], 4)} |" in (tmp_path / "README.md").read_text()


@pytest.fixture
def command(tiny, data):
    models = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2")]
    return ["train", *models, "--data", data, "--recipe=gold", "--max-new-tokens=4", "--output-dir"]


def test_the_same_command_goes_on_after_a_kill(softcot, refused, command, tmp_path, monkeypatch):
    flags = ["--max-steps=10", "--save-steps=2"]
    softcot(*command, tmp_path / "whole", *flags)

    def kill(self, args, state, control, **_):
        if state.global_step == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainerCallback, "on_step_begin", kill)
        softcot(*command, tmp_path / "killed", *flags)
    (tmp_path / "killed/checkpoint-6/trainer_state.json").write_text('{"global_st')
    assert "seed was 42, now 1" in refused(*command, tmp_path / "killed", *flags, "--seed=1")
    for _ in ("resumed", "already finished"):
        assert "Trained for 10 steps" in softcot(*command, tmp_path / "killed", *flags)
        assert torch.equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


def test_another_model_is_never_overwritten(refused, command, saved, tmp_path):
    assert "already holds a model" in refused(*command, shutil.copytree(saved, tmp_path / "taken"))


def test_long_rows_are_counted_and_left_out_whole(model, tmp_path):
    rows = [*ROWS[:3], ROWS[3] | {"rationale": "So. " * 400}, ROWS[4] | {"question": "Why? " * 400}]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    with pytest.warns(UserWarning, match="2 of 5 rows are too long, and are left out: row 4, 5"):
        run = train_gold(model, path, ProjectorTrainingArguments(str(tmp_path / "out"), max_steps=1))
    assert run.train_dataset == examples(model)[:3]


@pytest.mark.slow
def test_two_processes_train_as_one_does(softcot, two_processes, command, tmp_path):
    flags = ["--max-steps=3", "--validation-rows=8", *(f"--{name}={value}" for name, value in SGD.items())]
    softcot(*command, tmp_path / "one", *flags, "--per-device-train-batch-size=8")
    two_processes("-m", "softcot_hf", *command, tmp_path / "two", *flags, "--per-device-train-batch-size=4")
    one, two = weights(tmp_path / "one"), weights(tmp_path / "two")
    assert (one - two).norm() < 0.001 * one.norm()
