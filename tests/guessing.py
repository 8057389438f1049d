"""A tiny backbone that guesses a digit, and that can learn from its own guesses."""

import json
import random
from functools import cache, partial

import pytest
import torch
from tiny import make_model
from transformers import DataCollatorForSeq2Seq

from softcot_hf import SoftCoTForCausalLM, tokenize_example

QUESTIONS = [f"How many cards has Ava in box {letter}?" for letter in "abcdefghijklmnopqrstuvwx"]


@pytest.fixture(scope="session")
def guesser(tmp_path_factory):
    """It says 1 more often than 2, briefly or at length. Thoughts that lean one way make it say 2."""
    torch.manual_seed(0)
    folder = make_model("llama", tmp_path_factory.mktemp("guesser"), initializer_range=0.05, attention_dropout=0)
    model, draw = SoftCoTForCausalLM.from_models(folder, method="prompt-tuning"), random.Random(0)
    backbone, lean = model.backbone.requires_grad_(True), 0.1 * torch.randn(32).sign()
    backbone.get_input_embeddings().requires_grad_(False)
    example = cache(partial(tokenize_example, model.tokenizer))
    optimiser = torch.optim.Adam(backbone.parameters(), 0.005)
    for step in range(150):
        count = 4 * (step % 3 > 0)
        leans = [draw.choice([0, 0, 0.5, 1, 2]) * bool(count) for _ in range(12)]
        replies = [draw.choice(["", "", "So "]) + "12"[draw.random() < 0.25 + far] for far in leans]
        batch = DataCollatorForSeq2Seq(model.tokenizer)(
            [example(draw.choice(QUESTIONS), None, r, count) for r in replies]
        )
        thoughts = model.method.prompt().detach() + torch.tensor(leans)[:, None, None] * lean
        embeds = model.embed(batch.pop("input_ids"), thoughts if count else None)
        backbone(inputs_embeds=embeds, **batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    backbone.save_pretrained(folder)
    return folder


@pytest.fixture
def answers(tmp_path):
    """A file with no rationales, whose answer is the one that the backbone says less often."""
    path = tmp_path / "answers.jsonl"
    path.write_text("".join(json.dumps({"question": question, "answer": 2}) + "\n" for question in QUESTIONS))
    return path


@pytest.fixture
def fresh(guesser, tiny):
    return lambda **options: SoftCoTForCausalLM.from_models(guesser, tiny("qwen2"), **options)


@pytest.fixture
def guess_command(guesser, tiny, answers):
    models = ["--backbone", guesser, "--assistant", tiny("qwen2")]
    return ["train", *models, "--data", answers, "--max-new-tokens=6", "--validation-rows=8", "--output-dir"]
