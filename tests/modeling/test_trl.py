"""trl's own trainers, which run a model's body and its head apart."""

import json
import runpy
import sys
from math import log

import pytest
import torch
from conftest import ROOT
from datasets import Dataset
from plain import QUESTIONS, chat
from tiny import make_tokenizer, stock_model
from transformers import AutoModel, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from softcot_hf import SoftCoTForCausalLM, fit_probes, tokenize_example
from softcot_hf.data.generated import ticket_rows
from softcot_hf.scoring import function_scorer

REPLIES = [[{"role": "assistant", "content": f"It is {number}."}] for number in range(len(QUESTIONS))]
PAIRS = [{"prompt": chat(question), "completion": reply} for question, reply in zip(QUESTIONS, REPLIES, strict=True)]
WITH_GENERATION_TAGS = (
    "{% for m in messages %}<|head|>{{ m.role }}<|/head|>{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|eot|>{% endgeneration %}{% else %}{{ m.content }}<|eot|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>{% endif %}"
)


@pytest.fixture
def options(tmp_path):
    shared = {"use_cpu": True, "bf16": False, "max_steps": 2, "logging_steps": 1, "report_to": "none"}
    return shared | {"output_dir": str(tmp_path / "out"), "optim": "sgd", "learning_rate": 1e-5}


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trains_only_the_method(trainer, model):
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    found = losses(trainer)
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed and all(name.startswith("method.") for name in changed)
    trainer.save_model()
    loaded = AutoModel.from_pretrained(trainer.args.output_dir)
    assert loaded.weights_fingerprint() == model.weights_fingerprint()
    assert loaded.solve(QUESTIONS[:1], max_new_tokens=4) == model.eval().solve(QUESTIONS[:1], max_new_tokens=4)
    return found


@pytest.mark.parametrize("form", ["messages", "assistant only", "prompt and completion", "scaled logits"])
def test_sft_takes_the_stock_trainers_steps(tiny, options, form):
    def build():
        tokenizer = make_tokenizer("llama")
        tokenizer.chat_template = WITH_GENERATION_TAGS
        backbone = stock_model("granite", vocab_size=400) if form == "scaled logits" else tiny("llama")
        return SoftCoTForCausalLM.from_models(backbone, tiny("qwen2"), backbone_kwargs={"tokenizer": tokenizer})

    ours, stock = build(), build()
    rows = PAIRS if "completion" in form else [{"messages": row["prompt"] + row["completion"]} for row in PAIRS]
    args = SFTConfig(assistant_only_loss=form == "assistant only", **options)
    found = losses(SFTTrainer(ours, args, train_dataset=Dataset.from_list(rows), processing_class=ours.tokenizer))
    examples = [
        tokenize_example(stock.tokenizer, q, None, own[0]["content"]) for q, own in zip(QUESTIONS, REPLIES, strict=True)
    ]
    if form in ("messages", "scaled logits"):
        examples = [example | {"labels": [-100, *example["input_ids"][1:]]} for example in examples]
    trainer = Trainer(stock, TrainingArguments(**options), DataCollatorForSeq2Seq(stock.tokenizer), examples)
    assert found == pytest.approx(losses(trainer), rel=1e-4) and found[0] != found[1]
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("method", ["softcot", "lora"])
def test_sft_saves_a_model_and_checkpoints_that_load(tiny, options, method):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), method=method)
    args, data = SFTConfig(save_steps=1, **options), Dataset.from_list(PAIRS)
    assert_trains_only_the_method(SFTTrainer(model, args, train_dataset=data, processing_class=model.tokenizer), model)
    assert AutoModel.from_pretrained(f"{args.output_dir}/checkpoint-1").config.method == method


@pytest.mark.parametrize("beta", [0, 0.1])
def test_grpo_trains_only_the_projector(pair, options, beta):
    def longer(completions, **_):
        return [float(len(completion[0]["content"])) for completion in completions]

    model, args = pair(tune_frame=True), GRPOConfig(num_generations=4, max_completion_length=6, beta=beta, **options)
    trainer = GRPOTrainer(model, longer, args, Dataset.from_list(PAIRS), processing_class=model.tokenizer)
    assert_trains_only_the_method(trainer, model)
    assert not beta or trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("reference", ["new", "saved", "precomputed"])
