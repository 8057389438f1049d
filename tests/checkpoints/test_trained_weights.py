"""Whatever trains is saved and loads again, or is refused by name before it trains."""

import os
import shutil

import peft
import pytest
import torch
from plain import QUESTIONS, prompts
from torch import nn
from training.test_verifier import with_random_verifier
from transformers import AutoModel, AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import SoftCoTForCausalLM, tokenize_example

LORA = {"target_modules": ["q_proj"], "r": 2, "init_lora_weights": False}


class WithHead(SoftCoTForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.head = nn.Linear(2, 2)


def logits(model):
    return model(**prompts(model, QUESTIONS[:1])).logits


def changed(change):
    def build(*folders):
        change(model := SoftCoTForCausalLM.from_models(*folders))
        return model

    return build


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (changed(lambda model: model.backbone.model.norm.requires_grad_(True)), "backbone.model.norm.weight"),
        (changed(lambda model: model.assistant.model.norm.requires_grad_(True)), "assistant.model.norm.weight"),
        (changed(lambda model: model.backbone.add_adapter(peft.LoraConfig(**LORA))), "q_proj"),
        (changed(lambda model: model.add_module("head", nn.Linear(2, 2))), "head.weight"),
        (changed(lambda model: model.method.add_module("extra", nn.Linear(2, 2))), "method.extra.weight"),
        (WithHead.from_models, "head.weight"),
        (
            lambda *folders: peft.get_peft_model(SoftCoTForCausalLM.from_models(*folders), peft.LoraConfig(**LORA)),
            "q_proj|PeftModel",
        ),
    ],
)
def test_a_weight_that_a_save_would_lose_is_refused_before_any_step(tiny, tmp_path, build, named):
    model = build(tiny("llama"), tiny("qwen2"))
    rows, collate = [tokenize_example(model.tokenizer, "Why?", "7")], DataCollatorForSeq2Seq(model.tokenizer)
    trainer = Trainer(model, TrainingArguments(str(tmp_path), max_steps=1), train_dataset=rows, data_collator=collate)
    ours = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    for attempt in (trainer.train, lambda: logits(model.eval()), lambda: ours.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=named):
            attempt()
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_peft_model_is_a_frozen_backbone_whose_adapters_are_asked_for_again(tiny, tmp_path):
    def adapted(seed, **settings):
        backbone = AutoModelForCausalLM.from_pretrained(tiny("llama"))
        torch.manual_seed(seed)
        return peft.get_peft_model(backbone, peft.LoraConfig(**LORA, **settings))

    model = SoftCoTForCausalLM.from_models(backbone := adapted(0), tiny("qwen2"))
    batch = prompts(model, QUESTIONS[:1])
    torch.testing.assert_close(logits(model), backbone(inputs_embeds=model.prompt_embeds(**batch)).logits)
    written = model.generate(**batch, max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    assert model.solve(QUESTIONS[:1], max_new_tokens=4)[0].chains[0].token_ids == written
    model.save_pretrained(tmp_path)
    assert logits(AutoModel.from_pretrained(tmp_path, backbone=adapted(0))).equal(logits(model))
    with pytest.raises(ValueError, match="had adapters"):
        AutoModel.from_pretrained(tmp_path)
    for other in (tiny("llama"), adapted(1), adapted(0, lora_alpha=64)):
        with pytest.raises(ValueError, match="has other weights"):
            AutoModel.from_pretrained(tmp_path, backbone=other)


@pytest.mark.parametrize("settings", [{"tune_frame": True}, {"method": "lora"}, {"method": "prompt-tuning"}])
@pytest.mark.parametrize("cast", [lambda model: model.to(torch.bfloat16), lambda model: model.half().float()])
def test_casting_rounds_the_frozen_models_alone(tiny, settings, cast):
    model = with_random_verifier(SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), **settings))
    before, table = {name: weight.clone() for name, weight in model.state_dict().items()}, model.get_input_embeddings()
    exact = table.weight.clone()
    cast(model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.verifier and not table.weight.float().equal(exact) and logits(model).isfinite().all()


@pytest.mark.parametrize("method", ["softcot", "lora"])
def test_a_module_that_holds_the_model_loads_its_own_state_dict(tiny, method):
    def wrapped():
        model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), method=method)
        return nn.ModuleDict({"first": nn.Linear(2, 2), "lm": model, "last": nn.Linear(2, 2)})

    source, target = wrapped(), wrapped()
    for weight in filter(lambda weight: weight.requires_grad, source.parameters()):
        weight.data += 0.01
    state = source.state_dict()
    target.load_state_dict(state)
    assert logits(target.lm).equal(logits(source.lm)) and target.last.weight.equal(source.last.weight)
    result = target.load_state_dict({"lm2": state["last.bias"], "last.bias": state["last.bias"]}, strict=False)
    assert set(result.missing_keys) == state.keys() - {"last.bias"} and result.unexpected_keys == ["lm2"]


