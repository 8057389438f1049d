"""Frozen models as their makers publish them. The Hub is a stand-in on loopback."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hub import commit
from safetensors.torch import load_file
from transformers import AutoModel

from checkpoints.test_hub import hub  # noqa: F401 (it is a fixture)
from softcot_hf import SoftCoTForCausalLM

PROMPTS = {"prompts": {"document": "text: ", "query": "query: ", "other": "other: "}, "default_prompt_name": None}


def read_ids(model, question):
    seen = []
    with model.assistant.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True):
        model.solve([question], max_new_tokens=1)
    return seen[-1]["input_ids"].tolist()


@pytest.fixture
def sentence_encoder(encoder, tmp_path):
    folder = shutil.copytree(encoder(), tmp_path / "encoder")
    (folder / "config_sentence_transformers.json").write_text(json.dumps(PROMPTS))
    (folder / "sentence_bert_config.json").write_text('\ufeff{"max_seq_length": 24}\r\n', encoding="utf-8")
    return folder


def test_an_encoder_reads_its_own_prompt_and_length_and_the_model_keeps_them(tiny, sentence_encoder, tmp_path):
    SoftCoTForCausalLM.from_models(tiny("llama"), sentence_encoder).save_pretrained(tmp_path / "model")
    (sentence_encoder / "config_sentence_transformers.json").unlink()
    model = AutoModel.from_pretrained(tmp_path / "model")
    tokenizer = model.reader.assistant_tokenizer
    assert read_ids(model, "my order") == [tokenizer.encode("query: my order")]
    windows, start = read_ids(model, "a b " * 20), tokenizer.encode("query:")[:-1]
    assert len(windows) > 2 and all(len(ids) == 24 and ids[: len(start)] == start for ids in windows)


def test_the_default_prompt_wins_and_an_instruction_wins_over_that(tiny, sentence_encoder):
    path = sentence_encoder / "config_sentence_transformers.json"
    path.write_text(json.dumps(PROMPTS | {"default_prompt_name": "other"}))
    for options, text in (({}, "other: it"), ({"assistant_instruction": "sort"}, "sort it")):
        model = SoftCoTForCausalLM.from_models(tiny("llama"), sentence_encoder, **options)
        assert read_ids(model, "it") == [model.reader.assistant_tokenizer.encode(text)]
    path.write_text("[")
    with pytest.raises(ValueError, match=r"config_sentence_transformers\.json is not a JSON object"):
        SoftCoTForCausalLM.from_models(tiny("llama"), sentence_encoder)


def test_a_bidirectional_decoder_is_an_encoder_whose_prompt_has_no_blank_line(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3_text", use_bidirectional_attention=True), tmp_path / "embedder")
    (folder / "config_sentence_transformers.json").write_text(json.dumps(PROMPTS))
    model = SoftCoTForCausalLM.from_models(tiny("llama"), folder)
    assert model.config.projector_init == "probes" and not model.assistant.can_generate()
    assert read_ids(model, "Why?") == [model.reader.assistant_tokenizer.encode("query: Why?")]
    with pytest.raises(ValueError, match=r"backbone .* is an encoder"):
        SoftCoTForCausalLM.from_models(folder, method="lora")


@pytest.fixture
def pickled(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def test_pickled_weights_are_named_and_load_when_they_are_trusted(pickled):
    with pytest.raises(OSError, match=r"only pickled weights.*use_safetensors"):
        SoftCoTForCausalLM.from_models(pickled, method="lora")
    assert SoftCoTForCausalLM.from_models(pickled, method="lora", backbone_kwargs={"use_safetensors": False})


@pytest.mark.slow
def test_each_failure_of_the_hub_gets_its_own_cause(hub, python, pickled):  # noqa: F811
    commit(hub.repos, "maker/pickled", {path.name: path.read_bytes() for path in Path(pickled).iterdir()})
    script = """
import huggingface_hub, softcot_hf
def load(name, **options):
    try:
        softcot_hf.SoftCoTForCausalLM.from_models(name, method="lora", **options)
    except OSError as error:
        print(error)
load("maker/pickled"), load("maker/forbidden"), load("maker/big", local_files_only=True)
load("maker/big", backbone_kwargs={"revision": "v9"})
huggingface_hub.constants.HF_HUB_OFFLINE = True
load("maker/big")
"""
    causes = ["only pickled weights", "fine-grained token", "local_files_only", "no such revision", "HF_HUB_OFFLINE"]
    for cause, line in zip(causes, python("-c", script, **hub.environment("reader")).splitlines(), strict=True):
        assert cause in line and "spelling" not in line
