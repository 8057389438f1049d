"""What `from_models` leaves open, who fills it in, and what is recorded of a run."""

import json

import plain
import pytest
import torch
from plain import QUESTIONS
from torch.testing import assert_close
from transformers import AutoModel, Trainer, TrainingArguments

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, fit_probes, tokenize_example, train_gold
from softcot_hf.methods.interface import Question

LABELLED = [{"text": f"My {name} is lost, case {i}", "label": name} for i in range(12) for name in ("card", "key")]


def batch(model):
    return {name: torch.tensor([ids]) for name, ids in tokenize_example(model.tokenizer, "Why?", "1").items()}


@pytest.fixture
def untrained(tiny):
    return SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))


def test_the_engines_states_are_those_of_the_papers_first_step(model):
    fast = model.method.states([Question(question) for question in QUESTIONS], 4)[:, 0]
    assert_close(fast, torch.stack([plain.states(model, question, 4) for question in QUESTIONS]), atol=1e-4, rtol=1e-4)


def test_a_forward_pass_leaves_the_settings_open_and_a_step_closes_them(untrained, tiny):
    untrained.train()(**batch(untrained))
    fit_probes(untrained, LABELLED)
    assert untrained.method.sketches([row["text"] for row in LABELLED]) == [row["label"] for row in LABELLED]

    taught = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))
    taught(**batch(taught)).loss.backward()
    torch.optim.SGD(taught.method.parameters(), 1e-3).step()
    with pytest.raises(ValueError, match="or an untrained one"):
        fit_probes(taught, LABELLED)


def test_a_record_survives_forward_passes_and_is_dropped_once_the_weights_change(model, data, tmp_path):
    train_gold(model, data, ProjectorTrainingArguments(str(tmp_path / "a"), max_steps=1), max_new_tokens=2)
    record = dict(model.config.training)
    model.train()(**batch(model))
    model.save_pretrained(tmp_path / "b")
    assert AutoModel.from_pretrained(tmp_path / "b").config.training == record and record["validation"]

    args = TrainingArguments(str(tmp_path / "c"), max_steps=1, use_cpu=True)
    Trainer(model, args, train_dataset=[tokenize_example(model.tokenizer, "Why?", "1")]).train()
    assert json.loads((tmp_path / "c/checkpoint-1/config.json").read_text())["training"] is None