def test_dpo_starts_from_its_own_reference_and_trains_only_the_projector(pair, saved, options, reference):
    model = AutoModel.from_pretrained(saved) if reference == "saved" else pair()
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": REPLIES[0]} for row in PAIRS[1:]]
    args = DPOConfig(precompute_ref_log_probs=reference == "precomputed", **options)
    trainer = DPOTrainer(model, args=args, train_dataset=Dataset.from_list(rows), processing_class=model.tokenizer)
    first, second = assert_trains_only_the_method(trainer, model)
    assert first == pytest.approx(log(2), abs=1e-4) and second != first
    assert reference != "new" or trainer.ref_model.backbone is model.backbone


def test_what_trl_would_get_wrong_is_named(pair, options):
    with pytest.raises(ValueError, match=r"processing_class=model\.tokenizer"):
        SFTTrainer(pair(), SFTConfig(**options), train_dataset=Dataset.from_list(PAIRS)).train()
    model = pair(method="softcot++")
    with pytest.raises(ValueError, match="contrastive_weight=0"):
        SFTTrainer(
            model, SFTConfig(**options), train_dataset=Dataset.from_list(PAIRS), processing_class=model.tokenizer
        ).train()


@pytest.mark.parametrize("replies", ["json", "label"])
@pytest.mark.parametrize("library", ["trl", "transformers"])
def test_an_encoder_does_not_train_on_labels_or_json_until_its_probes_are_fitted(
    tiny, encoder, options, replies, library
):
    model, rows = SoftCoTForCausalLM.from_models(tiny("llama"), encoder()), ticket_rows("train")[:24]
    rows = rows if replies == "json" else [row | {"answer": json.loads(row["answer"])["queue"]} for row in rows]

    def train():
        if library == "transformers":
            examples = [tokenize_example(model.tokenizer, row["question"], row["answer"]) for row in rows]
            return Trainer(
                model, TrainingArguments(**options), DataCollatorForSeq2Seq(model.tokenizer), examples
            ).train()
        data = [{"messages": [*chat(row["question"]), {"role": "assistant", "content": row["answer"]}]} for row in rows]
        return SFTTrainer(
            model, SFTConfig(**options), train_dataset=Dataset.from_list(data), processing_class=model.tokenizer
        ).train()

    with pytest.raises(ValueError, match="fit_probes"):
        train()
    fit_probes(model, rows, progress=False)
    assert train().global_step == 2


def test_an_encoder_trains_on_arithmetic_with_no_probes(tiny, encoder, options):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder())
    examples = [tokenize_example(model.tokenizer, "What is 3 + 4?", "7")]
    trainer = Trainer(model, TrainingArguments(**options), DataCollatorForSeq2Seq(model.tokenizer), examples)
    assert trainer.train().global_step == 2


def test_a_reward_function_for_chats_or_for_texts_is_a_scorer():
    def for_chats(prompts, completions, **_):
        asked = [(prompt[0]["role"], prompt[-1]["content"]) == ("system", "Why?") for prompt in prompts]
        return [
            own and reply[0]["content"] == reply[-1].get("content") == "So."
            for own, reply in zip(asked, completions, strict=True)
        ]

    row = {"id": "1", "question": "Why?", "earlier_turns": [{"role": "system", "content": "Be brief."}]}
    for function in (for_chats, lambda completions: [text[:1] == "S" == text[0] for text in completions]):
        assert [mark.score for mark in function_scorer(function).mark(["So.", "No.", ""], row)] == [1, 0, 0]


def test_the_trainable_parameters_are_counted(model, capsys):
    model.print_trainable_parameters()
    total = 48 * 32 + 32 + model.backbone.num_parameters() + model.assistant.num_parameters()
    assert f"trainable params: 1,568 || all params: {total:,} ||" in capsys.readouterr().out


@pytest.mark.slow
def test_the_example_trains_by_both_and_loads(tiny, tmp_path, monkeypatch):
    flags = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--max-steps=1", f"--output-dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["with_trl", *flags])
    runpy.run_path(str(ROOT / "examples/with_trl.py"), run_name="__main__")
    assert AutoModel.from_pretrained(tmp_path).projector.weight.any()
