"""Folders that earlier releases wrote still open, and mean the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from plain import QUESTIONS, prompt, prompts
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from softcot_hf.evaluation.summary import summarise
from softcot_hf.results import ResultFolder

RELEASED = Path(__file__).parent / "released" / "1"


def test_a_model_folder_gives_the_prompt_and_thoughts_that_its_files_describe(tiny):
    folder = RELEASED / "model"
    model = AutoModel.from_pretrained(folder, backbone=tiny("llama"), assistant=tiny("qwen2"))
    ids = prompt(model, QUESTIONS[0])
    found = model.soft_thoughts(**prompts(model, QUESTIONS[:1]))[0]
    model.tokenizer = AutoTokenizer.from_pretrained(folder)  # with the chat template as it was stored
    assert ids == prompt(model, QUESTIONS[0])

    config, reader = json.loads((folder / "config.json").read_text()), AutoTokenizer.from_pretrained(tiny("qwen2"))
    read = (
        reader.encode(f"{config['assistant_instruction']}\n\n{QUESTIONS[0]}\n\n")
        + reader.encode(config["placeholder"])[:4]
    )
    states = model.assistant.base_model(torch.tensor([read])).last_hidden_state[0, -4:]
    stored = {name.removeprefix("projector."): value for name, value in load_file(folder / "model.safetensors").items()}
    standard = (states - stored["centre"]) / (stored["spread"] * 48)
    assert torch.allclose(found, stored["gain"] * (standard @ stored["weight"].T + stored["bias"]), atol=1e-4)
    assert model.training_questions == set((folder / "training_questions.txt").read_text().split())


def test_a_result_folder_gives_its_stored_summary_and_a_report(softcot, tmp_path):
    folder = shutil.copytree(RELEASED / "results", tmp_path / "results")
    stored, summary = json.loads((folder / "summary.json").read_text()), summarise(ResultFolder(folder))
    assert summary["verdict"] == stored["verdict"] and summary["methods"].keys() == stored["methods"].keys()
    for name, figures in stored["methods"].items():
        assert summary["methods"][name]["against"].keys() == figures["against"].keys()
        assert summary["methods"][name]["tokens_per_answer"] == pytest.approx(figures["tokens_per_answer"])
    assert "softcot does not beat shuffled" in " ".join(softcot("report", folder).split())