def test_a_variant_stands_beside_the_folders_other_weights(model, tmp_path):
    with_random_verifier(model).save_pretrained(tmp_path)
    first = logits(model)
    model.projector.bias.data += 1e-3
    model.save_pretrained(tmp_path, variant="later")
    assert logits(AutoModel.from_pretrained(tmp_path, variant="later")).equal(logits(model))
    assert logits(loaded := AutoModel.from_pretrained(tmp_path)).equal(first) and loaded.verifier
    model.config.instruction = "Other."
    with pytest.raises(ValueError, match="whose instruction differs"):
        model.save_pretrained(tmp_path, variant="other")
    assert logits(AutoModel.from_pretrained(tmp_path)).equal(first)


@pytest.mark.parametrize("in_memory", [False, True])
def test_changes_to_the_backbones_config_are_stored(tiny, tmp_path, in_memory):
    changes = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    backbone = AutoModelForCausalLM.from_pretrained(tiny("llama"), **changes) if in_memory else tiny("llama")
    model = SoftCoTForCausalLM.from_models(backbone, tiny("qwen2"), backbone_kwargs={} if in_memory else changes)
    model.save_pretrained(tmp_path)
    assert model.config.backbone_weights["config_changes"] == changes
    assert logits(AutoModel.from_pretrained(tmp_path)).equal(logits(model))
    with pytest.raises(ValueError, match="other weights or settings"):
        AutoModel.from_pretrained(tmp_path, backbone=AutoModelForCausalLM.from_pretrained(tiny("llama")))


@pytest.mark.parametrize("role", ["backbone", "assistant"])
def test_a_frozen_model_that_was_edited_is_asked_for_and_one_that_was_cast_is_not(model, tmp_path, role):
    model.half().float().save_pretrained(tmp_path / "cast")
    assert AutoModel.from_pretrained(tmp_path / "cast").config.backbone_weights["in_memory"] is False
    getattr(model, role).model.layers[0].mlp.down_proj.weight.data *= 1.5
    with pytest.warns(UserWarning, match=f"The {role} has been changed"):
        model.save_pretrained(tmp_path / "edited")
    with pytest.raises(ValueError, match=f"The {role} .* has other weights"):
        AutoModel.from_pretrained(tmp_path / "edited")
    assert getattr(AutoModel.from_pretrained(tmp_path / "edited", **{role: getattr(model, role)}), role) is getattr(
        model, role
    )


@pytest.mark.parametrize(("name", "value"), [("tune_frame", True), ("projector_init", "fitted"), ("method", "lora")])
def test_a_config_that_no_longer_fits_the_weights_is_not_saved(model, tmp_path, name, value):
    setattr(model.config, name, value)
    model.config.lora_rank = 2
    with pytest.raises(ValueError, match=f"config's .*{name}.* changed after"):
        model.save_pretrained(tmp_path)


def test_every_saved_file_has_the_umasks_mode(tiny, tmp_path):
    model, before = with_random_verifier(SoftCoTForCausalLM.from_models(tiny("llama"), method="lora")), os.umask(0o022)
    try:
        model.save_pretrained(tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o644}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, None) for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json")),
        *((name, "half") for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json", "config.json")),
        *((name, "[]") for name in ("config.json", "generation_config.json", "tokenizer_config.json")),
        ("generation_config.json", None),
        ("config.json", '{"model_type": "softcot", "num_thoughts": "four"}'),
    ],
)
def test_a_missing_or_damaged_file_is_named(saved, tmp_path, name, content):
    path = shutil.copytree(saved, tmp_path / "model") / name
    text = path.read_text()
    path.unlink()
    if content:
        path.write_text(text[: len(text) // 2] if content == "half" else content)
    with pytest.raises((OSError, ValueError), match=name):
        SoftCoTForCausalLM.from_pretrained(path.parent)
