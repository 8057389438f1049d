"""Tools of transformers and torch that take any model."""

import plain
import pytest
import torch
from plain import QUESTIONS, chat, prompt
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer, DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from softcot_hf import tokenize_example

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def examples(model):
    return [tokenize_example(model.tokenizer, question, str(10**number)) for number, question in enumerate(QUESTIONS)]


@pytest.mark.slow
@pytest.mark.parametrize("skip_logits", [False, True])
def test_a_compiled_model_gives_the_plain_loss_and_gradients(pair, skip_logits):
    model = pair(tune_frame=True)
    rows = examples(model)
    loss = torch.compile(model, backend="eager")(
        **DataCollatorForSeq2Seq(model.tokenizer)(rows), skip_logits=skip_logits
    ).loss
    expected = plain.loss(model, rows, QUESTIONS)
    assert_close(loss, expected, **CLOSE)
    assert_close(*(torch.autograd.grad(own, model.projector.bias) for own in (loss, expected)), atol=1e-1, rtol=1e-3)


def test_predict_with_generate_gives_replies_that_never_saw_the_gold_ones(model, tmp_path):
    args = Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, per_device_eval_batch_size=3)
    trainer = Seq2SeqTrainer(model, args, data_collator=DataCollatorForSeq2Seq(model.tokenizer))
    before = model.generation_config.to_diff_dict()
    output = trainer.predict(examples(model), max_new_tokens=4, do_sample=False)
    for question, written in zip(QUESTIONS, output.predictions.tolist(), strict=True):
        expected = plain.greedy(model, prompt(model, question), question, 4)
        assert written[: len(expected)] == expected
    assert output.metrics["test_loss"] > 0 and model.generation_config.to_diff_dict() == before


@pytest.mark.parametrize("how", ["loading", "config"])
def test_a_changed_number_of_thoughts_holds_for_the_folders_own_tokenizer_too(pair, tmp_path, how):
    pair(num_thoughts=8).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, **{"num_thoughts": 3} if how == "loading" else {})
    model.config.num_thoughts, question = 3, QUESTIONS[0]
    ids = prompt(model, question)
    stored = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat(question), add_generation_prompt=True, return_tensors="pt"
    )
    assert ids.count(model.slot_id) == 3 and (stored["input_ids"] == model.slot_id).sum() == 8
    assert_close(model(**stored).logits[0, -1], plain.logits(model, ids, question)[-1], **CLOSE)
    assert model.soft_thoughts(**stored).shape[1] == 3
    written = model.generate(**stored, max_new_tokens=4, do_sample=False)[0].tolist()
    assert written == stored["input_ids"][0].tolist() + plain.greedy(model, ids, question, 4)

    model.config.num_thoughts = 10
    written = model.generate(**stored, max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    assert written == plain.greedy(model, prompt(model, question), question, 4)
    with pytest.raises(ValueError, match=r"set to 10 thoughts.*model\.tokenizer"):
        model(**stored)


def test_the_prompt_follows_the_config(pair):
    model = pair()
    model.config.instruction = "Add up."
    assert prompt(model, "Why?") == prompt(pair(instruction="Add up."), "Why?") == model.prompt_for("Why?").ids
    framed = pair(tune_frame=True)
    framed.config.instruction = "Add up."
    with pytest.raises(ValueError, match="this model's prompt has another"):
        framed.solve(["Why?"], max_new_tokens=1)


def test_too_many_thoughts_are_refused_at_once(model, saved):
    for attempt in (
        lambda: model.solve(["Why?"], num_thoughts=10**9),
        lambda: AutoModel.from_pretrained(saved, num_thoughts=10**9),
    ):
        with pytest.raises(ValueError, match="from 0 to 4096"):
            attempt()


@pytest.mark.parametrize(
    "settings",
    [{"system_prompt": "In French."}, {"instruction": ""}, {"instruction": "Sum."}, {"thought_position": "reply"}],
)
def test_the_folders_own_tokenizer_is_refused_for_a_model_that_was_loaded_with_other_settings(pair, tmp_path, settings):
    pair(instruction="Add up.").save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, **settings)
    stored = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat("Why?"), add_generation_prompt=True, return_tensors="pt"
    )
    for call in (model, model.generate, model.soft_thoughts, model.prompt_embeds):
        with pytest.raises(ValueError, match=r"stored in the model's folder.*model\.tokenizer"):
            call(**stored)
    ids = prompt(model, "Why?")
    assert_close(model(torch.tensor([ids])).logits[0], plain.logits(model, ids, "Why?"), **CLOSE)
