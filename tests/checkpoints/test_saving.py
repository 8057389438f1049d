import json
import shutil
from pathlib import Path

import pytest
import torch
from plain import QUESTIONS, prompts
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from softcot_hf import SoftCoTForCausalLM


@pytest.fixture
def copy(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "copy"))


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForCausalLM, SoftCoTForCausalLM])
@pytest.mark.parametrize(("backbone", "init"), [("llama", "scaled"), ("gpt2", "plain"), ("gemma", "scaled")])
def test_a_reloaded_model_gives_the_same_logits(pair, tmp_path, loader, backbone, init):
    model = pair(backbone, projector_init=init, num_thoughts=3, instruction="Think.")
    model.save_pretrained(tmp_path)
    again, tokenizer = loader.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    inputs = prompts(model, QUESTIONS)
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)
    assert {name.split(".")[0] for name, p in again.named_parameters() if p.requires_grad} == {"method"}
    again.tokenizer = tokenizer
    assert tokenizer.padding_side == "left" and torch.equal(prompts(again, QUESTIONS).input_ids, inputs.input_ids)


def test_a_folder_holds_the_projector_and_no_frozen_weight_or_pickle(saved):
    assert all(key.startswith("projector.") for key in load_file(Path(saved, "model.safetensors")))
    assert {path.suffix for path in Path(saved).iterdir()} == {".json", ".safetensors", ".jinja", ".md", ".py"}
    assert json.loads(Path(saved, "config.json").read_text())["format_version"] == 4


def test_local_copies_stand_in_and_a_new_save_keeps_the_original_names(saved, tiny, tmp_path):
    backbone = shutil.copytree(tiny("llama"), tmp_path / "backbone")
    model = AutoModel.from_pretrained(saved, backbone=str(backbone))
    assert model.backbone.name_or_path == str(backbone)
    model.save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text())["backbone_name_or_path"] == tiny("llama")


def test_a_missing_or_truncated_projector_is_named(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"truncated or damaged.*download it again"):
        AutoModel.from_pretrained(copy)
    weights.unlink()
    with pytest.raises(OSError, match=r"has no model\.safetensors"):
        AutoModel.from_pretrained(copy)


@pytest.mark.parametrize("role", ["backbone", "assistant"])
def test_a_model_of_the_wrong_width_is_refused(saved, tiny, role):
    with pytest.raises(ValueError, match=f"The {role} .* has width 40, and the projector was trained for"):
        AutoModel.from_pretrained(saved, **{role: tiny("gemma")})


def test_a_newer_format_is_refused(copy):
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 5}))
    with pytest.raises(ValueError, match=r"format_version 5.*Upgrade"):
        AutoModel.from_pretrained(copy)


def test_a_plain_model_is_not_taken_for_a_projector(tiny):
    with pytest.raises(ValueError, match="not a SoftCoT model"):
        SoftCoTForCausalLM.from_pretrained(tiny("llama"))


def test_the_card_keeps_the_users_text_and_shows_an_instruction_as_text(pair, tmp_path):
    model, card = pair(instruction="<b>a | b</b>\n[x](y)"), tmp_path / "README.md"
    model.save_pretrained(tmp_path)
    card.write_text(card.read_text() + "\nMy own notes.\n")
    model.save_pretrained(tmp_path)
    assert card.read_text().count("# SoftCoT projector") == 1 and "My own notes." in card.read_text()
    assert r"| instruction | &lt;b&gt;a \| b&lt;/b&gt; \[x\](y) |" in card.read_text()


@pytest.mark.slow
def test_remote_code_alone_loads_a_folder_and_the_import_is_light(saved, python):
    script = f"""
import sys, transformers
model = transformers.AutoModel.from_pretrained({saved!r}, trust_remote_code=True)
print(type(model).__module__, [name for name in ("datasets", "evaluate", "peft", "matplotlib") if name in sys.modules])
"""
    assert python("-c", script).strip() == "softcot_hf.modeling_softcot []"
