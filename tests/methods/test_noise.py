"""Noise on the training questions: where it goes, and how large it is."""

import pytest
import torch
from transformers import DataCollatorForSeq2Seq

from softcot_hf import SoftCoTForCausalLM, tokenize_example

EXAMPLE = {"question": "What is 1 + 1?", "answer": "2", "rationale": "So"}
EARLIER = [{"role": "system", "content": "Be long."}]


@pytest.mark.parametrize("settings", [{"tune_frame": True}, {"method": "lora"}])
@pytest.mark.parametrize("side", ["left", "right"])
def test_it_goes_from_the_question_to_the_reply_in_training_mode_alone(tiny, monkeypatch, settings, side):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), instruction="Add up.", examples=[EXAMPLE], **settings)
    rows = [{"question": "What is 2 + 3?"}, {"question": "And what is 40 + 5 + 6?", "earlier_turns": EARLIER}]
    examples = [tokenize_example(model.tokenizer, answer="5", rationale="So", **row) for row in rows]
    model.tokenizer.padding_side = side
    batch, read = DataCollatorForSeq2Seq(model.tokenizer)(examples), []
    monkeypatch.setattr(model.method, "fast_loss", lambda _, embeds: read.append(embeds) or embeds.sum())
    model.method.question_noise = torch.tensor(0.5)
    torch.manual_seed(0)
    for is_training in (False, True):
        model.train(is_training)(**batch, skip_logits=True)
    added = (read[1] - read[0]).detach()
    for row, ids, is_noisy in zip(rows, batch["input_ids"], added.any(-1), strict=True):
        text = model.tokenizer.decode(ids)
        expected = text[text.rindex(row["question"]) : text.rindex("So")]
        assert model.tokenizer.decode(ids[is_noisy]).strip() == expected.strip()
    assert added[added != 0].std() == pytest.approx(0.5, rel=0.1)
