"""What `from_models` leaves open, who fills it in, and what is recorded of a run."""

import json
import re

import pytest
import torch
from plain import QUESTIONS
from torch.testing import assert_close
from transformers import AutoModel, Trainer, TrainingArguments

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, fit_probes, tokenize_example, train_gold
from softcot_hf.methods.interface import Question
from softcot_hf.methods.softcot import assistant_states
from softcot_hf.training import time_limit
from softcot_hf.training.arguments import TrainingOptions

LABELLED = [{"text": f"My {name} is lost, case {i}", "label": name} for i in range(12) for name in ("card", "key")]


def batch(model):
    return {name: torch.tensor([ids]) for name, ids in tokenize_example(model.tokenizer, "Why?", "1").items()}


@pytest.fixture
def untrained(tiny):
    return SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))


def test_the_engines_states_are_those_of_the_papers_first_step(model):
    rows = [model.reader.assistant_ids(question, 4) for question in QUESTIONS]
    fast = model.projector.read([Question(question) for question in QUESTIONS], 4)[:, 0]
    assert_close(fast, assistant_states(model.assistant, rows, 4), atol=1e-4, rtol=1e-4)


def test_a_forward_pass_leaves_the_settings_open_and_a_gradient_closes_them(untrained, tiny):
    method_class = type(untrained.train().method)
    untrained(**batch(untrained))
    fit_probes(untrained, LABELLED)
    assert type(untrained.method) is method_class
    assert untrained.method.sketches([row["text"] for row in LABELLED]) == [row["label"] for row in LABELLED]

    taught = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))
    taught(**batch(taught)).loss.backward()
    with pytest.raises(ValueError, match="or an untrained one"):
        fit_probes(taught, LABELLED)
    with pytest.raises(ValueError, match="Only the projector `probes` sketches"):
        taught.method.sketches(QUESTIONS)


def test_the_method_is_a_module_and_what_it_owns_is_saved(model, tmp_path):
    model.method.extra = torch.nn.Linear(2, 2)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"hold 'extra\.\w+', so they belong to another sort"):
        AutoModel.from_pretrained(tmp_path)
    assert not {id(weight) for weight in model.method.parameters()} & set(map(id, model.backbone.parameters()))


def test_a_record_survives_forward_passes_and_is_dropped_once_the_weights_change(model, data, tmp_path):
    train_gold(model, data, ProjectorTrainingArguments(str(tmp_path / "a"), max_steps=1), max_new_tokens=2)
    record = dict(model.config.training)
    model.train()(**batch(model))
    model.save_pretrained(tmp_path / "b")
    assert AutoModel.from_pretrained(tmp_path / "b").config.training == record and record["validation"]

    args = TrainingArguments(str(tmp_path / "c"), max_steps=1, use_cpu=True)
    Trainer(model, args, train_dataset=[tokenize_example(model.tokenizer, "Why?", "1")]).train()
    assert json.loads((tmp_path / "c/checkpoint-1/config.json").read_text())["training"] is None


def test_the_estimate_prices_tokens_and_decoding_steps(model, monkeypatch, tmp_path):
    monkeypatch.setattr(time_limit, "_time_pass", lambda _, tokens: 1 if tokens == 1 else tokens / 100)
    args, options = TrainingArguments(str(tmp_path), max_steps=5), TrainingOptions(max_new_tokens=32, batch_size=4)
    examples = [{"labels": [-100] * 20 + [1] * 10}] * 80
    steps = 5 * 8 * (20 + 2 * 10) / 100
    assert time_limit.estimate_seconds(model, args, time_limit.Workload(examples), 0, options) == pytest.approx(steps)
    sampled = time_limit.estimate_seconds(model, args, time_limit.Workload(examples, sampled_chains=8), 0, options)
    assert sampled == pytest.approx(steps + 8 * (20 + 32) / 100 + 8 * 32 / 4)


def test_a_long_run_says_at_its_start_how_long_it_will_take(softcot, train, tmp_path, kill_after, capsys):
    kill_after(0)
    with pytest.raises(SystemExit):
        softcot(*train, "--max-steps=1000000", "--disable-tqdm=false", "--output-dir", tmp_path)
    assert re.search(r"should take roughly \d+ min", capsys.readouterr().out)
